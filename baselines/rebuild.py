"""`rebuild-demo` and `rebuild`: training the models that come with the package again, from scratch.

An interrupted rebuild continues when it is run again with the same output directory.

A prepared set is a directory of aligned faces, a recognizer maps a face to an embedding, and a frontalizer generates a
frontal view of a face. The London Set and Pointing'04 are face datasets.
"""

from collections.abc import Sequence
from pathlib import Path

from m2fpa_bench.core.errors import validate_choices
from m2fpa_bench.core.files import lock_output_directory
from m2fpa_bench.models import Frontalizer, Recognizer
from m2fpa_bench.synthetic import demo
from m2fpa_bench.training.compact_checkpoint import save_compact_checkpoint

from . import shipped
from .head_pose.recipe import rebuild_head_pose
from .m2fpa_gan.presets import OPTIONAL_LOSS_NAMES
from .real_faces import prepare_real_faces
from .train import train
from .warp3d.recipe import rebuild_warp3d_net

# The file that marks an output directory as a rebuild's.
_MARKER_FILE_NAME = ".m2fpa-bench-rebuild"
# It differs from the demo's own seeds, so the demo's models have not seen its subjects.
_DEMO_SUBJECT_SEED = 2**40
# One in this many rendered subjects is a test subject.
_SUBJECTS_PER_TEST_SUBJECT = 26
# For each subject. A scene is a set of images that differ only in pose.
_SCENE_COUNT = 3
# It selects training images mostly at large yaws, where the recognizers fail.
_PROFILE_HEAVY_PROTOCOL = Path(__file__).parent / "demo/profile-heavy.toml"
# The stages of the GAN's learning-rate schedule.
_STAGE_COUNT = 10
# The warm start, the first run on the pixel loss, stops within this many stages, before its learning rate has fallen
# far.
_WARM_START_STAGE_COUNT = 4


def _rebuild_demo_recognizer(prepared: Path, published_name: str, steps: int, model_path: Path) -> None:
    """Train a narrow version of the recognizer `published_name`, unless `model_path` exists."""
    if model_path.exists():
        return
    run_directory = model_path.parent / published_name
    settings = {"like": published_name, "steps": steps}
    checkpoint_path = train(prepared, run_directory, method="demo-recognizer", settings=settings)
    save_compact_checkpoint(checkpoint_path, Recognizer, model_path)


def _rebuild_demo_frontalizer(prepared: Path, recognizer_paths: Sequence[Path], steps: int, model_path: Path) -> None:
    """Train for `steps` on the pixel loss, then for as many with total variation and the identity loss too.

    In so short a run, the discriminators (the losses `adv1` and `adv2`) would only cost time. The setting `steps` is
    the length of the learning-rate schedule, and the argument `steps` of `train` stops the run before its end. `rate`
    is the learning rate, `weights.ip` the identity loss's weight, and `ema` at 0 turns off the weights' moving average.
    """
    warm_start_path = train(
        prepared,
        model_path.parent / "warm-start",
        preset="small",
        settings={"steps": _STAGE_COUNT * (steps // _WARM_START_STAGE_COUNT + 1), "ema": 0},
        without=OPTIONAL_LOSS_NAMES,
        steps=steps,
    )
    checkpoint_path = train(
        prepared,
        model_path.parent / "run",
        preset="small",
        settings={"rate": 4e-4, "steps": _STAGE_COUNT * (steps // _STAGE_COUNT + 1), "weights.ip": 0.3, "ema": 0},
        without=["adv1", "adv2"],
        protocol=_PROFILE_HEAVY_PROTOCOL,
        steps=steps,
        identity=recognizer_paths,
        start=warm_start_path,
        seed=1,
    )
    save_compact_checkpoint(checkpoint_path, Frontalizer, model_path)


def rebuild_demo(
    out: str | Path, subjects: int = 1040, recognizer_steps: tuple[int, int] = (3500, 2000), steps: int = 2400
) -> list[Path]:
    """Render synthetic subjects, and train the demo's two recognizers and its frontalizer on them.

    Args:
        out: The output directory.
        subjects: The number of subjects to render.
        recognizer_steps: The training steps of `demo-lightcnn` and of `demo-ir`.
        steps: The steps of each of the frontalizer's two training phases.

    Returns:
        The paths of `demo-lightcnn.pt`, `demo-ir.pt` and `demo-frontalizer.pt`.
    """
    output_directory = Path(out)
    lightcnn_path = output_directory / shipped.DEMO_LIGHTCNN_PATH.name
    ir_path = output_directory / shipped.DEMO_IR_PATH.name
    frontalizer_path = output_directory / shipped.DEMO_FRONTALIZER_PATH.name
    lightcnn_steps, ir_steps = recognizer_steps
    test_subject_count = max(1, subjects // _SUBJECTS_PER_TEST_SUBJECT)
    with lock_output_directory(output_directory, _MARKER_FILE_NAME):
        (output_directory / _MARKER_FILE_NAME).touch()
        prepared = demo.create_small_prepared_set(
            output_directory, _DEMO_SUBJECT_SEED, subjects, test_subject_count, _SCENE_COUNT, demo.PITCHES
        )
        _rebuild_demo_recognizer(prepared, "lightcnn29v2", lightcnn_steps, lightcnn_path)
        _rebuild_demo_recognizer(prepared, "ir50", ir_steps, ir_path)
        _rebuild_demo_frontalizer(prepared, [lightcnn_path, ir_path], steps, frontalizer_path)
    return [lightcnn_path, ir_path, frontalizer_path]


def rebuild(
    model: str,
    london: str | Path,
    pointing04: str | Path,
    out: str | Path,
    *,
    identity: str = "sface",
    steps: int | None = None,
    precision: str | None = None,
) -> Path:
    """Train one of the shipped models for real faces, and return the path of the file to ship.

    Args:
        model: `head-pose` or `warp3d-net`.
        london: The directory of a copy of the London Set.
        pointing04: The directory of a copy of Pointing'04.
        out: The output directory. Both models can share one, and then share its prepared sets.
        identity: The recognizer of `warp3d-net`'s identity loss, as `NAME` or `NAME=FILE`.
        steps: The step at which to stop early, for a trial.
        precision: `float32` or `bfloat16`. The default is bfloat16 where the device has it.
    """
    validate_choices([model], ("head-pose", "warp3d-net"), "There is no recipe for")
    output_directory = Path(out)
    with lock_output_directory(output_directory, _MARKER_FILE_NAME):
        (output_directory / _MARKER_FILE_NAME).touch()
        training_sets = prepare_real_faces(Path(london), Path(pointing04), output_directory)
        if model == "head-pose":
            return rebuild_head_pose(training_sets, output_directory, steps, precision)
        return rebuild_warp3d_net(training_sets, output_directory, identity, steps, precision)
