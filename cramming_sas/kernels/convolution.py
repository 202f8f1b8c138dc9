"""The short convolution of `model.neighbours`. Its forward pass runs inside the norm kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .layout import Stream
from .reduction import accumulate_partials
from .tiles import load_sum, load_vector

TILE_ROWS = 64
TILE_COLUMNS = 64


@triton.jit
def load_shifted(
    residual: tl.tensor | None,
    branch: tl.tensor | None,
    positions: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    token_count: int,
    SHIFT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """The tokens at `rows + SHIFT`, or 0 where they belong to another sequence."""
    valid = (rows + SHIFT >= 0) & (rows + SHIFT < token_count) & (rows < token_count)
    offsets = (rows + SHIFT)[:, None] * WIDTH + columns[None, :]
    shifted = load_sum(residual, branch, offsets, valid[:, None] & (columns < WIDTH)[None, :])
    distance = tl.load(positions + rows + SHIFT, valid, 0) - tl.load(positions + rows, valid, 0)
    return tl.where((distance == SHIFT)[:, None], shifted, 0.0)


@triton.jit(do_not_specialize=["token_count"])
def convolution_backward_kernel(
    residual: tl.tensor | None,
    branch: tl.tensor | None,
    taps: tl.tensor,
    positions: tl.tensor,
    output_grad: tl.tensor,
    input_grad: tl.tensor,
    partials: tl.tensor,
    token_count: int,
    WIDTH: tl.constexpr,
    RADIUS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    tile = tl.program_id(0) // tl.cdiv(WIDTH, COLUMNS)
    rows = tile * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(0) % tl.cdiv(WIDTH, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)
    offsets = rows[:, None] * WIDTH + columns[None, :]
    mask = (rows < token_count)[:, None] & (columns < WIDTH)[None, :]
    inputs = load_sum(residual, branch, offsets, mask)
    grad = load_sum(None, output_grad, offsets, mask)
    for tap in tl.static_range(2 * RADIUS):
        shifted = load_shifted(
            None, output_grad, positions, rows, columns, token_count, RADIUS - tap - tap // RADIUS, WIDTH
        )
        grad += load_vector(taps + tap * WIDTH, columns, WIDTH)[None, :] * shifted
        tl.store(partials + (tile * 2 * RADIUS + tap) * WIDTH + columns, tl.sum(shifted * inputs, 0), columns < WIDTH)
    tl.store(input_grad + offsets, grad, mask)


def backpropagate_convolution(inputs: Stream, taps: Tensor, positions: Tensor, output_grad: Tensor) -> Tensor:
    """Accumulate `taps.grad`, and return the gradient of `inputs`."""
    assert taps.grad is not None
    token_count, width = output_grad.shape
    input_grad = torch.empty_like(output_grad)
    partials = taps.new_empty(triton.cdiv(token_count, TILE_ROWS), *taps.shape)
    grid = (len(partials) * triton.cdiv(width, TILE_COLUMNS),)
    convolution_backward_kernel[grid](
        *inputs,
        taps,
        positions,
        output_grad,
        input_grad,
        partials,
        token_count,
        WIDTH=width,
        RADIUS=len(taps) // 2,
        ROWS=TILE_ROWS,
        COLUMNS=TILE_COLUMNS,
    )
    accumulate_partials(taps.grad, partials)
    return input_grad
