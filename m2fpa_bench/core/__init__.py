"""Utilities for every other package: errors, diagnostics, logging, files, images, the crop frame and weight files."""
