"""`train --method warp3d-net`: the settings and losses with which `WarpNet` learns to correct the warp.

The warp samples a turned face at a flow, the input position of each frontal pixel, that a mean 3-D head gives. The
network adds a flow shift, in pixels, and then a retouching: a small change of each pixel's brightness. A target is the
true frontal image. Images are (N, 3, side, side) from -1 to 1, and angles are degrees.

`self.add` gives a network an optimiser and returns the function to call for its forward pass, and `self.update` takes
one optimiser step on a loss. The setting `rate` is the peak learning rate, and `batch` the batch size. `self.images`
converts uint8 images to floats.
"""

from functools import cached_property
from typing import override

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from m2fpa_bench.core.errors import UserError
from m2fpa_bench.models import Frontalizer
from m2fpa_bench.training import Augmentation, Export, Method, Settings, losses
from m2fpa_bench.training.batch import Batch
from m2fpa_bench.training.data import sample_batch_indices

from .network import ARCHITECTURE, MAX_FLOW_SHIFT, WarpNet, WarpNetOutputs
from .operations import resize_maps
from .warp import INPUT_DECLARATION

# The network's name in stored runs.
_NETWORK_NAME = "corrector"
_WEIGHT_DECAY = 0.05
# The training inputs. A face nearer to frontal is returned unchanged, and at a steeper pitch too little of it shows.
_MIN_ANGLE_FROM_FRONTAL = 20
_MAX_PITCH = 35
# Both labelled and estimated poses are inexact, so uniform noise up to this keeps the network from relying on them.
_MAX_POSE_NOISE = 10

# The columns of a batch's uniform `noise`.
_AFFINE_NOISE_COLUMNS = slice(0, 6)
_MIRROR_NOISE_COLUMNS = slice(6, 7)
_BLUR_NOISE_COLUMN = 7
_POSE_NOISE_COLUMNS = slice(8, 10)
# The width of the interval in which each entry of the affine matrix of `_augment_faces` varies.
_AFFINE_NOISE_WIDTH = 0.07
# The blur of `_augment_faces` shrinks the face to this side, and enlarges it again.
_BLUR_SIDE = 64

# The sides at which the pixel loss also compares the faces before and after the retouching.
_UNRETOUCHED_LOSS_SIDE = 64
_COARSE_LOSS_SIDE = 32
# Divides the penalty on the flow shift's size, against that on its curvature.
_SHIFT_PENALTY_DIVISOR = 30
_MIN_FEATURE_MAGNITUDE = 1e-12


class WarpNetSettings(Settings):
    """The settings of `warp3d-net`. Each loss has a weight under its own name.

    Attributes:
        pixel: The weight of the L1 loss at three scales.
        centre: The weight of the squared error over the face's middle columns. Without it, a recognizer rewards a
            profile's outline drawn down the middle of the face.
        perceptual: The weight of the distance between the recognizers' feature maps.
        identity: The weight of the cosine distance between their embeddings.
        input_share: The fraction of the input's own embedding in the identity loss's target. With few training
            subjects, their frontal embeddings alone would teach the network to paint those subjects on anyone.
        smooth: The weight of the penalty on the flow shift's curvature and size.
        retouch: The weight of the penalty on the retouching.
        covers: Whether `WarpNet` may paint the cheek's colour over the middle of a profile. A new run sets it. It is
            False here because a stored run that lacks it has a network without it.
    """

    batch: int = 8
    rate: float = 2e-3
    steps: int = 6000
    augmentation: Augmentation = Augmentation(
        colour=0.25, shift=2.5, landmark_noise=0.5, no_landmarks=0.05, background=0.4, cut_off=0.1, blur=0.1
    )
    pixel: float = 5
    centre: float = 8
    perceptual: float = 1.5
    identity: float = 1.8
    input_share: float = 0.6
    smooth: float = 3
    retouch: float = 0.5
    covers: bool = False


def _augment_faces(faces: Tensor, noise: Tensor, identity_matrix: Tensor) -> Tensor:
    """Apply a small random affine warp, mirroring and blur, which the batch's `noise` determines.

    An adversarial texture, which raises one recognizer's score at one exact position, does not survive this.
    `identity_matrix` is the (2, 3) affine identity on the faces' device.
    """
    matrices = identity_matrix + _AFFINE_NOISE_WIDTH * (noise[:, _AFFINE_NOISE_COLUMNS].view(-1, 2, 3) - 0.5)
    mirror_signs = (noise[:, _MIRROR_NOISE_COLUMNS] - 0.5).sign()
    matrices = torch.stack([matrices[:, 0] * mirror_signs, matrices[:, 1]], 1)
    grid = F.affine_grid(matrices, list(faces.shape), align_corners=False)
    warped_faces = F.grid_sample(faces, grid, padding_mode="border", align_corners=False)
    blurred_faces = resize_maps(resize_maps(warped_faces, _BLUR_SIDE), warped_faces.shape[-1])
    return torch.lerp(warped_faces, blurred_faces, noise[:, _BLUR_NOISE_COLUMN].view(-1, 1, 1, 1))


def _compute_relative_l1(features: Tensor, target_features: Tensor) -> Tensor:
    """Return the L1 distance divided by the target's magnitude. A squared distance would favour blur."""
    distance = F.l1_loss(features, target_features).float()
    return distance / target_features.abs().mean().float().clamp(min=_MIN_FEATURE_MAGNITUDE)


def _compute_smoothness_loss(flow_shift: Tensor) -> Tensor:
    size_penalty = flow_shift.square().mean() / MAX_FLOW_SHIFT**2 / _SHIFT_PENALTY_DIVISOR
    vertical_curvature = flow_shift.diff(n=2, dim=2).square().mean()
    horizontal_curvature = flow_shift.diff(n=2, dim=3).square().mean()
    return size_penalty + vertical_curvature + horizontal_curvature


def _compute_centre_loss(faces: Tensor, target: Tensor) -> Tensor:
    """Return the squared error over the middle quarter of the columns, from the forehead to the chin."""
    side = faces.shape[-1]
    rows = slice(side // 10, side * 7 // 8)
    columns = slice(side * 3 // 8, side * 5 // 8)
    return (faces - target)[..., rows, columns].square().mean()


def _compute_image_losses(outputs: WarpNetOutputs, target: Tensor) -> dict[str, Tensor]:
    scales = [
        outputs.faces,
        resize_maps(outputs.unretouched_faces, _UNRETOUCHED_LOSS_SIDE),
        resize_maps(outputs.faces, _COARSE_LOSS_SIDE),
    ]
    return {
        "pixel": losses.compute_pixel_loss(scales, target),
        "centre": _compute_centre_loss(outputs.faces, target),
        "smooth": _compute_smoothness_loss(outputs.flow_shift),
        "retouch": outputs.retouch.abs().mean(),
    }


class WarpNetMethod(Method):
    """The training of `WarpNet`, on pairs of a turned face and its frontal image."""

    defaults = WarpNetSettings(covers=True)
    # `--identity` names the recognizers of the perceptual and the identity loss.
    options = ("identity",)
    # The step can be captured as a CUDA graph.
    capturable = True
    channels_last = True

    @override
    def build(self) -> None:
        if len(self._eligible_items) == 0:
            raise UserError(
                f"No training image is turned by {_MIN_ANGLE_FROM_FRONTAL} degrees or more with a pitch of at most "
                f"{_MAX_PITCH}, so there is nothing to learn. Train on a set that has such images."
            )
        self._network = WarpNet(self.settings.covers)
        self._compiled_network = self.add(
            _NETWORK_NAME, self._network, self._network.compute_outputs, weight_decay=_WEIGHT_DECAY
        )
        self._frozen_recognizers = [
            self.move_to_device(losses.FrozenRecognizer(recognizer, self.data.size, self.engine.device))
            for recognizer in self.load_identity_recognizers()
        ]
        self._identity_matrix = self.to_device_tensor(np.eye(2, 3, dtype=np.float32))

    @cached_property
    def _eligible_items(self) -> np.ndarray:
        pitch, yaw = self.data.angles.T
        return np.flatnonzero((np.hypot(pitch, yaw) >= _MIN_ANGLE_FROM_FRONTAL) & (abs(pitch) <= _MAX_PITCH))

    @override
    def get_batch_indices(self, step: int) -> list[int]:
        indices = sample_batch_indices(step, self.batch_size, len(self._eligible_items), self.setup.seed)
        return self._eligible_items[indices].tolist()

    def _compute_recognizer_losses(self, faces: Tensor, target: Tensor, batch: Batch) -> dict[str, Tensor]:
        """Return the perceptual and the identity loss of `faces`, each summed over the recognizers."""
        augmented_faces = _augment_faces(faces, batch["noise"], self._identity_matrix)
        augmented_target = _augment_faces(target, batch["noise"], self._identity_matrix)
        # A user's recognizer may give no feature maps, so this sum starts with a zero.
        perceptual_losses = [torch.zeros((), device=faces.device)]
        identity_losses = []
        for recognizer in self._frozen_recognizers:
            with self.autocast():
                # `stages` is the network's method that returns feature maps and then the embedding.
                *feature_maps, embedding = recognizer.extract_features(augmented_faces, "stages")
                with torch.no_grad():
                    *target_maps, target_embedding = recognizer.extract_features(augmented_target, "stages")
                    input_embedding = recognizer.extract_features(self.images(batch["input"]), "stages")[-1]
            mixed_embedding = torch.lerp(
                F.normalize(target_embedding.float()), F.normalize(input_embedding.float()), self.settings.input_share
            )
            identity_losses.append(1 - F.cosine_similarity(embedding.float(), mixed_embedding).mean())
            for feature_map, target_map in zip(feature_maps, target_maps, strict=True):
                perceptual_losses.append(_compute_relative_l1(feature_map, target_map) / len(feature_maps))
        return {"perceptual": torch.stack(perceptual_losses).sum(), "identity": torch.stack(identity_losses).sum()}

    @override
    def step(self, batch: Batch) -> dict[str, Tensor]:
        noisy_pose = batch["angles"] + 2 * _MAX_POSE_NOISE * (batch["noise"][:, _POSE_NOISE_COLUMNS] - 0.5)
        with self.autocast():
            outputs = self._compiled_network(self.images(batch["input"]), noisy_pose, batch["landmarks"])
        target = self.images(batch["target"])
        # The target is made black wherever the generated faces have black padding.
        target = target - (target + 1) * outputs.padding_mask
        step_losses = _compute_image_losses(outputs, target)
        step_losses |= self._compute_recognizer_losses(outputs.faces, target, batch)
        weighted_losses = [getattr(self.settings, name) * loss for name, loss in step_losses.items()]
        self.update(_NETWORK_NAME, torch.stack(weighted_losses).sum())
        return step_losses

    @override
    def compute_debug_outputs(self, batch: Batch) -> dict[str, Tensor]:
        inputs = self.images(batch["input"])
        with torch.no_grad():
            faces = self._network(inputs, batch["angles"], batch["landmarks"])
        return {"input, output, target": losses.create_image_grid(inputs, faces, self.images(batch["target"]))}

    @override
    def export(self) -> Export:
        model = Frontalizer("", self._network, **INPUT_DECLARATION)
        return Export(model, ARCHITECTURE, {"covers": self.settings.covers})
