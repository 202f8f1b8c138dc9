"""Side-by-side timing of whole commands."""

import time
from collections.abc import Callable

ROUND_COUNT = 2


def print_speedups(contenders: dict[str, Callable[[], object]], round_count: int = ROUND_COUNT) -> None:
    """Print each contender's best time of the interleaved rounds, its ratio to the first, and what it returned."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    results = {}
    for _ in range(round_count):
        for name, function in contenders.items():
            start_time = time.perf_counter()
            results[name] = function()
            seconds[name].append(time.perf_counter() - start_time)
    first_seconds = min(next(iter(seconds.values())))
    for name, values in seconds.items():
        result = "" if results[name] is None else results[name]
        print(f"{min(values):8.2f} s {min(values) / first_seconds:6.2f} ×  {name}  {result}", flush=True)
