"""Terminal output: log messages, text tables and progress."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

logger = logging.getLogger(__name__)
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

FIRST_LOG_DELAY_SECONDS = 5
LOG_INTERVAL_SECONDS = 30

type ProgressCallback = Callable[[float, str], None]  # (completed fraction, details)
type TextTable = list[list[str]]  # the header, then the rows


class _ConsoleHandler(logging.Handler):
    """Prints through the progress bar's console, so that messages appear above the bar."""

    def emit(self, record: logging.LogRecord) -> None:
        if is_main_process() or record.levelno >= logging.ERROR:
            console.print(record.getMessage(), style="yellow" if record.levelno >= logging.WARNING else None)


def configure_logging() -> None:
    """Send the `cramming_sas` logger to stderr, in notebooks as on the command line."""
    package_logger = logging.getLogger(__package__)
    package_logger.addHandler(_ConsoleHandler())
    package_logger.setLevel(package_logger.level or logging.INFO)


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def format_text_table(cells: TextTable) -> str:
    """Align the first column left and the others right. Ignore the terminal's width, which could drop digits."""
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    def format_row(row: list[str]) -> str:
        paddings = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        return "  ".join([row[0] + paddings[0], *map(str.__add__, paddings[1:], row[1:])]).rstrip()

    header, *rows = map(format_row, cells)
    return "\n".join([header, "─" * (sum(widths) + 2 * (len(widths) - 1)), *rows])


@contextmanager
def show_progress(title: str) -> Iterator[ProgressCallback]:
    """Draw a progress bar on a terminal, and log a line periodically otherwise."""
    if console.is_terminal and is_main_process():
        details_column = TextColumn("{task.description}", markup=False)
        columns = TextColumn(title, markup=False), BarColumn(bar_width=12), TaskProgressColumn(), details_column
        with Progress(*columns, console=console, transient=True, refresh_per_second=2) as bar:
            task = bar.add_task("", total=1)
            yield lambda fraction, details: bar.update(task, completed=fraction, description=details)
        return

    next_log_time = time.monotonic() + FIRST_LOG_DELAY_SECONDS

    def log_progress(fraction: float, details: str) -> None:
        nonlocal next_log_time
        if time.monotonic() >= next_log_time:
            next_log_time = time.monotonic() + LOG_INTERVAL_SECONDS
            logger.info("%s %3.0f%%  %s", title, 100 * fraction, details)

    yield log_progress
