"""One flat tensor for all gradients, so that all-reduce, clipping and zeroing are one operation each."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from ..runtime.distributed import DistributedContext
from ..runtime.gradients import ALIGNMENT, allocate_gradients


class StepTotals(NamedTuple):
    """Sums over the ranks. They are stored after the gradients, so they need no collective of their own."""

    loss: float
    sequence_count: int
    stop_request_count: int


class GradientBuffer:
    def __init__(self, parameters: Iterable[nn.Parameter], adjacent_groups: Sequence[Sequence[Tensor]]) -> None:
        total_count = len(StepTotals._fields)
        self._buffer = allocate_gradients(parameters, adjacent_groups, extra_size=total_count)
        self.gradients = self._buffer[:-total_count]
        self._totals = self._buffer[-total_count:]

    def add_loss(self, loss: Tensor, sequence_count: int) -> None:
        self._totals[0] += loss.detach()
        self._totals[1] += sequence_count

    def all_reduce(self, distributed: DistributedContext, stop_requested: bool) -> StepTotals:
        self._totals[2] += stop_requested
        distributed.all_reduce_sum(self._buffer)
        loss, sequence_count, stop_request_count = self._totals.tolist()
        return StepTotals(loss, round(sequence_count), round(stop_request_count))

    def compute_norm(self) -> float:
        # In two stages, because a single float32 sum of 100M squares is wrong in the third digit.
        return self.gradients.view(-1, ALIGNMENT).norm(dim=1).double().norm().item()

    def zero_(self) -> None:
        self._buffer.zero_()
