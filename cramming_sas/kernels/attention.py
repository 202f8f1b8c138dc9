"""Launching the attention kernels."""

from collections.abc import Callable

import torch
import triton
from torch import Tensor

from .attention_kernels import attention_backward_kernel, attention_forward_kernel, attention_query_backward_kernel
from .attention_tiles import AttentionShape
from .layout import EncoderContext, SequenceLayout
from .norm import NormOutput
from .reduction import accumulate_partials
from .tiles import get_hidden_dtype

SHORT_TILE_SIZE = 32
TILE_SIZE = 64


def compute_attention(
    projected: Tensor, head_count: int, gains: Tensor | None, norm: NormOutput | None, context: EncoderContext
) -> tuple[Tensor, Callable[[Tensor, Tensor], Tensor | None]]:
    """Attention over `projected`, which has the columns of the queries, the keys and any value matrix.

    With `gains` [heads, 4] it is shaped. With `norm`, the values have an identity term, and the output is in the
    storage format of hidden states. The returned function takes the output's gradient and a tensor for that of
    `projected`. It accumulates `gains.grad`, and returns the identity term's gradient.
    """
    layout = context.layout
    token_count = len(projected)
    width = projected.shape[1] // 3 if norm is None else norm.hidden.shape[1]
    dropout = None
    if context.dropout:
        mask = projected.new_empty(token_count, head_count, layout.max_length, dtype=torch.uint8)
        dropout = mask.bernoulli_(1 - context.dropout), 1 / (1 - context.dropout)
    log_sums = projected.new_empty(token_count * head_count, dtype=torch.float32)
    inputs = (
        projected,
        projected[:, 2 * width :] if projected.shape[1] > 2 * width else None,
        None if norm is None else (norm.hidden, norm.statistics, norm.weight, norm.bias),
        gains,
        context.rotation,
        layout.offsets,
        dropout,
        log_sums,
    )

    shape, forward_options, backward_options = _select_tiles(
        layout, head_count, width // head_count, projected.stride(0)
    )
    tile_count = layout.sequence_count * triton.cdiv(layout.max_length, shape.tile_size)
    grid = (tile_count * head_count,)
    output = projected.new_empty(token_count, width, dtype=get_hidden_dtype(context.dtype) if norm else context.dtype)
    attention_forward_kernel[grid](*inputs, output, shape, **forward_options)

    def backward(output_grad: Tensor, projected_grad: Tensor) -> Tensor | None:
        row_sums = torch.empty_like(log_sums) if layout.max_length > shape.tile_size else None
        identity_grad = None if norm is None else torch.empty_like(output_grad)
        partials = None if gains is None else gains.new_empty(tile_count, *gains.shape)
        arguments = *inputs, output_grad, row_sums, projected_grad
        if row_sums is not None:
            attention_query_backward_kernel[grid](*arguments, shape, **backward_options)
        attention_backward_kernel[grid](*arguments, identity_grad, partials, shape, **backward_options)
        if gains is not None:
            assert gains.grad is not None and partials is not None
            accumulate_partials(gains.grad, partials)
        return identity_grad

    return output, backward


def _select_tiles(
    layout: SequenceLayout, head_count: int, head_size: int, stride: int
) -> tuple[AttentionShape, dict[str, int], dict[str, int]]:
    """Return the shape, and the launch options of each pass. All fit in the 99 KiB of shared memory of an Ada GPU."""
    padded_head_size = triton.next_power_of_2(head_size)
    length = layout.max_length
    if 64 < length <= 128 and padded_head_size <= 64:
        # 128 registers per thread let two programs share a multiprocessor. The backward pass would spill.
        tile_size = 128
        forward_options = {"num_warps": 8, "maxnreg": 128}
        backward_options = {"num_warps": 8}
    else:
        tile_size = SHORT_TILE_SIZE if length <= SHORT_TILE_SIZE else TILE_SIZE
        forward_options = backward_options = {"num_warps": 4, "num_stages": 2 if padded_head_size <= 64 else 1}
    is_masked = layout.offsets is not None or length % tile_size != 0
    shape = AttentionShape(head_count, head_size, padded_head_size, stride, length, tile_size, is_masked)
    return shape, forward_options, backward_options
