"""Metrics, confidence intervals and significance tests, as functions of arrays.

Nothing here reads files, runs a model or imports torch.
"""
