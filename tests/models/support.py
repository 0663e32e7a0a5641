"""Helpers that the tests of `m2fpa_bench.models` share."""

import numpy as np
import onnx

from m2fpa_bench.models.backends.runner_factory import create_runner
from m2fpa_bench.models.engine import Engine

DECLARATION = {"size": 64, "channels": "rgb", "range": (0, 1)}
# Six frames of noise, each darker than the one before, so that their statistics differ.
_DIVISORS = np.arange(1, 7, dtype=np.uint8).reshape(6, 1, 1, 1)
FRAMES = np.random.default_rng(0).integers(0, 256, (6, 64, 64, 3), np.uint8) // _DIVISORS


def run_model(model, frames):
    """Return the model's output from a new runner with the default settings."""
    return create_runner(model, Engine())(frames)


def write_onnx_model(graph_body, output_shape, ir_version=8, **weights):
    """Write `net.onnx`, which maps `x` (N, 3, 64, 64) to `y`, and return its model argument.

    `graph_body` and `output_shape` are in ONNX's textual syntax.
    """
    header = f'<ir_version: {ir_version}, opset_import: ["": 13]>'
    signature = f"net (float[N, 3, 64, 64] x) => (float{output_shape} y)"
    model = onnx.parser.parse_model(f"{header} {signature} {{ {graph_body} }}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    onnx.save(model, "net.onnx")
    return "net.onnx,channels=rgb,range=0:1"


def is_close(actual, expected):
    """Return whether the arrays differ by at most 1e-4 of the largest expected value."""
    expected = np.asarray(expected)
    return abs(np.asarray(actual) - expected).max() <= 1e-4 * abs(expected).max()
