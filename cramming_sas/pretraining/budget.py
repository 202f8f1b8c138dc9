"""The training clock, which stops while the process is suspended, and progress through a time or token budget."""

import math
import os
import time

from ..config.units import parse_amount
from ..errors import UserError
from ..runtime.distributed import DistributedContext
from .suspension import get_suspension_monitor


class Budget:
    def __init__(self, text: str, sequence_length: int, distributed: DistributedContext) -> None:
        self.text = text
        self.sequence_length = sequence_length
        self.distributed = distributed
        self.amount = parse_amount(text, "budget")
        self.is_timed = self.amount.unit == "seconds"
        # Where training ends: in seconds, or in tokens rounded up to full sequences.
        value = self.amount.value
        self.limit = value if self.is_timed else math.ceil(value / sequence_length) * sequence_length
        self._monitor = get_suspension_monitor(os.getpid())
        self.set_clock(0.0)

    def set_clock(self, seconds: float) -> None:
        self._start_time = time.monotonic() - seconds
        self._initial_suspension = self._monitor.get_suspended_seconds()

    def get_local_seconds(self) -> float:
        elapsed, suspended = self._read_clock()
        return elapsed - suspended

    def synchronize_clock(self) -> float:
        """Set every rank's clock to rank 0's, and return it. Decisions that the ranks share must use this value."""
        readings = self.distributed.all_gather_object(self._read_clock())
        suspended = max(suspended for _, suspended in readings)  # one suspended rank stalls them all
        seconds = max(readings[0][0] - suspended, 0.0)
        if suspended or not self.distributed.is_main_process:
            self.set_clock(seconds)
        return seconds

    def _read_clock(self) -> tuple[float, float]:
        """Return the seconds since the clock was set, and how many of those the process was suspended for."""
        while True:
            suspended = self._monitor.get_suspended_seconds()
            now = time.monotonic()
            if suspended == self._monitor.get_suspended_seconds():
                return now - self._start_time, suspended - self._initial_suspension

    def reserve_seconds(self, seconds: float) -> None:
        """End a timed run's training early enough for its final validation and saves."""
        if not self.is_timed:
            return
        if seconds > 0.9 * self.amount.value:
            raise UserError(
                f"budget={self.text} leaves no time to train: validating and saving this model take {seconds:.0f} s "
                "here. Raise budget or lower data.validation_rows, with a new out=."
            )
        self.limit = self.amount.value - seconds

    def compute_progress(self, seconds: float, tokens: int) -> float:
        return min((seconds if self.is_timed else tokens) / self.limit, 1.0)

    def is_out_of_time(self) -> bool:
        return self.is_timed and self.get_local_seconds() >= self.limit

    def clamp_batch_size(self, batch_size: int, tokens: int) -> int:
        return batch_size if self.is_timed else min(batch_size, (int(self.limit) - tokens) // self.sequence_length)

    def estimate_total_tokens(self, tokens_per_second: float) -> float:
        return self.limit * tokens_per_second if self.is_timed else self.limit
