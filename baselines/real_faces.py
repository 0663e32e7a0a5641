"""The training sets of `head-pose` and `warp3d-net`, the shipped models that are trained on real faces.

They come from the training subjects of the protocols `london-split` and `pointing04-split`, and contain no test subject
of either. Each is a prepared set: a directory of aligned faces, as `prepare` writes it.

The London Set and Pointing'04 are face datasets, and a protocol splits a dataset's subjects into training and test. A
scene is a subject's photographs that differ only in pose, and its frontal target is the frontal one. `parser="none"`
prepares a set without face-parsing masks. Angles are in degrees.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from m2fpa_bench.core import weights
from m2fpa_bench.core.files import write_text
from m2fpa_bench.core.image_arrays import encode_image
from m2fpa_bench.core.images import Photo
from m2fpa_bench.core.outputs import write_output
from m2fpa_bench.core.text import format_csv
from m2fpa_bench.dataset.protocol import load_protocol
from m2fpa_bench.dataset.readers import read_dataset
from m2fpa_bench.dataset.samples import MAX_FRONTAL_DEGREES, compute_degrees_from_frontal
from m2fpa_bench.dataset.split import Split
from m2fpa_bench.detection.faces import Face
from m2fpa_bench.detection.subject_search import locate_subject
from m2fpa_bench.detection.yunet import YuNet
from m2fpa_bench.prepare import prepare
from m2fpa_bench.store.prepared import PreparedDataset
from m2fpa_bench.synthetic.profiles import render_profiles
from m2fpa_bench.synthetic.release import synth

# It differs from the seeds of the demo, of the demo's models and of Table 4, so the synthetic subjects do too.
_SEED = 2**41
# The range of each crop edge's distance outside the detector's box, as a fraction of the box. Negative is inside.
_CROP_MARGIN_RANGE = (-0.06, 0.14)
_MAX_CROPPED_PITCH = 60
_LONDON_CROPS_PER_PHOTOGRAPH = 6
_POINTING04_CROPS_PER_PHOTOGRAPH = 3
_SYNTHETIC_IMAGE_SIZE = 160


@dataclass(frozen=True)
class RealFaceTrainingSets:
    """The directories of six prepared sets.

    Attributes:
        london: The training subjects of the London Set.
        pointing04: The training subjects of Pointing'04.
        london_cropped: The photographs of `london`, cropped tightly before alignment.
        pointing04_cropped: The photographs of `pointing04`, cropped likewise.
        rendered: The frontal photographs of `london`, rendered at other poses.
        synthetic: Synthetic subjects.
    """

    london: Path
    pointing04: Path
    london_cropped: Path
    pointing04_cropped: Path
    rendered: Path
    synthetic: Path


def _crop_near_face(photo: Photo, face: Face, rng: np.random.Generator) -> np.ndarray:
    """Return the pixels of `photo` within a random box near that of `face`."""
    # The distances from the face's centre to the left and top edges, then to the right and bottom ones.
    edge_distances = face.extent * (0.5 + rng.uniform(*_CROP_MARGIN_RANGE, (2, 2)))
    (left, top), (right, bottom) = (face.center + edge_distances * [[-1], [1]]).clip(0).astype(int)
    return photo.get_scaled_pixels()[0][top:bottom, left:right]


def _prepare_tight_crops(prepared_directory: Path, output_directory: Path, crops_per_photograph: int) -> Path:
    """Prepare random tight crops of a prepared set's training photographs. Frontal targets are also kept whole.

    A detector places the landmarks of a tightly cropped face differently, which augmentation cannot imitate.
    """
    prepared = PreparedDataset(prepared_directory)
    detector = YuNet(weights.locate_weights("yunet"))
    rng = np.random.default_rng(_SEED)
    # `layout` is `london` or `pointing04`, and `failure` is empty for a photograph that was aligned.
    rows = prepared.create_split(prepared.resolve_protocol(f"{prepared.manifest.layout}-split")).train.query(
        "failure == ''"
    )
    pitch, yaw = prepared.get_poses(rows.index).T
    rows = rows.assign(pitch=pitch, yaw=yaw)
    crop_directory = output_directory.resolve() / "photographs"
    records = []
    for row in rows[rows.pitch.abs() <= _MAX_CROPPED_PITCH].itertuples():
        source_path = Path(prepared.manifest.source, row.path)
        photo = Photo(source_path)
        face = locate_subject(photo, detector)[0]
        is_frontal_target = row.target == row.Index
        paths = [source_path] if is_frontal_target else []
        for crop_index in range(crops_per_photograph):
            file_name = f"{row.Index}-{crop_index}.png"
            write_output(crop_directory, file_name, encode_image(_crop_near_face(photo, face, rng), ".png"))
            paths.append(crop_directory / file_name)
        records += [(path, row.subject, row.scene, row.pitch, row.yaw) for path in paths]
    table = pd.DataFrame(records, columns=["path", "subject", "scene", "pitch", "yaw"])
    table_path = output_directory / "cuts.csv"
    write_text(table_path, format_csv(table.assign(role="train", dataset=prepared.manifest.dataset)))
    return prepare(table_path, output_directory / "prepared", parser="none")


def _prepare_training_split(name: str, dataset_directory: Path, output_directory: Path) -> Path:
    return prepare(dataset_directory, output_directory / name, parser="none", protocol=f"{name}-split", split="train")


def _render_london_profiles(london_directory: Path, output_directory: Path, view_count: int) -> Path:
    samples = read_dataset(london_directory)
    training_rows = Split.from_protocol(samples.table, load_protocol("london-split", "london")).train
    frontal_rows = training_rows[compute_degrees_from_frontal(training_rows) <= MAX_FRONTAL_DEGREES]
    paths = [str(samples.root / path) for path in frontal_rows.path]
    table = pd.DataFrame({"path": paths, "subject": frontal_rows.subject, "dataset": "london"})
    table_path = output_directory / "frontal.csv"
    write_text(table_path, format_csv(table))
    return render_profiles(table_path, output_directory / "rendered", views=view_count, test_images=0, parser="none")


def _prepare_synthetic_subjects(output_directory: Path, subject_count: int) -> Path:
    # A release is a dataset directory in M2FPA's layout. It must have a test subject, which training does not use.
    release_directory = synth(
        output_directory / "release",
        subjects=subject_count + 1,
        test_subjects=1,
        seed=_SEED,
        size=_SYNTHETIC_IMAGE_SIZE,
        scenes=1,
    )
    return prepare(release_directory, output_directory / "synthetic", landmarks="given", parser="none")


def prepare_real_faces(
    london_directory: Path,
    pointing04_directory: Path,
    output_directory: Path,
    synthetic_subject_count: int = 150,
    rendered_view_count: int = 28,
) -> RealFaceTrainingSets:
    """Prepare the six training sets under `output_directory`.

    Args:
        london_directory: A copy of the London Set.
        pointing04_directory: A copy of Pointing'04.
        output_directory: Where the sets and their source files are written.
        synthetic_subject_count: The number of synthetic training subjects.
        rendered_view_count: The number of poses at which each frontal London photograph is rendered.
    """
    london = _prepare_training_split("london", london_directory, output_directory)
    pointing04 = _prepare_training_split("pointing04", pointing04_directory, output_directory)
    return RealFaceTrainingSets(
        london=london,
        pointing04=pointing04,
        london_cropped=_prepare_tight_crops(london, output_directory / "london-cut", _LONDON_CROPS_PER_PHOTOGRAPH),
        pointing04_cropped=_prepare_tight_crops(
            pointing04, output_directory / "pointing04-cut", _POINTING04_CROPS_PER_PHOTOGRAPH
        ),
        rendered=_render_london_profiles(london_directory, output_directory, rendered_view_count),
        synthetic=_prepare_synthetic_subjects(output_directory, synthetic_subject_count),
    )
