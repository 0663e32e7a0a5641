"""`train --method m2fpa-gan`: the M2FPA paper's networks and losses.

`pixel` is the L1 loss against the target, the true frontal image. `adv1` and `adv2` are the adversarial losses of the
global and the parsing-guided discriminator. `ip` (identity preserving) compares a frozen recognizer's features, and
`tv` is total variation. With `--generator`, a user's network takes the place of the paper's generator under the same
losses.

The base classes are in the package `gan`. Among the settings, `rate` is the learning rate, `batch` the batch size, and
`width` and `critic_width` the first layer's channels in the generator and in a discriminator. `self.add` gives a
network an optimiser and returns the function to call for its forward pass, compiled if the run compiles. `self.images`
converts uint8 images to floats from -1 to 1.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, override

import torch
from torch import Tensor, nn

from m2fpa_bench.core.errors import UserError
from m2fpa_bench.core.plugins import import_object, is_import_path
from m2fpa_bench.models.backends.thin_convolution import ThinConv2d
from m2fpa_bench.training import Export, losses
from m2fpa_bench.training.batch import Batch
from m2fpa_bench.training.settings import parse_source_and_arguments
from m2fpa_bench.training.setup import TrainingSetup

from ..gan.method import AdversarialMethod
from ..gan.outputs import GeneratorOutputs
from .discriminators import GlobalDiscriminator, ParsingGuidedDiscriminator
from .generator import ARCHITECTURE, M2fpaGenerator
from .migrations import migrate_settings
from .presets import LOSS_NAMES, OPTIONAL_LOSS_NAMES, M2fpaGanSettings, create_preset_settings

_DISCRIMINATOR_CLASSES = {"adv1": GlobalDiscriminator, "adv2": ParsingGuidedDiscriminator}
_SEED_MODULUS = 2**64


@dataclass(frozen=True)
class M2fpaOutputs(GeneratorOutputs):
    """The generated faces, with the targets' hair, skin and feature `masks` (N, 3, size, size) if `adv2` is used."""

    masks: Tensor | None


def _build_user_generator(specification: str, size: int) -> nn.Module:
    """Build the network that `specification`, the value of `--generator`, names for images of `size` pixels."""
    source, arguments = parse_source_and_arguments(specification)
    if not is_import_path(source):
        raise UserError(f"Write --generator as package.module:build,key=value, not {specification!r}.")
    try:
        network = import_object(source)(size, **arguments)
    except Exception as error:  # A user's code can raise anything.
        raise UserError(f"Could not build a generator from {source}: {error.__cause__ or error!r:.500}") from error
    if not isinstance(network, nn.Module):
        raise UserError(f"{source} returned a {type(network).__name__}. It must return a torch.nn.Module.")
    return network


def _sort_and_validate_scales(generated: Any, inputs: Tensor) -> list[Tensor]:
    """Return a generator's output, one tensor or several, as a list with the smallest faces first."""
    unsorted_scales = generated if isinstance(generated, tuple | list) else [generated]
    scales = sorted(unsorted_scales, key=lambda faces: faces.shape[-1])
    if scales[-1].shape != inputs.shape or any(inputs.shape[-1] % faces.shape[-1] for faces in scales):
        shapes = [tuple(faces.shape) for faces in scales]
        raise UserError(
            f"The generator returned the shapes {shapes} for {tuple(inputs.shape)}. "
            "Return a face of the input's shape, and any others at a half, a quarter and so on."
        )
    return scales


class M2fpaGan(AdversarialMethod[M2fpaOutputs]):
    """The GAN of the M2FPA paper."""

    architecture = ARCHITECTURE
    defaults = M2fpaGanSettings()
    options = (*AdversarialMethod.options, "generator")

    @classmethod
    @override
    def create_preset(cls, name: str, size: int) -> M2fpaGanSettings:
        return create_preset_settings(name, size)

    @classmethod
    @override
    def restore_settings(cls, stored_settings: Mapping[str, Any], image_count: int) -> M2fpaGanSettings:
        return super().restore_settings(migrate_settings(stored_settings, image_count), image_count)

    @classmethod
    @override
    def convert_options_to_settings(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        unknown_names = set(options.get("without", ())) - set(OPTIONAL_LOSS_NAMES)
        if unknown_names:
            raise UserError(
                f"Cannot drop {min(unknown_names)!r}. The optional losses are {', '.join(OPTIONAL_LOSS_NAMES)}."
            )
        loss_names = None
        if "without" in options:
            loss_names = [name for name in LOSS_NAMES if name not in options["without"]]
        return {"generator": options.get("generator"), "losses": loss_names}

    @classmethod
    @override
    def resolve_settings(cls, setup: TrainingSetup, image_count: int, size: int) -> M2fpaGanSettings:
        settings = super().resolve_settings(setup, image_count, size)
        # A stored run must not get code imported merely by naming it.
        if settings.generator and "generator" not in {*setup.options, *setup.collect_overrides()}:
            raise UserError(
                f"This run began with code as its generator, so name it again: --generator {settings.generator}."
            )
        if "pixel" not in settings.losses:
            raise UserError("The losses must include pixel. To train without it, set weights.pixel=0.")
        return settings

    @override
    def build(self) -> None:
        if "adv2" in self.settings.losses and not self.data.has_masks:
            raise UserError(
                "adv2 needs masks, and this set was prepared with --parser none. Add --without adv2, or "
                "prepare it again."
            )
        # Eager means not compiled.
        self._eager_generator: Callable[..., Any]
        if self.settings.generator:
            self.generator = _build_user_generator(self.settings.generator, self.data.size)
            self._eager_generator = self.generator
        else:
            self.generator = M2fpaGenerator(self.data.size, self.settings.width)
            # The same convolution with the same weights, factorised to train faster with its three output channels.
            self.generator.conv7 = ThinConv2d(self.generator.conv7)
            self._eager_generator = self.generator.generate_all_scales
        self.channels_last = losses.supports_channels_last(self.generator)
        self._compiled_generator = self.add("generator", self.generator, self._eager_generator, self.settings.betas)
        self.register_losses(self._build_discriminators(), has_identity_loss="ip" in self.settings.losses)

    def _build_discriminators(self) -> dict[str, nn.Module]:
        """Build the discriminators of the enabled losses.

        Each has its own seed, so that its initial weights do not depend on which losses an ablation drops.
        """
        discriminators = {}
        for seed_offset, (name, discriminator_class) in enumerate(_DISCRIMINATOR_CLASSES.items(), 1):
            # This reseeds torch's global generator, whose state `Method` restores after `build`.
            torch.default_generator.manual_seed((self.setup.seed + seed_offset) % _SEED_MODULUS)
            if name in self.settings.losses:
                discriminators[name] = discriminator_class(self.data.size, self.settings.critic_width)
        return discriminators

    def _generate_with(self, generator_function: Callable[..., Any], batch: Batch) -> M2fpaOutputs:
        """Run the eager or the compiled generator on `batch`, with the extra inputs that it lists in `needs`."""
        inputs = self.images(batch["input"])
        available_extras = {
            "pose": batch["angles"],
            "landmarks": batch["landmarks"],
            "target_pose": batch["target_angles"],
        }
        extras = {name: available_extras[name] for name in getattr(self.generator, "needs", ())}
        with self.autocast():
            generated = generator_function(inputs, **extras)
        scales = _sort_and_validate_scales(generated, inputs)
        masks = None
        if "adv2" in self.discriminators:
            masks = (self.images(batch["masks"]) + 1) / 2
        return M2fpaOutputs([faces.float() for faces in scales], self.images(batch["target"]), masks)

    @override
    def run_generator(self, batch: Batch) -> M2fpaOutputs:
        return self._generate_with(self._compiled_generator, batch)

    @override
    def compute_discriminator_loss(self, outputs: M2fpaOutputs) -> Tensor:
        real_and_generated = torch.cat([outputs.target, outputs.faces])
        masks = None if outputs.masks is None else outputs.masks.repeat(2, 1, 1, 1)
        logits = [discriminator(real_and_generated, masks) for discriminator in self.discriminators.values()]
        return losses.compute_discriminator_loss(logits)

    @override
    def compute_generator_losses(self, outputs: M2fpaOutputs) -> dict[str, Tensor]:
        generator_losses = {"pixel": losses.compute_pixel_loss(outputs.scales, outputs.target)}
        for name, discriminator in self.discriminators.items():
            generator_losses[name] = losses.compute_adversarial_loss(discriminator(outputs.faces, outputs.masks), True)
        if "tv" in self.settings.losses:
            generator_losses["tv"] = losses.compute_total_variation(outputs.faces)
        return generator_losses

    @override
    def compute_debug_outputs(self, batch: Batch) -> dict[str, Tensor]:
        """Return each weighted loss's share of the gradient at the generated faces, and a picture of some faces."""
        with torch.no_grad():
            outputs = self._generate_with(self._eager_generator, batch)
        faces = outputs.faces.requires_grad_()
        with self.autocast():
            generator_losses = self.compute_generator_losses(outputs) | self.compute_identity_loss(outputs)
        weights = dict(self.settings.weights)
        gradient_norms = {}
        for name, loss in generator_losses.items():
            (gradient,) = torch.autograd.grad(loss, faces)
            gradient_norms[name] = weights[name] * gradient.norm()
        total_norm = sum(gradient_norms.values())
        shares = {f"gradient_share/{name}": norm / total_norm for name, norm in gradient_norms.items()}
        picture = losses.create_image_grid(self.images(batch["input"]), faces.detach(), outputs.target)
        return shares | {"input, output, target": picture}

    @override
    def export(self) -> Export:
        if not self.settings.generator:
            return super().export()
        source, arguments = parse_source_and_arguments(self.settings.generator)
        return Export(self.create_frontalizer(), source, {"size": self.data.size} | arguments)
