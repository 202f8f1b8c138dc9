"""The ranks of a launch, and the collectives between them."""

import atexit
import functools
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from accelerate import PartialState
from torch import Tensor

from ..errors import UserError
from ..storage.files import lock_directory
from .gpu_check import check_cuda_availability
from .signals import stop_when_launcher_exits


class DistributedContext:
    """Ranks communicate over gloo. NCCL connects at the first all-reduce on a GPU, which fine-tuning never makes."""

    def __init__(self, use_gpu: bool = True) -> None:
        has_gpu = use_gpu and check_cuda_availability()
        if os.environ.get("LOCAL_RANK", "-1") != "-1" and not dist.is_initialized():
            dist.init_process_group("gloo")  # accelerate would choose NCCL
            stop_when_launcher_exits()
        # `Accelerator` would fix one precision for the life of the process, and a notebook may use several.
        self.torch_device: torch.device = PartialState(cpu=not has_gpu).device if use_gpu else torch.device("cpu")
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.world_size = dist.get_world_size() if dist.is_initialized() else 1
        self.is_main_process = self.rank == 0
        if self.world_size > 1:
            _get_cpu_group()

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        if self.world_size > 1:
            dist.all_reduce(tensor, group=_get_gpu_group(self.torch_device) if tensor.is_cuda else _get_cpu_group())
        return tensor

    def gather_object[T](self, value: T) -> list[T]:
        """Return every rank's `value` on rank 0, and an empty list on the others."""
        values = [value] * self.world_size if self.is_main_process else []
        if self.world_size > 1:
            dist.gather_object(value, values or None, dst=0, group=_get_cpu_group())
        return values

    def all_gather_object[T](self, value: T) -> list[T]:
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, group=_get_cpu_group())
        return values

    def broadcast_object[T](self, value: T) -> T:
        """Return rank 0's `value`, once every rank has made this call."""
        return self.all_gather_object(value)[0]

    def barrier(self) -> None:
        self.all_gather_object(None)

    def run_on_main_process[T](self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0. Every rank returns its result, or raises its UserError or OSError."""
        result: Any = None
        if self.is_main_process:
            try:
                result = function()
            except (UserError, OSError) as error:
                result = error
        result = self.broadcast_object(result)
        if isinstance(result, UserError | OSError):
            raise result
        return result

    @contextmanager
    def lock_directory(self, directory: Path, blocking: bool = False) -> Iterator[None]:
        """Rank 0 holds the lock for the whole launch."""
        with ExitStack() as stack:
            self.run_on_main_process(lambda: stack.enter_context(lock_directory(directory, blocking)))
            yield


@functools.cache
def _get_cpu_group() -> Any:
    """The timeout is 2 days because idle ranks block here during fine-tuning."""
    atexit.register(_destroy_cpu_group)
    return dist.new_group(backend="gloo", timeout=timedelta(days=2))


@functools.cache
def _get_gpu_group(device: torch.device) -> Any:
    """NCCL rejects ranks that share a GPU. Those reduce over gloo, which copies through the host."""
    identities = [(socket.gethostname(), str(torch.cuda.get_device_properties(device).uuid))] * dist.get_world_size()
    dist.all_gather_object(identities, identities[0], group=_get_cpu_group())
    if len(set(identities)) < len(identities):
        return _get_cpu_group()
    group = dist.new_group(backend="nccl")
    atexit.register(lambda: dist.destroy_process_group(group) if dist.is_initialized() else None)
    return group


def _destroy_cpu_group() -> None:
    """A gloo thread that frees its last tensor during interpreter shutdown aborts the process."""
    if dist.is_initialized():
        dist.destroy_process_group(_get_cpu_group())
    _get_gpu_group.cache_clear()
    _get_cpu_group.cache_clear()  # the threads exit when the last reference is dropped
