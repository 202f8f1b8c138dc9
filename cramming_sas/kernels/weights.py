"""Matrices and gains in the form that the kernels read: stacked, scaled and cast once per optimizer step."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


def get_stacked_gradient(parameters: Sequence[Tensor]) -> Tensor:
    """One view of the gradients of `parameters`, concatenated along dimension 0. They must be adjacent in memory."""
    first = parameters[0].grad
    last = parameters[-1].grad
    assert first is not None and last is not None
    element_count = sum(parameter.numel() for parameter in parameters)
    assert last.data_ptr() + last.nbytes == first.data_ptr() + element_count * first.itemsize
    return first.as_strided((element_count,), (1,)).view(-1, *first.shape[1:])


def accumulate_weight_gradient(gradient: Tensor, output_grad: Tensor, inputs: Tensor) -> None:
    """`gradient += output_grad.T @ inputs`, without rounding the product to the compute dtype."""
    if gradient.is_cuda:
        torch.addmm(gradient, output_grad.T, inputs, out_dtype=gradient.dtype, out=gradient)
    else:
        gradient.addmm_(output_grad.T.float(), inputs.float())


class ScaledMatrix(NamedTuple):
    weight: Tensor  # [outputs, inputs]
    gain: Tensor | None = None  # [1]


class StackedLinear:
    """Several linear maps of one input as one matmul.

    Until `unfold_gains`, a scaled matrix's `grad` holds the gradient of its product with the gain.
    """

    def __init__(self, matrices: Sequence[ScaledMatrix], dtype: torch.dtype) -> None:
        self.matrices = list(matrices)
        self.weights = [matrix.weight for matrix in matrices]
        sizes = [len(weight) for weight in self.weights]
        self.operand = self.weights[0].new_empty(sum(sizes), self.weights[0].shape[1], dtype=dtype)
        self.operand_parts = self.operand.split(sizes)

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs @ self.operand.T

    def backward(
        self, inputs: Tensor, output_grad: Tensor, input_grad: Tensor | None = None, outputs: slice = slice(None)
    ) -> Tensor:
        """Accumulate the weights' gradient. Returns the input's, added in place to `input_grad` if that is given."""
        accumulate_weight_gradient(get_stacked_gradient(self.weights)[outputs], output_grad, inputs)
        operand = self.operand[outputs]
        return output_grad @ operand if input_grad is None else input_grad.addmm_(output_grad, operand)


@torch.no_grad()
def fold_gains(linears: Sequence[StackedLinear]) -> None:
    """Copy the current parameters to the operands."""
    parts = [part for linear in linears for part in zip(linear.operand_parts, linear.matrices, strict=True)]
    unscaled = [(operand, weight) for operand, (weight, gain) in parts if gain is None]
    torch._foreach_copy_([operand for operand, _ in unscaled], [weight for _, weight in unscaled])
    for operand, (weight, gain) in parts:
        if gain is not None:
            torch.mul(weight, gain, out=operand)


@torch.no_grad()
def unfold_gains(linears: Sequence[StackedLinear]) -> None:
    """Apply the product rule to the accumulated gradient of each `gain * weight`."""
    for weight, gain in (matrix for linear in linears for matrix in linear.matrices):
        if gain is not None:
            assert weight.grad is not None and gain.grad is not None
            torch.dot(weight.grad.flatten(), weight.flatten(), out=gain.grad[0])
            weight.grad.mul_(gain)
