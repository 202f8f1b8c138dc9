"""Sums the partial gradients that a kernel's programs wrote. Unlike atomic additions, this is deterministic."""

import triton
import triton.language as tl
from torch import Tensor

from .tiles import load_tile, load_vector

TILE_ROWS = 256
TILE_COLUMNS = 16


@triton.jit(do_not_specialize=["row_count"])
def accumulate_rows_kernel(
    partials: tl.tensor, total: tl.tensor, row_count: int, width: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, row_count, ROWS):
        sums += load_tile(partials, start + tl.arange(0, ROWS), columns, row_count, width, width)
    tl.store(total + columns, load_vector(total, columns, width) + tl.sum(sums, 0), columns < width)


def accumulate_partials(total: Tensor, partials: Tensor) -> None:
    """`total += partials.sum(0)`, in one launch."""
    grid = (triton.cdiv(total.numel(), TILE_COLUMNS),)
    accumulate_rows_kernel[grid](partials, total, len(partials), total.numel(), TILE_ROWS, TILE_COLUMNS)
