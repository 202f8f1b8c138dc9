"""Each built-in block as a list of sublayers."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from ..model.blocks import Parallel, PostLn, SasP
from .norm import FusedNorm
from .sublayers import AttentionBranch, BranchSublayer, MlpBranch, NormSublayer
from .weights import ScaledMatrix, StackedLinear

type Sublayer = BranchSublayer | NormSublayer


def build_sublayers(
    block: Any, taps: Tensor | None, head_count: int, gains: Tensor | None, dtype: torch.dtype
) -> list[Sublayer]:
    """`taps` are those of the short convolution before `block`. The first sublayer has the attention."""
    attention = _build_attention(block.attention, head_count, gains, dtype)
    mlp = _build_mlp(block, dtype)
    first_norm = block.norm1 if isinstance(block.norm1, nn.LayerNorm) else None
    second_norm: Any = getattr(block, "norm2", None)
    skip: Literal["input"] | None = "input" if block.has_skip and block.alpha_sa.value else None
    if isinstance(block, Parallel | SasP):
        return [BranchSublayer(FusedNorm(first_norm, taps), attention, mlp, skip, dtype)]
    if isinstance(block, PostLn):
        return [
            BranchSublayer(FusedNorm(None, taps), attention, None, skip, dtype),
            BranchSublayer(FusedNorm(first_norm), None, mlp, "normalized", dtype),
            NormSublayer(FusedNorm(second_norm)),
        ]
    return [
        BranchSublayer(FusedNorm(first_norm, taps), attention, None, skip, dtype),
        BranchSublayer(FusedNorm(second_norm), None, mlp, "input", dtype),
    ]


def _build_attention(attention: Any, head_count: int, gains: Tensor | None, dtype: torch.dtype) -> AttentionBranch:
    matrices = [ScaledMatrix(attention.mixing.query.weight), ScaledMatrix(attention.mixing.key.weight)]
    if isinstance(attention.projection, nn.Linear):
        projection = StackedLinear([ScaledMatrix(attention.projection.weight)], dtype)
        return AttentionBranch([*matrices, ScaledMatrix(attention.values.weight)], head_count, gains, projection)
    if not isinstance(attention.values, nn.Identity):
        matrices.append(ScaledMatrix(attention.values.delta.weight, attention.values.beta.weight))
    return AttentionBranch(matrices, head_count, gains, None)


def _build_mlp(block: Any, dtype: torch.dtype) -> MlpBranch:
    down = ScaledMatrix(block.mlp.down.weight, None if block.has_skip else block.beta_ff.weight)
    return MlpBranch(
        [ScaledMatrix(block.mlp.up.weight), ScaledMatrix(block.mlp.gate.weight)], StackedLinear([down], dtype)
    )
