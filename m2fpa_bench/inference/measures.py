"""Measures: computations that give one array per image, such as an embedding or a row of image metrics.

Every measure runs on the host, on numpy arrays. One that can also run on a GPU does so in two steps: `launch_batch`
queues its work on the device, and `finish_batch` post-processes the outputs once they have been downloaded.

The *host* is the CPU, and the *device* is the GPU. An *image set* is one version of the dataset's images, such as a
frontalizer's outputs, and a *row* is one image of the dataset. A *frame* is an aligned, square face image. *Conditions*
are a model's inputs besides the image: poses and landmarks. A row's *target* is the real photograph that a generated
face should resemble.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, override

import numpy as np

from m2fpa_bench.core import fingerprint
from m2fpa_bench.core.errors import UserError
from m2fpa_bench.core.plugins import hash_function
from m2fpa_bench.inference.batch import TARGET, Array, InferenceBatch
from m2fpa_bench.inference.image_set import ImageSet
from m2fpa_bench.inference.lazy_runner import LazyRunner
from m2fpa_bench.metrics.metric import ImageMetric
from m2fpa_bench.models.engine import Engine
from m2fpa_bench.models.preprocessor import compute_bilinear_matrix, to_float32

# The key of the main output among those that a measure or a model launches.
MAIN_OUTPUT = "values"


class Measure(ABC):
    """Computes one array for each image of an image set.

    Args:
        description: What it computes, for the listing of `m2fpa-bench cache`.
        images: The images to measure.
        cache_key_parts: All that determines the values besides the images. A None among them disables caching.
        extra_inputs: The names of the other images and conditions that it reads from a batch.

    Attributes:
        has_network: Whether it runs a neural network. A GPU is used only if some measure or generator does.
        image_set_name: The key of its images in `InferenceBatch.images`.
        row_hashes: The hash of each row's image, or an empty string for a row that is not measured.
        cache_key: The key of its values in the cache, or None.
        input_names: The names of all images and conditions that it reads.
    """

    has_network = False

    def __init__(
        self, description: str, images: ImageSet, cache_key_parts: Sequence[object], extra_inputs: Sequence[str] = ()
    ) -> None:
        self.description = f"{description}, {images.name} images"
        self.image_set_name = images.name
        self.row_hashes = images.row_hashes
        key_parts = (images.cache_key, *cache_key_parts)
        self.cache_key = None if None in key_parts else fingerprint.hash_values(*key_parts)
        self.input_names = [images.name, *extra_inputs]

    def load_resources(self, engine: Engine) -> bool:
        """Load whatever the measure needs. This is called before any thread starts, and only if a value is not cached.

        Returns:
            Whether it supports `launch_batch` on the device of `engine`.
        """
        return False

    @abstractmethod
    def compute_on_host(self, batch: InferenceBatch) -> np.ndarray:
        """Compute the values (N, ...) of a batch of numpy arrays."""

    def launch_batch(self, batch: InferenceBatch) -> dict[str, Array]:
        """Queue the computation of a batch of tensors, and return its named outputs without waiting for the device."""
        raise NotImplementedError

    def finish_batch(self, outputs: dict[str, np.ndarray]) -> np.ndarray:
        """Convert the downloaded outputs of `launch_batch` to the values (N, ...)."""
        return outputs[MAIN_OUTPUT]


class FrameMeasure(Measure):
    """The identity measure: its value is the image itself, which is how generated faces are obtained for display."""

    def __init__(self, images: ImageSet) -> None:
        super().__init__("faces for pictures", images, ["frames"])

    @override
    def compute_on_host(self, batch: InferenceBatch) -> np.ndarray:
        return batch.images[self.image_set_name]


class ModelOutputMeasure(Measure):
    """A model's output: a recognizer's embedding, or a pose estimator's angles."""

    has_network = True

    def __init__(self, lazy_runner: LazyRunner, images: ImageSet) -> None:
        super().__init__(lazy_runner.model.name, images, [lazy_runner.cache_key], lazy_runner.model.needs)
        self.lazy_runner = lazy_runner

    @override
    def load_resources(self, engine: Engine) -> bool:
        return self.lazy_runner.start_runner(engine)

    @override
    def compute_on_host(self, batch: InferenceBatch) -> np.ndarray:
        conditions = batch.get_conditions(self.lazy_runner.model.needs)
        return self.lazy_runner.runner(batch.images[self.image_set_name], **conditions)

    @override
    def launch_batch(self, batch: InferenceBatch) -> dict[str, Array]:
        return self.lazy_runner.runner.launch(batch.images[self.image_set_name], batch.conditions)

    @override
    def finish_batch(self, outputs: dict[str, np.ndarray]) -> np.ndarray:
        return self.lazy_runner.model.finish(outputs)


class FrameResizer:
    """Resizes square images bilinearly to `side` pixels. It takes numpy arrays and tensors alike."""

    def __init__(self, side: int) -> None:
        self._side = side
        # The interpolation matrices, by input side, array type and device.
        self._matrices: dict[tuple[int, type, str], Array] = {}

    def __call__(self, frames: Array) -> Array:
        """Return `frames` (N, any side, any side, 3) as float32 (N, side, side, 3), rounded to whole grey levels."""
        pixels = to_float32(frames)
        input_side = frames.shape[1]
        if input_side == self._side:
            return pixels
        key = (input_side, type(pixels), str(pixels.device))
        if key not in self._matrices:
            weights = compute_bilinear_matrix(0, input_side, input_side, self._side)
            self._matrices[key] = weights if isinstance(pixels, np.ndarray) else pixels.new_tensor(weights)
        matrix = self._matrices[key]
        return (matrix @ pixels.swapaxes(1, 3) @ matrix.T).swapaxes(1, 3).round()


class ImageMetricMeasure(Measure):
    """Metrics such as L1 or SSIM between each image and a reference image, with one column per metric.

    Args:
        metrics: The metrics.
        images: The images to measure. Their row hashes must also cover the reference images.
        side: The side in pixels at which they are compared, which is that of the prepared crops.
        reference_name: The name of the reference images in a batch.
    """

    def __init__(
        self, metrics: Sequence[ImageMetric], images: ImageSet, side: int, reference_name: str = TARGET
    ) -> None:
        functions = [function for metric in metrics for function in (metric.compare, metric.finish)]
        # np.asarray, the default of `finish`, has no code hash and would disable caching.
        code_hashes = [hash_function(function) for function in functions if function is not np.asarray]
        super().__init__("image metrics", images, [reference_name, side, *code_hashes], [reference_name])
        self.metrics = metrics
        self._reference_name = reference_name
        self._resize = FrameResizer(side)
        self._compare_tensors = self._compare_images

    @override
    def load_resources(self, engine: Engine) -> bool:
        supports_device = all(metric.on_device for metric in self.metrics)
        if supports_device and engine.compile and engine.device != "cpu":
            from m2fpa_bench.models.backends.torch_runtime import compile_with_fallback

            self._compare_tensors = compile_with_fallback(self._compare_images, "the pixel metrics")
        return supports_device

    @override
    def compute_on_host(self, batch: InferenceBatch) -> np.ndarray:
        return self.finish_batch(self.launch_batch(batch))

    @override
    def launch_batch(self, batch: InferenceBatch) -> dict[str, Array]:
        images = self._resize(batch.images[self.image_set_name])
        references = self._resize(batch.images[self._reference_name])
        compare_images = self._compare_images if isinstance(images, np.ndarray) else self._compare_tensors
        outputs = {}
        for metric, values in zip(self.metrics, compare_images(images, references), strict=True):
            if getattr(values, "shape", None) != (len(images),):
                raise UserError(f"The metric {metric.name} must return an array with one value for each image.")
            outputs[metric.name] = values
        return outputs

    @override
    def finish_batch(self, outputs: dict[str, np.ndarray]) -> np.ndarray:
        return np.column_stack([metric.finish(outputs[metric.name]) for metric in self.metrics])

    def _compare_images(self, images: Array, references: Array) -> list[Any]:
        """Return each metric's values. A host-only metric gets copies, because it may work in place."""
        return [
            metric.compare(images, references) if metric.on_device else metric.compare(images.copy(), references.copy())
            for metric in self.metrics
        ]
