"""Building a task and its splits from the `task.*` settings."""

import logging
import re
from pathlib import Path
from typing import Any, NamedTuple

from ..config.finetuning_schema import TaskSettings
from ..errors import UserError
from ..storage.hub import is_hub_name, translate_hub_errors
from ..tasks import labels as label_parsing
from ..tasks import tabular
from ..tasks.glue import GLUE_TASKS
from ..tasks.readers import MAX_SPLIT_BYTES
from ..tasks.splitting import split_examples
from ..tasks.task import Examples, Splits, Task

logger = logging.getLogger(__name__)

CLASSIFICATION_METRICS = "accuracy", "macro_f1", "matthews_correlation"
REGRESSION_METRICS = "pearson", "spearmanr"
FILE_SUFFIXES = *tabular.DELIMITED_SUFFIXES, *tabular.JSON_LINES_SUFFIXES, ".parquet"
HUB_VALIDATION_SPLITS = "validation", "valid", "dev"


class LabeledTexts(NamedTuple):
    text_columns: list[str]
    texts: list[tuple[str, ...]]
    labels: list[str]
    first_locations: label_parsing.FirstLocations

    def encode_labels(self, classes: list[str]) -> Examples:
        locations = self.first_locations
        values = label_parsing.map_classes(locations, classes) if classes else label_parsing.parse_targets(locations)
        return Examples(self.texts, [values[label] for label in self.labels])


def get_task_name(task: TaskSettings) -> str:
    name = task.name or re.sub(r"[^\w-]+", "_", Path(str(task.train_file)).stem).lstrip("-")[:64] or "task"
    return f"my_{name}" if name.lower() in GLUE_TASKS else name


def is_hub_dataset(source: str) -> bool:
    return is_hub_name(source) and not source.lower().endswith(FILE_SUFFIXES)


def load_user_task(settings: TaskSettings) -> tuple[Task, Splits]:
    train, validation = _read_sources(settings)
    is_regression = not settings.labels and label_parsing.is_regression(train.first_locations, settings.type)
    classes = [] if is_regression else settings.labels or label_parsing.list_classes(train.first_locations)
    metrics = REGRESSION_METRICS if is_regression else CLASSIFICATION_METRICS
    if settings.metric and settings.metric not in metrics:
        raise UserError(
            f"task.metric={settings.metric} does not apply to these labels. Choose from: {', '.join(metrics)}."
        )
    examples = train.encode_labels(classes)
    if len(set(examples.labels)) < 2:
        raise UserError(
            f"Every example in {settings.train_file} has the label '{train.labels[0]}'. Check task.label_column."
        )
    if validation:
        pair = examples, validation.encode_labels(classes)
    else:
        pair = split_examples(examples, settings.validation_fraction, settings.split_seed, not is_regression)
    if len(pair[1]) < 2:
        raise UserError(
            f"{settings.validation_file or settings.train_file} gives {len(pair[1])} validation example(s), and "
            "at least 2 are required. Add examples, check task.label_column, or raise task.validation_fraction."
        )
    name, splits = get_task_name(settings), dict(zip(("train", "validation"), pair, strict=True))
    task = Task(
        name=name,
        title=name,
        text_columns=tuple((column,) for column in train.text_columns),
        labels=tuple(classes),
        metrics=tuple(sorted(metrics, key=lambda metric: metric != settings.metric)),
        split_sizes={split: len(split_examples) for split, split_examples in splits.items()},
    )
    logger.info(
        "%s: %s from %s, with %d training and %d %s examples.",
        *(name, f"{len(classes)} classes" if classes else "regression", " and ".join(map(repr, train.text_columns))),
        *(len(pair[0]), len(pair[1]), "validation" if validation else "held-out"),
    )
    return task, splits


def _read_sources(settings: TaskSettings) -> tuple[LabeledTexts, LabeledTexts | None]:
    source, dataset = str(settings.train_file), {}
    if is_hub_dataset(source):
        dataset = _load_hub_dataset(source, settings.subset)
        train = _read_hub_split(source, dataset, "train", settings, settings.text_columns)
    else:
        train = _read_file(source, settings, settings.text_columns)
    if settings.validation_file:
        return train, _read_file(settings.validation_file, settings, train.text_columns)
    split = next((split for split in HUB_VALIDATION_SPLITS if split in dataset), None)
    return train, _read_hub_split(source, dataset, split, settings, train.text_columns) if split else None


def _read_file(name: str, settings: TaskSettings, text_columns: list[str] | None) -> LabeledTexts:
    path = Path(name).expanduser()
    if path.is_file() and path.stat().st_size > MAX_SPLIT_BYTES:
        raise UserError(f"{path} exceeds the limit of 1 GiB per split. Pass a sample of it.")
    table = tabular.open_table(path, [*(text_columns or []), settings.label_column])
    return _read_table(table, settings.label_column, text_columns, {})


def _load_hub_dataset(source: str, subset: str | None) -> Any:
    import datasets

    with translate_hub_errors("task.train_file", source, "Check the name, and task.subset."):
        return datasets.load_dataset(source, subset)


def _read_hub_split(
    source: str, dataset: Any, split: str, settings: TaskSettings, text_columns: list[str] | None
) -> LabeledTexts:
    if split not in dataset:
        raise UserError(f"task.train_file={source} has no {split} split, only {', '.join(dataset)}.")
    data = dataset[split].data.table
    if data.nbytes > MAX_SPLIT_BYTES:
        raise UserError(f"{source} {split} exceeds the limit of 1 GiB per split. Save a sample of it to a file.")
    table = tabular.convert_arrow_batches(f"{source} {split}", data.schema, data.to_batches(tabular.ARROW_BATCH_SIZE))
    column = table.columns[tabular.find_column(table, settings.label_column, "task.label_column")]
    names = getattr(dataset[split].features[column], "names", None)  # of a ClassLabel, in which -1 means unlabeled
    return _read_table(table, column, text_columns, {-1: None, **dict(enumerate(names))} if names else {})


def _read_table(
    table: tabular.Table, label_column: str, text_columns: list[str] | None, class_names: dict[int, str | None]
) -> LabeledTexts:
    label_index = tabular.find_column(table, label_column, "task.label_column")
    text_indices = tabular.find_text_columns(table, text_columns, label_index)
    result, empty_locations = LabeledTexts([table.columns[index] for index in text_indices], [], [], {}), []
    for record in table.records:
        location, value = record[0], record[1][label_index]
        if not any(texts := tabular.get_texts(table, record, text_indices)):  # such as a spreadsheet's row of totals
            empty_locations.append(location)
            continue
        label = label_parsing.format_label(class_names.get(value, value) if class_names else value, location)
        result.first_locations.setdefault(label, location)
        result.labels.append(label)
        result.texts.append(texts)
    if not result.texts:
        raise UserError(f"{table.name} has no examples with text in {' or '.join(map(repr, result.text_columns))}.")
    if empty_locations:
        logger.warning(
            "Skipped %d row(s) that have no text. The first is %s.", len(empty_locations), empty_locations[0]
        )
    return result
