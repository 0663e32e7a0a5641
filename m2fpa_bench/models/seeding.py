"""Temporary control of the global random number generators of Python, numpy and torch.

`models.runner` uses it to detect that a network draws random numbers, and then to seed it separately for each image.
"""

import pickle
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

# The generators belong to the whole process, so only one thread may control them at a time.
_GENERATOR_LOCK = threading.RLock()


class _GlobalGenerator(NamedTuple):
    """One interface to the three libraries' generators."""

    get_state: Callable[[], Any]
    set_state: Callable[[Any], Any]
    set_seed: Callable[[int], Any]


def _list_global_generators() -> list[_GlobalGenerator]:
    """Return the generators that are in use, without importing torch or initializing CUDA."""
    generators = [
        _GlobalGenerator(random.getstate, random.setstate, random.seed),
        _GlobalGenerator(np.random.get_state, np.random.set_state, np.random.seed),
    ]
    torch = sys.modules.get("torch")
    if torch:
        gpu_generators = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        for generator in (torch.default_generator, *gpu_generators):
            generators.append(_GlobalGenerator(generator.get_state, generator.set_state, generator.manual_seed))
    return generators


def _serialize_state(state: Any) -> bytes:
    """Return comparable bytes of a generator's state. torch's state is a tensor."""
    return state.numpy().tobytes() if hasattr(state, "numpy") else pickle.dumps(state)


@contextmanager
def fork_global_generators(seed: int | None = None) -> Iterator[Callable[[], bool]]:
    """Save the states of the global generators, and restore them on exit.

    Args:
        seed: If given, every generator is seeded with it on entry.

    Yields:
        A function that returns whether any generator's state differs from the saved one. Without `seed`, that
        shows whether the block has drawn a random number.
    """
    with _GENERATOR_LOCK:
        saved_states = [(generator, generator.get_state()) for generator in _list_global_generators()]

        def has_state_changed() -> bool:
            return any(
                _serialize_state(generator.get_state()) != _serialize_state(state) for generator, state in saved_states
            )

        try:
            if seed is not None:
                for generator, _ in saved_states:
                    generator.set_seed(seed)
            yield has_state_changed
        finally:
            for generator, state in saved_states:
                generator.set_state(state)
