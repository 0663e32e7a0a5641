"""The training of `prepare/video/appearance.onnx`, the model with which `prepare` tells apart the people in a video."""
