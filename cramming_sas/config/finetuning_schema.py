"""The `glue.*` and `task.*` settings."""

import re
from typing import Literal

from pydantic.dataclasses import dataclass

from ..errors import UserError
from ..formats.options import Format, Quoting
from ..tasks.glue import GLUE_TASKS
from .fields import (
    DATACLASS_CONFIG,
    Betas,
    Delimiter,
    DistinctList,
    EpochCount,
    FractionBelowOne,
    NonNegative,
    Positive,
    Section,
    Seed,
    setting,
)

DEFAULT_EPOCHS = 5
TASK_DATA_KEYS = "task.train_file", "task.validation_file"

TaskTypeName = Literal[
    "auto", "classification", "regression", "multi_label", "token_classification", "embedding", "minimal_pairs"
]
TaskName = Literal[*GLUE_TASKS]  # type: ignore[valid-type]


@dataclass(config=DATACLASS_CONFIG)
class GlueSettings(Section):
    source: str = setting("nyu-mll/glue", "Hub dataset, or a directory with a subdirectory per task")
    tasks: list[TaskName] = setting(["cola", "sst2", "mrpc", "stsb", "qqp", "mnli", "qnli", "rte"], "Tasks to run")
    seeds: DistinctList[Seed] = setting([0, 1, 2], "Fine-tuning seeds")
    protocol: Literal["cramming", "tuned"] = setting("cramming", "One setting for all tasks, or a search for each")
    search_lrs: DistinctList[Positive] | None = setting(
        None, "Rates that `tuned` tries; null: 0.1, 0.2, 0.5 and 1 × `glue.lr`"
    )
    search_epochs: DistinctList[EpochCount] | None = setting(
        None, "Epoch counts that `tuned` tries; null: each task's own"
    )
    epochs: int = setting(DEFAULT_EPOCHS, "Epochs; 0 evaluates a model that already has a head", 0, 1000)
    label_order: DistinctList[str] | None = setting(None, "The task's labels in the order of a trained head's outputs")
    batch_size: int = setting(32, "Batch size in examples", 1, 2**16)
    lr: Positive = setting(1.5e-4, "Peak learning rate")
    warmup: FractionBelowOne = setting(0.1, "Fraction of the steps spent on warmup")
    betas: Betas = setting([0.9, 0.98], "AdamW betas")
    eps: Positive = setting(1e-6, "AdamW epsilon")
    weight_decay: NonNegative = setting(0.0, "Weight decay, applied to matrices only")
    dropout: FractionBelowOne = setting(0.1, "Dropout probability")
    pooling: Literal["first", "mean"] = setting("first", "Classify from the first token or the mean of all tokens")
    max_length: int = setting(128, "Maximum tokens per GLUE example; follows a longer `data.row_length`", 8, 2**14)
    max_train_rows: int | None = setting(None, "Maximum training examples per task", 1, 10**9)
    keep: bool = setting(False, "Save the fine-tuned models")
    test: bool = setting(False, "Also predict the test sets")

    def validate(self) -> None:
        if len(self.tasks) != len(set(self.tasks)):
            raise UserError(f"glue.tasks=[{','.join(self.tasks)}] must have no duplicates.")
        if self.protocol == "tuned" and self.epochs != DEFAULT_EPOCHS:
            raise UserError(
                "glue.protocol=tuned chooses each task's epochs. Replace glue.epochs with glue.search_epochs."
            )
        if self.protocol != "tuned" and (self.search_lrs or self.search_epochs):
            raise UserError("glue.search_lrs and glue.search_epochs require glue.protocol=tuned.")


@dataclass(config=DATACLASS_CONFIG)
class TaskSettings(Section):
    name: str | None = setting(None, "Name of your task; null: that of its file")
    type: TaskTypeName = setting("auto", "What the model learns; auto: by the labels")
    train_file: str | None = setting(None, "CSV, TSV, JSON, Parquet or CoNLL file, or Hub dataset; replaces GLUE")
    validation_file: str | None = setting(None, "File to score on; null: the dataset's own split, or held-out examples")
    subset: str | None = setting(None, "Configuration name of a Hub dataset")
    format: Format = setting("auto", "Format of the files; auto: by their extension")
    column_names: DistinctList[str] | None = setting(None, "Names of the columns, for a file without a header")
    header_line: int | None = setting(
        None, "Line number of the header; null: the line that names the columns", 1, 10**6
    )
    delimiter: Delimiter = setting(None, "One character, or `tab`; null: that of the header")
    quoting: Quoting = setting("auto", "Whether double quotes enclose cells or are text")
    text_columns: DistinctList[str] | None = setting(None, "Text columns; null: `text`, or a usual pair")
    label_column: str = setting("label", "Column of the labels, the regression target, the tags or the spans")
    label_separator: str | None = setting(None, "What joins several labels in one cell")
    label_columns: DistinctList[str] | None = setting(None, "One column of 0 and 1 for each label")
    labels: DistinctList[str] | None = setting(None, "Label names; null: those of the training examples")
    metric: str | None = setting(None, "The reported score; null: the first metric of `task.type`")
    max_length: int | None = setting(
        None, "Maximum tokens per example; null: a `glue.max_length` that you set, or up to 512", 8, 2**14
    )
    validation_fraction: float = setting(0.1, "Fraction to hold out if there is no validation file", 0.001, 0.9)
    split_seed: Seed = setting(0, "Seed that selects the held-out examples, or the sample of minimal pairs")
    pairs_per_file: int | None = setting(None, "Minimal pairs to sample from each file; null: all", 1, 10**9)

    @property
    def has_data(self) -> bool:
        return bool(self.train_file or self.validation_file)

    def validate(self) -> None:
        if self.name is not None and (self.name.lower() in GLUE_TASKS or not re.fullmatch(r"\w[\w-]{0,63}", self.name)):
            raise UserError(
                f"task.name={self.name} must have up to 64 letters, digits, _ and -, and not be a GLUE task's."
            )
        if self.text_columns and len(self.text_columns) > 2 and self.type != "embedding":
            raise UserError(f"task.text_columns=[{','.join(self.text_columns)}] must have one or two columns.")
        if self.name and not self.has_data:
            raise UserError("task.name requires task.train_file or task.validation_file.")
        if self.pairs_per_file and self.type != "minimal_pairs" and self.has_data:
            raise UserError("task.pairs_per_file requires task.type=minimal_pairs.")
        if self.labels and self.type == "regression":
            raise UserError("task.labels lists classes, so task.type must not be regression.")
        if (self.label_separator or self.label_columns) and self.type not in ("auto", "multi_label"):
            raise UserError(f"task.label_separator and task.label_columns do not apply to task.type={self.type}.")
        if self.label_columns and (self.label_separator or self.labels):
            raise UserError("task.label_columns names the labels, so remove task.label_separator and task.labels.")
