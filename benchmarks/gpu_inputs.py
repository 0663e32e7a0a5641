"""The inputs of `make gpu`: prepared sets of rendered faces, and seeded networks of the M2FPA paper's sizes.

A prepared set is a directory of aligned face crops. It is written here directly, without running `prepare`. A scene is
one subject under one attribute and light, seen from every pose.
"""

from collections.abc import Iterator
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from m2fpa_bench.baselines.gan.blocks import GAN_PIXEL_FORMAT
from m2fpa_bench.baselines.m2fpa_gan.generator import ARCHITECTURE, M2fpaGenerator
from m2fpa_bench.core import frame
from m2fpa_bench.core.weights import MODELS_WITH_WEIGHTS
from m2fpa_bench.dataset.pose import Pose, compute_camera_axes
from m2fpa_bench.dataset.readers.m2fpa import ATTRIBUTES, LIGHTS
from m2fpa_bench.dataset.samples import Samples, find_frontal_targets
from m2fpa_bench.models import Frontalizer
from m2fpa_bench.models.loading.checkpoint import save_checkpoint
from m2fpa_bench.models.networks.irnet import IRNet
from m2fpa_bench.models.networks.lightcnn import LightCNN
from m2fpa_bench.runtime.pools import map_in_processes
from m2fpa_bench.store import shard
from m2fpa_bench.store.manifest import SHARD_DIRECTORY_NAME, Manifest
from m2fpa_bench.store.prepared import write_index
from m2fpa_bench.synthetic import raster
from m2fpa_bench.synthetic.paint import build_textured_mesh
from m2fpa_bench.synthetic.person import Expression, Person
from m2fpa_bench.synthetic.render import RasterizedMesh

PAPER_GENERATOR_WIDTH = 64
_TEXTURE_SIZE = 256
_LIGHT_DIRECTION = np.array([0, 0.8, 0.6])


def _create_sample_table(
    test_subject_count: int, subject_count: int, scene_count: int, poses: list[Pose]
) -> pd.DataFrame:
    """Return a row for each subject, scene and pose. The first `test_subject_count` subjects are the test split."""
    scenes = list(product(ATTRIBUTES, LIGHTS))[:scene_count]
    rows = []
    for subject_index, (attribute, light), pose in product(range(subject_count), scenes, poses):
        subject = f"{subject_index:04d}"
        scene = f"{attribute}/{light}"
        rows.append((f"{subject}/{scene}{pose}", subject, pose.pitch, pose.yaw, scene, attribute, light))
    table = pd.DataFrame(rows, columns=["path", "subject", "pitch", "yaw", "scene", "attribute", "light"])
    table["split"] = np.where(table.subject.astype(int) < test_subject_count, "test", "train")
    return table


def _render_crops(subject_index: int, scene_count: int, poses: list[Pose]) -> Iterator[shard.Crop]:
    """Yield a subject's crops by scene and then by pose.

    Each pose is rendered once. Scene k is darkened by k levels, so that no two crops are equal.
    """
    mesh, landmarks = build_textured_mesh(Person.from_seed(0, subject_index), Expression(), _TEXTURE_SIZE)
    images = []
    for pose in poses:
        view = RasterizedMesh(
            mesh, pose, frame.estimate_alignment(landmarks @ compute_camera_axes(pose)[:2].T), frame.DEFAULT_SIZE
        )
        images.append(view.render_lit(_LIGHT_DIRECTION, 0.38, np.full(3, 0.5), np.ones(3)))
    for darkening in np.arange(scene_count, dtype=np.uint8):
        for pose, image in zip(poses, images, strict=True):
            # Only frontal crops have parsing masks. Their content does not affect the timing, so the image serves.
            masks = image if pose == (0, 0) else None
            yield shard.Crop(np.maximum(image, darkening) - darkening, masks, points=frame.get_landmark_template())


def write_prepared_set(
    output_directory: Path, test_subject_count: int, training_subject_count: int, scene_count: int, poses: list[Pose]
) -> Path:
    """Write a prepared set in M2FPA's layout, with `scene_count` scenes for each subject, and return its directory."""
    subject_count = test_subject_count + training_subject_count
    table = _create_sample_table(test_subject_count, subject_count, scene_count, poses)
    shard_directory = output_directory / SHARD_DIRECTORY_NAME

    def write_subject_shard(subject_index: int) -> list[dict[str, object]]:
        shard_name = str(subject_index)
        shard.write_shard(shard_directory, shard_name, _render_crops(subject_index, scene_count, poses))
        return [
            row | {"shard": shard_name}
            for row in shard.read_records(shard_directory, shard_name, frame.DEFAULT_SIZE) or ()
        ]

    raster.compile_kernels()  # Once here, instead of in every worker process.
    shard_rows = pd.DataFrame(
        [row for rows in map_in_processes(write_subject_shard, range(subject_count)) for row in rows]
    )
    index = table.assign(target=find_frontal_targets(table)).join(shard_rows.drop(columns=["estimate", "sharpness"]))
    manifest = Manifest(
        layout="m2fpa", dataset="benchmark", source="", size=frame.DEFAULT_SIZE, landmarks="given", parser="given"
    )
    manifest.write(output_directory)
    write_index(output_directory, index, Samples("m2fpa", "benchmark", output_directory, table, ["attribute", "light"]))
    return output_directory


def write_seeded_models(checkpoint_path: Path, generator_width: int) -> None:
    """Write a seeded generator to `checkpoint_path`, and install seeded weights as `lightcnn29v2` and `ir50`."""
    torch.manual_seed(0)
    MODELS_WITH_WEIGHTS["ir50"].path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(LightCNN().state_dict(), MODELS_WITH_WEIGHTS["lightcnn29v2"].path)
    torch.save(IRNet().state_dict(), MODELS_WITH_WEIGHTS["ir50"].path)
    model = Frontalizer(
        "", M2fpaGenerator(frame.DEFAULT_SIZE, generator_width), size=frame.DEFAULT_SIZE, **GAN_PIXEL_FORMAT
    )
    save_checkpoint(checkpoint_path, model, ARCHITECTURE, {"size": frame.DEFAULT_SIZE, "width": generator_width}, {})
