"""The keys, shapes and dtypes of one training item and of a batch of them.

An item is an input image with its target: the frontal image of the same subject and scene, unless the method asks for
other views. Images are aligned face crops of S x S pixels. Angles are (pitch, yaw) in degrees, and NaN where unknown.
The five landmarks are the (x, y) pixel coordinates of both eyes, the nose tip and both mouth corners.

A scene is a subject's images under the same conditions, which differ only in pose. Positive pitch is a camera above the
head, and with negative yaw the nose points to the image's left. The protocol is the rules that split a dataset, and its
pose bins are the angles by which results are grouped. A prepared set is the directory of crops that `prepare` writes.

`paired` and `other_views` are attributes of the `Method`: whether items have targets, and the probability that a target
is another view of the scene than the frontal one.
"""

from typing import NotRequired, TypedDict

import numpy as np
from torch import Tensor


class TrainingItem(TypedDict):
    """One item as numpy arrays, which is what `Augmentation` takes and returns.

    The keys that start with `target` are absent if the method is not `paired`.

    Attributes:
        input: The input image, uint8 RGB (S, S, 3).
        landmarks: The input's landmarks, float32 (5, 2).
        pose: The input's angles, rounded to the protocol's pose bins, float32 (2,).
        angles: The input's angles without rounding, float32 (2,).
        target: The target image, uint8 RGB (S, S, 3).
        target_landmarks: Like `landmarks`, for the target.
        target_pose: Like `pose`, for the target.
        target_angles: Like `angles`, for the target.
        masks: The target's hair, skin and facial feature masks, uint8 (S, S, 3). Absent if a prepared set has no masks
            or the method uses `other_views`.
        subject: The subject's index in `TrainingData.subjects`, an int64 scalar.
        item: The item's index in the `TrainingData`, an int64 scalar.
    """

    input: np.ndarray
    landmarks: np.ndarray
    pose: np.ndarray
    angles: np.ndarray
    target: NotRequired[np.ndarray]
    target_landmarks: NotRequired[np.ndarray]
    target_pose: NotRequired[np.ndarray]
    target_angles: NotRequired[np.ndarray]
    masks: NotRequired[np.ndarray]
    subject: NotRequired[np.ndarray]
    item: NotRequired[np.ndarray]


class Batch(TypedDict):
    """The N augmented items that `Method.step` receives, as tensors on the training device.

    The keys that start with `target` are absent if the method is not `paired`.

    Attributes:
        input: The input images, uint8 RGB (N, 3, S, S).
        landmarks: The inputs' landmarks, float32 (N, 5, 2).
        pose: The inputs' angles, rounded to the protocol's pose bins, float32 (N, 2).
        angles: The inputs' angles without rounding, float32 (N, 2).
        target: The target images, uint8 RGB (N, 3, S, S).
        target_landmarks: Like `landmarks`, for the targets.
        target_pose: Like `pose`, for the targets.
        target_angles: Like `angles`, for the targets.
        masks: The targets' hair, skin and facial feature masks, uint8 (N, 3, S, S). Absent if a prepared set has no
            masks or the method uses `other_views`.
        subject: Each subject's index in `TrainingData.subjects`, int64 (N,).
        item: Each item's index in the `TrainingData`, int64 (N,).
        noise: Uniform random values in [0, 1), float32 (N, `Method.noise_count`). They do not depend on the number of
            training processes.
    """

    input: Tensor
    landmarks: Tensor
    pose: Tensor
    angles: Tensor
    target: NotRequired[Tensor]
    target_landmarks: NotRequired[Tensor]
    target_pose: NotRequired[Tensor]
    target_angles: NotRequired[Tensor]
    masks: NotRequired[Tensor]
    subject: Tensor
    item: Tensor
    noise: Tensor
