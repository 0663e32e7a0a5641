"""The demo's models, which are trained on synthetic subjects only."""
