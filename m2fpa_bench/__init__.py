"""Face recognition and frontalization across yaw and pitch, built around the M2FPA dataset."""

__version__ = "0.4.0"
