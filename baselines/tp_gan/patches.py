"""Cropping and pasting of TP-GAN's four patches: the eye on the image's left, the other eye, the nose and the mouth.

TP-GAN works on right-facing faces, whose nose points to the image's right (a yaw of 0 or more); others are mirrored
first. A pose is (N, 2), pitch and yaw in degrees. Landmarks are (N, 5, 2) in pixels: the eyes, the nose tip and the
mouth's corners. The crop frame is the aligned square image that `prepare` stores, and its template is where the
landmarks of a frontal face lie in it. Constants are in pixels of the 128-pixel frame.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from m2fpa_bench.core import frame


class PatchShape(NamedTuple):
    """The size of a patch, in pixels."""

    height: int
    width: int


class _NoseShift(NamedTuple):
    """A shift of the nose patch to the left, which grows from 0 at `start_yaw` to `pixels` at `end_yaw`."""

    start_yaw: int
    end_yaw: int
    pixels: int


# Left, right, top and bottom, as `F.pad` takes them.
Padding = tuple[int, int, int, int]

_EYE_SHAPE = PatchShape(height=40, width=40)
_NOSE_SHAPE = PatchShape(height=32, width=40)
_MOUTH_SHAPE = PatchShape(height=32, width=48)
PATCH_SHAPES = (_EYE_SHAPE, _EYE_SHAPE, _NOSE_SHAPE, _MOUTH_SHAPE)
# The distances from a frontal face's nose tip to the edges of its nose patch.
_NOSE_TIP_TO_TOP = 21
_NOSE_TIP_TO_LEFT = 19
# The nose of a turned face lies to the left of its tip, so its patch follows. The shifts add up.
_NOSE_SHIFTS = (_NoseShift(start_yaw=0, end_yaw=30, pixels=10), _NoseShift(start_yaw=45, end_yaw=60, pixels=2))


def mirror_left_facing_images(images: Tensor, pose: Tensor) -> Tensor:
    """Mirror those `images` (N, C, H, W) whose `pose` has a negative yaw. A second call undoes the first."""
    is_left_facing = pose[:, 1].view(-1, 1, 1, 1) < 0
    return torch.where(is_left_facing, images.flip(3), images)


def mirror_left_facing_landmarks(landmarks: Tensor, pose: Tensor, size: int) -> Tensor:
    """Mirror those `landmarks` whose `pose` has a negative yaw, in images of `size` pixels."""
    is_left_facing = pose[:, 1].view(-1, 1, 1) < 0
    return torch.where(is_left_facing, frame.mirror_landmarks(landmarks, size), landmarks)


def _scale_patch_shapes(size: int) -> list[PatchShape]:
    return [
        PatchShape(height * size // frame.DEFAULT_SIZE, width * size // frame.DEFAULT_SIZE)
        for height, width in PATCH_SHAPES
    ]


def _compute_nose_offsets(yaw: Tensor) -> Tensor:
    """Return the offsets (N, 2) from the nose tip to the centre of its patch, in pixels of the 128-pixel frame."""
    left_shift = torch.zeros_like(yaw)
    for start_yaw, end_yaw, pixels in _NOSE_SHIFTS:
        left_shift = left_shift + pixels * ((yaw - start_yaw) / (end_yaw - start_yaw)).clamp(0, 1)
    x_offset = _NOSE_SHAPE.width / 2 - _NOSE_TIP_TO_LEFT - left_shift
    y_offset = torch.full_like(yaw, _NOSE_SHAPE.height / 2 - _NOSE_TIP_TO_TOP)
    return torch.stack([x_offset, y_offset], 1)


def _compute_patch_centres(landmarks: Tensor, yaw: Tensor, size: int) -> list[Tensor]:
    """Return the centres (N, 2) of the four patches, in images of `size` pixels."""
    nose_centre = landmarks[:, 2] + _compute_nose_offsets(yaw) * (size / frame.DEFAULT_SIZE)
    mouth_centre = landmarks[:, 3:].mean(1)
    return [landmarks[:, 0], landmarks[:, 1], nose_centre, mouth_centre]


def crop_patches(images: Tensor, landmarks: Tensor, yaw: Tensor) -> list[Tensor]:
    """Crop the four patches around their landmarks, with bilinear interpolation.

    Args:
        images: (N, C, size, size), right-facing.
        landmarks: (N, 5, 2), the landmarks in `images`.
        yaw: (N,), in degrees, 0 or more.

    Returns:
        Four tensors (N, C, height, width), with `PATCH_SHAPES` scaled to the images' size.
    """
    size = images.shape[-1]
    centres = _compute_patch_centres(landmarks, yaw, size)
    patches = []
    for centre, (height, width) in zip(centres, _scale_patch_shapes(size), strict=True):
        x_offsets = torch.arange(width, device=images.device) - (width - 1) / 2
        y_offsets = torch.arange(height, device=images.device) - (height - 1) / 2
        offsets = torch.stack(torch.meshgrid(x_offsets, y_offsets, indexing="xy"), -1)
        pixel_coordinates = offsets + centre[:, None, None]
        grid = (2 * pixel_coordinates + 1) / size - 1
        patches.append(F.grid_sample(images, grid, padding_mode="border", align_corners=False))
    return patches


def compute_template_paddings(size: int) -> list[Padding]:
    """Return the padding that puts each patch at its position on the template of a frame of `size` pixels."""
    # The generator may be under construction on the meta device, whose tensors have no values.
    with torch.device("cpu"):
        template = torch.from_numpy(frame.get_landmark_template(size))[None]
        centres = _compute_patch_centres(template, torch.zeros(1), size)
    paddings = []
    for centre, (height, width) in zip(centres, _scale_patch_shapes(size), strict=True):
        top_left_corner = centre[0].numpy() - (np.array([width, height]) - 1) / 2
        left, top = np.round(top_left_corner).astype(int).tolist()
        paddings.append((left, size - left - width, top, size - top - height))
    return paddings


def paste_patches(patches: list[Tensor], paddings: list[Padding]) -> Tensor:
    """Pad each of `patches` with zeros to the frame's size, and return their elementwise maximum."""
    padded_patches = [F.pad(patch, padding) for patch, padding in zip(patches, paddings, strict=True)]
    canvas = padded_patches[0]
    for padded_patch in padded_patches[1:]:
        canvas = torch.maximum(canvas, padded_patch)
    return canvas
