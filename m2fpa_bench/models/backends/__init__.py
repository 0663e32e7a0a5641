"""The libraries that run a network: torch (optionally with a fused Triton kernel), ncnn, ONNX Runtime and OpenCV.

`runner_factory.create_runner` selects one for a model.
"""
