"""The `pose` command: estimate the head's yaw, pitch and roll in any photographs.

Angles are in degrees. Positive pitch is a view from above, and with negative yaw the nose points to the image's left.
Roll is the rotation about the camera's axis, in the photograph and not in the aligned crop.
"""

from collections.abc import Callable, Sequence
from itertools import batched
from pathlib import Path

import numpy as np
import pandas as pd

from m2fpa_bench.core import frame
from m2fpa_bench.core.errors import BadImageError, UserError
from m2fpa_bench.core.logging import get_logger
from m2fpa_bench.core.outputs import write_output
from m2fpa_bench.core.progress import track_progress
from m2fpa_bench.core.rotations import AngleColumns, wrap_degrees
from m2fpa_bench.core.text import format_csv
from m2fpa_bench.models import PoseEstimator
from m2fpa_bench.models.backends.runner_factory import create_runner
from m2fpa_bench.models.engine import Engine
from m2fpa_bench.models.loading.load import load_model
from m2fpa_bench.models.poses import SHIPPED_POSE_ESTIMATOR
from m2fpa_bench.prepare.align import Aligner
from m2fpa_bench.prepare.image_inputs import ImageInputs, create_aligner, find_images, to_path_list
from m2fpa_bench.runtime.pools import map_in_processes

logger = get_logger(__name__)

_IMAGES_PER_TASK = 8
_COLUMNS = ["path", "yaw", "pitch", "roll", "failure"]


def _find_display_paths(images: ImageInputs, output_path: Path) -> dict[Path, str]:
    """Return the value of the `path` column for each photograph, by its absolute path."""
    input_paths = to_path_list(images)
    display_paths = {}
    for input_path in input_paths:
        input_directory = input_path if input_path.is_dir() else input_path.parent
        prefix = input_directory if len(input_paths) > 1 else Path()
        for path, relative_path in find_images(input_path, output_path).items():
            display_paths[path] = (prefix / relative_path).as_posix()
    return display_paths


def _estimate_pose(path: Path, aligner: Aligner, run_model: Callable[..., np.ndarray]) -> dict[str, object]:
    """Return the `failure` of one photograph and, if it was aligned, its angles in degrees."""
    try:
        aligned = aligner(path)
    except BadImageError as error:
        return {"failure": str(error)}
    outputs = run_model(aligned.pixels[None], landmarks=aligned.landmarks[None].astype(np.float32))
    crop_angles = AngleColumns(*outputs[0])
    # Alignment rotated the face upright, so that rotation is removed to get the roll in the photograph.
    roll = wrap_degrees(crop_angles.roll - frame.get_rotation_degrees(aligned.matrix))
    return {
        "failure": "" if np.isfinite(crop_angles.yaw) else "the estimator gave no answer",
        "yaw": float(crop_angles.yaw),
        "pitch": float(crop_angles.pitch),
        "roll": float(roll),
    }


def estimate_poses(
    images: ImageInputs,
    out: str | Path | None = None,
    *,
    model: str | Path | PoseEstimator = SHIPPED_POSE_ESTIMATOR,
    landmarks: str = "yunet",
    allow_code: bool = False,
    workers: int | None = None,
) -> pd.DataFrame:
    """Estimate the head pose of the main face in each photograph.

    Args:
        images: Image files, or directories that are searched recursively.
        out: A CSV file to which the table is also written.
        model: A pose estimator's name, file or `PoseEstimator`.
        landmarks: The alignment method, `NAME` or `NAME=FILE`.
        allow_code: Whether to load a model file that can run arbitrary code.
        workers: The number of processes. The default is the number of cores.

    Returns:
        One row for each photograph: `path`, then `yaw`, `pitch` and `roll` in degrees, and the reason of a `failure`.
        `path` is relative to the input directory. With several inputs, it starts with its input as that was given.
    """
    if out and Path(out).is_dir():
        raise UserError(f"{out} is a directory. Name a CSV file for the poses with --out.")
    # Without an output file, the placeholder "-" excludes no image.
    display_paths = _find_display_paths(images, Path(out or "-"))
    run_model = create_runner(load_model(model, PoseEstimator, allow_code=allow_code), Engine())
    aligner = create_aligner(landmarks, frame.DEFAULT_SIZE, "cpu")

    def estimate_batch(paths: Sequence[Path]) -> list[dict[str, object]]:
        return [{"path": display_paths[path], **_estimate_pose(path, aligner, run_model)} for path in paths]

    rows = []
    with track_progress("Estimating poses", len(display_paths)) as advance:
        for batch_rows in map_in_processes(estimate_batch, list(batched(display_paths, _IMAGES_PER_TASK)), workers):
            rows += batch_rows
            advance(len(batch_rows))
    table = pd.DataFrame(rows, columns=_COLUMNS).round(1)
    if out:
        backup_path = write_output(Path(out).parent, Path(out).name, format_csv(table))
        if backup_path:
            logger.warning(f"The earlier {out} was moved to {backup_path}.")
    return table
