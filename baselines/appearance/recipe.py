"""The training recipe of the appearance model that comes with the package.

The model scores whether two detections in a video show the same person. The score is a logistic regression on features
of the pair, one of which is the similarity of the network's embeddings. The regression's weights are stored in the
ONNX file's metadata. LONDON and POINTING04 are the directories of two face datasets, the London Set and Pointing'04:

    python -m m2fpa_bench.baselines.appearance.recipe LONDON POINTING04 OUTPUT.onnx
"""

import json
import sys
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import torch
from scipy.optimize import minimize

from m2fpa_bench.core import weights
from m2fpa_bench.detection.faces import Detector
from m2fpa_bench.detection.yunet import YuNet
from m2fpa_bench.prepare.video.appearance import (
    PATCH_SIZE,
    SCORE_WEIGHTS_KEY,
    AppearanceModel,
    compute_pair_features,
    extract_head_patch,
)

from .data import detect_faces, find_partners, list_photographs
from .network import train_network

_STEP_COUNT = 3000
# The most pairs of each label, same person and different people, that one detection starts.
_PAIRS_PER_DETECTION = 3
_L2_PENALTY = 1e-4
_SCORE_WEIGHT_DECIMALS = 3


def _export_network(network: torch.nn.Module) -> onnx.ModelProto:
    example_patches = torch.zeros(1, 3, PATCH_SIZE, PATCH_SIZE)
    program = torch.onnx.export(network, (example_patches,), input_names=["patches"], verbose=False)
    assert program is not None
    model = program.model_proto
    for node in model.graph.node:  # The exporter records stack traces, with local paths.
        del node.metadata_props[:]
    return model


def _save_model(model: onnx.ModelProto, score_weights: list[float], output_path: Path) -> None:
    onnx.helper.set_model_props(model, {SCORE_WEIGHTS_KEY: json.dumps(score_weights)})
    output_path.write_bytes(model.SerializeToString())


def compute_labelled_features(
    model: AppearanceModel, photographs: pd.DataFrame, detector: Detector, rng: np.random.Generator
) -> tuple[np.ndarray, pd.DataFrame]:
    """Sample pairs of detections in degraded copies of `photographs`, about half of them of one person.

    Returns:
        The pairs' features (N, 6), and a row for each pair with its `dataset`, `yaw_change` in degrees and
        `is_same_person`. The features are a constant and the log distances of embedding and of texture, weighted once
        for no change of pose and once for a large one.
    """
    rows = []
    appearances = []
    for row, photo, face in detect_faces(photographs, detector, rng):
        rows.append(row)
        appearances.append(model.extract_appearance(photo, face))
    features = []
    pairs = []
    for is_same_person in (True, False):
        # A detection's partners are those that could follow it in a video: similar in pose and size.
        for first_index, partners in enumerate(find_partners(pd.DataFrame(rows), is_same_person)):
            for second_index in rng.permutation(partners)[:_PAIRS_PER_DETECTION]:
                features.append(compute_pair_features(appearances[first_index], appearances[second_index]))
                yaw_change = abs(rows[first_index]["yaw"] - rows[second_index]["yaw"])
                pairs.append((rows[first_index]["dataset"], yaw_change, is_same_person))
    return np.array(features), pd.DataFrame(pairs, columns=["dataset", "yaw_change", "is_same_person"])


def _fit_logistic_regression(features: np.ndarray, is_positive: np.ndarray) -> list[float]:
    signs = np.where(is_positive, 1, -1)

    def compute_loss(coefficients: np.ndarray) -> float:
        return np.logaddexp(0, -signs * (features @ coefficients)).mean() + _L2_PENALTY * coefficients @ coefficients

    return minimize(compute_loss, np.zeros(features.shape[1])).x.round(_SCORE_WEIGHT_DECIMALS).tolist()


def rebuild_appearance(
    london_directory: Path, pointing04_directory: Path, output_path: Path, step_count: int = _STEP_COUNT
) -> None:
    """Train the network on the `train` subjects, fit the score on the `calibration` ones, and write `output_path`."""
    torch.manual_seed(0)
    rng = np.random.default_rng(0)
    # YuNet is the face detector. None selects its default weights file.
    detector = YuNet(weights.locate_all_weights({"yunet": None})["yunet"])
    photographs = list_photographs(london_directory, pointing04_directory)
    rows = []
    patches = []
    for row, photo, face in detect_faces(photographs[photographs.split == "train"], detector, rng):
        rows.append(row)
        patches.append(extract_head_patch(photo, face))
    model = _export_network(train_network(pd.DataFrame(rows), np.array(patches), step_count, rng))
    # The features are computed from the saved file, so the network is first saved without the score's weights.
    _save_model(model, [], output_path)
    calibration_photographs = photographs[photographs.split == "calibration"]
    features, pairs = compute_labelled_features(AppearanceModel(output_path), calibration_photographs, detector, rng)
    _save_model(model, _fit_logistic_regression(features, pairs.is_same_person.to_numpy()), output_path)


if __name__ == "__main__":
    london_path, pointing04_path, model_path = map(Path, sys.argv[1:])
    rebuild_appearance(london_path, pointing04_path, model_path)
