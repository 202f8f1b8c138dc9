"""The style and saving of every figure. It opens no window, and leaves the global rcParams unchanged."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..config.schema import BLOCK_OPTION_PREFIX
from ..storage.files import write_atomically

# The Okabe-Ito palette, which is colorblind-safe.
COLORS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
LINE_STYLES = ["-", "--", ":", "-."]
MAX_SERIES = len(COLORS) * len(LINE_STYLES)  # more could not be told apart
PANEL_INCHES = 4.6, 3.3
STYLE: dict[Any, Any] = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # TrueType; journals reject the default, Type 3
    "text.parse_math": False,  # labels may contain $
    "text.usetex": False,
}


class FigureInfo(NamedTuple):
    name: str
    title: str
    caption: str


def get_color(index: int) -> str:
    return COLORS[index % len(COLORS)]


def get_line_style(index: int) -> str:
    """Change the style each time that the colors repeat."""
    return LINE_STYLES[index // len(COLORS) % len(LINE_STYLES)]


def shorten_label(label: str) -> str:
    return label.replace(BLOCK_OPTION_PREFIX, "")


def select_time_unit(max_seconds: float) -> tuple[str, int]:
    """Return the unit for an axis of time, and its length in seconds."""
    return ("hours", 3600) if max_seconds > 7200 else ("minutes", 60) if max_seconds > 120 else ("seconds", 1)


@contextmanager
def create_figure(path: Path, panel_count: int, scale: float = 1.0, min_height: float = 0) -> Iterator[list[Axes]]:
    """Yield the panels, then save `path` as PNG and PDF. The legend shows the first panel's labels."""
    column_count = min(3, panel_count)
    row_count = -(-panel_count // column_count)
    with matplotlib.rc_context(STYLE):
        size = scale * PANEL_INCHES[0] * column_count, max(scale * PANEL_INCHES[1] * row_count, min_height)
        figure = Figure(figsize=size, layout="constrained")
        axes = [figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)]
        yield axes
        handles, labels = axes[0].get_legend_handles_labels()
        labels = list(map(shorten_label, labels))
        if 0 < len(labels) <= MAX_SERIES:
            legend_columns = max(min(len(labels), round(11 * size[0]) // (max(map(len, labels)) + 8)), 1)
            figure.set_figheight(size[1] + 0.25 * -(-len(labels) // legend_columns))
            figure.legend(handles, labels, loc="outside lower center", ncols=legend_columns)
        for extension in "png", "pdf":
            with write_atomically(path.with_name(f"{path.name}.{extension}")) as temporary_path:
                figure.savefig(temporary_path, format=extension, dpi=130)
