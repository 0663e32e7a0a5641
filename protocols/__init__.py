"""Data: poses, protocol definitions and published tables."""
