"""Attention as three parts: a value matrix, an attention matrix and an output projection."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .configuration import SasConfig
from .context import AttentionContext
from .layers import Dense, Gain, InitScheme, make_matrix
from .position_embeddings import apply_rotary_embedding

QK_NORM_EPS = 1e-6


class SoftmaxAttention(nn.Module):
    """`A V` for each head, with `A = softmax(Q Kᵀ / sqrt(d/H) + M)`."""

    def __init__(self, config: SasConfig, query_init: InitScheme = "normal") -> None:
        super().__init__()
        self.heads = config.num_attention_heads
        self.dropout = config.dropout
        self.query = Dense(config.hidden_size, config.hidden_size, "normal" if config.qk_norm else query_init)
        self.key = Dense(config.hidden_size, config.hidden_size)
        self.has_qk_norm = config.qk_norm
        if config.qk_norm:
            # The norm would cancel the scale of a W_Q near zero, so the gain starts at zero in its place.
            shape = (config.hidden_size // self.heads,)
            self.query_gain = Gain(float(query_init != "zeros"), shape)
            self.key_gain = Gain(1.0, shape)

    def forward(self, n: Tensor, values: Tensor, context: AttentionContext) -> Tensor:
        """`values` and the result are padded, [B, positions, d]."""
        q = self.split_heads(context.pad_tokens(self.query(context.select_outputs(n)))).transpose(1, 2)
        k = self.split_heads(context.pad_tokens(self.key(n))).transpose(1, 2)
        v = self.split_heads(values).transpose(1, 2)
        if self.has_qk_norm:
            q = self.query_gain(F.rms_norm(q, q.shape[-1:], eps=QK_NORM_EPS)).to(q.dtype)
            k = self.key_gain(F.rms_norm(k, k.shape[-1:], eps=QK_NORM_EPS)).to(k.dtype)
        if context.rotary_embedding is not None:
            query_embedding = context.select_outputs(context.rotary_embedding.expand(k.shape[0], -1, -1))
            q = apply_rotary_embedding(q, query_embedding[:, None])
            k = apply_rotary_embedding(k, context.rotary_embedding[:, None])
        all_values = values
        if context.update_kv_cache is not None:
            k, v = context.update_kv_cache(k, v)
            all_values = v.transpose(1, 2).flatten(2)
        attended = compute_attention(q, k, v, context, self.dropout if self.training else 0.0).transpose(1, 2)
        return self.combine(values, attended, all_values, context).flatten(2)

    def combine(self, values: Tensor, attended: Tensor, all_values: Tensor, context: AttentionContext) -> Tensor:
        """`all_values` is `values` preceded by the values in the KV cache."""
        return attended

    def split_heads(self, x: Tensor) -> Tensor:
        return x.reshape(*x.shape[:-1], self.heads, -1)  # TorchScript's ONNX exporter freezes the shape of `unflatten`


class UncenteredAttention(SoftmaxAttention):
    """`(α I + β A) V` for each head. With β at zero this starts as the identity."""

    def __init__(self, config: SasConfig) -> None:
        super().__init__(config)
        self.alpha = Gain(1.0, (self.heads, 1))
        self.beta = Gain(0.0, (self.heads, 1))

    def combine(self, values: Tensor, attended: Tensor, all_values: Tensor, context: AttentionContext) -> Tensor:
        return self.alpha(self.split_heads(context.select_outputs(values))) + self.beta(attended)


class ShapedAttention(SoftmaxAttention):
    """`(α I + β A − γ C) V` for each head. With `W_Q` at zero A equals C, so this starts as the identity."""

    def __init__(self, config: SasConfig) -> None:
        super().__init__(config, query_init="zeros")
        self.alpha, self.beta, self.gamma = (Gain(shape=(self.heads, 1)) for _ in range(3))

    def combine(self, values: Tensor, attended: Tensor, all_values: Tensor, context: AttentionContext) -> Tensor:
        identity = self.split_heads(context.select_outputs(values))
        mean = self.split_heads(context.compute_visible_mean(all_values))
        return self.alpha(identity) + self.beta(attended) - self.gamma(mean)


ATTENTION_TYPES = {"plain": SoftmaxAttention, "uncentred": UncenteredAttention, "shaped": ShapedAttention}


class AttentionSpec(NamedTuple):
    """A block's default attention parts. The config can override each part."""

    values: str
    mixing: str
    projection: str
    first_values: str | None = None


class Attention(nn.Module):
    def __init__(self, config: SasConfig, layer: int, spec: AttentionSpec) -> None:
        super().__init__()
        first_values = (config.first_values or config.values or spec.first_values) if layer == 0 else None
        self.values = make_matrix(config, first_values or config.values or spec.values)
        self.mixing = ATTENTION_TYPES[config.mixing or spec.mixing](config)
        self.projection = make_matrix(config, config.projection or spec.projection)

    def forward(self, n: Tensor, context: AttentionContext) -> Tensor:
        return self.projection(context.unpad_tokens(self.mixing(n, context.pad_tokens(self.values(n)), context)))


def compute_attention(q: Tensor, k: Tensor, v: Tensor, context: AttentionContext, dropout: float) -> Tensor:
    mask = context.build_attention_mask(k.shape[2], k.device)
    if q.is_cuda and context.attentions is None:
        # The fastest kernel takes no explicit mask, but supports is_causal.
        is_full = context.mask is None and context.output_positions is None and not context.past_length
        is_causal = context.causal and is_full
        return F.scaled_dot_product_attention(q, k, v, None if is_causal else mask, dropout, is_causal=is_causal)
    # On a CPU, two matmuls and a softmax are several times faster than the fused kernel's backward pass.
    scores = (q * q.shape[-1] ** -0.5) @ k.transpose(2, 3)
    if mask is not None:
        scores = scores.masked_fill(~mask, torch.finfo(scores.dtype).min)
    probabilities = scores.softmax(-1)
    if context.attentions is not None:
        context.attentions.append(probabilities)
    return F.dropout(probabilities, dropout) @ v
