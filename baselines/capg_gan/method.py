"""`train --method capg-gan`: CAPG-GAN's settings and losses.

It has two conditional discriminators. `adv_image` sees a face beside the input image, and so checks the identity.
`adv_pose` sees it beside the heat map of the target's landmarks, and so checks the pose. The target is the true
image that the generator should produce.

The base classes are in the package `gan`. Among the settings, `rate` is the learning rate, `batch` the batch size, and
`width` and `critic_width` the first layer's channels in the generator and in a discriminator. `self.add` gives a
network an optimiser and returns the function to call for its forward pass, compiled if the run compiles. `self.images`
converts uint8 images to floats from -1 to 1.
"""

from dataclasses import dataclass
from typing import override

import numpy as np
import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from m2fpa_bench.training import Augmentation, losses
from m2fpa_bench.training.batch import Batch

from ..gan.method import AdversarialMethod
from ..gan.outputs import GeneratorOutputs
from ..gan.pair_swap import swap_input_and_target_randomly
from ..gan.settings import PAPER_IMAGE_SIZE, SMALL_PRESET_SETTINGS, AdversarialSettings, LossWeights
from .networks import ARCHITECTURE, CapgGanGenerator, ConditionalDiscriminator, render_heat_map

_RGB_CHANNELS = 3
_CONDITION_CHANNELS = {"adv_image": _RGB_CHANNELS, "adv_pose": 1}
# A larger training set is subsampled for fitting the landmark templates.
_MAX_TEMPLATE_IMAGES_PER_SET = 20_000


class CapgGanLossWeights(LossWeights):
    """The weight of each loss.

    `pixel` is the L1 loss, and `tv` total variation. `ip` (identity preserving) is the identity loss: the distance
    between a frozen recognizer's features of a generated face and of its target.
    """

    pixel: NonNegativeFloat = 10
    adv_image: NonNegativeFloat = 0.1
    adv_pose: NonNegativeFloat = 0.1
    ip: NonNegativeFloat = 0.02
    tv: NonNegativeFloat = 1e-4


class CapgGanSettings(AdversarialSettings):
    """CAPG-GAN's settings.

    With `relative_identity`, `AdversarialMethod` divides the result of `compute_feature_distance` by the mean norm of
    the targets' features.
    """

    batch: int = 32
    relative_identity: bool = False
    weights: CapgGanLossWeights = CapgGanLossWeights()


@dataclass(frozen=True)
class CapgGanOutputs(GeneratorOutputs):
    """The generated faces, and each discriminator's condition (N, channels, size, size) under its name."""

    conditions: dict[str, Tensor]


class CapgGan(AdversarialMethod[CapgGanOutputs]):
    """CAPG-GAN, which learns to rotate faces to the frontal pose, away from it, and between any two views."""

    published_name = "CAPG-GAN"
    architecture = ARCHITECTURE
    defaults = CapgGanSettings()
    # The probability that a target is any other view of the input's scene, in place of the frontal one.
    # A scene is a subject's images that differ only in pose. The base class passes this to the data loader.
    other_views = 1 / 3

    @classmethod
    @override
    def create_preset(cls, name: str, size: int) -> CapgGanSettings:
        if name == "paper":
            return CapgGanSettings(batch=8 if size > PAPER_IMAGE_SIZE else 32)
        return CapgGanSettings(
            **SMALL_PRESET_SETTINGS,
            rate=6e-4,
            width=16,
            critic_width=8,
            augmentation=Augmentation(mirror=0.5),
            relative_identity=True,
            weights=CapgGanLossWeights(ip=0.2, tv=2e-5),
        )

    @override
    def build(self) -> None:
        self.validate_poses_known()
        settings = self.settings
        self.generator = CapgGanGenerator(self.data.size, settings.width)
        self._fit_landmark_templates()
        self._compiled_generator = self.add(
            "generator", self.generator, self.generator.generate_all_scales, settings.betas
        )
        weights = dict(settings.weights)
        discriminators = {
            name: ConditionalDiscriminator(condition_channels, settings.critic_width)
            for name, condition_channels in _CONDITION_CHANNELS.items()
            if weights[name]
        }
        self.register_losses(discriminators, has_identity_loss=weights["ip"] > 0)

    def _fit_landmark_templates(self) -> None:
        """Store in the generator the mean landmarks of the training images at each pose.

        Inference has no target image, so it draws the target's heat map from these templates.
        """
        poses = []
        landmarks = []
        # A run can train on several datasets, and `part_datasets` has the training split of each.
        for training_set in self.data.part_datasets:
            row_step = 1 + len(training_set) // _MAX_TEMPLATE_IMAGES_PER_SET
            rows = training_set.rows.index[::row_step]
            poses.append(training_set.prepared.get_poses(rows))
            landmarks.append(training_set.prepared.get_landmarks(rows))
        self.generator.templates.fit_landmarks(np.concatenate(poses), np.concatenate(landmarks), self.data.size)

    @override
    def run_generator(self, batch: Batch) -> CapgGanOutputs:
        batch = swap_input_and_target_randomly(batch)
        input_faces = self.images(batch["input"])
        input_heat_map = render_heat_map(batch["landmarks"], self.data.size)
        target_heat_map = render_heat_map(batch["target_landmarks"], self.data.size)
        with self.autocast():
            scales = self._compiled_generator(input_faces, input_heat_map, target_heat_map)
        return CapgGanOutputs(
            scales=[faces.float() for faces in scales],
            target=self.images(batch["target"]),
            conditions={"adv_image": input_faces, "adv_pose": target_heat_map},
        )

    @override
    def compute_discriminator_loss(self, outputs: CapgGanOutputs) -> Tensor:
        real_and_generated = torch.cat([outputs.target, outputs.faces])
        logits = [
            discriminator(real_and_generated, outputs.conditions[name].repeat(2, 1, 1, 1))
            for name, discriminator in self.discriminators.items()
        ]
        return losses.compute_discriminator_loss(logits)

    @override
    def compute_generator_losses(self, outputs: CapgGanOutputs) -> dict[str, Tensor]:
        generator_losses = {"pixel": losses.compute_pixel_loss(outputs.scales, outputs.target)}
        for name, discriminator in self.discriminators.items():
            generator_losses[name] = losses.compute_adversarial_loss(
                discriminator(outputs.faces, outputs.conditions[name]), True
            )
        # The published weight is for a sum over the channels.
        generator_losses["tv"] = _RGB_CHANNELS * losses.compute_total_variation(outputs.faces)
        return generator_losses

    @override
    def compute_feature_distance(self, generated_features: Tensor, target_features: Tensor) -> Tensor:
        """Return the mean Euclidean distance between a recognizer's features, which is the identity loss."""
        return (generated_features.float() - target_features.float()).flatten(1).norm(dim=1).mean()
