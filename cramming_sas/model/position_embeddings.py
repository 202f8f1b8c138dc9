"""Sinusoidal and rotary position embeddings. Computing them on each call leaves the sequence length unbounded."""

import torch
from torch import Tensor

SINUSOID_BASE = 10_000.0


def compute_angles(positions: Tensor, width: int, base: float, dtype: torch.dtype) -> Tensor:
    """Return [..., width / 2]: each position's angle at each frequency."""
    dtype = torch.promote_types(dtype, torch.float32)
    frequencies = base ** (torch.arange(0, width, 2, dtype=dtype, device=positions.device) / -width)
    return positions[..., None] * frequencies


def compute_sinusoidal_embedding(positions: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """Return [..., width]: interleaved sines and cosines."""
    angles = compute_angles(positions, width, SINUSOID_BASE, dtype)
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2).to(dtype)


def compute_rotary_embedding(positions: Tensor, head_width: int, base: float, dtype: torch.dtype) -> Tensor:
    """Return [..., head_width]: the cosines, then the sines."""
    angles = compute_angles(positions, head_width, base, dtype)
    return torch.cat([angles.cos(), angles.sin()], dim=-1)


def apply_rotary_embedding(x: Tensor, embedding: Tensor) -> Tensor:
    """Rotate each pair (i, i + head_width / 2) of a head's channels."""
    first, second = x.chunk(2, dim=-1)
    cos, sin = embedding.chunk(2, dim=-1)
    return torch.cat([(first * cos - second * sin).to(x.dtype), (second * cos + first * sin).to(x.dtype)], dim=-1)
