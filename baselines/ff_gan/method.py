"""`train --method ff-gan`: FF-GAN's settings and losses.

Besides the usual losses, it has two that rest on a 3-D morphable head model (see `head_labels.py`). `coefficients` is
the error of the regressed pose and head shape. `symmetry` asks for the same frontal face from an image and from its
mirror image, wherever either shows the face.

The base classes are in the package `gan`. Among the settings, `rate` is the learning rate, `batch` the batch size, and
`width` and `critic_width` the first layer's channels in the generator and in a discriminator. `self.add` gives a
network an optimiser and returns the function to call for its forward pass, compiled if the run compiles. `self.images`
converts uint8 images to floats from -1 to 1. A target is the true frontal image of an input.
"""

from dataclasses import dataclass
from typing import Any, override

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from m2fpa_bench.training import Augmentation, losses
from m2fpa_bench.training.batch import Batch

from ..gan.method import AdversarialMethod
from ..gan.outputs import GeneratorOutputs
from ..gan.settings import PAPER_IMAGE_SIZE, SMALL_PRESET_SETTINGS, AdversarialSettings, LossWeights
from .head_labels import HeadLabeler, HeadLabels, lookup_visibility
from .networks import ANGLE_COUNT, ARCHITECTURE, FfGanDiscriminator, FfGanGenerator


class FfGanLossWeights(LossWeights):
    """The weight of each loss; none is published.

    `pixel` is the L1 loss, `adv` the adversarial loss, and `tv` total variation. `ip` (identity preserving) is the
    distance between a frozen recognizer's features of a generated face and of its target.
    """

    pixel: NonNegativeFloat = 10
    coefficients: NonNegativeFloat = 1
    symmetry: NonNegativeFloat = 2
    adv: NonNegativeFloat = 0.1
    ip: NonNegativeFloat = 0.15
    tv: NonNegativeFloat = 2e-5


class FfGanSettings(AdversarialSettings):
    """FF-GAN's settings."""

    weights: FfGanLossWeights = FfGanLossWeights()


@dataclass(frozen=True)
class FfGanOutputs(GeneratorOutputs):
    """The generated faces, the regressor's estimates, and the head model's labels.

    Attributes:
        mirror_faces: (N, 3, size, size), the faces generated from the mirror images of the inputs.
        coefficients: (N, 17), the regressed pitch and yaw in radians, and 15 coefficients of the head's shape.
        target_coefficients: (N, 17), the labels of `coefficients`.
        visibility: (N, 1, size, size), from 0 to 1, the part of the frontal face that each input's pose shows.
    """

    mirror_faces: Tensor
    coefficients: Tensor
    target_coefficients: Tensor
    visibility: Tensor


def compute_coefficient_loss(predicted: Tensor, expected: Tensor) -> Tensor:
    """Return the squared error of coefficients (N, 17), summed over the two angles and averaged over the rest."""
    squared_errors = (predicted - expected).square()
    return squared_errors[:, :ANGLE_COUNT].sum(1).mean() + squared_errors[:, ANGLE_COUNT:].mean()


def compute_symmetry_loss(faces: Tensor, mirror_faces: Tensor, visibility: Tensor) -> Tensor:
    """Return the L1 between the outputs for images and for their mirror images, (N, 3, size, size) each.

    It is weighted by the `visibility` (N, 1, size, size) of each pixel in the image, plus that in the mirror image.
    """
    return ((visibility + visibility.flip(3)) * (faces - mirror_faces).abs()).mean()


class FfGan(AdversarialMethod[FfGanOutputs]):
    """FF-GAN. One optimiser trains the regressor and the generator end to end."""

    published_name = "FF-GAN"
    # It completes the exported model's caveat, "FF-GAN is m2fpa-bench's ...".
    provenance = "reconstruction, with layers of its own"
    architecture = ARCHITECTURE
    defaults = FfGanSettings()

    @classmethod
    @override
    def create_preset(cls, name: str, size: int) -> FfGanSettings:
        if name == "paper":
            return FfGanSettings(batch=8 if size > PAPER_IMAGE_SIZE else 16)
        # `warm_up` is the fraction of the run in which the generator has the pixel loss only.
        shared_settings: dict[str, Any] = SMALL_PRESET_SETTINGS | {"warm_up": 0}
        return FfGanSettings(
            **shared_settings, rate=6e-4, width=16, critic_width=8, augmentation=Augmentation(mirror=0.5)
        )

    @override
    def build(self) -> None:
        self.validate_poses_known()
        settings = self.settings
        labels = self.compute_head_labels()
        self._head_coefficients = self.to_device_tensor(labels.coefficients)
        self._visibility_table = self.to_device_tensor(labels.visibility)
        self.generator = FfGanGenerator(self.data.size, settings.width)
        self._compiled_generator = self.add(
            "generator", self.generator, self.generator.generate_with_mirror, settings.betas
        )
        discriminators = {}
        if settings.weights.adv:
            discriminators["adv"] = FfGanDiscriminator(self.data.size, settings.critic_width)
        self.register_losses(discriminators, has_identity_loss=settings.weights.ip > 0)

    def compute_head_labels(self) -> HeadLabels:
        """Return the labels of the training set, which need the files of the head model and the face mesh."""
        labeler = HeadLabeler()
        return HeadLabels(labeler.fit_training_items(self.data), labeler.compute_visibility_table(self.data.size))

    @override
    def run_generator(self, batch: Batch) -> FfGanOutputs:
        with self.autocast():
            coefficients, faces, mirror_faces = self._compiled_generator(self.images(batch["input"]))
        # `item` is each input's index in the training data.
        head_coefficients = self._head_coefficients.index_select(0, batch["item"])
        return FfGanOutputs(
            scales=[faces],
            target=self.images(batch["target"]),
            mirror_faces=mirror_faces,
            coefficients=coefficients,
            target_coefficients=torch.cat([batch["angles"].deg2rad(), head_coefficients], 1),
            visibility=lookup_visibility(self._visibility_table, batch["angles"]),
        )

    @override
    def compute_discriminator_loss(self, outputs: FfGanOutputs) -> Tensor:
        real_and_generated = torch.cat([outputs.target, outputs.faces])
        return losses.compute_discriminator_loss([self.discriminators["adv"](real_and_generated)])

    @override
    def compute_generator_losses(self, outputs: FfGanOutputs) -> dict[str, Tensor]:
        adversarial_losses = {
            name: losses.compute_adversarial_loss(discriminator(outputs.faces), True)
            for name, discriminator in self.discriminators.items()
        }
        return adversarial_losses | {
            "pixel": losses.compute_pixel_loss(outputs.scales, outputs.target),
            "coefficients": compute_coefficient_loss(outputs.coefficients, outputs.target_coefficients),
            "symmetry": compute_symmetry_loss(outputs.faces, outputs.mirror_faces, outputs.visibility),
            "tv": losses.compute_total_variation(outputs.faces),
        }
