"""Reading a run's metrics.jsonl as curves of bounded size, in constant memory."""

import json
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..storage.schemas import Gains

logger = logging.getLogger(__name__)

MAX_POINTS = 2000
MAX_BAND_POINTS = 150
MIN_BAND_POINTS = 30  # for a log that has as many steps
STEPS_PER_BAND_POINT = 10
MAX_LINE_BYTES = 2**22
SERIES_KEYS = "tokens", "seconds", "progress", "loss", "lr", "batch_size"

type Point = dict[str, float]  # NaN stands for a value that was not finite


@dataclass
class Curves:
    means: list[Point] = field(default_factory=list)  # of each interval of adjacent steps
    samples: list[Point] = field(default_factory=list)  # the first step of each interval
    validations: list[Point] = field(default_factory=list)  # the last of each interval, with `val_loss`
    gains: list[tuple[float, Gains]] = field(default_factory=list)  # the last of each interval, with its tokens


class LossBand(NamedTuple):
    x: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


def summarize_seeds(logs: list[Curves], x_key: str) -> LossBand:
    """Return the mean and the range of the logs' training losses against `x_key`, which is tokens or seconds.

    The logs are aligned by the fraction of the budget. One that ends early counts only as far as it goes.
    """
    smoothed_logs = []
    for log in logs:
        points = np.array([[point[key] for key in ("progress", x_key, "loss")] for point in log.means])
        point_count = np.clip(len(points) // STEPS_PER_BAND_POINT, MIN_BAND_POINTS, MAX_BAND_POINTS)
        parts = np.array_split(points, min(point_count, len(points)))
        smoothed_logs.append(np.array([part.mean(0) for part in parts]).T)
    grid = max((progress for progress, _, _ in smoothed_logs), key=lambda progress: progress[-1])
    # A log is extended by up to one interval, since the last points of equal budgets differ slightly.
    tolerance = np.diff(grid).max(initial=0)
    has_ended = np.array([grid > progress[-1] + tolerance for progress, _, _ in smoothed_logs])
    x = np.ma.array([np.interp(grid, progress, values) for progress, values, _ in smoothed_logs], mask=has_ended)
    losses = np.ma.array([np.interp(grid, progress, values) for progress, _, values in smoothed_logs], mask=has_ended)
    return LossBand(*(np.ma.filled(each, np.nan) for each in (x.mean(0), losses.mean(0), losses.min(0), losses.max(0))))


def read_curves(path: Path) -> Curves:
    """Divide the file into MAX_POINTS intervals of equal size, and reduce each as it is read."""
    curves = Curves()
    interval_bytes = path.stat().st_size // MAX_POINTS + 1
    sums: list[Point] = []
    counts: list[int] = []
    validations = {}
    gains = {}
    last_interval = -1
    for offset, point, step in _read_steps(path):
        if (interval := offset // interval_bytes) != last_interval:
            last_interval = interval
            curves.samples.append(point)
            sums.append(dict.fromkeys(SERIES_KEYS, 0.0))
            counts.append(0)
        counts[-1] += 1
        for key in SERIES_KEYS:
            sums[-1][key] += point[key]
        if isinstance(step.get("val_loss"), int | float):
            validations[interval] = point | {"val_loss": step["val_loss"]}
        if step.get("gains"):
            gains[interval] = point["tokens"], step["gains"]
    curves.means = [{key: value / n for key, value in total.items()} for total, n in zip(sums, counts, strict=True)]
    curves.validations = list(validations.values())
    curves.gains = list(gains.values())
    return curves


def _read_steps(path: Path) -> Iterator[tuple[int, Point, dict]]:
    """Skip damaged lines, because they cost only points of a curve. A run in progress ends with an incomplete line."""
    offset = damaged_count = first_damaged = 0
    with path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), b""), start=1):
            try:
                step = json.loads(line)
                point = {key: math.nan if step[key] is None else float(step[key]) for key in SERIES_KEYS}
            except (ValueError, KeyError, TypeError):
                if line.endswith(b"\n"):
                    damaged_count += 1
                    first_damaged = first_damaged or number
            else:
                yield offset, point, step
            offset += len(line)
    if damaged_count:
        logger.warning(
            "%s: the curves omit %d damaged line(s), the first at line %d.", path, damaged_count, first_damaged
        )
