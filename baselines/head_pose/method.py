"""`train --method head-pose`: the training of `PoseNet` on images whose pitch and yaw are labelled.

A pose is learned as a direction, the unit vector from the head to the camera.

`self.add` gives a network an optimiser and returns the function to call for its forward pass, and `self.update` takes
one optimiser step on a loss. The setting `rate` is the peak learning rate, and `batch` the batch size. An item is one
training image. The augmentation's values are probabilities, except `colour`, a relative strength, and `shift` and
`landmark_noise`, in pixels of a 128-pixel image.
"""

from typing import override

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from m2fpa_bench.core.errors import UserError
from m2fpa_bench.models import PoseEstimator
from m2fpa_bench.models.preprocessor import Preprocessor
from m2fpa_bench.training import Augmentation, Export, Method, Settings
from m2fpa_bench.training.batch import Batch

from .network import ARCHITECTURE, PoseNet

# The network's name in stored runs.
_NETWORK_NAME = "estimator"
_WEIGHT_DECAY = 0.05
# The training photographs come from laboratories and must generalise to any, so they are augmented heavily.
_AUGMENTATION = Augmentation(
    mirror=0.5,
    colour=0.45,
    shift=5,
    landmark_noise=1.2,
    no_landmarks=0.3,
    background=0.65,
    light=0.5,
    occlusion=0.4,
    cut_off=0.4,
    blur=0.35,
)
# A label is the pose that the subject was asked for, and is wrong by about this many radians. Within that the loss is
# quadratic, so that estimates do not cluster at the few labelled angles.
_LABEL_NOISE_RADIANS = 0.2

_MIXUP_PROBABILITY = 0.7
_MAX_MIXUP_WEIGHT = 0.5
# A mixup partner is the item with the highest cosine between the directions, plus a random value up to this.
_PARTNER_JITTER = 0.12
# Subtracted from an item's score with itself, so that it is not its own partner.
_SELF_PENALTY = 9
# Two primes, which hash two items' uniform values into one for the pair.
_ROW_HASH_FACTOR = 97
_COLUMN_HASH_FACTOR = 89


def _convert_angles_to_directions(angles: Tensor) -> Tensor:
    """Convert the pitch and yaw (N, 2), in degrees, to unit vectors (N, 3) as `PoseNet` predicts them."""
    pitch, yaw = angles.deg2rad().unbind(1)
    return torch.stack([yaw.sin() * pitch.cos(), pitch.sin(), yaw.cos() * pitch.cos()], 1)


def _choose_mixup_partners(directions: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Choose for each item another at about the same pose. Mixing the two makes new faces out of few subjects.

    Args:
        directions: (N, 3), the items' poses.
        noise: The batch's uniform values, of which the first four columns are read.

    Returns:
        The partners' indices (N,), and their weights (N,) in the mix.
    """
    weight_noise, probability_noise, row_noise, column_noise = noise[:, :4].unbind(1)
    pair_noise = (row_noise[:, None] * _ROW_HASH_FACTOR + column_noise * _COLUMN_HASH_FACTOR).frac()
    self_penalties = _SELF_PENALTY * torch.eye(len(noise), device=noise.device)
    scores = directions @ directions.T + _PARTNER_JITTER * pair_noise - self_penalties
    weights = _MAX_MIXUP_WEIGHT * weight_noise * (probability_noise < _MIXUP_PROBABILITY)
    return scores.argmax(1), weights


def _apply_mixup(values: Tensor, partner_indices: Tensor, partner_weights: Tensor) -> Tensor:
    broadcast_weights = partner_weights.view(-1, *[1] * (values.ndim - 1))
    return values.lerp(values[partner_indices], broadcast_weights)


class HeadPoseMethod(Method):
    """The training of the head-pose estimator. Its loss, `chord`, is the smoothed distance between two directions."""

    defaults = Settings(batch=64, rate=3e-3, steps=5000, augmentation=_AUGMENTATION)
    # Items need no frontal target, and the step can be captured as a CUDA graph.
    paired = False
    capturable = True
    channels_last = True

    @override
    def build(self) -> None:
        # `part_datasets` has the training split of each dataset of the run. `estimated` marks a pose that a model
        # estimated, and that the dataset does not give.
        has_estimated_poses = any(training_set.rows.estimated.any() for training_set in self.data.part_datasets)
        if np.isnan(self.data.angles).any() or has_estimated_poses:
            raise UserError("Some training images have no given pose. Give each its yaw and pitch, or another role.")
        for training_set in self.data.part_datasets:
            # This raises a UserError if the dataset lacked a pitch or yaw column. The argument completes its message.
            training_set.prepared.validate_angles_not_assumed("to learn")
        self._network = PoseNet()
        self._compiled_network = self.add(
            _NETWORK_NAME, self._network, self._network.predict_direction, weight_decay=_WEIGHT_DECAY
        )
        # It converts the stored images and their landmarks to the network's input size and value range.
        self._preprocessor = Preprocessor(self.export().model, self.data.size, self.to_device_tensor)

    @override
    def step(self, batch: Batch) -> dict[str, Tensor]:
        images = self._preprocessor(batch["input"].float()).contiguous(memory_format=torch.channels_last)
        landmarks = self._preprocessor.transform_landmarks(batch["landmarks"])
        directions = _convert_angles_to_directions(batch["angles"])
        partner_indices, partner_weights = _choose_mixup_partners(directions, batch["noise"])
        images = _apply_mixup(images, partner_indices, partner_weights)
        landmarks = _apply_mixup(landmarks, partner_indices, partner_weights)
        expected_directions = F.normalize(_apply_mixup(directions, partner_indices, partner_weights))
        with self.autocast():
            predicted_directions = self._compiled_network(images, landmarks)
        squared_distances = (predicted_directions - expected_directions).square().sum(1)
        loss = (squared_distances + _LABEL_NOISE_RADIANS**2).sqrt().mean()
        self.update(_NETWORK_NAME, loss)
        return {"chord": loss}

    @override
    def export(self) -> Export:
        size = self._network.size
        model = PoseEstimator("", self._network, size=size, channels="rgb", range=(-1, 1), needs=["landmarks"])
        return Export(model, ARCHITECTURE, {"size": size})
