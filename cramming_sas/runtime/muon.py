"""Muon (Jordan et al., 2024), with one batched Newton-Schulz iteration for all matrices of a shape."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

# The defaults of torch.optim.Muon, which computes the same update one matrix at a time, and always in bf16.
MOMENTUM = 0.95
NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.7750, 2.0315
MIN_NORM = 1e-7


class Muon(torch.optim.Optimizer):
    """`step` overwrites the gradients. A group's `lr` may be a tensor, so that a CUDA graph can capture the step."""

    def __init__(
        self, matrices: Iterable[Tensor], weight_decay: float, iteration_count: int, dtype: torch.dtype, **defaults: Any
    ) -> None:
        by_shape: dict[torch.Size, list[Tensor]] = {}
        for matrix in matrices:
            by_shape.setdefault(matrix.shape, []).append(matrix)
        groups = [{"params": group} for group in by_shape.values()]
        super().__init__(groups, {"lr": 0.0, "weight_decay": weight_decay, **defaults})
        self.iteration_count = iteration_count
        self.dtype = dtype
        for group in by_shape.values():
            self.state.update({matrix: {"momentum_buffer": torch.zeros_like(matrix)} for matrix in group})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            matrices = group["params"]
            learning_rate = group["lr"]
            row_count, column_count = matrices[0].shape
            grads = [matrix.grad for matrix in matrices]
            momenta = [self.state[matrix]["momentum_buffer"] for matrix in matrices]
            torch._foreach_lerp_(momenta, grads, 1 - MOMENTUM)
            torch._foreach_lerp_(grads, momenta, MOMENTUM)  # Nesterov
            stacked = matrices[0].new_empty(len(matrices), row_count, column_count, dtype=self.dtype)
            torch._foreach_copy_(stacked.unbind(), grads)
            step_size = learning_rate * max(1, row_count / column_count) ** 0.5
            directions = orthogonalize(stacked, self.iteration_count)
            updates = torch.mul(directions, matrices[0].new_ones(1) * step_size)  # promotes to float32
            torch._foreach_mul_(matrices, 1 - learning_rate * group["weight_decay"])
            torch._foreach_sub_(matrices, updates.unbind())


def orthogonalize(matrices: Tensor, iteration_count: int) -> Tensor:
    """Move the singular values of each of `matrices` [count, rows, columns] close to 1.

    An iteration multiplies a small singular value by 3.4, so with fewer iterations the smallest ones stay below 1.
    """
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.div_(torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp_(min=MIN_NORM))
    for _ in range(iteration_count):
        gram = x.mT @ x if is_tall else x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        x = torch.baddbmm(x, *((x, polynomial) if is_tall else (polynomial, x)), beta=linear)
    return x
