"""The datasets and model files that the CPU benchmarks run on.

A scene is one subject under one attribute and light, photographed from every pose. A prepared set is a directory of
aligned face crops that `prepare` wrote. Networks with seeded weights replace the published ones, which cost the same.
"""

import os
import shutil
from collections.abc import Callable
from functools import cached_property
from itertools import product
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import torch
import torchvision

from benchmarks import videos
from benchmarks.gpu_inputs import PAPER_GENERATOR_WIDTH, write_seeded_models
from m2fpa_bench.core.weights import MODELS_WITH_WEIGHTS
from m2fpa_bench.dataset.pose import list_grid_poses
from m2fpa_bench.dataset.readers import read_dataset
from m2fpa_bench.dataset.readers.m2fpa import ATTRIBUTES, LIGHTS, POSE_BY_CAMERA
from m2fpa_bench.dataset.samples import find_frontal_targets
from m2fpa_bench.prepare import prepare
from m2fpa_bench.store.manifest import Manifest
from m2fpa_bench.store.prepared import write_index

POSES_PER_SCENE = 57
_M2FPA_SUBJECT_COUNT = 229
_M2FPA_TRAINING_SUBJECT_COUNT = 162
# The subjects of Pointing'04 that are used, and the spacing of its yaws in degrees.
_POINTING04_SUBJECT_COUNT = 10
_POINTING04_YAW_STEP = 15
# The central square of its 384 x 288 photographs.
_POINTING04_SQUARE_COLUMNS = slice(48, 336)
_PHOTOGRAPH_SIZE = (512, 512)
_EMBEDDING_SIZE = 512
# For each file of embeddings, the standard deviation within a subject relative to that between subjects.
_EMBEDDING_NOISE_STDS = (2.5, 2.7)


class BenchmarkInputs:
    """Creates each input on first use. Callers do that outside the timed code.

    Args:
        work_directory: An empty directory for the inputs and outputs. The package's weights directory is moved into it.
        data_directory: The test data that `M2FPA_BENCH_TEST_DATA` names, with `data/` and `models/`.
    """

    def __init__(self, work_directory: Path, data_directory: Path) -> None:
        self.work_directory = work_directory
        self.data_directory = data_directory
        self.pointing04_directory = data_directory / "data/pointing04"
        self.sface_path = data_directory / "models/sface_test.onnx"
        self._cold_run_count = 0

        os.environ["M2FPA_BENCH_WEIGHTS"] = str(work_directory / "weights")
        self.yunet_path = MODELS_WITH_WEIGHTS["yunet"].path
        self.yunet_path.parent.mkdir(parents=True)
        for name in ("yunet", "ict", "facemesh"):
            MODELS_WITH_WEIGHTS[name].path.symlink_to(data_directory / "models" / MODELS_WITH_WEIGHTS[name].file)

    def start_cold_run(self) -> Path:
        """Point the package's cache to a new, empty directory, and return the path of a new output directory."""
        self._cold_run_count += 1
        os.environ["M2FPA_BENCH_CACHE"] = str(self.work_directory / f"cache-{self._cold_run_count}")
        return self.work_directory / f"out-{self._cold_run_count}"

    def create_photographs(self, subject_count: int, scene_count: int) -> Path:
        """Return a directory in M2FPA's layout, filled with Pointing'04's photographs as 512-pixel JPEGs.

        Each scene has `POSES_PER_SCENE` images and its own exposure, so that scenes do not share files.
        """
        root = self.work_directory / f"photographs-{subject_count}-{scene_count}"
        if root.exists():
            return root
        table = read_dataset(self.pointing04_directory).table
        source_paths = table.set_index(["subject", "series", "pitch", "yaw"]).path
        cameras = [(name, pose) for name, pose in POSE_BY_CAMERA.items() if pose in list_grid_poses("m2fpa")]
        for subject_index, scene_index, (camera, pose) in product(range(subject_count), range(scene_count), cameras):
            reuse_count, source_index = divmod(subject_index, _POINTING04_SUBJECT_COUNT)
            series = str(scene_index % 2 + 1)
            yaw = _POINTING04_YAW_STEP * round(pose.yaw / _POINTING04_YAW_STEP)
            source_path = self.pointing04_directory / source_paths[f"{source_index + 1:02d}", series, pose.pitch, yaw]
            square = cv2.imread(str(source_path))[:, _POINTING04_SQUARE_COLUMNS]
            image = cv2.resize(square, _PHOTOGRAPH_SIZE, interpolation=cv2.INTER_CUBIC)
            exposure = 1 - 0.02 * scene_index - 0.01 * reuse_count

            attribute_index, light_index = divmod(scene_index, len(LIGHTS))
            directory = root / f"Test/{subject_index + 1:04d}/White/{ATTRIBUTES[attribute_index]}"
            directory.mkdir(parents=True, exist_ok=True)
            path = directory / f"{LIGHTS[light_index]}{camera}.jpg"
            cv2.imwrite(str(path), cv2.convertScaleAbs(image, alpha=exposure))
        return root

    def create_prepared_set(self, subject_count: int, scene_count: int) -> Path:
        """Return the prepared set of `create_photographs`."""
        output_directory = self.work_directory / f"prepared-{subject_count}-{scene_count}"
        return prepare(self.create_photographs(subject_count, scene_count), output_directory, parser="landmarks")

    @cached_property
    def prepared_london(self) -> Path:
        """The prepared set of the Face Research Lab London Set."""
        return prepare(self.data_directory / "data/london", self.work_directory / "london", parser="landmarks")

    def create_subject_directories(self, subject_count: int) -> Path:
        """Return a directory that has a subdirectory of ten London Set photographs for each subject."""
        root = self.work_directory / f"people-{subject_count}"
        london = read_dataset(self.data_directory / "data/london")
        subjects = london.table.subject.unique()[:subject_count]
        rows = london.table[london.table.subject.isin(subjects)]
        for subject, path in zip(rows.subject, rows.path, strict=True):
            (root / subject).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(london.root / path, root / subject / f"photograph {path.replace('/', ' ')}")
        return root

    def create_videos(self, subject_count: int, seconds: int) -> Path:
        """Return a directory that has a subdirectory for each subject, with a 1080p video that a bystander crosses."""
        root = self.work_directory / f"videos-{subject_count}-{seconds}"
        for subject in range(1, subject_count + 1):
            path = root / f"{subject}/door.mp4"
            if not path.exists():
                bystander = subject % _POINTING04_SUBJECT_COUNT + 1
                videos.write_video(
                    path, videos.generate_scene_frames(self.pointing04_directory, subject, seconds, bystander=bystander)
                )
        return root

    def create_embedding_set(self, subject_count: int) -> Path:
        """Return a prepared set of M2FPA's first test subjects that has no images.

        Its directory has two files of random embeddings instead, `0.npz` and `1.npz`, of which the second is noisier.
        """
        directory = self.work_directory / f"embedded-{subject_count}"
        if directory.exists():
            return directory
        samples = read_dataset(self.empty_m2fpa_release)
        index = samples.table[samples.table.split == "test"]
        index = index[index.subject.isin(index.subject.unique()[:subject_count])].reset_index(drop=True)
        distinct_hashes = index.index.astype(str)
        index = index.assign(
            target=find_frontal_targets(index),
            crop=distinct_hashes,
            photo=distinct_hashes,
            slot=0,
            mask_slot=-1,
            failure="",
            shard="",
            mask="",
            confidence=np.linspace(0.6, 1, len(index)),
        )
        Manifest(layout="m2fpa", dataset="m2fpa", source="", size=128, landmarks="none", parser="none").write(directory)
        write_index(directory, index, samples)

        rng = np.random.default_rng(0)
        subject_centres = rng.standard_normal((subject_count, _EMBEDDING_SIZE), np.float32)
        row_centres = subject_centres[pd.factorize(index.subject)[0]]
        for file_index, noise_std in enumerate(_EMBEDDING_NOISE_STDS):
            embeddings = row_centres + noise_std * rng.standard_normal(row_centres.shape, np.float32)
            np.savez(directory / f"{file_index}.npz", names=index.path.tolist(), embeddings=embeddings)
        return directory

    def _write_seeded_weights(self, file_name: str, build_network: Callable[[], torch.nn.Module]) -> Path:
        path = self.work_directory / file_name
        torch.manual_seed(0)
        torch.save(build_network().state_dict(), path)
        return path

    @cached_property
    def alexnet_path(self) -> Path:
        """Seeded weights of AlexNet, for LPIPS."""
        return self._write_seeded_weights("alexnet.pth", torchvision.models.AlexNet)

    @cached_property
    def inception_path(self) -> Path:
        """Seeded weights of Inception v3, for FID."""
        options = {"num_classes": 1008, "aux_logits": False, "init_weights": False}
        return self._write_seeded_weights("inception.pth", lambda: torchvision.models.inception_v3(**options))

    @cached_property
    def bisenet_path(self) -> Path:
        """Seeded weights of the face parser BiSeNet."""
        from facexlib.parsing.bisenet import BiSeNet

        return self._write_seeded_weights("bisenet.pth", lambda: BiSeNet(num_class=19))

    @cached_property
    def generator_checkpoint(self) -> Path:
        """A seeded generator of the M2FPA paper's size. Creating it also installs seeded LightCNN and IR-50 weights."""
        path = self.work_directory / "ckpt.pt"
        write_seeded_models(path, PAPER_GENERATOR_WIDTH)
        return path

    @cached_property
    def empty_m2fpa_release(self) -> Path:
        """A directory with all 397,544 file names of M2FPA, as hard links to empty files."""
        root = self.work_directory / "names"
        for subject, attribute in product(range(1, _M2FPA_SUBJECT_COUNT + 1), ATTRIBUTES):
            split = "Train" if subject <= _M2FPA_TRAINING_SUBJECT_COUNT else "Test"
            directory = root / split / f"{subject:04d}/White/{attribute}"
            directory.mkdir(parents=True)
            paths = [directory / f"{light}{camera}.jpg" for light, camera in product(LIGHTS, POSE_BY_CAMERA)]
            paths[0].touch()
            for path in paths[1:]:
                path.hardlink_to(paths[0])
        return root
