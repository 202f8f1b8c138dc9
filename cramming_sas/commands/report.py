"""The `report` command."""

import logging
from pathlib import Path

from ..config.sweep import REPORT_DIRECTORY
from ..console import format_text_table
from ..errors import make_unknown_name_error
from ..report.aggregation import build_rows
from ..report.analysis import analyze_rows
from ..report.html import write_html_report
from ..report.labels import BLOCK_TITLES
from ..report.metric import parse_metric_name
from ..report.published import build_published_rows
from ..report.results import RunPaths, has_results, normalize_paths
from ..report.rows import list_tasks
from ..report.scaling import Multiplier, format_multiplier_cells
from ..report.significance import Difference, format_difference_cells

logger = logging.getLogger(__name__)


def write_report(
    runs: RunPaths,
    out: str | Path | None = None,
    baseline: str | None = None,
    published: bool = False,
    metric: str | None = None,
    *,
    best: bool = False,
) -> Path:
    """Return the page's path. `out` defaults to report/, inside `runs` if that is one directory."""
    paths = normalize_paths(runs)
    analysis = analyze_rows(build_rows(paths), baseline, metric, best)
    if analysis.differences:
        logger.info("\n%s\n", format_text_table(format_difference_cells(analysis.differences)))
    if analysis.multipliers:
        logger.info("%s\n", format_text_table(format_multiplier_cells(analysis.multipliers)))
    directory = Path(out).expanduser() if out else (paths[0] if len(paths) == 1 else Path()) / REPORT_DIRECTORY
    return write_html_report(directory, analysis, build_published_rows() if published else [])


def check_report_options(
    directory: Path, blocks: set[str], task_names: set[str], baseline: str | None, metric: str | None
) -> None:
    """Reject a name that neither the planned blocks and tasks nor the runs stored in `directory` have."""
    rows = build_rows(directory) if has_results(directory) else []
    baselines = {name for block in blocks for name in (block, BLOCK_TITLES.get(block, block))}
    baselines |= {name for row in rows for name in (row.block, row.model_label)}
    # The rest of a row's label is known only once the study has run.
    if baseline and not any(baseline == name or baseline.startswith((f"{name} (", f"{name}, ")) for name in baselines):
        raise make_unknown_name_error("baseline", baseline, sorted(baselines))
    if metric:
        parse_metric_name(metric, [*sorted(task_names), *(task.name for task in list_tasks(rows))])


def differences(
    runs: RunPaths, baseline: str | None = None, metric: str | None = None, *, best: bool = False
) -> list[Difference]:
    """Test each row, or with `best` each block's best row, against the baseline.

    `baseline` is a row's label, or a block, which stands for its best row of the same size and budget. It defaults to
    the first block, which is Pre-LN if present. `metric` is `glue`, `loss` or task names such as `rte,mrpc`. It
    defaults to the first of those that the rows have.
    """
    return analyze_rows(build_rows(runs), baseline, metric, best).differences


def compute_multipliers(
    runs: RunPaths, baseline: str | None = None, metric: str | None = None, *, best: bool = False
) -> list[Multiplier]:
    """Return each block's compute multipliers over the baseline block, in FLOPs and in time.

    The list is empty unless the runs cover several sizes or budgets. The arguments are those of `differences`.
    """
    return analyze_rows(build_rows(runs), baseline, metric, best).multipliers
