"""The YuNet face detector on ONNX Runtime.

The published ONNX graph has a fixed input size, takes float BGR, and has twelve outputs: four prediction heads at each
of three strides. It is rewritten, for speed, to take uint8 RGB of any size and to return one table. A cell is one
position of the feature map at one stride, and predicts one candidate.

A candidate is a row of 15 values: the confidence from 0 to 1, the box's centre (x, y), width and height, and five (x,
y) landmarks, in the image's pixels. One face has many, since non-maximum suppression is not applied here.
"""

from functools import lru_cache
from itertools import takewhile
from typing import Any

import cv2
import numpy as np

from m2fpa_bench.core.weights import WeightsFile
from m2fpa_bench.detection.faces import MIN_CANDIDATE_CONFIDENCE
from m2fpa_bench.models.backends.onnx import load_rewritten_model, open_session

_STRIDES = (8, 16, 32)
# The published graph's heads, and their channels: class score, objectness, box, and five (x, y) landmarks.
_HEAD_CHANNEL_COUNTS = {"cls": 1, "obj": 1, "bbox": 4, "kps": 10}
_CHANNEL_COUNT = sum(_HEAD_CHANNEL_COUNTS.values())
_SCORE_CHANNEL_COUNT = 2


class _GraphRewriter:
    """Builds the rewritten model, whose output has a row for each cell: confidence, undecoded box and landmarks."""

    def __init__(self, published_model: Any) -> None:
        from onnx import helper, numpy_helper

        self._published_model = published_model
        self._make_node = helper.make_node
        self._weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in published_model.graph.initializer}

    def _build_backbone_nodes(self) -> list[Any]:
        """Return the nodes before the heads. The first kernel's input channels are reversed, so that it takes RGB."""
        from onnx import TensorProto

        graph = self._published_model.graph
        first_kernel_name = graph.node[0].input[1]
        self._weights[first_kernel_name] = self._weights[first_kernel_name][:, ::-1]
        return [
            self._make_node("Transpose", ["pixels"], ["planes"], perm=[0, 3, 1, 2]),
            self._make_node("Cast", ["planes"], [graph.input[0].name], to=TensorProto.FLOAT),
            *takewhile(lambda node: not node.input[-1].startswith("bbox_head"), graph.node),
        ]

    def _build_fused_head_nodes(self, level: int) -> list[Any]:
        """Fuse the four heads of `_STRIDES[level]`, each a pointwise and a depthwise convolution, into one pair."""
        pointwise_names = [f"{level}.conv1.weight", f"{level}.conv1.bias"]
        depthwise_names = [f"{level}.conv2.weight", f"{level}.conv2.bias"]
        for name in pointwise_names + depthwise_names:
            head_weights = [self._weights[f"bbox_head.multi_level_{head}.{name}"] for head in _HEAD_CHANNEL_COUNTS]
            self._weights[name] = np.concatenate(head_weights)
        class_kernel_name = f"bbox_head.multi_level_cls.{pointwise_names[0]}"
        published_nodes = self._published_model.graph.node
        features_name = next(node.input[0] for node in published_nodes if class_kernel_name in node.input)
        self._weights["row_shape"] = np.array([1, -1, _CHANNEL_COUNT])
        return [
            self._make_node("Conv", [features_name, *pointwise_names], [f"mixed{level}"]),
            self._make_node(
                "Conv", [f"mixed{level}", *depthwise_names], [f"maps{level}"], group=_CHANNEL_COUNT, pads=[1] * 4
            ),
            self._make_node("Transpose", [f"maps{level}"], [f"cells{level}"], perm=[0, 2, 3, 1]),
            self._make_node("Reshape", [f"cells{level}", "row_shape"], [f"rows{level}"]),
        ]

    def _build_output_nodes(self) -> list[Any]:
        """Concatenate the rows of all strides. The confidence is the geometric mean of class score and objectness."""
        split_sizes = [_SCORE_CHANNEL_COUNT, _CHANNEL_COUNT - _SCORE_CHANNEL_COUNT]
        return [
            self._make_node("Concat", [f"rows{level}" for level in range(len(_STRIDES))], ["raw"], axis=1),
            self._make_node("Split", ["raw"], ["logits", "geometry"], axis=2, split=split_sizes),
            self._make_node("Sigmoid", ["logits"], ["scores"]),
            self._make_node("ReduceProd", ["scores"], ["squared"], axes=[2]),
            self._make_node("Sqrt", ["squared"], ["confidence"]),
            self._make_node("Concat", ["confidence", "geometry"], ["table"], axis=2),
        ]

    def build_model(self) -> Any:
        """Return the rewritten `onnx.ModelProto`."""
        from onnx import TensorProto, helper, numpy_helper

        head_nodes = [node for level in range(len(_STRIDES)) for node in self._build_fused_head_nodes(level)]
        nodes = [*self._build_backbone_nodes(), *head_nodes, *self._build_output_nodes()]
        graph_input = helper.make_tensor_value_info("pixels", TensorProto.UINT8, [1, "height", "width", 3])
        graph_output = helper.make_tensor_value_info("table", TensorProto.FLOAT, None)
        initializers = [numpy_helper.from_array(array, name) for name, array in self._weights.items()]
        graph = helper.make_graph(nodes, "yunet", [graph_input], [graph_output], initializers)
        return helper.make_model(
            graph, ir_version=self._published_model.ir_version, opset_imports=self._published_model.opset_import
        )


@lru_cache(maxsize=12)
def _compute_anchors(height: int, width: int) -> np.ndarray:
    """Return (cells, 2, 15): for each cell, the scales and the offsets that convert its row to the image's pixels."""
    grids = [np.mgrid[0:height:stride, 0:width:stride, stride : stride + 1].reshape(3, -1) for stride in _STRIDES]
    y, x, strides = np.hstack(grids)
    zeros = np.zeros_like(x)
    # The confidence is unchanged. The centre and the landmarks are relative to the cell, and the box size is not.
    scales = np.column_stack([np.ones_like(x), *[strides] * 14])
    offsets = np.column_stack([zeros, x, y, zeros, zeros, *[x, y] * 5])
    return np.stack([scales, offsets], axis=1).astype(float)


class YuNet:
    """A thread-safe `Detector` for images of any size."""

    def __init__(self, weights: WeightsFile) -> None:
        model = load_rewritten_model(
            # The string identifies this rewrite in the cache.
            weights,
            "yunet with joined heads",
            lambda original: _GraphRewriter(original).build_model(),
        )
        self._session = open_session(model, weights.path)

    def __call__(self, image: np.ndarray) -> np.ndarray:
        """Return the candidates, (N, 15), in a uint8 RGB `image`."""
        bottom_padding = -image.shape[0] % max(_STRIDES)
        right_padding = -image.shape[1] % max(_STRIDES)
        padded_image = cv2.copyMakeBorder(image, 0, bottom_padding, 0, right_padding, cv2.BORDER_CONSTANT)
        cell_rows = self._session.run(None, {"pixels": padded_image[None]})[0][0]
        candidate_indices = (cell_rows[:, 0] > MIN_CANDIDATE_CONFIDENCE).nonzero()[0]
        candidates = cell_rows[candidate_indices]
        anchors = _compute_anchors(*padded_image.shape[:2])[candidate_indices]
        candidates[:, 3:5] = np.exp(candidates[:, 3:5])  # The network predicts the logarithm of the box size.
        return candidates * anchors[:, 0] + anchors[:, 1]
