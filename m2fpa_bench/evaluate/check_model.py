"""The command `check-model`: find the input declaration under which a recognizer separates subjects best.

A *declaration* says how an image is preprocessed for a network: its channel order, value range, mean, standard
deviation and crop. A wrong one raises no error and only lowers the accuracy, so this command tries the common ones on a
small sample of a prepared set. It changes no file.

A prepared set is the dataset of aligned faces that `prepare` writes. The sample has a *gallery* of one image per
subject, and *probes* that are compared with it. A score is a cosine similarity: *genuine* for two images of one
subject, and *impostor* otherwise. Rank-1 is the share of probes whose highest score is the genuine one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from m2fpa_bench.core.errors import UserError
from m2fpa_bench.core.progress import track_progress
from m2fpa_bench.dataset.reader import get_reader
from m2fpa_bench.dataset.samples import compute_degrees_from_frontal
from m2fpa_bench.metrics.ranks import compute_ranks
from m2fpa_bench.models import Recognizer
from m2fpa_bench.models.backends.runner_factory import create_runner
from m2fpa_bench.models.engine import Engine
from m2fpa_bench.models.interface import NonFiniteOutputError
from m2fpa_bench.models.loading.declaration import format_declaration
from m2fpa_bench.models.loading.load import load_model
from m2fpa_bench.models.loading.spec import resolve_model_spec
from m2fpa_bench.models.runner import Runner
from m2fpa_bench.models.windows import CROP_WINDOWS
from m2fpa_bench.results.reporting.strings import wrap_text
from m2fpa_bench.results.reporting.table import Table
from m2fpa_bench.runtime.devices import resolve_device
from m2fpa_bench.runtime.pools import map_in_threads
from m2fpa_bench.store.prepared import PreparedDataset

_MIN_SUBJECT_COUNT = 3
_MAX_SUBJECT_COUNT = 24
_MAX_IMAGE_COUNT = 96
_MAX_PITCH_DEGREES = 30
_BATCH_SIZE = 4
_CHANNEL_ORDERS = ("rgb", "bgr")
_VALUE_RANGES = ((-1, 1), (0, 1), (0, 255))
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)
_VARIED_KEYS = ("channels", "range", "mean", "std", "crop", "template")
# Two separations count as tied if the lower is at least this fraction of the higher.
_TIE_RATIO = 0.97
# Below this separation (see `ModelCheck.trials`), a model does not distinguish the subjects at all.
_MIN_SEPARATION = 1
_STD_EPSILON = 1e-9
_TABLE_WIDTH = 110


@dataclass(frozen=True)
class ModelCheck:
    """The outcome of `check_model`.

    Attributes:
        trials: One row per `declaration`, the best first, with its `separation` and its `rank1` in percent. The
            separation is how far the genuine scores lie above the impostor scores, in the latter's standard deviations.
        verdict: The conclusion, in a few sentences.
    """

    trials: pd.DataFrame
    verdict: str

    @property
    def best(self) -> str:
        """The best declaration, as it is written after a model's file name."""
        return self.trials.declaration.iloc[0]

    def format_text(self) -> str:
        """Return the table of trials and the verdict, for a terminal."""
        cells = self.trials.set_index("declaration").rename(columns={"rank1": "Rank-1"})
        note = (
            "Separation: how far genuine scores lie above impostor scores, in standard deviations of the latter. "
            "In a near tie, the standard crop comes first."
        )
        table = Table("check", "Declarations tried", cells, digits=[2, 1], note=note)
        return f"{table.format_terminal(_TABLE_WIDTH)}\n\n{wrap_text(self.verdict)}"


class _TrialScores(NamedTuple):
    separation: float
    rank1: float


def _infer_subjects_from_pairs(rows: pd.DataFrame, pairs: pd.DataFrame) -> pd.DataFrame:
    """Return `rows` with each genuine pair as one subject, for a dataset that names no subjects."""
    genuine_pairs = pairs[pairs.same]
    subject_by_path = dict(zip(genuine_pairs["first"], genuine_pairs["first"], strict=True))
    subject_by_path.update(zip(genuine_pairs["second"], genuine_pairs["first"], strict=True))
    return rows.assign(subject=rows.path.map(subject_by_path))


def _select_sample(prepared: PreparedDataset) -> pd.DataFrame:
    """Return the most frontal image of each of some subjects as the gallery, followed by other images as probes."""
    # `failure` is empty for an aligned face, and `crop` is the hash of its pixels.
    rows = prepared.index.query("failure == ''").drop_duplicates("crop")
    if not get_reader(prepared.manifest.dataset).has_subject_identities and prepared.pairs is not None:
        rows = _infer_subjects_from_pairs(rows, prepared.pairs)
    has_several_images = rows.groupby("subject").path.transform("size") > 1
    is_steep = rows.pitch.abs() > _MAX_PITCH_DEGREES  # An unknown pitch is not.
    rows = rows[has_several_images & ~is_steep]
    # Sorting by the crops' hashes gives a random but repeatable order.
    subjects = rows.sort_values("crop").subject.unique()[:_MAX_SUBJECT_COUNT]
    rows = rows[rows.subject.isin(subjects)]
    if rows.subject.nunique() < _MIN_SUBJECT_COUNT:
        raise UserError(
            f"{prepared.directory} needs three people with two images each to compare declarations, and has "
            f"{rows.subject.nunique()}. Give a larger prepared set."
        )
    gallery = (
        rows.assign(angle=compute_degrees_from_frontal(rows)).sort_values(["angle", "crop"]).drop_duplicates("subject")
    )
    probes_per_subject = max(1, _MAX_IMAGE_COUNT // len(gallery) - 1)
    probes = rows.drop(gallery.index).sort_values("crop").groupby("subject").head(probes_per_subject)
    return pd.concat([gallery, probes])


def _score_sample(runner: Runner, frames: np.ndarray, subjects: pd.Series) -> _TrialScores:
    """Embed and score `frames`, whose first images are the gallery with one per subject.

    If the model returns NaN or infinity, the separation is -inf, so that this declaration sorts last.
    """
    gallery_size = subjects.nunique()
    batches = np.array_split(frames, math.ceil(len(frames) / _BATCH_SIZE))
    try:
        embeddings = np.concatenate(list(map_in_threads(runner, batches)))
    except NonFiniteOutputError:
        return _TrialScores(-np.inf, 0)
    similarities = embeddings[gallery_size:].astype(float) @ embeddings[:gallery_size].T
    genuine_mask = subjects.to_numpy()[gallery_size:, None] == subjects.to_numpy()[:gallery_size]
    genuine_scores = similarities[genuine_mask]
    impostor_scores = similarities[~genuine_mask]
    separation = (genuine_scores.mean() - impostor_scores.mean()) / (impostor_scores.std() + _STD_EPSILON)
    rank1 = 100 * float((compute_ranks(similarities, genuine_scores) == 1).mean())
    return _TrialScores(float(separation), rank1)


def _format_declaration(model: Recognizer) -> str:
    return format_declaration({key: value for key, value in model.input.items() if key in _VARIED_KEYS})


def _list_normalization_variants(model: Recognizer) -> list[Recognizer]:
    """Return copies of `model` with each common combination of channel order and value range."""
    variants = []
    for channels in ["grey"] if model.channels == "grey" else _CHANNEL_ORDERS:
        for value_range in _VALUE_RANGES:
            variants.append(replace(model, channels=channels, range=value_range, mean=None, std=None))
        if channels == "rgb":
            variants.append(replace(model, channels=channels, range=(0, 1), mean=_IMAGENET_MEAN, std=_IMAGENET_STD))
    return variants


class _DeclarationSearch:
    """Scores variants of one recognizer on one sample, each declaration once."""

    def __init__(self, runner: Runner, frames: np.ndarray, subjects: pd.Series) -> None:
        self._runner = runner
        self._frames = frames
        self._subjects = subjects
        self._variants: dict[str, Recognizer] = {}
        self.scores_by_declaration: dict[str, _TrialScores] = {}

    def try_variants(self, variants: Sequence[Recognizer], description: str) -> Recognizer:
        """Score those `variants` that are new, and return the best of all so far."""
        candidates = {_format_declaration(variant): variant for variant in variants}
        new_declarations = [declaration for declaration in candidates if declaration not in self._variants]
        with track_progress(f"Trying {description}", len(new_declarations)) as advance_progress:
            for declaration in new_declarations:
                self._variants[declaration] = candidates[declaration]
                runner = self._runner.with_declaration(candidates[declaration])
                self.scores_by_declaration[declaration] = _score_sample(runner, self._frames, self._subjects)
                advance_progress(1)
        return self._variants[max(self.scores_by_declaration, key=self.scores_by_declaration.__getitem__)]


def _load_recognizer(recognizer: str | Path | Recognizer, allow_code: bool, engine: Engine) -> Recognizer:
    """Load `recognizer`. One that declares no channel order or range gets common ones as a starting point."""
    model_or_spec: Any = recognizer
    if isinstance(recognizer, str | Path):
        model_or_spec = replace(
            resolve_model_spec(recognizer, allow_code), guesses={"channels": "rgb", "range": (-1, 1)}
        )
    return load_model(model_or_spec, Recognizer, engine.device)


def _rank_trials(scores_by_declaration: dict[str, _TrialScores]) -> pd.DataFrame:
    """Return the table of `ModelCheck.trials`. The standard crop, `five-point`, wins a tie as the most common."""
    trials = pd.DataFrame(scores_by_declaration, list(_TrialScores._fields)).T.rename_axis("declaration").reset_index()
    has_standard_crop = trials.declaration.str.endswith("crop=five-point")
    adjusted_separation = trials.separation / np.where(has_standard_crop, _TIE_RATIO, 1)
    return trials.loc[adjusted_separation.sort_values(ascending=False).index].reset_index(drop=True)


def _format_verdict(trials: pd.DataFrame, current_declaration: str) -> str:
    separations = trials.set_index("declaration").separation
    best_declaration = separations.index[0]
    if separations[best_declaration] < _MIN_SEPARATION:
        return "No declaration tells these people apart. Check the weights and the size, and look at the contact sheet."
    opening = f"The best is {best_declaration}."
    if current_declaration == best_declaration:
        return f"{opening} That is what the model was given."
    if separations[current_declaration] >= _TIE_RATIO * separations[best_declaration]:
        return (
            f"{opening} What it was given, {current_declaration}, is too close to tell apart on this sample; "
            "its documentation decides."
        )
    return (
        f"{opening} It was given {current_declaration}. Nothing was changed: to use the best, add it after the file's "
        "name and a comma."
    )


def check_model(
    recognizer: str | Path | Recognizer,
    prepared: str | Path = "prepared",
    *,
    allow_code: bool = False,
    device: str | None = None,
) -> ModelCheck:
    """Score a small sample under the common ranges and channel orders, then under each crop with the best of those.

    Args:
        recognizer: The recognizer, named as on the command line or as an object. Its declaration may be incomplete.
        prepared: The directory that `prepare` wrote.
        allow_code: Whether to load files that run or name code.
        device: `cpu`, `cuda` or `cuda:N`. The default is the fastest one available.
    """
    prepared_set = PreparedDataset(prepared)
    engine = Engine.from_options(resolve_device(device), "float32")
    model = _load_recognizer(recognizer, allow_code, engine)
    rows = _select_sample(prepared_set)
    search = _DeclarationSearch(create_runner(model, engine), prepared_set.read_crops(rows.index), rows.subject)

    best = search.try_variants([model, *_list_normalization_variants(model)], "ranges and channels")
    # `template` is a user's own landmark positions, which would override `crop`.
    best = search.try_variants([replace(best, crop=crop, template=None) for crop in CROP_WINDOWS], "crops")
    if best.channels != "grey":
        search.try_variants([replace(best, channels=channels) for channels in _CHANNEL_ORDERS], "channels again")
    trials = _rank_trials(search.scores_by_declaration)
    return ModelCheck(trials, _format_verdict(trials, _format_declaration(model)))
