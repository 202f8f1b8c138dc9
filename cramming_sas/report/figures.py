"""Choosing the report's figures, and those that show the table's columns."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from textwrap import fill

import numpy as np

from ..config.units import format_count
from .analysis import Analysis
from .curve_figures import draw_gains, draw_loss, draw_schedule, read_row_logs
from .metric import GLUE
from .plotting import MAX_SERIES, FigureInfo, create_figure, get_color, shorten_label
from .rows import Row, list_tasks
from .scaling_figure import draw_scaling
from .selection import rank_row
from .sweep_figures import draw_sweeps

FIGURE_NAME_PATTERN = r"scaling|loss|schedule|cost|scores|gains-\d+|sweep-.+"
LABEL_WIDTH = 32
INCHES_PER_LINE = 0.17


def draw_figures(analysis: Analysis, directory: Path) -> Iterator[FigureInfo]:
    """Write each figure for which there is data."""
    if analysis.scaling_curves:
        yield draw_scaling(analysis.scaling_curves, directory)
    yield from draw_sweeps(analysis.all_rows, analysis.metric, directory)
    ranked_rows = sorted(analysis.rows, key=lambda row: rank_row(row, analysis.metric), reverse=True)
    plotted_rows = set(ranked_rows[:MAX_SERIES])
    note = f" Only the best {MAX_SERIES} of the {len(ranked_rows)} rows are drawn." * (len(ranked_rows) > MAX_SERIES)
    for figure in _draw_row_figures([row for row in analysis.rows if row in plotted_rows], directory):
        yield figure._replace(caption=figure.caption + note)


def _draw_row_figures(rows: list[Row], directory: Path) -> Iterator[FigureInfo]:
    if logs := read_row_logs(rows):
        yield draw_loss(logs, directory)
        yield draw_schedule(logs, directory)
    yield _draw_cost(rows, directory)
    if any(cell.trial_scores for row in rows for cell in row.tasks.values()):
        yield _draw_scores(rows, directory)
    yield from draw_gains(logs, directory)


def _draw_cost(rows: list[Row], directory: Path) -> FigureInfo:
    is_relative = any(row.relative_speed for row in rows)
    speeds = [row.relative_speed if is_relative else row.tokens_per_second for row in rows]
    panels: dict[str, Sequence[float | None]] = {
        "speed relative to Pre-LN" if is_relative else "tokens per second": speeds,
        "parameters": [row.parameter_count for row in rows],
    }
    names = [fill(shorten_label(row.label), LABEL_WIDTH, break_long_words=False) for row in rows]
    line_count = max(name.count("\n") + 1 for name in names)
    with create_figure(directory / "cost", 2, min_height=INCHES_PER_LINE * (line_count + 1) * len(rows)) as all_axes:
        for axes, (title, values) in zip(all_axes, panels.items(), strict=True):
            bars = axes.barh(range(len(rows)), [v or 0 for v in values], 0.6, color=[*map(get_color, range(len(rows)))])
            labels = ["" if not v else f"{v:.2f}" if v < 100 else format_count(v) for v in values]
            axes.bar_label(bars, labels, padding=3)
            axes.set_yticks(range(len(rows)), names if axes is all_axes[0] else [""] * len(rows))
            axes.set(title=title, xticks=[], xmargin=0.15)
            axes.invert_yaxis()
            axes.grid(False)
    return FigureInfo("cost", "Speed and parameters", "Mean speed of the run, among runs of one shape and device.")


def _draw_scores(rows: list[Row], directory: Path) -> FigureInfo:
    points = {"GLUE": [[] if row.glue is None else GLUE.list_values(row) for row in rows]}
    for task in list_tasks(rows):
        points[task.title] = [row.tasks[task.name].trial_scores if task.name in row.tasks else [] for row in rows]
    points = {title: by_row for title, by_row in points.items() if any(by_row)}
    with create_figure(directory / "scores", len(points), scale=0.67) as panels:
        for axes, (title, by_row) in zip(panels, points.items(), strict=True):
            for index, (row, values) in enumerate(zip(rows, by_row, strict=True)):
                x = index + np.linspace(-0.2, 0.2, len(values) + 2)[1:-1]
                axes.plot(x, values, "o", color=get_color(index), alpha=0.75, label=row.label)
                if values:
                    axes.hlines(np.mean(values), index - 0.3, index + 0.3, color=get_color(index))
            axes.set(title=title, xticks=[], xlim=(-0.6, len(rows) - 0.4))
    caption = "A dot for each seed, and a line at their mean. Each panel has its own scale. The table's flags apply."
    return FigureInfo("scores", "Scores by task", caption)
