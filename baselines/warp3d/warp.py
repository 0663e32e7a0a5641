"""`--model warp3d`: fit a mean 3-D head, warp the visible part of the face, and mirror it over the hidden part.

It needs no training. Images are crop frames, the aligned squares that `prepare` stores, as (N, 3, side, side) from -1
to 1 at any side. Where a frame reaches beyond its photograph's edge, it has black padding.

Each face is first made right-facing: it is mirrored if its nose points to the image's left. The left half of the face
is then the near half, and the right one the far half. The seam is the vertical line beyond which the far half is
replaced by the mirror image of the near one.

Positions are pixels of the 128-pixel frame, and angles are degrees of the estimated pose. A constant that ends in
`_RANGE` has the values at which a weight is 0 and 1.

The flow has, for each frontal pixel, the x and y at which the input is sampled. It and the masks lie on a grid of
`GRID_SIZE` cells a side. The five landmarks are the eyes, the nose tip and the mouth's corners, and the frame's
template is where those of a frontal face lie.
"""

from typing import Any, NamedTuple, override

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from m2fpa_bench.core import frame
from m2fpa_bench.models import Frontalizer

from .head import MeanHead
from .operations import (
    FRAME_CENTRE,
    GRID_SIZE,
    apply_box_blur,
    compute_mean_colour,
    resize_maps,
    sample_at_flow,
    smoothstep,
)

# It keys the cache and is stored in results. Change it whenever the method's output changes, also through the modules
# that it imports.
_FINGERPRINT = "1ae049a9dd476dd799200203e5182d04"
# The inputs of `warp3d` and `warp3d-net`, as keyword arguments of `Frontalizer`.
INPUT_DECLARATION: dict[str, Any] = {
    "size": frame.DEFAULT_SIZE,
    "channels": "rgb",
    "range": (-1, 1),
    "needs": ("pose", "landmarks"),
    "any_size": True,
}

# The angle from frontal. A face below this range is returned unchanged.
_WARP_ANGLE_RANGE = (9, 11)
# Landmarks that equal the frame's template within this distance mean that none were detected.
_TEMPLATE_TOLERANCE = 1e-2

# A pixel whose channels are all below this is black, and may be padding.
_BLACK_THRESHOLD = -0.999
# A photograph counts as tightly cropped if this fraction of its frame is padding. With less, a frontal photograph
# from the same camera distance would have none.
_MIN_TIGHT_CROP_PADDING = 0.2
# The distance from the head's outline, over which padding is restored.
_PADDING_OUTLINE_RANGE = (-4, 1)
# In inpainting, the weight of the next coarser level's colour.
_COARSER_LEVEL_WEIGHT = 1e-2
_MIN_KNOWN_FRACTION = 1e-6

# Mirroring, and the replacement of the background, start at these yaws.
MIRROR_YAW_RANGE = (6, 12)
# The seam must not cut through the far eye, so it passes it within these yaws.
FAR_EYE_YAW_RANGE = (26.5, 28)
# The seam's distance from the midline shrinks in three moves, each by some pixels over a range of yaws: in over the far
# cheek, past the far eye, and to the midline.
_INITIAL_SEAM_OFFSET = 42
_SEAM_MOVES = ((16, (10, 26)), (19, FAR_EYE_YAW_RANGE), (7, (46, 56)))
# The blend across the seam has this half width at the midline, and widens with the seam's offset up to a limit.
_MIN_SEAM_HALF_WIDTH = 4
_SEAM_WIDENING_RATE = 0.43
_MAX_WIDENING_SEAM_OFFSET = 7

# The background's colour is taken from ahead of the face and above the shoulders.
_BACKGROUND_X_RANGE = (112, 120)
_SHOULDER_Y_RANGE = (85, 100)
# The same area as grid columns, which give the background's colour in each row.
_BACKGROUND_GRID_COLUMNS = slice(55, 61)
# The distance from the head's outline, over which that colour replaces the warped image.
_BACKGROUND_OUTLINE_RANGE = (-1, 5)

_CHEEK_CENTRE_X = 42
_CHEEK_CENTRE_Y = 72
_CHEEK_HALF_WIDTH = 9
_CHEEK_HALF_HEIGHT = 10

# A leak is a pixel of the face whose flow lands on the background. Its colour is nearer to the background's than to the
# skin's: this is the ratio of the two distances.
_LEAK_COLOUR_RATIO_RANGE = (1.0, 0.45)
_COLOUR_DISTANCE_EPSILON = 0.02
# It lies near the far outline, which starts at this offset from the midline and moves toward it as the head turns.
_FAR_OUTLINE_OFFSET = 45
_FAR_OUTLINE_PIXELS_PER_DEGREE = 0.95
_LEAK_OUTLINE_RANGE = (-6, 0)
_LEAK_YAW_RANGE = (10, 20)
# It lies on the forehead or the chin, by its distance from the row at the middle of the features...
_FEATURE_CENTRE_Y = 76
_LEAK_ROW_DISTANCE_RANGE = (22, 32)
# ...or, in a profile, at any height from about the midline on.
_PROFILE_YAW_RANGE = (45, 60)
_PROFILE_LEAK_X_RANGE = (50, 58)

# Leaks are filled from pixels of the near half that are well inside the head's outline.
_MAX_FILL_SOURCE_X = FRAME_CENTRE + 4
_MAX_FILL_SOURCE_OUTLINE_DISTANCE = -4
# The fill is the mean of such pixels nearby, or failing that of a wider area, or failing that the cheek's colour.
_NARROW_FILL_KERNEL_SIZE = 3
_WIDE_FILL_KERNEL_SIZE = 11
_WIDE_FILL_WEIGHT = 0.1
_CHEEK_FILL_WEIGHT = 1e-4


class WarpPlan(NamedTuple):
    """A batch of right-facing faces, and how to warp each.

    Attributes:
        input_images: The inputs, made right-facing.
        inpainted_images: `input_images` with their black padding inpainted.
        padding_mask: (N, 1, side, side), where the result is made black again, so that it looks like a frontal
            photograph that was cropped as tightly as the input.
        was_mirrored: (N, 1, 1, 1), whether the input was left-facing.
        flow: (N, 2, GRID_SIZE, GRID_SIZE), the x and y in `input_images` of each point of the frontal head.
        yaw: (N, 1, 1, 1), the estimated yaw, which is 0 or more.
        mirror_mask: (N, 1, GRID_SIZE, GRID_SIZE), the fraction of each pixel that comes from the other half.
        warp_strength: (N, 1, 1, 1), from 0 for returning the input to 1 for returning the warped face.
        background_colour: (N, 3, 1, 1).
    """

    input_images: Tensor
    inpainted_images: Tensor
    padding_mask: Tensor
    was_mirrored: Tensor
    flow: Tensor
    yaw: Tensor
    mirror_mask: Tensor
    warp_strength: Tensor
    background_colour: Tensor


def _inpaint_padding(images: Tensor, padding_mask: Tensor) -> Tensor:
    """Replace the padding with the nearest colours, so that the flow never samples black for skin.

    This is pull-push inpainting: the known pixels are averaged into a pyramid, and each level fills the next's gaps.
    """
    # The pixels next to the padding are partly black.
    border_width = max(1, images.shape[-1] // frame.DEFAULT_SIZE)
    known_mask = 1 - F.max_pool2d(padding_mask, 2 * border_width + 1, stride=1, padding=border_width)
    # Each level has three channels of colours multiplied by the fourth, the fraction of known pixels.
    pyramid = [resize_maps(torch.cat([images * known_mask, known_mask], 1), GRID_SIZE)]
    while pyramid[-1].shape[-1] > 1:
        pyramid.append(F.avg_pool2d(pyramid[-1], 2))
    colours = pyramid[-1][:, :3] / pyramid[-1][:, 3:].clamp(min=_MIN_KNOWN_FRACTION)
    for level in reversed(pyramid[:-1]):
        coarser_colours = resize_maps(colours, level.shape[-1])
        colours = (level[:, :3] + _COARSER_LEVEL_WEIGHT * coarser_colours) / (level[:, 3:] + _COARSER_LEVEL_WEIGHT)
    return torch.lerp(resize_maps(colours, images.shape[-1]), images, known_mask)


def _compute_colour_distance(first_colours: Tensor, second_colours: Tensor) -> Tensor:
    return (first_colours - second_colours).detach().square().sum(1, keepdim=True).sqrt()


def _blur_masked_colours(images: Tensor, mask: Tensor, kernel_size: int) -> Tensor:
    """Return four blurred channels: the colours multiplied by `mask`, and `mask` itself."""
    return apply_box_blur(torch.cat([images * mask, mask], 1), kernel_size)


class Warp3d(nn.Module):
    """Map faces at any pose to frontal faces. `WarpNet` reuses the steps of `forward`.

    Attributes:
        grid_coordinates: (1, 2, GRID_SIZE, GRID_SIZE), the x and y of each cell of the warp's grid.
    """

    grid_coordinates: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.head = MeanHead()
        grid_coordinates = self.head.points[:, :2].T.reshape(1, 2, GRID_SIZE, GRID_SIZE).clone()
        self.register_buffer("grid_coordinates", grid_coordinates, persistent=False)

    @property
    def grid_x(self) -> Tensor:
        """The x (1, 1, GRID_SIZE, GRID_SIZE) of each grid cell."""
        return self.grid_coordinates[:, :1]

    @property
    def grid_y(self) -> Tensor:
        """The y (1, 1, GRID_SIZE, GRID_SIZE) of each grid cell."""
        return self.grid_coordinates[:, 1:]

    def plan_warp(self, images: Tensor, pose: Tensor, landmarks: Tensor) -> WarpPlan:
        """Make each face right-facing, fit the head to it, and compute the masks of its warp.

        Args:
            images: The input faces.
            pose: (N, 2), their labelled pitch and yaw.
            landmarks: (N, 5, 2), their landmarks in pixels of `images`, with pixel centres on whole numbers.
        """
        frame_landmarks = (landmarks + 0.5) * (frame.DEFAULT_SIZE / images.shape[-1])
        has_landmarks = ((frame_landmarks - self.head.template).abs().amax((1, 2)) > _TEMPLATE_TOLERANCE).float()
        is_left_facing = pose[:, 1] < 0
        # Measured from the corner, x runs from 0 to 128, as pixel centres do in an image that is one pixel larger.
        mirrored_landmarks = frame.mirror_landmarks(frame_landmarks, frame.DEFAULT_SIZE + 1)
        right_facing_landmarks = torch.where(is_left_facing[:, None, None], mirrored_landmarks, frame_landmarks)
        right_facing_pose = torch.stack([pose[:, 0], pose[:, 1].abs()], 1)
        fit = self.head(right_facing_pose, right_facing_landmarks, has_landmarks)

        was_mirrored = is_left_facing.view(-1, 1, 1, 1)
        yaw = fit.yaw.view(-1, 1, 1, 1)
        input_images = torch.where(was_mirrored, images.flip(3), images)
        input_padding_mask = frame.compute_padding_mask(input_images.amax(1, keepdim=True) < _BLACK_THRESHOLD).float()
        inpainted_images = _inpaint_padding(input_images, input_padding_mask)
        return WarpPlan(
            input_images=input_images,
            inpainted_images=inpainted_images,
            padding_mask=self._compute_output_padding_mask(input_padding_mask),
            was_mirrored=was_mirrored,
            flow=fit.flow,
            yaw=yaw,
            mirror_mask=self._compute_mirror_mask(yaw),
            warp_strength=smoothstep(fit.angle_from_frontal.view(-1, 1, 1, 1), *_WARP_ANGLE_RANGE),
            background_colour=self._compute_background_colour(inpainted_images),
        )

    def _compute_output_padding_mask(self, input_padding_mask: Tensor) -> Tensor:
        """Return the input's padding made symmetric and kept off the head, or zeros if the crop is not tight."""
        outside_head_mask = smoothstep(self.head.outline_distance, *_PADDING_OUTLINE_RANGE)[None, None]
        symmetric_mask = input_padding_mask.maximum(input_padding_mask.flip(3))
        is_tight_crop = input_padding_mask.mean((2, 3), keepdim=True) > _MIN_TIGHT_CROP_PADDING
        return resize_maps(outside_head_mask, input_padding_mask.shape[-1]) * symmetric_mask * is_tight_crop

    def _compute_mirror_mask(self, yaw: Tensor) -> Tensor:
        seam_offset = torch.full_like(yaw, _INITIAL_SEAM_OFFSET)
        for pixels, yaw_range in _SEAM_MOVES:
            seam_offset = seam_offset - pixels * smoothstep(yaw, *yaw_range)
        half_width = _MIN_SEAM_HALF_WIDTH + _SEAM_WIDENING_RATE * seam_offset.clamp(max=_MAX_WIDENING_SEAM_OFFSET)
        beyond_seam_mask = smoothstep((self.grid_x - FRAME_CENTRE - seam_offset) / half_width, -1, 1)
        return beyond_seam_mask * smoothstep(yaw, *MIRROR_YAW_RANGE)

    def _compute_background_colour(self, images: Tensor) -> Tensor:
        ahead_mask = smoothstep(self.grid_x, *_BACKGROUND_X_RANGE)
        above_shoulders_mask = 1 - smoothstep(self.grid_y, *_SHOULDER_Y_RANGE)
        return compute_mean_colour(resize_maps(images, GRID_SIZE), ahead_mask * above_shoulders_mask)

    def compute_cheek_colour(self, frontal_faces: Tensor) -> Tensor:
        """Return the mean colour (N, 3, 1, 1) of the near cheek of `frontal_faces`."""
        is_cheek_column = (self.grid_x - _CHEEK_CENTRE_X).abs() < _CHEEK_HALF_WIDTH
        is_cheek_row = (self.grid_y - _CHEEK_CENTRE_Y).abs() < _CHEEK_HALF_HEIGHT
        return compute_mean_colour(resize_maps(frontal_faces, GRID_SIZE), (is_cheek_column & is_cheek_row).float())

    def _find_background_leaks(self, plan: WarpPlan, grid_faces: Tensor, cheek_colour: Tensor) -> Tensor:
        """Return the mask (N, 1, GRID_SIZE, GRID_SIZE) of the pixels of `grid_faces` that show the background."""
        grid_images = resize_maps(plan.inpainted_images, GRID_SIZE)
        background_by_row = grid_images[..., _BACKGROUND_GRID_COLUMNS].mean(3, keepdim=True)
        skin_distance = _compute_colour_distance(grid_faces, cheek_colour)
        background_distance = _compute_colour_distance(grid_faces, sample_at_flow(background_by_row, plan.flow))
        distance_ratio = background_distance / (skin_distance + _COLOUR_DISTANCE_EPSILON)
        colour_mask = smoothstep(distance_ratio, *_LEAK_COLOUR_RATIO_RANGE)

        outline_offset = self.grid_x - FRAME_CENTRE - _FAR_OUTLINE_OFFSET + _FAR_OUTLINE_PIXELS_PER_DEGREE * plan.yaw
        outline_mask = smoothstep(outline_offset, *_LEAK_OUTLINE_RANGE) * smoothstep(plan.yaw, *_LEAK_YAW_RANGE)
        forehead_and_chin_mask = smoothstep((self.grid_y - _FEATURE_CENTRE_Y).abs(), *_LEAK_ROW_DISTANCE_RANGE)
        profile_mask = smoothstep(plan.yaw, *_PROFILE_YAW_RANGE) * smoothstep(self.grid_x, *_PROFILE_LEAK_X_RANGE)
        leak_mask = colour_mask * outline_mask * forehead_and_chin_mask.maximum(profile_mask)
        # Dilate by one cell.
        return F.max_pool2d(leak_mask, 3, stride=1, padding=1)

    def warp_visible_part(self, plan: WarpPlan) -> Tensor:
        """Sample the faces at the plan's flow, and replace background that leaks in with the skin around it."""
        side = plan.inpainted_images.shape[-1]
        warped_faces = sample_at_flow(plan.inpainted_images, resize_maps(plan.flow, side))
        grid_faces = resize_maps(warped_faces, GRID_SIZE)
        cheek_colour = self.compute_cheek_colour(grid_faces)
        leak_mask = self._find_background_leaks(plan, grid_faces, cheek_colour)

        is_near_half = self.grid_x < _MAX_FILL_SOURCE_X
        is_inside_head = self.head.outline_distance < _MAX_FILL_SOURCE_OUTLINE_DISTANCE
        source_mask = (1 - leak_mask) * is_near_half * is_inside_head
        narrow_sums = _blur_masked_colours(grid_faces, source_mask, _NARROW_FILL_KERNEL_SIZE)
        wide_sums = _blur_masked_colours(grid_faces, source_mask, _WIDE_FILL_KERNEL_SIZE)
        cheek_sums = torch.cat([cheek_colour, torch.ones_like(cheek_colour[:, :1])], 1)
        sums = narrow_sums + _WIDE_FILL_WEIGHT * wide_sums + _CHEEK_FILL_WEIGHT * cheek_sums
        fill_colours = sums[:, :3] / sums[:, 3:]
        return torch.lerp(warped_faces, resize_maps(fill_colours, side), resize_maps(leak_mask, side))

    def finalize_faces(self, plan: WarpPlan, frontal_faces: Tensor) -> Tensor:
        """Restore the black padding of `frontal_faces`, keep nearly frontal inputs, and undo the mirroring."""
        padded_faces = frontal_faces - (frontal_faces + 1) * plan.padding_mask
        faces = torch.lerp(plan.input_images, padded_faces, plan.warp_strength)
        return torch.where(plan.was_mirrored, faces.flip(3), faces)

    @override
    def forward(self, images: Tensor, pose: Tensor, landmarks: Tensor) -> Tensor:
        side = images.shape[-1]
        plan = self.plan_warp(images, pose, landmarks)
        warped_faces = self.warp_visible_part(plan)
        faces = torch.lerp(warped_faces, warped_faces.flip(3), resize_maps(plan.mirror_mask, side))
        outside_head_mask = smoothstep(self.head.outline_distance, *_BACKGROUND_OUTLINE_RANGE)
        background_mask = outside_head_mask * smoothstep(plan.yaw, *MIRROR_YAW_RANGE)
        faces = torch.lerp(faces, plan.background_colour.expand_as(faces), resize_maps(background_mask, side))
        return self.finalize_faces(plan, faces)


def create_warp3d_frontalizer() -> Frontalizer:
    """Create the model `warp3d`."""
    return Frontalizer("warp3d", Warp3d(), trained_on=[], fingerprint=_FINGERPRINT, **INPUT_DECLARATION)
