"""CAPG-GAN's generator and discriminators.

The generator is told the input's pose and the pose to generate as heat maps of five landmarks: the eyes, the nose tip
and the mouth's corners. Training takes the second heat map from the target, the true image at that pose. Inference has
no target, so it looks the landmarks up by pose in `LandmarkTemplates`.

Faces are (N, 3, size, size) from -1 to 1, landmarks are (N, 5, 2) in pixels, and a pose is (N, 2), pitch and yaw in
degrees. `width` scales all channels, and 64 gives the published ones.
"""

from itertools import pairwise
from typing import override

import numpy as np
import torch
from torch import Tensor, nn

from m2fpa_bench.core import frame

from ..gan.blocks import concatenate_channels, create_instance_norm_block
from ..gan.encoder_decoder import EncoderDecoder

# The name of the entry point that builds the generator from a checkpoint.
ARCHITECTURE = "capg-gan"
# In pixels of a 128-pixel image.
_HEAT_MAP_SIGMA = 2
# The face's three channels, and two heat maps.
_GENERATOR_INPUT_CHANNELS = 5
_DISCRIMINATOR_STRIDES = (2, 2, 2, 2, 1)
# The templates lie on a grid of poses. These are in degrees.
_MAX_GRID_ANGLE = 90
_GRID_PITCH_SPACING = 15
_GRID_YAW_SPACING = 7.5
# The sigma of the Gaussian that weights training images by their distance from a grid pose.
_POSE_WEIGHT_SIGMA = 3


def render_heat_map(landmarks: Tensor, size: int) -> Tensor:
    """Return (N, 1, size, size): the maximum of five Gaussians of height 1, one on each of `landmarks`."""
    pixel_indices = torch.arange(size, device=landmarks.device)
    distances_in_sigmas = (pixel_indices - landmarks[..., None]) * (frame.DEFAULT_SIZE / size / _HEAT_MAP_SIGMA)
    x_profiles, y_profiles = (-0.5 * distances_in_sigmas**2).exp().unbind(2)
    return (y_profiles[..., None] * x_profiles[..., None, :]).amax(1, keepdim=True)


def _create_pose_grid() -> np.ndarray:
    """Return the pitch and yaw (template count, 2) of the templates, from the lowest to the highest."""
    pitches = np.arange(-_MAX_GRID_ANGLE, _MAX_GRID_ANGLE + 1, _GRID_PITCH_SPACING)
    yaws = np.arange(-_MAX_GRID_ANGLE, _MAX_GRID_ANGLE + 1, _GRID_YAW_SPACING)
    return np.stack(np.meshgrid(pitches, yaws, indexing="ij"), -1).reshape(-1, 2).astype(np.float32)


class LandmarkTemplates(nn.Module):
    """Map a pose to the mean landmarks of the training images at that pose, by bilinear interpolation on a grid.

    Attributes:
        poses: (template count, 2), the grid's poses.
        spacing: (2,), the grid's spacing in pitch and in yaw.
        points: (template count, 5, 2), the landmarks at each of `poses`.
    """

    poses: Tensor
    spacing: Tensor
    points: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("poses", torch.tensor(_create_pose_grid()))
        self.register_buffer("spacing", torch.tensor([_GRID_PITCH_SPACING, _GRID_YAW_SPACING]))
        self.register_buffer("points", torch.zeros(len(self.poses), 5, 2))

    def fit_landmarks(self, poses: np.ndarray, landmarks: np.ndarray, size: int) -> None:
        """Set the templates from the `poses` and `landmarks` of training images of `size` pixels.

        Each image also counts as its mirror image. A grid pose that no image has gets the nearest images' landmarks.
        """
        landmarks = landmarks.astype(np.float64)
        mirrored_landmarks = frame.mirror_landmarks(landmarks, size)
        all_landmarks = np.concatenate([landmarks, mirrored_landmarks])
        all_poses = np.concatenate([poses, poses * (1, -1)])
        for index, grid_pose in enumerate(_create_pose_grid()):
            squared_distances = ((all_poses - grid_pose) ** 2).sum(axis=1)
            weights = np.exp((squared_distances.min() - squared_distances) / (2 * _POSE_WEIGHT_SIGMA**2))
            self.points[index] = torch.tensor(np.average(all_landmarks, 0, weights))

    @override
    def forward(self, pose: Tensor) -> Tensor:
        pose = pose.clamp(self.poses[0], self.poses[-1])
        distances_in_cells = ((pose[:, None] - self.poses) / self.spacing).abs()
        bilinear_weights = (1 - distances_in_cells).clamp(min=0).prod(2)
        return (bilinear_weights[..., None, None] * self.points).sum(1)


class CapgGanGenerator(EncoderDecoder):
    """Generate the subject of each face at a requested pose.

    `conv5` and `conv6` give the faces at a quarter and half size, and `conv7` to `conv9` at full size. These names are
    keys in checkpoints. A `slope` of 0 gives plain ReLUs.
    """

    # The model loader reads these: the inputs besides the faces, and the faster backends that are tested.
    # `half` is reduced precision.
    needs = ("landmarks", "target_pose")
    backends = ("half",)

    def __init__(self, size: int, width: int = 64) -> None:
        super().__init__(size, width, in_channels=_GENERATOR_INPUT_CHANNELS, slope=0)
        half_width = max(1, width // 2)
        self.size = size
        self.templates = LandmarkTemplates()
        self.conv5 = nn.Conv2d(4 * width, 3, 3, padding=1)
        self.conv6 = nn.Conv2d(2 * width, 3, 3, padding=1)
        self.conv7 = self.create_convolution(self.full_size_channels, width, 5)
        self.conv8 = self.create_convolution(width, half_width, 3)
        self.conv9 = nn.Conv2d(half_width, 3, 3, padding=1)
        self.initialize_weights()

    def generate_all_scales(self, faces: Tensor, input_heat_map: Tensor, target_heat_map: Tensor) -> list[Tensor]:
        """Return `faces` at the pose of `target_heat_map`, at a quarter, half and full size."""
        inputs = concatenate_channels(faces, input_heat_map, target_heat_map)
        features = self.compute_features(inputs.contiguous(memory_format=torch.channels_last), faces)
        unbounded_scales = [
            self.conv5(features.quarter_size),
            self.conv6(features.half_size),
            self.conv9(self.conv8(self.conv7(features.full_size))),
        ]
        return [torch.tanh(images) for images in unbounded_scales]

    @override
    def forward(self, faces: Tensor, landmarks: Tensor, target_pose: Tensor) -> Tensor:
        input_heat_map = render_heat_map(landmarks, self.size)
        target_heat_map = render_heat_map(self.templates(target_pose), self.size)
        return self.generate_all_scales(faces, input_heat_map, target_heat_map)[-1]


class ConditionalDiscriminator(nn.Module):
    """Map faces and a condition (N, condition_channels, size, size) to a map of logits for being a real pair.

    `verdict` is the layer that gives the logits; its name is a key in stored runs.

    The condition is the input image for one discriminator, and the target's heat map for the other.
    """

    def __init__(self, condition_channels: int, width: int = 64) -> None:
        super().__init__()
        channels = [3 + condition_channels, width, 2 * width, 4 * width, 8 * width, 8 * width]
        self.layers = nn.Sequential()
        for (in_channels, out_channels), stride in zip(pairwise(channels), _DISCRIMINATOR_STRIDES, strict=True):
            self.layers.append(create_instance_norm_block(in_channels, out_channels, kernel_size=4, stride=stride))
        self.verdict = nn.Conv2d(8 * width, 1, 4, padding=1)

    @override
    def forward(self, faces: Tensor, condition: Tensor) -> Tensor:
        inputs = concatenate_channels(faces, condition).contiguous(memory_format=torch.channels_last)
        return self.verdict(self.layers(inputs))
