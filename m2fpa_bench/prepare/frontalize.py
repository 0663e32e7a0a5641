"""The `frontalize` command: align any photographs, and write the frontal face that a model generates from each.

A *frontalizer* is such a model. A *crop* is the aligned, square face image that it receives. Some frontalizers also
take a *target pose*, and turn the face to that: positive pitch is a view from above, and with negative yaw the nose
points to the image's left.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path, PurePosixPath

import numpy as np

from m2fpa_bench.core import fingerprint, frame, weights
from m2fpa_bench.core.errors import BadImageError, UserError, format_truncated_list
from m2fpa_bench.core.files import lock_output_directory, validate_output_directory, write_or_verify_text
from m2fpa_bench.core.image_arrays import encode_image, tile_images
from m2fpa_bench.core.logging import get_logger
from m2fpa_bench.core.outputs import BACKUP_DIRECTORY_NAME, move_to_backup_directory, write_output
from m2fpa_bench.core.progress import track_progress
from m2fpa_bench.dataset.pose import Pose
from m2fpa_bench.dataset.samples import is_synthetic
from m2fpa_bench.models import Frontalizer
from m2fpa_bench.models.backends.runner_factory import create_runner
from m2fpa_bench.models.engine import Engine
from m2fpa_bench.models.loading.load import load_model
from m2fpa_bench.models.poses import fill_missing_poses
from m2fpa_bench.prepare.align import AlignedFace, Aligner
from m2fpa_bench.prepare.image_inputs import ImageInputs, create_aligner, find_images
from m2fpa_bench.runtime.devices import resolve_device
from m2fpa_bench.runtime.pools import map_in_threads

logger = get_logger(__name__)

# This file marks an output directory as this command's, and holds a hash of the settings that made its faces.
_MARKER_FILE_NAME = ".m2fpa-bench-faces"
_CPU_BATCH_SIZE = 4
_GPU_BATCH_SIZE = 16
_MAX_TARGET_DEGREES = 90


@dataclass(frozen=True)
class FrontalizationResult:
    """The output file of each photograph that was frontalized, and the failure reason of each other one."""

    output_paths: dict[Path, Path]
    failure_reasons: dict[Path, str]


def _assign_output_names(relative_paths: dict[Path, str]) -> dict[Path, str]:
    """Return each photograph's output name: its relative path, with the suffix `.png`.

    Names that would collide, even on a case-insensitive file system, keep their suffix and get a number:
    `a.jpg-1.png` and `a.jpeg-2.png`.
    """
    stems = {path: str(PurePosixPath(relative_path).with_suffix("")) for path, relative_path in relative_paths.items()}
    total_counts = Counter(stem.casefold() for stem in stems.values())
    running_counts: Counter[str] = Counter()
    output_names = {}
    for path, stem in stems.items():
        key = stem.casefold()
        running_counts[key] += 1
        is_unique = total_counts[key] == 1
        output_names[path] = f"{stem}.png" if is_unique else f"{relative_paths[path]}-{running_counts[key]}.png"
    return output_names


def _validate_size_and_pose(frontalizer: Frontalizer, size: int | None, target_pose: Pose) -> None:
    valid_sizes = frame.SIZES if frontalizer.any_size else [frontalizer.size]
    if size is not None and size not in valid_sizes:
        raise UserError(
            f"{frontalizer.name} makes faces of {format_truncated_list(valid_sizes)} pixels, not {size}. Change --size."
        )
    if not all(abs(degrees) <= _MAX_TARGET_DEGREES for degrees in target_pose):
        raise UserError(
            f"--yaw and --pitch must lie from -90 to 90 degrees, got {target_pose.yaw:g} and {target_pose.pitch:g}."
        )
    if any(target_pose) and "target_pose" not in frontalizer.needs:
        raise UserError(
            f"{frontalizer.name} makes only frontal faces. render3d, dr-gan and capg-gan take --yaw and --pitch."
        )


def _compute_settings_hash(frontalizer: Frontalizer, landmarks: str, pairs: bool, size: int, target_pose: Pose) -> str:
    alignment_method, _ = weights.parse_name_and_path(landmarks)
    settings: list[object] = [frontalizer.fingerprint, alignment_method, pairs, size]
    if any(target_pose):
        settings += [float(target_pose.pitch), float(target_pose.yaw)]
    return fingerprint.hash_values(*settings)


@dataclass(frozen=True)
class _ImageGenerator:
    """Turns photographs into output images. `run_model` runs `frontalizer` on a batch of uint8 crops.

    If `shows_input`, each output image has the aligned input to the left of the generated face.
    """

    aligner: Aligner
    frontalizer: Frontalizer
    run_model: Callable[..., np.ndarray]
    target_pose: Pose
    shows_input: bool

    def generate_images(self, paths: Sequence[Path]) -> tuple[dict[Path, np.ndarray], dict[Path, str]]:
        """Return the uint8 RGB output image of each photograph that succeeds, and the failure reason of each other."""
        aligned_faces: dict[Path, AlignedFace] = {}
        failure_reasons: dict[Path, str] = {}
        for path in paths:
            try:
                aligned_faces[path] = self.aligner(path)
            except BadImageError as error:
                failure_reasons[path] = str(error)
        if not aligned_faces:
            return {}, failure_reasons

        crops = np.array([aligned.pixels for aligned in aligned_faces.values()])
        landmarks = np.array([aligned.landmarks for aligned in aligned_faces.values()], np.float32)
        extra_inputs = self._create_extra_inputs(crops, landmarks)
        # The model may reject a crop before it runs. The reason is empty for an accepted one.
        rejection_reasons = self.frontalizer.find_failure_reasons(crops, extra_inputs)
        failure_reasons |= {
            path: reason for path, reason in zip(aligned_faces, rejection_reasons, strict=True) if reason
        }
        accepted_indices = [index for index, reason in enumerate(rejection_reasons) if not reason]
        if not accepted_indices:
            return {}, failure_reasons

        accepted_paths = [path for path in aligned_faces if path not in failure_reasons]
        crops = crops[accepted_indices]
        faces = self.run_model(crops, **{name: values[accepted_indices] for name, values in extra_inputs.items()})
        images = {
            path: tile_images([[crop, face]]) if self.shows_input else face
            for path, crop, face in zip(accepted_paths, crops, faces, strict=True)
        }
        return images, failure_reasons

    def _create_extra_inputs(self, crops: np.ndarray, landmarks: np.ndarray) -> dict[str, np.ndarray]:
        """Return the inputs that a frontalizer may need besides the crops."""
        extra_inputs = {"landmarks": landmarks, "target_pose": np.full((len(crops), 2), self.target_pose, np.float32)}
        if "pose" in self.frontalizer.needs:
            # NaN makes `fill_missing_poses` estimate each pose.
            unknown_poses = np.full((len(crops), 2), np.nan, np.float32)
            extra_inputs["pose"] = fill_missing_poses(unknown_poses, crops, landmarks)
        return extra_inputs


def _write_images(
    generator: _ImageGenerator,
    output_names: dict[Path, str],
    output_directory: Path,
    batch_size: int,
    workers: int | None,
) -> dict[Path, str]:
    """Generate and write the image of each photograph in `output_names`, and return the failure reasons."""

    def process_batch(paths: Sequence[Path]) -> tuple[dict[Path, str], list[Path | None]]:
        images, reasons = generator.generate_images(paths)
        return reasons, [
            write_output(output_directory, output_names[path], encode_image(image, ".png"), durable=False)
            for path, image in images.items()
        ]

    batches = list(batched(output_names, batch_size))
    failure_reasons: dict[Path, str] = {}
    # For each output name, the path to which an existing file was moved, or None.
    backup_paths: list[Path | None] = []
    with track_progress("Frontalizing", len(output_names)) as advance:
        batch_results = map_in_threads(process_batch, batches, workers)
        for batch, (batch_failure_reasons, batch_backup_paths) in zip(batches, batch_results, strict=True):
            failure_reasons |= batch_failure_reasons
            backup_paths += batch_backup_paths
            advance(len(batch))
    # An earlier run's face must not be mistaken for the output of a photograph that failed now.
    for path in failure_reasons:
        if (output_directory / output_names[path]).exists():
            backup_paths.append(move_to_backup_directory(output_directory, output_names[path]))
    backup_count = sum(path is not None for path in backup_paths)
    if backup_count:
        logger.warning(
            f"{backup_count:,} earlier faces of the same names were moved to "
            f"{output_directory / BACKUP_DIRECTORY_NAME}."
        )
    return failure_reasons


def frontalize(
    images: ImageInputs,
    model: str | Path | Frontalizer = "warp3d-net",
    out: str | Path = "faces",
    *,
    size: int | None = None,
    yaw: float = 0,
    pitch: float = 0,
    landmarks: str = "yunet",
    pairs: bool = False,
    allow_code: bool = False,
    device: str | None = None,
    workers: int | None = None,
) -> FrontalizationResult:
    """Align photographs, and write the frontal face of each as a PNG file.

    Args:
        images: Image files, or directories that are searched recursively.
        model: A frontalizer's name, file or `Frontalizer`.
        out: The output directory. It mirrors the structure of an input directory.
        size: The side of a face in pixels, for a model that works at any size. The default is the model's size.
        yaw: The yaw of the output in degrees, for a model that can turn faces to any pose.
        pitch: The pitch of the output in degrees, likewise.
        landmarks: The alignment method, `NAME` or `NAME=FILE`.
        pairs: Whether each file shows the aligned input beside the output.
        allow_code: Whether to load a model file that can run arbitrary code.
        device: The torch device. The default is a GPU if there is one.
        workers: The number of threads. The default is the number of cores.

    Returns:
        The output file or the failure reason of each photograph, by its absolute path.
    """
    output_directory = Path(out)
    engine = Engine.from_options(resolve_device(device))
    validate_output_directory(output_directory, _MARKER_FILE_NAME)
    output_names = _assign_output_names(find_images(images, output_directory))
    frontalizer = load_model(model, Frontalizer, engine.device, allow_code)
    target_pose = Pose(pitch, yaw)
    _validate_size_and_pose(frontalizer, size, target_pose)
    size = size or frontalizer.size
    aligner = create_aligner(landmarks, size, engine.device)
    generator = _ImageGenerator(
        aligner, frontalizer, create_runner(frontalizer, engine), target_pose, shows_input=pairs
    )
    if frontalizer.trained_on and all(map(is_synthetic, frontalizer.trained_on)):
        logger.warning(f"{frontalizer.name} knows only synthetic faces, so real people will not look like themselves.")

    batch_size = _CPU_BATCH_SIZE if engine.device == "cpu" else _GPU_BATCH_SIZE
    settings_hash = _compute_settings_hash(frontalizer, landmarks, pairs, size, target_pose)
    with lock_output_directory(output_directory, _MARKER_FILE_NAME):
        write_or_verify_text(output_directory / _MARKER_FILE_NAME, settings_hash)
        failure_reasons = _write_images(generator, output_names, output_directory, batch_size, workers)
    output_paths = {path: output_directory / name for path, name in output_names.items() if path not in failure_reasons}
    return FrontalizationResult(output_paths, failure_reasons)
