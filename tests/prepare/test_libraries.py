"""Our FAN and BiSeNet wrappers must agree with their libraries' own calls, on seeded random weights."""

from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

from m2fpa_bench.core import weights
from m2fpa_bench.core.images import read_image
from m2fpa_bench.detection.fan import FanLandmarker
from m2fpa_bench.prepare.align import Aligner
from m2fpa_bench.prepare.bisenet import BiSeNet
from m2fpa_bench.prepare.masks import convert_labels_to_mask


@pytest.mark.slow
def test_fan_matches_library(weights_directory, find_photograph, tmp_path, monkeypatch):
    import face_alignment
    from face_alignment.detection.yunet import FaceDetector

    torch.manual_seed(0)
    weights_path = tmp_path / "hub/checkpoints" / weights.MODELS_WITH_WEIGHTS["fan"].file
    weights_path.parent.mkdir(parents=True)
    torch.save(face_alignment.models.FAN(4).state_dict(), weights_path)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    assert face_alignment.api.models_urls["3DFAN-4"] == weights.MODELS_WITH_WEIGHTS["fan"].sources[0]
    library_predictor = face_alignment.FaceAlignment(
        face_alignment.LandmarksType.TWO_HALF_D, device="cpu", face_detector="folder", compile=False
    )
    library_predictor.face_detector = FaceDetector.__new__(FaceDetector)  # Only its `reference_scale` is read.
    image = read_image(find_photograph(1)).copy()
    box = np.array([130.0, 60, 250, 220])

    expected = library_predictor.get_landmarks_from_image(image, detected_faces=[box])[0]
    actual = FanLandmarker(weights.inspect_weights_file(weights_path), "cpu").predict_68_landmarks(image, box)
    assert np.array_equal(actual, expected)


def test_fan_maps_landmarks_back_to_photograph(weights_directory, find_photograph, monkeypatch):
    """A network that predicts an average face inside its box must give a crop at the detector's position."""

    def predict_average_face(self, image, box):
        offsets = np.zeros((68, 2))  # From the box's centre, in box sides.
        offsets[36:42] = (-0.22, -0.1)
        offsets[42:48] = (0.22, -0.1)
        offsets[30] = (0, 0.08)
        offsets[48] = (-0.18, 0.24)
        offsets[54] = (0.18, 0.24)
        return (box[:2] + box[2:]) / 2 + offsets * (box[2:] - box[:2])

    monkeypatch.setattr(FanLandmarker, "__init__", lambda *_: None)
    monkeypatch.setattr(FanLandmarker, "predict_68_landmarks", predict_average_face)
    weights_files = weights.locate_all_weights({"yunet": None}) | {"fan": None}

    def locate_crop_center(method):
        aligned = Aligner(method, weights_files, 128, "cpu")(find_photograph(1))
        return cv2.invertAffineTransform(aligned.matrix) @ (64, 64, 1)

    assert abs(locate_crop_center("fan") - locate_crop_center("yunet")).max() < 12


def test_bisenet_matches_library(tmp_path):
    from facexlib.parsing import init_parsing_model
    from facexlib.parsing.bisenet import BiSeNet as BiSeNetNetwork
    from torchvision.transforms.functional import normalize, to_tensor

    torch.manual_seed(0)
    network = BiSeNetNetwork(19)
    for layer in network.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    weights_path = Path("parsing_bisenet.pth")
    torch.save(network.state_dict(), weights_path)
    image = cv2.resize(np.random.default_rng(0).integers(0, 256, (9, 9, 3), np.uint8), (512, 512))

    library_network = init_parsing_model("bisenet", device="cpu", model_rootpath=str(tmp_path))
    batch = normalize(to_tensor(image), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))[None]
    with torch.no_grad():
        expected = library_network(batch)[0][0].argmax(0).numpy()
    actual = BiSeNet(weights.inspect_weights_file(weights_path), "cpu").predict_labels(image)
    assert len(np.unique(expected)) > 2
    assert (actual == expected).mean() > 0.9999


@pytest.mark.parametrize(
    ("label", "expected_pixel"),
    [(17, [255, 0, 0]), (1, [0, 255, 0]), (13, [0, 0, 255]), (16, [0, 0, 0])],
    ids=["hair", "skin", "lip", "clothes"],
)
def test_mask_channels_follow_bisenet_labels(label, expected_pixel):
    mask = convert_labels_to_mask(np.full((1, 1), label, np.uint8), 1)
    assert mask[0, 0].tolist() == expected_pixel
