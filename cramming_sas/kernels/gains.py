"""The gains of shaped attention, multiplied out for all layers at once."""

from typing import Any

import torch
from torch import Tensor

from .attention_tiles import GAIN_COUNT


class AttentionGains:
    """`layers[i]` is [heads, (β_SA α, β_SA β, β_SA γ, α_V)]. The kernels accumulate its `grad`."""

    def __init__(self, blocks: Any) -> None:
        mixings = [block.attention.mixing for block in blocks]
        self.head_gains = [gain.weight for mixing in mixings for gain in (mixing.alpha, mixing.beta, mixing.gamma)]
        self.branch_gains = [block.beta_sa.weight for block in blocks]
        first_values = blocks[0].attention.values
        self.value_gains = [first_values.alpha.weight] if hasattr(first_values, "alpha") else []
        self.parameters = [*self.head_gains, *self.branch_gains, *self.value_gains]
        shape = len(blocks), len(self.head_gains[0]), GAIN_COUNT.value
        self.folded = self.head_gains[0].new_zeros(shape)
        self.folded_grad = self.head_gains[0].new_zeros(shape)
        self.layers = self.folded.unbind()
        for layer, grad in zip(self.layers, self.folded_grad, strict=True):
            layer.grad = grad

    @torch.no_grad()
    def fold_gains(self) -> None:
        self.folded.copy_(self._compute_products())
        self.folded_grad.zero_()

    def unfold_gains(self) -> None:
        grads = torch.autograd.grad(self._compute_products(), self.parameters, self.folded_grad)
        torch._foreach_add_([parameter.grad for parameter in self.parameters], grads)

    def _compute_products(self) -> Tensor:
        layer_count, head_count, _ = self.folded.shape
        gains = (
            torch.stack(self.head_gains).view(layer_count, 3, head_count) * torch.stack(self.branch_gains)[..., None]
        )
        value_gain = self.value_gains[0] if self.value_gains else gains.new_ones(1)
        return torch.cat([gains, value_gain.expand(layer_count, 1, head_count)], 1).mT
