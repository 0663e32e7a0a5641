"""The perceptual image metrics, computed with their reference libraries.

- LPIPS (learned perceptual image patch similarity) compares an image with its target, the real photograph that it
  should resemble. It uses `lpips` with AlexNet.
- FID (Fréchet Inception distance) compares the feature distributions of two sets of images. It uses `pytorch-fid`.

Lower is better for both. A *measure* computes one array per image, and a *frame* is an aligned, square face image.
"""

import warnings
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, override
from unittest.mock import patch

import numpy as np

from m2fpa_bench.core import fingerprint
from m2fpa_bench.core.errors import UserError
from m2fpa_bench.core.weights import WeightsFile
from m2fpa_bench.inference.batch import TARGET, Array, InferenceBatch
from m2fpa_bench.inference.image_set import ImageSet
from m2fpa_bench.inference.measures import MAIN_OUTPUT, FrameResizer, Measure
from m2fpa_bench.models.engine import Engine
from m2fpa_bench.runtime.memory import enable_memory_reuse
from m2fpa_bench.store.cache import get_or_compute

# A covariance needs two samples.
_MIN_FID_IMAGE_COUNT = 2


class LibraryNetworkMeasure(Measure):
    """The output of a library's torch network, always in float32. A subclass's name is part of its cache key.

    Args:
        weights_file: The network's weights.
        images: The images to measure.
        side: The side in pixels to which they are resized first.
    """

    has_network = True
    # The names of the images that it reads from a batch besides its own.
    extra_inputs: ClassVar[Sequence[str]] = ()

    def __init__(self, weights_file: WeightsFile, images: ImageSet, side: int) -> None:
        class_name = type(self).__name__
        super().__init__(class_name, images, [class_name, weights_file.sha256, side], self.extra_inputs)
        self._weights_path = weights_file.path
        self._resize = FrameResizer(side)

    @abstractmethod
    def _build_network(self) -> Any:
        """Return the torch module with its weights loaded."""

    @abstractmethod
    def _run_network(self, batch: InferenceBatch) -> Array:
        """Return the network's output (N, ...) for a batch of tensors."""

    def _preprocess_frames(self, frames: Array) -> Array:
        """Convert uint8 frames (N, height, width, 3) to floats from 0 to 1, (N, 3, side, side)."""
        return self._resize(frames).permute(0, 3, 1, 2) / 255

    @override
    def load_resources(self, engine: Engine) -> bool:
        self._engine = engine
        with warnings.catch_warnings(action="ignore"):  # Both libraries pass deprecated arguments to torchvision.
            self._network = self._build_network().eval().requires_grad_(False).to(engine.device)
        if engine.device == "cpu":
            enable_memory_reuse()
        return True  # It supports `launch_batch` on a GPU.

    @override
    def launch_batch(self, batch: InferenceBatch) -> dict[str, Array]:
        import torch

        from m2fpa_bench.models.backends.torch_runtime import require_ieee_float32

        with require_ieee_float32(self._engine.device_type), torch.no_grad():
            return {MAIN_OUTPUT: self._run_network(batch).flatten(1)}

    @override
    def compute_on_host(self, batch: InferenceBatch) -> np.ndarray:
        import torch

        tensors = batch.map_arrays(lambda array: torch.from_numpy(array).to(self._engine.device))
        return self.launch_batch(tensors)[MAIN_OUTPUT].cpu().numpy()


class Lpips(LibraryNetworkMeasure):
    """The LPIPS distance between each image and its target."""

    extra_inputs = (TARGET,)

    @override
    def _build_network(self) -> Any:
        import lpips
        from torchvision.models import AlexNet

        from m2fpa_bench.models.loading.tensors import load_state_dict_strictly, read_state_dict

        alexnet = load_state_dict_strictly(
            AlexNet(), read_state_dict(self._weights_path), self._weights_path, "AlexNet"
        )
        # The library would download AlexNet without checking its hash, so it is initialized randomly, then overwritten.
        network = lpips.LPIPS(net="alex", pretrained=False, pnet_rand=True, verbose=False)
        # The library's linear layers are stored in a format that torch no longer opens safely.
        network.load_state_dict(read_state_dict(Path(lpips.__file__).parent / "weights/v0.1/alex.pth"), strict=False)
        for parameter, pretrained in zip(network.net.parameters(), alexnet.features.parameters(), strict=True):
            parameter.data = pretrained.data
        return network

    @override
    def _run_network(self, batch: InferenceBatch) -> Array:
        images = self._preprocess_frames(batch.images[self.image_set_name])
        targets = self._preprocess_frames(batch.images[TARGET])
        return self._network(images, targets, normalize=True)

    @override
    def compute_on_host(self, batch: InferenceBatch) -> np.ndarray:
        # Consecutive rows mostly share a target. Passed once per group, it runs through AlexNet once and is broadcast.
        frames = batch.images[self.image_set_name]
        targets = batch.images[TARGET]
        group_starts = 1 + np.flatnonzero((targets[1:] != targets[:-1]).any(axis=(1, 2, 3)))
        if 2 * len(group_starts) >= len(frames):  # Such small groups would save nothing.
            return super().compute_on_host(batch)
        distances = []
        for group_frames, group_targets in zip(
            np.split(frames, group_starts), np.split(targets, group_starts), strict=True
        ):
            group = InferenceBatch({self.image_set_name: group_frames, TARGET: group_targets[:1]})
            distances.append(super().compute_on_host(group))
        return np.concatenate(distances)


class InceptionFeatures(LibraryNetworkMeasure):
    """The 2,048 Inception features of each image, from which the FID is computed."""

    @override
    def _build_network(self) -> Any:
        from pytorch_fid import inception

        from m2fpa_bench.models.loading.tensors import read_state_dict

        # The library has no argument for a weights file, so its download function is replaced.
        with patch.object(inception, "load_state_dict_from_url", lambda *_, **__: read_state_dict(self._weights_path)):
            try:
                return inception.InceptionV3()
            except RuntimeError:
                raise UserError(
                    f"{self._weights_path} is not pytorch-fid's Inception network. "
                    "Run `m2fpa-bench weights fetch inception`, and give --perceptual fid without a file."
                ) from None

    @override
    def _run_network(self, batch: InferenceBatch) -> Array:
        return self._network(self._preprocess_frames(batch.images[self.image_set_name]))[0]


def _compute_covariance_factor(features: np.ndarray) -> np.ndarray:
    """Return a matrix F of at most D rows such that F.T @ F is the covariance of `features` (N, D)."""
    centred = (features - features.mean(axis=0, dtype=float)) / np.sqrt(len(features) - 1)
    if len(centred) <= centred.shape[1]:
        return centred
    variances, axes = np.linalg.eigh(centred.T @ centred)
    return np.sqrt(variances.clip(0))[:, None] * axes.T


def compute_frechet_distance(first_features: np.ndarray, second_features: np.ndarray) -> float:
    """Compute pytorch-fid's distance between the Gaussians fitted to two arrays of features, (N, D) and (M, D).

    The trace of its matrix square root is computed as a sum of singular values, which is exact and much faster.
    """
    first_factor = _compute_covariance_factor(first_features)
    second_factor = _compute_covariance_factor(second_features)
    mean_difference = first_features.mean(axis=0, dtype=float) - second_features.mean(axis=0, dtype=float)
    first_trace = (first_factor**2).sum()
    second_trace = (second_factor**2).sum()
    square_root_trace = np.linalg.svd(first_factor @ second_factor.T, compute_uv=False).sum()
    return float(mean_difference @ mean_difference + first_trace + second_trace - 2 * square_root_trace)


def compute_fid(first_features: np.ndarray, second_features: np.ndarray) -> float:
    """Return the Fréchet distance of two arrays of Inception features through the cache, or NaN for too few images."""
    if min(len(first_features), len(second_features)) < _MIN_FID_IMAGE_COUNT:
        return np.nan
    key = fingerprint.hash_values(
        "fid", fingerprint.hash_bytes(first_features), fingerprint.hash_bytes(second_features)
    )
    return float(
        get_or_compute("FID", key, lambda: np.array(compute_frechet_distance(first_features, second_features)))
    )
