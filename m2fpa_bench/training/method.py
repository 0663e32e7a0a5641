"""`Method`, the base class of everything that can be trained.

A subclass defines its settings, its networks, one training step and the model that it exports. The optimisers and the
other training state belong to its `Trainer`. A rank is one process of a torchrun job.

An item is one training image with its target, the frontal image of the same scene. A scene is a subject's images under
the same conditions, which differ only in pose. The schedule is the learning rate as a function of the step.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from m2fpa_bench.core.errors import UserError
from m2fpa_bench.models.backends.torch_runtime import compile_with_fallback
from m2fpa_bench.models.interface import Model
from m2fpa_bench.models.kinds import Recognizer
from m2fpa_bench.runtime.ranks import RankInfo
from m2fpa_bench.training.batch import Batch
from m2fpa_bench.training.batch_norm import synchronize_batch_norms
from m2fpa_bench.training.collectives import broadcast_weights
from m2fpa_bench.training.cpu_layers import replace_slow_cpu_layers
from m2fpa_bench.training.data import DEFAULT_NOISE_COUNT, TrainingData, sample_batch_indices
from m2fpa_bench.training.losses import FrozenRecognizer
from m2fpa_bench.training.settings import Settings, apply_overrides
from m2fpa_bench.training.setup import TrainingSetup
from m2fpa_bench.training.trainer import Trainer

# The default schedule's warm-up, as a fraction of its steps.
_WARM_UP_FRACTION = 0.03
# Its cosine factor falls from midpoint + amplitude = 1 to midpoint - amplitude = 0.01.
_COSINE_MIDPOINT = 0.505
_COSINE_AMPLITUDE = 0.495


@dataclass(frozen=True)
class Export:
    """A trained model, and how to rebuild its network when its checkpoint is loaded.

    Attributes:
        model: The model, with its network and its declaration: the input's size, channel order and value range.
        architecture: The name of an entry point, or `module:callable`, that builds the network.
        arguments: The arguments with which `architecture` is called.
    """

    model: Model
    architecture: str
    arguments: Mapping[str, Any]


class Method(ABC):
    """A trainable method. A subclass creates networks in `build`, trains them in `step`, and returns one in `export`.

    A subclass may set the attributes from `defaults` to `noise_count`, and reads the others.

    Attributes:
        defaults: The method's default `Settings`.
        options: The names of the options of the command `train` that the method reads from `setup`, besides those of
            every method.
        paired: Whether each training image needs a frontal target.
        capturable: Whether `step` never reads a value back from the device, so that it can be a CUDA graph.
        other_views: The probability that a target is any other view of the input's scene, not the frontal one.
        channels_last: Whether networks and images use that memory format, which is faster but breaks `Tensor.view`.
        noise_count: The number of uniform random values that each item has in a batch's `noise`.
        setup: The user's options, and the models that were loaded for them.
        engine: The device, the precision and whether to compile.
        data: The training images.
        settings: The settings of this run, in which `rate` is the peak learning rate, `batch` is the batch size, and
            `ema` is the decay of the weights' exponential moving average, or 0 for none.
        phase: The current step's phase of the schedule, from `get_phase`.
        trainer: The optimisers and the other training state.
    """

    defaults: ClassVar[Any] = Settings()
    options: ClassVar[tuple[str, ...]] = ()
    paired: bool = True
    capturable: ClassVar[bool] = False
    other_views: float = 0
    channels_last: bool = False
    noise_count: int = DEFAULT_NOISE_COUNT

    def __init__(self, setup: TrainingSetup) -> None:
        setup.validate_options_supported(self.options)
        self.setup = setup
        self.engine = setup.engine
        self.data = TrainingData(setup.parts, self.paired, setup.validation_subject_count)
        self.settings: Any = self.resolve_settings(setup, len(self.data), self.data.size)
        self._is_on_gpu = self.engine.device_type == "cuda"
        self.trainer = Trainer(self.engine, self.batch_size, self._is_on_gpu)
        self._step_number = 0
        self._has_read_step_number = False
        self.phase = self.get_phase(0)

        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(setup.seed)
            self.build()
        broadcast_weights(nn.ModuleList(self.networks.values()))
        if self.settings.ema:
            self.trainer.enable_ema(cast(nn.Module, self.export().model.network), self.settings.ema)

    # Hooks that a subclass implements or overrides.

    @abstractmethod
    def build(self) -> None:
        """Create the networks, and pass each trainable one to `add`. torch is seeded with the run's seed."""

    @abstractmethod
    def step(self, batch: Batch) -> dict[str, Tensor]:
        """Compute the losses of `batch`, pass them to `update`, and return them by name for the logs."""

    @abstractmethod
    def export(self) -> Export:
        """Return the model that checkpoints store and that validation evaluates."""

    @classmethod
    def resolve_settings(cls, setup: TrainingSetup, image_count: int, size: int) -> Any:
        """Return the settings of a run: the stored ones if it is resumed and else `defaults`, with the user's changes.

        Args:
            setup: The user's options and the stored settings.
            image_count: The number of training items, or 0 if it is unknown.
            size: The side of the crops, in pixels.
        """
        if not isinstance(cls.defaults, Settings):
            raise UserError(f"{cls.__name__}.defaults must be an instance of Settings, like `defaults = Settings()`.")
        base_settings = (
            cls.defaults if setup.stored_settings is None else cls.restore_settings(setup.stored_settings, image_count)
        )
        return apply_overrides(base_settings, setup.collect_overrides())

    @classmethod
    def restore_settings(cls, stored_settings: Mapping[str, Any], image_count: int) -> Any:
        """Parse the settings that a run on `image_count` items stored.

        A setting that was added after the run began gets its class's default.
        """
        return cls.defaults.from_user_data(stored_settings, "A setting of the run")

    def get_startup_messages(self) -> list[str]:
        """Return the messages to log when training starts."""
        return []

    def compute_debug_outputs(self, batch: Batch) -> dict[str, Tensor]:
        """Return extra values for TensorBoard by name: scalars, and images (3, H, W) in [0, 1].

        The loop calls it every few hundred steps, with the networks in evaluation mode. It must not change a weight.
        """
        return {}

    def get_phase(self, step: int) -> str:
        """Return the name of the schedule's phase at `step`, which `step()` reads as `self.phase`.

        Reading `step_number` disables the CUDA graph, and reading `phase` does not: each phase is captured once.
        """
        return "main"

    def rate_at(self, step: int) -> float:
        """Return the learning rate of the zero-based `step`: a linear warm-up, then a cosine decay to 1%."""
        warm_up_factor = min(1, (step + 1) / (_WARM_UP_FRACTION * self.steps))
        completed_fraction = min(1, step / self.steps)
        cosine_factor = _COSINE_MIDPOINT + _COSINE_AMPLITUDE * math.cos(math.pi * completed_fraction)
        return self.settings.rate * warm_up_factor * cosine_factor

    def get_batch_indices(self, step: int) -> list[int]:
        """Return the indices in `data` of the batch of `step`, for all ranks together."""
        return sample_batch_indices(step, self.batch_size, len(self.data), self.setup.seed)

    # Properties and helpers that the hooks use.

    @property
    def batch_size(self) -> int:
        """The number of items in a step, over all ranks."""
        return self.settings.batch

    @property
    def steps(self) -> int:
        """The length of the schedule, in steps."""
        return self.settings.steps

    @property
    def step_number(self) -> int:
        """The current step, from 0. Reading it disables the CUDA graph, whose replays would keep the captured value."""
        self._has_read_step_number = True
        return self._step_number

    @property
    def networks(self) -> dict[str, nn.Module]:
        """The networks that were passed to `add`, by name."""
        return self.trainer.networks

    @property
    def memory_format(self) -> torch.memory_format:
        """The memory format that `channels_last` selects."""
        return torch.channels_last if self.channels_last else torch.contiguous_format

    @property
    def default_identity_recognizer(self) -> str:
        """The default of `--identity`: the recognizer whose features the identity loss compares.

        It is SFace if the dataset's protocol evaluates with it, and else the M2FPA paper's LightCNN.
        """
        return "sface" if "sface" in self.data.protocol.recognizers else "lightcnn29v2"

    def add(
        self,
        name: str,
        network: nn.Module,
        forward: Callable[..., Any] | None = None,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0,
        *,
        rate: float | None = None,
        optimiser: torch.optim.Optimizer | None = None,
    ) -> Callable[..., Any]:
        """Register `network` for training: move it to the device, and give it an optimiser.

        Frozen parameters stay frozen. A network in training mode keeps its submodules' modes, and one in evaluation
        mode is switched to training mode. The schedule scales the learning rates of all optimisers alike.

        Args:
            name: The name under which `update` and checkpoints refer to the network.
            network: The network to train.
            forward: A function that uses the network, to be compiled and returned in its place.
            betas: Adam's decay rates.
            weight_decay: If it is not 0, the optimiser is AdamW with this weight decay.
            rate: The peak learning rate, if it differs from the setting `rate`.
            optimiser: An optimiser to use instead of Adam. It overrides `betas`, `weight_decay` and `rate`.

        Returns:
            What `step` should call: `forward` or else `network`, compiled if the run compiles.
        """
        device_network = self.move_to_device(network)
        if not network.training:
            network.train()
        if optimiser is None:
            optimiser_class = torch.optim.AdamW if weight_decay else torch.optim.Adam
            learning_rate = self.settings.rate if rate is None else rate
            optimiser = optimiser_class(
                network.parameters(), learning_rate, betas, weight_decay=weight_decay, fused=True
            )
        self.trainer.register_network(name, device_network, optimiser, self.settings.rate)
        return self.compile_if_enabled(network if forward is None else forward, name)

    def update(self, names: str | Sequence[str], loss: Tensor) -> None:
        """Take one optimiser step on the scalar `loss` for the networks `names`.

        The gradients that `loss` leaves on other networks are discarded.
        """
        self.trainer.update_networks([names] if isinstance(names, str) else names, loss)

    def autocast(self) -> torch.autocast:
        """Return a context in which networks compute in the run's precision. Outside it they compute in float32."""
        return self.trainer.create_autocast_context()

    def alongside[T](self, work: Callable[[], T]) -> Callable[[], T]:
        """Call `work` on a second CUDA stream, so that it and its backward pass overlap with what follows.

        This helps small networks, which leave much of a GPU idle. Keep a reference to every tensor that `work` reads
        until the step ends.

        Returns:
            A function that waits for `work` and returns its result.
        """
        return self.trainer.launch_on_side_stream(work)

    def images(self, batch: Tensor) -> Tensor:
        """Convert uint8 images (N, 3, H, W) to floats from -1 to 1, in the method's memory format."""
        return batch.contiguous(memory_format=self.memory_format) / 127.5 - 1

    def load_identity_recognizers(self) -> list[Recognizer]:
        """Load the recognizers that `--identity` names, or else `default_identity_recognizer`.

        `setup` records them as teachers, so their training subjects count as seen by the trained model too.
        """
        return self.setup.load_teachers("identity", Recognizer, [self.default_identity_recognizer])

    def move_to_device[Module: nn.Module](self, network: Module) -> Module:
        """Move `network` to the device and the memory format in place, and return it.

        On a CPU, its slow layers also become faster equivalents.
        """
        if self.engine.device_type == "cpu":
            replace_slow_cpu_layers(network)
        # The recognizer in a loss may be a user's network that calls `Tensor.view`, whichever format the method uses.
        memory_format = network.memory_format if isinstance(network, FrozenRecognizer) else self.memory_format
        if memory_format == torch.channels_last:
            network.to(memory_format=memory_format)
        return network.to(self.engine.device)

    def to_device_tensor(self, array: np.ndarray) -> Tensor:
        """Return `array` as a tensor on the device."""
        return torch.from_numpy(array).to(self.engine.device)

    def compile_if_enabled(self, function: Callable[..., Any], description: str) -> Callable[..., Any]:
        """Return `function`, compiled if the run compiles. `description` names it in the warning of a failure."""
        return compile_with_fallback(function, description) if self.engine.compile else function

    # What the training loop calls.

    @property
    def can_be_replayed(self) -> bool:
        """Whether the step can be captured and replayed as a CUDA graph."""
        return self.capturable and not self._has_read_step_number and self.trainer.has_capturable_optimisers

    def normalize_stored_settings(self, stored_settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return the settings that any release stored, as this release would write them to `run.json`."""
        return self.restore_settings(stored_settings, len(self.data)).model_dump(mode="json")

    def load_arrays(self, step: int) -> dict[str, np.ndarray]:
        """Return this rank's items of the batch of `step`. No item's values depend on the number of ranks."""
        ranks = RankInfo.from_environment()
        seeds = [[self.setup.seed, step, index] for index in ranks.select_assigned_items(range(self.batch_size))]
        item_indices = ranks.select_assigned_items(self.get_batch_indices(step))
        return self.data.load_augmented_arrays(
            item_indices, seeds, self.settings.augmentation, self.other_views, self.noise_count
        )

    def start_step(self, step: int) -> None:
        """Set everything besides the batch that differs between steps. This runs outside the CUDA graph."""
        self._step_number = step
        learning_rate = self.rate_at(step)
        self.phase = self.get_phase(step)
        self.trainer.apply_schedule(step, learning_rate)

    def run_step(self, batch: Batch) -> dict[str, Tensor]:
        """Call `step`, update the moving average, and return the detached losses. A CUDA graph captures all of this."""
        with synchronize_batch_norms():
            losses = self.step(batch)
        detached_losses = {
            name: torch.as_tensor(loss, device=self.engine.device).detach() for name, loss in losses.items()
        }
        self.trainer.finish_step()
        return detached_losses
