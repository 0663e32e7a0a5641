"""Training runs that several test modules share. Tests must not change them."""

import pytest

from tests.support import run_command
from tests.training.support import NARROW_GAN_OPTIONS


@pytest.fixture(scope="session")
def narrow_gan_run(prepared, tmp_path_factory):
    """The directory of a run of `NARROW_GAN_OPTIONS` on all training subjects, after 1 step."""
    run_directory = tmp_path_factory.mktemp("narrow-gan") / "run"
    run_command("train", prepared, *NARROW_GAN_OPTIONS, "--steps", 1, "--out", run_directory)
    return run_directory


@pytest.fixture(scope="session")
def narrow_gan_checkpoint(narrow_gan_run):
    return narrow_gan_run / "ckpt.pt"
