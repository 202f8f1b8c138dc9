"""Reading a GLUE task's splits from the Hub, or from a directory of TSV, Parquet or Arrow files."""

import itertools
import logging
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from ..errors import UserError
from ..formats.options import FormatOptions
from ..formats.records import NoDocumentsError, format_columns, normalize_column_name
from ..formats.tables import Table, convert_arrow_batches, open_table
from ..storage.hub import is_hub_name, translate_hub_errors
from .task import DIAGNOSTIC_SPLIT, Examples, Splits, Task

logger = logging.getLogger(__name__)

# The largest official file, MNLI's train.tsv, is under half of this.
MAX_SPLIT_BYTES = 2**30
ARROW_BATCH_SIZE = 1024
# In order of preference. MNLI's `label1` is one annotator's vote, and is not among them.
LABEL_COLUMNS = "gold_label", "label", "is_duplicate", "quality", "score"
INDEX_COLUMNS = "index", "idx", "id"
COLA_COLUMNS = "source", "label", "mark", "sentence"
# The first release of QQP has line breaks inside a few questions.
MAX_MALFORMED_FRACTION = 0.05


class MissingSplitError(UserError):
    """The directory lacks a task or a split."""


def read_test_splits(source: str, task: Task) -> Splits:
    """Read the test splits that exist, sorted by the index column, by which the GLUE server identifies examples."""
    splits = {}
    for split in task.test_splits:
        try:
            examples = read_split(source, task, split)
        except MissingSplitError:
            logger.warning("%s has no %s split for %s, so it gets no predictions.", source, split, task.title)
            continue
        splits[split] = examples.select(sorted(range(len(examples)), key=examples.labels.__getitem__))
        if splits[split].labels != list(range(len(examples))):
            raise UserError(f"{task.title} {split} in {source} needs each index from 0 to {len(examples) - 1} once.")
    return splits


def read_split(source: str, task: Task, split: str) -> Examples:
    if is_hub_name(source):
        examples = _read_hub_split(source, task, split)
    else:
        examples = _read_local_split(_find_task_directory(Path(source).expanduser(), task, split), task, split)
    if not examples:
        raise UserError(f"{task.title} in {source} has no examples in its {split} split.")
    if empty_count := sum(not all(texts) for texts in examples.texts):
        logger.warning("%s %s: %d example(s) have an empty text. They are kept.", task.title, split, empty_count)
    return examples


def _read_hub_split(source: str, task: Task, split: str) -> Examples:
    import datasets

    with translate_hub_errors("glue.source", source, "To use local files, set glue.source=DIRECTORY."):
        subset, hub_split = ("ax", "test") if split == DIAGNOSTIC_SPLIT else (task.name, split)
        data = datasets.load_dataset(source, subset, split=hub_split).data.table
    table = convert_arrow_batches(f"{source} {task.name} {split}", data.schema, data.to_batches(ARROW_BATCH_SIZE))
    return _read_examples([table], task, split)


def _find_task_directory(root: Path, task: Task, split: str) -> Path:
    if not root.is_dir():
        raise UserError(f"glue.source={root} is not a directory. Expected the parent of CoLA, SST-2 and so on.")
    names = (DIAGNOSTIC_SPLIT, "ax") if split == DIAGNOSTIC_SPLIT else (task.name,)
    directories = [path for path in sorted(root.iterdir()) if path.is_dir() and _normalize_name(path.name) in names]
    if len(directories) > 1:
        raise UserError(f"Both {directories[0]} and {directories[1]} match {task.title}. Remove one.")
    if not directories:
        raise MissingSplitError(f"{root} has no directory {task.title}. Add it, or remove {task.name} from glue.tasks.")
    return directories[0]


def _normalize_name(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def _read_local_split(directory: Path, task: Task, split: str) -> Examples:
    tsv_stem = split.replace("validation", "dev")
    stem = f"(?:{split}|{'ax|test' if split == DIAGNOSTIC_SPLIT else tsv_stem})"
    layouts = {
        "tsv": rf"{stem}\.tsv",
        "parquet": rf"(?:glue-)?{stem}(?:[-/][^/]*)?\.parquet",
        "arrow": rf"(?:glue-)?{stem}(?:[-/](?!cache-)[^/]*)?\.arrow",
    }
    candidates = [*directory.glob("*"), *directory.glob("*/*")]
    names = {path: path.relative_to(directory).as_posix().lower() for path in candidates}
    for layout, pattern in layouts.items():
        paths = sorted(path for path, name in names.items() if re.fullmatch(pattern, name))
        if not paths:
            continue
        if sum(path.stat().st_size for path in paths) > MAX_SPLIT_BYTES:
            raise UserError(f"{paths[0]} exceeds the limit of 1 GiB per split. Check that it is {task.title}.")
        if layout == "tsv":
            return _read_tsv(paths[0], task, split)
        return _read_examples((open_table(path, FormatOptions("glue")) for path in paths), task, split)
    raise MissingSplitError(
        f"{directory} has no {split} split: expected {tsv_stem}.tsv, {split}-*.parquet or {split}/*.arrow."
    )


def _list_column_names(task: Task, split: str) -> list[tuple[str, ...]]:
    """Return the accepted names of each text column, and then of the target column."""
    return [*task.text_columns, INDEX_COLUMNS if split in task.test_splits else LABEL_COLUMNS]


def _read_tsv(path: Path, task: Task, split: str) -> Examples:
    errors: list[UserError] = []
    column_names = _list_column_names(task, split)
    known_names = [name for names in column_names for name in names]
    options = FormatOptions(
        "glue", known_names, delimiter="tab", prefers_literal_quotes=True, on_malformed_row=errors.append
    )
    try:
        table = open_table(path, options)
    except NoDocumentsError as error:
        if task.name != "cola" or split == "test":
            expected = ", ".join(" or ".join(names) for names in column_names)
            raise UserError(f"{path}, line {error.line}: no tab-separated header with {expected}.") from None
        table = open_table(path, replace(options, column_names=COLA_COLUMNS))
        # A title fills only its first cell.
        table = table._replace(records=itertools.dropwhile(lambda row: not any(row.values[1:]), table.records))
        if errors:
            logger.warning("%s: skipped %d line(s) above the table.", path, len(errors))
            errors.clear()
    examples = _read_examples([table], task, split)
    # Test examples are never skipped.
    if len(errors) > (0 if split in task.test_splits else MAX_MALFORMED_FRACTION * (len(examples) + len(errors))):
        raise UserError(f"{errors[0]} ({len(errors)} malformed in total)")
    if errors:
        logger.warning("Skipped %d malformed line(s), and kept %d. First: %s", len(errors), len(examples), errors[0])
    return examples


def _read_examples(tables: Iterable[Table], task: Task, split: str) -> Examples:
    examples = Examples(is_labeled=split not in task.test_splits)
    for table in tables:
        *text_indices, target_index = (_find_column(table, names) for names in _list_column_names(task, split))
        parse_target = _parse_index if split in task.test_splits else task.parse_label
        targets = {}
        for record in table.records:
            values = record.values
            if (text := str(values[target_index])) not in targets:
                targets[text] = parse_target(text, record.location)
            examples.texts.append(tuple([(values[index] or "").strip() for index in text_indices]))
            examples.labels.append(targets[text])
    return examples


def _find_column(table: Table, names: tuple[str, ...]) -> int:
    if not (name := next(filter(table.has_column, names), None)):
        raise UserError(f"{table.name} needs a column {' or '.join(names)}, and has {format_columns(table.columns)}.")
    if list(map(normalize_column_name, table.columns)).count(normalize_column_name(name)) > 1:
        raise UserError(f"{table.name} has several columns named '{name}'. Remove all but one.")
    return table.find_column(name, "glue.source")


def _parse_index(text: str, location: str) -> int:
    if not text.strip().isdecimal():
        raise UserError(f"{location}: '{text}' is not an example index. Expected a non-negative integer.")
    return int(text)
