"""Detection of networks whose output for one image depends on the other images of the batch.

An example is a batch norm without running statistics. Such a network's results would change with the batch size, so
`models.runner` gives it one image at a time.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from m2fpa_bench.models.interface import NamedArrays

# Both tolerances are relative to the largest output value. The first applies if only the batch's other images
# change. The same kernels then run, so the rounding is the same.
_CONTENT_TOLERANCE = 1e-4
# Another batch size or index may select other kernels, whose rounding in float16 reaches about 1e-3.
_SIZE_AND_INDEX_TOLERANCE = 2e-2
_TEST_BATCH_SIZE = 3
_PACKAGE_PREFIX = "m2fpa_bench."


def get_declared_batch_dependence(network: Any) -> bool | None:
    """Return whether `network` is batch-dependent, or None if only `detect_batch_dependence` can tell.

    The network's optional attribute `mixes_images`, which has these three values too, decides. Without it, this
    package's own networks are independent, provided that they contain no third-party module and that their batch norms
    have running statistics.
    """
    if hasattr(network, "mixes_images"):
        return network.mixes_images
    if not type(network).__module__.startswith(_PACKAGE_PREFIX):
        return None
    if not hasattr(network, "modules"):
        return False
    for module in network.modules():
        if not type(module).__module__.startswith((_PACKAGE_PREFIX, "torch.nn.")):
            return None
        if "BatchNorm" in type(module).__name__ and getattr(module, "running_mean", None) is None:
            return None
    return False


def detect_batch_dependence(
    forward: Callable[[Any, NamedArrays], np.ndarray], images: Any, extras: NamedArrays, fixed_batch_size: int | None
) -> bool:
    """Return whether one reference image gets different outputs in different batches.

    The reference is the first image at half its contrast, so its statistics differ from those of the other images even
    if the batch holds only duplicates. It is run among its own copies, among real images, and in a batch of another
    size: 8 images in total. With `fixed_batch_size`, only the first two batches are run, at that size. No batch has
    size 1, which an independent network that calls `squeeze` cannot handle.

    Args:
        forward: Maps a batch and its extras to the network's output, as a numpy array.
        images: Preprocessed input (N, C, height, width), as an array or a tensor. It is not modified.
        extras: The network's additional inputs, each with N rows.
        fixed_batch_size: The only batch size that the network accepts, or None.
    """

    def run_batch(image_indices: list[int], reference_positions: list[int]) -> np.ndarray:
        """Run these rows of `images`, with the reference image substituted at `reference_positions` of the batch."""
        batch = images[image_indices]
        batch[reference_positions] = (images[0] + images[0].mean()) / 2
        return forward(batch, {name: values[image_indices] for name, values in extras.items()})

    batch_size = fixed_batch_size or _TEST_BATCH_SIZE
    last_index = len(images) - 1
    outputs_among_copies = run_batch([0] * batch_size, list(range(batch_size)))
    if outputs_among_copies.shape[:1] != (batch_size,):
        return False  # The model's own validation reports the output shape.
    expected = outputs_among_copies[1]
    outputs_among_others = run_batch([0, 0] + [last_index] * (batch_size - 2), [1])
    if _is_outside_tolerance(outputs_among_others[1], expected, _CONTENT_TOLERANCE):
        return True
    outputs = list(outputs_among_copies)
    if fixed_batch_size is None:
        outputs.append(run_batch([0, last_index], [0])[0])
    return any(_is_outside_tolerance(output, expected, _SIZE_AND_INDEX_TOLERANCE) for output in outputs)


def _is_outside_tolerance(actual: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
    if actual.shape != expected.shape:
        return True
    scale = np.abs(expected).max(initial=0, where=np.isfinite(expected))
    return not np.allclose(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=True)
