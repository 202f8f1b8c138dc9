"""The report: one self-contained HTML page, with its figures beside it as PNG and PDF."""

import base64
import re
from pathlib import Path

import jinja2

from ..errors import UserError
from ..storage.files import write_text_atomically
from .analysis import Analysis
from .figures import FIGURE_NAME_PATTERN, draw_figures
from .provenance import describe_runs
from .rows import Row
from .scaling import format_multiplier_cells
from .significance import format_difference_cells
from .tables import format_cells, format_other_metric_cells

GENERATOR_TAG = '<meta name="generator" content="cramming-sas">'


def write_html_report(directory: Path, analysis: Analysis, published_rows: list[Row]) -> Path:
    path = directory / "index.html"
    previous_figures = _list_previous_figures(path)
    figures = [
        (figure, _encode_image(directory / f"{figure.name}.png")) for figure in draw_figures(analysis, directory)
    ]
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True, trim_blocks=True)
    table_rows = analysis.rows + published_rows
    results, legend = format_cells(table_rows)
    html = environment.get_template("report.html.jinja").render(
        results=results,
        legend=legend,
        selecting_metric=analysis.metric.title if len(analysis.rows) < len(analysis.all_rows) else None,
        glue_definitions=dict.fromkeys(row.protocol.glue_definition for row in table_rows if row.glue is not None),
        has_scores=any(row.tasks for row in table_rows),
        other_metrics=format_other_metric_cells(analysis.rows),
        runs=describe_runs(analysis.rows),
        differences=analysis.differences and format_difference_cells(analysis.differences),
        multipliers=analysis.multipliers and format_multiplier_cells(analysis.multipliers),
        figures=figures,
    )
    for name in previous_figures - {figure.name for figure, _ in figures}:
        for extension in "png", "pdf":
            (directory / f"{name}.{extension}").unlink(missing_ok=True)
    write_text_atomically(path, html)
    return path


def _list_previous_figures(page_path: Path) -> set[str]:
    """Return the names of the images that the existing page embeds. Any other file in its directory is the user's."""
    if not page_path.exists():
        return set()
    page = page_path.read_text(encoding="utf-8", errors="replace")
    if GENERATOR_TAG not in page[:500]:
        raise UserError(f"{page_path} is not a report of cramming-sas, and would be overwritten. Choose another --out.")
    return {path.stem for path in page_path.parent.glob("*.png") if _is_figure(path, page)}


def _is_figure(path: Path, page: str) -> bool:
    """A copy that the user made has the same contents, but not the name of a figure."""
    has_figure_name = re.fullmatch(FIGURE_NAME_PATTERN, path.stem)
    return bool(has_figure_name) and f',{_encode_image(path)}"' in page


def _encode_image(path: Path) -> str:
    return base64.b64encode(path.read_bytes()).decode()
