"""Softmax and shaped attention with rotary positions and dropout, forward and backward.

If one tile holds all keys of a sequence, each pass is one kernel that reads every operand once.
"""

import triton
import triton.language as tl

from .attention_tiles import (
    ALPHA,
    BETA,
    GAIN_COUNT,
    MASKED_SCORE,
    VALUE_ALPHA,
    apply_dropout,
    compute_scores,
    load_gain,
    load_head,
    load_normalized,
    load_rotated,
    load_values,
    locate_row_values,
    locate_tile,
    shape_probabilities,
    store_head,
    store_unrotated,
)
from .tiles import encode_hidden, load_vector


@triton.jit
def attention_forward_kernel(
    projected: tl.tensor,
    value: tl.tensor | None,
    norm: tl.tuple | None,
    gains: tl.tensor | None,
    rotation: tl.tensor | None,
    offsets: tl.tensor | None,
    dropout: tl.tuple | None,
    log_sums: tl.tensor,
    output: tl.tensor,
    shape: tl.constexpr,
) -> None:
    """One program per query tile."""
    width: tl.constexpr = shape.head_count * shape.head_size
    view, queries = locate_tile(offsets, shape)
    _, sequence_length, _ = view
    query = load_rotated(projected, rotation, view, queries, shape)
    if shape.max_length > shape.tile_size:
        maximum = tl.full(queries.shape, MASKED_SCORE, tl.float32)
        total = tl.zeros(queries.shape, tl.float32)
        for key_start in range(0, shape.max_length, shape.tile_size):
            keys = key_start + tl.arange(0, shape.tile_size)
            key = load_rotated(projected + width, rotation, view, keys, shape)
            scores = compute_scores(query, key, view, keys, shape)
            new_maximum = tl.maximum(maximum, tl.max(scores, 1))
            total = total * tl.exp2(maximum - new_maximum) + tl.sum(tl.exp2(scores - new_maximum[:, None]), 1)
            maximum = new_maximum
    result = tl.zeros(query.shape, tl.float32)
    for key_start in range(0, shape.max_length, shape.tile_size):
        keys = key_start + tl.arange(0, shape.tile_size)
        key = load_rotated(projected + width, rotation, view, keys, shape)
        values = load_values(value, norm, gains, view, keys, shape).to(query.dtype)
        scores = compute_scores(query, key, view, keys, shape)
        if shape.max_length <= shape.tile_size:
            maximum = tl.max(scores, 1)
        weights = tl.exp2(scores - maximum[:, None])
        if shape.max_length <= shape.tile_size:
            total = tl.sum(weights, 1)
        if key_start == 0:
            tl.store(
                locate_row_values(log_sums, view, shape) + queries, maximum + tl.log2(total), queries < sequence_length
            )
        probabilities = apply_dropout(weights * (1 / total)[:, None], dropout, view, queries, keys, shape)
        result = tl.dot(shape_probabilities(probabilities, gains, view).to(query.dtype), values, result)
    if gains is not None:
        result += load_gain(gains, view, ALPHA) * load_values(value, norm, gains, view, queries, shape)
    if norm is not None:
        result = encode_hidden(result, output)
    store_head(output, result, width, view, queries, shape)


@triton.jit
def compute_score_scale(gains: tl.tensor | None, view: tl.tuple, shape: tl.constexpr) -> tl.tensor:
    """The derivative of a logit with respect to its dot product, times β."""
    scale = shape.head_size**-0.5
    if gains is not None:
        scale *= load_gain(gains, view, BETA)
    return scale


@triton.jit
def attention_query_backward_kernel(
    projected: tl.tensor,
    value: tl.tensor | None,
    norm: tl.tuple | None,
    gains: tl.tensor | None,
    rotation: tl.tensor | None,
    offsets: tl.tensor | None,
    dropout: tl.tuple | None,
    log_sums: tl.tensor,
    output_grad: tl.tensor,
    row_sums: tl.tensor,
    projected_grad: tl.tensor,
    shape: tl.constexpr,
) -> None:
    """For sequences of several key tiles: one program per query tile writes `row_sums` and the queries' gradient."""
    width: tl.constexpr = shape.head_count * shape.head_size
    view, queries = locate_tile(offsets, shape)
    _, sequence_length, _ = view
    query = load_rotated(projected, rotation, view, queries, shape)
    grad = load_head(output_grad, width, view, queries, shape)
    log_sum = load_vector(locate_row_values(log_sums, view, shape), queries, sequence_length)
    row_sum = tl.zeros(queries.shape, tl.float32)
    query_grad = tl.zeros(query.shape, tl.float32)
    for is_second_pass in tl.static_range(2):
        for key_start in range(0, shape.max_length, shape.tile_size):
            keys = key_start + tl.arange(0, shape.tile_size)
            key = load_rotated(projected + width, rotation, view, keys, shape)
            values = load_values(value, norm, gains, view, keys, shape).to(query.dtype)
            probabilities = tl.exp2(compute_scores(query, key, view, keys, shape) - log_sum[:, None])
            probability_grad = apply_dropout(tl.dot(grad, tl.trans(values)), dropout, view, queries, keys, shape)
            if is_second_pass:
                score_grad = probabilities * (probability_grad - row_sum[:, None])
                query_grad = tl.dot(score_grad.to(query.dtype), key, query_grad)
            else:
                row_sum += tl.sum(probabilities * probability_grad, 1)
    tl.store(locate_row_values(row_sums, view, shape) + queries, row_sum, queries < sequence_length)
    query_grad *= compute_score_scale(gains, view, shape)
    store_unrotated(projected_grad, query_grad, rotation, view, queries, shape)


@triton.jit
def attention_backward_kernel(
    projected: tl.tensor,
    value: tl.tensor | None,
    norm: tl.tuple | None,
    gains: tl.tensor | None,
    rotation: tl.tensor | None,
    offsets: tl.tensor | None,
    dropout: tl.tuple | None,
    log_sums: tl.tensor,
    output_grad: tl.tensor,
    row_sums: tl.tensor | None,
    projected_grad: tl.tensor,
    identity_grad: tl.tensor | None,
    gain_partials: tl.tensor | None,
    shape: tl.constexpr,
) -> None:
    """One program per key tile. Without `row_sums` the tile has all keys, and this writes the queries' gradient."""
    width: tl.constexpr = shape.head_count * shape.head_size
    view, keys = locate_tile(offsets, shape)
    _, sequence_length, _ = view
    key = load_rotated(projected + width, rotation, view, keys, shape)
    values = load_values(value, norm, gains, view, keys, shape).to(key.dtype)
    scale = compute_score_scale(gains, view, shape)
    key_grad = tl.zeros(key.shape, tl.float32)
    value_grad = tl.zeros(key.shape, tl.float32)
    gain_grads = tl.zeros((keys.shape[0], 2, 2), tl.float32)  # by query, the entries of `gains`
    for query_start in range(0, shape.max_length, shape.tile_size):
        queries = query_start + tl.arange(0, shape.tile_size)
        query = load_rotated(projected, rotation, view, queries, shape)
        grad = load_head(output_grad, width, view, queries, shape)
        log_sum = load_vector(locate_row_values(log_sums, view, shape), queries, sequence_length)
        probabilities = tl.exp2(compute_scores(query, key, view, keys, shape) - log_sum[:, None])
        mixing = shape_probabilities(apply_dropout(probabilities, dropout, view, queries, keys, shape), gains, view)
        mixing = mixing.to(key.dtype)
        mixing_grad = tl.dot(grad, tl.trans(values))
        probability_grad = apply_dropout(mixing_grad, dropout, view, queries, keys, shape)
        row_sum = tl.sum(probabilities * probability_grad, 1)
        if gains is not None:
            alpha_grad = tl.sum(tl.where(queries[:, None] == keys[None, :], mixing_grad, 0.0), 1)
            gamma_grad = tl.sum(mixing_grad, 1) * (-1 / tl.maximum(sequence_length, 1))
            gain_grads += tl.join(tl.join(alpha_grad, gamma_grad), tl.join(row_sum, tl.zeros_like(row_sum)))
        if row_sums is not None:
            row_sum = load_vector(locate_row_values(row_sums, view, shape), queries, sequence_length)
        score_grad = (probabilities * (probability_grad - row_sum[:, None])).to(key.dtype)
        if row_sums is None:
            store_unrotated(projected_grad, tl.dot(score_grad, key) * scale, rotation, view, queries, shape)
        key_grad = tl.dot(tl.trans(score_grad), query, key_grad)
        value_grad = tl.dot(tl.trans(mixing), grad, value_grad)
    store_unrotated(projected_grad + width, key_grad * scale, rotation, view, keys, shape)
    if gains is not None:
        value_grad += load_gain(gains, view, ALPHA) * load_head(output_grad, width, view, keys, shape)
        gain_totals = tl.reshape(tl.sum(gain_grads, 0), (GAIN_COUNT,))
    if value is not None:
        store_head(projected_grad + 2 * width, value_grad, shape.stride, view, keys, shape)
    if norm is not None:
        if value is not None:
            value_gain_grad = tl.sum(value_grad * load_normalized(norm, view, keys, shape))
            gain_totals = tl.where(tl.arange(0, GAIN_COUNT) == VALUE_ALPHA, value_gain_grad, gain_totals)
            value_grad *= load_gain(gains, view, VALUE_ALPHA)
        store_head(identity_grad, value_grad, width, view, keys, shape)
    if gains is not None:
        tl.store(gain_partials + GAIN_COUNT * tl.program_id(0) + tl.arange(0, GAIN_COUNT), gain_totals)
