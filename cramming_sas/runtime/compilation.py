"""torch.compile, with a fallback to eager mode that is recorded."""

import functools
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.compiler.config
from accelerate.utils.memory import should_reduce_batch_size
from torch import nn

from ..errors import UserError, summarize_error

logger = logging.getLogger(__name__)

# Each block class has a few variants (first, middle and last layer), and `compare` builds many models in one process.
RECOMPILE_LIMIT = 64


class Compiler:
    def __init__(self, mode: str, device: torch.device, use_cuda_graphs: bool = False) -> None:
        self.mode = mode
        self.device = device
        self.use_cuda_graphs = use_cuda_graphs

    @functools.cached_property
    def is_enabled(self) -> bool:
        """False with compile=false, and from the first failed compilation on."""
        if self.mode != "false" and (error := _probe_compiler(self.device)):
            self._disable(error)
            return False
        return self.mode != "false"

    def compile[T](self, function: Callable[..., T], dynamic: bool = False) -> Callable[..., T]:
        """Inductor's own CUDA graphs stay off, because they have produced wrong gradients under accumulation."""
        if not self.is_enabled:
            return function
        torch.compiler.config.recompile_limit = RECOMPILE_LIMIT
        compiled_function = torch.compile(function, dynamic=dynamic)

        def call_with_fallback(*args: Any, **kwargs: Any) -> T:
            if not self.is_enabled:
                return function(*args, **kwargs)
            try:
                return compiled_function(*args, **kwargs)
            except RuntimeError as error:
                if should_reduce_batch_size(error):
                    raise
                result = function(*args, **kwargs)  # raises again unless the compiler caused the error
                self._disable(summarize_error(error))
                return result

        return call_with_fallback

    def compile_layers(self, layers: Iterable[nn.Module], dynamic: bool = False) -> None:
        """Layers of one class share their compiled code, so compilation time does not grow with depth."""
        for layer in layers if self.is_enabled else []:
            layer.forward = self.compile(layer.forward, dynamic)

    @contextmanager
    def compile_layers_temporarily(self, layers: list[nn.Module], dynamic: bool) -> Iterator[None]:
        """A compiled layer is a reference cycle, so undo it on exit to free its memory."""
        self.compile_layers(layers, dynamic)
        try:
            yield
        finally:
            for layer in layers:
                vars(layer).pop("forward", None)

    def _disable(self, error: str) -> None:
        if self.mode == "true":
            raise UserError(f"torch.compile failed: {error}. Check the C++ compiler, or set compile=false.")
        logger.warning("Running uncompiled, which is slower, because torch.compile failed: %s", error)
        self.is_enabled = False


@functools.cache
def _probe_compiler(device: torch.device) -> str | None:
    """Compile a trivial function, and return the error message if that fails."""
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.zeros(8, device=device))
    except Exception as error:  # each missing part of the toolchain raises a different type
        return summarize_error(error)
    return None
