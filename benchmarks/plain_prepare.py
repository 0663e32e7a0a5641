"""The baseline for `prepare`: a plain loop of imread, YuNet, alignCrop and imwrite, optionally with BiSeNet.

    python plain_prepare.py IMAGE_DIRECTORY OUTPUT_DIRECTORY YUNET SFACE [BISENET all|frontal]

The last argument selects the images that BiSeNet parses. It prints the loop's seconds, without the start-up.
"""

import sys
import time
from pathlib import Path
from typing import Any

import cv2
import numpy as np

_IMAGE_SIZE = (512, 512)
_MIN_DETECTION_SCORE = 0.3
# M2FPA's file names end with the camera's name.
_FRONTAL_CAMERA = "4-7"
_BISENET_CLASS_COUNT = 19
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)


def _load_bisenet(weights_path: str) -> Any:
    import torch  # A run without BiSeNet must not pay for this import.
    from facexlib.parsing.bisenet import BiSeNet

    network = BiSeNet(_BISENET_CLASS_COUNT).eval().requires_grad_(False)
    network.load_state_dict(torch.load(weights_path))
    return network


def _parse_face(bisenet: Any, bgr_crop: np.ndarray) -> np.ndarray:
    """Return the class of each pixel, uint8 (512, 512)."""
    import torch

    normalized_rgb = (cv2.resize(bgr_crop, _IMAGE_SIZE)[..., ::-1] / 255 - _IMAGENET_MEAN) / _IMAGENET_STD
    inputs = torch.from_numpy(normalized_rgb.astype(np.float32)).permute(2, 0, 1)[None].contiguous()
    logits = bisenet(inputs)[0][0]
    return logits.argmax(0).byte().numpy()


def main(
    image_directory: str,
    output_directory: str,
    yunet_path: str,
    sface_path: str,
    bisenet_path: str = "",
    parsed_images: str = "",
) -> None:
    """Detect, align and write every JPEG under `image_directory`. The arguments are those of the command line."""
    detector = cv2.FaceDetectorYN.create(yunet_path, "", _IMAGE_SIZE, _MIN_DETECTION_SCORE)
    aligner = cv2.FaceRecognizerSF.create(sface_path, "")
    bisenet = _load_bisenet(bisenet_path) if bisenet_path else None
    Path(output_directory).mkdir()
    start_time = time.perf_counter()
    for index, path in enumerate(sorted(Path(image_directory).rglob("*.jpg"))):
        image = cv2.imread(str(path))
        detections = detector.detect(image)[1]
        if detections is None:
            continue
        crop = aligner.alignCrop(image, detections[detections[:, -1].argmax()])
        cv2.imwrite(f"{output_directory}/{index}.jpg", crop)
        if parsed_images == "all" or (parsed_images == "frontal" and path.stem.endswith(_FRONTAL_CAMERA)):
            cv2.imwrite(f"{output_directory}/{index}.png", _parse_face(bisenet, crop))
    print(time.perf_counter() - start_time)


if __name__ == "__main__":
    main(*sys.argv[1:])
