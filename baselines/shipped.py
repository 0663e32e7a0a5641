"""The paths of the trained models that come with the package.

The entry point group `m2fpa_bench.models` gives each its name. `rebuild-demo` and `rebuild` train them again.

The demo's three are trained on synthetic faces: two recognizers, small versions of LightCNN and of an IR network
(ArcFace's ResNet), and a frontalizer, which generates frontal views. `head-pose` is a pose estimator and `warp3d-net` a
frontalizer, both for real faces.
"""

from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).parent
DEMO_LIGHTCNN_PATH = _PACKAGE_DIRECTORY / "demo/demo-lightcnn.pt"
DEMO_IR_PATH = _PACKAGE_DIRECTORY / "demo/demo-ir.pt"
DEMO_FRONTALIZER_PATH = _PACKAGE_DIRECTORY / "demo/demo-frontalizer.pt"
HEAD_POSE_PATH = _PACKAGE_DIRECTORY / "head_pose/head-pose.onnx"
WARP3D_NET_PATH = _PACKAGE_DIRECTORY / "warp3d/warp3d-net.pt"
