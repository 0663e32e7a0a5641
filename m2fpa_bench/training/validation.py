"""Evaluating a run's model on a fixed sample of the subjects that `--validate` holds out of training.

The gallery has the enrolled images of those subjects, and a probe is an image that is matched against it. A probe's
target is the frontal image of the same subject and scene. A genuine score compares a probe with its own subject, and an
impostor score compares it with another. A teacher is a model that the run learns from, such as an identity recognizer.

A scene is a subject's images under the same conditions. The prepared set holds the aligned face crops, and its index is
a table with one row for each. A frontalizer generates a frontal view of a face, and passes the frontality check unless
it brings profiles less than halfway to frontal. Rank-1 is the percentage of probes whose best match is their own
subject, and `best.pt` is the checkpoint with the best validation result.
"""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, ClassVar, override

import numpy as np
import pandas as pd

from m2fpa_bench.core import weights
from m2fpa_bench.core.errors import UserError, format_truncated_list
from m2fpa_bench.core.logging import get_logger
from m2fpa_bench.dataset.sampling import HASH_COLUMN, POSE_RANK_COLUMN, compute_sampling_order
from m2fpa_bench.dataset.split import Split
from m2fpa_bench.dataset.tracks import expand_to_track_frames
from m2fpa_bench.evaluate.measures.frontality import FrontalityMeter
from m2fpa_bench.inference.crop_reader import CropReader
from m2fpa_bench.inference.leaks import validate_photos_unseen
from m2fpa_bench.inference.measures import FrameResizer
from m2fpa_bench.metrics.angles import ANGLE_ERROR, PITCH_ERROR, YAW_ERROR, compute_pose_errors
from m2fpa_bench.metrics.frontality import FRONTALITY_METRICS, check_frontality
from m2fpa_bench.metrics.image_quality import IDENTITY_SIMILARITY, L1, compute_l1
from m2fpa_bench.metrics.metric import Metric
from m2fpa_bench.metrics.ranks import RANK1, compute_ranks
from m2fpa_bench.models import Frontalizer, PoseEstimator, Recognizer
from m2fpa_bench.models.backends.torch import TorchRunner
from m2fpa_bench.models.engine import Engine
from m2fpa_bench.models.interface import Model, NamedArrays
from m2fpa_bench.store.signatures import compute_signatures
from m2fpa_bench.training.data import compute_photo_hashes
from m2fpa_bench.training.method import Method

logger = get_logger(__name__)

MARGIN = Metric("margin", "Genuine score minus the highest impostor score", digits=4)
# The column of `validation.csv` that says whether a frontalizer's faces passed the frontality check.
FRONTAL_COLUMN = "frontal"
# The key in `TrainingSetup.teachers` of a recognizer that validation uses and no loss does.
VALIDATION_ROLE = "validation"

# An image costs about as much to validate as to train on, so validation adds about a tenth to a run.
_TRAINING_IMAGES_PER_PROBE = 10
_MIN_PROBE_COUNT = 16
# The number of probes that `compute_default_interval` assumes.
_TYPICAL_PROBE_COUNT = 64
_MAX_PROBE_COUNT = 1000
_MIN_INTERVAL_COUNT = 5
_MAX_INTERVAL_COUNT = 20
_INFERENCE_BATCH_SIZE = 16
_MIN_COSINE_SIMILARITY = -1

# The metrics of one validation, by their column names in `validation.csv`.
ValidationRow = dict[str, Any]


def compute_default_interval(method: Method) -> int:
    """Return the number of steps between validations, which is also that between preview images.

    It divides the schedule into 20 intervals, or into as few as 5 if they would be too short for the cost of a
    validation.
    """
    affordable_interval = _TRAINING_IMAGES_PER_PROBE * _TYPICAL_PROBE_COUNT // method.batch_size
    min_interval = method.steps // _MAX_INTERVAL_COUNT
    max_interval = method.steps // _MIN_INTERVAL_COUNT
    return max(1, min(max_interval, max(min_interval, affordable_interval)))


def sample_across_poses(rows: pd.DataFrame, count: int) -> pd.DataFrame:
    """Return a deterministic sample of up to `count` index rows, in which the poses are equally frequent."""
    ordered_rows = compute_sampling_order(rows).sort_values([POSE_RANK_COLUMN, HASH_COLUMN])
    return rows.loc[ordered_rows.index[:count]].sort_index()


def run_model(model: Model, inputs: NamedArrays, device: str) -> np.ndarray:
    """Run the torch `model` in float32 and in evaluation mode.

    Args:
        model: A frontalizer, a recognizer or a pose estimator.
        inputs: The crops under `original`, uint8 (N, S, S, 3), and an array for each name in `model.needs`.
        device: The device of the model's network.

    Returns:
        The N images, embeddings or poses. A frontalizer may exceed its declared range while it learns, so its images
        are clipped and not rejected.
    """
    # Without `backends`, the runner applies no optimization, so it leaves the training network's memory format alone.
    runner = TorchRunner(replace(model, backends=()), Engine(device))
    batch_outputs = []
    for start in range(0, len(inputs["original"]), _INFERENCE_BATCH_SIZE):
        batch_slice = slice(start, start + _INFERENCE_BATCH_SIZE)
        extra_inputs = {name: inputs[name][batch_slice] for name in model.needs}
        raw_outputs = runner.launch_and_download(inputs["original"][batch_slice], extra_inputs)
        batch_outputs.append(raw_outputs["values"] if isinstance(model, Frontalizer) else model.finish(raw_outputs))
    return np.concatenate(batch_outputs)


class Validator(ABC):
    """Evaluates a model on the held-out subjects of `method`, every `step_interval` steps.

    Attributes:
        selection_metric: The metric that selects `best.pt`.
        requires_targets: Whether only probes that have a target are sampled.
        originals: The reader of the prepared set's crops.
        probes: The index rows of the sampled probes.
        gallery: The index rows of the gallery.

    Raises:
        UserError: If there are no probes, or the model or a teacher has seen a held-out subject or photograph.
    """

    selection_metric: Metric
    requires_targets: ClassVar[bool] = False

    def __init__(self, method: Method, step_interval: int) -> None:
        pairs = method.data.part_datasets[0]
        prepared = pairs.prepared
        self.step_interval = step_interval
        self.originals = CropReader(prepared)
        self._device = method.engine.device

        # This protocol has the held-out subjects as its test split.
        split: Split = prepared.create_split(pairs.protocol)
        probes = split.probes[split.probes.failure == ""]
        if self.requires_targets:
            probes = probes[self.originals.target_rows[probes.index] >= 0]
        if probes.empty:
            raise UserError(
                f"The subjects that --validate holds out have no probes: {format_truncated_list(method.data.held_out)}."
            )
        affordable_count = step_interval * method.batch_size // _TRAINING_IMAGES_PER_PROBE
        self.probes = sample_across_poses(probes, min(max(affordable_count, _MIN_PROBE_COUNT), _MAX_PROBE_COUNT))
        self.gallery = split.gallery
        # All usable test images. A track, the video frames that form one probe, contributes each of its frames.
        self._held_out_rows = prepared.index.loc[expand_to_track_frames(prepared.index, split.get_test_index())].query(
            "failure == ''"
        )

        # This may load a recognizer, which the check for leaks must then include.
        self._prepare_references(method)
        self._validate_no_leaks(method)

    @abstractmethod
    def _prepare_references(self, method: Method) -> None:
        """Load and compute whatever stays the same between validations."""

    @abstractmethod
    def compute_metrics(self, model: Model) -> ValidationRow:
        """Return the metrics of `model` on the sampled probes."""

    def compute_photo_hashes(self) -> np.ndarray:
        """Return the 64-bit hashes of the held-out subjects' photographs."""
        return compute_photo_hashes(self.originals.prepared, self._held_out_rows)

    def compute_signatures(self) -> np.ndarray:
        """Return the perceptual signatures of the held-out subjects' photographs, uint8 (N, 48).

        Unlike the hashes, they also match re-encoded, resized and mirrored copies.
        """
        return compute_signatures(self.originals.prepared, self._held_out_rows)

    def get_sort_key(self, row: ValidationRow) -> tuple[bool, float]:
        """Return a key that is highest for the best row. Passing the frontality check outranks any metric value."""
        value = row[self.selection_metric.name]
        score = value if self.selection_metric.higher_is_better else -value
        return row.get(FRONTAL_COLUMN, True), np.nan_to_num(score, nan=-np.inf)

    def _validate_no_leaks(self, method: Method) -> None:
        """Raise a `UserError` if the training data or a teacher's includes a held-out subject or photograph."""
        prepared = self.originals.prepared
        photo_hashes = method.data.compute_photo_hashes()
        signatures = method.data.compute_signatures()
        validate_photos_unseen("The model", photo_hashes, signatures, prepared, self._held_out_rows, "validation")

        row_subjects = f"{prepared.manifest.dataset}/" + self._held_out_rows.subject
        teachers = [teacher for role_teachers in method.setup.teachers.values() for teacher in role_teachers]
        for teacher in teachers:
            # The subjects that a teacher only validated on may be held out again.
            teacher_subjects = set(teacher.trained_on or ()) - set(teacher.held_out)
            leaked_subjects = teacher_subjects & set(method.data.held_out)
            if leaked_subjects:
                raise UserError(
                    f"{teacher.name} was trained on subjects that --validate holds out, so their scores would mean "
                    f"nothing: {format_truncated_list(sorted(leaked_subjects))}. Train it with the same --validate, "
                    "or omit --validate "
                    "here."
                )
            rows = self._held_out_rows[~row_subjects.isin(teacher.held_out)]
            validate_photos_unseen(
                teacher.name, teacher.trained_photos, teacher.trained_signatures, prepared, rows, "validation"
            )

    def _run_model_on_rows(self, model: Model, row_indices: np.ndarray | pd.Index) -> np.ndarray:
        return run_model(model, self.originals.read_model_inputs(np.asarray(row_indices), model.needs), self._device)

    def _compute_identification_metrics(
        self, probe_embeddings: np.ndarray, gallery_embeddings: np.ndarray
    ) -> ValidationRow:
        """Return the mean margin and Rank-1 in percent, or nothing if the gallery has no impostor."""
        scores = probe_embeddings @ gallery_embeddings.T
        genuine_mask = self.probes.subject.to_numpy()[:, None] == self.gallery.subject.to_numpy()
        if genuine_mask.all():
            return {}
        genuine_scores = np.where(genuine_mask, scores, _MIN_COSINE_SIMILARITY).max(1)
        top_impostor_scores = np.where(genuine_mask, _MIN_COSINE_SIMILARITY, scores).max(1)
        margins = genuine_scores - top_impostor_scores
        # Only the highest impostor score can take rank 1 from a probe. A NaN embedding is a miss.
        ranks = compute_ranks(np.column_stack([genuine_scores, top_impostor_scores]), genuine_scores)
        is_hit = (ranks == 1) & ~np.isnan(margins)
        return {MARGIN.name: margins.mean(), RANK1.name: 100 * is_hit.mean()}


class _FrontalizerValidator(Validator):
    """Selects by the identity similarity of generated faces to their targets, or by L1 without a recognizer."""

    requires_targets = True

    @override
    def _prepare_references(self, method: Method) -> None:
        prepared = self.originals.prepared
        self._frontality_meter = FrontalityMeter()
        # Several probes share a target. `_target_indices` maps each probe to one of the distinct targets.
        target_rows, self._target_indices = np.unique(
            self.originals.target_rows[self.probes.index], return_inverse=True
        )
        self._target_images = prepared.read_crops(target_rows)
        self._resizer = FrameResizer(prepared.size)

        self._recognizer = _load_validation_recognizer(method)
        self.selection_metric = IDENTITY_SIMILARITY if self._recognizer else L1
        if self._recognizer:
            self._target_embeddings = self._run_model_on_rows(self._recognizer, target_rows)
            self._gallery_embeddings = self._run_model_on_rows(self._recognizer, self.gallery.index)

        input_frontality = self._measure_frontality("input", prepared.read_crops(self.probes.index), self.probes.yaw)
        target_frontality = self._measure_frontality("frontal", self._target_images, 0)
        self._reference_frontality = pd.concat([input_frontality, target_frontality])

    @override
    def compute_metrics(self, model: Model) -> ValidationRow:
        generated_images = self._run_model_on_rows(model, self.probes.index)
        row: ValidationRow = {}
        if self._recognizer:
            embeddings = run_model(self._recognizer, {"original": generated_images}, self._device)
            row[IDENTITY_SIMILARITY.name] = np.vecdot(embeddings, self._target_embeddings[self._target_indices]).mean()
            if len(self._gallery_embeddings):
                row |= self._compute_identification_metrics(embeddings, self._gallery_embeddings)
        l1_distances = [
            compute_l1(self._resizer(image[None]), self._target_images[[target_index]])
            for image, target_index in zip(generated_images, self._target_indices, strict=True)
        ]
        row[L1.name] = np.mean(l1_distances)
        return row | self._compute_frontality_metrics(generated_images, model.name)

    def _measure_frontality(self, image_source: str, images: np.ndarray, yaw: Any) -> pd.DataFrame:
        """Return the frontality metrics of each image, in the form that `check_frontality` reads.

        `image_source` is `input`, `generated` or `frontal`, and `yaw` is the inputs' labelled yaw in degrees.
        """
        measures = pd.DataFrame(self._frontality_meter(images), columns=[metric.name for metric in FRONTALITY_METRICS])
        return measures.assign(images_of=image_source, yaw=np.asarray(yaw))

    def _compute_frontality_metrics(self, generated_images: np.ndarray, model_name: str) -> ValidationRow:
        """Return the percentage of detected faces, the medians of the other metrics, and whether the check passed."""
        measures = self._measure_frontality("generated", generated_images, self.probes.yaw)
        detection_metric, *other_metrics = FRONTALITY_METRICS
        row = {detection_metric.name: 100 * measures[detection_metric.name].mean()}
        row |= {metric.name: measures[metric.name].dropna().median() for metric in other_metrics}
        all_measures = pd.concat([self._reference_frontality, measures], ignore_index=True)
        row[FRONTAL_COLUMN] = not check_frontality(all_measures, model_name)
        return row


def _load_validation_recognizer(method: Method) -> Recognizer | None:
    """Return the first recognizer of the identity loss or, without that loss, the one that it would have used.

    The default recognizer is used only by a new run, and only if its weights are installed. A resumed run keeps the
    recognizer that it began with.
    """
    setup = method.setup
    default_name = method.default_identity_recognizer
    can_use_default = setup.stored_settings is None and weights.state(default_name) == "ok"
    recognizers: list[Any] = setup.teachers.get("identity", [])
    if not recognizers:
        default_sources = [default_name] if can_use_default else []
        recognizers = setup.load_teachers("identity", Recognizer, default_sources, role=VALIDATION_ROLE)
    if not recognizers:
        logger.warning(
            "Validation selects the best checkpoint by L1, because it has no recognizer. Give a new run --identity to "
            "select by identity similarity."
        )
        return None
    return recognizers[0]


class _RecognizerValidator(Validator):
    """Selects by the mean margin between a probe's genuine score and its highest impostor score."""

    selection_metric = MARGIN

    @override
    def _prepare_references(self, method: Method) -> None:
        if self.gallery.subject.nunique() < 2:
            raise UserError("Validating a recognizer needs a protocol with a gallery, and --validate 2 or more.")

    @override
    def compute_metrics(self, model: Model) -> ValidationRow:
        probe_embeddings = self._run_model_on_rows(model, self.probes.index)
        gallery_embeddings = self._run_model_on_rows(model, self.gallery.index)
        return self._compute_identification_metrics(probe_embeddings, gallery_embeddings)


class _PoseEstimatorValidator(Validator):
    """Selects by the mean angular error, in degrees."""

    selection_metric = ANGLE_ERROR

    @override
    def _prepare_references(self, method: Method) -> None:
        self._true_poses = self.originals.prepared.get_poses(self.probes.index)

    @override
    def compute_metrics(self, model: Model) -> ValidationRow:
        errors = compute_pose_errors(self._run_model_on_rows(model, self.probes.index), self._true_poses)
        return {metric.name: np.nanmean(errors[metric.name]) for metric in (ANGLE_ERROR, YAW_ERROR, PITCH_ERROR)}


def create_validator(method: Method, step_interval: int) -> Validator:
    """Return the validator for the kind of model that `method` exports, to be run every `step_interval` steps."""
    model = method.export().model
    if isinstance(model, Frontalizer):
        return _FrontalizerValidator(method, step_interval)
    if isinstance(model, Recognizer):
        return _RecognizerValidator(method, step_interval)
    if isinstance(model, PoseEstimator):
        return _PoseEstimatorValidator(method, step_interval)
    raise UserError(
        f"--validate scores frontalizers, recognizers and pose estimators, but this method exports a {model.KIND}. "
        "Omit --validate."
    )
