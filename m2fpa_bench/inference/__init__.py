"""One cached pass of models and measures over the images of a prepared set, on the CPU or a GPU.

This package knows no task. Its entry point is `pipeline.run_measures`, which takes:

- a `CropReader`, which reads the aligned face crops that `prepare` stored;
- `ImageSet`s, which derive further images from those crops, such as a frontalizer's outputs;
- `Measure`s, each of which computes one array per image, such as an embedding or an L1 error.

It returns one `RowValues` per measure. A prepared set is the dataset that `prepare` writes, and a row is one image in
its index. The *host* is the CPU with its memory, and the *device* is the GPU.
"""
