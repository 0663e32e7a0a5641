"""The `synth` command: render a synthetic release, a dataset with the directory layout and file names of M2FPA.

In M2FPA, each subject is photographed by many cameras, each with its own pose and a name such as "4-7". A scene is one
attribute (an expression, or glasses) under one light, and a shot is one scene from one camera. The gallery holds each
test subject's enrolled image, and the probes are the queries.

Every image has its own random streams (separately seeded generators), so it is the same whichever other images are
rendered.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

import cv2
import numpy as np

from m2fpa_bench.core import frame, limits
from m2fpa_bench.core.errors import UserError, validate_choices, validate_range
from m2fpa_bench.core.files import lock_output_directory, write_atomically
from m2fpa_bench.core.image_arrays import encode_image
from m2fpa_bench.core.outputs import write_output
from m2fpa_bench.core.progress import track_progress
from m2fpa_bench.core.records import DirectoryRecord
from m2fpa_bench.dataset import landmarks
from m2fpa_bench.dataset.pose import Pose, compute_camera_axes, format_signed_angle, list_grid_poses, parse_angle
from m2fpa_bench.dataset.readers.m2fpa import ATTRIBUTES, LIGHTS, POSE_BY_CAMERA, SYNTHETIC_RECORD_NAME
from m2fpa_bench.dataset.samples import LANDMARK_COLUMNS
from m2fpa_bench.dataset.tree import MASK_SUFFIX
from m2fpa_bench.runtime.pools import map_in_processes
from m2fpa_bench.synthetic import raster
from m2fpa_bench.synthetic.paint import build_textured_mesh
from m2fpa_bench.synthetic.person import EXPRESSION_BY_ATTRIBUTE, Person
from m2fpa_bench.synthetic.render import RasterizedMesh


class Shot(NamedTuple):
    """The conditions of one image, by M2FPA's names."""

    attribute: str
    light: str
    camera_name: str


_LISTS_DIRECTORY_NAME = "M2FPA_test_protocol"
# A camera's name is its row in the rig, counted from the top, and its number in that row.
_FRONTAL_CAMERA_NAME = "4-7"
_GALLERY_SHOT = Shot("Normal", "above", _FRONTAL_CAMERA_NAME)
_M2FPA_SUBJECT_COUNT = 229
_M2FPA_TEST_SUBJECT_COUNT = 67
_MAX_SUBJECT_COUNT = 9999  # A subject's directory name has four digits.
_MIN_IMAGE_SIDE = 64
_MAX_IMAGE_SIDE = 1024
_IMAGE_SIDE_MILLIMETRES = 300
# The point of the head, in millimetres, that lies at the image's centre.
_LOOK_AT_POINT = np.array([0, -18, 38])
# Images of up to `_MAX_SMALL_IMAGE_SIDE` pixels a side are rendered from the smaller texture.
_MAX_SMALL_IMAGE_SIDE = 160
_SMALL_TEXTURE_SIDE = 256
_LARGE_TEXTURE_SIDE = 640
# (the direction toward the light, the strength of the ambient light from 0 to 1). In the head's coordinates, x is the
# right of a frontal image, y is up, and z is forward.
_LIGHTING_BY_NAME = {
    "above": ((0, 0.8, 0.6), 0.38),
    "ahead": ((0, 0, 1), 0.3),
    "aheadabove": ((0, 0.45, 0.9), 0.36),
    "behind": ((0, 0.5, -0.85), 0.52),
    "below": ((0, -0.7, 0.7), 0.36),
    "left": ((-0.8, 0.1, 0.6), 0.36),
    "right": ((0.8, 0.1, 0.6), 0.36),
}
# A subject's random streams are seeded by (seed, subject, stream, ...). Stream 0 draws the person, stream 1 the
# scenes, and each attribute has one of the following streams.
_SCENE_STREAM = 1
_FIRST_ATTRIBUTE_STREAM = 2


class Release(DirectoryRecord):
    """The settings of a synthetic release. Its file marks a directory as synthetic.

    Attributes:
        seed: Determines the subjects, and is part of their dataset's name.
        subjects: The number of subjects, whose ids start at 1.
        test_subjects: How many of the last subjects form the test split.
        size: The side of an image, in pixels.
        cameras: The names of the cameras.
        attributes: The names of the attributes.
        lights: The names of the lights.
        scenes: The number of random scenes for each subject, or None for all.
    """

    FILE: ClassVar[str] = SYNTHETIC_RECORD_NAME
    KIND: ClassVar[str] = "synthetic release"

    seed: int
    subjects: int
    test_subjects: int
    size: int
    cameras: list[str]
    attributes: list[str]
    lights: list[str]
    scenes: int | None

    @property
    def subject_ids(self) -> range:
        """The ids of all subjects."""
        return range(1, self.subjects + 1)

    def is_test_subject(self, subject_id: int) -> bool:
        """Return whether the subject belongs to the test split."""
        return subject_id > self.subjects - self.test_subjects

    def list_shots(self, subject_id: int) -> list[Shot]:
        """Return a subject's shots, sorted. They include each scene's frontal shot, and a test subject's gallery."""
        scenes = [(attribute, light) for attribute in self.attributes for light in self.lights]
        if self.scenes:
            order = np.random.default_rng([self.seed, subject_id, _SCENE_STREAM]).permutation(len(scenes))
            scenes = [scenes[index] for index in order[: self.scenes]]
        camera_names = [*self.cameras, _FRONTAL_CAMERA_NAME]
        shots = {Shot(attribute, light, name) for attribute, light in scenes for name in camera_names}
        if self.is_test_subject(subject_id):
            shots.add(_GALLERY_SHOT)
        return sorted(shots)


def synth(
    out: str | Path,
    *,
    subjects: int = 10,
    test_subjects: int | None = None,
    seed: int = 0,
    size: int = 128,
    pitches: Sequence[float | str] = (),
    yaws: Sequence[float | str] = (),
    attributes: Sequence[str] = (),
    lights: Sequence[str] = (),
    scenes: int | None = None,
    workers: int | None = None,
) -> Path:
    """Render synthetic subjects in M2FPA's layout, with its protocol lists and ground-truth landmarks and masks.

    The gallery and the frontal images are always included. An image depends only on `seed`, `size` and its path.

    Args:
        out: The directory of the release.
        subjects: The number of subjects.
        test_subjects: How many of the last subjects form the test split. The default is M2FPA's proportion.
        seed: Determines the subjects.
        size: The side of an image in pixels, from 64 to 1024.
        pitches: Render only these pitches, in degrees. Empty means all, here and in the next three.
        yaws: Render only these yaws, in degrees.
        attributes: Render only these of M2FPA's attributes.
        lights: Render only these of M2FPA's lights.
        scenes: Give each subject only this many random combinations of attribute and light.
        workers: The number of processes. The default is the number of cores.

    Returns:
        The directory of the release.
    """
    output_directory = Path(out)
    if test_subjects is None:
        test_subjects = max(1, round(subjects * _M2FPA_TEST_SUBJECT_COUNT / _M2FPA_SUBJECT_COUNT))
    validate_range("--subjects", subjects, 1, _MAX_SUBJECT_COUNT)
    validate_range("--test-subjects", test_subjects, 1, subjects)
    validate_range("--size", size, _MIN_IMAGE_SIDE, _MAX_IMAGE_SIDE)
    if scenes is not None and scenes < 1:
        raise UserError(f"--scenes must be at least 1, got {scenes}.")
    validate_range("The seed", seed, 0, limits.MAX_SEED)
    release = Release(
        seed=seed,
        subjects=subjects,
        test_subjects=test_subjects,
        size=size,
        cameras=_select_cameras(pitches, yaws),
        attributes=_select_names(attributes, ATTRIBUTES, "attribute"),
        lights=_select_names(lights, LIGHTS, "light"),
        scenes=scenes,
    )
    with lock_output_directory(output_directory, Release.FILE):
        release.write_or_verify(output_directory)
        is_complete = (output_directory / landmarks.LANDMARKS_FILE_NAME).exists()
        if not is_complete:
            _write_release(release, output_directory, workers)
    return output_directory


def _select_cameras(pitches: Sequence[float | str], yaws: Sequence[float | str]) -> list[str]:
    """Return the names of the cameras at `pitches` and `yaws`. An empty sequence allows every angle."""
    valid_pitches = {pose.pitch for pose in POSE_BY_CAMERA.values()}
    selected_pitches = {parse_angle(pitch, valid_pitches) for pitch in pitches} or valid_pitches
    cameras = {name: pose for name, pose in POSE_BY_CAMERA.items() if pose.pitch in selected_pitches}
    valid_yaws = {pose.yaw for pose in cameras.values()}
    selected_yaws = {parse_angle(yaw, valid_yaws, "yaw") for yaw in yaws} or valid_yaws
    return [name for name, pose in cameras.items() if pose.yaw in selected_yaws]


def _select_names(requested_names: Sequence[str], valid_names: Collection[str], kind: str) -> list[str]:
    """Return those `valid_names` that are requested, ignoring case, or all of them if none is."""
    lowercase_names = {name.lower() for name in requested_names}
    unknown_names = sorted(lowercase_names - {name.lower() for name in valid_names})
    validate_choices(unknown_names, valid_names, f"Unknown {kind}")
    return [name for name in valid_names if not lowercase_names or name.lower() in lowercase_names]


def _format_attribute_directory(subject_id: int, attribute: str) -> str:
    """Return the relative path of a subject's attribute. `White` is a fixed directory name in M2FPA's layout."""
    return f"{subject_id:04d}/White/{attribute}"


def _format_image_path(subject_id: int, shot: Shot) -> str:
    return f"{_format_attribute_directory(subject_id, shot.attribute)}/{shot.light}{shot.camera_name}.jpg"


def _write_release(release: Release, output_directory: Path, workers: int | None) -> None:
    """Write the images, the masks and the lists. The landmarks file is committed last, and marks completion."""

    def render_subject(subject_id: int) -> list[str]:
        return _render_subject(release, subject_id, output_directory)

    with (
        write_atomically(output_directory / landmarks.LANDMARKS_FILE_NAME) as temporary_path,
        temporary_path.open("w") as landmarks_file,
        track_progress("Rendering", release.subjects) as advance,
    ):
        landmarks_file.write(",".join(["path", *LANDMARK_COLUMNS]) + "\n")
        raster.compile_kernels()
        for csv_lines in map_in_processes(render_subject, release.subject_ids, workers):
            landmarks_file.writelines(csv_lines)
            advance(1)
        _write_protocol_lists(release, output_directory)


def _write_protocol_lists(release: Release, output_directory: Path) -> None:
    """Write M2FPA's gallery list, and one probe list for each pitch and absolute yaw of its benchmark.

    A line has an image's path and its subject's id. A yaw in a file name is truncated to an integer.
    """
    probe_poses = set(list_grid_poses("m2fpa")) - {POSE_BY_CAMERA[_FRONTAL_CAMERA_NAME]}
    lines_by_file_name = defaultdict(list)
    for subject_id in filter(release.is_test_subject, release.subject_ids):
        for shot in release.list_shots(subject_id):
            pose = POSE_BY_CAMERA[shot.camera_name]
            line = f"{_format_image_path(subject_id, shot)} {subject_id}\n"
            if shot == _GALLERY_SHOT:
                lines_by_file_name["gallery0.txt"].append(line)
            elif pose in probe_poses:
                lines_by_file_name[f"probe_{format_signed_angle(pose.pitch)}_{int(abs(pose.yaw))}.txt"].append(line)
    for file_name, lines in lines_by_file_name.items():
        write_output(output_directory, f"{_LISTS_DIRECTORY_NAME}/{file_name}", "".join(lines))


def _write_image(output_directory: Path, relative_path: str | Path, image: np.ndarray) -> None:
    write_output(output_directory, relative_path, encode_image(image, Path(relative_path).suffix), durable=False)


def _render_subject(release: Release, subject_id: int, output_directory: Path) -> list[str]:
    """Write one subject's images and frontal segmentation masks, and return their lines of the landmarks file."""
    person = Person.from_seed(release.seed, subject_id)
    # A mesh is built once for each attribute, and rasterized once for each camera.
    shots_by_attribute: dict[str, dict[str, list[Shot]]] = defaultdict(lambda: defaultdict(list))
    for shot in release.list_shots(subject_id):
        shots_by_attribute[shot.attribute][shot.camera_name].append(shot)
    texture_side = _SMALL_TEXTURE_SIDE if release.size <= _MAX_SMALL_IMAGE_SIDE else _LARGE_TEXTURE_SIDE

    csv_lines = []
    for attribute, shots_by_camera in shots_by_attribute.items():
        mesh, landmarks_3d = build_textured_mesh(person, EXPRESSION_BY_ATTRIBUTE[attribute], texture_side)
        (output_directory / _format_attribute_directory(subject_id, attribute)).mkdir(parents=True, exist_ok=True)
        attribute_stream = _FIRST_ATTRIBUTE_STREAM + ATTRIBUTES.index(attribute)
        for camera_name, shots in shots_by_camera.items():
            # After this prefix, 0 seeds the head's position, and each light has one of the following numbers.
            seed_prefix = [release.seed, subject_id, attribute_stream, list(POSE_BY_CAMERA).index(camera_name)]
            position_rng = np.random.default_rng([*seed_prefix, 0])
            pose, image_transform = _sample_head_position(POSE_BY_CAMERA[camera_name], release.size, position_rng)
            rasterized_mesh = RasterizedMesh(mesh, pose, image_transform, release.size)
            image_landmarks = frame.transform_points(landmarks_3d @ compute_camera_axes(pose)[:2].T, image_transform)
            coordinates_text = ",".join(f"{coordinate:.2f}" for coordinate in image_landmarks.flat)
            for shot in shots:
                path = _format_image_path(subject_id, shot)
                exposure_rng = np.random.default_rng([*seed_prefix, 1 + LIGHTS.index(shot.light)])
                image = _render_with_random_exposure(rasterized_mesh, shot.light, release.size, exposure_rng)
                _write_image(output_directory, path, image)
                if camera_name == _FRONTAL_CAMERA_NAME:
                    _write_image(output_directory, Path(path).with_suffix(MASK_SUFFIX), rasterized_mesh.render_labels())
                csv_lines.append(f"{path},{coordinates_text}\n")
    return csv_lines


def _sample_head_position(nominal_pose: Pose, size: int, rng: np.random.Generator) -> tuple[Pose, np.ndarray]:
    """Simulate a subject's small movements.

    Returns:
        A pose near `nominal_pose`, and the 2x3 matrix from projected millimetres to an image of `size` pixels.
    """
    pose = Pose(*(nominal_pose + rng.uniform(-1.5, 1.5, 2)))
    scale = size / _IMAGE_SIDE_MILLIMETRES * rng.uniform(0.96, 1.04)
    roll_radians = rng.uniform(-0.04, 0.04)
    image_center = complex(*(size * rng.uniform(0.48, 0.52, 2)))
    projected_center = complex(*compute_camera_axes(pose)[:2] @ _LOOK_AT_POINT)
    return pose, frame.create_similarity_matrix(scale * np.exp(1j * roll_radians), projected_center, image_center)


def _render_with_random_exposure(
    rasterized_mesh: RasterizedMesh, light: str, size: int, rng: np.random.Generator
) -> np.ndarray:
    """Return uint8 RGB. The background, exposure and white balance are random, so that none identifies the subject."""
    grey_level = rng.uniform(0.42, 0.62)
    corner_offsets = rng.uniform(-0.04, 0.04, (2, 2, 1))
    tint = rng.uniform(-0.03, 0.03, 3)
    background = cv2.resize((grey_level + corner_offsets + tint).astype(np.float32), (size, size))
    exposure = rng.uniform(0.86, 1.1)
    white_balance = rng.uniform(0.94, 1.06, 3)
    gain = (exposure * white_balance).astype(np.float32)
    direction, ambient = _LIGHTING_BY_NAME[light]
    return rasterized_mesh.render_lit(np.array(direction) / np.linalg.norm(direction), ambient, background, gain)
