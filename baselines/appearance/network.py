"""The appearance network and its contrastive training.

The network embeds a head patch, a small crop around a detected face, so that two similar views of one person get
similar embeddings. A training batch holds N / 2 such pairs: patches i and i + N / 2. Most of the augmentation is shared
within a pair, so that each pair looks like a new person.

A session is a set of one person's photographs in the same clothes. A detection's partners are the other detections of
its session at a similar pose and the same image size, and a pair is a detection with one of its partners.
"""

from itertools import pairwise
from typing import override

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from m2fpa_bench.prepare.video.appearance import PATCH_SIZE

from .data import find_partners

_CHANNELS = (3, 16, 32, 48, 64)
_STRIDES = (2, 2, 2, 1)
_TOTAL_STRIDE = 8
_EMBEDDING_SIZE = 48
_DROPOUT_PROBABILITY = 0.1
# Added to the pixel values before the logarithm, so that noise in dark pixels does not dominate.
_LOG_OFFSET = 8
# Brings the two chroma channels to about the scale of the brightness channel.
_CHROMA_GAIN = 4

_PAIRS_PER_BATCH = 48
_LOGIT_SCALE = 12
_MAX_LEARNING_RATE = 6e-3
_WEIGHT_DECAY = 0.1

# A pixel counts as skin by how much its red exceeds its blue, relative to its brightness.
_SKIN_REDNESS_GAIN = 5
_BRIGHTNESS_EPSILON = 0.05
# The standard deviations of the logarithms of colour factors. Those named PATCH differ within a pair.
_SATURATION_STD = 0.2
_SKIN_HUE_STD = 0.04
_SKIN_BRIGHTNESS_STD = 0.12
_SKIN_ROW_BRIGHTNESS_STD = 0.1
_WHITE_BALANCE_STD = 0.05
_PATCH_WHITE_BALANCE_STD = 0.008
_GAMMA_STD = 0.2
# A knot is an image row at which noise is drawn. The noise is interpolated between the knots.
_SKIN_KNOT_COUNT = 8
_MIN_PIXEL_VALUE = 1e-3
# A standard normal value exceeds this for a tenth of the pairs.
_MONOCHROME_THRESHOLD = 1.3

# The standard deviations of the geometric changes, in coordinates from -1 to 1.
_PATCH_AFFINE_STD = 0.015
_ROLL_STD = 0.08
_PATCH_ROLL_STD = 0.04
_LOG_SCALE_STD = 0.06
_LOG_ROW_WIDTH_STD = 0.06
_ROW_SHIFT_STD = 0.035
_SHAPE_KNOT_COUNT = 6


class AppearanceNet(nn.Module):
    """Map RGB patches (N, 3, 64, 64) from 0 to 255 to unit embeddings (N, 48), with four convolutions."""

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential()
        for (in_channels, out_channels), stride in zip(pairwise(_CHANNELS), _STRIDES, strict=True):
            convolution = nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False)
            self.features.extend([convolution, nn.BatchNorm2d(out_channels), nn.ReLU()])
        projection = nn.Linear(_CHANNELS[-1] * PATCH_SIZE // _TOTAL_STRIDE, _EMBEDDING_SIZE)
        self.head = nn.Sequential(
            nn.Flatten(), nn.Dropout(_DROPOUT_PROBABILITY), projection, nn.BatchNorm1d(_EMBEDDING_SIZE)
        )

    @override
    def forward(self, patches: Tensor) -> Tensor:
        # A change of exposure cancels in these differences of logarithms.
        red, green, blue = torch.log(patches + _LOG_OFFSET).unbind(1)
        brightness = green - green.mean((1, 2), keepdim=True)
        channels = torch.stack([brightness, _CHROMA_GAIN * (red - green), _CHROMA_GAIN * (blue - green)], 1)
        features = self.features(channels.contiguous(memory_format=torch.channels_last))
        # The mean over each row is nearly the same at any yaw.
        return F.normalize(self.head(features.mean(3)))


def _sample_pair_noise(patches: Tensor, *shape: int) -> Tensor:
    """Return standard normal noise (N, *shape) that is equal within each pair of `patches`."""
    return torch.randn(len(patches) // 2, *shape).repeat(2, *[1] * len(shape))


def _sample_row_noise(patches: Tensor, knot_count: int) -> Tensor:
    """Return noise (N, 1, 64, 1) that is interpolated between `knot_count` rows, and is equal within each pair."""
    return F.interpolate(_sample_pair_noise(patches, 1, knot_count, 1), (PATCH_SIZE, 1), mode="bilinear")


def _augment_pair_colours(patches: Tensor) -> Tensor:
    """Change each pair's saturation, skin colour, white balance and gamma at random. Values are from 0 to 1."""
    brightness = patches.mean(1, keepdim=True)
    redness = patches[:, :1] - patches[:, 2:]
    skin_mask = (_SKIN_REDNESS_GAIN * redness / (brightness + _BRIGHTNESS_EPSILON)).clamp(0, 1)
    saturation = torch.exp(_SATURATION_STD * _sample_pair_noise(patches, 1, 1, 1))
    patches = brightness + (patches - brightness) * saturation

    log_skin_gain = (
        _SKIN_HUE_STD * _sample_pair_noise(patches, 3, 1, 1)
        + _SKIN_BRIGHTNESS_STD * _sample_pair_noise(patches, 1, 1, 1)
        + _SKIN_ROW_BRIGHTNESS_STD * _sample_row_noise(patches, _SKIN_KNOT_COUNT)
    )
    log_white_balance = _WHITE_BALANCE_STD * _sample_pair_noise(patches, 3, 1, 1)
    log_white_balance = log_white_balance + _PATCH_WHITE_BALANCE_STD * torch.randn(len(patches), 3, 1, 1)
    patches = patches * torch.exp(skin_mask * log_skin_gain + log_white_balance)

    gamma = torch.exp(_GAMMA_STD * _sample_pair_noise(patches, 1, 1, 1))
    patches = patches.clamp(_MIN_PIXEL_VALUE, 1) ** gamma
    is_monochrome = _sample_pair_noise(patches, 1, 1, 1) > _MONOCHROME_THRESHOLD
    return torch.where(is_monochrome, patches.mean(1, keepdim=True), patches)


def _augment_pair_shapes(patches: Tensor) -> Tensor:
    """Stretch and mirror each pair at random, and give each patch its own small rotation, zoom and shift."""
    affine_noise = _PATCH_AFFINE_STD * torch.randn(len(patches), 2, 3)
    roll = _ROLL_STD * _sample_pair_noise(patches) + _PATCH_ROLL_STD * torch.randn(len(patches))
    affine_noise[:, 0, 1] = roll
    affine_noise[:, 1, 0] = -roll
    grid = F.affine_grid(torch.eye(2, 3) + affine_noise, list(patches.shape), align_corners=False)
    grid = grid * torch.exp(_LOG_SCALE_STD * _sample_pair_noise(patches, 1, 1, 2))
    mirror_signs = _sample_pair_noise(patches, 1, 1).sign()
    row_widths = torch.exp(_LOG_ROW_WIDTH_STD * _sample_row_noise(patches, _SHAPE_KNOT_COUNT)[:, 0])
    grid[..., 0] *= mirror_signs * row_widths
    grid[..., 1] += _ROW_SHIFT_STD * _sample_row_noise(patches, _SHAPE_KNOT_COUNT)[:, 0]
    return F.grid_sample(patches, grid, padding_mode="border", align_corners=False)


def _compute_contrastive_loss(embeddings: Tensor) -> Tensor:
    """Return the symmetric InfoNCE loss, under which each patch must be closest to the other of its pair."""
    pair_count = len(embeddings) // 2
    logits = _LOGIT_SCALE * embeddings[:pair_count] @ embeddings[pair_count:].T
    labels = torch.arange(pair_count)
    return F.cross_entropy(logits, labels) + F.cross_entropy(logits.T, labels)


def train_network(
    detections: pd.DataFrame, patches: np.ndarray, step_count: int, rng: np.random.Generator
) -> nn.Module:
    """Train an `AppearanceNet`, and return it in evaluation mode.

    Args:
        detections: The rows that `detect_faces` yields.
        patches: uint8 RGB (N, 64, 64, 3), one for each row of `detections`.
        step_count: The number of batches.
        rng: The generator that chooses the pairs. The augmentation uses torch's global one.
    """
    network = AppearanceNet()
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=_WEIGHT_DECAY)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, _MAX_LEARNING_RATE, total_steps=step_count)
    partners = find_partners(detections, is_same_person=True)
    rows_by_session = list(detections.groupby("session").indices.values())
    pair_count = min(_PAIRS_PER_BATCH, len(rows_by_session))
    for _ in range(step_count):
        session_indices = rng.choice(len(rows_by_session), pair_count, replace=False)
        anchors = [rng.choice(rows_by_session[index]) for index in session_indices]
        positives = [rng.choice(partners[anchor]) for anchor in anchors]
        batch = torch.from_numpy(patches[anchors + positives]).permute(0, 3, 1, 2).contiguous() / 255
        embeddings = network(255 * _augment_pair_shapes(_augment_pair_colours(batch)))
        optimizer.zero_grad()
        _compute_contrastive_loss(embeddings).backward()
        optimizer.step()
        scheduler.step()
    return network.eval()
