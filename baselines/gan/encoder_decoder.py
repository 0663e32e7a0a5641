"""The encoder-decoder with skip connections that the generators of M2FPA's GAN, CAPG-GAN and FF-GAN share.

Layer names (`conv0`, `fc1`, `dec0_1`...) are those of the generator's table in the supplement of the M2FPA paper. They
are also keys in checkpoints.

The identity code is the bottleneck: one vector (N, 4 * width) for each face. The decoder reads it and the encoder's
skip connections.
"""

from typing import Any, NamedTuple, override

from torch import Tensor, nn
from torch.nn import functional as F

from .blocks import apply_maxout, concatenate_channels

ENCODER_STRIDE = 16
_RGB_CHANNELS = 3
# A layer's initial weights have the variance of this gain over its fan-in.
_VARIANCE_GAIN = 1.5
# The factor on the initial weights of a residual block's second convolution.
_RESIDUAL_WEIGHT_SCALE = 0.1


class ResidualBlock(nn.Module):
    """Two 3x3 convolutions with a leaky ReLU between them, added to the input."""

    def __init__(self, channels: int, slope: float) -> None:
        super().__init__()
        self.first = _create_stage(nn.Conv2d(channels, channels, 3, padding=1), slope)
        self.second = nn.Conv2d(channels, channels, 3, padding=1)

    @override
    def forward(self, features: Tensor) -> Tensor:
        return features + self.second(self.first(features))


def _create_stage(layer: nn.Conv2d | nn.ConvTranspose2d, slope: float, block_count: int = 0) -> nn.Sequential:
    """Return `layer`, followed by a leaky ReLU and `block_count` residual blocks."""
    blocks = [ResidualBlock(layer.out_channels, slope) for _ in range(block_count)]
    return nn.Sequential(layer, nn.LeakyReLU(slope, inplace=True), *blocks)


class DecoderFeatures(NamedTuple):
    """The decoder's feature maps at three resolutions.

    Attributes:
        quarter_size: The output of `dec2`, with 4 * width channels.
        half_size: The output of `dec3`, with 2 * width channels.
        full_size: The output of `dec4` concatenated with its skip connections, with `full_size_channels` channels.
    """

    quarter_size: Tensor
    half_size: Tensor
    full_size: Tensor


class EncoderDecoder(nn.Module):
    """The layers `conv0` to `dec4`, which have no normalisation.

    A subclass adds the layers that turn `DecoderFeatures` into images, and then calls `initialize_weights`.

    Args:
        size: The side of the images, in pixels.
        width: The first layer's channels, which all others are proportional to. The paper has 64.
        in_channels: The channels of the input: the image's three, and those of any conditioning maps.
        slope: The negative slope of the leaky ReLUs. 0 gives plain ReLUs.
    """

    def __init__(self, size: int, width: int, in_channels: int, slope: float) -> None:
        super().__init__()
        self.width = width
        self.bottleneck_side = size // ENCODER_STRIDE
        self._slope = slope
        # An attribute, so that `m2fpa_gan/on_gpu.py` can replace it with a faster kernel.
        self.concatenate = concatenate_channels
        half_width = max(1, width // 2)
        quarter_width = max(1, width // 4)
        eighth_width = max(1, width // 8)
        self.full_size_channels = 2 * width + eighth_width + _RGB_CHANNELS

        self.conv0 = self.create_convolution(in_channels, width, 7, block_count=1)
        self.conv1 = self.create_convolution(width, width, 5, stride=2, block_count=1)
        self.conv2 = self.create_convolution(width, 2 * width, 3, stride=2, block_count=1)
        self.conv3 = self.create_convolution(2 * width, 4 * width, 3, stride=2, block_count=1)
        self.conv4 = self.create_convolution(4 * width, 8 * width, 3, stride=2, block_count=1)
        self.fc1 = nn.Linear(8 * width * self.bottleneck_side**2, 8 * width)
        self.fc2 = nn.Linear(4 * width, width * self.bottleneck_side**2)
        # dec0 upsamples the identity code alone.
        self.dec0_1 = self.create_upsampling(width, half_width, factor=4)
        self.dec0_2 = self.create_upsampling(half_width, quarter_width)
        self.dec0_3 = self.create_upsampling(quarter_width, eighth_width)
        # Each sum lists the channels that `compute_features` concatenates for the layer.
        self.dec1 = self.create_upsampling(width + 8 * width, 8 * width, block_count=2)
        self.dec2 = self.create_upsampling(8 * width + 4 * width, 4 * width, block_count=2)
        self.dec3 = self.create_upsampling(4 * width + 2 * width + half_width + _RGB_CHANNELS, 2 * width, block_count=2)
        self.dec4 = self.create_upsampling(2 * width + width + quarter_width + _RGB_CHANNELS, width, block_count=2)

    def create_convolution(
        self, in_channels: int, out_channels: int, kernel_size: int, stride: int = 1, block_count: int = 0
    ) -> nn.Sequential:
        """Create a padded convolution with its activation, followed by `block_count` residual blocks."""
        convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2)
        return _create_stage(convolution, self._slope, block_count)

    def create_upsampling(
        self, in_channels: int, out_channels: int, factor: int = 2, block_count: int = 0
    ) -> nn.Sequential:
        """Create a transposed convolution that multiplies the side by `factor`, followed by residual blocks."""
        convolution = nn.ConvTranspose2d(in_channels, out_channels, kernel_size=factor, stride=factor)
        return _create_stage(convolution, self._slope, block_count)

    @property
    def is_on_meta_device(self) -> bool:
        """Whether the weights have no values, as in a network that is built to load a checkpoint."""
        return self.fc1.weight.is_meta

    def initialize_weights(self) -> None:
        """Initialise the stages to keep the variance, and the residual blocks to be close to the identity function.

        This keeps a deep network without normalisation stable. Each `nn.Sequential` must start with a convolution.
        """
        if self.is_on_meta_device:
            return
        for module in self.modules():
            if isinstance(module, nn.Sequential):
                convolution: Any = module[0]
                fan_in = convolution.in_channels
                # The transposed convolutions' kernels do not overlap, so each output has one input position.
                if isinstance(convolution, nn.Conv2d):
                    fan_in *= convolution.kernel_size[0] ** 2
                nn.init.normal_(convolution.weight, std=(_VARIANCE_GAIN / fan_in) ** 0.5)
            elif isinstance(module, ResidualBlock):
                module.second.weight.data.mul_(_RESIDUAL_WEIGHT_SCALE)

    def compute_features(self, inputs: Tensor, images: Tensor) -> DecoderFeatures:
        """Run the encoder and the decoder.

        Args:
            inputs: (N, in_channels, size, size), the images concatenated with any conditioning maps.
            images: (N, 3, size, size), which the decoder also reads at each resolution.
        """
        conv0 = self.conv0(inputs)
        conv1 = self.conv1(conv0)
        conv2 = self.conv2(conv1)
        conv3 = self.conv3(conv2)
        conv4 = self.conv4(conv3)
        identity_code = apply_maxout(self.fc1(conv4.flatten(1)), 4 * self.width)
        fc2 = self.fc2(identity_code).reshape(-1, self.width, self.bottleneck_side, self.bottleneck_side)
        dec0_1 = self.dec0_1(fc2)
        dec0_2 = self.dec0_2(dec0_1)
        dec0_3 = self.dec0_3(dec0_2)
        dec1 = self.dec1(self.concatenate(fc2, conv4))
        dec2 = self.dec2(self.concatenate(dec1, conv3))
        dec3 = self.dec3(self.concatenate(dec2, conv2, dec0_1, F.avg_pool2d(images, 4)))
        dec4 = self.dec4(self.concatenate(dec3, conv1, dec0_2, F.avg_pool2d(images, 2)))
        return DecoderFeatures(dec2, dec3, self.concatenate(dec4, conv0, dec0_3, images))
