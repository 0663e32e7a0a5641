"""Results of simulated embeddings, scored in memory as `evaluate` scores them, and helpers that edit a result."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd

from m2fpa_bench.inference.values import RowValues
from m2fpa_bench.results.comparison.differences import run_paired_tests
from m2fpa_bench.results.comparison.seeds import SeedGroup
from m2fpa_bench.results.reporting.view import ReportView
from m2fpa_bench.results.result import Result
from m2fpa_bench.tasks import Predictions, Selection
from m2fpa_bench.tasks.common.statistics import create_groupings
from m2fpa_bench.tasks.identification import Identification
from m2fpa_bench.tasks.identification.scoring import score_method
from m2fpa_bench.tasks.identification.search import GallerySearch

YAWS = (0, 15, 45, 75, 90)
DIMENSION = 32


def generate_embeddings(rng, subject_count):
    """Return (subjects, yaws, dimension) embeddings. Some subjects are hard to recognize, and some resemble many."""
    centers = rng.normal(size=(subject_count, 1, DIMENSION)) / DIMENSION**0.5
    centers[..., 0] += 0.3 * rng.lognormal(0, 0.4, (subject_count, 1))
    noise_scales = rng.lognormal(0, 0.4, (subject_count, 1, 1)) * np.linspace(0.3, 1.1, len(YAWS))[:, None]
    return centers + noise_scales * rng.normal(size=(subject_count, len(YAWS), DIMENSION)) / DIMENSION**0.5


def add_noise(rng, embeddings, strength):
    """Add Gaussian noise whose expected length is about `strength`."""
    return embeddings + strength * rng.normal(size=embeddings.shape) / embeddings.shape[-1] ** 0.5


def shift_scores(embeddings, offset):
    """Append the constant `offset` to each unit embedding, which raises all cosine similarities monotonically."""
    unit_vectors = embeddings / np.linalg.norm(embeddings, axis=-1, keepdims=True)
    return np.concatenate([unit_vectors, np.full((*embeddings.shape[:-1], 1), offset)], axis=-1)


def _create_image_table(subject_count):
    subjects = [str(subject) for subject in range(subject_count)]
    index = pd.MultiIndex.from_product([subjects, [float(yaw) for yaw in YAWS]], names=["subject", "yaw"])
    images = index.to_frame(index=False).assign(pitch=0.0, photo="", pixel_hash="", failure="")
    return images.assign(path=images.index.astype(str))


def score_embeddings(template, embeddings):
    """Return the result of (subjects, yaws, dimension) `embeddings`, as those of a recognizer named `mine`.

    Each subject's first image is enrolled. The record and the settings are copied from the real result `template`.
    """
    images = _create_image_table(len(embeddings))
    probes = images[images.yaw > 0]
    gallery = images[images.yaw == 0]
    summary = template.summary
    selection = Selection(SimpleNamespace(breakdowns=[]), summary.settings, images, probes, gallery, images[:0])
    vectors = RowValues(embeddings.reshape(len(images), -1).astype(np.float32), np.arange(len(images)))
    predictions = Predictions({"mine": {"original": vectors}})
    ((recognizer, scoring, outputs),) = predictions.iter_scorings(False)
    search = GallerySearch(outputs, selection.gallery, probes)
    scores = score_method(
        selection, predictions, create_groupings(probes, probes.subject), (), recognizer, scoring, search
    )

    record = summary.recognizers[0].model_copy(update={"name": "mine", "label": None, "sha256": str(embeddings.sum())})
    data = summary.data.model_copy(update={"breakdowns": [], "subjects": len(embeddings), "probes": len(probes)})
    summary = summary.model_copy(update={"recognizers": [record], "frontalizer": None, "data": data})
    method = {"recognizer": "mine", "scoring": "original"}
    extras = {name: table.assign(**method) for name, table in scores.extras.items()}
    return Result(summary, scores.probes.assign(**method), scores.statistics.assign(**method), extras)


def run_gate_tests(baseline_results, candidate_results):
    """Return the gate's pairs for two methods, each given as a list with one result for each seed."""
    methods = [
        SeedGroup(name, {str(seed): result for seed, result in enumerate(results)})
        for name, results in (("baseline", baseline_results), ("candidate", candidate_results))
    ]
    view = ReportView.from_named_results({method.name: method.pooled_result for method in methods})
    return run_paired_tests(Identification(), methods, view, is_gated=True)


def update_summary(result, **fields):
    return replace(result, summary=result.summary.model_copy(update=fields))


def update_settings(result, **fields):
    return update_summary(result, settings=result.summary.settings.model_copy(update=fields))


def update_data_record(result, **fields):
    return update_summary(result, data=result.summary.data.model_copy(update=fields))


def rename_rows(result, **columns):
    """Return `result`, which has one recognizer, with another `recognizer` or `scoring` in all its tables."""
    record = result.summary.recognizers[0]
    record = record.model_copy(update={"name": columns.get("recognizer", record.name)})
    return replace(
        update_summary(result, recognizers=[record]),
        probes=result.probes.assign(**columns),
        statistics=result.statistics.assign(**columns),
        extras={name: table.assign(**columns) for name, table in result.extras.items()},
    )
