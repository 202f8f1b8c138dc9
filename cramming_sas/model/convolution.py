"""A short depthwise convolution over the sequence. It supplies local context, which attention learns slowly."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .configuration import SasConfig
from .context import AttentionContext
from .layers import Gain


class ShortConvolution(nn.Module):
    """`x_t + Σ w_o ⊙ x_(t+o)` for 0 < |o| ≤ `config.neighbours`, with a weight per offset and channel."""

    def __init__(self, config: SasConfig) -> None:
        super().__init__()
        self.radius = config.neighbours
        self.gains = Gain(0.0, (2 * self.radius, config.hidden_size))

    def forward(self, x: Tensor, context: AttentionContext) -> Tensor:
        y = context.pad_tokens(x)
        masked = y if context.mask is None else y * context.mask[..., None]
        extended = F.pad(masked, (0, 0, self.radius, self.radius))
        length = y.shape[1]
        starts = [start for start in range(2 * self.radius + 1) if start != self.radius]
        for start, gain in zip(starts, self.gains.weight, strict=True):
            y = torch.addcmul(y, gain, extended[:, start : start + length])
        return context.unpad_tokens(y)
