"""A user's network is trained as it was written: frozen parameters, submodule modes and `Tensor.view`."""

from typing import override

import pytest
import torch
from torch import nn

from m2fpa_bench.baselines.train import train
from m2fpa_bench.core.errors import UserError
from m2fpa_bench.models import Recognizer
from m2fpa_bench.models.networks.irnet import ResidualUnit
from m2fpa_bench.training import Export, Method, Settings
from m2fpa_bench.training.losses import supports_channels_last
from tests.support import create_frontalizer

GAN_OPTIONS = {
    "preset": "small",
    "batch_size": 2,
    "steps": 2,
    "precision": "float32",
    "settings": {"width": 2, "critic_width": 1},
}


class ViewGenerator(nn.Module):
    """Its `encoder` and `norm` are frozen, and it flattens a convolution's output with `view`."""

    def __init__(self, size):
        super().__init__()
        self.encoder = nn.Conv2d(3, 4, 3, padding=1).requires_grad_(False)
        nn.init.constant_(self.encoder.weight, 0.05)
        self.norm = nn.BatchNorm2d(4).eval()
        self.decoder = nn.Conv2d(4, 3, 3, padding=1)
        nn.init.zeros_(self.decoder.bias)

    def forward(self, images):
        outputs = self.decoder(self.norm(self.encoder(images)))
        return outputs.view(len(images), -1).tanh().view(images.shape)


class ViewBackbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Conv2d(3, 4, 16, 16).requires_grad_(False)
        nn.init.constant_(self.encoder.weight, 0.05)
        self.decoder = nn.Linear(196, 16)
        nn.init.zeros_(self.decoder.bias)

    def forward(self, images):
        return self.decoder(self.encoder(images).view(len(images), -1))


class ViewMethod(Method):
    defaults = Settings(batch=2, steps=2, ema=0.5)

    @override
    def build(self):
        self.network = self.add("generator", ViewGenerator(64), weight_decay=0.1)

    @override
    def step(self, batch):
        targets = batch["target"].view(len(batch["target"]), -1) / 127.5 - 1
        loss = (self.network(self.images(batch["input"])).view(targets.shape) - targets).abs().mean()
        self.update("generator", loss)
        return {"pixel": loss}

    @override
    def export(self):
        return Export(create_frontalizer(self.network, range=(-1, 1)), f"{__name__}:ViewGenerator", {"size": 64})


def build_recognizer():
    return Recognizer("backbone", ViewBackbone(), size=112, channels="rgb", range=(-1, 1))


def build_frozen_recognizer():
    return Recognizer("backbone", ViewBackbone().requires_grad_(False), size=112, channels="rgb", range=(-1, 1))


def build_frozen_generator(size):
    return ViewGenerator(size).requires_grad_(False)


def assert_only_decoder_trained(checkpoint):
    tensors = torch.load(checkpoint)["state_dict"]
    assert (tensors["encoder.weight"] == 0.05).all()
    assert tensors["decoder.bias"].any()
    assert not tensors.get("norm.running_mean", torch.zeros(1)).any()


def test_gan_trains_user_generator_and_identity_network_as_written(prepared):
    identity = [f"{__name__}:build_recognizer"]
    checkpoint = train(prepared, generator=f"{__name__}:ViewGenerator", identity=identity, **GAN_OPTIONS)
    assert_only_decoder_trained(checkpoint)


def test_builtin_generator_accepts_identity_network_with_view(prepared):
    checkpoint = train(prepared, identity=[f"{__name__}:build_recognizer"], **GAN_OPTIONS)
    assert "ip" in torch.load(checkpoint)["training"]["losses"]


def test_user_module_in_builtin_network_disables_channels_last():
    network = ResidualUnit(4, 4, 1, False)
    assert supports_channels_last(network)
    network.head = ViewBackbone()
    assert not supports_channels_last(network)


def test_user_method_trains_its_network_as_written(prepared):
    assert_only_decoder_trained(train(prepared, method=f"{__name__}:ViewMethod"))


def test_fine_tuning_keeps_frozen_parameters_through_a_checkpoint(prepared):
    options = {"method": "recognizer", "batch_size": 4, "steps": 2, "allow_code": True}
    options["recognizer"] = f"{__name__}:build_recognizer"
    first_checkpoint = train(prepared, "first", **options)
    assert_only_decoder_trained(first_checkpoint)
    second_checkpoint = train(prepared, "second", start=first_checkpoint, **options)
    assert_only_decoder_trained(second_checkpoint)
    first_bias = torch.load(first_checkpoint)["state_dict"]["decoder.bias"]
    second_bias = torch.load(second_checkpoint)["state_dict"]["decoder.bias"]
    assert not torch.equal(first_bias, second_bias)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "recognizer", "recognizer": f"{__name__}:build_frozen_recognizer"},
        {"generator": f"{__name__}:build_frozen_generator", "without": ["ip"], **GAN_OPTIONS},
    ],
)
def test_train_rejects_wholly_frozen_network(prepared, options):
    with pytest.raises(UserError, match="requires_grad=False"):
        train(prepared, **options)


@pytest.mark.parametrize(
    ("options", "parameter"),
    [
        ({"seed": 2**64}, "--seed"),
        ({"seed": -1}, "--seed"),
        ({"steps": 10**30}, "--steps"),
        ({"save_every": 0}, "--save-every"),
        ({"batch_size": 10**11}, "batch"),
        ({"settings": {"steps": 10**400}}, "steps"),
    ],
)
def test_train_rejects_values_beyond_limits(prepared, options, parameter):
    with pytest.raises(UserError, match=f"{parameter} must be from"):
        train(prepared, **options)


def test_train_accepts_largest_seed(prepared):
    checkpoint = train(prepared, seed=2**64 - 1, without=["ip"], **GAN_OPTIONS)
    assert torch.load(checkpoint)["training"]["seed"] == 2**64 - 1
