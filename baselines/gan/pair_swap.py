"""Random reversal of training pairs, for the GANs that generate any pose and not only the frontal one.

A pair is an input image and its target, the true image that the generator should produce, which is usually frontal.
"""

from torch import Tensor

from m2fpa_bench.training.batch import Batch

_SWAP_PROBABILITY = 0.5


def swap_input_and_target_randomly(batch: Batch) -> Batch:
    """Swap the input and the target of about half of the items, so that frontal faces are inputs as often as targets.

    Angles and landmarks are swapped with their images. The choice reads column 0 of the batch's `noise`, which is
    uniform in [0, 1). Other keys, such as `pose` and `masks`, are not swapped, and `batch` itself is unchanged.
    """
    is_swapped = batch["noise"][:, 0] < _SWAP_PROBABILITY

    def replace_if_swapped(values: Tensor, replacements: Tensor) -> Tensor:
        item_mask = is_swapped.view(-1, *[1] * (values.ndim - 1))
        return replacements.where(item_mask, values)

    return {
        **batch,
        "input": replace_if_swapped(batch["input"], batch["target"]),
        "target": replace_if_swapped(batch["target"], batch["input"]),
        "angles": replace_if_swapped(batch["angles"], batch["target_angles"]),
        "target_angles": replace_if_swapped(batch["target_angles"], batch["angles"]),
        "landmarks": replace_if_swapped(batch["landmarks"], batch["target_landmarks"]),
        "target_landmarks": replace_if_swapped(batch["target_landmarks"], batch["landmarks"]),
    }
