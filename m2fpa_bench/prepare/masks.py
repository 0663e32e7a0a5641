"""Face parsing: the segmentation masks of an aligned frontal crop, by each method of `--parser`.

A mask is uint8 (size, size, 3). Its channels give the coverage, from 0 to 255, of hair, skin and facial features. A
label image has one class of `dataset.labels` for each pixel. The methods are:

- `bisenet`: the BiSeNet network predicts the labels.
- `landmarks`: ellipses around the five landmarks approximate them.
- `given`: the data supplies a label image for each photograph.
- `none`: no masks are stored.
"""

from collections.abc import Callable, Mapping
from pathlib import Path

import cv2
import numpy as np

from m2fpa_bench.core import frame
from m2fpa_bench.core.errors import BadImageError, UserError, validate_choices
from m2fpa_bench.core.images import read_label_image
from m2fpa_bench.core.weights import WeightsFile
from m2fpa_bench.dataset.labels import BROW, EAR, EYE, GLASSES, HAIR, LABEL_COUNT, LIP, MOUTH, NECK, NOSE, SKIN
from m2fpa_bench.dataset.tree import MASK_SUFFIX
from m2fpa_bench.prepare.align import AlignedFace

_PARSER_METHODS = ("bisenet", "landmarks", "given", "none")
# Maps an aligned face and its photograph's path within the dataset to a mask.
FaceParser = Callable[[AlignedFace, str], np.ndarray]
# Ellipses are drawn at this side and then reduced, which antialiases them.
_ELLIPSE_CANVAS_SIDE = 4 * frame.DEFAULT_SIZE

# A lookup table from a label to a mask's pixel. A paired part, such as the ears, has two consecutive labels.
_MASK_PIXEL_BY_LABEL = np.zeros((256, 3), np.uint8)
_MASK_PIXEL_BY_LABEL[HAIR, 0] = 255
_MASK_PIXEL_BY_LABEL[[SKIN, EAR, EAR + 1, NECK], 1] = 255
_MASK_PIXEL_BY_LABEL[[BROW, BROW + 1, EYE, EYE + 1, GLASSES, NOSE, MOUTH, LIP, LIP + 1], 2] = 255


def list_parser_weights(method: str, user_path: Path | None) -> dict[str, Path | None]:
    """Validate `--parser METHOD[=USER_PATH]`, and return the models that it needs.

    Returns:
        The weights file of each model by its name. None stands for the published weights.
    """
    validate_choices([method], _PARSER_METHODS, "Unknown parser")
    if user_path and method in ("landmarks", "none"):
        raise UserError(f"--parser {method} takes no file, got {user_path}.")
    return {"bisenet": user_path} if method == "bisenet" else {}


def convert_labels_to_mask(labels: np.ndarray, size: int) -> np.ndarray:
    """Return the mask, (size, size, 3), of a square uint8 label image of any size."""
    return cv2.resize(_MASK_PIXEL_BY_LABEL[labels], (size, size), interpolation=cv2.INTER_AREA)


def _draw_approximate_mask(aligned: AlignedFace) -> np.ndarray:
    """Return a mask made of ellipses of average facial proportions around the landmarks of `aligned`."""
    size = len(aligned.pixels)
    # In pixels of the canvas. Left and right are the image's, and the corners are the mouth's.
    left_eye, right_eye, nose, left_corner, right_corner = (aligned.landmarks + 0.5) * _ELLIPSE_CANVAS_SIDE / size
    eye_center = (left_eye + right_eye) / 2
    mouth_center = np.mean([left_corner, right_corner], axis=0)
    unit = float(np.hypot(*(mouth_center - eye_center)))
    mouth_half_width = np.hypot(*(right_corner - left_corner)) / unit / 2
    # (label, anchor point, downward offset, half width, half height), from back to front. The unit of the lengths is
    # the distance from the eyes to the mouth.
    ellipses = [
        (HAIR, eye_center, -0.3, 1.3, 1.4),
        (NECK, mouth_center, 0.8, 0.65, 0.8),
        (SKIN, eye_center, 0.35, 1.0, 1.33),
        (BROW, left_eye, -0.25, 0.3, 0.08),
        (BROW, right_eye, -0.25, 0.3, 0.08),
        (EYE, left_eye, 0.0, 0.24, 0.11),
        (EYE, right_eye, 0.0, 0.24, 0.11),
        (NOSE, nose, -0.13, 0.23, 0.34),
        (LIP, mouth_center, 0.02, mouth_half_width + 0.04, 0.17),
    ]
    labels = np.zeros((_ELLIPSE_CANVAS_SIDE, _ELLIPSE_CANVAS_SIDE), np.uint8)
    for label, (x, y), offset, half_width, half_height in ellipses:
        center = (float(x), float(y + offset * unit))
        axes = (2 * half_width * unit, 2 * half_height * unit)
        cv2.ellipse(labels, (center, axes, 0.0), (label,), cv2.FILLED)
    return convert_labels_to_mask(labels, size)


def resolve_mask_path(image_path: str, data_root: Path, mask_directory: Path | None) -> Path:
    """Return the path, which may not exist, of the label image that the data supplies for a photograph.

    Args:
        image_path: The photograph's path below `data_root`, such as `a/b.jpg`.
        data_root: The dataset's directory. By default the label image is `a/b.mask.png` in it.
        mask_directory: A separate directory of label images, in which the name may also be `a/b.png`.
    """
    png_path = ((mask_directory or data_root) / image_path).with_suffix(".png")
    if mask_directory is not None and png_path.exists():
        return png_path
    return png_path.with_name(png_path.stem + MASK_SUFFIX)


def _read_given_mask(aligned: AlignedFace, mask_path: Path) -> np.ndarray:
    """Read the label image of a whole photograph, and warp it like the crop of `aligned`."""
    try:
        labels = read_label_image(mask_path)
    except BadImageError as error:
        raise UserError(f"Cannot use the mask {mask_path}: {error}.") from None
    photo = aligned.photo
    if labels.shape != (photo.height, photo.width) or labels.max() >= LABEL_COUNT:
        raise UserError(
            f"The mask {mask_path} must have its image's size, and BiSeNet's labels from 0 to 18. The image is "
            f"{photo.width}x{photo.height}; the mask is {labels.shape[1]}x{labels.shape[0]}, with labels up to "
            f"{labels.max()}."
        )
    size = len(aligned.pixels)
    mask = cv2.warpAffine(_MASK_PIXEL_BY_LABEL[labels], aligned.matrix, (size, size), borderMode=cv2.BORDER_REPLICATE)
    # `~pixels.any` marks black pixels. Those at either end of a pixel row are fill outside the photograph.
    is_inside_photo = ~frame.compute_padding_mask(~aligned.pixels.any(axis=2))
    return mask * is_inside_photo[..., None]


def create_parser(
    method: str, weights: Mapping[str, WeightsFile], device: str, data_root: Path, mask_directory: Path | None
) -> FaceParser | None:
    """Return the parser of `method`, or None for the method `none`.

    Args:
        method: The method of `--parser`.
        weights: The files of the models that `list_parser_weights` names.
        device: The torch device, for `bisenet`.
        data_root: The dataset's directory, for `given`.
        mask_directory: For `given`, the directory of the label images, if they are not beside the photographs.
    """
    if method == "bisenet":
        from m2fpa_bench.prepare.bisenet import BiSeNet  # It imports torch, which the other methods do not need.

        bisenet = BiSeNet(weights["bisenet"], device)
        return lambda aligned, _: convert_labels_to_mask(bisenet(aligned), len(aligned.pixels))
    if method == "landmarks":
        return lambda aligned, _: _draw_approximate_mask(aligned)
    if method == "given":
        return lambda aligned, path: _read_given_mask(aligned, resolve_mask_path(path, data_root, mask_directory))
    return None
