"""The execution settings of networks: the device, the floating-point precision and the optional optimizations."""

from dataclasses import dataclass
from typing import Self

from m2fpa_bench.core.errors import UserError
from m2fpa_bench.models.interface import Model

PRECISIONS = ("float32", "float16", "bfloat16")


@dataclass(frozen=True)
class Engine:
    """Where and how networks run.

    Attributes:
        device: A torch device, such as `cpu` or `cuda:0`.
        precision: One of `PRECISIONS`. A reduced one applies only to models that list `half` in `Model.backends`,
            the optimizations that a model opts in to. `half` stands for both float16 and bfloat16.
        compile: Whether to use `torch.compile`.
        kernels: Whether to use the Triton GPU kernel that fuses the layers after each convolution into one pass, for
            models that list `triton` in `Model.backends`.
    """

    device: str = "cpu"
    precision: str = "float32"
    compile: bool = False
    kernels: bool = False

    @classmethod
    def from_options(cls, device: str, precision: str | None = None, compile: bool = False) -> Self:
        """Validate a user's options. The default precision is float32 on `cpu`, and float16 on any other device."""
        if precision is None:
            precision = "float32" if device == "cpu" else "float16"
        if precision not in PRECISIONS:
            raise UserError(f"The precision must be one of {', '.join(PRECISIONS)}, not {precision!r}.")
        return cls(device, precision, compile)

    @property
    def device_type(self) -> str:
        """The device without its index, such as `cuda`."""
        return self.device.partition(":")[0]

    def get_model_precision(self, model: Model) -> str:
        """Return the precision in which `model` runs, which is float32 unless it opts in to reduced precision."""
        return self.precision if "half" in model.backends else "float32"
