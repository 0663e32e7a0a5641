"""The network of `warp3d-net`: the warp of `warp.py`, with a learned correction of its flow and a bounded retouching.

Three bounds limit what it can generate:

- The far half of a turned face is the mirror image of the near half, so the output cannot remain a profile.
- The flow moves by at most `MAX_FLOW_SHIFT` pixels.
- Each pixel stays close to a colour of the input or of its cheek, so the network cannot draw a training subject.

Images are (N, 3, side, side) from -1 to 1, at any side. Faces are right-facing, so the far half is the image's right,
and the seam is the line beyond which it is mirrored. Positions are pixels of the 128-pixel crop frame, and angles are
degrees. A constant that ends in `_RANGE` has the values at which a weight is 0 and 1.

The crop frame is the aligned square image that `prepare` stores. Right-facing means that the nose points to the image's
right. The flow has, for each frontal pixel, the x and y at which the input is sampled, on a grid of `GRID_SIZE` cells a
side. A `WarpPlan` holds the uncorrected flow, the estimated yaw and the `mirror_mask`, which is 1 beyond the seam.
`standard_images` are the inputs at 128 pixels. The retouching is a last change of each pixel's brightness, and the
facial features are the eyes, nose and mouth.
"""

from typing import NamedTuple, override

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from m2fpa_bench.core import frame

from .operations import FRAME_CENTRE, GRID_SIZE, compute_mean_colour, resize_maps, sample_at_flow, smoothstep
from .unet import UNet
from .warp import FAR_EYE_YAW_RANGE, MIRROR_YAW_RANGE, Warp3d, WarpPlan

# The name of the entry point that builds this network from a checkpoint.
ARCHITECTURE = "warp3d-net"
MAX_FLOW_SHIFT = 12
# The logarithm of the largest factor on the brightness of the facial features.
MAX_LOG_GAIN = 0.4
# The largest change of a pixel's value by the retouching.
MAX_RETOUCH = 0.2

# The channels that `_predict_corrections` and `_predict_retouch_logits` concatenate, and those of `_Corrections`.
_FLOW_INPUT_CHANNELS = 16
_RETOUCH_INPUT_CHANNELS = 28
_CORRECTION_CHANNELS = 7
# The retouching network works at half the side, with each 2x2 block of pixels moved into channels.
_PIXEL_SHUFFLE_FACTOR = 2

# Divisors that bring the networks' inputs to about -1 to 1.
_YAW_INPUT_SCALE = 45
_FLOW_INPUT_SCALE = 32
# The flow can stop short of the face's outline. A second sample, this much further right, shows where the outline lies.
_LOOKAHEAD_PIXELS = 6

# Divisors of the logits inside a tanh, which slow its saturation.
_SHIFT_LOGIT_SCALE = 3
_GAIN_LOGIT_SCALE = 2
# The fractions of `MAX_FLOW_SHIFT` that are allowed. In x it is small near the midline and whole on the near cheek:
# otherwise the network slides the middle of the face toward the profile's outline, which a recognizer rewards.
_MIDLINE_X_SHIFT_FRACTION = 0.25
_X_SHIFT_DISTANCE_RANGE = (14, 40)
_Y_SHIFT_FRACTION = 0.7

# The ellipse around the facial features. Outside it, larger changes are allowed.
_FEATURE_CENTRE_Y = 74
_FEATURE_RADIUS_X = 38
_FEATURE_RADIUS_Y = 42
_FEATURE_RADIUS_RANGE = (0.9, 1.1)

# The attention over the input's pixels starts with a preference for the right, ahead of the face.
_ATTENTION_PRIOR_PIXELS = 8
# The background mask's logit starts as the distance from the head's outline, shifted and clamped.
_BACKGROUND_OUTLINE_MARGIN = 2
_BACKGROUND_PRIOR_LIMITS = (-7, 4)
_BACKGROUND_LOGIT_GAIN = 3

# The distance from the midline, over which the seam becomes adjustable.
_ADJUSTABLE_SEAM_RANGE = (0, 8)
_SEAM_LOGIT_GAIN = 2
# The seam's logit starts at minus this where the warp does not mirror, and at plus this where it does.
_SEAM_PRIOR_LOGIT = 2

# The cheek's colour may cover the middle of a profile: within this distance of the midline, from these yaws on.
_COVER_DISTANCE_RANGE = (18, 10)
_COVER_YAW_RANGE = (32, 44)
_COVER_LOGIT_GAIN = 2
_COVER_LOGIT_BIAS = -1


class _Corrections(NamedTuple):
    """The flow network's unbounded outputs, each (N, channels, GRID_SIZE, GRID_SIZE). Zeros mean no correction.

    Attributes:
        shift: The x and y shift of the flow.
        gain: The change of brightness.
        seam: The change of the mirror mask.
        outer_gain: A further change of brightness, outside the facial features.
        background_mask: The change of where the background is drawn.
        background_attention: The weights of the input's pixels in the background's colour.
    """

    shift: Tensor
    gain: Tensor
    seam: Tensor
    outer_gain: Tensor
    background_mask: Tensor
    background_attention: Tensor


class WarpNetOutputs(NamedTuple):
    """The frontal faces, and the intermediate values that the training losses read.

    Attributes:
        faces: The frontal faces.
        unretouched_faces: The frontal faces before the retouching.
        flow_shift: (N, 2, GRID_SIZE, GRID_SIZE), the correction of the flow.
        retouch: (N, 1, 128, 128), the change of brightness that was added last.
        padding_mask: (N, 1, side, side), where the faces were made black, as beyond a photograph's edge.
    """

    faces: Tensor
    unretouched_faces: Tensor
    flow_shift: Tensor
    retouch: Tensor
    padding_mask: Tensor


def _upsample_to_grid(maps: Tensor) -> Tensor:
    """Upsample by repeated doubling, since one large bilinear step would leave creases."""
    while maps.shape[-1] < GRID_SIZE:
        maps = resize_maps(maps, 2 * maps.shape[-1])
    return maps


class WarpNet(nn.Module):
    """Map faces at any pose to frontal faces. Its two U-Nets, `flow` and `retouch`, see the faces at 128 pixels.

    Args:
        covers: Whether it may paint the cheek's colour over the middle of a profile, where the warp samples the face's
            outline. This needs a larger `retouch` network.
    """

    def __init__(self, covers: bool = False) -> None:
        super().__init__()
        self.warp = Warp3d()
        self.covers = covers
        self.flow = UNet(
            _FLOW_INPUT_CHANNELS, (16, 32, 64, 96, 128), upsampling_count=3, out_channels=_CORRECTION_CHANNELS
        )
        channels_per_map = _PIXEL_SHUFFLE_FACTOR**2
        if covers:
            self.retouch = UNet(
                _RETOUCH_INPUT_CHANNELS, (32, 48, 64), upsampling_count=2, out_channels=2 * channels_per_map
            )
        else:
            self.retouch = UNet(_RETOUCH_INPUT_CHANNELS, (32, 48), upsampling_count=1, out_channels=channels_per_map)

    def _create_context_maps(self, plan: WarpPlan) -> list[Tensor]:
        """Return four channels on the grid that both networks get: x and y, the yaw, and the mirror mask."""
        coordinates = self.warp.grid_coordinates.expand_as(plan.flow) / FRAME_CENTRE - 1
        yaw_map = (plan.yaw / _YAW_INPUT_SCALE - 1).expand_as(plan.mirror_mask)
        return [coordinates, yaw_map, plan.mirror_mask]

    def _predict_corrections(self, plan: WarpPlan, standard_images: Tensor) -> _Corrections:
        warped_faces = sample_at_flow(standard_images, plan.flow)
        lookahead = torch.cat([torch.full_like(plan.yaw, _LOOKAHEAD_PIXELS), torch.zeros_like(plan.yaw)], 1)
        inputs = [
            warped_faces,
            sample_at_flow(standard_images, plan.flow + lookahead),
            resize_maps(standard_images, GRID_SIZE),
            (warped_faces - plan.background_colour).abs().mean(1, keepdim=True),
            (plan.flow - self.warp.grid_coordinates) / _FLOW_INPUT_SCALE,
            *self._create_context_maps(plan),
        ]
        outputs = self.flow(torch.cat(inputs, 1))
        # The shift and the gain are kept smooth, by halving their resolution first.
        smooth_outputs = _upsample_to_grid(F.avg_pool2d(outputs[:, :3], 2))
        detailed_outputs = resize_maps(outputs[:, 3:], GRID_SIZE)
        return _Corrections(
            shift=smooth_outputs[:, :2],
            gain=smooth_outputs[:, 2:],
            seam=detailed_outputs[:, :1],
            outer_gain=detailed_outputs[:, 1:2],
            background_mask=detailed_outputs[:, 2:3],
            background_attention=detailed_outputs[:, 3:],
        )

    def _compute_flow_shift(self, corrections: _Corrections) -> Tensor:
        near_cheek_mask = smoothstep(FRAME_CENTRE - self.warp.grid_x, *_X_SHIFT_DISTANCE_RANGE)
        x_fraction = _MIDLINE_X_SHIFT_FRACTION + (1 - _MIDLINE_X_SHIFT_FRACTION) * near_cheek_mask
        y_fraction = torch.full_like(x_fraction, _Y_SHIFT_FRACTION)
        max_shift = MAX_FLOW_SHIFT * torch.cat([x_fraction, y_fraction], 1)
        return max_shift * torch.tanh(corrections.shift / _SHIFT_LOGIT_SCALE)

    def _compute_outer_mask(self) -> Tensor:
        """Return the mask on the grid that is 0 over the facial features, and 1 outside them."""
        normalized_x = (self.warp.grid_x - FRAME_CENTRE) / _FEATURE_RADIUS_X
        normalized_y = (self.warp.grid_y - _FEATURE_CENTRE_Y) / _FEATURE_RADIUS_Y
        return smoothstep((normalized_x**2 + normalized_y**2).sqrt(), *_FEATURE_RADIUS_RANGE)

    def _adjust_brightness(self, faces: Tensor, corrections: _Corrections, outer_mask: Tensor) -> Tensor:
        # Outside the features, the light may change enough to shade what the head would hide.
        log_gain = MAX_LOG_GAIN * torch.tanh(corrections.gain / _GAIN_LOGIT_SCALE)
        log_gain = log_gain + outer_mask * torch.tanh(corrections.outer_gain / _GAIN_LOGIT_SCALE)
        return (faces + 1) * resize_maps(log_gain.exp(), faces.shape[-1]) - 1

    def _draw_background(
        self, faces: Tensor, standard_images: Tensor, corrections: _Corrections, outer_mask: Tensor
    ) -> Tensor:
        """Draw one colour around the head. It is a mean of the input's own pixels, and never covers the features."""
        side = faces.shape[-1]
        attention_logits = corrections.background_attention + self.warp.grid_x / _ATTENTION_PRIOR_PIXELS
        attention = attention_logits.flatten(2).softmax(2).view_as(attention_logits)
        background_colour = compute_mean_colour(resize_maps(standard_images, GRID_SIZE), attention)
        prior_logits = (self.warp.head.outline_distance - _BACKGROUND_OUTLINE_MARGIN).clamp(*_BACKGROUND_PRIOR_LIMITS)
        mask_logits = _BACKGROUND_LOGIT_GAIN * corrections.background_mask + prior_logits
        background_mask = resize_maps(mask_logits, side).sigmoid() * resize_maps(outer_mask, side)
        return torch.lerp(faces, background_colour.expand_as(faces), background_mask)

    def _mirror_far_half(self, faces: Tensor, plan: WarpPlan, corrections: _Corrections) -> Tensor:
        # The seam may move within the far half, until the head has turned so far that all of that half is mirrored.
        adjustable_mask = (
            smoothstep(self.warp.grid_x - FRAME_CENTRE, *_ADJUSTABLE_SEAM_RANGE)
            * (1 - smoothstep(plan.yaw, *FAR_EYE_YAW_RANGE))
            * smoothstep(plan.yaw, *MIRROR_YAW_RANGE)
        )
        seam_logits = _SEAM_LOGIT_GAIN * corrections.seam + 2 * _SEAM_PRIOR_LOGIT * plan.mirror_mask - _SEAM_PRIOR_LOGIT
        mirror_mask = torch.lerp(plan.mirror_mask, torch.sigmoid(seam_logits), adjustable_mask)
        return torch.lerp(faces, faces.flip(3), resize_maps(mirror_mask, faces.shape[-1]))

    def _warp_with_corrections(self, plan: WarpPlan, standard_images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the frontal faces before the retouching, and the shift of the flow."""
        corrections = self._predict_corrections(plan, standard_images)
        flow_shift = self._compute_flow_shift(corrections)
        faces = self.warp.warp_visible_part(plan._replace(flow=plan.flow + flow_shift))
        outer_mask = self._compute_outer_mask()
        faces = self._adjust_brightness(faces, corrections, outer_mask)
        faces = self._draw_background(faces, standard_images, corrections, outer_mask)
        return self._mirror_far_half(faces, plan, corrections), flow_shift

    def _predict_retouch_logits(
        self, plan: WarpPlan, standard_images: Tensor, warped_faces: Tensor, flow_shift: Tensor
    ) -> Tensor:
        """Return (N, C, 128, 128): the logits of the retouching and, if `covers` is set, of the cheek colour's mask."""
        unmirrored_faces = sample_at_flow(
            standard_images, resize_maps(plan.flow + flow_shift.detach(), frame.DEFAULT_SIZE)
        )
        inputs = [
            F.pixel_unshuffle(resize_maps(warped_faces, frame.DEFAULT_SIZE), _PIXEL_SHUFFLE_FACTOR),
            F.pixel_unshuffle(unmirrored_faces, _PIXEL_SHUFFLE_FACTOR),
            *self._create_context_maps(plan),
        ]
        logits = F.pixel_shuffle(self.retouch(torch.cat(inputs, 1)), _PIXEL_SHUFFLE_FACTOR)
        # Where a pixel is a copy of its mirror pixel, both get the mean of their logits.
        symmetric_mask = resize_maps(plan.mirror_mask + plan.mirror_mask.flip(3), frame.DEFAULT_SIZE).clamp(max=1)
        return torch.lerp(logits, logits.flip(3), symmetric_mask / 2)

    def _paint_cheek_colour(self, faces: Tensor, plan: WarpPlan, cover_logits: Tensor) -> Tensor:
        midline_mask = smoothstep((self.warp.grid_x - FRAME_CENTRE).abs(), *_COVER_DISTANCE_RANGE)
        allowed_mask = resize_maps(midline_mask * smoothstep(plan.yaw, *_COVER_YAW_RANGE), frame.DEFAULT_SIZE)
        cover_mask = allowed_mask * (_COVER_LOGIT_GAIN * cover_logits + _COVER_LOGIT_BIAS).sigmoid()
        cheek_colour = self.warp.compute_cheek_colour(faces).detach()
        return torch.lerp(faces, cheek_colour.expand_as(faces), resize_maps(cover_mask, faces.shape[-1]))

    def compute_outputs(self, images: Tensor, pose: Tensor, landmarks: Tensor) -> WarpNetOutputs:
        """Return the frontal faces with the intermediate values of training.

        Args:
            images: The input faces.
            pose: (N, 2), their labelled pitch and yaw.
            landmarks: (N, 5, 2), their landmarks in pixels of `images`.
        """
        # Coordinates need float32.
        with torch.autocast("cuda" if images.is_cuda else "cpu", enabled=False):
            plan = self.warp.plan_warp(images, pose, landmarks)
        standard_images = resize_maps(plan.inpainted_images, frame.DEFAULT_SIZE)
        warped_faces, flow_shift = self._warp_with_corrections(plan, standard_images)
        retouch_logits = self._predict_retouch_logits(plan, standard_images, warped_faces, flow_shift)
        if self.covers:
            warped_faces = self._paint_cheek_colour(warped_faces, plan, retouch_logits[:, 1:])
        # The retouching changes brightness only. Given colours, it paints streaks that a recognizer rewards.
        retouch = MAX_RETOUCH * torch.tanh(retouch_logits[:, :1])
        retouched_faces = (warped_faces + resize_maps(retouch, images.shape[-1])).clamp(-1, 1)
        return WarpNetOutputs(
            faces=self.warp.finalize_faces(plan, retouched_faces),
            unretouched_faces=self.warp.finalize_faces(plan, warped_faces),
            flow_shift=flow_shift,
            retouch=retouch,
            padding_mask=plan.padding_mask,
        )

    @override
    def forward(self, images: Tensor, pose: Tensor, landmarks: Tensor) -> Tensor:
        return self.compute_outputs(images, pose, landmarks).faces
