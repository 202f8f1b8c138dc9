"""Terminal output: log messages, text tables and progress."""

import io
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn
from rich.table import Column, Table
from rich.text import Text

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
    """Ignore the terminal's width, because truncating a column would drop digits."""
    header, *rows = cells
    columns = (Column(name, justify="right" if index else "left") for index, name in enumerate(header))
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for row in rows:
        table.add_row(*map(Text, row))
    text = io.StringIO()
    Console(file=text, width=10_000, color_system=None).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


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
