"""TP-GAN's two-pathway generator, and its discriminator.

Four local pathways each frontalize one patch (see `patches.py`), and the global pathway merges their outputs into its
own frontal face. Faces are (N, 3, size, size) from -1 to 1. `width` scales all channels, and 64 gives the published
ones. A number in a layer's name is its output's side for 128-pixel faces; the names are keys in checkpoints.

The patches are the two eyes, the nose and the mouth. The template is where they lie in an aligned frontal face. A
right-facing face has its nose pointing to the image's right, and the identity code is the global pathway's bottleneck
vector.
"""

from functools import partial
from typing import NamedTuple, override

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..gan.blocks import (
    LEAKY_RELU_SLOPE,
    apply_maxout,
    concatenate_channels,
    create_batch_norm_block,
    create_upsampling_block,
    initialize_dcgan_weights,
)
from . import patches

# The name of the entry point that builds the generator from a checkpoint.
ARCHITECTURE = "tp-gan"
NOISE_SIZE = 100
_ENCODER_STRIDE = 16
_RGB_CHANNELS = 3
# The global pathway's input is the face and its mirror image.
_GLOBAL_INPUT_CHANNELS = 2 * _RGB_CHANNELS
# The second eye is the one that a turned head hides, so its pathway also gets the first eye's patch.
_LOCAL_INPUT_CHANNELS = (_RGB_CHANNELS, 2 * _RGB_CHANNELS, _RGB_CHANNELS, _RGB_CHANNELS)
_create_leaky_relu = partial(nn.LeakyReLU, LEAKY_RELU_SLOPE)


class BatchNormResidualBlock(nn.Module):
    """Two batch-normalised convolutions, added to the input and followed by a leaky ReLU."""

    def __init__(self, channels: int, kernel_size: int = 3) -> None:
        super().__init__()
        self.first = create_batch_norm_block(channels, channels, _create_leaky_relu, kernel_size)
        self.second = create_batch_norm_block(channels, channels, nn.Identity, kernel_size)

    @override
    def forward(self, features: Tensor) -> Tensor:
        return F.leaky_relu(features + self.second(self.first(features)), LEAKY_RELU_SLOPE)


def _create_residual_blocks(channels: int, block_count: int, kernel_size: int = 3) -> nn.Sequential:
    return nn.Sequential(*(BatchNormResidualBlock(channels, kernel_size) for _ in range(block_count)))


def _create_input_layer(in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1) -> nn.Sequential:
    """Create a convolution with a leaky ReLU, and no normalisation."""
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2)
    return nn.Sequential(convolution, _create_leaky_relu())


def _create_stage(
    in_channels: int, out_channels: int, *, stride: int = 1, block_count: int = 0, kernel_size: int = 3
) -> nn.Sequential:
    """Create a batch-normalised convolution, followed by `block_count` residual blocks."""
    convolution = create_batch_norm_block(in_channels, out_channels, _create_leaky_relu, kernel_size, stride)
    return nn.Sequential(convolution, *_create_residual_blocks(out_channels, block_count, kernel_size))


def _create_rgb_layer(in_channels: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(in_channels, _RGB_CHANNELS, 3, padding=1), nn.Tanh())


def _resize_like(images: Tensor, reference: Tensor) -> Tensor:
    return F.interpolate(images, reference.shape[2:], mode="bilinear")


class LocalPathway(nn.Module):
    """A U-Net that frontalizes one patch."""

    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        self.down = nn.ModuleList(
            [
                nn.Sequential(_create_input_layer(in_channels, width), BatchNormResidualBlock(width)),
                _create_stage(width, 2 * width, stride=2, block_count=1),
                _create_stage(2 * width, 4 * width, stride=2, block_count=1),
                _create_stage(4 * width, 8 * width, stride=2, block_count=2),
            ]
        )
        decoder_channels = (4 * width, 2 * width, width)
        self.up = nn.ModuleList(
            nn.Sequential(create_upsampling_block(2 * channels, channels, _create_leaky_relu))
            for channels in decoder_channels
        )
        self.merge = nn.ModuleList(
            _create_stage(2 * channels, channels, block_count=1) for channels in decoder_channels
        )
        self.rgb = _create_rgb_layer(width)

    @override
    def forward(self, patch: Tensor) -> tuple[Tensor, Tensor]:
        """Return the last feature maps, with `width` channels, and the frontal RGB patch, at the input's size."""
        features = patch
        encoder_features = []
        for layer in self.down:
            features = layer(features)
            encoder_features.append(features)
        skip_connections = reversed(encoder_features[:-1])
        for upsample, merge, skip_features in zip(self.up, self.merge, skip_connections, strict=True):
            # An odd side is rounded up on the way down, so the upsampled map can be a pixel too large.
            upsampled = upsample(features)[..., : skip_features.shape[2], : skip_features.shape[3]]
            features = merge(concatenate_channels(upsampled, skip_features))
        return features, self.rgb(features)


class _DecoderLevel(nn.Module):
    """One resolution of the global pathway's decoder.

    It concatenates the previous level's output upsampled by `up`, a skip connection refined by `side`, and any extra
    inputs, and passes them through residual `blocks`.
    """

    def __init__(
        self,
        *,
        previous_channels: int,
        upsampled_channels: int,
        skip_channels: int,
        skip_kernel_size: int = 3,
        extra_channels: int = 0,
        block_count: int = 2,
    ) -> None:
        super().__init__()
        self.out_channels = upsampled_channels + skip_channels + extra_channels
        self.up = create_upsampling_block(previous_channels, upsampled_channels, nn.ReLU)
        self.side = BatchNormResidualBlock(skip_channels, skip_kernel_size)
        self.blocks = _create_residual_blocks(self.out_channels, block_count)

    @override
    def forward(self, previous_features: Tensor, skip_features: Tensor, *extra_inputs: Tensor) -> Tensor:
        return self.blocks(concatenate_channels(self.up(previous_features), self.side(skip_features), *extra_inputs))


class GlobalPathway(nn.Module):
    """The encoder-decoder that sees the whole face. `s8` to `s128` upsample the identity code and the noise alone."""

    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.bottleneck_side = size // _ENCODER_STRIDE
        self.width = width
        half_width = max(1, width // 2)
        quarter_width = max(1, width // 4)
        eighth_width = max(1, width // 8)

        self.conv0 = nn.Sequential(
            _create_input_layer(_GLOBAL_INPUT_CHANNELS, width, kernel_size=7),
            BatchNormResidualBlock(width, kernel_size=7),
        )
        self.conv1 = _create_stage(width, width, stride=2, block_count=1, kernel_size=5)
        self.conv2 = _create_stage(width, 2 * width, stride=2, block_count=1)
        self.conv3 = _create_stage(2 * width, 4 * width, stride=2, block_count=1)
        self.conv4 = _create_stage(4 * width, 8 * width, stride=2, block_count=4)
        self.linear = nn.Linear(8 * width * self.bottleneck_side**2, 8 * width)

        self.s8 = nn.Sequential(nn.Linear(4 * width + NOISE_SIZE, width * self.bottleneck_side**2), nn.ReLU())
        self.s32 = nn.Sequential(nn.ConvTranspose2d(width, half_width, 3, stride=4, output_padding=1), nn.ReLU())
        self.s64 = nn.Sequential(
            nn.ConvTranspose2d(half_width, quarter_width, 3, stride=2, padding=1, output_padding=1), nn.ReLU()
        )
        self.s128 = nn.Sequential(
            nn.ConvTranspose2d(quarter_width, eighth_width, 3, stride=2, padding=1, output_padding=1), nn.ReLU()
        )

        self.level8 = _create_residual_blocks(9 * width, block_count=3, kernel_size=2)
        self.level16 = _DecoderLevel(previous_channels=9 * width, upsampled_channels=8 * width, skip_channels=4 * width)
        self.level32 = _DecoderLevel(
            previous_channels=self.level16.out_channels,
            upsampled_channels=4 * width,
            skip_channels=2 * width + _GLOBAL_INPUT_CHANNELS + half_width,
        )
        self.level64 = _DecoderLevel(
            previous_channels=self.level32.out_channels,
            upsampled_channels=2 * width,
            skip_channels=width + _GLOBAL_INPUT_CHANNELS + quarter_width,
            skip_kernel_size=5,
            extra_channels=_RGB_CHANNELS,
        )
        self.level128 = _DecoderLevel(
            previous_channels=self.level64.out_channels,
            upsampled_channels=width,
            skip_channels=width + _GLOBAL_INPUT_CHANNELS + eighth_width,
            skip_kernel_size=7,
            # The half-size face, and the local pathways' features and patches.
            extra_channels=_RGB_CHANNELS + width + _RGB_CHANNELS,
            block_count=0,
        )

        self.rgb32 = _create_rgb_layer(self.level32.out_channels)
        self.rgb64 = _create_rgb_layer(self.level64.out_channels)
        self.rgb128 = nn.Sequential(
            BatchNormResidualBlock(self.level128.out_channels, kernel_size=5),
            _create_stage(self.level128.out_channels, width, kernel_size=5),
            BatchNormResidualBlock(width),
            _create_stage(width, half_width),
            _create_rgb_layer(half_width),
        )

    @override
    def forward(
        self, faces: Tensor, noise: Tensor, local_features: Tensor, local_patches: Tensor
    ) -> tuple[list[Tensor], Tensor]:
        """Generate the frontal faces.

        Args:
            faces: The right-facing input faces.
            noise: (N, NOISE_SIZE).
            local_features: (N, width, size, size), the local pathways' feature maps pasted on the template.
            local_patches: (N, 3, size, size), the local pathways' frontal patches pasted on the template.

        Returns:
            The faces at a quarter, half and full size, and the identity code (N, 4 * width).
        """
        inputs = concatenate_channels(faces, faces.flip(3)).contiguous(memory_format=torch.channels_last)
        conv0 = self.conv0(inputs)
        conv1 = self.conv1(conv0)
        conv2 = self.conv2(conv1)
        conv3 = self.conv3(conv2)
        conv4 = self.conv4(conv3)
        identity_code = apply_maxout(self.linear(conv4.flatten(1)), 4 * self.width)

        flat_s8 = self.s8(concatenate_channels(identity_code, noise))
        s8 = flat_s8.view(-1, self.bottleneck_side, self.bottleneck_side, self.width).permute(0, 3, 1, 2)
        s32 = self.s32(s8)
        s64 = self.s64(s32)

        level8 = self.level8(concatenate_channels(s8, conv4))
        level16 = self.level16(level8, conv3)
        skip32 = concatenate_channels(conv2, _resize_like(inputs, conv2), s32)
        level32 = self.level32(level16, skip32)
        quarter_size_faces = self.rgb32(level32)
        skip64 = concatenate_channels(conv1, _resize_like(inputs, conv1), s64)
        level64 = self.level64(level32, skip64, _resize_like(quarter_size_faces, conv1))
        half_size_faces = self.rgb64(level64)
        skip128 = concatenate_channels(conv0, inputs, self.s128(s64))
        level128 = self.level128(level64, skip128, _resize_like(half_size_faces, inputs), local_features, local_patches)
        return [quarter_size_faces, half_size_faces, self.rgb128(level128)], identity_code


class PathwayOutputs(NamedTuple):
    """The outputs of both pathways, for inputs that were mirrored to be right-facing.

    Attributes:
        scales: The frontal faces at a quarter, half and full size.
        frontal_patches: The four patches from the local pathways.
        identity_code: (N, 4 * width), the global pathway's bottleneck.
    """

    scales: list[Tensor]
    frontal_patches: list[Tensor]
    identity_code: Tensor


class TpGanGenerator(nn.Module):
    """Map faces at any pose to frontal faces. `whole` is the global pathway, and `local` has the four local ones."""

    # The model loader reads these: the inputs besides the faces, and the faster backends that are tested.
    # `half` is reduced precision.
    needs = ("pose", "landmarks")
    backends = ("half",)

    def __init__(self, size: int, width: int = 64) -> None:
        super().__init__()
        self.size = size
        self._paddings = patches.compute_template_paddings(size)
        self.whole = GlobalPathway(size, width)
        self.local = nn.ModuleList(LocalPathway(in_channels, width) for in_channels in _LOCAL_INPUT_CHANNELS)
        initialize_dcgan_weights(self)

    def run_pathways(self, faces: Tensor, pose: Tensor, landmarks: Tensor, noise: Tensor) -> PathwayOutputs:
        """Mirror the left-facing faces, and run both pathways. The outputs are not mirrored back.

        Args:
            faces: The input faces.
            pose: (N, 2), their pitch and yaw in degrees.
            landmarks: (N, 5, 2), their landmarks in pixels.
            noise: (N, NOISE_SIZE).
        """
        faces = patches.mirror_left_facing_images(faces, pose)
        landmarks = patches.mirror_left_facing_landmarks(landmarks, pose, self.size)
        near_eye, far_eye, nose, mouth = patches.crop_patches(faces, landmarks, pose[:, 1].abs())
        local_inputs = (near_eye, concatenate_channels(far_eye, near_eye), nose, mouth)
        patch_features = []
        frontal_patches = []
        for pathway, local_input in zip(self.local, local_inputs, strict=True):
            features, frontal_patch = pathway(local_input.contiguous(memory_format=torch.channels_last))
            patch_features.append(features)
            frontal_patches.append(frontal_patch)
        # Pasting pads with 0, and the shift makes that black, which is -1.
        pasted_patches = patches.paste_patches([patch + 1 for patch in frontal_patches], self._paddings) - 1
        pasted_features = patches.paste_patches(patch_features, self._paddings)
        scales, identity_code = self.whole(faces, noise, pasted_features, pasted_patches)
        return PathwayOutputs(scales, frontal_patches, identity_code)

    @override
    def forward(self, faces: Tensor, pose: Tensor, landmarks: Tensor) -> Tensor:
        zero_noise = faces.new_zeros(faces.shape[0], NOISE_SIZE)
        frontal_faces = self.run_pathways(faces, pose, landmarks, zero_noise).scales[-1]
        return patches.mirror_left_facing_images(frontal_faces, pose)


def create_tp_gan_discriminator(width: int = 64) -> nn.Sequential:
    """Create the network that maps faces to logits (N, 1, size / 32, size / 32) for being real."""
    discriminator = nn.Sequential(
        _create_input_layer(_RGB_CHANNELS, width, stride=2),
        _create_stage(width, 2 * width, stride=2),
        _create_stage(2 * width, 4 * width, stride=2),
        _create_stage(4 * width, 8 * width, stride=2, block_count=1),
        _create_stage(8 * width, 8 * width, stride=2, block_count=1),
        nn.Conv2d(8 * width, 1, 1),
    )
    initialize_dcgan_weights(discriminator)
    return discriminator
