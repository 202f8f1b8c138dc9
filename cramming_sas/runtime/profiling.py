"""Measuring time, FLOPs and memory."""

import itertools
import os
import time
from collections.abc import Callable, Sequence

import torch
from torch.utils.flop_counter import FlopCounterMode

from .device import DTYPES, DeviceContext

GPU_MATMULS, CPU_MATMULS = (8192, 40), (2048, 12)  # matrix size and repeat count


class MatmulBenchmark:
    """Large square matmuls, which give the device's attainable FLOP rate."""

    def __init__(self, device: DeviceContext) -> None:
        size, self.count = GPU_MATMULS if device.is_cuda else CPU_MATMULS
        dtype = DTYPES[device.precision]
        self.a, self.b, self.out = torch.randn(3, size, size, device=device.torch_device, dtype=dtype)
        self.flops = 2 * size**3 * self.count
        self()

    def __call__(self) -> None:
        for _ in range(self.count):
            torch.mm(self.a, self.b.T, out=self.out)


def time_interleaved(
    functions: Sequence[Callable[[], object]], device: DeviceContext, min_rounds: int, min_seconds: float
) -> list[float]:
    """Return each function's mean seconds per call. Calls alternate, so that drift in speed affects all equally."""
    totals = [0.0] * len(functions)
    round_count = 0
    while round_count < min_rounds or sum(totals) < min_seconds:
        for index, function in enumerate(functions):
            device.synchronize_device()
            start_time = time.perf_counter()
            function()
            device.synchronize_device()
            totals[index] += time.perf_counter() - start_time
        round_count += 1
    return [total / round_count for total in totals]


def count_flops(function: Callable[[], object]) -> int:
    """Count the FLOPs of the matmuls that `function` executes in eager mode."""
    with torch.compiler.set_stance("force_eager"), FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


def measure_peak_allocation(function: Callable[[], object], device: DeviceContext) -> int:
    """Return the peak bytes of tensors that `function` allocates on the device."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # silences the profiler's log
    with torch.autograd.profiler.profile(use_kineto=True, profile_memory=True) as profile:
        function()
    device_type = torch.autograd.DeviceType.CUDA if device.is_cuda else torch.autograd.DeviceType.CPU
    events = [e for e in profile.kineto_results.events() if e.name() == "[memory]" and e.device_type() == device_type]
    return max(itertools.accumulate((e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())), initial=0))
