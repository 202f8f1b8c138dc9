"""Patches that speed up training on a CPU: glibc's allocator, dropout's random numbers and Muon's precision."""

import ctypes
import functools
import mmap
import platform
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from malloc.h
HUGE_PAGE_BYTES = 2**21
RESERVED_BYTES = 2**33
DROPOUT_LEVELS = 2**16


@functools.cache
def tune_allocator() -> None:
    """Keep large tensors on the heap, in huge pages. By default glibc maps each anew, so every step page-faults."""
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    libc.mallopt(M_TRIM_THRESHOLD, -1)
    libc.mallopt(M_MMAP_MAX, 0)
    # This reserves address space only. No page is resident until a tensor touches it.
    if address := libc.malloc(ctypes.c_size_t(RESERVED_BYTES)):
        aligned = ctypes.c_void_p(address + -address % HUGE_PAGE_BYTES)
        libc.madvise(aligned, ctypes.c_size_t(RESERVED_BYTES - HUGE_PAGE_BYTES), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(address))


class CpuDropoutMode(TorchFunctionMode):
    """Makes `F.dropout` draw 16 bits per element from NumPy, seeded by torch, whose RNG takes up to half a step."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_apply_dropout if func is F.dropout else func)(*args, **(kwargs or {}))


def _apply_dropout(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    threshold = min(round(p * DROPOUT_LEVELS), DROPOUT_LEVELS - 1)
    if not training or not threshold:
        return x
    keep_mask = _sample_keep_mask(torch.randint(2**62, ()), x.numel(), threshold)
    return x * keep_mask.view(x.shape).to(x.dtype) * (DROPOUT_LEVELS / (DROPOUT_LEVELS - threshold))


# A custom operator, so that compiled blocks can call it. It is a pure function of `seed`, so it may be recomputed.
@torch.library.custom_op("cramming_sas::sample_keep_mask", mutates_args=())
def _sample_keep_mask(seed: Tensor, count: int, threshold: int) -> Tensor:
    draws = np.random.SFC64(int(seed)).random_raw(count // 4 + 1).view(np.uint16)[:count]
    return torch.from_numpy((draws >= threshold).view(np.uint8))


@_sample_keep_mask.register_fake
def _sample_fake_keep_mask(seed: Tensor, count: int, threshold: int) -> Tensor:
    return seed.new_empty(count, dtype=torch.uint8)
