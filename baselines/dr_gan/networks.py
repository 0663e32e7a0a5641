"""DR-GAN's encoder, generator and discriminator.

The encoder reduces a face to an identity code, from which the decoder generates the face at a requested pose. Faces are
(N, 3, size, size) from -1 to 1. Each network's `width` scales its channels, and 64 gives the published ones.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, override

import torch
from torch import Tensor, nn

from ..gan.blocks import (
    concatenate_channels,
    create_batch_norm_block,
    create_upsampling_block,
    initialize_dcgan_weights,
)

# The name of the entry point that builds the generator from a checkpoint.
ARCHITECTURE = "dr-gan"
# The length of the random vector that the generator gets besides the identity code and the pose.
NOISE_SIZE = 50
_POSE_CODE_SIZE = 20
_ANGLE_COUNT = 2
_PUBLISHED_WIDTH = 64
_ENCODER_STRIDE = 16
# Each layer's published channels, grouped into stages of one resolution.
_Stages = tuple[tuple[int, ...], ...]
_ENCODER_STAGES = ((32, 64), (64, 64, 128), (128, 96, 192), (192, 128, 256), (256, 160, 320))
_DECODER_STAGES = ((160, 256), (256, 128, 192), (192, 96, 128), (128, 64, 64), (64, 32))


def _scale_channels(published_channels: int, width: int) -> int:
    return max(1, published_channels * width // _PUBLISHED_WIDTH)


def _create_layers(
    in_channels: int, stages: _Stages, width: int, create_resampling_block: Callable[..., nn.Module]
) -> nn.Sequential:
    """Create the layers of `stages`. `create_resampling_block` makes the first layer of each stage but the first."""
    layers = nn.Sequential()
    for stage_index, stage in enumerate(stages):
        for layer_index, published_channels in enumerate(stage):
            out_channels = _scale_channels(published_channels, width)
            if stage_index > 0 and layer_index == 0:
                layers.append(create_resampling_block(in_channels, out_channels, nn.ELU))
            else:
                layers.append(create_batch_norm_block(in_channels, out_channels, nn.ELU))
            in_channels = out_channels
    return layers


class DrGanEncoder(nn.Module):
    """Map faces to identity codes (N, code_size)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = _create_layers(3, _ENCODER_STAGES, width, partial(create_batch_norm_block, stride=2))
        self.code_size = _scale_channels(_ENCODER_STAGES[-1][-1], width)

    @override
    def forward(self, faces: Tensor) -> Tensor:
        return self.layers(faces).mean((2, 3))


class DrGanGenerator(nn.Module):
    """Generate the subject of each face at a requested pose."""

    # The model loader reads these: the inputs besides the faces, the faster backends that are tested (`half` is reduced
    # precision), and the submodule that serves when the checkpoint is used as a recognizer.
    needs = ("target_pose",)
    backends = ("half",)
    recognizer = "encoder"

    def __init__(self, size: int, width: int = 64) -> None:
        super().__init__()
        self.encoder = DrGanEncoder(width)
        self.bottleneck_side = size // _ENCODER_STRIDE
        code_size = self.encoder.code_size
        self.pose = nn.Sequential(nn.Linear(_ANGLE_COUNT, _POSE_CODE_SIZE), nn.ELU())
        self.linear = nn.Linear(code_size + _POSE_CODE_SIZE + NOISE_SIZE, code_size * self.bottleneck_side**2)
        self.decoder = _create_layers(code_size, _DECODER_STAGES, width, create_upsampling_block)
        self.rgb = nn.Conv2d(_scale_channels(_DECODER_STAGES[-1][-1], width), 3, 3, padding=1)
        initialize_dcgan_weights(self)
        # With DCGAN's small weights, the two angles would be negligible beside the noise.
        nn.init.normal_(self.pose[0].weight)  # type: ignore[arg-type]

    @override
    def forward(self, faces: Tensor, target_pose: Tensor, noise: Tensor | None = None) -> Tensor:
        """Return the generated faces.

        Args:
            faces: The input faces.
            target_pose: (N, 2), the pitch and yaw to generate, in degrees.
            noise: (N, NOISE_SIZE), from -1 to 1. The default is zeros, which makes inference deterministic.
        """
        identity_code = self.encoder(faces)
        if noise is None:
            noise = identity_code.new_zeros(identity_code.shape[0], NOISE_SIZE)
        pose_code = self.pose(target_pose * (torch.pi / 180))
        flat_features = self.linear(concatenate_channels(identity_code, pose_code, noise))
        side = self.bottleneck_side
        features = flat_features.view(-1, side, side, identity_code.shape[1]).permute(0, 3, 1, 2)
        return torch.tanh(self.rgb(self.decoder(features)))


class DrGanPredictions(NamedTuple):
    """The discriminator's outputs, in float32.

    Attributes:
        subject_logits: (N, subject count), one logit for each training subject.
        pose_radians: (N, 2), the pitch and yaw.
        real_logits: (N, 1), the logit for the face being real.
    """

    subject_logits: Tensor
    pose_radians: Tensor
    real_logits: Tensor


class DrGanDiscriminator(nn.Module):
    """Predict each face's subject and pose, and whether it is real."""

    def __init__(self, subject_count: int, width: int = 64) -> None:
        super().__init__()
        self.encoder = DrGanEncoder(width)
        self._output_sizes = [subject_count, _ANGLE_COUNT, 1]
        self.linear = nn.Linear(self.encoder.code_size, sum(self._output_sizes))
        initialize_dcgan_weights(self)

    @override
    def forward(self, faces: Tensor) -> DrGanPredictions:
        predictions = self.linear(self.encoder(faces)).float()
        return DrGanPredictions(*predictions.split(self._output_sizes, 1))
