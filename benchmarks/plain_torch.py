"""The baselines for evaluation and training: straightforward eager float32 PyTorch, on the package's networks."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from m2fpa_bench.baselines.m2fpa_gan.discriminators import GlobalDiscriminator, ParsingGuidedDiscriminator
from m2fpa_bench.baselines.m2fpa_gan.generator import M2fpaGenerator
from m2fpa_bench.baselines.m2fpa_gan.presets import M2fpaGanSettings
from m2fpa_bench.models.networks.irnet import IRNet
from m2fpa_bench.models.networks.lightcnn import LightCNN
from m2fpa_bench.training import losses

BATCH_SIZE = 32
_IMAGE_SIZE = 128


def _normalize_images(images: Tensor, device: str) -> Tensor:
    """Move uint8 `images` to `device`, and scale them to [-1, 1]."""
    return images.to(device).contiguous() / 127.5 - 1


def _preprocess_for_lightcnn(images: Tensor) -> Tensor:
    """Convert RGB `images` in [-1, 1] to LightCNN's greyscale crop in [0, 1]."""
    grey_images = (0.299 * images[:, :1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:] + 1) / 2
    return F.interpolate(grey_images[..., 18:126, 10:118], _IMAGE_SIZE, mode="bilinear")


def _preprocess_for_ir50(images: Tensor) -> Tensor:
    """Return IR-50's 112-pixel crop of `images`."""
    return F.interpolate(images[..., :112, 8:120], _IMAGE_SIZE, mode="bilinear")[..., 8:120, 8:120]


def create_evaluation_step(device: str) -> Callable[[np.ndarray], list[Tensor]]:
    """Return a function from uint8 images (N, 128, 128, 3) to four batches of embeddings.

    They are those of LightCNN and IR-50, for the original and for the frontalized images.
    """
    generator = M2fpaGenerator(_IMAGE_SIZE).eval().to(device)
    lightcnn = LightCNN().eval().to(device)
    ir50 = IRNet().eval().to(device)

    @torch.no_grad()
    def embed_batch(images: np.ndarray) -> list[Tensor]:
        originals = _normalize_images(torch.from_numpy(images).to(device).permute(0, 3, 1, 2), device)
        embeddings = []
        for faces in (originals, generator(originals)):
            ir50_crops = _preprocess_for_ir50(faces)
            embeddings.append(lightcnn(_preprocess_for_lightcnn(faces)).cpu())
            embeddings.append((ir50(ir50_crops) + ir50(ir50_crops.flip(3))).cpu())
        return embeddings

    return embed_batch


def create_training_step(settings: M2fpaGanSettings, device: str) -> Callable[[Mapping[str, Tensor]], float]:
    """Return a function that updates the discriminators and then the generator on a batch, and returns its loss."""
    generator = M2fpaGenerator(_IMAGE_SIZE, settings.width).to(device)
    lightcnn = LightCNN().to(device).requires_grad_(False)
    discriminators = nn.ModuleList(
        [
            GlobalDiscriminator(_IMAGE_SIZE, settings.critic_width),
            ParsingGuidedDiscriminator(_IMAGE_SIZE, settings.critic_width),
        ]
    ).to(device)
    generator_optimiser = torch.optim.Adam(generator.parameters(), settings.rate, settings.betas)
    discriminator_optimiser = torch.optim.Adam(discriminators.parameters(), settings.rate, settings.betas)
    loss_weights = dict(settings.weights)

    def compute_identity_loss(generated: Tensor, targets: Tensor) -> Tensor:
        features = lightcnn.compute_pooled_features(_preprocess_for_lightcnn(generated))
        target_features = lightcnn.compute_pooled_features(_preprocess_for_lightcnn(targets))
        return F.mse_loss(features, target_features) + F.mse_loss(lightcnn.fc(features), lightcnn.fc(target_features))

    def train_on_batch(batch: Mapping[str, Tensor]) -> float:
        inputs = _normalize_images(batch["input"], device)
        targets = _normalize_images(batch["target"], device)
        masks = (_normalize_images(batch["masks"], device) + 1) / 2
        scales = generator.generate_all_scales(inputs)
        generated = scales[-1]

        discriminator_optimiser.zero_grad()
        discriminator_loss = sum(
            losses.compute_adversarial_loss(discriminator(targets, masks), True)
            + losses.compute_adversarial_loss(discriminator(generated.detach(), masks), False)
            for discriminator in discriminators
        )
        discriminator_loss.backward()
        discriminator_optimiser.step()

        generator_optimiser.zero_grad()
        loss = loss_weights["pixel"] * losses.compute_pixel_loss(scales, targets)
        loss += loss_weights["tv"] * losses.compute_total_variation(generated)
        loss += loss_weights["ip"] * compute_identity_loss(generated, targets)
        loss += sum(
            losses.compute_adversarial_loss(discriminator(generated, masks), True) for discriminator in discriminators
        )
        loss.backward()
        generator_optimiser.step()
        return loss.item()

    return train_on_batch
