"""Reading and writing a shard: the part of a prepared set that holds one subject's aligned face crops.

A prepared set is the directory of aligned face crops that `m2fpa-bench prepare` writes. A shard is two files. `NAME.u8`
is a raw uint8 array, (slots, size, size, 3), in which each slot holds one RGB crop or one mask, whose channels are
hair, skin and facial features. `NAME.json` is a list with one record for each image, which later becomes a row of the
set's index. The list is written last, so a shard without it counts as missing.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from m2fpa_bench.core import fingerprint
from m2fpa_bench.core.files import write_atomically, write_text


@dataclass(frozen=True)
class Crop:
    """The result of preparing one image: its aligned crop and metadata, or the reason for its failure.

    Attributes:
        pixels: The crop, uint8 RGB (size, size, 3), or None after a failure.
        mask: Its segmentation, of the same shape and dtype. Only a target has one: the frontal image that is the ground
            truth for a subject's other poses.
        failure: Why there is no crop, or "".
        confidence: The detector's confidence, if a detector was used.
        face_count: The number of faces in the photograph.
        points: The five landmarks in the crop's pixels, (5, 2).
        file_hash: The hash of the source file.
        estimated_pose: The (pitch, yaw) in degrees from a pose estimator, if the data lacked an angle.
        sharpness: The standard deviation of the crop's Laplacian.
        pixel_hash: The hash of the photograph's image content, without its metadata.
        miniature: An 8x8 grey thumbnail of the photograph, in hexadecimal (see `store.copies`).
        placement: The six values of the 2x3 matrix from the photograph to the crop, then the photograph's width and
            height.
        time: For a video's frame, its timestamp in seconds.
        later_frames: For a video's first frame, the crops of the other frames.
    """

    pixels: np.ndarray | None = None
    mask: np.ndarray | None = None
    failure: str = ""
    confidence: float | None = None
    face_count: int = 0
    points: np.ndarray | None = None
    file_hash: str = ""
    estimated_pose: tuple[float, float] | None = None
    sharpness: float | None = None
    pixel_hash: str = ""
    miniature: str = ""
    placement: list[float] | None = None
    time: float | None = None
    later_frames: tuple["Crop", ...] = ()


def get_pixels_path(shard_directory: Path, shard_name: str) -> Path:
    """Return the path of a shard's array."""
    return shard_directory / f"{shard_name}.u8"


def _get_records_path(shard_directory: Path, shard_name: str) -> Path:
    return shard_directory / f"{shard_name}.json"


def _create_record(crop: Crop, is_later_frame: bool) -> dict[str, Any]:
    """Return the stored metadata of `crop`, without the hashes and slots of its pixels.

    The keys are the stored column names: `faces` is a count, `photo` the file's hash, `estimate` the estimated pose,
    and `follows` marks each frame of a video but its first.
    """
    record: dict[str, Any] = {
        "failure": crop.failure,
        "confidence": crop.confidence,
        "faces": crop.face_count,
        "photo": crop.file_hash,
        "estimate": crop.estimated_pose,
        "sharpness": crop.sharpness,
        "pixel_hash": crop.pixel_hash,
        "miniature": crop.miniature,
        "placement": crop.placement,
    }
    if crop.time is not None:
        record["time"] = crop.time
        record["follows"] = is_later_frame
    record["points"] = None if crop.points is None else crop.points.ravel().round(2).tolist()
    return record


def write_shard(shard_directory: Path, shard_name: str, crops: Iterable[Crop]) -> None:
    """Write `crops` as a shard, holding one in memory at a time. Each frame of a video gets its own record."""
    records = []
    slot_count = 0
    with (
        write_atomically(get_pixels_path(shard_directory, shard_name)) as temporary_path,
        temporary_path.open("wb") as file,
    ):

        def append_image(image: np.ndarray | None) -> tuple[str, int]:
            """Write `image` to the next slot, and return its hash and its slot; for None, "" and -1."""
            nonlocal slot_count
            if image is None:
                return "", -1
            data = image.tobytes()
            file.write(data)
            slot_count += 1
            return fingerprint.hash_bytes(data), slot_count - 1

        for first_crop in crops:
            for frame_index, crop in enumerate((first_crop, *first_crop.later_frames)):
                record = _create_record(crop, is_later_frame=frame_index > 0)
                record["crop"], record["slot"] = append_image(crop.pixels)
                record["mask"], record["mask_slot"] = append_image(crop.mask)
                records.append(record)
    write_text(_get_records_path(shard_directory, shard_name), json.dumps(records))


def read_records(shard_directory: Path, shard_name: str, size: int) -> list[dict[str, Any]] | None:
    """Return the records of a shard of `size`-pixel crops, or None if the shard is missing or truncated."""
    try:
        records = json.loads(_get_records_path(shard_directory, shard_name).read_bytes())
        slot_count = sum((record["slot"] >= 0) + (record["mask_slot"] >= 0) for record in records)
        actual_bytes = get_pixels_path(shard_directory, shard_name).stat().st_size
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None
    return records if actual_bytes == slot_count * size * size * 3 else None


def read_slots(pixels_path: Path, slots: np.ndarray, size: int) -> np.ndarray:
    """Return a copy of the images in `slots` of a shard's array, uint8 (len(slots), size, size, 3).

    The memory map is closed on return, so that neither file descriptors nor resident pages accumulate.
    """
    return np.asarray(np.memmap(pixels_path, np.uint8, "r").reshape(-1, size, size, 3)[slots])
