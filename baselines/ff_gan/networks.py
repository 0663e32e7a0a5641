"""FF-GAN's regressor, generator and discriminator. No layer table is published, so all layers are our own choice.

The regressor estimates a face's coefficients: its pose, and its shape in a 3-D morphable head model. The generator is
conditioned on them. Faces are (N, 3, size, size) from -1 to 1, and `width` scales each network's channels.
"""

from itertools import pairwise
from typing import override

import torch
from torch import Tensor, nn

from ..dr_gan.networks import DrGanEncoder
from ..gan.blocks import LEAKY_RELU_SLOPE, concatenate_channels
from ..gan.encoder_decoder import EncoderDecoder

# The name of the entry point that builds the generator from a checkpoint.
ARCHITECTURE = "ff-gan"
# The coefficients are the pitch and yaw in radians, then the head's 12 identity and 3 expression coefficients.
ANGLE_COUNT = 2
COEFFICIENT_COUNT = ANGLE_COUNT + 15
# The number of full-size maps into which the coefficients are decoded.
_COEFFICIENT_CHANNELS = 5
_DISCRIMINATOR_STRIDE = 32


class CoefficientRegressor(nn.Module):
    """Map faces to their coefficients (N, COEFFICIENT_COUNT), in float32.

    It reuses the encoder of DR-GAN, another of the GANs.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.encoder = DrGanEncoder(width)
        self.linear = nn.Linear(self.encoder.code_size, COEFFICIENT_COUNT)

    @override
    def forward(self, faces: Tensor) -> Tensor:
        return self.linear(self.encoder(faces)).float()


def mirror_coefficients(coefficients: Tensor) -> Tensor:
    """Return the coefficients of the mirror images: the yaw changes its sign, and the head is taken as symmetric."""
    pitch = coefficients[:, :1]
    mirrored_yaw = -coefficients[:, 1:ANGLE_COUNT]
    return torch.cat([pitch, mirrored_yaw, coefficients[:, ANGLE_COUNT:]], 1)


class FfGanGenerator(EncoderDecoder):
    """Map faces at any pose to frontal faces. It contains the regressor, so inference needs no labels."""

    # The faster inference backends that are tested with this network. `half` is reduced precision.
    backends = ("half",)

    def __init__(self, size: int, width: int = 64) -> None:
        super().__init__(size, width, in_channels=3 + _COEFFICIENT_CHANNELS, slope=LEAKY_RELU_SLOPE)
        half_width = max(1, width // 2)
        self.coefficient_linear = nn.Linear(COEFFICIENT_COUNT, width * self.bottleneck_side**2)
        self.coefficient_decoder = nn.ModuleList(
            [
                self.create_upsampling(width, half_width, factor=4),
                self.create_upsampling(half_width, _COEFFICIENT_CHANNELS, factor=4),
            ]
        )
        self.output = self.create_convolution(self.full_size_channels, half_width, 3)
        self.rgb = nn.Conv2d(half_width, 3, 3, padding=1)
        self.initialize_weights()
        # It is added last, because `initialize_weights` handles only the encoder-decoder's kinds of layer.
        self.regressor = CoefficientRegressor(half_width)

    def generate_from_coefficients(self, faces: Tensor, coefficients: Tensor) -> Tensor:
        """Return the frontal views of `faces`, conditioned on their `coefficients` (N, COEFFICIENT_COUNT)."""
        # The side of the encoder's smallest feature maps, 1/16 of the faces'.
        side = self.bottleneck_side
        coefficient_maps = self.coefficient_linear(coefficients).view(-1, side, side, self.width).permute(0, 3, 1, 2)
        for layer in self.coefficient_decoder:
            coefficient_maps = layer(coefficient_maps)
        inputs = concatenate_channels(faces, coefficient_maps).contiguous(memory_format=torch.channels_last)
        features = self.compute_features(inputs, faces)
        return torch.tanh(self.rgb(self.output(features.full_size)))

    def generate_with_mirror(self, faces: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the coefficients of `faces`, their frontal views, and the frontal views of their mirror images."""
        coefficients = self.regressor(faces)
        doubled_faces = torch.cat([faces, faces.flip(3)])
        doubled_coefficients = torch.cat([coefficients, mirror_coefficients(coefficients)])
        doubled_outputs = self.generate_from_coefficients(doubled_faces, doubled_coefficients)
        outputs, mirror_outputs = doubled_outputs.float().chunk(2)
        return coefficients, outputs, mirror_outputs

    @override
    def forward(self, faces: Tensor) -> Tensor:
        return self.generate_from_coefficients(faces, self.regressor(faces))


class FfGanDiscriminator(nn.Module):
    """Map faces to logits (N, 1) for being real, with five convolutions of stride 2 and a linear layer."""

    def __init__(self, size: int, width: int = 64) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for in_channels, out_channels in pairwise([3, width, 2 * width, 4 * width, 8 * width, 8 * width]):
            convolution = nn.Conv2d(in_channels, out_channels, 4, stride=2, padding=1)
            nn.init.kaiming_normal_(convolution.weight, LEAKY_RELU_SLOPE)
            self.layers.extend([convolution, nn.LeakyReLU(LEAKY_RELU_SLOPE)])
        self.linear = nn.Linear(8 * width * (size // _DISCRIMINATOR_STRIDE) ** 2, 1)

    @override
    def forward(self, faces: Tensor) -> Tensor:
        return self.linear(self.layers(faces).flatten(1))
