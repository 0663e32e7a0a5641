"""The Python functions of `train` and `train --settings`.

`train` reads a prepared set, the directory of aligned faces that `prepare` writes, and writes a run: a directory with
the checkpoint, the logs, and the state from which training continues. The loop itself is in the package `training`,
which knows no method; this module adds the default one.

A method is what is trained: its networks, losses and settings. The paper is the M2FPA paper. The schedule is that of
the learning rate, whose length is the setting `steps`. A rank is one process of a torchrun job.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from m2fpa_bench.training.data import DatasetPart
from m2fpa_bench.training.request import TrainingRequest, resolve_request_settings
from m2fpa_bench.training.run import run_training
from m2fpa_bench.training.settings import Settings

_DEFAULT_METHOD = "m2fpa-gan"


def _convert_to_parts(
    prepared: str | Path | Sequence[DatasetPart], protocol: str | Path | None
) -> Sequence[DatasetPart]:
    return [DatasetPart(prepared, protocol)] if isinstance(prepared, str | Path) else prepared


def _drop_unset_options(**options: Any) -> dict[str, Any]:
    """Return the `options` that are neither None nor empty. A 0 stays, so that it is validated."""
    return {name: value for name, value in options.items() if value or value == 0}


def train(
    prepared: str | Path | Sequence[DatasetPart] = "prepared",
    out: str | Path = "run",
    *,
    method: str | None = None,
    preset: str | None = None,
    without: Sequence[str] = (),
    generator: str | None = None,
    recognizer: str | Path | None = None,
    protocol: str | Path | None = None,
    steps: int | None = None,
    identity: Sequence[str | Path] = (),
    start: str | Path | None = None,
    batch_size: int | None = None,
    settings: Mapping[str, Any] | None = None,
    seed: int | None = None,
    validate: int | None = None,
    validate_every: int | None = None,
    keep_every: int | None = None,
    save_every: int | None = None,
    allow_code: bool = False,
    device: str | None = None,
    precision: str | None = None,
    compile: bool | None = None,
) -> Path:
    """Train a method, or continue the run in `out` with its stored settings for whatever is not given.

    Args:
        prepared: The prepared set's directory, or several sets each with its protocol and repeats per epoch.
        out: The run's directory.
        method: A method's name, or `package.module:factory`. A new run's default is `m2fpa-gan`, the paper's GAN.
        preset: A GAN's default settings, `paper` or `small`.
        without: The names of a GAN's losses to drop, such as `ip`, the identity loss.
        generator: For `m2fpa-gan`, a network in place of the paper's, as `package.module:build,key=value`.
        recognizer: The recognizer that the method `recognizer` fine-tunes.
        protocol: The name or file of the protocol that selects the training subjects of a single prepared set.
        steps: The step at which to stop, before or after the schedule's end. It does not change the schedule.
        identity: The recognizers of the identity loss, which compares their features of generated and true faces.
        start: A checkpoint whose weights a new run starts from.
        batch_size: The batch size, over all ranks.
        settings: Changes to the method's settings by dotted key, such as `{"steps": 20000, "weights.ip": 0.5}`.
        seed: The seed of the initial weights, the order of the data and the augmentation. A new run's default is 0.
        validate: The number of training subjects to hold out, on which `best.pt` is chosen.
        validate_every: The steps between validations.
        keep_every: The steps between numbered checkpoints, which are never overwritten.
        save_every: The steps between saves of the run. By default, saving takes about 2% of the time.
        allow_code: Whether a checkpoint or a stored run may import the code that it names.
        device: A torch device, such as `cpu` or `cuda`. The default is a GPU if there is one.
        precision: `float32` or `bfloat16`. A new run's default is bfloat16 where the device has it.
        compile: Whether to use `torch.compile`. By default, a long run on a GPU does.

    Returns:
        The path of the run's `ckpt.pt`.
    """
    method_options = _drop_unset_options(
        preset=preset,
        without=without,
        generator=generator,
        recognizer=recognizer,
        identity=identity,
        start=start,
        batch_size=batch_size,
        settings=settings,
    )
    parts = _convert_to_parts(prepared, protocol)
    request = TrainingRequest(parts, Path(out), method, _DEFAULT_METHOD, method_options, seed, validate, allow_code)
    return run_training(
        request,
        steps=steps,
        validate_every=validate_every,
        keep_every=keep_every,
        save_every=save_every,
        device=device,
        precision=precision,
        compile=compile,
    )


def method_settings(
    prepared: str | Path | Sequence[DatasetPart] = "prepared",
    out: str | Path = "run",
    *,
    method: str | None = None,
    preset: str | None = None,
    without: Sequence[str] = (),
    generator: str | None = None,
    protocol: str | Path | None = None,
    batch_size: int | None = None,
    settings: Mapping[str, Any] | None = None,
    validate: int | None = None,
) -> Settings:
    """Return the settings with which `train` would run on the same arguments. It needs no data, and writes nothing."""
    method_options = _drop_unset_options(
        preset=preset, without=without, generator=generator, batch_size=batch_size, settings=settings
    )
    parts = _convert_to_parts(prepared, protocol)
    seed = None
    return resolve_request_settings(
        TrainingRequest(parts, Path(out), method, _DEFAULT_METHOD, method_options, seed, validate)
    )
