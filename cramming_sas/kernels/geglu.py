"""GeGLU, `up * GELU(gate)`, on columns of the stacked input projection."""

import triton
import triton.language as tl
from torch import Tensor

from .tiles import load_tile, store_tile

TILE_ROWS = 4
TILE_COLUMNS = 256


@triton.jit
def compute_normal_distribution(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The standard normal CDF and density, from one exponential.

    Abramowitz and Stegun's formula 26.2.17 has an absolute error under 7.5e-8, which is float32's rounding error.
    """
    density = 0.3989422804014327 * tl.exp2(-0.7213475204444817 * x * x)
    t = 1 / (1 + 0.2316419 * tl.abs(x))
    tail = density * t * (0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    return tl.where(x < 0, tail, 1 - tail), density


@triton.jit(do_not_specialize=["token_count"])
def geglu_kernel(
    projected: tl.tensor,
    activated: tl.tensor,
    projected_grad: tl.tensor | None,
    token_count: int,
    stride: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Writes `activated`. With `projected_grad` it is the backward pass, and reads the gradient from `activated`."""
    rows = tl.program_id(0) // tl.cdiv(WIDTH, COLUMNS) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(0) % tl.cdiv(WIDTH, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)
    up = load_tile(projected, rows, columns, token_count, WIDTH, stride).to(tl.float32)
    gate = load_tile(projected + WIDTH, rows, columns, token_count, WIDTH, stride).to(tl.float32)
    cdf, density = compute_normal_distribution(gate)
    if projected_grad is None:
        store_tile(activated, up * gate * cdf, rows, columns, token_count, WIDTH, WIDTH)
    else:
        grad = load_tile(activated, rows, columns, token_count, WIDTH, WIDTH).to(tl.float32)
        up_grad = grad * gate * cdf
        gate_grad = grad * up * (cdf + gate * density)
        store_tile(projected_grad, up_grad, rows, columns, token_count, WIDTH, stride)
        store_tile(projected_grad + WIDTH, gate_grad, rows, columns, token_count, WIDTH, stride)


def compute_geglu(projected: Tensor) -> Tensor:
    """`projected` has the columns of `up`, then those of `gate`."""
    activated = projected.new_empty(len(projected), projected.shape[1] // 2)
    _launch_geglu(projected, activated, None)
    return activated


def backpropagate_geglu(projected: Tensor, activated_grad: Tensor, projected_grad: Tensor) -> None:
    """Write `projected_grad`, which has the strides of `projected`."""
    _launch_geglu(projected, activated_grad, projected_grad)


def _launch_geglu(projected: Tensor, activated: Tensor, projected_grad: Tensor | None) -> None:
    token_count, width = activated.shape
    grid = (triton.cdiv(token_count, TILE_ROWS) * triton.cdiv(width, TILE_COLUMNS),)
    geglu_kernel[grid](
        projected, activated, projected_grad, token_count, projected.stride(0), width, TILE_ROWS, TILE_COLUMNS
    )
