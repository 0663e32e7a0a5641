"""`LazyRunner`: a model whose network is loaded only when an output is not cached.

An evaluation needs a model's *description* (its input declaration, fingerprint and training data) even when all its
outputs are cached. Reading that from a torch file would import torch, so descriptions are cached too.

A *declaration* is a model's input specification: size, channel order, value range and crop. A *fingerprint* is a key
that changes whenever the model's behaviour does. A `Runner` runs a network with its preprocessing, on a backend such as
torch or ONNX Runtime.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from m2fpa_bench import __version__
from m2fpa_bench.core import fingerprint
from m2fpa_bench.core.files import write_atomically
from m2fpa_bench.core.user_directories import get_cache_entry_directory
from m2fpa_bench.inference.batch import ORIGINAL, InferenceBatch
from m2fpa_bench.models import provenance
from m2fpa_bench.models.backends.runner_factory import create_runner, is_torch_module
from m2fpa_bench.models.engine import Engine
from m2fpa_bench.models.interface import Model
from m2fpa_bench.models.loading.load import load_model
from m2fpa_bench.models.loading.spec import ModelSpec
from m2fpa_bench.models.runner import Runner
from m2fpa_bench.store.cache import get_or_compute

# The attributes of a `Model` that its cached description holds besides its input declaration.
_ARRAY_ATTRIBUTES = (*provenance.PHOTO_FIELDS, "mean_face")
_JSON_ATTRIBUTES = ("name", "trained_on", "training", "fingerprint", "code", "batch", "backends", "caveat")


def _raise_not_loaded(images: Any) -> Any:
    """Stand in for the network of a model that was read from its cached description."""
    raise AssertionError("The model's network is not loaded. Call LazyRunner.start_runner first.")


def _get_description_path(spec: ModelSpec, kind: type[Model]) -> Path | None:
    """Return the cache file of a model's description, or None. Only torch files load slowly enough to have one."""
    if spec.content_hash is None or spec.form not in ("checkpoint", "published"):
        return None
    key = fingerprint.hash_values(__version__, spec.content_hash, kind.KIND, _JSON_ATTRIBUTES, _ARRAY_ATTRIBUTES)
    return get_cache_entry_directory("descriptions") / f"{key}.npz"


def _read_description(path: Path, kind: type[Model]) -> Model | None:
    """Return the model without its network, or None if `path` is missing or damaged."""
    with suppress(Exception), np.load(path) as archive:  # Damage shows as many kinds of exception.
        attributes = json.loads(str(archive["fields"]))
        model_name = attributes.pop("name")
        arrays = {name: archive[name] for name in _ARRAY_ATTRIBUTES if name in archive}
        return kind(model_name, _raise_not_loaded, **attributes, **arrays)
    return None


def _write_description(path: Path, model: Model) -> None:
    attributes = model.input | {name: getattr(model, name) for name in _JSON_ATTRIBUTES}
    arrays = {name: getattr(model, name) for name in _ARRAY_ATTRIBUTES if getattr(model, name, None) is not None}
    with suppress(OSError), write_atomically(path, durable=False) as temporary_path:
        np.savez(temporary_path, fields=json.dumps(attributes), **arrays)


def _load_description_or_model(model_or_spec: Any, kind: type[Model], device: str) -> Model:
    """Return the cached description if there is one. Otherwise load the whole model, and cache its description."""
    path = _get_description_path(model_or_spec, kind) if isinstance(model_or_spec, ModelSpec) else None
    if path is None:
        return load_model(model_or_spec, kind, device)
    model = _read_description(path, kind)
    if model is None:
        model = load_model(model_or_spec, kind, device)
        _write_description(path, model)
    return model


class LazyRunner:
    """A model that is described at once, and loaded and converted for its backend by `start_runner`.

    Args:
        model_or_spec: A `Model`, or the `ModelSpec` that says how to load one.
        kind: The expected subclass of `Model`.
        engine: The device and precision.
        seed: The seed of the random numbers that the network may draw.

    Attributes:
        model: The model, whose network may be a placeholder until `start_runner` is called.
        name: The name under which its results are stored.
        cache_key: A hash of all that determines its outputs, or None if the model has no fingerprint.
        runner: Runs the network. It exists only after `start_runner`.
    """

    runner: Runner

    def __init__(self, model_or_spec: Any, kind: type[Model], engine: Engine, seed: int = 0) -> None:
        self._model_or_spec = model_or_spec
        self._kind = kind
        self._engine = engine
        self._seed = seed
        spec = model_or_spec if isinstance(model_or_spec, ModelSpec) else None
        model = _load_description_or_model(model_or_spec, kind, engine.device)
        self.model = model
        self.name = spec.name if spec and spec.label else model.name
        configuration = (model.code, model.input, engine.get_model_precision(model))
        self.cache_key = model.fingerprint and fingerprint.hash_values(model.fingerprint, *configuration)
        # What identifies a model that was named as `module:callable`, apart from its weights.
        self._code_identity = (spec.source, spec.sha256, *configuration) if spec and model.code else None

    def compute_approximate_cache_key(self) -> str | None:
        """Return `cache_key`, or else a hash of the model's code and weights, or None if its code is unknown.

        Such a hash misses other state that may affect the outputs, so what is cached under it must be validated.
        """
        if self.cache_key or not self._code_identity:
            return self.cache_key
        network: Any = self.model.network
        tensors = network.state_dict().values() if is_torch_module(network) else ()
        weight_hashes = [
            fingerprint.hash_bytes(tensor.detach().cpu().float().contiguous().numpy().ravel())
            for tensor in tensors
            if hasattr(tensor, "detach")
        ]
        return fingerprint.hash_values(self._code_identity, weight_hashes)

    def start_runner(self, engine: Engine) -> bool:
        """Load the network and create `runner`, unless it exists.

        Returns:
            Whether the runner takes tensors on the device. A network with a fixed batch size is fed from the host.
        """
        if not hasattr(self, "runner"):
            self.runner = create_runner(self._load_seeded_model(), engine)
        return self.runner.takes_tensors and not self.runner.model.batch

    def resolve_seed(self, read_sample: Callable[[], InferenceBatch]) -> int:
        """Return the seed with which the model will run.

        That is 0 for a model that draws no random numbers on the batch from `read_sample`, so that its cached outputs
        serve every seed. The detection may load the network, and such a model's seed is then set to 0 on this object.
        A model that cannot be cached keeps its seed, without a test.
        """

        def detect_random_draws() -> np.ndarray:
            batch = read_sample()
            runner = create_runner(self._load_seeded_model(), self._engine)
            return np.array(runner.is_stochastic(batch.images[ORIGINAL], **batch.conditions))

        if not self._seed or not (self.cache_key or self._code_identity):
            return self._seed
        if self.cache_key:
            is_random = get_or_compute("which models draw random numbers", self.cache_key, detect_random_draws)
        else:
            is_random = detect_random_draws()
        if not is_random:
            self._seed = 0
        return self._seed

    def _load_seeded_model(self) -> Model:
        if self.model.network is _raise_not_loaded:
            self.model = load_model(self._model_or_spec, self._kind, self._engine.device)
        return replace(self.model, seed=self._seed) if self._seed else self.model
