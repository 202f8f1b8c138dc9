"""Masking for the masked-LM objective.

The random numbers are a hash of the seed and each token's index in the run. Masking is therefore stateless, runs on the
device, and is independent of the device type and the micro-batch size.
"""

from typing import NamedTuple

import torch
from torch import Tensor

MASK_FRACTION = 0.8
RANDOM_FRACTION = 0.1
DRAW_BITS = 20
FLOAT32_BITS = 24


class TrainingBatch(NamedTuple):
    input_ids: Tensor  # [B, T]
    output_positions: Tensor | None  # [B, K], or None for all positions
    targets: Tensor  # [B, K]


class MaskingSpec(NamedTuple):
    seed: int
    mask_rate: float
    mask_token_id: int
    vocab_size: int


def mask_tokens(
    sequences: Tensor, first_index: int | Tensor, seed: int, mask_rate: float, mask_token_id: int, vocab_size: int
) -> TrainingBatch:
    """`first_index` is the index of `sequences[0]` among all the sequences of the run."""
    noise = _hash_token_indices(sequences, first_index, seed)
    positions = noise.topk(max(round(mask_rate * sequences.shape[1]), 1)).indices.sort().values
    targets = sequences.gather(1, positions)
    random_bits = _hash_splitmix64(noise.gather(1, positions))
    replacement_draw = (random_bits & 2**DRAW_BITS - 1) / 2**DRAW_BITS
    random_ids = _shift_right_logical(random_bits, DRAW_BITS) % vocab_size
    replacement_ids = torch.where(replacement_draw < MASK_FRACTION + RANDOM_FRACTION, random_ids, targets)
    replacement_ids = replacement_ids.masked_fill(replacement_draw < MASK_FRACTION, mask_token_id)
    return TrainingBatch(sequences.scatter(1, positions, replacement_ids), positions, targets)


def draw_uniform(sequences: Tensor, first_index: int | Tensor, seed: int) -> Tensor:
    """Return a float32 in [0, 1) for each token, independent of the random numbers that `mask_tokens` uses."""
    random_bits = _hash_splitmix64(_hash_splitmix64(_hash_token_indices(sequences, first_index, seed)))
    return _shift_right_logical(random_bits, 64 - FLOAT32_BITS) / 2**FLOAT32_BITS


def _hash_token_indices(sequences: Tensor, first_index: int | Tensor, seed: int) -> Tensor:
    indices = first_index * sequences.shape[1] + torch.arange(sequences.numel(), device=sequences.device)
    return _hash_splitmix64(indices.view_as(sequences) + _to_int64(seed * 0xD1342543DE82EF95))


def _hash_splitmix64(x: Tensor) -> Tensor:
    """SplitMix64 (Steele, Lea and Flood), in wrapping signed arithmetic."""
    x = x * _to_int64(0x9E3779B97F4A7C15)
    x = (x ^ _shift_right_logical(x, 30)) * _to_int64(0xBF58476D1CE4E5B9)
    x = (x ^ _shift_right_logical(x, 27)) * _to_int64(0x94D049BB133111EB)
    return x ^ _shift_right_logical(x, 31)


def _shift_right_logical(x: Tensor, bits: int) -> Tensor:
    return (x >> bits) & 2 ** (64 - bits) - 1


def _to_int64(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63
