"""Which positions a block computes, and which tokens each may attend to.

This module keeps two exact optimizations out of the blocks: dense layers can skip padding, and the last block can skip
the positions whose output is unused.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Unpadded token counts are rounded up to a multiple of this, so that matmul kernels are reused between batches.
TOKEN_COUNT_MULTIPLE = 32


class AttentionContext(NamedTuple):
    """A block's input is padded, [B, T, d], or with `unpadded_indices` is unpadded, [N, d].

    Its output has the same layout, or with `output_positions` is [B, K, d].
    """

    mask: Tensor | None = None  # [B, T], false at padding
    causal: bool = False
    rotary_embedding: Tensor | None = None  # [B or 1, T, head width]
    unpadded_indices: Tensor | None = None  # [N], into the flattened [B * T]
    output_positions: Tensor | None = None  # [B, K], distinct within a sequence
    past_length: int = 0  # tokens in the KV cache; `mask` covers them too
    update_kv_cache: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None
    attentions: list[Tensor] | None = None  # collects each layer's attention probabilities

    def pad_tokens(self, x: Tensor) -> Tensor:
        if self.unpadded_indices is None or self.mask is None or x.dim() == 3:
            return x
        padded = x.new_zeros(self.mask.numel(), x.shape[-1]).index_copy(0, self.unpadded_indices, x)
        return padded.view(*self.mask.shape, -1)

    def unpad_tokens(self, x: Tensor) -> Tensor:
        if self.unpadded_indices is None or self.output_positions is not None:
            return x
        return _select_unique(x.flatten(0, 1), self.unpadded_indices)

    def select_outputs(self, x: Tensor) -> Tensor:
        """Return `x` at the positions that the block outputs."""
        if self.output_positions is None:
            return x
        padded = self.pad_tokens(x)
        indices = torch.arange(padded.shape[0], device=x.device)[:, None] * padded.shape[1] + self.output_positions
        return _select_unique(padded.flatten(0, 1), indices.flatten()).view(*indices.shape, -1)

    def build_attention_mask(self, length: int, device: torch.device) -> Tensor | None:
        """Return whether each output position may attend to each token, broadcastable to [B, heads, outputs, T]."""
        padding_mask = None if self.mask is None else self.mask[:, None, None, :]
        if not self.causal:
            return padding_mask
        keys = torch.arange(length, device=device)
        queries = keys[None, self.past_length :] if self.output_positions is None else self.output_positions
        causal_mask = keys <= queries[:, None, :, None]
        return causal_mask if padding_mask is None else causal_mask & padding_mask

    def compute_visible_mean(self, x: Tensor) -> Tensor:
        """`C V`: for each output position, the mean of the padded `x` over the tokens that it may attend to."""
        weights = torch.ones_like(x[..., :1]) if self.mask is None else self.mask[..., None].to(x.dtype)
        if self.causal:
            # A CPU is three times faster along the last axis.
            sums = (x * weights).transpose(1, 2).contiguous().cumsum(2).transpose(1, 2)
            return self.select_outputs((sums / weights.cumsum(1).clamp(min=1))[:, self.past_length :])
        return (x * weights).sum(1, keepdim=True) / weights.sum(1, keepdim=True).clamp(min=1)


def find_unpadded_indices(mask: Tensor, unpadded_token_count: int) -> Tensor:
    """Return the flat indices of the non-padding tokens, then enough padding indices to round up the count."""
    count = -(-unpadded_token_count // TOKEN_COUNT_MULTIPLE) * TOKEN_COUNT_MULTIPLE
    return mask.flatten().argsort(descending=True, stable=True)[:count].clone()


class _SelectUnique(torch.autograd.Function):
    """`x[index]` for unique indices. The backward pass is a copy, where index_select's needs slow atomic adds."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        ctx.input_length = x.shape[0]
        return x.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (index,) = ctx.saved_tensors
        return gradient.new_zeros(ctx.input_length, gradient.shape[1]).index_copy(0, index, gradient), None


_select_unique = _SelectUnique.apply
