"""The generator of the M2FPA paper. Layer names are those of the table in the paper's supplement.

The base class has the layers `conv0` to `dec4`. `conv5` and `rgb5` give the faces at a quarter size, `conv6` and `rgb6`
at half size, and `conv7` to `conv9` at full size.
"""

from collections.abc import Mapping
from typing import Any, override

import torch
from torch import Tensor, nn

from ..gan.blocks import GAN_PIXEL_FORMAT, LEAKY_RELU_SLOPE
from ..gan.encoder_decoder import ENCODER_STRIDE, DecoderFeatures, EncoderDecoder

# The name of the entry point that builds this network from a checkpoint.
ARCHITECTURE = "m2fpa-gan"


class M2fpaGenerator(EncoderDecoder):
    """Map faces (N, 3, size, size) at any pose to frontal faces, both from -1 to 1.

    Args:
        size: The side of the images, in pixels.
        width: The first layer's channels. The paper has 64.
    """

    # The faster inference backends that are tested with this network: the ncnn library, reduced precision, and our
    # fused Triton kernels.
    backends = ("ncnn", "half", "triton")

    def __init__(self, size: int, width: int = 64) -> None:
        super().__init__(size, width, in_channels=3, slope=LEAKY_RELU_SLOPE)
        half_width = max(1, width // 2)
        self.conv5 = self.create_convolution(4 * width, width, 3)
        self.conv6 = self.create_convolution(2 * width, half_width, 3)
        self.rgb5 = nn.Conv2d(width, 3, 1)
        self.rgb6 = nn.Conv2d(half_width, 3, 1)
        self.conv7 = nn.Conv2d(self.full_size_channels, 3, 5, padding=2)
        self.conv8 = nn.Conv2d(3, 3, 3, padding=1)
        self.conv9 = nn.Conv2d(3, 3, 3, padding=1)
        self.initialize_weights()
        # On the meta device, where a network is built to load a checkpoint, weights have no values.
        if not self.is_on_meta_device:
            # The last two layers start as the identity function.
            nn.init.dirac_(self.conv8.weight)
            nn.init.dirac_(self.conv9.weight)

    @staticmethod
    def describe(state_dict: Mapping[str, Tensor]) -> dict[str, Any] | None:
        """Infer a checkpoint's metadata from a bare `state_dict`. The checkpoint loader looks for this method by name.

        Returns:
            The model's kind, this class's arguments and the input format, or None if `state_dict` is another network's.
        """
        if not {"dec0_1.0.weight", "fc2.bias"} <= state_dict.keys():
            return None
        width = len(state_dict["dec0_1.0.weight"])
        bottleneck_side = round((len(state_dict["fc2.bias"]) / width) ** 0.5)
        size = ENCODER_STRIDE * bottleneck_side
        return {
            "kind": "frontalizer",
            "arguments": {"size": size, "width": width},
            "input": {"size": size, **GAN_PIXEL_FORMAT},
        }

    def _decode_full_size(self, features: DecoderFeatures) -> Tensor:
        return torch.tanh(self.conv9(self.conv8(self.conv7(features.full_size))))

    @override
    def forward(self, faces: Tensor) -> Tensor:
        return self._decode_full_size(self.compute_features(faces, faces))

    def generate_all_scales(self, faces: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the frontal faces at a quarter, half and full size. Only training needs the first two."""
        features = self.compute_features(faces, faces)
        full_size_faces = self._decode_full_size(features)
        quarter_size_faces = torch.tanh(self.rgb5(self.conv5(features.quarter_size)))
        half_size_faces = torch.tanh(self.rgb6(self.conv6(features.half_size)))
        return quarter_size_faces, half_size_faces, full_size_faces
