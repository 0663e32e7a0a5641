"""`train --method tp-gan`: TP-GAN's settings and its generator pass. `losses.py` has the formulas of its losses.

The generator has a global pathway for the whole face, and a local pathway for each of four patches: the two eyes, the
nose and the mouth. The identity code is the global pathway's bottleneck. A target is the true frontal image, and a
right-facing face has its nose pointing to the image's right.

The base classes are in the package `gan`. Among the settings, `rate` is the learning rate, `batch` the batch size, and
`width` and `critic_width` the first layer's channels in the generator and in a discriminator. `self.add` gives a
network an optimiser and returns the function to call for its forward pass, compiled if the run compiles. `self.images`
converts uint8 images to floats from -1 to 1. `generator_steps` is the number of generator updates on each batch.
"""

from dataclasses import dataclass
from typing import override

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn
from torch.nn import functional as F

from m2fpa_bench.training import Augmentation, losses
from m2fpa_bench.training.batch import Batch

from ..gan.method import AdversarialMethod
from ..gan.outputs import GeneratorOutputs
from ..gan.settings import PAPER_IMAGE_SIZE, SMALL_PRESET_SETTINGS, AdamBeta, AdversarialSettings, LossWeights
from . import patches
from .losses import (
    compute_patch_loss,
    compute_pixel_loss,
    compute_smoothed_log_loss,
    compute_symmetry_loss,
    compute_total_variation,
)
from .networks import ARCHITECTURE, NOISE_SIZE, TpGanGenerator, create_tp_gan_discriminator

_NOISE_STD = 0.02
# A uniform value of exactly 0 would give an infinite normal one.
_MIN_UNIFORM_VALUE = 1e-7
_DROPOUT_PROBABILITY = 0.7
# LightCNN-29 is a recognizer. The output of its last pooling layer arrives flattened, and is identified by its number
# of values.
_LIGHTCNN_POOLED_VALUE_COUNT = 8192
_LIGHTCNN_POOLED_POSITION_COUNT = 64


class TpGanLossWeights(LossWeights):
    """The weight of each loss.

    `pixel` and `patches` are L1 losses on the whole face and on the four patches. `adv` is the adversarial loss, `ip`
    (identity preserving) the distance between a frozen recognizer's features of a face and of its target, `symmetry`
    the L1 between a face's halves, `subject` the cross-entropy of a classifier on the identity code, and `tv` total
    variation.
    """

    pixel: NonNegativeFloat = 1
    patches: NonNegativeFloat = 3
    symmetry: NonNegativeFloat = 0.3
    adv: NonNegativeFloat = 20
    ip: NonNegativeFloat = 40
    subject: NonNegativeFloat = 10
    tv: NonNegativeFloat = 1e-3


class TpGanSettings(AdversarialSettings):
    """TP-GAN's settings.

    With `relative_identity`, `AdversarialMethod` divides the result of `compute_feature_distance` by the magnitude of
    the targets' features.
    """

    batch: int = 10
    rate: float = 1e-4
    betas: tuple[AdamBeta, AdamBeta] = (0.9, 0.999)
    generator_steps: int = 2
    relative_identity: bool = False
    weights: TpGanLossWeights = TpGanLossWeights()


@dataclass(frozen=True)
class TpGanOutputs(GeneratorOutputs):
    """The outputs of both pathways and their targets. Items with a left-facing input are mirrored throughout.

    Attributes:
        generated_patches: The four patches from the local pathways.
        target_patches: The same four patches, cropped from `target`.
        identity_code: (N, 4 * width), the global pathway's bottleneck after dropout.
        subject_indices: (N,), the subject of each input.
    """

    generated_patches: list[Tensor]
    target_patches: list[Tensor]
    identity_code: Tensor
    subject_indices: Tensor


def _convert_to_normal_noise(uniform_noise: Tensor) -> Tensor:
    """Map uniform values to normal ones with a standard deviation of `_NOISE_STD`, by the inverse CDF."""
    return _NOISE_STD * 2**0.5 * torch.erfinv(2 * uniform_noise.clamp(min=_MIN_UNIFORM_VALUE) - 1)


def _apply_dropout(values: Tensor, uniform_noise: Tensor) -> Tensor:
    """Apply dropout with the batch's own noise, so that it does not depend on the number of processes."""
    return values * (uniform_noise >= _DROPOUT_PROBABILITY) / (1 - _DROPOUT_PROBABILITY)


class TpGan(AdversarialMethod[TpGanOutputs]):
    """TP-GAN. A left-facing input and its target are mirrored, so the networks only see right-facing faces."""

    published_name = "TP-GAN"
    architecture = ARCHITECTURE
    defaults = TpGanSettings()
    generator_network_names = ("global", "local", "classifier")

    @classmethod
    @override
    def create_preset(cls, name: str, size: int) -> TpGanSettings:
        if name == "paper":
            return TpGanSettings(batch=4 if size > PAPER_IMAGE_SIZE else 10)
        return TpGanSettings(
            **SMALL_PRESET_SETTINGS,
            rate=1e-3,
            generator_steps=1,
            width=8,
            critic_width=8,
            augmentation=Augmentation(colour=0.15, shift=2),
            relative_identity=True,
            weights=TpGanLossWeights(ip=200),
        )

    @override
    def build(self) -> None:
        self.validate_poses_known()
        settings = self.settings
        self.generator = TpGanGenerator(self.data.size, settings.width)
        # `whole` is the global pathway. Its optimiser has only that, but the returned function runs both pathways.
        self._compiled_generator = self.add("global", self.generator.whole, self.generator.run_pathways, settings.betas)
        self.add("local", self.generator.local, betas=settings.betas)
        identity_code_size = 4 * settings.width
        self.classifier = nn.Linear(identity_code_size, len(self.data.subjects))
        self.add("classifier", self.classifier, betas=settings.betas)
        # The generator's noise, then one value for the dropout of each element of the identity code.
        self.noise_count = NOISE_SIZE + identity_code_size
        discriminators = {}
        if settings.weights.adv:
            discriminators["adv"] = create_tp_gan_discriminator(settings.critic_width)
        self.register_losses(discriminators, has_identity_loss=settings.weights.ip > 0)

    @override
    def run_generator(self, batch: Batch) -> TpGanOutputs:
        input_faces = self.images(batch["input"])
        pose = batch["angles"]
        uniform_noise, dropout_noise = batch["noise"].tensor_split([NOISE_SIZE], dim=1)
        normal_noise = _convert_to_normal_noise(uniform_noise)
        with self.autocast():
            pathway_outputs = self._compiled_generator(input_faces, pose, batch["landmarks"], normal_noise)
        target = patches.mirror_left_facing_images(self.images(batch["target"]), pose)
        target_landmarks = patches.mirror_left_facing_landmarks(batch["target_landmarks"], pose, self.data.size)
        frontal_yaw = torch.zeros_like(pose[:, 1])
        return TpGanOutputs(
            scales=[faces.float() for faces in pathway_outputs.scales],
            target=target,
            generated_patches=[patch.float() for patch in pathway_outputs.frontal_patches],
            target_patches=patches.crop_patches(target, target_landmarks, frontal_yaw),
            identity_code=_apply_dropout(pathway_outputs.identity_code.float(), dropout_noise),
            subject_indices=batch["subject"],
        )

    @override
    def compute_discriminator_loss(self, outputs: TpGanOutputs) -> Tensor:
        real_logits = self.discriminators["adv"](outputs.target)
        generated_logits = self.discriminators["adv"](outputs.faces)
        return compute_smoothed_log_loss(real_logits) + losses.compute_adversarial_loss(generated_logits, False)

    @override
    def compute_warm_up_loss(self, outputs: TpGanOutputs) -> Tensor:
        pixel_loss = compute_pixel_loss(outputs.scales, outputs.target)
        patch_loss = compute_patch_loss(outputs.generated_patches, outputs.target_patches)
        return self.settings.weights.pixel * pixel_loss + self.settings.weights.patches * patch_loss

    @override
    def compute_generator_losses(self, outputs: TpGanOutputs) -> dict[str, Tensor]:
        generator_losses = {
            "pixel": compute_pixel_loss(outputs.scales, outputs.target),
            "patches": compute_patch_loss(outputs.generated_patches, outputs.target_patches),
            "symmetry": compute_symmetry_loss(outputs.scales),
        }
        for name, discriminator in self.discriminators.items():
            generator_losses[name] = compute_smoothed_log_loss(discriminator(outputs.faces))
        subject_logits = self.classifier(outputs.identity_code).float()
        generator_losses["subject"] = F.cross_entropy(subject_logits, outputs.subject_indices)
        generator_losses["tv"] = compute_total_variation(outputs.faces)
        return generator_losses

    @override
    def compute_feature_distance(self, generated_features: Tensor, target_features: Tensor) -> Tensor:
        """Return the L1 distance, averaged over the channels and summed over the spatial positions."""
        is_pooling_layer = generated_features[0].numel() == _LIGHTCNN_POOLED_VALUE_COUNT
        position_count = _LIGHTCNN_POOLED_POSITION_COUNT if is_pooling_layer else 1
        return position_count * F.l1_loss(generated_features.float(), target_features.float())
