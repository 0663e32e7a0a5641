"""Computing the aligned face crop of each row of a sample table (one row for each image or video of a dataset).

A target is a frontal image that training uses as the desired output for other poses. Only targets are segmented into
masks, by the face parser. A stamp is a string that changes whenever a row's crop would; `build` compares stamps to
decide what to recompute, so their text must stay the same between releases.

A *task* here is a group of rows that one worker processes. The *manifest* records the settings of the output directory.
"""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import batched, groupby
from pathlib import Path
from typing import Any

import numpy as np

from m2fpa_bench.core import fingerprint, frame, weights
from m2fpa_bench.core.errors import BadImageError, UserError, format_truncated_list
from m2fpa_bench.core.images import DECODER_VERSION, hash_encoded_image, preload_small_file
from m2fpa_bench.core.video import is_video
from m2fpa_bench.core.weights import WeightsFile
from m2fpa_bench.dataset.landmarks import load_provided_landmarks
from m2fpa_bench.dataset.samples import FACE_BOX_COLUMNS, LANDMARK_COLUMNS, Samples
from m2fpa_bench.models.poses import estimate_frame_poses, get_shipped_pose_runner
from m2fpa_bench.prepare.align import ALIGNMENT_VERSION, AlignedFace, Aligner, list_alignment_weights
from m2fpa_bench.prepare.enrolment import compute_sharpness
from m2fpa_bench.prepare.masks import create_parser, list_parser_weights, resolve_mask_path
from m2fpa_bench.prepare.video.warnings import VideoCrop
from m2fpa_bench.runtime.devices import resolve_device
from m2fpa_bench.runtime.pools import map_in_processes, map_in_threads
from m2fpa_bench.store.copies import encode_miniature, encode_placement
from m2fpa_bench.store.manifest import Manifest
from m2fpa_bench.store.shard import Crop

DEFAULT_FPS = 2.0
_IMAGES_PER_TASK = 16


def _create_crop(aligned: AlignedFace) -> Crop:
    """Return the pixels of `aligned` with its metadata, except the mask and the source file's hash.

    `miniature`, an 8x8 thumbnail of the photograph, and `placement`, the crop's position in it, serve to detect copies
    of a photograph.
    """
    return Crop(
        pixels=aligned.pixels,
        confidence=aligned.confidence,
        face_count=aligned.face_count,
        points=aligned.landmarks,
        sharpness=compute_sharpness(aligned.pixels),
        miniature=encode_miniature(aligned.photo),
        pixel_hash=aligned.photo.compute_pixel_hash(),
        placement=encode_placement(aligned.photo, aligned.matrix),
    )


def _has_face_boxes(samples: Samples) -> bool:
    return FACE_BOX_COLUMNS[0] in samples.table


def _choose_default_alignment_method(samples: Samples) -> str:
    # `encoded` holds the images of a `.bin` pack, which are already 112x112 crops.
    if samples.encoded:
        return "aligned112"
    # In a dataset that labels face boxes, the landmarks are ground truth, and would leak the pose into the crop.
    if LANDMARK_COLUMNS[0] in samples.table and not _has_face_boxes(samples):
        return "given"
    return "yunet"


def _locate_weights(user_paths: dict[str, Path | None]) -> dict[str, WeightsFile]:
    """Locate the weights of each model, and suggest the parsers that need none if BiSeNet's are missing."""
    try:
        return weights.locate_all_weights(user_paths)
    except UserError as error:
        is_bisenet_requested = "bisenet" in user_paths and user_paths["bisenet"] is None
        if not is_bisenet_requested or weights.state("bisenet") not in ("missing", "damaged"):
            raise
        hint = "Masks serve training only: --parser landmarks and --parser none need no weights."
        raise UserError(f"{error}\n{hint}") from None


def _estimate_poses(crops_by_row: dict[int, list[Crop]]) -> dict[int, list[Crop]]:
    """Return the crops with an `estimated_pose` for each that did not fail. All are estimated in one batch."""
    valid_crops = [crop for crops in crops_by_row.values() for crop in crops if not crop.failure]
    if not valid_crops:
        return crops_by_row
    angles = estimate_frame_poses(
        np.array([crop.pixels for crop in valid_crops]), np.array([crop.points for crop in valid_crops])
    )
    poses = (
        (round(float(pitch), 1), round(float(yaw), 1)) for pitch, yaw in zip(angles.pitch, angles.yaw, strict=True)
    )
    return {
        row_index: [crop if crop.failure else replace(crop, estimated_pose=next(poses)) for crop in crops]
        for row_index, crops in crops_by_row.items()
    }


class Cropper:
    """Aligns, segments and estimates the pose of the rows of a sample table.

    The constructor validates the weights, landmark files and mask files, so that mistakes surface before any work.

    Args:
        samples: The images and videos.
        is_target: For each row, whether it needs a mask.
        size: The side of a crop, in pixels.
        landmarks: The value of `--landmarks`, `METHOD` or `METHOD=FILE`. None chooses by the data.
        parser: The value of `--parser`, `METHOD` or `METHOD=PATH`.
        device: The torch device. None chooses one if a model can use it.
        estimate_poses: Whether to estimate the pose of rows that lack a pitch or a yaw.
        fps: The number of frames to crop from each second of a video.

    Attributes:
        stamps: The stamp of each row.
        device: The device that was chosen.
    """

    def __init__(
        self,
        samples: Samples,
        is_target: np.ndarray,
        size: int,
        landmarks: str | None,
        parser: str,
        device: str | None,
        estimate_poses: bool = False,
        fps: float = DEFAULT_FPS,
    ) -> None:
        if size not in frame.SIZES:
            raise UserError(f"--size must be one of {format_truncated_list(frame.SIZES)}, not {size}.")
        self._samples = samples
        self._paths = samples.table.path.tolist()
        self._is_target = is_target
        self._is_video = np.array([not samples.encoded and is_video(path) for path in self._paths])
        self._size = size
        self._fps = fps

        landmarks = landmarks or _choose_default_alignment_method(samples)
        self._alignment_method, landmarks_path = weights.parse_name_and_path(landmarks)
        self._parser_method, self._parser_path = weights.parse_name_and_path(parser)
        parser_weights = list_parser_weights(self._parser_method, self._parser_path)
        if not is_target.any():
            self._parser_method = "none"
            parser_weights = {}
        self._weights = _locate_weights(list_alignment_weights(self._alignment_method, landmarks_path) | parser_weights)

        # For each row, the landmarks or the face box that the data supplies. There may be no columns.
        if self._alignment_method == "given":
            self._annotations = load_provided_landmarks(samples, landmarks_path)
        else:
            self._annotations = samples.table[FACE_BOX_COLUMNS if _has_face_boxes(samples) else []].to_numpy(float)
        self.stamps = [self._compute_stamp(row_index) for row_index in range(len(self._paths))]

        # Choosing a device imports torch, which YuNet does not need.
        needs_torch = bool(set(self._weights) - {"yunet"})
        self.device = resolve_device(device) if device or needs_torch else "cpu"
        self._aligner = Aligner(self._alignment_method, self._weights, size, self.device)
        self._parser = create_parser(self._parser_method, self._weights, self.device, samples.root, self._parser_path)
        self._is_parsed_on_gpu = is_target & (self._parser_method == "bisenet" and self.device != "cpu")

        self._needs_pose = samples.table[["pitch", "yaw"]].isna().any(axis=1).to_numpy() & estimate_poses
        self._estimator_fingerprint = get_shipped_pose_runner().model.fingerprint if self._needs_pose.any() else None
        for row_index in np.flatnonzero(self._needs_pose):
            self.stamps[row_index] += str(self._estimator_fingerprint)

    def _compute_stamp(self, row_index: int) -> str:
        """Return the stamp of a row, without the pose estimator's part. Raise a UserError if its mask is missing."""
        path = self._paths[row_index]
        file_stamp = fingerprint.get_change_token(self._samples.get_image_source(path))
        stamp = f"{file_stamp}{self._annotations[row_index].tobytes().hex()} decoder {DECODER_VERSION} "
        if self._is_video[row_index]:
            stamp += f"{self._fps:g} fps"
        if self._is_target[row_index]:
            stamp += "target"
            # The user supplies the masks as files.
            if self._parser_method == "given":
                mask_path = resolve_mask_path(path, self._samples.root, self._parser_path)
                if not mask_path.is_file():
                    raise UserError(f"--parser given needs a mask for each frontal image, and {mask_path} is missing.")
                stamp += fingerprint.get_change_token(mask_path)
        return stamp

    def crop_image(self, row_index: int) -> tuple[AlignedFace | None, Crop]:
        """Return the alignment and the crop of a still image. After a failure: None, and a crop with its reason."""
        path = self._paths[row_index]
        file_hash = ""
        try:
            source = preload_small_file(self._samples.get_image_source(path))
            file_hash = hash_encoded_image(source)
            aligned = self._aligner(source, self._annotations[row_index] if self._annotations.size else None)
        except BadImageError as error:
            return None, Crop(failure=str(error), file_hash=file_hash)
        mask = self._parser(aligned, path) if self._parser and self._is_target[row_index] else None
        return aligned, replace(_create_crop(aligned), mask=mask, file_hash=file_hash)

    def _crop_video(self, row_index: int) -> list[Crop]:
        """Return the crops of a video's main subject, or one crop with the reason for a failure."""
        from m2fpa_bench.prepare.video.track import extract_track  # It imports PyAV, which only videos need.

        path = self._samples.root / self._paths[row_index]
        try:
            track = extract_track(path, self._fps, self._aligner, _create_crop)
            file_hash = hash_encoded_image(path)
        except BadImageError as error:
            return [Crop(failure=str(error))]
        crops = [replace(crop, file_hash=file_hash) for crop in track.crops]
        return [VideoCrop(**vars(crops[0]), warnings=tuple(track.warnings)), *crops[1:]]

    def _crop_rows(self, row_indices: Sequence[int]) -> dict[int, Crop]:
        """Return one crop for each row. A video's crop is its first frame, which carries the `later_frames`."""
        crops_by_row = {
            index: self._crop_video(index) if self._is_video[index] else [self.crop_image(index)[1]]
            for index in row_indices
        }
        crops_by_row |= _estimate_poses(
            {index: crops_by_row[index] for index in row_indices if self._needs_pose[index]}
        )
        return {
            index: replace(crops[0], later_frames=tuple(crops[1:])) if len(crops) > 1 else crops[0]
            for index, crops in crops_by_row.items()
        }

    def _split_into_tasks(self, row_indices: np.ndarray) -> list[tuple[int, ...]]:
        """Split `row_indices`, in order, into units of work: one video, or several images."""
        tasks: list[tuple[int, ...]] = []
        for are_videos, consecutive_indices in groupby(row_indices.tolist(), lambda index: self._is_video[index]):
            tasks += batched(consecutive_indices, 1 if are_videos else _IMAGES_PER_TASK)
        return tasks

    def generate_crops(self, row_indices: np.ndarray, workers: int | None) -> Generator[Crop, None, None]:
        """Yield the crop of each of `row_indices`, in order, using up to `workers` parallel workers.

        A forked worker cannot use the GPU. So alignment on a GPU uses threads, and the rows that are segmented on a GPU
        are processed in the calling process.
        """

        def crop_in_worker(task: tuple[int, ...]) -> dict[int, Crop]:
            return self._crop_rows([index for index in task if not self._is_parsed_on_gpu[index]])

        tasks = self._split_into_tasks(row_indices)
        parallel_map = map_in_threads if self._aligner.uses_gpu else map_in_processes
        with closing(parallel_map(crop_in_worker, tasks, workers)) as worker_results:
            for task, crops in zip(tasks, worker_results, strict=True):
                crops |= self._crop_rows([index for index in task if index not in crops])
                yield from (crops[index] for index in task)

    def create_manifest(self, data_path: str | Path, **other_fields: Any) -> Manifest:
        """Return the manifest of these settings, for the data at `data_path`. `other_fields` must include `layout`."""
        return Manifest(
            dataset=self._samples.dataset,
            source=str(Path(data_path).expanduser().resolve()),
            size=self._size,
            landmarks=self._alignment_method,
            parser=self._parser_method,
            approximate_masks=self._parser_method == "landmarks",
            weights={name: file.sha256 for name, file in self._weights.items()},
            # Resizing whole images has not changed since the first version.
            alignment=1 if self._alignment_method == "none" else ALIGNMENT_VERSION,
            estimator=self._estimator_fingerprint,
            **other_fields,
        )
