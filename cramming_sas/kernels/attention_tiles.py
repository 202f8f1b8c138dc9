"""The steps that the attention kernels share. Each works on tiles of one head of one sequence.

`view` is `(start, sequence_length, head)`: the sequence's first token and token count, and the head's index.
`shape` is an `AttentionShape`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .norm import load_statistics
from .tiles import decode_hidden, load_tile, load_vector, store_tile

LOG2_E = tl.constexpr(1.4426950408889634)
# Finite, so that a sequence of length 0 gives no NaN.
MASKED_SCORE = tl.constexpr(-1e30)
# The entries of `gains` for each head: α, β and γ, each times β_SA, and the first layer's α_V.
ALPHA = tl.constexpr(0)
BETA = tl.constexpr(1)
GAMMA = tl.constexpr(2)
VALUE_ALPHA = tl.constexpr(3)
GAIN_COUNT = tl.constexpr(4)


class AttentionShape(NamedTuple):
    head_count: int
    head_size: int
    padded_head_size: int  # a power of 2
    stride: int  # of the stacked projection
    max_length: int
    tile_size: int  # in tokens, of queries and of keys
    is_masked: bool  # whether a tile can extend past the end of its sequence


@triton.jit
def locate_tile(offsets: tl.tensor | None, shape: tl.constexpr) -> tuple[tl.tuple, tl.tensor]:
    """This program's view, and its rows within the sequence. Heads vary fastest."""
    tile_count: tl.constexpr = (shape.max_length + shape.tile_size - 1) // shape.tile_size
    head = tl.program_id(0) % shape.head_count
    tile = tl.program_id(0) // shape.head_count
    sequence = tile // tile_count
    rows = tile % tile_count * shape.tile_size + tl.arange(0, shape.tile_size)
    if offsets is None:
        start = sequence * shape.max_length
        sequence_length = shape.max_length
    else:
        start = tl.load(offsets + sequence)
        sequence_length = tl.load(offsets + sequence + 1) - start
    return (start, sequence_length, head), rows


@triton.jit
def load_head(
    pointer: tl.tensor, stride: tl.constexpr, view: tl.tuple, rows: tl.tensor, shape: tl.constexpr
) -> tl.tensor:
    start, sequence_length, head = view
    pointer += start * stride + head * shape.head_size
    return load_tile(pointer, rows, tl.arange(0, shape.padded_head_size), sequence_length, shape.head_size, stride)


@triton.jit
def store_head(
    pointer: tl.tensor, tile: tl.tensor, stride: tl.constexpr, view: tl.tuple, rows: tl.tensor, shape: tl.constexpr
) -> None:
    start, sequence_length, head = view
    pointer += start * stride + head * shape.head_size
    store_tile(pointer, tile, rows, tl.arange(0, shape.padded_head_size), sequence_length, shape.head_size, stride)


@triton.jit
def load_halves(
    pointer: tl.tensor, stride: tl.constexpr, rows: tl.tensor, sequence_length: int, shape: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    half: tl.constexpr = shape.head_size // 2
    columns = tl.arange(0, shape.padded_head_size // 2)
    first = load_tile(pointer, rows, columns, sequence_length, half, stride)
    return first.to(tl.float32), load_tile(pointer + half, rows, columns, sequence_length, half, stride).to(tl.float32)


@triton.jit
def load_rotated(
    pointer: tl.tensor, rotation: tl.tensor | None, view: tl.tuple, rows: tl.tensor, shape: tl.constexpr
) -> tl.tensor:
    """Queries or keys. Rotated halves are interleaved, which leaves their dot products unchanged."""
    if rotation is None:
        tile = load_head(pointer, shape.stride, view, rows, shape)
    else:
        start, sequence_length, head = view
        pointer += start * shape.stride + head * shape.head_size
        first, second = load_halves(pointer, shape.stride, rows, sequence_length, shape)
        cos, sin = load_halves(rotation, shape.head_size, rows, sequence_length, shape)
        dtype: tl.constexpr = pointer.dtype.element_ty
        tile = tl.interleave((first * cos - second * sin).to(dtype), (second * cos + first * sin).to(dtype))
    return tile


@triton.jit
def store_unrotated(
    pointer: tl.tensor,
    grad: tl.tensor,
    rotation: tl.tensor | None,
    view: tl.tuple,
    rows: tl.tensor,
    shape: tl.constexpr,
) -> None:
    """The backward pass of `load_rotated`."""
    if rotation is None:
        store_head(pointer, grad, shape.stride, view, rows, shape)
    else:
        start, sequence_length, head = view
        half: tl.constexpr = shape.head_size // 2
        columns = tl.arange(0, shape.padded_head_size // 2)
        pointer += start * shape.stride + head * shape.head_size
        first, second = tl.split(tl.reshape(grad, (grad.shape[0], grad.shape[1] // 2, 2)))
        cos, sin = load_halves(rotation, shape.head_size, rows, sequence_length, shape)
        store_tile(pointer, first * cos + second * sin, rows, columns, sequence_length, half, shape.stride)
        store_tile(pointer + half, second * cos - first * sin, rows, columns, sequence_length, half, shape.stride)


@triton.jit
def load_normalized(norm: tl.tuple, view: tl.tuple, rows: tl.tensor, shape: tl.constexpr) -> tl.tensor:
    """The norm's output in float32, recomputed from its input because its operand is rounded to the compute dtype."""
    hidden, statistics, weight, bias = norm
    start, sequence_length, head = view
    x = decode_hidden(load_head(hidden, shape.head_count * shape.head_size, view, rows, shape))
    if statistics is not None:
        columns = tl.arange(0, shape.padded_head_size)
        mean, inverse_std = load_statistics(statistics + 2 * start, rows, sequence_length)
        x = (x - mean) * inverse_std * load_vector(weight + head * shape.head_size, columns, shape.head_size)[None, :]
        x += load_vector(bias + head * shape.head_size, columns, shape.head_size)[None, :]
        x = tl.where((rows < sequence_length)[:, None], x, 0.0)
    return x


@triton.jit
def load_values(
    value: tl.tensor | None,
    norm: tl.tuple | None,
    gains: tl.tensor | None,
    view: tl.tuple,
    rows: tl.tensor,
    shape: tl.constexpr,
) -> tl.tensor:
    """`n W_V`, `n`, or `α_V n + n β_V ΔW`, according to which of `value` and `norm` are given."""
    if norm is None:
        values = load_head(value, shape.stride, view, rows, shape)
    else:
        values = load_normalized(norm, view, rows, shape)
        if value is not None:
            values = load_gain(gains, view, VALUE_ALPHA) * values + load_head(value, shape.stride, view, rows, shape)
    return values


@triton.jit
def load_gain(gains: tl.tensor, view: tl.tuple, INDEX: tl.constexpr) -> tl.tensor:
    _, _, head = view
    return tl.load(gains + GAIN_COUNT * head + INDEX)


@triton.jit
def locate_row_values(pointer: tl.tensor, view: tl.tuple, shape: tl.constexpr) -> tl.tensor:
    """Where a view's entries start in a tensor with one entry per token and head."""
    start, sequence_length, head = view
    return pointer + start * shape.head_count + head * sequence_length


@triton.jit
def compute_scores(query: tl.tensor, key: tl.tensor, view: tl.tuple, keys: tl.tensor, shape: tl.constexpr) -> tl.tensor:
    """Attention logits, in base 2."""
    scores = tl.dot(query, tl.trans(key)) * (LOG2_E * shape.head_size**-0.5)
    if shape.is_masked:
        _, sequence_length, _ = view
        scores = tl.where((keys < sequence_length)[None, :], scores, MASKED_SCORE)
    return scores


@triton.jit
def apply_dropout(
    tile: tl.tensor,
    dropout: tl.tuple | None,
    view: tl.tuple,
    queries: tl.tensor,
    keys: tl.tensor,
    shape: tl.constexpr,
) -> tl.tensor:
    """`dropout` is a mask [tokens, heads, max_length] that is 1 at kept probabilities, and their scale."""
    if dropout is not None:
        mask, scale = dropout
        start, sequence_length, head = view
        mask += (start.to(tl.int64) * shape.head_count + head) * shape.max_length
        kept = load_tile(mask, queries, keys, sequence_length, shape.max_length, shape.head_count * shape.max_length)
        tile = tl.where(kept != 0, tile * scale, 0.0)
    return tile


@triton.jit
def shape_probabilities(probabilities: tl.tensor, gains: tl.tensor | None, view: tl.tuple) -> tl.tensor:
    """`β A − γ C`. The two terms cancel at initialization, so they are subtracted before rounding."""
    if gains is not None:
        _, sequence_length, _ = view
        centering = load_gain(gains, view, GAMMA) / tl.maximum(sequence_length, 1)
        probabilities = load_gain(gains, view, BETA) * probabilities - centering
    return probabilities
