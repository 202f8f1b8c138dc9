"""The report's figures of a result against each swept setting."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from matplotlib.axes import Axes

from .labels import UNLISTED_KEYS, format_settings, parse_number
from .metric import LOSS, Metric
from .plotting import FigureInfo, create_figure, get_color, get_line_style
from .rows import Row, format_setting_value

# Values whose largest is this many times their smallest get a logarithmic axis.
MIN_LOG_AXIS_RATIO = 8


def draw_sweeps(rows: list[Row], metric: Metric, directory: Path) -> Iterator[FigureInfo]:
    """Plot the loss, and `metric` if that is a score. A fine-tuning setting cannot affect the loss."""
    for key in dict.fromkeys(key for row in rows for key in row.label_settings if key not in UNLISTED_KEYS):
        swept_rows = [row for row in rows if key in row.label_settings]
        candidates = dict.fromkeys([metric] if key.startswith(("glue.", "task.")) else [LOSS, metric])
        metrics = [each for each in candidates if _count_values(swept_rows, key, each) > 1]
        if metrics:
            name = "sweep-" + re.sub(r"[^\w.-]+", "_", key)
            with create_figure(directory / name, len(metrics), scale=1.2) as panels:
                for axes, each in zip(panels, metrics, strict=True):
                    _draw_panel(axes, swept_rows, key, each)
            titles = " and ".join(each.title for each in metrics)
            caption = "Lines join the means, and dots are single seeds. A run that diverged has no point."
            yield FigureInfo(name, f"{titles} against {key}", caption)


def _count_values(rows: list[Row], key: str, metric: Metric) -> int:
    """Count the distinct values of the setting `key` at which `metric` was measured."""
    return len({str(row.settings[key]) for row in rows if metric.get_samples(row)})


def _draw_panel(axes: Axes, rows: list[Row], key: str, metric: Metric) -> None:
    numbers = {format_setting_value(row.settings[key]): parse_number(row.settings[key]) for row in rows}
    positions = {text: number for text, number in numbers.items() if number is not None}
    if len(positions) < len(numbers):
        positions = {text: index for index, text in enumerate(numbers)}
    elif 0 < MIN_LOG_AXIS_RATIO * min(positions.values()) <= max(positions.values()):
        axes.set_xscale("log")
    series = defaultdict(list)
    for row in rows:
        others = format_settings({name: value for name, value in row.label_settings.items() if name != key})
        series[row.base_label + (f" ({others})" if others else "")].append(row)
    for index, (label, series_rows) in enumerate(series.items()):
        points = sorted(
            ((positions[format_setting_value(row.settings[key])], row) for row in series_rows), key=lambda p: p[0]
        )
        means = [float("nan") if (mean := metric.compute_mean(row)) is None else mean for _, row in points]
        color = get_color(index)
        axes.plot([x for x, _ in points], means, marker="o", label=label, color=color, linestyle=get_line_style(index))
        for x, row in points:
            values = metric.list_values(row)
            axes.plot([x] * len(values), values, ".", color=color, alpha=0.5)
    axes.minorticks_off()
    axes.set_xticks(list(positions.values()), list(positions))
    axes.set(xlabel=key, ylabel="validation loss" if metric.is_loss else metric.title)
