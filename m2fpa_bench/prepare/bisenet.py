"""Face parsing (segmentation into hair, skin, eyes and so on) with the BiSeNet of the `facexlib` library."""

import threading

import numpy as np
import torch
from torch.nn import functional as F

from m2fpa_bench.core import frame
from m2fpa_bench.core.weights import WeightsFile
from m2fpa_bench.models.loading.tensors import load_state_dict_strictly, read_state_dict
from m2fpa_bench.prepare.align import AlignedFace

_INPUT_SIDE = 512
_CLASS_COUNT = 19
_IMAGENET_MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
_IMAGENET_STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
# BiSeNet was trained on whole heads, so its input is the crop with this fraction of its side added on every edge.
_MARGIN_FRACTION = 1 / 6


class BiSeNet:
    """Predicts a class of `dataset.labels` for each pixel. It is thread-safe."""

    def __init__(self, weights: WeightsFile, device: str) -> None:
        from facexlib.parsing.bisenet import BiSeNet as BiSeNetNetwork

        network = load_state_dict_strictly(
            BiSeNetNetwork(num_class=_CLASS_COUNT), read_state_dict(weights.path), weights.path, "BiSeNet"
        )
        self._network = network.to(device, memory_format=torch.channels_last)
        self._device = device
        self._lock = threading.Lock()

    def predict_labels(self, image: np.ndarray) -> np.ndarray:
        """Return the uint8 labels, (512, 512), of a uint8 RGB `image`, (512, 512, 3).

        This equals the first output of the library's `forward`, but skips the auxiliary heads.
        """
        normalized_image = (torch.tensor(image).permute(2, 0, 1) / 255 - _IMAGENET_MEAN) / _IMAGENET_STD
        with self._lock, torch.no_grad():
            batch = normalized_image[None].to(self._device, memory_format=torch.channels_last)
            # `cp` is the context path, and `ffm` the feature fusion module.
            spatial_features, context_features, _ = self._network.cp(batch)
            logits = self._network.conv_out(self._network.ffm(spatial_features, context_features))[0]
            logits = F.interpolate(logits, (_INPUT_SIDE, _INPUT_SIDE), mode="bilinear", align_corners=True)
            return logits[0].permute(1, 2, 0).argmax(dim=2).byte().cpu().numpy()

    def __call__(self, aligned: AlignedFace) -> np.ndarray:
        """Return uint8 labels that cover exactly the crop of `aligned`, at the network's resolution, (384, 384)."""
        # `margin` is in the input's pixels. The matrix maps the photograph to the crop, which is then enlarged by
        # `scale` and shifted by `margin`; (scale - 1) / 2 accounts for pixel centres lying on integers.
        margin = round(_INPUT_SIDE * _MARGIN_FRACTION / (1 + 2 * _MARGIN_FRACTION))
        scale = (_INPUT_SIDE - 2 * margin) / len(aligned.pixels)
        photo_to_input = aligned.matrix * scale
        photo_to_input[:, 2] += margin + (scale - 1) / 2
        labels = self.predict_labels(frame.warp_photo(aligned.photo, photo_to_input, _INPUT_SIDE))
        return labels[margin:-margin, margin:-margin]
