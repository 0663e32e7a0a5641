"""`train --method demo-recognizer`: the training of the demo's small recognizers from scratch.

Each has the structure and the crop of a published recognizer, with fewer pixels, channels and blocks. Like real
recognizers, they are trained mostly on nearly frontal views, and so are weak on profiles.

The base class, `MarginMethod`, classifies the training subjects with CosFace's margin loss, and `centres` are its
learned class centres, one for each subject. The setting `rate` is the peak learning rate, and `batch` the batch size.
"""

import copy
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal, override

import numpy as np
import torch
from torch import nn
from torch.nn.utils.fusion import fuse_linear_bn_eval

from m2fpa_bench.models import Recognizer
from m2fpa_bench.models.loading.declaration import PUBLISHED_DECLARATIONS
from m2fpa_bench.models.networks.irnet import IRNet
from m2fpa_bench.models.networks.lightcnn import LightCNN
from m2fpa_bench.training import Export

from ..recognizer.method import MarginMethod, MarginSettings

_INPUT_SIZE = 48
_EMBEDDING_SIZE = 128
# The number of residual blocks in each stage. `_STAGE_WIDTHS` has each stage's channels.
_STAGE_DEPTHS = (1, 1, 1, 1)
# By the published recognizer's name.
_NETWORK_CLASSES: dict[str, Any] = {"lightcnn29v2": LightCNN, "ir50": IRNet}
_STAGE_WIDTHS = {"lightcnn29v2": (8, 16, 32, 48), "ir50": (8, 24, 48, 64)}
_INITIAL_CENTRE_STD = 0.05
_WEIGHT_DECAY = 0.05
# An image is sampled with a probability that is a Gaussian of its pitch and yaw, with these sigmas in degrees.
_POSE_SAMPLING_SIGMAS = (22, 26)


class DemoRecognizerSettings(MarginSettings):
    """The settings of a demo recognizer. `like` names the published recognizer that it is a small version of."""

    like: Literal["lightcnn29v2", "ir50"] = "ir50"
    batch: int = 64
    rate: float = 3e-3
    steps: int = 2000
    logit_scale: float = 20
    margin: float = 0.2


class DemoRecognizerMethod(MarginMethod):
    """The training of one demo recognizer."""

    defaults = DemoRecognizerSettings()

    @override
    def build(self) -> None:
        published_name = self.settings.like
        network_class = _NETWORK_CLASSES[published_name]
        network = network_class(_INPUT_SIZE, _STAGE_WIDTHS[published_name], _STAGE_DEPTHS, _EMBEDDING_SIZE)
        # A declaration is a model's input format: its size, crop, channel order and value range.
        input_declaration: dict[str, Any] = PUBLISHED_DECLARATIONS[published_name] | {"size": _INPUT_SIZE}
        # The name stays empty until the model is loaded.
        recognizer = Recognizer("", network, **input_declaration)
        # LightCNN has no normalisation, so it trains with a final batch norm, which `export` folds into `fc`.
        norm = nn.BatchNorm1d(_EMBEDDING_SIZE) if network_class is LightCNN else nn.Identity()
        centres = _INITIAL_CENTRE_STD * torch.randn(len(self.data.subjects), _EMBEDDING_SIZE)
        self.register_classifier(recognizer, centres, norm, weight_decay=_WEIGHT_DECAY)

    @cached_property
    def _sampling_probabilities(self) -> np.ndarray:
        squared_distances = ((self.data.angles.astype(float) / _POSE_SAMPLING_SIGMAS) ** 2).sum(axis=1)
        weights = np.exp(-0.5 * squared_distances)
        return weights / weights.sum()

    @override
    def get_batch_indices(self, step: int) -> list[int]:
        rng = np.random.default_rng([self.setup.seed, step])
        return rng.choice(len(self.data), self.batch_size, p=self._sampling_probabilities).tolist()

    @override
    def export(self) -> Export:
        network: Any = copy.deepcopy(self.recognizer.network)
        network.eval()
        norm = copy.deepcopy(self.classifier.norm).eval()
        if isinstance(norm, nn.BatchNorm1d):
            network.fc = fuse_linear_bn_eval(network.fc, norm)
        return Export(replace(self.recognizer, network=network), network.architecture, network.arguments)
