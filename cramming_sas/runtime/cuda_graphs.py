"""CUDA graphs, for work whose time is dominated by kernel launches."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only  # torch has no public equivalent


class CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    static_inputs: list[Any]
    static_output: Any


class CudaGraphRunner:
    """Calls functions, and replays each as a CUDA graph when its tensor shapes and non-tensor arguments recur.

    A replay runs no Python, so a function must take every varying value as an argument, and must never synchronize.
    Its first call with given non-tensor arguments is eager. With `warm_up_each_shape`, so is its first with each shape.
    Such a call allocates beside the graphs' memory pool, so it can double the memory in use.
    """

    def __init__(self, device: torch.device, is_enabled: bool = True, warm_up_each_shape: bool = True) -> None:
        self.device = device
        self.is_enabled = is_enabled
        self.warm_up_each_shape = warm_up_each_shape
        self.warmed_up_keys: set[Hashable] = set()
        self.graphs: dict[Hashable, CapturedGraph] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear_graphs()

    def clear_graphs(self) -> None:
        """Free the graphs now. The garbage collector could free one during a later capture, and invalidate it."""
        self.graphs.clear()
        self.warmed_up_keys.clear()

    def run[T](self, function: Callable[..., T], *args: Any) -> T:
        if not self.is_enabled:
            return function(*args)
        # By name, because a bound method would make a reference cycle with the runner's owner.
        name = function.__qualname__
        inputs = tree_leaves(args)
        key = name, *(value.shape if isinstance(value, Tensor) else value for value in inputs)
        constants = name, *(Tensor if isinstance(value, Tensor) else value for value in inputs)
        if (warm_up_key := key if self.warm_up_each_shape else constants) not in self.warmed_up_keys:
            self.warmed_up_keys.add(warm_up_key)
            return self._warm_up(function, args)
        if key not in self.graphs:
            self.graphs[key] = self._capture_graph(function, args)
        captured = self.graphs[key]
        for static_input, value in zip(captured.static_inputs, inputs, strict=True):
            if isinstance(static_input, Tensor):
                static_input.copy_(value)
        captured.graph.replay()
        return tree_map_only(Tensor, Tensor.clone, captured.static_output)

    def _warm_up[T](self, function: Callable[..., T], args: tuple[Any, ...]) -> T:
        """Make a real call, in which compilation and library initialization, which cannot be captured, take place."""
        stream = _get_side_stream(self.device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            output = function(*args)
        torch.cuda.current_stream().wait_stream(stream)
        return output

    def _capture_graph(self, function: Callable[..., Any], args: tuple[Any, ...]) -> CapturedGraph:
        """Capturing executes no kernels."""
        # The graphs share a memory pool: one runs at a time, and its output is cloned immediately.
        pool = next((captured.graph.pool() for captured in self.graphs.values()), None)
        graph = torch.cuda.CUDAGraph()
        static_args = tree_map_only(Tensor, Tensor.clone, args)
        with torch.cuda.graph(graph, pool, _get_side_stream(self.device), capture_error_mode="thread_local"):
            return CapturedGraph(graph, tree_leaves(static_args), function(*static_args))


@functools.cache
def _get_side_stream(device: torch.device) -> torch.cuda.Stream:
    """The default stream cannot be captured. All runners share one, because cuBLAS keeps a workspace per stream."""
    return torch.cuda.Stream(device)
