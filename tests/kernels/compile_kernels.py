"""Compiles the kernels for a GPU without having one, and prints each one's name and shared memory as JSON lines.

Usage: python -m tests.kernels.compile_kernels COMPUTE_CAPABILITY
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from tests.kernels.cases import FAST_RECIPE, Case

DROPOUT = {"dropout": 0.1, "num_hidden_layers": 1}
# The cases that need the most shared memory for each choice of tiles.
CASES = [
    (Case("sas_p", 128, 64, 12, has_padding=True, config=FAST_RECIPE | DROPOUT), "bf16"),
    (Case("pre_ln", 128, 64, 12, config=DROPOUT), "fp16"),
    (Case("v_skipinit", 512, 64, 2, config=DROPOUT), "bf16"),
    (Case("sas_p", 512, 128, 2, has_padding=True, config=FAST_RECIPE | DROPOUT), "bf16"),
]


class OfflineDriver:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def main(capability):
    launch = JITFunction.run

    def compile_only(kernel, *args, grid, warmup, **kwargs):
        compiled = launch(kernel, *args, grid=grid, warmup=True, **kwargs)
        print(json.dumps([kernel.__name__, compiled.metadata.shared]))

    triton.runtime.driver.set_active(OfflineDriver(capability))
    JITFunction.run = compile_only
    # The activations are uninitialized, and matmuls in 16 bits are slow on some CPUs.
    torch.Tensor.__matmul__ = lambda left, right: left.new_empty(len(left), right.shape[1])
    torch.Tensor.addmm_ = lambda result, *_: result
    torch.mm = lambda *_, out: out
    for case, precision in CASES:
        pair, batch = case.build_pair(precision, sequence_count=1)
        pair.model.train()
        pair.backpropagate_fused(batch)


if __name__ == "__main__":
    main(int(sys.argv[1]))
