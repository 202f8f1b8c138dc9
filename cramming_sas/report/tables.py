"""Formatting the table as terminal text, Markdown, CSV, LaTeX or JSON."""

import csv
import io
import json
import re
from collections.abc import Callable

from ..config.reference import format_value
from ..console import TextTable, format_text_table
from ..storage.schemas import JsonObject
from ..storage.spreadsheets import escape_formula
from ..tasks.glue import GLUE_TASKS
from .columns import Cell, Number, TableOptions, build_columns, format_legend, list_serialized_tasks
from .flags import COMPARABLE_FLAGS, FlagDetails, ResultFlag, sort_flags
from .latex import format_latex
from .rows import Row, ScoredTask, TaskCell, list_tasks

DEFAULT_OPTIONS = TableOptions()


def format_cells(rows: list[Row], options: TableOptions = DEFAULT_OPTIONS) -> tuple[TextTable, list[str]]:
    """Return the rounded and annotated values, and the legend."""
    columns = build_columns(rows, options)
    labels = columns[0].cells
    by_column = [[columns[0].title, *(cell.text for cell in labels)]]
    if any(cell.marks for cell in labels):  # in their own column, so that a label can be copied to --baseline
        by_column.append(["Flags", *(f"({cell.marks})" if cell.marks else "" for cell in labels)])
    by_column += [[column.title, *map(_format_cell, column.cells)] for column in columns[1:]]
    legend = [f"({mark}) {note}" for mark, note in format_legend(rows, columns)]
    return [list(cells) for cells in zip(*by_column, strict=True)], legend


def format_other_metric_cells(rows: list[Row]) -> dict[str, TextTable]:
    """Return, by task title, a table with a line for each metric that the main table omits, and a column per row."""
    tables = {}
    for task in list_tasks(rows):
        metrics = {row.label: row.tasks[task.name].other_metrics for row in rows if task.name in row.tasks}
        if names := dict.fromkeys(name for values in metrics.values() for name in values):
            lines = (
                [name, *(Number(values.get(name)).format_value() for values in metrics.values())] for name in names
            )
            tables[task.title] = [["", *metrics], *lines]
    return tables


def escape_markdown(text: object) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", " ".join(str(text).split()))


def format_markdown(rows: list[Row], options: TableOptions = DEFAULT_OPTIONS) -> str:
    table, legend = format_cells(rows, options)
    header, *body = ([escape_markdown(cell) for cell in cells] for cells in table)
    lines = [f"| {' | '.join(cells)} |" for cells in (header, [":--", *["--:"] * (len(header) - 1)], *body)]
    return "\n".join([*lines, "", *(f"- {escape_markdown(note)}" for note in legend)]).rstrip()


def format_terminal(rows: list[Row], options: TableOptions) -> str:
    table, legend = format_cells(rows, options)
    return "\n".join([format_text_table(table), *legend])


def format_csv(rows: list[Row], options: TableOptions) -> str:
    records = _serialize_rows(rows, options)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(escape_formula, records[0]))
    for record in records:
        writer.writerow(escape_formula(format_value(v) if isinstance(v, list) else v) for v in record.values())
    return text.getvalue().rstrip("\n")


def format_json(rows: list[Row], options: TableOptions) -> str:
    return json.dumps(_serialize_rows(rows, options), indent=2)


def _format_cell(cell: Cell) -> str:
    numbers = ("±".join(filter(None, [number.format_value(), number.format_deviation()])) for number in cell.numbers)
    return ("/".join(numbers) or cell.text or "-") + (f" ({cell.marks})" if cell.marks else "")


def _serialize_rows(rows: list[Row], options: TableOptions) -> list[JsonObject]:
    """Return the CSV and JSON fields, unrounded, ending with each setting in which the rows differ."""
    names = list(dict.fromkeys(name for row in rows for name in row.differing_settings))
    tasks = list_serialized_tasks(rows)
    records = [_serialize_row(row, tasks, options.deviations) for row in rows]
    return [
        record | {n: row.settings.get(n) for n in names if n not in record}
        for row, record in zip(rows, records, strict=True)
    ]


def _serialize_row(row: Row, tasks: list[ScoredTask], has_deviations: bool) -> JsonObject:
    record = {
        "model": row.label,
        "glue": row.glue,
        "deviation": row.deviation,
        "parameters": row.parameter_count,
        "speed": row.relative_speed,
        "tokens_per_second": row.tokens_per_second,
        "tokens": row.tokens,
        "val_loss": row.val_loss,
        "device": row.device,
        "device_count": row.device_count,
        "backend": row.backend,
        "pretraining_seeds": len(row.runs) or None,
        "trials": row.trial_count,
        "published": ResultFlag.PUBLISHED in row.flags,
        "comparable": row.flags <= COMPARABLE_FLAGS and row.glue is not None,
    }
    notes = [flag.description + _format_detail(row.details, flag) for flag in sort_flags(row.flags)]
    trailing = {
        "protocol": row.protocol.name,
        "passes": row.passes,
        "corpus": row.corpus and row.corpus.fingerprint,
        "flops": row.flops,
        "seconds": row.seconds,
    }
    for task in tasks:
        cell = row.tasks.get(task.name, TaskCell(task, [None] * len(task.splits)))
        names = [task.name + split.removeprefix("validation") for split in task.splits]
        if task.name not in GLUE_TASKS and task.name in (*record, *trailing, "notes"):
            names = [f"task_{task.name}"]
        record |= dict(zip(names, cell.scores, strict=True))
        if has_deviations:
            record |= {f"{name}_deviation": value for name, value in zip(names, cell.deviations, strict=True)}
        notes += [
            f"{task.name} {flag.description.partition(':')[0]}{_format_detail(cell.details, flag)}"
            for flag in sort_flags(cell.flags - {ResultFlag.GENERATED})
        ]
    return record | {"notes": "; ".join(notes)} | trailing


def _format_detail(details: FlagDetails, flag: ResultFlag) -> str:
    return f" ({details[flag]})" if flag in details else ""


TABLE_FORMATS: dict[str, Callable[[list[Row], TableOptions], str]] = {
    "terminal": format_terminal,
    "md": format_markdown,
    "csv": format_csv,
    "latex": format_latex,
    "json": format_json,
}
