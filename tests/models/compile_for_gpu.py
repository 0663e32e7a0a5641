"""Compile the Triton kernels of the M2FPA paper's networks for an H100, which needs no GPU.

It prints a JSON list with the distinct memory instructions of each compiled kernel. `test_kernels.py` runs it in a
process of its own, because Triton's interpreter, which the other tests use, is selected at import.
"""

import json
import re
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from m2fpa_bench.baselines.m2fpa_gan.generator import M2fpaGenerator
from m2fpa_bench.baselines.m2fpa_gan.on_gpu import optimize_for_gpu
from m2fpa_bench.models.backends import epilogue
from m2fpa_bench.models.backends.kernels import create_fused_copy
from m2fpa_bench.models.networks.irnet import IRNet
from m2fpa_bench.models.networks.lightcnn import LightCNN

BATCH_SIZE = 256
PTX_MEMORY_INSTRUCTION = re.compile(r"\b(?:ld|st)\.(?:global|shared|local)\S*")


def install_fake_h100_driver():
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", arch=90, warp_size=32),
    )
    triton.runtime.driver.set_active(driver)


def compile_kernels():
    """Run the networks on the meta device, and return the kernels that they would launch."""
    compiled_kernels = set()
    run_kernel = epilogue._kernel.run

    def compile_without_launching(*args, warmup, **kwargs):
        compiled_kernels.add(run_kernel(*args, warmup=True, **kwargs))

    epilogue._kernel.run = compile_without_launching
    with torch.device("meta"):
        networks = [(optimize_for_gpu(M2fpaGenerator(128)), 3, 128), (LightCNN(), 1, 128), (IRNet(), 3, 112)]
        for network, channel_count, side in networks:
            images = torch.empty(BATCH_SIZE, channel_count, side, side, dtype=torch.float16)
            create_fused_copy(network, torch.float16)(images)
    return compiled_kernels


def main():
    install_fake_h100_driver()
    instructions = [sorted(set(PTX_MEMORY_INSTRUCTION.findall(kernel.asm["ptx"]))) for kernel in compile_kernels()]
    print(json.dumps(instructions))


if __name__ == "__main__":
    main()
