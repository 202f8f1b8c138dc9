"""The start of a sublayer in one kernel: the residual sum, then the short convolution, then LayerNorm."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from .convolution import backpropagate_convolution, load_shifted
from .layout import EncoderContext, Stream
from .reduction import accumulate_partials
from .tiles import decode_hidden, encode_hidden, get_hidden_dtype, load_sum, load_tile, load_vector, store_tile
from .weights import get_stacked_gradient

TILE_ELEMENTS = 2048
ELEMENTS_PER_WARP = 512
MAX_WARP_COUNT = 16
# Each program of the backward pass loops over tiles, and writes one partial gradient of the norm's parameters.
MAX_BACKWARD_PROGRAMS = 528
PIPELINE_STAGES = 3  # shared memory holds this many tiles, so rows wider than TILE_ELEMENTS are not pipelined


@triton.jit(do_not_specialize=["token_count"])
def norm_forward_kernel(
    residual: tl.tensor | None,
    branch: tl.tensor | None,
    taps: tl.tensor | None,
    positions: tl.tensor,
    weight: tl.tensor | None,
    bias: tl.tensor | None,
    hidden: tl.tensor | None,
    statistics: tl.tensor | None,
    operand: tl.tensor | None,
    normalized: tl.tensor | None,
    token_count: int,
    eps: float,
    WIDTH: tl.constexpr,
    RADIUS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, COLUMNS)
    offsets = rows[:, None] * WIDTH + columns[None, :]
    mask = (rows < token_count)[:, None] & (columns < WIDTH)[None, :]
    x = load_sum(residual, branch, offsets, mask)
    if taps is not None:
        for tap in tl.static_range(2 * RADIUS):
            shifted = load_shifted(
                residual, branch, positions, rows, columns, token_count, tap + tap // RADIUS - RADIUS, WIDTH
            )
            x += load_vector(taps + tap * WIDTH, columns, WIDTH)[None, :] * shifted
    if hidden is not None:
        tl.store(hidden + offsets, encode_hidden(x, hidden), mask)
    if statistics is not None:
        mean = tl.sum(x, 1) / WIDTH
        x = tl.where(mask, x - mean[:, None], 0.0)
        inverse_std = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)
        tl.store(statistics + 2 * rows, mean, rows < token_count)
        tl.store(statistics + 2 * rows + 1, inverse_std, rows < token_count)
        x = x * inverse_std[:, None] * load_vector(weight, columns, WIDTH)[None, :]
        x += load_vector(bias, columns, WIDTH)[None, :]
    if operand is not None:
        tl.store(operand + offsets, x, mask)
    if normalized is not None:
        tl.store(normalized + offsets, encode_hidden(x, normalized), mask)


@triton.jit
def load_statistics(statistics: tl.tensor, rows: tl.tensor, row_count: int) -> tuple[tl.tensor, tl.tensor]:
    """Each row's mean and inverse standard deviation, as columns."""
    pointers = statistics + 2 * rows[:, None]
    valid = rows[:, None] < row_count
    return tl.load(pointers, valid, 0.0), tl.load(pointers + 1, valid, 0.0)


@triton.jit(do_not_specialize=["token_count"])
def norm_backward_kernel(
    hidden: tl.tensor,
    statistics: tl.tensor,
    weight: tl.tensor,
    output_grad: tl.tensor,
    skip_grad: tl.tensor | None,
    hidden_grad: tl.tensor,
    partials: tl.tensor,
    token_count: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    columns = tl.arange(0, COLUMNS)
    gain = load_vector(weight, columns, WIDTH)[None, :]
    weight_grad = tl.zeros((ROWS, COLUMNS), tl.float32)
    bias_grad = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in tl.range(tl.program_id(0) * ROWS, token_count, tl.num_programs(0) * ROWS, num_stages=STAGES):
        rows = start + tl.arange(0, ROWS)
        grad = load_tile(output_grad, rows, columns, token_count, WIDTH, WIDTH).to(tl.float32)
        mean, inverse_std = load_statistics(statistics, rows, token_count)
        x = (decode_hidden(load_tile(hidden, rows, columns, token_count, WIDTH, WIDTH)) - mean) * inverse_std
        weight_grad += grad * x
        bias_grad += grad
        grad *= gain
        grad = (grad - (x * tl.sum(grad * x, 1)[:, None] + tl.sum(grad, 1)[:, None]) / WIDTH) * inverse_std
        if skip_grad is not None:
            grad += load_tile(skip_grad, rows, columns, token_count, WIDTH, WIDTH).to(tl.float32)
        store_tile(hidden_grad, grad, rows, columns, token_count, WIDTH, WIDTH)
    partials += tl.program_id(0) * 2 * WIDTH + columns
    tl.store(partials, tl.sum(weight_grad, 0), columns < WIDTH)
    tl.store(partials + WIDTH, tl.sum(bias_grad, 0), columns < WIDTH)


class NormOutput(NamedTuple):
    hidden: Tensor  # the norm's input, in the storage format of hidden states
    statistics: Tensor | None  # [tokens, 2]
    weight: Tensor | None
    bias: Tensor | None
    operand: Tensor | None  # the norm's output in the compute dtype
    normalized: Tensor | None  # the same in the storage format of hidden states


class FusedNorm:
    def __init__(self, norm: nn.LayerNorm | None, taps: Tensor | None = None) -> None:
        self.norm = norm
        self.taps = taps

    def forward(
        self, inputs: Stream, context: EncoderContext, as_operand: bool = True, as_hidden: bool = False
    ) -> tuple[NormOutput, Callable[[Tensor, Tensor | None], Tensor]]:
        """The returned function maps the gradients of the norm's output and of `hidden` to that of `inputs`."""
        norm = self.norm
        taps = self.taps
        positions = context.layout.positions
        template = next(term for term in inputs if term is not None)
        (token_count, width) = template.shape
        hidden_dtype = get_hidden_dtype(context.dtype)
        is_summed = inputs.branch is None and taps is None
        hidden = template if is_summed else torch.empty_like(template, dtype=hidden_dtype)
        statistics = norm.weight.new_empty(token_count, 2) if norm else None
        output = NormOutput(
            hidden,
            statistics,
            weight=norm.weight if norm else None,
            bias=norm.bias if norm else None,
            operand=torch.empty_like(template, dtype=context.dtype) if as_operand else None,
            normalized=torch.empty_like(template, dtype=hidden_dtype) if as_hidden else None,
        )
        config = _select_tile(width)
        norm_forward_kernel[(triton.cdiv(token_count, config["ROWS"]),)](
            *inputs,
            taps,
            positions,
            output.weight,
            output.bias,
            None if is_summed else hidden,
            statistics,
            output.operand,
            output.normalized,
            token_count,
            norm.eps if norm else 0.0,
            RADIUS=0 if taps is None else len(taps) // 2,
            **config,
        )
        convolution_inputs = None if taps is None else inputs

        def backward(grad: Tensor, skip_grad: Tensor | None) -> Tensor:
            if norm and statistics is not None:
                grad = _backpropagate_norm(norm, hidden, statistics, grad, skip_grad)
            elif skip_grad is not None:
                grad = grad + skip_grad
            if taps is not None and convolution_inputs is not None:
                grad = backpropagate_convolution(convolution_inputs, taps, positions, grad)
            return grad

        return output, backward


def _backpropagate_norm(
    norm: nn.LayerNorm, hidden: Tensor, statistics: Tensor, output_grad: Tensor, skip_grad: Tensor | None
) -> Tensor:
    token_count, width = hidden.shape
    config = _select_tile(width)
    program_count = min(triton.cdiv(token_count, 2 * config["ROWS"]), MAX_BACKWARD_PROGRAMS)
    hidden_grad = torch.empty_like(output_grad)
    partials = statistics.new_empty(program_count, 2, width)
    norm_backward_kernel[(program_count,)](
        hidden,
        statistics,
        norm.weight,
        output_grad,
        skip_grad,
        hidden_grad,
        partials,
        token_count,
        STAGES=PIPELINE_STAGES if width <= TILE_ELEMENTS else 1,
        **config,
    )
    accumulate_partials(get_stacked_gradient([norm.weight, norm.bias]), partials)
    return hidden_grad


def _select_tile(width: int) -> dict[str, int]:
    """A tile holds whole rows."""
    columns = triton.next_power_of_2(width)
    rows = max(TILE_ELEMENTS // columns, 1)
    warp_count = min(rows * columns // ELEMENTS_PER_WARP, MAX_WARP_COUNT)
    return {"WIDTH": width, "ROWS": rows, "COLUMNS": columns, "num_warps": warp_count}
