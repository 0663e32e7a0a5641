"""The `demo` command: render, prepare and evaluate synthetic subjects with the shipped models.

`prepare` aligns the rendered images into a prepared set, a directory of face crops. The shipped models are one
frontalizer, which generates frontal views, and two recognizers, which compute face embeddings.
"""

from pathlib import Path

from m2fpa_bench.core.errors import UserError
from m2fpa_bench.core.files import lock_output_directory
from m2fpa_bench.dataset.pose import load_pose_grids
from m2fpa_bench.evaluate import evaluate
from m2fpa_bench.prepare import prepare
from m2fpa_bench.runtime.distributed import wait_for_all_ranks
from m2fpa_bench.runtime.ranks import RankInfo
from m2fpa_bench.synthetic.release import synth

RECOGNIZERS = ("demo-lightcnn", "demo-ir")
# The pitches of M2FPA's benchmark, in degrees.
PITCHES = [row[0].pitch for row in load_pose_grids()["m2fpa"]]
# The demo accepts seeds below this. The shipped models were trained on a larger one, so the demo cannot draw their
# training subjects.
SEED_COUNT = 2**32
_MARKER_FILE_NAME = ".m2fpa-bench-demo"
_IMAGE_SIDE = 80
_CROP_SIDE = 64
_DEMO_SUBJECT_COUNT = 48
_DEMO_SCENE_COUNT = 2


def create_small_prepared_set(
    output_directory: Path,
    seed: int,
    subject_count: int,
    test_subject_count: int,
    scene_count: int,
    pitches: list[float],
) -> Path:
    """Render a synthetic dataset, and align it into 64-pixel crops with its ground-truth landmarks and masks.

    Args:
        output_directory: The parent of the dataset, `release-SEED`, and of its prepared set, `prepared-SEED`.
        seed: Determines the subjects.
        subject_count: The number of subjects.
        test_subject_count: How many of them form the test split.
        scene_count: The number of (attribute, light) combinations for each subject.
        pitches: The camera pitches to render, in degrees.

    Returns:
        The directory of the prepared set.
    """
    release_directory = output_directory / f"release-{seed}"
    if RankInfo.from_environment().is_main:
        synth(
            release_directory,
            subjects=subject_count,
            test_subjects=test_subject_count,
            seed=seed,
            size=_IMAGE_SIDE,
            scenes=scene_count,
            pitches=pitches,
        )
    wait_for_all_ranks()
    prepared_directory = output_directory / f"prepared-{seed}"
    # "given" reads the landmarks and the segmentation masks that `synth` wrote, so no detector is needed.
    return prepare(release_directory, prepared_directory, size=_CROP_SIDE, landmarks="given", parser="given")


def demo(out: str | Path = "demo", seed: int = 0) -> Path:
    """Render, prepare and evaluate 48 synthetic subjects on whom the shipped models were not trained.

    Args:
        out: The directory for the dataset, its prepared set and the result.
        seed: Determines the subjects.

    Returns:
        The result's directory.
    """
    if not 0 <= seed < SEED_COUNT:
        raise UserError(f"The seed must be from 0 to {SEED_COUNT - 1}, got {seed}.")
    output_directory = Path(out)
    with lock_output_directory(output_directory, _MARKER_FILE_NAME):
        (output_directory / _MARKER_FILE_NAME).touch()
        prepared_directory = create_small_prepared_set(
            output_directory,
            seed,
            subject_count=_DEMO_SUBJECT_COUNT,
            test_subject_count=_DEMO_SUBJECT_COUNT,
            scene_count=_DEMO_SCENE_COUNT,
            pitches=PITCHES,
        )
        return evaluate(
            prepared_directory, output_directory / "results", model="demo-frontalizer", recognizers=RECOGNIZERS
        )
