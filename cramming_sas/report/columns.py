"""The table's displayed columns, from which the terminal, Markdown, HTML and LaTeX tables are laid out."""

import statistics
import string
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..config.units import format_count, format_duration
from ..errors import make_unknown_name_error
from ..tasks.glue import GLUE_TASKS
from .flags import ResultFlag, sort_flags
from .labels import format_settings
from .metric import GLUE, LOSS
from .rows import LossCorpus, Row, ScoredTask, format_scientific, list_tasks

MAX_LEGEND_DETAILS = 12
# These are shown only if they are asked for.
EXTRA_COLUMNS = ("time",)


class TableOptions(NamedTuple):
    columns: Sequence[str] | None = None  # None selects those in use
    deviations: bool = False


class Number(NamedTuple):
    value: float | None
    deviation: float | None = None
    digits: int = 1

    def format_value(self) -> str:
        return "-" if self.value is None else f"{self.value:z.{self.digits}f}"

    def format_deviation(self) -> str:
        return "" if self.deviation is None else f"{self.deviation:.{self.digits}f}"


@dataclass
class Cell:
    numbers: list[Number] = field(default_factory=list)
    text: str = ""  # shown if there are no numbers
    marks: str = ""  # letters that the legend explains
    comparison_group: object = None  # a best value is chosen within each group
    can_be_best: bool = True

    @property
    def is_empty(self) -> bool:
        return not self.text and all(number.value is None for number in self.numbers)


class Column(NamedTuple):
    name: str
    title: str
    cells: list[Cell]
    best_sign: int = 0  # 1 if the highest value is the best, -1 if the lowest is


def build_columns(rows: list[Row], options: TableOptions) -> list[Column]:
    """Return the Model column, with each row's own marks, and then the selected columns."""
    corpora = _assign_corpus_marks(rows)
    columns = [
        Column("glue", "GLUE", list(map(_build_glue_cell, rows)), 1),
        *(_build_task_column(task, rows, options.deviations) for task in list_tasks(rows)),
        Column("params", "Params", [Cell(text=_format_optional_count(row.parameter_count)) for row in rows]),
        Column("speed", "Speed", [Cell([Number(row.relative_speed, digits=2)]) for row in rows]),
        Column("tokens", "Tokens", [Cell(text=_format_tokens(row)) for row in rows]),
        Column("flops", "FLOPs", [Cell(text=_format_flops(row)) for row in rows]),
        Column("time", "Time", [Cell(text=format_duration(row.seconds) if row.seconds else "") for row in rows]),
        Column("loss", "Loss", [_build_loss_cell(row, corpora, options.deviations) for row in rows], -1),
        Column("seeds", "Seeds", [Cell(text=_format_seeds(row)) for row in rows]),
        Column("device", "Device", [Cell(text=_format_device(row)) for row in rows]),
        Column("settings", "Settings", [Cell(text=_format_other_settings(row)) for row in rows]),
    ]
    if options.columns is None:
        selected = [
            column
            for column in columns
            if column.name not in EXTRA_COLUMNS and any(cell.marks or not cell.is_empty for cell in column.cells)
        ]
    else:
        by_name = {name.lower(): column for column in columns for name in (column.title, column.name)}
        for name in options.columns:
            if name.lower() not in by_name:
                raise make_unknown_name_error("column", name, [column.name for column in columns])
        selected = [by_name[name.lower()] for name in options.columns]
    labels = [Cell(text=" ".join(row.label.split())) for row in rows]
    for index, (row, label) in enumerate(zip(rows, labels, strict=True)):
        _assign_marks(row, label, {column.name: column.cells[index] for column in selected})
    return [Column("model", "Model", labels), *selected]


def format_legend(rows: list[Row], columns: list[Column]) -> list[tuple[str, str]]:
    """Return each mark that the columns use, with its meaning."""
    marks = {mark for column in columns for cell in column.cells for mark in cell.marks}
    details: dict[ResultFlag, dict[str, None]] = defaultdict(dict)  # ordered sets
    for row in rows:
        for flag, text in row.details.items():
            details[flag][text] = None
        for cell in row.tasks.values():
            for flag, text in cell.details.items():
                details[flag][text if flag is ResultFlag.FALLBACK else f"{cell.task.title} {text}"] = None
    legend = [(flag.letter, flag.description + _format_details(list(details[flag]))) for flag in ResultFlag]
    for corpus, mark in _assign_corpus_marks(rows).items():
        objective = "next-token" if corpus.is_causal else "masked-LM"
        note = f"{objective} loss on {corpus.name} ({corpus.fingerprint[:8]}), comparable only with the same mark"
        legend.append((mark, note))
    return [(mark, note) for mark, note in legend if mark in marks]


def _format_details(details: list[str]) -> str:
    if len(details) > MAX_LEGEND_DETAILS:
        details = [*details[:MAX_LEGEND_DETAILS], f"and {len(details) - MAX_LEGEND_DETAILS} more"]
    return f" ({'; '.join(details)})" if details else ""


def _assign_marks(row: Row, label: Cell, cells: dict[str, Cell]) -> None:
    """Show a mark at the label if it applies to all the row's tasks or to no shown cell, and otherwise at its cells."""
    for flag in sort_flags(row.flags.union(*(cell.flags for cell in row.tasks.values()))):
        marked_cells = [cell for cell in cells.values() if flag.letter in cell.marks]
        task_names = row.tasks.keys() & cells.keys()
        if flag is ResultFlag.UNOFFICIAL:
            task_names &= GLUE_TASKS.keys()
        if flag is ResultFlag.GENERATED or len(marked_cells) in (0, max(len(task_names), 2)):
            label.marks += flag.letter
            for cell in marked_cells:
                cell.marks = cell.marks.replace(flag.letter, "")


def _build_glue_cell(row: Row) -> Cell:
    return Cell(
        [Number(row.glue, row.deviation)],
        comparison_group=(ResultFlag.PUBLISHED in row.flags, GLUE.identify_data(row)),
        can_be_best=not (row.is_at_unigram_loss or GLUE.has_constant_predictor(row)),
    )


def _build_task_column(task: ScoredTask, rows: list[Row], has_deviations: bool) -> Column:
    cells = []
    for row in rows:
        if (cell := row.tasks.get(task.name)) is None:
            cells.append(Cell())
            continue
        deviations = cell.deviations if has_deviations else [None] * len(cell.scores)
        cells.append(
            Cell(
                list(map(Number, cell.scores, deviations)),
                marks="".join(flag.letter for flag in sort_flags(cell.flags)),
                comparison_group=(cell.data_fingerprint, cell.task.metric, cell.is_trained and row.protocol),
                can_be_best=not (row.is_at_unigram_loss or ResultFlag.CONSTANT in cell.flags),
            )
        )
    # GLUE's metrics are conventional, and a user's task has to state its own.
    metrics = dict.fromkeys(row.tasks[task.name].task.metric for row in rows if task.name in row.tasks)
    return Column(task.name, task.title if task.name in GLUE_TASKS else f"{task.title} ({'/'.join(metrics)})", cells, 1)


def _assign_corpus_marks(rows: list[Row]) -> dict[LossCorpus, str]:
    corpora = list(dict.fromkeys(row.corpus for row in rows if row.corpus))
    letters = string.ascii_uppercase
    return {corpus: letters[min(i, len(letters) - 1)] for i, corpus in enumerate(corpora)} if len(corpora) > 1 else {}


def _build_loss_cell(row: Row, corpus_marks: dict[LossCorpus, str], has_deviation: bool) -> Cell:
    losses = LOSS.list_values(row) if has_deviation else []
    number = Number(row.val_loss, statistics.stdev(losses) if len(losses) > 1 else None, digits=2)
    marks = corpus_marks.get(row.corpus, "") if row.corpus else ""
    marks += ResultFlag.UNIGRAM.letter if ResultFlag.UNIGRAM in row.flags else ""
    return Cell([number], marks=marks, comparison_group=row.corpus, can_be_best=not row.is_at_unigram_loss)


def _format_optional_count(count: float | None) -> str:
    return "" if count is None else format_count(count)


def _format_tokens(row: Row) -> str:
    passes = f", {row.passes:.3g} passes" if ResultFlag.REPEATED in row.flags else ""
    return _format_optional_count(row.tokens) + passes


def _format_flops(row: Row) -> str:
    return ("~" if row.is_flops_estimated else "") + format_scientific(row.flops, ".2e") if row.flops else ""


def _format_seeds(row: Row) -> str:
    if len(row.runs) < 2:
        return str(row.trial_count or "")
    return f"{row.trial_count} on {len(row.runs)} models" if row.trial_count else f"{len(row.runs)} models"


def _format_device(row: Row) -> str:
    return ", ".join(filter(None, [f"{row.device_count} × {row.device}", row.backend])) if row.device else ""


def _format_other_settings(row: Row) -> str:
    return format_settings({k: v for k, v in row.differing_settings.items() if k not in row.label_settings})


def list_serialized_tasks(rows: list[Row]) -> list[ScoredTask]:
    """CSV and JSON always have the fields of the GLUE mean's tasks."""
    tasks = [*map(ScoredTask.from_glue, GLUE.task_names), *list_tasks(rows)]
    return list({task.name: task for task in tasks}.values())
