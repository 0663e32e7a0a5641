"""Export of a torch model to one self-describing ONNX file.

The file's metadata holds the model's declaration (its input's size, channel order and value range) and what it was
trained on, so `load_model` needs nothing else. `trained_photos` and `trained_signatures` are the exact and the
perceptual hashes of the training photographs, and `caveat` is a sentence that accompanies the model's results.
"""

import base64
import json
import logging
import warnings
from typing import Any

import onnx
import torch

from m2fpa_bench.core import frame
from m2fpa_bench.models.backends.onnx import METADATA_KEY
from m2fpa_bench.models.backends.runner_factory import convert_to_torch
from m2fpa_bench.models.backends.torch_runtime import enable_evaluation_mode
from m2fpa_bench.models.interface import Model

# The exporter would treat a batch size of 1 as a constant.
_EXAMPLE_BATCH_SIZE = 2


def _create_example_extras(model: Model) -> dict[str, torch.Tensor]:
    """Return example values of the network's inputs besides the images, which `model.needs` names.

    A pose is frontal, with pitch and yaw 0, and landmarks are at their standard positions in an aligned face.
    """
    extras = {}
    for name in model.needs:
        if name == "landmarks":
            extras[name] = (
                torch.tensor(frame.get_landmark_template(model.shape[0])).repeat(_EXAMPLE_BATCH_SIZE, 1, 1).float()
            )
        else:
            extras[name] = torch.zeros(_EXAMPLE_BATCH_SIZE, 2).float()
    return extras


def _export_graph(model: Model) -> onnx.ModelProto:
    """Return the network's graph, with a dynamic batch size. It sets the logger `torch.onnx` to errors only."""
    network: Any = convert_to_torch(model).network
    example_images = torch.zeros(_EXAMPLE_BATCH_SIZE, model.channel_count, *model.shape)
    example_extras = _create_example_extras(model)
    input_names = ["images", *example_extras]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), enable_evaluation_mode(network):
        program = torch.onnx.export(
            network,
            (example_images,),
            kwargs=example_extras,
            input_names=input_names,
            dynamic_shapes=[{0: "batch"}] * len(input_names),
            verbose=False,
        )
    assert program is not None
    model_proto = program.model_proto
    for node in model_proto.graph.node:  # The exporter records stack traces, which hold local file paths.
        del node.metadata_props[:]
    return model_proto


def _build_metadata(model: Model) -> dict[str, Any]:
    """Return the JSON metadata that `OnnxNetwork` reads. Arrays are encoded in base64."""
    metadata = model.input
    metadata.pop("any_size", None)  # The exported graph has one input size.
    metadata["kind"] = model.KIND
    metadata["trained_on"] = None if model.trained_on is None else list(model.trained_on)
    if model.training:
        metadata["training"] = model.training
    if model.caveat:
        metadata["caveat"] = model.caveat
    if model.trained_photos is not None:
        metadata["trained_photos"] = base64.b64encode(model.trained_photos.tobytes()).decode()
    signatures = model.trained_signatures
    if signatures is not None and len(signatures):
        metadata["trained_signatures"] = {
            "shape": signatures.shape,
            "data": base64.b64encode(signatures.tobytes()).decode(),
        }
    return metadata


def export_to_onnx(model: Model) -> bytes:
    """Return the contents of an ONNX file for `model`, which accepts any batch size.

    Raises:
        UserError: If the model's network is not a torch module, and cannot be converted to one.
    """
    model_proto = _export_graph(model)
    onnx.helper.set_model_props(model_proto, {METADATA_KEY: json.dumps(_build_metadata(model))})
    return model_proto.SerializeToString()
