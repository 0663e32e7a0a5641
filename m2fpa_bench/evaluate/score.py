"""The fourth stage of `evaluate`: let the task score the predictions, first clean and then under each degradation.

A *method* is one pair of a model and a scoring (such as `original` or `fused`), and has its own tables. A *track* is a
sequence of images of one face, whose embeddings are pooled into one before scoring.

A *scoring* says which images' embeddings are compared, and `fused` combines the original and generated ones. A
*degradation* is a corruption of the probes (the query images), such as `blur=2`; *clean* means without one. A *rank* is
one process of a torchrun job.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pandas as pd

from m2fpa_bench.core.diagnostics import Diagnostic
from m2fpa_bench.core.logging import get_logger
from m2fpa_bench.degrade import Degradation
from m2fpa_bench.evaluate.plan import EvaluationPlan
from m2fpa_bench.evaluate.predict import InferenceOutputs, run_degraded_inference
from m2fpa_bench.results.result import METHOD_COLUMNS
from m2fpa_bench.results.scoring import Scoring
from m2fpa_bench.tasks import Predictions, Scores
from m2fpa_bench.tasks.common.pooling import pool_tracks
from m2fpa_bench.tasks.common.task import ScoresByMethod

logger = get_logger(__name__)


@dataclass(frozen=True)
class CleanScores:
    """The scores of the images without any degradation.

    Attributes:
        predictions: The predictions that were scored, with each track pooled.
        scores_by_method: The tables by model name and scoring.
        output_dimensions: The length of each scored model's output vector by its name, or 0 if it has no output.
        diagnostics: The task's diagnostics about these scores.
    """

    predictions: Predictions
    scores_by_method: ScoresByMethod
    output_dimensions: Mapping[str, int]
    diagnostics: Sequence[Diagnostic]


@dataclass(frozen=True)
class DegradedScores:
    """The scores of the probes under one degradation.

    Attributes:
        degradation: The degradation.
        tables: The tables of all methods, concatenated.
        diagnostics: The diagnostics of its inference.
        stored_images_hash: If the frontalizer is a directory of images, a hash of those that were used.
    """

    degradation: Degradation
    tables: Scores
    diagnostics: Sequence[Diagnostic]
    stored_images_hash: str | None


def _concatenate_tables(tables_by_method: Mapping[tuple[str, str], pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(tables_by_method, names=METHOD_COLUMNS).reset_index(METHOD_COLUMNS).reset_index(drop=True)


def concatenate_scores(scores_by_method: ScoresByMethod) -> Scores:
    """Concatenate the methods' tables of each kind into one, whose first two columns name the model and scoring."""
    extras_by_name: dict[str, dict[tuple[str, str], pd.DataFrame]] = {}
    for method, scores in scores_by_method.items():
        for name, table in scores.extras.items():
            extras_by_name.setdefault(name, {})[method] = table
    return Scores(
        _concatenate_tables({method: scores.probes for method, scores in scores_by_method.items()}),
        _concatenate_tables({method: scores.statistics for method, scores in scores_by_method.items()}),
        {name: _concatenate_tables(tables) for name, tables in extras_by_name.items()},
    )


def score_predictions(plan: EvaluationPlan, inference: InferenceOutputs) -> CleanScores:
    """Score the clean images. In a torchrun job, only the first rank has the predictions for this.

    Raises:
        UserError: If thresholds were imported for embeddings of another dimension.
    """
    # `unique_values` has one output vector for each distinct image.
    output_dimensions = {
        name: outputs[Scoring.ORIGINAL].unique_values.shape[1]
        for name, outputs in inference.predictions.outputs.items()
    }
    plan.imported_thresholds.validate_dimensions(output_dimensions)
    predictions = pool_tracks(plan.selection, inference.predictions)
    scores_by_method = {
        (model_name, scoring): scores for model_name, scoring, scores in plan.task.score(plan.selection, predictions)
    }
    diagnostics = plan.task.diagnose(plan.selection, predictions, scores_by_method)
    return CleanScores(predictions, scores_by_method, output_dimensions, diagnostics)


def score_degradations(plan: EvaluationPlan, clean_scores: CleanScores | None) -> list[DegradedScores]:
    """Run inference on the degraded probes, and score them against the clean gallery at the clean thresholds.

    Each degradation is scored before the next is embedded, so that the embeddings do not accumulate in memory.

    Args:
        plan: The evaluation.
        clean_scores: The clean scores. The other ranks of a torchrun job pass None: they share in the inference, and
            get an empty list.
    """
    degraded_scores = []
    for number, degradation in enumerate(plan.degradations, 1):
        logger.info(f"Degradation {number} of {len(plan.degradations)}: {degradation}")
        inference = run_degraded_inference(plan, degradation)
        if clean_scores is None:
            continue
        scores_by_method = plan.task.score_degraded(
            plan.selection,
            pool_tracks(plan.selection, inference.predictions),
            clean_scores.predictions,
            clean_scores.scores_by_method,
        )
        tables = concatenate_scores(scores_by_method)
        degraded_scores.append(DegradedScores(degradation, tables, inference.diagnostics, inference.stored_images_hash))
    return degraded_scores
