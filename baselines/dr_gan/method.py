"""`train --method dr-gan`: DR-GAN's settings and losses.

One discriminator predicts a face's subject, its pose, and whether it is real. The generator learns to make it predict
the input's subject, the requested pose, and "real". So DR-GAN needs only labels, and no image of the requested pose,
unless a pixel loss or a warm-up is added. The warm-up is the first part of a run, in which the generator has the pixel
loss only. Either needs `paired` data: each input with a target, the true image that the generator should produce.

The base classes are in the package `gan`. Among the settings, `rate` is the learning rate, `batch` the batch size, and
`width` and `critic_width` the first layer's channels in the generator and in a discriminator. `self.add` gives a
network an optimiser and returns the function to call for its forward pass, compiled if the run compiles. `self.images`
converts uint8 images to floats from -1 to 1. `generator_steps` is the number of generator updates on each batch.
"""

from dataclasses import dataclass
from typing import Annotated, override

from pydantic import Field, NonNegativeFloat
from torch import Tensor
from torch.nn import functional as F

from m2fpa_bench.core import frame
from m2fpa_bench.training import Augmentation, losses
from m2fpa_bench.training.batch import Batch
from m2fpa_bench.training.setup import TrainingSetup

from ..gan.method import AdversarialMethod
from ..gan.outputs import GeneratorOutputs
from ..gan.pair_swap import swap_input_and_target_randomly
from ..gan.settings import SMALL_PRESET_SETTINGS, AdversarialSettings, LossWeights
from .networks import ARCHITECTURE, NOISE_SIZE, DrGanDiscriminator, DrGanGenerator

# The columns of a batch's uniform `noise`. Column 0 is read by `swap_input_and_target_randomly`.
_POSE_NOISE_COLUMN = 1
_FIRST_GENERATOR_NOISE_COLUMN = 2
# The probability that a target is any other view of the input's scene, in place of the frontal one.
# A scene is a subject's images that differ only in pose. The data loader reads this as `other_views`.
_OTHER_VIEW_PROBABILITY = 1 / 3
# The one discriminator's name in stored runs.
_DISCRIMINATOR_NAME = "all"


class DrGanLossWeights(LossWeights):
    """The weights of the adversarial, subject, pose and pixel losses. The published DR-GAN has no pixel loss."""

    adv: NonNegativeFloat = 1
    subject: NonNegativeFloat = 1
    pose: NonNegativeFloat = 1
    pixel: NonNegativeFloat = 0


class DrGanSettings(AdversarialSettings):
    """DR-GAN's settings.

    Attributes:
        rate_after_warm_up: The factor on the learning rate outside the warm-up. At the full rate, a small
            discriminator degrades the faces of a warmed-up generator to noise.
    """

    batch: int = 8
    generator_steps: int = 2
    weights: DrGanLossWeights = DrGanLossWeights()
    rate_after_warm_up: Annotated[float, Field(gt=0, le=1)] = 1

    @override
    def compute_learning_rate(self, step: int) -> float:
        scheduled_rate = super().compute_learning_rate(step)
        return scheduled_rate if self.is_warm_up_step(step) else scheduled_rate * self.rate_after_warm_up

    @property
    def needs_pairs(self) -> bool:
        """Whether a pixel loss is computed, which needs a target image for each input."""
        return bool(self.warm_up or self.weights.pixel)


@dataclass(frozen=True)
class DrGanOutputs(GeneratorOutputs):
    """The generated faces and their labels. `target` is an empty tensor when training without pairs.

    Attributes:
        input_faces: (N, 3, size, size), which are also the discriminator's real examples.
        subject_indices: (N,), the subject of each input.
        input_angles: (N, 2), the pitch and yaw of each input, in degrees.
        requested_angles: (N, 2), the pitch and yaw that the generator was given, in degrees.
    """

    input_faces: Tensor
    subject_indices: Tensor
    input_angles: Tensor
    requested_angles: Tensor


def _compute_pose_loss(predicted_radians: Tensor, expected_degrees: Tensor) -> Tensor:
    return (predicted_radians - expected_degrees.deg2rad()).square().sum(1).mean()


class DrGan(AdversarialMethod[DrGanOutputs]):
    """DR-GAN, which generates a face at any pose."""

    published_name = "DR-GAN"
    architecture = ARCHITECTURE
    defaults = DrGanSettings()
    # The options of `train` that apply: `--preset`, and `--without`, which sets a loss's weight to 0.
    options = ("preset", "without")
    paired = False
    # The number of uniform random values that each item has in a batch's `noise`.
    noise_count = _FIRST_GENERATOR_NOISE_COLUMN + NOISE_SIZE
    # The discriminator must classify the subjects before its subject loss is of use to the generator.
    trains_discriminators_in_warm_up = True

    def __init__(self, setup: TrainingSetup) -> None:
        # `paired` decides how the data is loaded, so it is set first. It depends on neither the images' count nor size.
        self.paired = self.resolve_settings(setup, 0, frame.DEFAULT_SIZE).needs_pairs
        self.other_views = _OTHER_VIEW_PROBABILITY if self.paired else 0
        super().__init__(setup)

    @classmethod
    @override
    def create_preset(cls, name: str, size: int) -> DrGanSettings:
        if name == "paper":
            return DrGanSettings(augmentation=Augmentation(shift=4))
        return DrGanSettings(
            **SMALL_PRESET_SETTINGS,
            rate=1e-3,
            generator_steps=1,
            rate_after_warm_up=0.003,
            width=24,
            critic_width=16,
            augmentation=Augmentation(mirror=0.5),
        )

    @override
    def build(self) -> None:
        self.validate_poses_known()
        self.generator = DrGanGenerator(self.data.size, self.settings.width)
        self._compiled_generator = self.add("generator", self.generator, betas=self.settings.betas)
        self._training_angles = self.to_device_tensor(self.data.angles)
        discriminator = DrGanDiscriminator(len(self.data.subjects), self.settings.critic_width)
        self.register_losses({_DISCRIMINATOR_NAME: discriminator}, has_identity_loss=False)

    def _sample_training_angles(self, uniform_noise: Tensor) -> Tensor:
        """Return the angles (N, 2) of random training images, one for each value of `uniform_noise` (N,)."""
        indices = (uniform_noise.double() * len(self._training_angles)).long()
        return self._training_angles[indices]

    @override
    def run_generator(self, batch: Batch) -> DrGanOutputs:
        if self.paired:
            batch = swap_input_and_target_randomly(batch)
        input_faces = self.images(batch["input"])
        generator_noise = 2 * batch["noise"][:, _FIRST_GENERATOR_NOISE_COLUMN:] - 1
        if self.paired:
            requested_angles = batch["target_angles"]
            target = self.images(batch["target"])
        else:
            requested_angles = self._sample_training_angles(batch["noise"][:, _POSE_NOISE_COLUMN])
            target = input_faces[:0]
        with self.autocast():
            faces = self._compiled_generator(input_faces, requested_angles, generator_noise)
        return DrGanOutputs(
            scales=[faces.float()],
            target=target,
            input_faces=input_faces,
            subject_indices=batch["subject"],
            input_angles=batch["angles"],
            requested_angles=requested_angles,
        )

    @override
    def compute_discriminator_loss(self, outputs: DrGanOutputs) -> Tensor:
        discriminator = self.discriminators[_DISCRIMINATOR_NAME]
        real_predictions = discriminator(outputs.input_faces)
        generated_predictions = discriminator(outputs.faces)
        real_loss = losses.compute_adversarial_loss(real_predictions.real_logits, True)
        generated_loss = losses.compute_adversarial_loss(generated_predictions.real_logits, False)
        subject_loss = F.cross_entropy(real_predictions.subject_logits, outputs.subject_indices)
        pose_loss = _compute_pose_loss(real_predictions.pose_radians, outputs.input_angles)
        return real_loss + generated_loss + subject_loss + pose_loss

    @override
    def compute_generator_losses(self, outputs: DrGanOutputs) -> dict[str, Tensor]:
        predictions = self.discriminators[_DISCRIMINATOR_NAME](outputs.faces)
        generator_losses = {
            "adv": losses.compute_adversarial_loss(predictions.real_logits, True),
            "subject": F.cross_entropy(predictions.subject_logits, outputs.subject_indices),
            "pose": _compute_pose_loss(predictions.pose_radians, outputs.requested_angles),
        }
        if self.settings.weights.pixel:
            generator_losses["pixel"] = losses.compute_pixel_loss(outputs.scales, outputs.target)
        return generator_losses
