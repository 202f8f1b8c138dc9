"""The files or the Hub dataset that the `task.*` settings name."""

import functools
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..config.finetuning_schema import TaskSettings
from ..errors import UserError
from ..formats.options import FORMATS, Format, FormatOptions, parse_file_name
from ..formats.tables import Table, convert_arrow_batches, open_table
from ..storage.hub import is_hub_name, translate_hub_errors
from ..tasks.columns import DEFAULT_TEXT_COLUMN_NAMES, INDEX_COLUMNS, TextColumns
from ..tasks.glue import GLUE_TASKS
from ..tasks.labels import FirstLocations, format_label, get_class_name, parse_list_cell
from ..tasks.readers import ARROW_BATCH_SIZE, MAX_SPLIT_BYTES
from ..tasks.task import Task

logger = logging.getLogger(__name__)

HUB_VALIDATION_SPLITS = "validation", "valid", "dev"
FLAG_VALUES = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


def get_task_name(task: TaskSettings) -> str:
    stem = Path(str(task.train_file or task.validation_file)).stem
    name = task.name or re.sub(r"[^\w-]+", "_", stem).lstrip("-")[:64] or "task"
    return f"my_{name}" if name.lower() in GLUE_TASKS else name


def is_hub_dataset(source: str) -> bool:
    return is_hub_name(source) and parse_file_name(source).extension not in (*FORMATS, "txt")


def build_format_options(
    settings: TaskSettings, known_columns: Sequence[str], column_settings: str, fallback_format: Format = "csv"
) -> FormatOptions:
    return FormatOptions(
        "task",
        [*known_columns, *filter(None, INDEX_COLUMNS)],
        column_settings,
        settings.format,
        fallback_format,
        settings.column_names,
        settings.header_line,
        settings.delimiter,
        settings.quoting,
    )


def log_skipped_rows(locations: list[str], reason: str) -> None:
    if locations:
        logger.warning("Skipped %d row(s) that have %s. The first is %s.", len(locations), reason, locations[0])


class LabeledTexts(NamedTuple):
    """The rows of a split that have a text, with any number of labels each."""

    text_columns: list[str]
    texts: list[tuple[str, ...]]
    labels: list[tuple[str, ...]]
    label_locations: FirstLocations
    count_locations: dict[int, str]  # the first row with each number of labels
    has_lists: bool


class TaskSource:
    def __init__(self, settings: TaskSettings) -> None:
        self.settings = settings
        self.name = get_task_name(settings)
        self._files = {"train": settings.train_file, "validation": settings.validation_file}
        self._hub_splits: dict[str, tuple[str, Any]] = {}
        for split, name in self._files.items():
            if name and is_hub_dataset(name):
                self._load_hub_splits(name, split)
        self.split_names = [split for split, name in self._files.items() if name or split in self._hub_splits]

    def _load_hub_splits(self, name: str, split: str) -> None:
        """A dataset in `task.train_file` also supplies its validation split, unless `task.validation_file` is set."""
        import datasets

        with translate_hub_errors(f"task.{split}_file", name, "Check the name, and task.subset."):
            dataset = datasets.load_dataset(name, self.settings.subset)
        hub_names = {"train": "train", "validation": next(filter(dataset.__contains__, HUB_VALIDATION_SPLITS), "")}
        if hub_names[split] not in dataset:
            raise UserError(f"task.{split}_file={name} has no {split} split, only {', '.join(dataset)}.")
        for our_name, hub_name in hub_names.items():
            if hub_name in dataset and (our_name == split or (split == "train" and not self._files[our_name])):
                self._hub_splits[our_name] = f"{name} {hub_name}", dataset[hub_name].data.table

    def get_path(self, split: str) -> Path | None:
        """Return None for a Hub dataset."""
        return None if split in self._hub_splits else Path(str(self._files[split])).expanduser()

    def open_table(self, split: str, expected_columns: Sequence[str], fallback_format: Format = "csv") -> Table:
        """`expected_columns` identify the header. An error names the first."""
        if path := self.get_path(split):
            if path.is_file() and path.stat().st_size > MAX_SPLIT_BYTES:
                raise UserError(f"{path} exceeds the limit of 1 GiB per split. Pass a sample of it.")
            column_settings = "task.text_columns and task.label_column"
            return open_table(
                path, build_format_options(self.settings, expected_columns, column_settings, fallback_format)
            )
        name, data = self._hub_splits[split]
        if data.nbytes > MAX_SPLIT_BYTES:
            raise UserError(f"{name} exceeds the limit of 1 GiB per split. Save a sample of it to a file.")
        return convert_arrow_batches(name, data.schema, data.to_batches(ARROW_BATCH_SIZE))

    def make_task(
        self, type_name: str, text_columns: Sequence[str], labels: Sequence[str], metrics: Sequence[str]
    ) -> Task:
        columns = tuple((column,) for column in text_columns)
        return Task(self.name, self.name, columns, tuple(labels), tuple(metrics), {}, type=type_name)

    @functools.cached_property
    def labeled_texts(self) -> dict[str, LabeledTexts]:
        """The splits of a task that labels whole texts. Later splits use the text columns of the first."""
        splits = {}
        text_columns = self.settings.text_columns
        for split in self.split_names:
            splits[split] = self._read_labeled_texts(split, text_columns)
            text_columns = splits[split].text_columns
        return splits

    def _read_labeled_texts(self, split: str, text_column_names: list[str] | None) -> LabeledTexts:
        settings = self.settings
        label_columns = settings.label_columns or [settings.label_column]
        table = self.open_table(split, [*label_columns, *(text_column_names or DEFAULT_TEXT_COLUMN_NAMES)])
        if settings.label_column == "label" and not table.has_column("label") and table.has_column("labels"):
            label_columns = settings.label_columns or ["labels"]
        key = "task.label_columns" if settings.label_columns else "task.label_column"
        label_indices = [table.find_column(name, key) for name in label_columns]
        columns = TextColumns.find(table, text_column_names, label_indices)
        class_names = table.get_class_names(label_indices[0])
        result = LabeledTexts(columns.names, [], [], {}, {}, False)
        empty_locations = []
        unlabeled_locations = []
        for record in table.records:
            location = record.location
            if not any(texts := columns.read_texts(record)):  # such as a spreadsheet's row of totals
                empty_locations.append(location)
                continue
            values = [record.values[index] for index in label_indices]
            if settings.label_columns:
                values = [
                    name for name, value in zip(label_columns, values, strict=True) if _parse_flag(value, location)
                ]
            elif (items := parse_list_cell(values[0])) is not None:
                values = items
                result = result if result.has_lists else result._replace(has_lists=True)
            elif settings.label_separator and isinstance(values[0], str):
                values = values[0].split(settings.label_separator)
            if class_names and not settings.label_columns:
                if -1 in values:  # as `datasets` marks an unlabeled example
                    unlabeled_locations.append(location)
                    continue
                values = [get_class_name(value, class_names, location) for value in values]
            labels = tuple(filter(None, (format_label(value, location) for value in values)))
            for label in labels:
                result.label_locations.setdefault(label, location)
            result.count_locations.setdefault(len(labels), location)
            result.texts.append(texts)
            result.labels.append(labels)
        if not result.texts:
            names = " or ".join(map(repr, columns.names))
            raise UserError(f"{table.name} has no examples with a label and with text in {names}.")
        log_skipped_rows(empty_locations, "no text")
        log_skipped_rows(unlabeled_locations, "the label -1")
        return result


def _parse_flag(value: Any, location: str) -> bool:
    text = format_label(value, location)
    if (flag := FLAG_VALUES.get(text.lower().removesuffix(".0"))) is None:
        raise UserError(f"{location}: each of task.label_columns must be 0 or 1, got '{text}'.")
    return flag
