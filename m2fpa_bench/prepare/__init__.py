"""Turning photographs and videos into aligned face crops.

`run.prepare` writes a prepared set: a directory of crops with a table that describes them (see `store`). It plans the
rows, `cropper` aligns and segments each image with `align` and `masks`, and `build` stores the crops. `dataset` serves
a prepared set to training code. `frontalize` and `pose` align photographs that belong to no dataset.
"""

from m2fpa_bench.prepare.run import prepare

__all__ = ["prepare"]
