"""The training recipe of the `warp3d-net` that comes with the package.

It is a network that generates the frontal view of a face. A prepared set is a directory of aligned faces. A
`DatasetPart` names one, the protocol that selects its training subjects, and how often each of its images occurs in an
epoch. `real_faces.py` describes the six sets.
"""

from pathlib import Path

from m2fpa_bench.models import Frontalizer
from m2fpa_bench.training.compact_checkpoint import save_compact_checkpoint
from m2fpa_bench.training.data import DatasetPart

from .. import shipped
from ..real_faces import RealFaceTrainingSets
from ..train import train


def rebuild_warp3d_net(
    training_sets: RealFaceTrainingSets,
    output_directory: Path,
    identity_recognizer: str = "sface",
    steps: int | None = None,
    precision: str | None = None,
) -> Path:
    """Train the network, and return the path of the checkpoint to ship.

    Args:
        training_sets: The prepared sets to train on.
        output_directory: Where the run and the checkpoint are written.
        identity_recognizer: The recognizer of the identity loss, as `--identity` takes it.
        steps: The step at which to stop early, for a trial.
        precision: `float32` or `bfloat16`. The default depends on the device.
    """
    # The repeats make London over half of an epoch. The rendered views match their frontal images pixel for pixel, and
    # so supervise the flow: the position in the input at which each output pixel is sampled.
    parts = [
        DatasetPart(training_sets.london, "london-split", repeats=95),
        DatasetPart(training_sets.london_cropped, repeats=5),
        DatasetPart(training_sets.pointing04, "pointing04-split", repeats=22),
        DatasetPart(training_sets.pointing04_cropped, repeats=2),
        DatasetPart(training_sets.rendered, repeats=2),
        DatasetPart(training_sets.synthetic),
    ]
    checkpoint_path = train(
        parts,
        output_directory / "warp3d-net-run",
        method="warp3d-net",
        identity=[identity_recognizer],
        steps=steps,
        precision=precision,
    )
    model_path = output_directory / shipped.WARP3D_NET_PATH.name
    save_compact_checkpoint(checkpoint_path, Frontalizer, model_path)
    return model_path
