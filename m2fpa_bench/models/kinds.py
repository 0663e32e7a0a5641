"""The built-in kinds of model, each of which validates and postprocesses its network's output.

All take their input from the crop frame, the square, aligned face image that `prepare` stores. Postprocessing has two
stages: `launch` runs on the network's device without waiting for it, and `finish` runs on the CPU, in numpy.

The property `input` is a model's declaration: the size, channel order, value range and crop that its network expects.
`needs` names the network's inputs besides the images, such as `pose`.
"""

import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, override

import numpy as np

from m2fpa_bench.core.errors import UserError, describe_exception, format_truncated_list, validate_choices
from m2fpa_bench.core.rotations import ANGLE_CONVENTIONS, AngleColumns, convert_to_m2fpa_angles
from m2fpa_bench.models.interface import CroppingModel, Model, NamedArrays, NonFiniteOutputError

# Avoids dividing an embedding of zeros by zero.
_MIN_EMBEDDING_NORM = 1e-30
# The order of a pose estimator's columns. Roll is optional.
_POSE_OUTPUT_NAMES = ("yaw", "pitch", "roll")
_POSE_COLUMN_COUNTS = {2, 3}
# An index, or a name that an exporter generated from one.
_UNNAMED_OUTPUT_PATTERN = r"(output)?_?\d+"
# How far a frontalizer's output may exceed its declared range, as a fraction of that range.
_MAX_OVERSHOOT = 0.25
# If no input pixel is brighter than this, on a scale of 0 to 255, a nearly black output is plausible.
_MAX_DARK_PIXEL_VALUE = 32


def normalize_embeddings(embeddings: np.ndarray, model_name: str) -> np.ndarray:
    """Scale the float32 rows of `embeddings` to an L2 norm of 1, in place, and return them. A row of zeros stays zero.

    Raises:
        NonFiniteOutputError: If a row holds NaN or infinity. The message names `model_name`.
    """
    norms = np.sqrt(np.einsum("nd,nd->n", embeddings, embeddings))[:, None]
    if not np.isfinite(norms).all():
        raise NonFiniteOutputError(
            f"{model_name} gave an embedding that is not finite. Check its weights and its range."
        )
    embeddings /= np.maximum(norms, _MIN_EMBEDDING_NORM)
    return embeddings


@dataclass(frozen=True)
class Recognizer(CroppingModel):
    """A face recognition model. Its output is (N, D) embeddings, normalized to length 1.

    Attributes:
        mirror: Whether the embedding of the mirror image is added before the normalization.
    """

    KIND: ClassVar[str] = "recognizer"
    STORED_OUTPUT_FORM: ClassVar[str] = "embeddings"

    mirror: bool = field(default=False, kw_only=True)

    @property
    @override
    def input(self) -> dict[str, Any]:
        return super().input | {"mirror": self.mirror}

    @override
    def launch(self, run_network: Callable[..., Any], images: Any, frames: Any, preprocessor: Any) -> NamedArrays:
        output = run_network()
        embeddings = self._reshape_to_vectors(output, images)
        if embeddings.shape[1] == 1:
            raise UserError(f"{self.name} returned the shape {tuple(output.shape)}, not one vector for each image.")
        if self.mirror:
            embeddings = embeddings + self._reshape_to_vectors(run_network(mirrored=True), images)
        return {"values": embeddings}

    @override
    def finish(self, launched: NamedArrays) -> np.ndarray:
        return normalize_embeddings(super().finish(launched), self.name)


def _find_angle_outputs(outputs: Mapping[Any, Any], angle: str) -> list[Any]:
    """Return the output names that contain `angle`, or its initial as a word, such as `pred_yaw` and `fc_y`."""
    pattern = f"{angle}|(?:^|_){angle[0]}(?:_|$)"
    return [name for name in outputs if re.search(pattern, str(name).lower())]


@dataclass(frozen=True)
class PoseEstimator(CroppingModel):
    """A head pose estimator.

    The network returns yaw, pitch and optionally roll in degrees: as columns in that order, or as separate outputs with
    those names. The model's output is (N, 3), with the columns pitch, yaw and roll in M2FPA's convention: pitch and
    yaw are the camera's direction as seen from the head, and roll is the image's clockwise rotation, or 0 if the
    network returns none and its convention is `m2fpa`.

    Attributes:
        crop: As in `CroppingModel`, but the default is the whole frame.
        angles: The network's convention: `m2fpa`, or `aflw` for the Euler angles of Hopenet and most other estimators.
    """

    KIND: ClassVar[str] = "pose estimator"
    STORED_OUTPUT_FORM: ClassVar[str] = "predictions"

    crop: str = field(default="frame", kw_only=True)
    angles: str = field(default="m2fpa", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if "pose" in self.needs:
            raise UserError(f"{self.name} estimates the pose, so it cannot be given it. Remove pose from its needs.")
        validate_choices([self.angles], ANGLE_CONVENTIONS, f"{self.name}: unknown angles")

    @property
    @override
    def input(self) -> dict[str, Any]:
        declaration = super().input
        if self.angles != "m2fpa":
            declaration["angles"] = self.angles
        return declaration

    @override
    def select_output(self, outputs: Mapping[Any, Any], images: Any) -> Any:
        """Also accept one output for each angle. They are stacked by their names, or in order if they have none."""
        column_counts = {name: int(np.prod(output.shape[1:])) for name, output in outputs.items()}
        if self.output is not None or _POSE_COLUMN_COUNTS & set(column_counts.values()):
            return super().select_output(outputs, images)

        yaw_names = _find_angle_outputs(outputs, "yaw")
        pitch_names = _find_angle_outputs(outputs, "pitch")
        roll_names = _find_angle_outputs(outputs, "roll")
        is_unambiguous = len(yaw_names) == 1 and len(pitch_names) == 1 and len(roll_names) <= 1
        names = [*yaw_names, *pitch_names, *roll_names] if is_unambiguous else list(outputs)
        if max(column_counts[name] for name in names) > 1:
            raise UserError(f"{self.name} returned scores over bins of each angle. Make the network return degrees.")
        has_no_names = all(re.fullmatch(_UNNAMED_OUTPUT_PATTERN, str(name)) for name in names)
        if not (yaw_names and pitch_names) and not has_no_names:
            raise UserError(
                f"{self.name} returned the outputs {format_truncated_list(outputs)}. Call them yaw, pitch and roll."
            )
        # This module must not import torch. If the outputs are tensors, it is already loaded.
        stack = np.stack if isinstance(outputs[names[0]], np.ndarray) else sys.modules["torch"].stack
        return stack([outputs[name].reshape(-1) for name in names], 1)

    @override
    def finish(self, launched: NamedArrays) -> np.ndarray:
        values = launched["values"]
        if values.shape[1] not in _POSE_COLUMN_COUNTS:
            raise UserError(f"{self.name} returned {values.shape[1]} values an image. Return yaw, pitch and roll.")
        columns = dict(zip(_POSE_OUTPUT_NAMES, values.T, strict=False))
        columns.setdefault("roll", np.zeros(len(values)))
        return convert_to_m2fpa_angles(np.column_stack(AngleColumns(**columns)), self.angles).astype(np.float32)


@dataclass(frozen=True)
class Frontalizer(Model):
    """A model that generates a frontal view of a face.

    The network maps the whole crop frame to an image of the same size, channels and range. The model's output is uint8
    RGB frames, (N, side, side, 3).

    Attributes:
        mean_face: The mean of the real frontal images that it was trained to generate, as uint8 RGB. Its error is a
            baseline that a trained model should beat.
        any_size: Whether the network accepts frames of any size, so that they are not resized to `size`.
        check: An optional precondition, for a model that cannot process every face. It gets uint8 RGB frames, and the
            inputs in `needs` without preprocessing. For each frame it returns the reason for a failure, or an empty
            string. The network gets only the frames that pass.
    """

    KIND: ClassVar[str] = "frontalizer"
    STORED_OUTPUT_FORM: ClassVar[str] = "folder"

    mean_face: Any = field(default=None, kw_only=True, repr=False, compare=False)
    any_size: bool = field(default=False, kw_only=True)
    check: Callable[..., Sequence[str]] | None = field(default=None, kw_only=True, repr=False, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.size, int):
            raise UserError(
                f"{self.name}: a frontalizer reads and writes the square frame, so its size is one number, "
                f"not {self.size}."
            )

    @property
    @override
    def input(self) -> dict[str, Any]:
        declaration = super().input
        if self.any_size:
            declaration["any_size"] = True
        return declaration

    def find_failure_reasons(self, frames: np.ndarray, extras: NamedArrays) -> list[str]:
        """Run `check`, and return for each frame why it cannot be frontalized, or an empty string.

        Args:
            frames: uint8 RGB crop frames, (N, side, side, 3).
            extras: Holds at least the inputs in `needs`, each with N rows.
        """
        if self.check is None:
            return [""] * len(frames)
        try:
            reasons = self.check(frames, **{name: extras[name] for name in self.needs})
        except Exception as error:  # A user's code can raise anything.
            raise UserError(f"The check of {self.name} failed: {describe_exception(error)}") from error
        if np.shape(reasons) != (len(frames),) or not all(isinstance(reason, str | None) for reason in reasons):
            raise UserError(f"The check of {self.name} must return a reason, or an empty string, for each frame.")
        return [reason or "" for reason in reasons]

    @override
    def has_expected_shape(self, output: Any, images: Any) -> bool:
        return tuple(output.shape) == tuple(images.shape)

    @override
    def launch(self, run_network: Callable[..., Any], images: Any, frames: Any, preprocessor: Any) -> NamedArrays:
        output = run_network()
        if not self.has_expected_shape(output, images):
            raise UserError(
                f"{self.name} returned the shape {tuple(output.shape)}, not its input's {tuple(images.shape)}."
            )
        output = preprocessor.invert_standardization(output)
        # Comparing the extremes here would wait for the device, so `finish` does it.
        return {
            "output_min": output.min(),
            "output_max": output.max(),
            "input_max": frames.max(),
            "values": preprocessor.to_uint8_frames(output),
        }

    @override
    def finish(self, launched: NamedArrays) -> Any:
        """Validate the output's range, and return the frames, or None if the caller left them on the device."""
        black, white = self.range
        output_min = float(launched["output_min"])
        output_max = float(launched["output_max"])
        margin = _MAX_OVERSHOOT * (white - black)
        is_within_range = black - margin <= output_min <= output_max <= white + margin
        # An output from 0 or -1 to 1 also lies within a declared range of 0 to 255, and would silently be black.
        has_unit_scale = 0 < output_max - output_min <= 2 and output_max <= 1
        is_wrongly_scaled = white >= 255 and has_unit_scale and launched["input_max"] > _MAX_DARK_PIXEL_VALUE
        if is_wrongly_scaled or not is_within_range:
            error_class = UserError if np.isfinite([output_min, output_max]).all() else NonFiniteOutputError
            raise error_class(
                f"{self.name} declares the range {black:g} to {white:g}, and returned {output_min:.3g} to "
                f"{output_max:.3g}."
            )
        return launched.get("values")


MODEL_KINDS: dict[str, type[Model]] = {kind.KIND: kind for kind in (Recognizer, Frontalizer, PoseEstimator)}
