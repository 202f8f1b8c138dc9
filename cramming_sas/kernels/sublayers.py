"""The sublayers that blocks are made of, with hand-written backward passes.

Autograd would split and re-add the stacked projection's gradient, and would round each gradient to the dtype of its
hidden state. So each `forward` returns its output and a function that maps the output's gradient to the input's.
Parameter gradients accumulate in `grad` as a side effect.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from .attention import compute_attention
from .geglu import backpropagate_geglu, compute_geglu
from .layout import EncoderContext, Stream
from .norm import FusedNorm, NormOutput
from .weights import ScaledMatrix, StackedLinear

type Backward = Callable[[Tensor], Tensor]
# Takes the output's gradient, writes that of the branch's projected columns, and returns that of an identity term.
type BranchBackward = Callable[[Tensor, Tensor], Tensor | None]


def apply_dropout(inputs: Tensor, probability: float) -> tuple[Tensor, Backward]:
    if not probability:
        return inputs, lambda grad: grad
    output, mask = torch.native_dropout(inputs, probability, True)
    return output, lambda grad: torch.ops.aten.native_dropout_backward(grad, mask, 1 / (1 - probability))


def select_tokens(inputs: Tensor, indices: Tensor | None) -> tuple[Tensor, Backward]:
    """`inputs[indices]` for distinct indices, or all tokens."""
    if indices is None:
        return inputs, lambda grad: grad
    shape = inputs.shape
    return inputs.index_select(0, indices), lambda grad: grad.new_zeros(shape).index_copy_(0, indices, grad)


@dataclass
class MlpBranch:
    matrices: list[ScaledMatrix]  # up and gate
    projection: StackedLinear

    def forward(self, projected: Tensor, context: EncoderContext) -> tuple[Tensor, BranchBackward]:
        activated = compute_geglu(projected)
        output, dropout_backward = apply_dropout(self.projection.forward(activated), context.dropout)

        def backward(grad: Tensor, projected_grad: Tensor) -> None:
            backpropagate_geglu(projected, self.projection.backward(activated, dropout_backward(grad)), projected_grad)

        return output, backward


@dataclass
class AttentionBranch:
    matrices: list[ScaledMatrix]  # query, key, and any value matrix
    head_count: int
    gains: Tensor | None  # those of shaped attention
    projection: StackedLinear | None  # without one, the values have an identity term

    def forward(
        self, projected: Tensor, norm: NormOutput, context: EncoderContext, output_indices: Tensor | None
    ) -> tuple[Tensor, BranchBackward]:
        projection = self.projection
        attended, attention_backward = compute_attention(
            projected, self.head_count, self.gains, None if projection else norm, context
        )
        selected, select_backward = select_tokens(attended, output_indices)
        if projection is None:
            return selected, lambda grad, projected_grad: attention_backward(select_backward(grad), projected_grad)
        # Shaped attention carries the whole signal, so its output has no dropout.
        dropout = context.dropout if self.gains is None else 0.0
        output, dropout_backward = apply_dropout(projection.forward(selected), dropout)

        def backward(grad: Tensor, projected_grad: Tensor) -> Tensor | None:
            selected_grad = projection.backward(selected, dropout_backward(grad))
            return attention_backward(select_backward(selected_grad), projected_grad)

        return output, backward


class BranchSublayer:
    """`n = norm(x)`, then the sum of a skip connection, `attention(n)` and `mlp(n)`. Each term is optional."""

    def __init__(
        self,
        norm: FusedNorm,
        attention: AttentionBranch | None,
        mlp: MlpBranch | None,
        skip: Literal["input", "normalized"] | None,
        dtype: torch.dtype,
    ) -> None:
        self.norm = norm
        self.attention = attention
        self.mlp = mlp
        self.skip = skip
        branches = [branch for branch in (mlp, attention) if branch]
        self.projection = StackedLinear([matrix for branch in branches for matrix in branch.matrices], dtype)
        self.linears = [self.projection, *(branch.projection for branch in branches if branch.projection)]
        boundary = sum(len(matrix.weight) for matrix in mlp.matrices) if mlp else 0
        self.mlp_columns = slice(0, boundary)
        self.attention_columns = slice(boundary, None)

    def forward(
        self, inputs: Stream, context: EncoderContext, output_indices: Tensor | None = None
    ) -> tuple[Stream, Backward]:
        """With `output_indices`, the output has those tokens alone, and only attention is computed for the others."""
        norm, norm_backward = self.norm.forward(inputs, context, as_hidden=self.skip == "normalized")
        assert norm.operand is not None
        mlp_indices = output_indices if self.mlp else None
        projected, projection_backward = self._project(norm.operand, mlp_indices)
        mlp_part = slice(None if mlp_indices is None else len(mlp_indices)), self.mlp_columns
        attention_part = slice(None), self.attention_columns
        residual = branch = skip_backward = mlp_backward = attention_backward = None
        if self.skip:
            skipped = norm.hidden if norm.normalized is None else norm.normalized
            residual, skip_backward = select_tokens(skipped, output_indices)
        if self.mlp:
            branch, mlp_backward = self.mlp.forward(projected[mlp_part], context)
        if self.attention:
            attended, attention_backward = self.attention.forward(
                projected[attention_part], norm, context, output_indices
            )
            if self.attention.projection is None:
                residual = attended
            else:
                branch = attended if branch is None else branch.add_(attended)

        def backward(grad: Tensor) -> Tensor:
            projected_grad = torch.empty_like(projected)
            if mlp_backward:
                mlp_backward(grad, projected_grad[mlp_part])
            identity_grad = attention_backward(grad, projected_grad[attention_part]) if attention_backward else None
            normalized_grad = projection_backward(projected_grad, identity_grad)
            skip_grad = skip_backward(grad) if skip_backward else None
            if skip_grad is not None and self.skip == "normalized":
                return norm_backward(normalized_grad.add_(skip_grad), None)
            return norm_backward(normalized_grad, skip_grad)

        return Stream(residual, branch), backward

    def _project(
        self, operand: Tensor, mlp_indices: Tensor | None
    ) -> tuple[Tensor, Callable[[Tensor, Tensor | None], Tensor]]:
        """The input projection. With `mlp_indices`, the MLP's columns have those tokens alone, in the first rows."""
        linear = self.projection
        mlp_columns = self.mlp_columns
        attention_columns = self.attention_columns
        if mlp_indices is None:
            return linear.forward(operand), functools.partial(linear.backward, operand)
        selected = operand.index_select(0, mlp_indices)
        projected = operand.new_empty(len(operand), len(linear.operand))
        torch.mm(selected, linear.operand[mlp_columns].T, out=projected[: len(selected), mlp_columns])
        torch.mm(operand, linear.operand[attention_columns].T, out=projected[:, attention_columns])

        def backward(projected_grad: Tensor, identity_grad: Tensor | None) -> Tensor:
            grad = linear.backward(operand, projected_grad[:, attention_columns], identity_grad, attention_columns)
            mlp_grad = projected_grad[: len(selected), mlp_columns]
            selected_grad = linear.backward(selected, mlp_grad, grad.index_select(0, mlp_indices), mlp_columns)
            return grad.index_copy_(0, mlp_indices, selected_grad)

        return projected, backward


@dataclass
class NormSublayer:
    """A norm whose output replaces the hidden states."""

    norm: FusedNorm
    has_dropout: bool = False

    def forward(self, inputs: Stream, context: EncoderContext) -> tuple[Stream, Backward]:
        norm, norm_backward = self.norm.forward(inputs, context, as_operand=False, as_hidden=True)
        assert norm.normalized is not None
        output, dropout_backward = apply_dropout(norm.normalized, context.dropout if self.has_dropout else 0.0)
        return Stream(output), lambda grad: norm_backward(dropout_backward(grad), None)
