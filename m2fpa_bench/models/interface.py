"""The base classes of all models.

A model is a network together with its declaration: the size, channel order and value range of the input that it
expects. Each subclass is a kind of model, which defines how the network's output is validated and postprocessed.

Every model gets its input from the crop frame: the square, aligned face image that `prepare` stores. A window is the
rectangle of that frame that a model sees.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol, override

import numpy as np

from m2fpa_bench.core import limits
from m2fpa_bench.core.errors import UserError, format_truncated_list
from m2fpa_bench.models.windows import CROP_WINDOWS, Window, compute_template_window

CHANNEL_ORDERS = ("rgb", "bgr", "grey")
# The inputs that a network may request in addition to its images.
EXTRA_INPUT_NAMES = ("pose", "landmarks", "target_pose")
# The entry points of this group are the network constructors that a checkpoint may name.
ARCHITECTURE_ENTRY_POINT_GROUP = "m2fpa_bench.architectures"
# Numpy arrays or torch tensors, by name.
NamedArrays = dict[str, Any]

_MIN_INPUT_SIDE = 16
# The bound on the magnitude of a declared range, mean or standard deviation.
_MAX_DECLARED_VALUE = 1e6
_MAX_SUGGESTED_OUTPUT_COUNT = 8


class Network(Protocol):
    """A callable that computes a model's raw output."""

    def __call__(self, images: Any, /) -> Any:
        """Process a float32 batch (N, C, height, width): a tensor for a `torch.nn.Module`, and else a numpy array."""


class NonFiniteOutputError(UserError):
    """A model's output holds NaN or infinity. If it ran in reduced precision, float32 may still succeed."""


def _is_batch_of_vectors(output: Any) -> bool:
    """Return whether `output` is (N, D), optionally with further axes of length 1."""
    return len(output.shape) >= 2 and all(length == 1 for length in output.shape[2:])


def validate_training_subjects(model_name: str, subjects: Sequence[str] | None) -> None:
    """Raise a UserError unless each of `subjects` has the form `dataset/id`.

    An id without its dataset would never match a test subject, and so would hide a leak of test data into training.
    """
    for subject in subjects or ():
        if "/" not in subject:
            raise UserError(f"{model_name}: write training subjects as dataset/id, like m2fpa/0001, not {subject!r}.")


@dataclass(frozen=True)
class Model:
    """A network, the declaration of its input, and the record of its training.

    Attributes:
        name: The name in results and messages.
        network: The callable that computes the output.
        size: The input's side in pixels, or its (height, width).
        channels: One of `CHANNEL_ORDERS`.
        range: The input values of black and of white.
        mean: Subtracted from the input after it is scaled to `range`. One value for each channel, or one for all.
        std: The input is then divided by this. One value for each channel, or one for all.
        needs: The keyword arguments that the network also gets. `pose` is (N, 2), pitch and yaw in degrees.
            `landmarks` is (N, 5, 2), in pixels of the input. `target_pose` is the pitch and yaw to generate, for a
            frontalizer that can turn a face to any pose.
        output: The index or name of the output to use, if the network has several and their shapes do not decide.
        trained_on: The training subjects as `dataset/id`, or None if they are unknown.
        trained_photos: The 64-bit hashes of the training photographs, which match only exact copies.
        trained_signatures: Their perceptual hashes, which also match re-encoded copies (see `store.signatures`).
        training: What a checkpoint records about its training run.
        fingerprint: The key under which outputs are cached. It must change whenever the network's behaviour does.
            Without one, nothing is cached.
        code: The hash of the user's source code behind the network, which loading fills in.
        batch: The fixed batch size of a network that accepts no other, or None.
        seed: The seed of a network that draws random numbers.
        backends: The optimizations that the network opts in to: `ncnn`, `opencv`, `half` (reduced precision) and
            `triton` (the fused Triton kernel).
        caveat: A sentence that accompanies every table of the model's results.
    """

    # The name of the kind, in checkpoints and messages.
    KIND: ClassVar[str] = "model"
    # The `ModelSpec.form` in which outputs that another framework computed can replace a model of this kind:
    # `embeddings`, `predictions` (a table of poses) or `folder` (a directory of images).
    STORED_OUTPUT_FORM: ClassVar[str] = ""

    name: str
    network: Network = field(repr=False)
    size: Any = field(kw_only=True)
    channels: str = field(kw_only=True)
    range: tuple[float, float] = field(kw_only=True)
    mean: Sequence[float] | None = field(default=None, kw_only=True)
    std: Sequence[float] | None = field(default=None, kw_only=True)
    needs: Sequence[str] = field(default=(), kw_only=True)
    output: int | str | None = field(default=None, kw_only=True)
    trained_on: Sequence[str] | None = field(default=None, kw_only=True, repr=False)
    trained_photos: np.ndarray | None = field(default=None, kw_only=True, repr=False, compare=False)
    trained_signatures: np.ndarray | None = field(default=None, kw_only=True, repr=False, compare=False)
    training: Mapping[str, Any] | None = field(default=None, kw_only=True, repr=False)
    fingerprint: str | None = field(default=None, kw_only=True)
    code: str | None = field(default=None, kw_only=True, repr=False)
    batch: int | None = field(default=None, kw_only=True)
    seed: int = field(default=0, kw_only=True, repr=False)
    backends: Collection[str] = field(default=(), kw_only=True, repr=False)
    caveat: str = field(default="", kw_only=True, repr=False)

    def __post_init__(self) -> None:
        self._validate_size()
        # A square size is stored as one number, so that equal declarations compare equal.
        height, width = self.shape
        object.__setattr__(self, "size", height if height == width else (height, width))
        if self.channels not in CHANNEL_ORDERS:
            raise UserError(f"{self.name}: channels must be one of {', '.join(CHANNEL_ORDERS)}, not {self.channels!r}.")
        if len(self.range) != 2 or not -_MAX_DECLARED_VALUE < self.range[0] < self.range[1] < _MAX_DECLARED_VALUE:
            raise UserError(
                f"{self.name}: the range must give the values of black and white, like -1:1 or 0:255, not {self.range}."
            )
        self._validate_channel_values("mean", self.mean, lower_bound=-_MAX_DECLARED_VALUE)
        self._validate_channel_values("std", self.std, lower_bound=0)
        if not set(self.needs) <= set(EXTRA_INPUT_NAMES):
            raise UserError(f"{self.name}: a model may need {', '.join(EXTRA_INPUT_NAMES)}, not {self.needs!r}.")
        validate_training_subjects(self.name, self.trained_on)

    def _validate_size(self) -> None:
        has_valid_sides = all(
            isinstance(side, int) and _MIN_INPUT_SIDE <= side <= limits.MAX_MODEL_INPUT_SIZE for side in self.shape
        )
        if len(self.shape) != 2 or not has_valid_sides:
            raise UserError(
                f"{self.name}: the size must be from {_MIN_INPUT_SIDE} to {limits.MAX_MODEL_INPUT_SIZE} pixels, "
                f"not {self.size}."
            )

    def _validate_channel_values(self, parameter: str, values: Sequence[float] | None, lower_bound: float) -> None:
        if values is None:
            return
        has_valid_length = len(values) in (1, self.channel_count)
        if not has_valid_length or not all(lower_bound < value < _MAX_DECLARED_VALUE for value in values):
            raise UserError(
                f"{self.name}: give the {parameter} of each of its {self.channel_count} channels, or one for all, "
                f"between {lower_bound:,.0f} and {_MAX_DECLARED_VALUE:,.0f}. Got {values}."
            )

    @property
    def shape(self) -> tuple[int, ...]:
        """The input's (height, width), in pixels."""
        return tuple(self.size) if isinstance(self.size, tuple | list) else (self.size, self.size)

    @property
    def held_out(self) -> Sequence[str]:
        """The subjects of `trained_on` that the training run used only for validation."""
        return (self.training or {}).get("held_out", ())

    @property
    def channel_count(self) -> int:
        """The number of input channels."""
        return 1 if self.channels == "grey" else 3

    @property
    def window(self) -> Window:
        """The part of the crop frame that the model sees."""
        return CROP_WINDOWS["frame"]

    @property
    def input(self) -> dict[str, Any]:
        """The declaration in JSON types, as checkpoints and results store it. Its keys are constructor arguments."""
        declaration: dict[str, Any] = {
            "size": self.size if isinstance(self.size, int) else list(self.size),
            "channels": self.channels,
            "range": [float(value) for value in self.range],
        }
        if self.mean is not None:
            declaration["mean"] = [float(value) for value in self.mean]
        if self.std is not None:
            declaration["std"] = [float(value) for value in self.std]
        if self.needs:
            declaration["needs"] = list(self.needs)
        if self.output is not None:
            declaration["output"] = self.output
        return declaration

    def has_expected_shape(self, output: Any, images: Any) -> bool:
        """Return whether `output` could be this kind's result for `images`.

        By default that is (N, D) with D > 1, which selects the embeddings from a result such as (embeddings, norms).
        """
        return _is_batch_of_vectors(output) and output.shape[1] > 1

    def select_output(self, outputs: Mapping[Any, Any], images: Any) -> Any:
        """Return the declared one of a network's several outputs, or else the only one with the expected shape.

        Args:
            outputs: Arrays or tensors, keyed by name, or by index if the network returned a sequence.
            images: The network's input.
        """
        if self.output is None:
            candidate_names = [name for name, output in outputs.items() if self.has_expected_shape(output, images)]
        else:
            name_by_index: dict[Any, Any] = dict(enumerate(outputs))
            declared_name = name_by_index.get(self.output, self.output)
            candidate_names = [declared_name] if declared_name in outputs else []
        if len(candidate_names) != 1:
            shapes = format_truncated_list(f"{name} {tuple(output.shape)}" for name, output in outputs.items())
            suggested_names = list(candidate_names or outputs)[:_MAX_SUGGESTED_OUTPUT_COUNT]
            suggestions = " or ".join(f"output={name}" for name in suggested_names)
            raise UserError(f"{self.name} returned several outputs ({shapes}). Say which to use: {suggestions}.")
        return outputs[candidate_names[0]]

    def _reshape_to_vectors(self, output: Any, images: Any) -> Any:
        """Return `output` as (N, D). Raise a UserError unless it holds one scalar or vector for each image."""
        has_row_per_image = tuple(output.shape[:1]) == (len(images),)
        if not has_row_per_image or not (len(output.shape) == 1 or _is_batch_of_vectors(output)):
            raise UserError(
                f"{self.name} returned the shape {tuple(output.shape)} for {len(images)} images, not one vector each."
            )
        return output.reshape(len(images), -1)

    def launch(self, run_network: Callable[..., Any], images: Any, frames: Any, preprocessor: Any) -> NamedArrays:
        """Run the network, and the part of the postprocessing that stays on its device. Never wait for the device.

        Args:
            run_network: Returns the network's output for `images`, or with `mirrored=True` for their mirror images.
            images: The preprocessed input, (N, C, height, width).
            frames: The uint8 RGB crop frames that `images` were made from, (N, side, side, 3).
            preprocessor: The `Preprocessor` that made them.

        Returns:
            The arrays for `finish`. The key `values` holds one row for each image.
        """
        return {"values": self._reshape_to_vectors(run_network(), images)}

    def finish(self, launched: NamedArrays) -> Any:
        """Convert the result of `launch`, now in numpy arrays, to the model's output: by default float32 (N, D)."""
        return np.array(launched["values"], np.float32)


@dataclass(frozen=True)
class CroppingModel(Model):
    """A model that sees one window of the crop frame.

    Attributes:
        crop: The window's name, a key of `CROP_WINDOWS`.
        template: Five (x, y) landmark positions in pixels of the model's input. If given, they define the window
            instead of `crop`.
    """

    crop: str = field(default="five-point", kw_only=True)
    template: Sequence[Any] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.crop not in CROP_WINDOWS:
            raise UserError(f"{self.name}: the crop must be one of {', '.join(CROP_WINDOWS)}, not {self.crop!r}.")
        if self.template is not None:
            compute_template_window(self.template, self.shape, self.name)  # It raises if the template is invalid.

    @property
    @override
    def window(self) -> Window:
        if self.template is None:
            return CROP_WINDOWS[self.crop].with_aspect_ratio(self.shape)
        return compute_template_window(self.template, self.shape, self.name)

    @property
    @override
    def input(self) -> dict[str, Any]:
        declaration = super().input | {"crop": self.crop}
        if self.template is not None:
            declaration["template"] = np.ravel(self.template).astype(float).tolist()
        return declaration
