"""The training recipe of the head-pose estimator that comes with the package.

A prepared set is a directory of aligned faces. A `DatasetPart` names one, the protocol that selects its training
subjects, and how often each of its images occurs in an epoch. `real_faces.py` describes the six sets.
"""

from pathlib import Path

from m2fpa_bench.core.outputs import write_output
from m2fpa_bench.models import PoseEstimator
from m2fpa_bench.models.loading.load import load_model
from m2fpa_bench.models.onnx_export import export_to_onnx
from m2fpa_bench.training.data import DatasetPart

from .. import shipped
from ..real_faces import RealFaceTrainingSets
from ..train import train


def rebuild_head_pose(
    training_sets: RealFaceTrainingSets, output_directory: Path, steps: int | None = None, precision: str | None = None
) -> Path:
    """Train the estimator, and return the path of the ONNX file to ship.

    Args:
        training_sets: The prepared sets to train on.
        output_directory: Where the run and the ONNX file are written.
        steps: The step at which to stop early, for a trial.
        precision: `float32` or `bfloat16`. The default depends on the device.
    """
    # The repeats make real photographs three quarters of an epoch.
    parts = [
        DatasetPart(training_sets.pointing04, "pointing04-split", repeats=30),
        DatasetPart(training_sets.pointing04_cropped, repeats=3),
        DatasetPart(training_sets.london, "london-split", repeats=4),
        DatasetPart(training_sets.london_cropped),
        DatasetPart(training_sets.rendered),
        DatasetPart(training_sets.synthetic),
    ]
    checkpoint_path = train(
        parts, output_directory / "head-pose-run", method="head-pose", steps=steps, precision=precision
    )
    file_name = shipped.HEAD_POSE_PATH.name
    write_output(output_directory, file_name, export_to_onnx(load_model(checkpoint_path, PoseEstimator)))
    return output_directory / file_name
