"""The code that the five GANs share: settings, layers, and the training step."""
