"""Benchmarks that time the package against plain baseline implementations of the same work.

`python -m benchmarks` and `python -m benchmarks.features` run on a CPU, and `benchmarks.gpu` and `benchmarks.gpu_train`
on a GPU.
"""
