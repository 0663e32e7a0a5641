"""Running ONNX files on OpenCV DNN, which on a CPU runs the recognizer SFace twice as fast as ONNX Runtime."""

import threading

import cv2
import numpy as np

from m2fpa_bench.models.backends.onnx import OnnxNetwork


class OpenCvNetwork:
    """An ONNX model on OpenCV.

    A `cv2.dnn.Net` is not thread-safe, so each call takes one from a pool, which grows to the number of threads.

    Args:
        model_bytes: The contents of the ONNX file, as a uint8 array.
    """

    # `ArrayRunner` reads this, and lets several threads call the network at once.
    thread_safe = True

    def __init__(self, model_bytes: np.ndarray) -> None:
        self._model_bytes = model_bytes
        self._pool_lock = threading.Lock()
        self._idle_nets: list[cv2.dnn.Net] = []

    def __call__(self, images: np.ndarray) -> np.ndarray:
        """Return the output for a float32 batch (N, C, height, width), running one image at a time."""
        with self._pool_lock:
            net = self._idle_nets.pop() if self._idle_nets else cv2.dnn.readNetFromONNX(self._model_bytes)
        outputs = []
        for image in images:
            net.setInput(image[None])
            outputs.append(net.forward().copy())
        self._idle_nets.append(net)
        return np.concatenate(outputs)


def translate_to_opencv(network: OnnxNetwork, example: np.ndarray) -> tuple[OpenCvNetwork, np.ndarray]:
    """Load the file of `network` into OpenCV, and test that it runs on `example`, a float32 batch.

    Returns:
        The OpenCV network, and ONNX Runtime's output for the example, against which the caller can verify it.

    Raises:
        NotImplementedError: If OpenCV cannot run the file.
    """
    if not network.is_opencv_compatible:
        raise NotImplementedError("it is not one file with one float32, channels-first input and one output")
    opencv_network = OpenCvNetwork(np.fromfile(network.path, np.uint8))
    try:
        opencv_network(example)
    except cv2.error as error:
        raise NotImplementedError(f"{error!s:.200}".strip()) from None
    return opencv_network, network(example)
