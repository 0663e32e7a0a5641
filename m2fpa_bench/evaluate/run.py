"""The runner of `evaluate`: it calls each stage in turn, from the options to the result directory.

Each stage returns a frozen value with its own diagnostics (notes, warnings and departures from the published protocol),
and changes none of its inputs.

The later stages are imported only when they run, so that a run whose result is up to date returns before pandas or
torch load.

The stages are `request`, `plan`, `predict`, `score`, `diagnose` and `write`. *Clean* scores are those of the images
without a degradation, such as blur. A *rank* is one process of a torchrun job.
"""

from collections.abc import Callable, Sequence
from pathlib import Path

from m2fpa_bench.evaluate.options import EvaluateOptions, expand_options
from m2fpa_bench.evaluate.request import assign_models, is_result_current, predict_model_assignment, validate_options
from m2fpa_bench.evaluate.thresholds import ScoringThresholds
from m2fpa_bench.results import result_directory
from m2fpa_bench.results.record import Summary
from m2fpa_bench.runtime.distributed import lock_output_directory_for_job
from m2fpa_bench.runtime.ranks import RankInfo


@expand_options(EvaluateOptions)
def evaluate(options: EvaluateOptions) -> Path:
    """Score recognizers on the original images and, with a frontalizer as `model`, on generated and fused ones too.

    The parameters are the fields of `EvaluateOptions`. Models are named as on the command line, or given as objects.

    Returns:
        The directory `out`, which `m2fpa_bench.results.load` opens.
    """
    return run_evaluation(options)


def run_evaluation(
    options: EvaluateOptions,
    validate_inputs: Callable[[Summary], None] | None = None,
    recorded_thresholds: Sequence[ScoringThresholds] = (),
) -> Path:
    """Run one evaluation, and return its result directory. In a torchrun job, only the first rank scores and writes.

    Args:
        options: The arguments of `evaluate`.
        validate_inputs: Is called before inference with the description of the data and the models, and may raise.
        recorded_thresholds: For `verify`, each recognizer's decision thresholds from the result that it repeats. They
            are used unless `options.threshold_from` is set.
    """
    request = validate_options(options)
    # An assignment gives each model its role. This one is a guess that avoids importing the task; the check is repeated
    # below with the task's own.
    predicted_assignment = predict_model_assignment(request)
    if is_result_current(request, predicted_assignment):
        return request.output_directory

    from m2fpa_bench.evaluate.diagnose import collect_diagnostics
    from m2fpa_bench.evaluate.plan import create_plan
    from m2fpa_bench.evaluate.predict import run_inference
    from m2fpa_bench.evaluate.score import score_degradations, score_predictions
    from m2fpa_bench.evaluate.write import describe_inputs, write_evaluation
    from m2fpa_bench.results.reporting.presenter import find_task

    task = find_task(request.task_name)
    assignment = assign_models(request, task, predicted_assignment)
    if is_result_current(request, assignment):
        return request.output_directory
    plan = create_plan(request, task, assignment, recorded_thresholds)
    if validate_inputs:
        validate_inputs(describe_inputs(plan))
    with lock_output_directory_for_job(request.output_directory, *result_directory.MARKER_FILES):
        inference = run_inference(plan)
        clean_scores = score_predictions(plan, inference) if RankInfo.from_environment().is_main else None
        degraded_scores = score_degradations(plan, clean_scores)
        if clean_scores is not None:
            diagnostics = collect_diagnostics(plan, inference, clean_scores, degraded_scores)
            write_evaluation(plan, inference, clean_scores, degraded_scores, diagnostics)
    return request.output_directory
