"""Selection of the backend, the library that runs a model's network.

A torch module runs on torch, and any other network is called with numpy arrays. On the CPU, a model may opt in to a
faster backend through `Model.backends`: ncnn for a torch module, or OpenCV for an ONNX file. The translated network is
used only if it reproduces the original's output for a random image. Backends are imported only when they are used.

A runner applies a model to batches of images, with its preprocessing. An `Engine` holds the device, the precision and
the compilation settings.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from m2fpa_bench.core.errors import UserError
from m2fpa_bench.core.logging import get_logger
from m2fpa_bench.models.engine import Engine
from m2fpa_bench.models.interface import Model
from m2fpa_bench.models.runner import ArrayRunner, Runner

logger = get_logger(__name__)

# Relative to the largest output value. A wrong translation differs by far more, and rounding by far less.
_TOLERANCE = 1e-3

# Takes a network and an example input. Returns the translated network and the original's output for the example, or
# raises NotImplementedError.
_Translator = Callable[[Any, np.ndarray], tuple[Any, np.ndarray]]


def is_torch_module(network: object) -> bool:
    """Return whether `network` is a `torch.nn.Module`, without importing torch."""
    torch = sys.modules.get("torch")
    return bool(torch and isinstance(network, torch.nn.Module))


def convert_to_torch(model: Model) -> Model:
    """Return `model` with a torch network. A network with a `to_torch` method, such as SFace's file, is converted.

    The converted model accepts any batch size, so its fixed `batch` is cleared.

    Raises:
        UserError: If the network is neither a torch module nor convertible.
    """
    to_torch = getattr(model.network, "to_torch", None)
    if to_torch:
        return replace(model, network=to_torch(), batch=None)
    if not is_torch_module(model.network):
        raise UserError(f"{model.name} is not a PyTorch model. Give a checkpoint, module:callable, or sface.")
    return model


def _translate_and_verify(model: Model, backend_name: str, translate: _Translator) -> Any:
    """Return the model's network on another backend, or log why that is not possible and return None."""
    input_shape = (1, model.channel_count, *model.shape)
    example = np.random.default_rng(0).uniform(*model.range, input_shape).astype(np.float32)
    try:
        translated_network, expected = translate(model.network, example)
        actual = translated_network(example)
        # The comparison is negated so that NaN fails it.
        if actual.shape != expected.shape or not abs(actual - expected).max() <= _TOLERANCE * abs(expected).max():
            raise NotImplementedError("its output differs")
    except NotImplementedError as reason:
        logger.info(f"{model.name} does not run on {backend_name}: {reason}.")
        return None
    return translated_network


def _create_array_runner(model: Model) -> Runner:
    if "opencv" in model.backends:
        from m2fpa_bench.models.backends.opencv import translate_to_opencv

        opencv_network = _translate_and_verify(model, "OpenCV", translate_to_opencv)
        if opencv_network:
            # It runs each image alone, so the file's fixed batch size no longer applies.
            return ArrayRunner(replace(model, batch=None), opencv_network)
    return ArrayRunner(model, model.network)


def _create_torch_module_runner(model: Model, engine: Engine) -> Runner:
    # The default engine is the CPU in float32, without compilation. `needs` names a network's inputs besides the
    # images, which the ncnn translation does not support.
    is_plain_cpu_run = engine == Engine()
    if "ncnn" in model.backends and is_plain_cpu_run and not model.needs:
        from m2fpa_bench.models.backends.ncnn import translate_to_ncnn

        ncnn_network = _translate_and_verify(model, "ncnn", translate_to_ncnn)
        if ncnn_network:
            return ArrayRunner(model, ncnn_network)
    from m2fpa_bench.models.backends.torch import TorchRunner

    return TorchRunner(model, engine)


def create_runner(model: Model, engine: Engine) -> Runner:
    """Create a runner for `model` on the fastest backend that it supports with the settings in `engine`."""
    if engine.device != "cpu" and hasattr(model.network, "to_torch"):
        model = convert_to_torch(model)
    if is_torch_module(model.network):
        return _create_torch_module_runner(model, engine)
    return _create_array_runner(model)
