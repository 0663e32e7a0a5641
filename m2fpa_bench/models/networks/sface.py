"""The SFace recognizer (Zhong et al., 2021) in torch. Its architecture is a MobileNet with PReLU activations.

OpenCV publishes it as an ONNX file, whose weights `networks.sface_onnx` loads into this module.
"""

from typing import override

from torch import Tensor, nn

_STEM_CHANNELS = 32
# The output channels and the stride of each depthwise separable block.
_BLOCKS = ((64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), *[(512, 1)] * 5, (1024, 2), (1024, 1))
_TOTAL_STRIDE = 16
_EMBEDDING_LENGTH = 128
# The numbers, counted from 1, of the convolutions whose outputs `stages` returns. For an input of 112 pixels, they are
# the last feature maps with a side of 56, 28 and 14.
_STAGE_END_LAYER_NUMBERS = (7, 11, 23)


class SFace(nn.Module):
    """Maps RGB images (N, 3, size, size), from 0 to 255, to embeddings.

    It has no batch norms, because they are folded into the adjacent layers when the weights are loaded.

    Attributes:
        architecture: The name of this class's entry point. A checkpoint stores it with `arguments`, to rebuild it.
        arguments: The constructor's arguments.
    """

    architecture = "sface"

    def __init__(self, size: int = 112) -> None:
        super().__init__()
        self.arguments = {"size": size}
        channels = _STEM_CHANNELS
        convolutions = [nn.Conv2d(3, channels, kernel_size=3, padding=1)]
        for out_channels, stride in _BLOCKS:
            convolutions.append(nn.Conv2d(channels, channels, kernel_size=3, stride=stride, padding=1, groups=channels))
            convolutions.append(nn.Conv2d(channels, out_channels, kernel_size=1))
            channels = out_channels
        self.layers = nn.ModuleList(nn.Sequential(layer, nn.PReLU(layer.out_channels)) for layer in convolutions)
        self.fc = nn.Linear(channels * (size // _TOTAL_STRIDE) ** 2, _EMBEDDING_LENGTH)

    def stages(self, images: Tensor) -> list[Tensor]:
        """Return the feature maps at the end of three stages, followed by the embeddings.

        Perceptual losses look this method up by its name on any recognizer's network.
        """
        features = (images - 127.5) / 128
        stage_outputs = []
        for layer_number, layer in enumerate(self.layers, start=1):
            features = layer(features)
            if layer_number in _STAGE_END_LAYER_NUMBERS:
                stage_outputs.append(features)
        return [*stage_outputs, self.fc(features.flatten(1))]

    @override
    def forward(self, images: Tensor) -> Tensor:
        return self.stages(images)[-1]
