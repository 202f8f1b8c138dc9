"""The tied output projection and its cross-entropy. The backward pass overwrites the logits with their gradient."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .weights import accumulate_weight_gradient

# cuBLAS is several times slower on rows that are not aligned.
VOCABULARY_ALIGNMENT = 64
TILE_COLUMNS = 4096
WARP_COUNT = 8


@triton.jit
def cross_entropy_forward_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    log_sums: tl.tensor,
    losses: tl.tensor,
    VOCABULARY: tl.constexpr,
    STRIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program per row."""
    row = tl.program_id(0)
    logits += row.to(tl.int64) * STRIDE
    maximum = float("-inf")
    total = 0.0
    for start in range(0, VOCABULARY, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        scores = tl.load(logits + columns, columns < STRIDE, 0.0).to(tl.float32)
        scores = tl.where(columns < VOCABULARY, scores, float("-inf"))
        new_maximum = tl.maximum(maximum, tl.max(scores))
        total = total * tl.exp(maximum - new_maximum) + tl.sum(tl.exp(scores - new_maximum))
        maximum = new_maximum
    log_sum = maximum + tl.log(total)
    tl.store(log_sums + row, log_sum)
    tl.store(losses + row, log_sum - tl.load(logits + tl.load(targets + row)).to(tl.float32))


@triton.jit
def cross_entropy_backward_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    log_sums: tl.tensor,
    loss_grads: tl.tensor,
    VOCABULARY: tl.constexpr,
    STRIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program per tile of a row. Scaling the gradient before it is rounded keeps fp16 from underflowing."""
    row = tl.program_id(0) // tl.cdiv(STRIDE, COLUMNS)
    columns = tl.program_id(0) % tl.cdiv(STRIDE, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)
    logits += row.to(tl.int64) * STRIDE
    probabilities = tl.exp(tl.load(logits + columns, columns < STRIDE, 0.0).to(tl.float32) - tl.load(log_sums + row))
    grad = tl.where(columns == tl.load(targets + row).to(tl.int32), probabilities - 1, probabilities)
    tl.store(logits + columns, tl.where(columns < VOCABULARY, grad * tl.load(loss_grads + row), 0.0), columns < STRIDE)


class FusedCrossEntropy:
    """Reads `weight` in `load_weights`, and accumulates into its `grad`."""

    def __init__(self, weight: Tensor, dtype: torch.dtype) -> None:
        self.weight = weight
        padded_size = triton.cdiv(len(weight), VOCABULARY_ALIGNMENT) * VOCABULARY_ALIGNMENT
        self.operand = weight.new_zeros(padded_size, weight.shape[1], dtype=dtype)

    @torch.no_grad()
    def load_weights(self) -> None:
        self.operand[: len(self.weight)].copy_(self.weight)

    def __call__(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's loss, and the logits, which are valid until the backward pass."""
        logits = hidden.detach() @ self.operand.T
        return _CrossEntropy.apply(hidden, logits, targets, self), logits[:, : len(self.weight)]


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, logits: Tensor, targets: Tensor, head: FusedCrossEntropy) -> Tensor:
        log_sums = head.weight.new_empty(len(logits))
        losses = torch.empty_like(log_sums)
        cross_entropy_forward_kernel[(len(logits),)](
            logits, targets, log_sums, losses, len(head.weight), logits.stride(0), TILE_COLUMNS, num_warps=WARP_COUNT
        )
        ctx.head = head
        ctx.save_for_backward(hidden, logits, targets, log_sums)
        return losses

    @staticmethod
    def backward(ctx: Any, loss_grads: Tensor) -> tuple[Tensor | None, ...]:
        hidden, logits, targets, log_sums = ctx.saved_tensors
        weight = ctx.head.weight
        row_count, stride = logits.shape
        cross_entropy_backward_kernel[(row_count * triton.cdiv(stride, TILE_COLUMNS),)](
            logits, targets, log_sums, loss_grads.contiguous(), len(weight), stride, TILE_COLUMNS, num_warps=WARP_COUNT
        )
        accumulate_weight_gradient(weight.grad, logits[:, : len(weight)], hidden)
        return logits @ ctx.head.operand, None, None, None
