"""The base class of the five GANs: the choice of a preset, the training step, and the export.

A step updates the discriminators and then the generator. A schedule may start with a warm-up, in which the generator
has the pixel loss only. The identity loss, named `ip` (identity preserving) as in the M2FPA paper, is the distance
between a frozen recognizer's features of a generated face and of its target, the true image that it should equal.

A preset is a named set of default settings, `paper` or `small`. Stored names say "critic" for a discriminator and
`rate` for the learning rate. The base class `Method` provides `add`, which gives a network an optimiser and returns the
function to call for its forward pass, and `update`, which takes one optimiser step on a loss.
"""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any, ClassVar, override

import numpy as np
import torch
from torch import Tensor, nn

from m2fpa_bench.core.errors import UserError, validate_choices
from m2fpa_bench.models import Frontalizer, Recognizer
from m2fpa_bench.training import Export, Method, losses
from m2fpa_bench.training.batch import Batch
from m2fpa_bench.training.settings import apply_overrides
from m2fpa_bench.training.setup import TrainingSetup

from .blocks import GAN_PIXEL_FORMAT
from .outputs import GeneratorOutputs
from .settings import MIN_PAPER_STEPS, PAPER_EPOCH_COUNT, PRESET_NAMES, AdversarialSettings

WARM_UP_PHASE = "warm-up"
# The name of the discriminators in state.pt and in the logs. Stored runs depend on it.
_DISCRIMINATORS_KEY = "critics"
_MIN_FEATURE_DISTANCE = 1e-12


class AdversarialMethod[Outputs: GeneratorOutputs](Method):
    """A trainable GAN. A subclass builds its networks, and defines the generator pass and the losses.

    Attributes:
        published_name: The name of a method that we implemented from another paper. It is empty for M2FPA's GAN.
        provenance: How our version relates to the published one, for the caveat: the sentence that tables show with
            the exported model's results.
        architecture: The name of the entry point that builds the generator from a checkpoint.
        trains_discriminators_in_warm_up: Whether the discriminators are also updated during the warm-up.
        main_phase_settings: The settings under which step 0 is already past the warm-up, for timing the full step.
        generator_network_names: The names, as passed to `add`, of the networks that the generator's loss updates.
        generator: The network that is exported. `build` sets it.
        discriminators: The discriminators by name. `register_losses` sets them.
    """

    # The options of `train` that apply. `--without` drops losses, and `--identity` names the identity loss's
    # recognizers.
    options: ClassVar[tuple[str, ...]] = ("preset", "without", "identity")
    # The step can be captured as a CUDA graph.
    capturable = True
    channels_last = True
    published_name = ""
    provenance = "implementation"
    architecture: ClassVar[str]
    trains_discriminators_in_warm_up = False
    main_phase_settings: ClassVar[Mapping[str, float]] = {"warm_up": 0}
    generator_network_names: Sequence[str] = ("generator",)
    generator: Any
    discriminators: nn.ModuleDict

    @classmethod
    @abstractmethod
    def create_preset(cls, name: str, size: int) -> AdversarialSettings:
        """Return the settings of the preset `name` for images of `size` pixels."""

    @classmethod
    def convert_options_to_settings(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return the settings, by dotted key, that options other than `--set` imply."""
        dropped_losses = options.get("without", ())
        validate_choices(dropped_losses, list(dict(cls.defaults.weights)), "Cannot drop")
        return {f"weights.{name}": 0 for name in dropped_losses}

    @classmethod
    @override
    def resolve_settings(cls, setup: TrainingSetup, image_count: int, size: int) -> Any:
        stored_settings = (
            None if setup.stored_settings is None else cls.restore_settings(setup.stored_settings, image_count)
        )
        overrides = setup.collect_overrides(
            preset=setup.options.get("preset"), **cls.convert_options_to_settings(setup.options)
        )
        default_preset_name = stored_settings.preset if stored_settings else "paper"
        preset_name = str(overrides.pop("preset", default_preset_name)).lower()
        validate_choices([preset_name], PRESET_NAMES, "Unknown preset")
        # A continued run keeps its stored copy of its preset, even if the preset has changed since.
        if stored_settings and stored_settings.preset == preset_name:
            return apply_overrides(stored_settings, overrides)
        settings = apply_overrides(cls.create_preset(preset_name, size), overrides)
        if preset_name == "paper" and stored_settings is None and "steps" not in overrides:
            steps_for_epochs = PAPER_EPOCH_COUNT * (image_count // settings.batch)
            return apply_overrides(settings, {"steps": max(MIN_PAPER_STEPS, steps_for_epochs)})
        return settings

    @override
    def get_startup_messages(self) -> list[str]:
        steps_for_epochs = PAPER_EPOCH_COUNT * (len(self.data) // self.batch_size)
        is_lengthened = self.steps == MIN_PAPER_STEPS and steps_for_epochs < self.steps
        if self.settings.preset != "paper" or not is_lengthened:
            return []
        return [
            f"{PAPER_EPOCH_COUNT} epochs would be only {steps_for_epochs:,} steps on this data, so the schedule has "
            f"the paper preset's minimum of {MIN_PAPER_STEPS:,}. `--set steps=N` gives another length."
        ]

    @override
    def rate_at(self, step: int) -> float:
        return self.settings.compute_learning_rate(step)

    @override
    def get_phase(self, step: int) -> str:
        return WARM_UP_PHASE if self.settings.is_warm_up_step(step) else super().get_phase(step)

    def register_losses(self, discriminators: Mapping[str, nn.Module], has_identity_loss: bool) -> None:
        """Add the discriminators, load the recognizers, and compile the losses. Call this last in `build`.

        Args:
            discriminators: The discriminators by name. They share one optimiser, and there may be none.
            has_identity_loss: Whether to load the recognizers of `--identity`.
        """
        self.discriminators = nn.ModuleDict(discriminators)
        if discriminators:
            self._compiled_discriminator_loss = self.add(
                _DISCRIMINATORS_KEY,
                self.discriminators,
                self.compute_discriminator_loss,
                self.settings.betas,
                rate=self.settings.rate * self.settings.critic_rate,
            )
        recognizers = self._load_identity_recognizers() if has_identity_loss else []
        self.frozen_recognizers = [
            self.move_to_device(losses.FrozenRecognizer(recognizer, self.data.size, self.engine.device))
            for recognizer in recognizers
        ]
        self._compiled_generator_losses = self.compile_if_enabled(self.compute_generator_losses, "the losses")
        self._compiled_identity_loss = self.compile_if_enabled(self.compute_identity_loss, "the identity loss")

    def _load_identity_recognizers(self) -> list[Recognizer]:
        try:
            return self.load_identity_recognizers()
        except UserError as error:
            hint = "These weights serve the identity loss; --without ip trains without them."
            raise UserError(f"{error}\n{hint}") from None

    def validate_poses_known(self) -> None:
        """Raise a UserError if a training image lacks its pitch or yaw."""
        if np.isnan(self.data.angles).any():
            raise UserError("This method needs the pose of every training image. Give each its yaw and pitch.")

    @abstractmethod
    def run_generator(self, batch: Batch) -> Outputs:
        """Generate faces for `batch`, and return them with all else that the losses read."""

    @abstractmethod
    def compute_discriminator_loss(self, outputs: Outputs) -> Tensor:
        """Return the scalar loss that all discriminators minimise."""

    @abstractmethod
    def compute_generator_losses(self, outputs: Outputs) -> dict[str, Tensor]:
        """Return the generator's unweighted losses other than `ip`, each under the name of its weight."""

    def compute_warm_up_loss(self, outputs: Outputs) -> Tensor:
        """Return the generator's loss during the warm-up."""
        return losses.compute_pixel_loss(outputs.scales, outputs.target)

    def compute_feature_distance(self, generated_features: Tensor, target_features: Tensor) -> Tensor:
        """Return the scalar distance between a recognizer's features of the generated faces and of their targets."""
        return losses.compute_relative_distance(generated_features, target_features)

    def _compute_scaled_feature_distance(self, generated_features: Tensor, target_features: Tensor) -> Tensor:
        """Return the feature distance, divided by the targets' distance from zero if `relative_identity` is set.

        The division gives every recognizer the same weight, whatever the scale of its features. Only the GANs whose
        distance is not already relative have this setting.
        """
        distance = self.compute_feature_distance(generated_features, target_features)
        if not getattr(self.settings, "relative_identity", False):
            return distance
        distance_from_zero = self.compute_feature_distance(0 * target_features, target_features)
        return distance / distance_from_zero.clamp(min=_MIN_FEATURE_DISTANCE)

    def compute_identity_loss(self, outputs: Outputs) -> dict[str, Tensor]:
        """Return `{"ip": loss}`, summed over the recognizers, or an empty dict if there is no recognizer."""
        distances = [
            recognizer.compute_identity_distance(outputs.faces, outputs.target, self._compute_scaled_feature_distance)
            for recognizer in self.frozen_recognizers
        ]
        return {"ip": torch.stack(distances).sum()} if distances else {}

    @override
    def step(self, batch: Batch) -> dict[str, Tensor]:
        if self.phase == WARM_UP_PHASE:
            return self._run_warm_up_step(batch)
        discriminator_losses = {}
        for update_index in range(self.settings.generator_steps):
            outputs = self.run_generator(batch)
            # The identity loss does not depend on the discriminators, so a GPU computes it during their update.
            # `alongside` starts it on a second CUDA stream, and returns a function that waits for its result.
            with self.autocast():
                wait_for_identity_loss = self.alongside(partial(self._compiled_identity_loss, outputs))
            if self.discriminators and update_index == 0:
                discriminator_losses = self._update_discriminators(outputs)
            with self.autocast():
                unordered_losses = self._compiled_generator_losses(outputs) | wait_for_identity_loss()
            generator_losses = self._update_generator(unordered_losses)
        return generator_losses | discriminator_losses

    def _run_warm_up_step(self, batch: Batch) -> dict[str, Tensor]:
        outputs = self.run_generator(batch)
        loss = self.compute_warm_up_loss(outputs)
        self.update(self.generator_network_names, loss)
        step_losses = {"warm_up": loss}
        if self.trains_discriminators_in_warm_up:
            step_losses |= self._update_discriminators(outputs)
        return step_losses

    def _update_discriminators(self, outputs: Outputs) -> dict[str, Tensor]:
        """Update the discriminators, and return their loss under its name in the logs."""
        self.discriminators.requires_grad_(True)
        with self.autocast():
            loss = self._compiled_discriminator_loss(outputs.detach_tensors())
        self.update(_DISCRIMINATORS_KEY, loss)
        # The generator's backward pass then skips the gradients of the discriminators' weights.
        self.discriminators.requires_grad_(False)
        return {f"loss/{_DISCRIMINATORS_KEY}": loss}

    def _update_generator(self, unordered_losses: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Update the generator on the weighted sum of the losses, and return them in the order of their weights."""
        weights = dict(self.settings.weights)
        ordered_losses = {name: unordered_losses[name] for name in weights if name in unordered_losses}
        weighted_losses = [weights[name] * loss for name, loss in ordered_losses.items()]
        self.update(self.generator_network_names, torch.stack(weighted_losses).sum())
        return ordered_losses

    @cached_property
    def _mean_face(self) -> np.ndarray | None:
        """The mean training target, a trivial output to beat. None without targets or with too few subjects."""
        return self.data.compute_mean_face() if self.paired else None

    def _format_caveat(self) -> str:
        if not self.published_name:
            return ""
        warm_up_clause = ", with a warm-up on the pixel loss" if self.settings.warm_up else ""
        return f"{self.published_name} is m2fpa-bench's {self.provenance}{warm_up_clause}."

    def create_frontalizer(self) -> Frontalizer:
        """Wrap the generator, without copying it, as a model that `evaluate` can run."""
        return Frontalizer(
            "",
            self.generator,
            size=self.data.size,
            # The generator's inputs besides the faces, such as `landmarks`.
            needs=tuple(getattr(self.generator, "needs", ())),
            mean_face=self._mean_face,
            caveat=self._format_caveat(),
            **GAN_PIXEL_FORMAT,
        )

    @override
    def export(self) -> Export:
        arguments = {"size": self.data.size, "width": self.settings.width}
        return Export(self.create_frontalizer(), self.architecture, arguments)
