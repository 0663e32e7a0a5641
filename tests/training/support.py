"""Helpers that the tests of training share."""

from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# The GAN with all five losses, at the smallest widths.
NARROW_GAN_OPTIONS = (
    *("--preset", "small", "--identity", "demo-lightcnn", "--batch-size", 2),
    *("--set", "width=2", "--set", "critic_width=1"),
)


def load_flat_weights(checkpoint_path):
    """Return all tensors of a checkpoint as one float32 vector."""
    return torch.cat([tensor.flatten().float() for tensor in torch.load(checkpoint_path)["state_dict"].values()])


def load_network_states(run_directory):
    """Return the state dict of each network in a run's `state.pt`, by name."""
    network_states = torch.load(f"{run_directory}/state.pt")["method"]
    return {name: state_dict for name, (state_dict, _optimiser_state) in network_states.items()}


class SimulatedGraphBackend(TorchDispatchMode):
    """Simulates `CudaGraphBackend` on a CPU.

    As in a CUDA graph, a replay runs no Python code of the step: only the captured operations, on the same memory.
    Unlike a real capture, this one executes the operations, so the first replay does nothing.

    Attributes:
        calls: "warm up" or "replay" for each step so far.
        operations: Each captured operation, bound to its arguments, with its outputs.
    """

    def __init__(self, should_fail_capture=False):
        super().__init__()
        self.calls = []
        self.operations = []
        self._should_fail_capture = should_fail_capture

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        operation = partial(func, *args, **(kwargs or {}))
        operation_outputs = operation()
        if func.namespace == "aten":
            self.operations.append((operation, operation_outputs))
        return operation_outputs

    def run_warm_up_step(self, run_step):
        self.calls.append("warm up")
        return run_step()

    def capture_step(self, run_step):
        if self._should_fail_capture:
            raise RuntimeError("operation not permitted when stream is capturing\nmore")
        with self:
            losses = run_step()

        def replay_step():
            if "replay" in self.calls:
                self._replay_operations()
            self.calls.append("replay")
            return losses

        return replay_step

    @torch.no_grad()
    def _replay_operations(self):
        for operation, captured_outputs in self.operations:
            for captured, replayed in zip(tree_leaves(captured_outputs), tree_leaves(operation()), strict=True):
                if isinstance(captured, torch.Tensor) and captured.data_ptr() != replayed.data_ptr():
                    captured.copy_(replayed)
