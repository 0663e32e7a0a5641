"""The parsing of `--degrade`, and the image operations."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from m2fpa_bench.core import frame
from m2fpa_bench.core.errors import UserError
from m2fpa_bench.dataset.pose import Pose, compute_camera_axes
from m2fpa_bench.degrade import KINDS, Degradation, parse_degradations
from m2fpa_bench.degrade.occlusions import MEAN_HEAD_LANDMARKS, draw_face_mask, draw_sunglasses
from m2fpa_bench.inference.crop_reader import DegradedCropReader
from m2fpa_bench.store.prepared import PreparedDataset

WHITE_FRAME = np.full((128, 128, 3), 255, np.uint8)
HEAD_ANGLES = {"pitch": st.floats(-30, 30), "yaw": st.floats(-90, 90), "roll": st.floats(-20, 20)}


@given(st.sampled_from(list(KINDS)), st.lists(st.integers(2, 12), min_size=1), st.sampled_from([",", ", ", ";", " "]))
def test_parse_degradations_accepts_any_separator_and_round_trips(name, levels, separator):
    degradations = parse_degradations([f" {name.upper()} = {separator.join(map(str, levels))}"])
    assert sorted(degradation.level for degradation in degradations) == sorted(set(levels))
    labels = list(map(str, degradations))
    assert parse_degradations(labels) == degradations
    assert [Degradation.from_label(label) for label in labels] == degradations


def test_parse_degradations_expands_all_without_duplicates():
    assert len(parse_degradations(["all", "blur"])) == 24


def test_parse_degradations_sorts_by_kind_and_severity():
    assert list(map(str, parse_degradations("jpeg,blur=2.5"))) == ["blur=2.5", "jpeg=30", "jpeg=15", "jpeg=8"]


@pytest.mark.parametrize(
    ("option_value", "expected_message"),
    [
        ("fog", "Unknown degradation"),
        ("all=3", "Unknown degradation"),
        ("blur=", "levels of blur as numbers"),
        ("blur=much", "levels of blur as numbers"),
        ("blur=nan", "levels of blur as numbers"),
        ("blur=0", "from 0.1 to 20"),
        ("noise=-1", "from 0.1 to 128"),
        ("jpeg=7.5", "whole number"),
    ],
)
def test_parse_degradations_rejects_invalid_value(option_value, expected_message):
    with pytest.raises(UserError, match=expected_message):
        parse_degradations(option_value)


@pytest.fixture(scope="module")
def dataset(prepared):
    return PreparedDataset(prepared)


@pytest.fixture(scope="module")
def row_numbers(dataset):
    return np.flatnonzero(dataset.index.yaw.isin([0, 45]))[:6]


@pytest.mark.parametrize("name", KINDS)
def test_default_levels_change_image_increasingly(dataset, row_numbers, name):
    clean_frames = dataset.read_crops(row_numbers).astype(int)
    mild, medium, severe = [
        abs(DegradedCropReader(dataset, degradation, 0).read_frames(row_numbers) - clean_frames).mean()
        for degradation in parse_degradations(name)
    ]
    assert 0 < mild < medium < severe


@pytest.mark.parametrize("name", KINDS)
def test_degradation_strength_is_independent_of_frame_size(dataset, row_numbers, name):
    face = cv2.resize(dataset.read_crops(row_numbers)[0], (128, 128))
    degradation = parse_degradations(name)[-1]

    def measure_change(side):
        geometry = (
            {"pose": np.zeros(2), "landmarks": frame.get_landmark_template(side)} if KINDS[name].is_occlusion else {}
        )
        resized_face = cv2.resize(face, (side, side))
        image = degradation.operation(resized_face, np.random.default_rng(0), degradation.level, **geometry)
        return abs(cv2.resize(image, (128, 128), interpolation=cv2.INTER_AREA) - face.astype(int)).mean()

    assert measure_change(256) == pytest.approx(measure_change(128), rel=0.2)


def occlude_white_frame(draw_occlusion, pitch, yaw, roll):
    """Return the image, and the (x, y) pixels of the eye and of the mouth corner that are nearer to the camera."""
    points = MEAN_HEAD_LANDMARKS @ compute_camera_axes(Pose(pitch, yaw))[:2].T
    transform = frame.create_similarity_matrix(0.56 * np.exp(1j * np.radians(roll)), complex(*points.mean(0)), 64 + 70j)
    landmarks = frame.transform_points(points, transform)
    image = draw_occlusion(WHITE_FRAME, None, 45, np.array([pitch, yaw]), landmarks)
    near_eye, near_mouth_corner = landmarks[[1, 4] if yaw < 0 else [0, 3]].round().astype(int)
    return image, near_eye, near_mouth_corner


@given(**HEAD_ANGLES)
def test_mask_covers_mouth_and_not_eye(pitch, yaw, roll):
    image, (eye_x, eye_y), (mouth_x, mouth_y) = occlude_white_frame(draw_face_mask, pitch, yaw, roll)
    assert image[mouth_y, mouth_x, 0] < 200
    assert (image[eye_y, eye_x] == 255).all()


@given(**HEAD_ANGLES)
def test_sunglasses_cover_eye_and_not_mouth(pitch, yaw, roll):
    image, (eye_x, eye_y), (mouth_x, mouth_y) = occlude_white_frame(draw_sunglasses, pitch, yaw, roll)
    assert image[eye_y - 2 : eye_y + 3, eye_x - 5 : eye_x + 6].min() < 200
    assert (image[mouth_y, mouth_x] == 255).all()
