"""The frontalizing GAN of the M2FPA paper: its networks, presets and losses."""
