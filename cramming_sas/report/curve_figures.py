"""The report's figures of how training proceeded: the loss, the schedule and the trainable gains."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.ticker import MaxNLocator

from ..config.units import format_count
from .curves import Curves, Point, read_curves, summarize_seeds
from .labels import format_settings
from .plotting import FigureInfo, create_figure, get_color, get_line_style, select_time_unit
from .rows import Row

MAX_GAIN_FIGURES = 12
MAX_GAIN_PANELS = 12
GAIN_TITLES = {
    "beta_sa": "β_SA",
    "beta_ff": "β_FF",
    "mixing.alpha": "attention α",
    "mixing.beta": "attention β",
    "mixing.gamma": "attention γ",
}


class RowLogs(NamedTuple):
    row_index: int
    label: str
    logs: list[Curves]  # one for each pretraining seed


def read_row_logs(rows: list[Row]) -> list[RowLogs]:
    """Rows that differ only in their fine-tuning share their logs, which go to the first of them."""
    all_logs = []
    seen_paths: set[Path] = set()
    for index, row in enumerate(rows):
        paths = {each.model_id: path for each in row.results if (path := each.directory.metrics_path).exists()}
        logs = [log for path in paths.values() if path not in seen_paths and (log := read_curves(path)).means]
        seen_paths.update(paths.values())
        settings = {key: value for key, value in row.label_settings.items() if not key.startswith(("glue.", "task."))}
        if logs:
            label = row.model_label + (f" ({format_settings(settings)})" if settings else "")
            all_logs.append(RowLogs(index, label, logs))
    return all_logs


def draw_loss(all_logs: list[RowLogs], directory: Path) -> FigureInfo:
    logs = [log for row_logs in all_logs for log in row_logs.logs]
    unit, seconds_per_unit = select_time_unit(max(log.means[-1]["seconds"] for log in logs))
    # Crop the initial drop, which would compress the range in which the blocks differ.
    late_losses = np.concatenate([_get_series(log.means[len(log.means) // 20 :], "loss") for log in logs])
    with create_figure(directory / "loss", 2) as (time_axes, token_axes):
        for axes, key, divisor in (time_axes, "seconds", seconds_per_unit), (token_axes, "tokens", 1):
            for row_logs in all_logs:
                _plot_loss(axes, row_logs, key, divisor)
            if np.isfinite(late_losses).any():
                axes.set_ylim(top=min(axes.get_ylim()[1], np.nanmax(late_losses) + 0.2))
        time_axes.set(xlabel=unit, ylabel="loss")
        token_axes.set(xlabel="tokens", ylabel="loss")
        _format_token_axis(token_axes)
    caption = "Lines are the training loss, averaged over adjacent steps. Dots are each run's validation loss."
    if len(logs) > len(all_logs):
        caption += " With several pretraining seeds, the line is their mean, and the band their range."
    return FigureInfo("loss", "Loss against time and tokens", caption)


def draw_schedule(all_logs: list[RowLogs], directory: Path) -> FigureInfo:
    with create_figure(directory / "schedule", 2) as panels:
        for axes, key, title in zip(panels, ("lr", "batch_size"), ("learning rate", "batch size"), strict=True):
            for row_logs in all_logs:
                samples = row_logs.logs[0].samples
                steps = samples[:-1] or samples  # the budget truncates the last batch
                _plot_line(axes, row_logs, _get_series(steps, "progress"), _get_series(steps, key))
            axes.set(xlabel="fraction of the budget", ylabel=title, ylim=(0, None))
    caption = "Each row's first seed. Rows with the same schedule overlap."
    return FigureInfo("schedule", "Learning rate and batch ramp", caption)


def draw_gains(all_logs: list[RowLogs], directory: Path) -> Iterator[FigureInfo]:
    for row_logs in [each for each in all_logs if each.logs[0].gains][:MAX_GAIN_FIGURES]:
        yield _draw_row_gains(row_logs, directory)


def _get_series(points: list[Point], key: str) -> np.ndarray:
    return np.array([point[key] for point in points], dtype=float)


def _plot_line(axes: Axes, row_logs: RowLogs, x: np.ndarray, y: np.ndarray) -> None:
    index = row_logs.row_index
    axes.plot(x, y, color=get_color(index), linestyle=get_line_style(index), label=row_logs.label, linewidth=1.3)


def _plot_loss(axes: Axes, row_logs: RowLogs, key: str, divisor: float) -> None:
    color = get_color(row_logs.row_index)
    band = summarize_seeds(row_logs.logs, key)
    _plot_line(axes, row_logs, band.x / divisor, band.mean)
    if len(row_logs.logs) > 1:
        axes.fill_between(band.x / divisor, band.low, band.high, color=color, alpha=0.2, linewidth=0)
    validations = [point for log in row_logs.logs for point in log.validations]
    x = _get_series(validations, key) / divisor
    axes.plot(x, _get_series(validations, "val_loss"), "o", color=color, markersize=3)


def _format_token_axis(axes: Axes) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.xaxis.set_major_formatter(lambda value, _: format_count(value))


def _draw_row_gains(row_logs: RowLogs, directory: Path) -> FigureInfo:
    tokens, logged = zip(*row_logs.logs[0].gains, strict=True)
    gains = {name: np.array([each[name] for each in logged], dtype=float) for name in logged[0]}
    panels = {title: gains[name] for name, title in GAIN_TITLES.items() if name in gains}
    for matrix in "values", "projection":
        if f"{matrix}.beta" in gains:
            with np.errstate(all="ignore"):
                panels[f"{matrix} β / α"] = gains[f"{matrix}.beta"] / gains[f"{matrix}.alpha"]
    others = [name for name in gains if name not in GAIN_TITLES and not name.startswith(("values.", "projection."))]
    panels |= {name: gains[name] for name in others[: MAX_GAIN_PANELS - len(panels)]}
    layer_count = next(iter(panels.values())).shape[1]
    colors = ScalarMappable(Normalize(0.5, layer_count + 0.5), colormaps["viridis"].resampled(layer_count))
    name = f"gains-{row_logs.row_index + 1}"
    with create_figure(directory / name, len(panels), scale=0.72) as all_axes:
        for axes, (title, values) in zip(all_axes, panels.items(), strict=True):
            axes.set_prop_cycle(color=colors.to_rgba(np.arange(1, layer_count + 1)))
            axes.plot(tokens, values, linewidth=1.3)
            axes.set(title=title, xlabel="tokens")
            _format_token_axis(axes)
        all_axes[0].figure.colorbar(colors, ax=all_axes, label="layer", ticks=MaxNLocator(integer=True), aspect=40)
    caption = "By layer, averaged over heads, for the first seed."
    return FigureInfo(name, f"Trainable gains of {row_logs.label}", caption)
