"""The appearance model's training data: faces detected in degraded copies of the London Set and Pointing'04.

The copies imitate video frames. A row's partners are the rows that could follow it in a video: those of the same
dataset and image size at a similar pose. A session is a set of one person's photographs in the same clothes.

A row describes one photograph, or the face detected in one copy of it. Pitch and yaw are in degrees. The split `train`
trains the network, and `calibration` fits the weights of the score that compares two detections.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pandas as pd

from m2fpa_bench.core.images import Photo, read_image
from m2fpa_bench.dataset.readers import read_dataset
from m2fpa_bench.detection.faces import Detector, Face
from m2fpa_bench.detection.subject_search import MIN_UNVERIFIED_CONFIDENCE, detect_candidates

_MAX_PITCH_DEGREES = 30
# A subject is a test subject of `london-split` or `pointing04-split` if its number is a multiple of this.
_TEST_SUBJECT_MODULUS = {"london": 3, "pointing04": 2}
# Of the other subjects in sorted order, every Nth is for calibration, starting with the second.
_CALIBRATION_SUBJECT_STEP = {"london": 4, "pointing04": 2}

# Each photograph is copied at these fractions of the full height, with and without a change of exposure.
_RELATIVE_SIZES = (1.0, 0.4)
_FULL_HEIGHT_PIXELS = 260
# The ranges of the uniform random changes. Pixel values are from 0 to 1.
_SCALE_JITTER_RANGE = (0.93, 1.07)
_GAMMA_RANGE = (0.8, 1.25)
_GAIN_RANGE = (0.45, 1.45)
_OFFSET_RANGE = (-0.05, 0.05)
_JPEG_QUALITY_RANGE = (50, 95)
_DETECTOR_INPUT_SIDE_RANGE = (112, 224)

_MAX_PITCH_CHANGE_DEGREES = 15
# London's views are 45 degrees apart.
_MAX_YAW_CHANGE_DEGREES = {"london": 45, "pointing04": 30}


def _list_dataset_photographs(dataset: str, dataset_directory: Path) -> pd.DataFrame:
    samples = read_dataset(dataset_directory)
    table = samples.table[samples.table.pitch.abs() <= _MAX_PITCH_DEGREES]
    is_test = table.subject.astype(int) % _TEST_SUBJECT_MODULUS[dataset] == 0
    other_subjects = sorted(set(table.subject[~is_test]))
    is_calibration = table.subject.isin(other_subjects[1 :: _CALIBRATION_SUBJECT_STEP[dataset]])
    person = dataset + "/" + table.subject
    table = table.assign(
        path=[samples.root / path for path in table.path],
        dataset=dataset,
        person=person,
        # Each of Pointing'04's scenes is a separate session. The London Set has one session for each person.
        session=person if dataset == "london" else person + "/" + table.scene.astype(str),
        split=np.select([is_test, is_calibration], ["test", "calibration"], "train"),
    )
    return table[["path", "dataset", "person", "session", "pitch", "yaw", "split"]]


def list_photographs(london_directory: Path, pointing04_directory: Path) -> pd.DataFrame:
    """Return a row for each usable photograph, with its path, dataset, person, session, pitch, yaw and split.

    The split is `test` for the test subjects of `london-split` and `pointing04-split`. The other subjects are divided
    into `calibration` and `train`.
    """
    london_photographs = _list_dataset_photographs("london", london_directory)
    pointing04_photographs = _list_dataset_photographs("pointing04", pointing04_directory)
    return pd.concat([london_photographs, pointing04_photographs], ignore_index=True)


def _create_degraded_copy(
    image: np.ndarray, relative_size: float, should_change_exposure: bool, rng: np.random.Generator
) -> Photo:
    """Return a resized and JPEG-compressed copy of the uint8 RGB `image`."""
    scale = relative_size * _FULL_HEIGHT_PIXELS / len(image) * rng.uniform(*_SCALE_JITTER_RANGE)
    pixels = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA) / 255
    if should_change_exposure:
        pixels = pixels ** rng.uniform(*_GAMMA_RANGE) * rng.uniform(*_GAIN_RANGE) + rng.uniform(*_OFFSET_RANGE)
    bgr_pixels = (255 * pixels[..., ::-1]).clip(0, 255).astype(np.uint8)
    jpeg_quality = int(rng.integers(*_JPEG_QUALITY_RANGE))
    _, jpeg_bytes = cv2.imencode(".jpg", bgr_pixels, [cv2.IMWRITE_JPEG_QUALITY, jpeg_quality])
    return Photo(jpeg_bytes.tobytes())


def detect_faces(
    photographs: pd.DataFrame, detector: Detector, rng: np.random.Generator
) -> Iterator[tuple[dict[str, Any], Photo, Face]]:
    """Make four degraded copies of each of `photographs`, and detect the largest face in each.

    Yields:
        For each copy with a face: the photograph's row with the copy's relative `size`, the copy, and the face as the
        detector gives it, without refined landmarks.
    """
    for row in photographs.to_dict("records"):
        image = read_image(row["path"])
        for relative_size in _RELATIVE_SIZES:
            for should_change_exposure in (False, True):
                photo = _create_degraded_copy(image, relative_size, should_change_exposure, rng)
                input_side = min(int(rng.integers(*_DETECTOR_INPUT_SIDE_RANGE)), max(photo.width, photo.height))
                faces = [
                    face
                    for face in detect_candidates(photo, detector, input_side)
                    if face.confidence >= MIN_UNVERIFIED_CONFIDENCE
                ]
                if faces:
                    yield row | {"size": relative_size}, photo, max(faces, key=lambda face: face.side)


def find_partners(detections: pd.DataFrame, is_same_person: bool) -> list[np.ndarray]:
    """Return, for each row of `detections`, the indices of its partners.

    Args:
        detections: The rows that `detect_faces` yields.
        is_same_person: Whether partners come from the row's own session, or from other people as after a video cut.
    """
    dataset_codes = pd.factorize(detections["dataset"])[0]
    person_codes = pd.factorize(detections["person"])[0]
    session_codes = pd.factorize(detections["session"])[0]
    sizes = detections["size"].to_numpy()
    pitches = detections["pitch"].to_numpy()
    yaws = detections["yaw"].to_numpy()
    partners = []
    for index, max_yaw_change in enumerate(detections.dataset.map(_MAX_YAW_CHANGE_DEGREES)):
        is_partner = session_codes == session_codes[index] if is_same_person else person_codes != person_codes[index]
        is_partner &= dataset_codes == dataset_codes[index]
        is_partner &= sizes == sizes[index]
        is_partner &= abs(yaws - yaws[index]) <= max_yaw_change
        is_partner &= abs(pitches - pitches[index]) <= _MAX_PITCH_CHANGE_DEGREES
        is_partner[index] = False
        partners.append(np.flatnonzero(is_partner))
    return partners
