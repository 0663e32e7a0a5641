"""The RetinaFace detector of the `facexlib` library, adapted to the `Detector` interface."""

import threading
import warnings

import numpy as np
import torch

from m2fpa_bench.core.weights import WeightsFile
from m2fpa_bench.detection.faces import MIN_CANDIDATE_CONFIDENCE
from m2fpa_bench.models.loading.tensors import load_state_dict_strictly, read_state_dict


class RetinaFace:
    """A thread-safe `Detector`. The weights file determines whether the backbone is MobileNet or ResNet-50."""

    def __init__(self, weights: WeightsFile, device: str) -> None:
        from facexlib.detection.retinaface import RetinaFace as RetinaFaceNetwork

        tensors = read_state_dict(weights.path)
        backbone = "resnet50" if "body.conv1.weight" in tensors else "mobile0.25"
        with warnings.catch_warnings(action="ignore"):  # facexlib uses a deprecated argument of torchvision.
            self._network = RetinaFaceNetwork(backbone, device=torch.device(device))
        load_state_dict_strictly(self._network, tensors, weights.path, "RetinaFace").to(device)
        self._lock = threading.Lock()  # The network stores the current image's size in its attributes.

    def __call__(self, image: np.ndarray) -> np.ndarray:
        """Return the candidates, (N, 15), in a uint8 RGB `image`.

        The columns are the confidence, the box's centre (x, y), width and height, and five (x, y) landmarks, in pixels.
        One face has many candidates, since non-maximum suppression is not applied.
        """
        bgr_image = np.ascontiguousarray(image[..., ::-1])
        with self._lock, torch.no_grad():
            # A threshold of 1 disables non-maximum suppression, which `cluster_candidates` does later.
            detections = self._network.detect_faces(bgr_image, MIN_CANDIDATE_CONFIDENCE, nms_threshold=1.0)
        top_left = detections[:, 0:2]
        bottom_right = detections[:, 2:4]
        confidences = detections[:, 4]
        landmarks = detections[:, 5:]
        columns = [confidences, (top_left + bottom_right) / 2, bottom_right - top_left, landmarks]
        return np.column_stack(columns).astype(float)
