"""This rank's device: its precision, transfers and memory."""

import resource
import sys
from contextlib import AbstractContextManager
from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache
from torch import Tensor

from ..errors import UserError
from .cpu_tuning import tune_allocator
from .gpu_check import check_kernel_launch

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


class DeviceContext:
    def __init__(self, torch_device: torch.device, precision: str, initial_loss_scale: float = 2.0**16) -> None:
        self.torch_device = torch_device
        self.initial_loss_scale = initial_loss_scale
        self.is_cuda = torch_device.type == "cuda"
        if self.is_cuda:
            check_kernel_launch(torch_device)
        self.precision = select_precision(torch_device) if precision == "auto" else precision
        if self.precision == "bf16" and self.is_cuda and select_precision(torch_device) != "bf16":
            raise UserError(f"{self.name} does not support precision=bf16. Use precision=fp16 or precision=auto.")
        if self.is_cuda:
            clear_device_cache(garbage_collection=True)  # `compare` runs several stages in one process
            torch.cuda.reset_peak_memory_stats(torch_device)
        else:
            tune_allocator()

    @property
    def name(self) -> str:
        if self.is_cuda:
            return torch.cuda.get_device_name(self.torch_device)
        thread_count = torch.get_num_threads()
        return f"CPU ({thread_count} thread{'s' * (thread_count > 1)})"

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.torch_device.type, DTYPES[self.precision], enabled=self.precision != "fp32")

    def build_grad_scaler(self) -> torch.amp.GradScaler:
        return torch.amp.GradScaler(self.torch_device.type, self.initial_loss_scale, enabled=self.precision == "fp16")

    def copy_to_device(self, tensor: Tensor) -> Tensor:
        """Copy asynchronously, from pinned memory."""
        return tensor.pin_memory().to(self.torch_device, non_blocking=True) if self.is_cuda else tensor

    def synchronize_device(self) -> None:
        if self.is_cuda:
            torch.cuda.synchronize(self.torch_device)

    def get_peak_memory_bytes(self) -> int:
        """Return the peak allocated tensor memory on a GPU, or the process's peak RSS on a CPU."""
        if self.is_cuda:
            return torch.cuda.max_memory_allocated(self.torch_device)
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def select_precision(device: torch.device) -> str:
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    capabilities = torch.cpu.get_capabilities()
    return "bf16" if capabilities.get("amx_tile") or capabilities.get("avx512_bf16") else "fp32"
