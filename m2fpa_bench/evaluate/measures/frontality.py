"""Frontality: how frontal a face looks, measured without any recognizer.

It has three values per face: whether the YuNet detector finds it, how far its five landmarks lie from the alignment
template, and the absolute yaw that the built-in pose estimator gives. They are slow to compute, so they are measured on
a sample: of the probes, of the faces generated from those, and of real frontal photographs as the reference.

The alignment template is the standard position of each landmark in a frontal crop. Probes are the query images. A scene
is one capture condition, and a row's target is the frontal photograph of its subject and scene. A measure computes one
array per image. Sorting by `crop`, the hash of a row's pixels, gives a random but repeatable order.
"""

from collections.abc import Mapping
from typing import override

import numpy as np
import pandas as pd

from m2fpa_bench.core import frame, weights
from m2fpa_bench.core.image_arrays import resize_square_image
from m2fpa_bench.dataset.binning import bin_poses
from m2fpa_bench.dataset.samples import compute_degrees_from_frontal
from m2fpa_bench.detection.yunet import YuNet
from m2fpa_bench.inference.batch import InferenceBatch
from m2fpa_bench.inference.crop_reader import CropReader
from m2fpa_bench.inference.image_set import ImageSet
from m2fpa_bench.inference.measures import Measure
from m2fpa_bench.inference.values import RowValues
from m2fpa_bench.metrics.frontality import FRONTALITY_METRICS
from m2fpa_bench.models.engine import Engine
from m2fpa_bench.models.loading.spec import resolve_model_spec
from m2fpa_bench.models.poses import SHIPPED_POSE_ESTIMATOR, estimate_poses_without_landmarks, get_shipped_pose_runner
from m2fpa_bench.tasks import Selection

_PROBE_SAMPLE_COUNT = 1000
_MIN_PROBES_PER_POSE = 16
_MAX_REFERENCE_COUNT = 200
_MAX_REFERENCE_ANGLE_DEGREES = 10
# One bin for all reference images, so that they are reported at pitch 0 and yaw 0.
_REFERENCE_BIN_DEGREES = 180
_MIN_DETECTION_CONFIDENCE = 0.5
# A detection holds its confidence, four coordinates of its box, and then the x and y of five landmarks.
_CONFIDENCE_COLUMN = 0
_FIRST_LANDMARK_COLUMN = 5


def _has_detector_weights() -> bool:
    return weights.state("yunet") == "ok"


class FrontalityMeter:
    """Measures the frontality of aligned faces. Without YuNet's weights, it gives only the yaw."""

    def __init__(self) -> None:
        get_shipped_pose_runner()  # Load it now, before any thread calls it.
        self._detector = YuNet(weights.locate_weights("yunet")) if _has_detector_weights() else None

    def __call__(self, faces: np.ndarray) -> np.ndarray:
        """Return the `FRONTALITY_METRICS` of uint8 RGB `faces` (N, side, side, 3), as float32 (N, 3)."""
        absolute_yaws = abs(estimate_poses_without_landmarks(faces).yaw)
        detections = [self._measure_landmarks(face) for face in faces]
        return np.column_stack([detections, absolute_yaws]).astype(np.float32)

    def _measure_landmarks(self, face: np.ndarray) -> tuple[float, float]:
        """Return whether a face is detected (1 or 0), and its landmarks' mean distance from the template in pixels.

        The pixels are those of a 128-pixel crop. The distance is NaN without a face, and both are NaN without YuNet.
        """
        if not self._detector:
            return np.nan, np.nan
        detections = self._detector(resize_square_image(face, frame.DEFAULT_SIZE))
        if not len(detections) or detections[:, _CONFIDENCE_COLUMN].max() < _MIN_DETECTION_CONFIDENCE:
            return 0, np.nan
        best_detection = detections[detections[:, _CONFIDENCE_COLUMN].argmax()]
        landmarks = best_detection[_FIRST_LANDMARK_COLUMN:].reshape(5, 2)
        return 1, float(np.linalg.norm(landmarks - frame.get_landmark_template(), axis=1).mean())


class _FrontalityMeasure(Measure):
    def __init__(self, images: ImageSet) -> None:
        super().__init__(
            "frontality",
            images,
            ["frontality", _has_detector_weights(), resolve_model_spec(SHIPPED_POSE_ESTIMATOR).sha256],
        )

    @override
    def load_resources(self, engine: Engine) -> bool:
        self._meter = FrontalityMeter()
        return False  # It does not run on a GPU.

    @override
    def compute_on_host(self, batch: InferenceBatch) -> np.ndarray:
        return self._meter(batch.images[self.image_set_name])


def _sample_probes(probes: pd.DataFrame) -> pd.DataFrame:
    """Return equally many probes of each pose. They are drawn by their crops' hashes, so every model gets the same."""
    pose_groups = probes.sort_values("crop").groupby(["pitch", "yaw"], dropna=False)
    count_per_pose = max(_MIN_PROBES_PER_POSE, _PROBE_SAMPLE_COUNT // max(1, pose_groups.ngroups))
    return pose_groups.head(count_per_pose).sort_index()


def _sample_references(selection: Selection, crop_reader: CropReader) -> pd.DataFrame:
    """Return real frontal images: those of the probes' own scenes, or else any nearly frontal ones in `selection`."""
    index = selection.prepared.index
    target_rows = crop_reader.target_rows[selection.probes.index]
    references = index.loc[np.unique(target_rows[target_rows >= 0])]
    if references.empty:
        aligned_rows = index.loc[selection.rows.index].query("failure == ''")
        references = aligned_rows[compute_degrees_from_frontal(aligned_rows) <= _MAX_REFERENCE_ANGLE_DEGREES]
    return bin_poses(references.sort_values("crop")[:_MAX_REFERENCE_COUNT], _REFERENCE_BIN_DEGREES)


class FrontalitySample:
    """The frontality measures of a sample of the probes, of their `generated_images`, and of real frontal images."""

    def __init__(self, selection: Selection, crop_reader: CropReader, generated_images: ImageSet) -> None:
        self._probes = _sample_probes(selection.probes[generated_images.row_mask[selection.probes.index]])
        self._references = _sample_references(selection, crop_reader)
        all_rows = selection.prepared.index.index
        probe_mask = all_rows.isin(self._probes.index)
        real_image_mask = probe_mask | all_rows.isin(self._references.index)
        self._real_measure = _FrontalityMeasure(crop_reader.create_input_images(real_image_mask))
        self._generated_measure = _FrontalityMeasure(generated_images.select_rows(probe_mask))
        self.measures: list[Measure] = [self._real_measure, self._generated_measure]

    def create_table(self, values: Mapping[Measure, RowValues]) -> pd.DataFrame:
        """Return one row per measured image, whose column `images_of` is `frontal`, `input` or `generated`."""
        groups = (
            ("frontal", self._references, self._real_measure),
            ("input", self._probes, self._real_measure),
            ("generated", self._probes, self._generated_measure),
        )
        metric_names = [metric.name for metric in FRONTALITY_METRICS]
        tables = []
        for group_name, rows, measure in groups:
            if len(rows):
                metric_columns = dict(zip(metric_names, values[measure][rows.index].T, strict=True))
                tables.append(rows[["path", "pitch", "yaw"]].assign(images_of=group_name, **metric_columns))
        return pd.concat(tables, ignore_index=True)
