"""The `table` command."""

from collections.abc import Sequence

from ..errors import UserError, make_unknown_name_error
from ..report.aggregation import build_rows
from ..report.columns import TableOptions
from ..report.metric import select_metric
from ..report.published import build_published_rows
from ..report.results import RunPaths
from ..report.selection import keep_best_rows
from ..report.tables import TABLE_FORMATS


def table(
    runs: RunPaths,
    format: str = "terminal",
    published: bool = False,
    *,
    best: bool = False,
    metric: str | None = None,
    columns: Sequence[str] | None = None,
    deviations: bool = False,
) -> str:
    """Return the comparison table of every run at or below `runs`.

    `best` keeps each block's best row at each size and budget, by `metric`. `deviations` adds ± to each task and to
    the loss.
    """
    if format not in TABLE_FORMATS:
        raise make_unknown_name_error("format", format, TABLE_FORMATS)
    if columns is not None and format in ("csv", "json"):
        raise UserError(f"--format {format} always has every field. Remove --columns.")
    rows = build_rows(runs) if runs or not published else []
    selected_metric = select_metric(rows, metric)
    rows = keep_best_rows(rows, selected_metric) if best else rows
    return TABLE_FORMATS[format](
        rows + (build_published_rows() if published else []), TableOptions(columns, deviations)
    )
