"""The small head-pose estimator that comes with the package, and its training."""
