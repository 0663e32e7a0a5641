"""How closely each image resembles its *target*, the real photograph of the same scene at the desired pose.

These are the task's pixel metrics, such as L1 and SSIM, and on request the perceptual metrics LPIPS and FID. The
original crops are measured too, as the baseline of the images that are derived from them.

LPIPS is the learned perceptual image patch similarity of two images, and FID the Fréchet Inception distance between two
sets. A *scene* is one capture condition of a subject. An *image set* is one version of the images, such as the
originals or a frontalizer's outputs. A *measure* computes one array per image. A *prepared set* is the dataset of
aligned face images (crops) that `prepare` writes, and a *row* is one image in its index.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.core.diagnostics import Diagnostic, create_diagnostic
from m2fpa_bench.core.weights import WeightsFile
from m2fpa_bench.evaluate.measures.perceptual import InceptionFeatures, Lpips, compute_fid
from m2fpa_bench.inference.batch import GENERATED
from m2fpa_bench.inference.crop_reader import CropReader
from m2fpa_bench.inference.image_set import ImageSet
from m2fpa_bench.inference.measures import ImageMetricMeasure, Measure
from m2fpa_bench.inference.values import RowValues
from m2fpa_bench.metrics.image_quality import LPIPS
from m2fpa_bench.metrics.metric import ImageMetric
from m2fpa_bench.tasks import Selection

# With fewer images than Inception has features, their covariance matrix is singular and the FID is biased.
_MIN_UNBIASED_FID_COUNT = 2048


@dataclass(frozen=True)
class ImageQualityResults:
    """The image metrics of one evaluation.

    Attributes:
        image_metrics: Each row's value, by image set name and metric name.
        fid: The FID between each image set's probes and their targets, by image set name.
        diagnostics: A note if the FID was computed from fewer than 2,048 targets.
    """

    image_metrics: dict[str, dict[str, RowValues]]
    fid: dict[str, float]
    diagnostics: Sequence[Diagnostic]


def _create_pixel_measures(
    metrics: Sequence[ImageMetric], paired_image_sets: Sequence[ImageSet], side: int
) -> list[ImageMetricMeasure]:
    """Measure every image set on the rows that they all have, so that their means are comparable."""
    common_mask = np.all([images.row_mask for images in paired_image_sets], axis=0)
    # One measure runs either on the GPU (device) or on the CPU (host), so the two kinds of metric are separate.
    device_metrics = [metric for metric in metrics if metric.on_device]
    host_metrics = [metric for metric in metrics if not metric.on_device]
    return [
        ImageMetricMeasure(metric_group, images.select_rows(common_mask), side)
        for images in paired_image_sets
        for metric_group in (device_metrics, host_metrics)
        if metric_group
    ]


class ImageQualityMeasures:
    """Compares image sets with their targets.

    Args:
        metrics: The pixel metrics.
        perceptual_weights: The weights files of the requested perceptual metrics, under `lpips` and `fid`.
        selection: The task's rows.
        crop_reader: Reads the crops and their targets.
        image_sets: The original crops followed by the images derived from them, or nothing if none are derived.
        paired_mask: A boolean mask of the prepared set's rows that are scored and have a target.
    """

    def __init__(
        self,
        metrics: Sequence[ImageMetric],
        perceptual_weights: Mapping[str, WeightsFile],
        selection: Selection,
        crop_reader: CropReader,
        image_sets: Sequence[ImageSet],
        paired_mask: np.ndarray,
    ) -> None:
        self._selection = selection
        self._target_rows = crop_reader.target_rows
        self._image_set_names = [images.name for images in image_sets]
        side = crop_reader.prepared.size
        # A value depends on the target too, so the hashes under which it is cached must cover the target.
        paired_image_sets = [
            images.select_rows(paired_mask).extend_row_hashes(crop_reader.target_hashes) for images in image_sets
        ]
        self._pixel_measures = _create_pixel_measures(metrics, paired_image_sets, side)
        self._lpips_measures = []
        if "lpips" in perceptual_weights:
            self._lpips_measures = [Lpips(perceptual_weights["lpips"], images, side) for images in paired_image_sets]
        self._feature_measures = []
        if "fid" in perceptual_weights:
            self._feature_measures = [
                InceptionFeatures(perceptual_weights["fid"], images, side) for images in image_sets
            ]
        self.measures: list[Measure] = [*self._pixel_measures, *self._lpips_measures, *self._feature_measures]

    def collect_results(
        self, values: Mapping[Measure, RowValues], generated_image_metrics: Mapping[str, RowValues]
    ) -> ImageQualityResults:
        """Return the metrics.

        Args:
            values: The values of each measure.
            generated_image_metrics: Further metrics of the generated images by name. They are listed between the pixel
                metrics and LPIPS, which sets the order of the result's columns.
        """
        image_metrics: dict[str, dict[str, RowValues]] = {name: {} for name in self._image_set_names}
        for measure in self._pixel_measures:
            table = values[measure]
            for column, metric in enumerate(measure.metrics):
                # `slots` maps each row to its index in `unique_values`, and is the same for all columns.
                metric_values = RowValues(table.unique_values[:, column : column + 1], table.slots)
                image_metrics[measure.image_set_name][metric.name] = metric_values
        if generated_image_metrics:
            image_metrics[GENERATED].update(generated_image_metrics)
        for lpips_measure in self._lpips_measures:
            image_metrics[lpips_measure.image_set_name][LPIPS.name] = values[lpips_measure]
        fid, diagnostics = self._compute_fids(values)
        return ImageQualityResults(image_metrics, fid, diagnostics)

    def _compute_fids(self, values: Mapping[Measure, RowValues]) -> tuple[dict[str, float], list[Diagnostic]]:
        if not self._feature_measures:
            return {}, []
        probe_rows = self._selection.probes.index.to_numpy()
        probe_rows = probe_rows[self._target_rows[probe_rows] >= 0]
        is_aligned = self._selection.prepared.index.failure.to_numpy()[probe_rows] == ""
        target_rows = np.unique(self._target_rows[probe_rows[is_aligned]])
        # The targets are rows of the first image set, the original crops.
        target_features = values[self._feature_measures[0]][target_rows]
        fid = {}
        for measure in self._feature_measures:
            features = values[measure]
            probe_features = features[probe_rows[features.has_value[probe_rows]]]
            fid[measure.image_set_name] = compute_fid(probe_features, target_features)
        if np.isfinite(list(fid.values())).any() and len(target_rows) < _MIN_UNBIASED_FID_COUNT:
            return fid, [create_diagnostic(Code.BIASED_FID, count=len(target_rows))]
        return fid, []
