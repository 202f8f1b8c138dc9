"""`SasModel` on the fused kernels."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..model.position_embeddings import compute_rotary_embedding, compute_sinusoidal_embedding
from .blocks import Sublayer, build_sublayers
from .gains import AttentionGains
from .layout import EncoderContext, SequenceLayout, Stream
from .norm import FusedNorm
from .sublayers import Backward, BranchSublayer, NormSublayer
from .tiles import get_hidden_dtype
from .weights import fold_gains, unfold_gains


class FusedEncoder:
    """Reads the parameters of `model`, a `SasModel`, and accumulates into their `grad`.

    The gradients of each of `parameter_groups` must be adjacent in memory. An optimizer step starts with zero gradients
    and `load_weights`, runs any number of forward and backward passes, and then calls `finish_gradients` once.
    """

    def __init__(self, model: Any, dtype: torch.dtype) -> None:
        self.model = model
        self.dtype = dtype
        self.gains = None if model.blocks[0].has_skip else AttentionGains(model.blocks)
        embedding_norm = model.embedding_norm if isinstance(model.embedding_norm, nn.LayerNorm) else None
        self.sublayers: list[Sublayer] = [NormSublayer(FusedNorm(embedding_norm), has_dropout=True)]
        for index, block in enumerate(model.blocks):
            taps = model.neighbours[index].gains.weight if model.neighbours else None
            gains = self.gains.layers[index] if self.gains else None
            block_sublayers = build_sublayers(block, taps, model.config.num_attention_heads, gains, dtype)
            self.sublayers += block_sublayers
        self.last_attention = block_sublayers[0]
        self.final_norm = FusedNorm(model.final_norm)
        branches = [sublayer for sublayer in self.sublayers if isinstance(sublayer, BranchSublayer)]
        self.linears = [linear for sublayer in branches for linear in sublayer.linears]
        self.parameter_groups = [linear.weights for linear in self.linears]
        self.parameter_groups += [
            [norm.weight, norm.bias] for norm in model.modules() if isinstance(norm, nn.LayerNorm)
        ]

    def load_weights(self) -> None:
        fold_gains(self.linears)
        if self.gains:
            self.gains.fold_gains()

    def finish_gradients(self) -> None:
        unfold_gains(self.linears)
        if self.gains:
            self.gains.unfold_gains()

    def __call__(self, input_ids: Tensor, layout: SequenceLayout, output_indices: Tensor | None = None) -> Tensor:
        """The last hidden states of `input_ids` [tokens]: of all tokens, or of the distinct `output_indices`."""
        model = self.model
        config = self.model.config
        embeddings = model.embed_tokens(input_ids)
        rotation_table = None
        positions = torch.arange(layout.max_length, device=input_ids.device)
        if model.position_scale is None:
            head_size = config.hidden_size // config.num_attention_heads
            rotation_table = compute_rotary_embedding(positions, head_size, config.rotary_base, torch.float32)
            rotation_table = rotation_table.to(get_hidden_dtype(self.dtype))
        else:
            table = model.position_scale(compute_sinusoidal_embedding(positions, config.hidden_size, torch.float32))
            if layout.offsets is None:
                embeddings = (embeddings.view(-1, *table.shape) + table).flatten(0, 1)
            else:
                embeddings = embeddings + F.embedding(layout.positions, table)
        context = EncoderContext(layout, self.dtype, rotation_table, config.dropout if model.training else 0.0)
        return _SublayerStack.apply(embeddings, self, context, output_indices, torch.is_grad_enabled())


class _SublayerStack(torch.autograd.Function):
    """Connects the sublayers to autograd, which differentiates the embeddings and a classifier."""

    @staticmethod
    def forward(
        ctx: Any,
        embeddings: Tensor,
        encoder: FusedEncoder,
        context: EncoderContext,
        output_indices: Tensor | None,
        saves_activations: bool,
    ) -> Tensor:
        stream = Stream(embeddings)
        backwards: list[Backward] = []
        for sublayer in encoder.sublayers:
            selection = {"output_indices": output_indices} if sublayer is encoder.last_attention else {}
            stream, backward = sublayer.forward(stream, context, **selection)
            if saves_activations:
                backwards.append(backward)
        output, norm_backward = encoder.final_norm.forward(stream, context)
        ctx.backwards = [*backwards, lambda grad: norm_backward(grad, None)]
        assert output.operand is not None
        return output.operand

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = grad.contiguous()
        while ctx.backwards:  # popping frees each sublayer's activations
            grad = ctx.backwards.pop()(grad)
        return grad, None, None, None, None
