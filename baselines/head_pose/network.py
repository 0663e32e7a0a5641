"""The head-pose network: six convolutions on the face, combined with its five landmarks.

The input is a crop frame, the aligned square image that `prepare` stores. The frame's template is where alignment puts
the landmarks of a frontal face: the eyes, the nose tip and the mouth's corners.

Positive pitch is a view from above. With positive yaw, the nose points to the image's right.
"""

from itertools import pairwise
from typing import override

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from m2fpa_bench.core import frame

# The name of the entry point that builds this network from a checkpoint.
ARCHITECTURE = "head-pose"
_CHANNELS = (3, 16, 32, 32, 64, 64, 96)
_STRIDES = (2, 2, 1, 2, 1, 2)
_TOTAL_STRIDE = 16
_FEATURE_SIZE = 128
_HIDDEN_SIZE = 64
_LANDMARK_VALUE_COUNT = 5 * 2
# The landmarks' offsets from the template are scaled so that the frame's side has this length.
_LANDMARK_UNITS_PER_SIDE = 16
# An average head's five landmarks, in millimetres: to the image's right, up, and toward the frontal camera.
_AVERAGE_HEAD_LANDMARKS = ((-31.5, 0, 80), (31.5, 0, 80), (0, -37, 110), (-25, -71, 87), (25, -71, 87))
# Lower bounds of the denominators under an arctangent, which limit each angle to 90 degrees.
_MIN_FORWARD_COMPONENT = 1e-4
_MIN_COSINE_TERM = 1e-3


def _compute_alignment_roll(yaw: Tensor, pitch: Tensor) -> Tensor:
    """Return the in-plane rotation that alignment gives an average head at this pose. All angles are (N,) radians.

    Positive is clockwise in the image. It is large for a profile that looks up or down.
    """
    centred_template = frame.get_landmark_template() - frame.LANDMARK_WEIGHTS @ frame.get_landmark_template()
    weighted_template = (centred_template * frame.LANDMARK_WEIGHTS[:, None]).tolist()
    cosine_term = torch.zeros_like(yaw)
    sine_term = torch.zeros_like(yaw)
    for (x, y, z), (template_x, template_y) in zip(_AVERAGE_HEAD_LANDMARKS, weighted_template, strict=True):
        image_x = x * yaw.cos() + z * yaw.sin()
        image_y = (z * yaw.cos() - x * yaw.sin()) * pitch.sin() - y * pitch.cos()
        cosine_term = cosine_term + image_x * template_x + image_y * template_y
        sine_term = sine_term + image_x * template_y - image_y * template_x
    return torch.atan(sine_term / cosine_term.clamp(min=_MIN_COSINE_TERM))


class PoseNet(nn.Module):
    """Estimate the head's pose in RGB frames (N, 3, size, size) from -1 to 1, with landmarks (N, 5, 2) in pixels.

    Pass the frame's template for landmarks that are unknown. The attributes' names are keys in checkpoints: `seen`
    projects the image's features, `measured` encodes the landmarks, and `head` maps their sum to a direction.
    """

    template: Tensor

    def __init__(self, size: int = 64) -> None:
        super().__init__()
        self.size = size
        self.features = nn.Sequential()
        for (in_channels, out_channels), stride in zip(pairwise(_CHANNELS), _STRIDES, strict=True):
            convolution = nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False)
            self.features.extend([convolution, nn.BatchNorm2d(out_channels), nn.ReLU()])
        self.seen = nn.Linear(_CHANNELS[-1] * (size // _TOTAL_STRIDE) ** 2, _FEATURE_SIZE)
        self.measured = nn.Sequential(
            nn.Linear(_LANDMARK_VALUE_COUNT, _HIDDEN_SIZE), nn.ReLU(), nn.Linear(_HIDDEN_SIZE, _FEATURE_SIZE)
        )
        self.head = nn.Sequential(
            nn.ReLU(), nn.Linear(_FEATURE_SIZE, _HIDDEN_SIZE), nn.ReLU(), nn.Linear(_HIDDEN_SIZE, 3)
        )
        self.register_buffer("template", torch.tensor(frame.get_landmark_template(size), dtype=torch.float32))

    def predict_direction(self, images: Tensor, landmarks: Tensor) -> Tensor:
        """Return the unit vectors (N, 3) from the head to the camera: toward positive yaw, up, and forward.

        Unlike angles, this vector is continuous at every pose.
        """
        landmark_offsets = (landmarks - self.template).flatten(1) * (_LANDMARK_UNITS_PER_SIDE / self.size)
        image_features = self.seen(self.features(images).flatten(1))
        landmark_features = self.measured(landmark_offsets)
        return F.normalize(self.head(image_features + landmark_features).float())

    @override
    def forward(self, images: Tensor, landmarks: Tensor) -> Tensor:
        """Return (N, 3): the yaw, the pitch and the roll within the frame, in degrees.

        It averages the predictions for each image and its mirror image, so that it favours neither side.
        """
        direction = self.predict_direction(images, landmarks)
        mirror_direction = self.predict_direction(images.flip(3), frame.mirror_landmarks(landmarks, self.size))
        unmirrored_direction = torch.cat([-mirror_direction[:, :1], mirror_direction[:, 1:]], 1)
        sideways, upward, forward = F.normalize(direction + unmirrored_direction).unbind(1)
        yaw = torch.atan(sideways / forward.clamp(min=_MIN_FORWARD_COMPONENT))
        pitch = torch.asin(upward.clamp(-1, 1))
        return torch.stack([yaw, pitch, _compute_alignment_roll(yaw, pitch)], 1) * (180 / torch.pi)
