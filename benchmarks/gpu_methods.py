"""Variants of the trainable methods that `make gpu` checks and times. It passes them to `train` as `module:name`."""

from typing import override

import numpy as np
import torch

from m2fpa_bench.baselines.ff_gan.head_labels import POSE_COUNT, HeadLabels
from m2fpa_bench.baselines.ff_gan.method import FfGan
from m2fpa_bench.baselines.ff_gan.networks import ANGLE_COUNT, COEFFICIENT_COUNT
from m2fpa_bench.baselines.m2fpa_gan.method import M2fpaGan
from m2fpa_bench.training.batch import Batch


class SeededFfGan(FfGan):
    """FF-GAN with random labels of the usual shapes, so that timing it needs no files of the morphable head model."""

    @override
    def compute_head_labels(self) -> HeadLabels:
        rng = np.random.default_rng(0)
        coefficients = rng.standard_normal((len(self.data), COEFFICIENT_COUNT - ANGLE_COUNT), np.float32)
        visibility = rng.random((POSE_COUNT, self.data.size, self.data.size), np.float32)
        return HeadLabels(coefficients, visibility)


class EagerGan(M2fpaGan):
    """The M2FPA paper's GAN, never captured as a CUDA graph."""

    capturable = False


class UncapturableGan(M2fpaGan):
    """A GAN that declares itself capturable but reads a value back from the device, so that the capture fails."""

    @override
    def step(self, batch: Batch) -> dict[str, torch.Tensor]:
        losses = super().step(batch)
        losses["pixel"].item()
        return losses
