"""What a `Method` may do in a step: several optimisers, shared losses, and repeated or skipped updates."""

import copy
from typing import override

import pytest
import torch
from torch import nn

from m2fpa_bench.baselines.train import train
from m2fpa_bench.models.engine import Engine
from m2fpa_bench.training import Export, Method, Settings, loop
from m2fpa_bench.training.data import DatasetPart
from m2fpa_bench.training.setup import TrainingSetup
from tests.support import create_frontalizer, run_command, spawn_command
from tests.training.support import load_network_states

IRREGULAR_METHOD = "tests.training.test_method_interface:IrregularMethod"


class Autoencoder(nn.Module):
    """Its encoder has a parameter that never gets a gradient."""

    def __init__(self, size):
        super().__init__()
        self.encoder = nn.Conv2d(3, 4, 1)
        self.decoder = nn.Sequential(nn.Conv2d(4, 3, 1), nn.Sigmoid())
        self.encoder.unused = nn.Linear(2, 2)

    def forward(self, images):
        return self.decoder(self.encoder(images))


class IrregularSettings(Settings):
    batch: int = 4
    steps: int = 4
    joint_update: bool = True


def count_discriminator_updates(step):
    return 0 if step % 2 else 2


def compute_discriminator_loss(discriminator, generated, targets):
    return (discriminator(generated.detach()) - discriminator(targets) - 1).square().mean()


def compute_generator_loss(discriminator, generated, targets):
    return (generated - targets).square().mean() + discriminator(generated).mean()


class IrregularMethod(Method):
    """One loss trains two networks, and a discriminator is updated twice in even steps and not at all in odd ones."""

    defaults = IrregularSettings()
    capturable = True
    other_views = 1

    @override
    def build(self):
        self.autoencoder = Autoencoder(64)
        self.discriminator = nn.Conv2d(3, 1, 1)
        decoder = self.autoencoder.decoder
        self.add("encoder", self.autoencoder.encoder, rate=self.settings.rate / 2)
        self.add("decoder", decoder, optimiser=torch.optim.SGD(decoder.parameters(), lr=0.1, momentum=0.9))
        self.add("discriminator", self.discriminator)

    @override
    def rate_at(self, step):
        return self.settings.rate / (step + 1)

    @override
    def step(self, batch):
        generated = self.autoencoder(batch["input"] / 255)
        targets = batch["target"] / 255
        losses = {}
        for _ in range(count_discriminator_updates(self.step_number)):
            losses["discriminator"] = compute_discriminator_loss(self.discriminator, generated, targets)
            self.update("discriminator", losses["discriminator"])
        losses["pixel"] = compute_generator_loss(self.discriminator, generated, targets)
        if self.settings.joint_update:
            self.update(["encoder", "decoder"], losses["pixel"])
        else:
            self.update("encoder", losses["pixel"])
            self.update("decoder", losses["pixel"])
        return losses

    @override
    def export(self):
        return Export(create_frontalizer(self.autoencoder), f"{__name__}:Autoencoder", {"size": 64})


class ZeroGradientMethod(Method):
    """The discriminator's own loss has a zero gradient, so only the generator's loss could change it."""

    defaults = Settings(batch=2, steps=2)

    @override
    def build(self):
        self.generator = self.add("generator", Autoencoder(64))
        self.discriminator = self.add("discriminator", nn.Conv2d(3, 1, 1))

    @override
    def step(self, batch):
        generated = self.generator(self.images(batch["input"]))
        adversarial_loss = self.discriminator(generated).mean()
        self.update("generator", adversarial_loss)
        self.update("discriminator", 0 * self.discriminator(generated.detach()).mean())
        return {"adversarial": adversarial_loss}

    @override
    def export(self):
        return Export(create_frontalizer(self.generator), f"{__name__}:Autoencoder", {"size": 64})


def test_loss_changes_only_updated_network(prepared):
    method = ZeroGradientMethod(TrainingSetup([DatasetPart(prepared)], Engine()))
    initial_generator_weight = method.generator.encoder.weight.clone()
    initial_discriminator_weight = method.discriminator.weight.clone()
    list(loop.iterate_training_steps(method, range(2)))
    assert not torch.equal(method.generator.encoder.weight, initial_generator_weight)
    assert torch.equal(method.discriminator.weight, initial_discriminator_weight)


def test_irregular_step_runs_eagerly_and_equals_plain_torch(prepared, monkeypatch):
    monkeypatch.setattr(
        loop, "create_graph_backend", lambda _method: "any use of this backend raises an AttributeError"
    )
    method = IrregularMethod(TrainingSetup([DatasetPart(prepared)], Engine()))
    autoencoder = copy.deepcopy(method.autoencoder)
    discriminator = copy.deepcopy(method.discriminator)
    encoder_optimiser = torch.optim.Adam(autoencoder.encoder.parameters(), betas=(0.9, 0.99))
    decoder_optimiser = torch.optim.SGD(autoencoder.decoder.parameters(), lr=0.1, momentum=0.9)
    discriminator_optimiser = torch.optim.Adam(discriminator.parameters(), betas=(0.9, 0.99))
    peak_learning_rates = {encoder_optimiser: 5e-4, decoder_optimiser: 0.1, discriminator_optimiser: 1e-3}

    def update_reference(step, loss, *optimisers):
        autoencoder.zero_grad()
        discriminator.zero_grad()
        loss.backward()
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = peak_learning_rates[optimiser] / (step + 1)
            optimiser.step()

    for step, batch, _losses in loop.iterate_training_steps(method, range(4)):
        generated = autoencoder(batch["input"] / 255)
        targets = batch["target"] / 255
        for _ in range(count_discriminator_updates(step)):
            loss = compute_discriminator_loss(discriminator, generated, targets)
            update_reference(step, loss, discriminator_optimiser)
        loss = compute_generator_loss(discriminator, generated, targets)
        update_reference(step, loss, encoder_optimiser, decoder_optimiser)
    torch.testing.assert_close(method.autoencoder.state_dict(), autoencoder.state_dict())
    torch.testing.assert_close(method.discriminator.weight, discriminator.weight)


def test_custom_settings_and_optimisers_resume_exactly(prepared):
    train(prepared, "uninterrupted", method=IRREGULAR_METHOD)
    for end_step in (1, 4):
        run_command("train", prepared, "--method", IRREGULAR_METHOD, "--set", "joint_update=no", "--steps", end_step)
    torch.testing.assert_close(load_network_states("run"), load_network_states("uninterrupted"), rtol=0, atol=0)


@pytest.mark.slow
def test_irregular_steps_on_two_ranks_equal_one_process(prepared):
    arguments = ("train", prepared, "--method", IRREGULAR_METHOD, "--batch-size", 3, "--validate", 1)
    arguments += ("--set", "ema=0.9")
    run_command(*arguments, "--out", "single-process")
    process = spawn_command(*arguments, ranks=2)
    assert process.returncode == 0, process.stderr
    actual = load_network_states("run")
    expected = load_network_states("single-process")
    # The gradient of this bias is only rounding error, which Adam magnifies.
    del actual["discriminator"]["bias"]
    del expected["discriminator"]["bias"]
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)
