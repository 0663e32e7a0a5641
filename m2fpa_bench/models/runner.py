"""Running a model on a batch of images: preprocessing, the forward pass, and validation of the output.

`frames` are uint8 RGB crop frames, the square, aligned face images that `prepare` stores, as (N, side, side, 3).
`images` are the same batch after preprocessing, (N, C, height, width). `extras` are the additional inputs that
`Model.needs` names, each with N rows.

A runner guarantees that an image's output does not depend on its batch. Two kinds of network would break that, so they
are detected on the first batch and then get one image at a time:

- A stochastic network draws random numbers. Each image is run with a seed that is derived from its pixels.
- A batch-dependent network mixes the images of a batch, as a batch norm without running statistics does.
"""

import copy
import threading
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any, override

import numpy as np

from m2fpa_bench.core.errors import UserError, describe_exception
from m2fpa_bench.core.logging import get_logger, warn_once
from m2fpa_bench.models.batch_dependence import detect_batch_dependence, get_declared_batch_dependence
from m2fpa_bench.models.interface import Model, NamedArrays
from m2fpa_bench.models.preprocessor import Preprocessor, to_float32
from m2fpa_bench.models.seeding import fork_global_generators

logger = get_logger(__name__)

_BATCH_NORM_HINT = (
    ". A batch norm over vectors uses its batch's statistics in evaluation mode, so a single image has no output of "
    "its own. Train it with track_running_stats=True."
)


def _to_numpy(array: Any) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.cpu().numpy()


def _select_rows(extras: NamedArrays, indices: Any) -> NamedArrays:
    return {name: values[indices] for name, values in extras.items()}


class Runner(ABC):
    """Applies one model to batches of frames. Threads may share a runner.

    A subclass implements the forward pass for one type of array.

    A network may declare whether it is stochastic in the attribute `draws_random_numbers`, and may have a method
    `reseed(seed)` for a random generator of its own.

    Attributes:
        model: The model that it runs.
        takes_tensors: Whether `launch` takes torch tensors on the network's device, and not numpy arrays.
    """

    takes_tensors = False
    # None until the first batch of several images has been tested.
    _is_batch_dependent: bool | None = None

    def __init__(self, model: Model) -> None:
        self.model = model
        # `backends` lists the optimizations that a model opts in to. One that has any and runs on numpy arrays is meant
        # for ncnn or OpenCV, and has no random operations.
        is_translated = model.backends and not self.takes_tensors
        # None until the first batch shows it, unless the network declares it.
        self._is_stochastic: bool | None = getattr(
            model.network, "draws_random_numbers", False if is_translated else None
        )
        self._get_preprocessor = cache(lambda frame_side: Preprocessor(model, frame_side, self._convert_constant))

    def with_declaration(self, model: Model) -> "Runner":
        """Return a runner with the range, channel order and crop of `model`, which reuses this one's loaded network."""
        runner = copy.copy(self)
        Runner.__init__(runner, replace(model, network=self.model.network, batch=self.model.batch))
        return runner

    def __call__(self, frames: np.ndarray, **extras: np.ndarray) -> np.ndarray:
        """Return the model's output for numpy frames, with one row for each. The batch may have any size."""
        frame_count = len(frames)
        fixed_batch_size = self.model.batch  # None if the network accepts any batch size.
        if not fixed_batch_size or frame_count == fixed_batch_size:
            return self._run_batch(frames, extras)
        outputs = []
        for start in range(0, frame_count, fixed_batch_size):
            # The last batch is padded by wrapping around to the first frames.
            indices = np.arange(start, start + fixed_batch_size) % frame_count
            outputs.append(self._run_batch(frames[indices], _select_rows(extras, indices)))
        return np.concatenate(outputs)[:frame_count]

    def is_stochastic(self, frames: np.ndarray, **extras: np.ndarray) -> bool:
        """Return whether the network draws random numbers. If that is not yet known, run it on `frames` to find out."""
        if self._is_stochastic is None:
            self(frames, **extras)
        return bool(self._is_stochastic)

    def launch(self, frames: Any, extras: NamedArrays) -> NamedArrays:
        """Start one batch on the network's device, without waiting for the result.

        Args:
            frames: The batch, as a tensor on that device if `takes_tensors`, and otherwise as a numpy array.
            extras: Holds at least the inputs that the model needs. Landmarks are in pixels of the frame.

        Returns:
            The arrays for `Model.finish`, still on the device.
        """
        preprocessor = self._get_preprocessor(frames.shape[1])
        channels_first_frames = frames.swapaxes(2, 3).swapaxes(1, 2)
        images = preprocessor(to_float32(channels_first_frames))
        network_extras = {name: extras[name] for name in self.model.needs}
        if "landmarks" in network_extras:
            network_extras["landmarks"] = preprocessor.transform_landmarks(network_extras["landmarks"])
        run_network = partial(self._compute_output, frames, images, network_extras)
        return self.model.launch(run_network, images, frames, preprocessor)

    @abstractmethod
    def _convert_constant(self, array: np.ndarray) -> Any:
        """Convert a constant of the preprocessing to the type of array that the network takes."""

    @abstractmethod
    def _forward(self, images: Any, extras: NamedArrays, mirrored: bool = False) -> Any:
        """Return the network's float32 output for `images`, which are first flipped horizontally if `mirrored`."""

    def _run_batch(self, frames: np.ndarray, extras: NamedArrays) -> np.ndarray:
        return self.model.finish(self.launch(frames, extras))

    def _forward_to_numpy(self, images: Any, extras: NamedArrays) -> np.ndarray:
        """Return the network's output as a numpy array, for `detect_batch_dependence`."""
        return _to_numpy(self._forward(images, extras))

    def _forward_traced(self, images: Any, extras: NamedArrays, mirrored: bool) -> tuple[Any, bool]:
        """Return the output of `_forward`, and whether this pass proved that the images are treated separately.

        Only `TorchRunner` can prove it, by tracing the pass's operations. False means unproven.
        """
        return self._forward(images, extras, mirrored), False

    @property
    def _requires_single_images(self) -> bool:
        return bool(self._is_stochastic or self._is_batch_dependent)

    def _compute_output(self, frames: Any, images: Any, extras: NamedArrays, mirrored: bool = False) -> Any:
        """Return the network's output for `images`, such that no image's output depends on the rest of the batch."""
        must_test_dependence = self._is_batch_dependent is None and not self._is_stochastic and len(images) > 1
        if self._is_stochastic is None or must_test_dependence:
            output = self._forward_first_batch(images, extras, mirrored)
            if not self._requires_single_images:
                return output
        if self._requires_single_images:
            return self._forward_images_singly(frames, images, extras, mirrored)
        return self._forward(images, extras, mirrored)

    def _forward_first_batch(self, images: Any, extras: NamedArrays, mirrored: bool) -> Any:
        """Run `images` as one batch, and return the output. Set `_is_stochastic` and `_is_batch_dependent`."""
        with fork_global_generators() as has_state_changed:
            must_test_dependence = self._is_batch_dependent is None and len(images) > 1
            original_images = images * 1  # A copy in numpy and in torch, because the network may work in place.
            if must_test_dependence:
                output, is_independent = self._forward_traced(images, extras, mirrored)
            else:
                output = self._forward(images, extras, mirrored)
            has_random_draws = self._is_stochastic or has_state_changed()
            if must_test_dependence and not has_random_draws:
                self._is_batch_dependent = not is_independent and self._test_batch_dependence(original_images, extras)
            self._is_stochastic = has_random_draws
        if self._requires_single_images:
            images[...] = original_images  # The caller runs them again, one at a time.
        return output

    def _test_batch_dependence(self, images: Any, extras: NamedArrays) -> bool:
        """Return whether the network must get single images, as test batches derived from `images` show."""
        try:
            if not detect_batch_dependence(self._forward_to_numpy, images, extras, self.model.batch):
                return False
            reason = "its output for an image depends on the rest of the batch"
        except UserError as error:
            reason = f"it could not be tested for dependence on the batch: {error}"
        warn_once(logger, f"{self.model.name} gets one image at a time, because {reason}.")
        return True

    def _forward_images_singly(self, frames: Any, images: Any, extras: NamedArrays, mirrored: bool) -> Any:
        """Run each image separately, and return the outputs as one batch."""
        for index, frame in enumerate(frames):
            output = self._forward_single_image(frame, index, images, extras, mirrored)
            if index == 0:
                batch_output = output[[0] * len(frames)]  # This allocates the batch in numpy and in torch alike.
            batch_output[index] = output[0]
        return batch_output

    def _forward_single_image(self, frame: Any, index: int, images: Any, extras: NamedArrays, mirrored: bool) -> Any:
        """Run row `index` of `images` alone, or among its own copies at a fixed batch size. `frame` gives the seed."""
        indices = [index] * (self.model.batch or 1)
        image_copies = images[indices]
        image_extras = _select_rows(extras, indices)
        if not self._is_stochastic:
            return self._forward(image_copies, image_extras, mirrored)
        seed = zlib.crc32(_to_numpy(frame).tobytes(), self.model.seed)
        with fork_global_generators(seed):
            if hasattr(self.model.network, "reseed"):
                self.model.network.reseed(seed)
            return self._forward(image_copies, image_extras, mirrored)


def call_network(model: Model, network: Callable[..., Any], images: Any, extras: NamedArrays) -> Any:
    """Call `network`, and return one array or tensor. If it has several outputs, `model` selects one.

    Args:
        model: The model that the network belongs to.
        network: `model.network`, or an optimized equivalent of it.
        images: The preprocessed input.
        extras: The network's keyword arguments.

    Raises:
        UserError: If the network raises an exception, or returns no array. The message gives the input's shape.
    """
    try:
        output = network(images, **extras)
    except (UserError, MemoryError):
        raise
    except Exception as error:  # A user's network can raise anything.
        hint = _BATCH_NORM_HINT if "more than 1 value per channel" in str(error) else ""
        raise UserError(
            f"{model.name} failed on its declared input of shape {tuple(images.shape)}: "
            f"{describe_exception(error)}{hint}"
        ) from error
    if isinstance(output, tuple | list | Mapping) and len(output):
        items = output.items() if isinstance(output, Mapping) else enumerate(output)
        arrays = {name: value for name, value in items if hasattr(value, "shape")}
        output = model.select_output(arrays, images)
    if not hasattr(output, "shape"):
        raise UserError(f"{model.name} returned a {type(output).__name__}. It must return an array or a tensor.")
    return output


class ArrayRunner(Runner):
    """The runner of a network that takes numpy arrays.

    Args:
        model: The model.
        network: `model.network`, or its translation for another backend. Unless it has the attribute
            `thread_safe = True`, only one thread calls it at a time.
    """

    def __init__(self, model: Model, network: Callable[..., Any]) -> None:
        super().__init__(model)
        self._network = network
        self._is_batch_dependent = get_declared_batch_dependence(network)
        self._network_lock = nullcontext() if getattr(network, "thread_safe", False) else threading.Lock()

    @override
    def _convert_constant(self, array: np.ndarray) -> np.ndarray:
        return array

    @override
    def _forward(self, images: np.ndarray, extras: NamedArrays, mirrored: bool = False) -> np.ndarray:
        if mirrored:
            images = images[..., ::-1]
        with self._network_lock:
            output = call_network(self.model, self._network, np.ascontiguousarray(images), extras)
            return np.array(output, np.float32)
