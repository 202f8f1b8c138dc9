"""Allocating all gradients in one flat tensor."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

ALIGNMENT = 64


def allocate_gradients(
    parameters: Iterable[Tensor], adjacent_groups: Sequence[Sequence[Tensor]] = (), extra_size: int = 0
) -> Tensor:
    """Make each parameter's `grad` a view of the returned zeros, which end with `extra_size` unused elements.

    The gradients in each of `adjacent_groups` have no gaps between them, so one matmul can write them all.
    """
    grouped = {parameter for group in adjacent_groups for parameter in group}
    groups = [*adjacent_groups, *([parameter] for parameter in parameters if parameter not in grouped)]
    sizes = [-(-sum(parameter.numel() for parameter in group) // ALIGNMENT) * ALIGNMENT for group in groups]
    buffer = torch.zeros(sum(sizes) + extra_size, device=groups[0][0].device)
    group_start = 0
    for group, size in zip(groups, sizes, strict=True):
        start = group_start
        group_start = group_start + size
        for parameter in group:
            parameter.grad = buffer[start : start + parameter.numel()].view_as(parameter)
            start += parameter.numel()
    return buffer
