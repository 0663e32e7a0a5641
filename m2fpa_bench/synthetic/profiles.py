"""The `profiles` command: make training pairs from frontal photographs, by rendering each face at other poses.

The output is a prepared set, the directory of aligned face crops that `prepare` also writes. Each photograph gives its
own crop, and several views: crops that are rendered from a 3-D head fitted to it. The photograph is the target (the
desired frontal output) of its views.
"""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from m2fpa_bench.core import fingerprint
from m2fpa_bench.core.diagnostic_codes import Code
from m2fpa_bench.core.diagnostics import create_diagnostic
from m2fpa_bench.core.errors import UserError, validate_range
from m2fpa_bench.core.files import validate_output_directory
from m2fpa_bench.dataset.pose import Pose, format_signed_angle, list_grid_poses
from m2fpa_bench.dataset.reader import RENDERED_LAYOUT
from m2fpa_bench.dataset.readers.frontals import CELEBA_HQ, read_frontal_images
from m2fpa_bench.dataset.samples import Samples, find_frontal_targets
from m2fpa_bench.prepare.build import build_prepared_set
from m2fpa_bench.prepare.cropper import Cropper
from m2fpa_bench.runtime.pools import map_in_processes, map_in_threads
from m2fpa_bench.store.manifest import Manifest
from m2fpa_bench.store.shard import Crop
from m2fpa_bench.synthetic import raster
from m2fpa_bench.synthetic.fit import FittedHead

# The size of the test split of CelebA-HQ in the M2FPA paper.
_CELEBA_HQ_TEST_IMAGE_COUNT = 3451
_MAX_SEED = 2**32 - 1
_FRONTAL_POSE = Pose(0, 0)
_NONFRONTAL_POSES = [pose for pose in list_grid_poses("m2fpa") if pose != _FRONTAL_POSE]


def _has_bit(bitset: int, index: int) -> bool:
    return bool(bitset >> index & 1)


def select_test_subjects(image_counts: pd.Series, target_count: int, seed: int) -> list[str]:
    """Draw subjects whose images number `target_count` in total, or as nearly as any non-empty subset's can.

    This solves the subset-sum problem by dynamic programming, over the subjects in a random order.

    Args:
        image_counts: The number of images of each subject, indexed by the subject.
        target_count: The desired total. 0 selects nobody.
        seed: Determines the random order.

    Returns:
        The selected subjects, sorted.
    """
    if target_count == 0:
        return []
    shuffled_counts = image_counts.sample(frac=1, random_state=seed)
    # Larger totals cannot be the nearest, so their bits are dropped.
    max_total = 2 * target_count + int(image_counts.max())
    bit_mask = (1 << (max_total + 1)) - 1
    # Bit n of reachable_totals[k] is set if some of the first k subjects have n images in total.
    reachable_totals = [1]
    for image_count in shuffled_counts.tolist():
        bitset = reachable_totals[-1]
        if _has_bit(bitset, target_count):
            break
        reachable_totals.append((bitset | (bitset << image_count)) & bit_mask)

    bitset = reachable_totals[-1]
    totals = [total for total in range(1, bitset.bit_length()) if _has_bit(bitset, total)]
    remaining_total = min(totals, key=lambda total: abs(total - target_count))
    # Backtracking: a subject is needed if the subjects before it cannot reach the remaining total.
    selected_subjects = []
    for index in reversed(range(len(reachable_totals) - 1)):
        if not _has_bit(reachable_totals[index], remaining_total):
            selected_subjects.append(shuffled_counts.index[index])
            remaining_total -= int(shuffled_counts.iloc[index])
    return sorted(selected_subjects)


def _choose_default_test_image_count(photos: Samples) -> int:
    photo_count = len(photos.table)
    if photos.dataset == CELEBA_HQ and photo_count > 2 * _CELEBA_HQ_TEST_IMAGE_COUNT:
        return _CELEBA_HQ_TEST_IMAGE_COUNT
    return round(photo_count / 10)


def _create_view_table(photo_table: pd.DataFrame, view_count: int, seed: int) -> pd.DataFrame:
    """Return a sample table with a row for each photograph, and a row for each of its `view_count` random poses.

    The extra column `photo_index` is the photograph's position in `photo_table`. A view's `path` is `PATH#PITCH,YAW`.
    The `scene` column, which groups the images that share a target, is the photograph's path.
    """
    rows = []
    photo_rows = photo_table[["path", "subject", "split"]].itertuples(index=False)
    for photo_index, (path, subject, split) in enumerate(photo_rows):
        # The poses depend on the path, so that adding a photograph does not change those of the others.
        rng = np.random.default_rng([seed, int(fingerprint.hash_values(path), 16)])
        rows.append((path, subject, path, split, photo_index, *_FRONTAL_POSE))
        for pose_index in rng.permutation(len(_NONFRONTAL_POSES))[:view_count]:
            pitch, yaw = _NONFRONTAL_POSES[pose_index]
            rows.append(
                (
                    f"{path}#{format_signed_angle(pitch)},{format_signed_angle(yaw)}",
                    subject,
                    path,
                    split,
                    photo_index,
                    pitch,
                    yaw,
                )
            )
    return pd.DataFrame(rows, columns=["path", "subject", "scene", "split", "photo_index", "pitch", "yaw"])


@dataclass(frozen=True, eq=False)
class _ViewRenderer:
    """Computes the crops of the rows of a sample table of photographs and views.

    Attributes:
        cropper: Aligns the photographs.
        photo_indices: The photograph of each row, as a row index of `cropper`.
        row_poses: The (pitch, yaw) of each row in degrees, (N, 2).
        workers: The number of parallel workers, or None for the number of cores.
    """

    cropper: Cropper
    photo_indices: np.ndarray
    row_poses: np.ndarray
    workers: int | None

    def generate_crops(self, row_indices: np.ndarray) -> Generator[Crop, None, None]:
        """Yield the crop of each of `row_indices`, in order. One task fits a photograph and renders all its rows."""
        raster.compile_kernels()
        task_starts = 1 + np.flatnonzero(np.diff(self.photo_indices[row_indices]))
        tasks = [task.tolist() for task in np.split(row_indices, task_starts)]
        parallel_map = (
            map_in_processes if self.cropper.device == "cpu" else map_in_threads
        )  # A fork cannot use the GPU.
        for crops in parallel_map(self._render_photo, tasks, self.workers):
            yield from crops

    def _render_photo(self, row_indices: Sequence[int]) -> list[Crop]:
        """Return the crops of rows that share one photograph. If that fails, they all carry its failure reason."""
        aligned, frontal_crop = self.cropper.crop_image(self.photo_indices[row_indices[0]])
        if aligned is None:
            return [frontal_crop] * len(row_indices)
        fitted_head = FittedHead(aligned)
        # A view carries its photograph's hashes, so that a test set that contains the photograph is detected.
        view_metadata = Crop(face_count=1, file_hash=frontal_crop.file_hash, pixel_hash=frontal_crop.pixel_hash)
        crops = []
        for row_index in row_indices:
            pose = Pose(*self.row_poses[row_index])
            if pose == _FRONTAL_POSE:
                crops.append(frontal_crop)
            else:
                pixels, landmarks = fitted_head.render_view(pose)
                crops.append(replace(view_metadata, pixels=pixels, points=landmarks))
        return crops


def render_profiles(
    data: str | Path,
    out: str | Path = "prepared",
    *,
    size: int = 128,
    views: int = len(_NONFRONTAL_POSES),
    test_images: int | None = None,
    landmarks: str | None = None,
    parser: str = "bisenet",
    dataset: str | None = None,
    lists: str | Path | None = None,
    seed: int = 0,
    device: str | None = None,
    workers: int | None = None,
) -> Path:
    """Render each frontal photograph of a dataset at other poses, and store all crops as a prepared set.

    Args:
        data: The dataset's directory or file. Only its frontal photographs are used.
        out: The directory of the prepared set.
        size: The side of a crop in pixels: 64, 128, 256 or 512.
        views: How many of M2FPA's 56 non-frontal poses are rendered for each photograph.
        test_images: The number of photographs in the test split, which holds whole subjects. The default is 3,451 for a
            copy of CelebA-HQ with more than twice as many, and otherwise a tenth.
        landmarks: The alignment method, as in `prepare`.
        parser: The segmentation method, as in `prepare`.
        dataset: The name of the data's layout. By default it is detected.
        lists: The directory of the dataset's lists, if they are not inside `data`.
        seed: Determines the test subjects and each photograph's poses.
        device: The torch device, for the methods that use torch. The default is a GPU if there is one.
        workers: The number of parallel workers. The default is the number of cores.

    Returns:
        The directory of the prepared set.
    """
    output_directory = Path(out)
    validate_output_directory(output_directory, Manifest.FILE)
    photos = read_frontal_images(data, dataset, lists)
    photo_count = len(photos.table)
    if photo_count == 0:
        raise UserError(f"{data} has 0 frontal photographs. `profiles` needs at least one.")
    if test_images is None:
        test_images = _choose_default_test_image_count(photos)
    validate_range("--test-images", test_images, 0, photo_count)
    validate_range("--views", views, 1, len(_NONFRONTAL_POSES))
    validate_range("--seed", seed, 0, _MAX_SEED)

    test_subjects = select_test_subjects(photos.table.groupby("subject").size(), test_images, seed)
    is_test_photo = photos.table.subject.isin(test_subjects)
    photos.table = photos.table.assign(split=np.where(is_test_photo, "test", "train"))
    cropper = Cropper(photos, np.ones(photo_count, bool), size, landmarks, parser, device)

    view_table = _create_view_table(photos.table, views, seed)
    note = create_diagnostic(Code.RENDERED_VIEWS, test_count=is_test_photo.sum(), count=photo_count)
    samples = replace(
        photos, layout=RENDERED_LAYOUT, table=view_table, breakdowns=[], diagnostics=[*photos.diagnostics, note]
    )
    # `Samples` sorts its table, so everything that depends on the order of the rows must come from `samples.table`.
    photo_indices = samples.table.pop("photo_index").to_numpy()
    samples.table["target"] = find_frontal_targets(samples.table)
    options = {"views": views, "test_images": test_images, "seed": seed}
    manifest = cropper.create_manifest(data, layout=RENDERED_LAYOUT, options=options)
    # A stamp is a string that changes whenever a row's crop would. A later run rebuilds only what changed.
    stamps = [cropper.stamps[index] for index in photo_indices]
    renderer = _ViewRenderer(cropper, photo_indices, samples.table[["pitch", "yaw"]].to_numpy(), workers)
    build_prepared_set(output_directory, manifest, samples, stamps, renderer.generate_crops)
    return output_directory
