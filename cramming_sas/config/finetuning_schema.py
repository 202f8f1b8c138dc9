"""The `glue.*` and `task.*` settings."""

import re
from typing import Literal

from pydantic.dataclasses import dataclass

from ..errors import UserError
from ..tasks.glue import GLUE_TASKS
from .fields import (
    DATACLASS_CONFIG,
    Betas,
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

MetricName = Literal["accuracy", "macro_f1", "matthews_correlation", "pearson", "spearmanr"]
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
    max_length: int = setting(128, "Maximum tokens per example; follows a longer `data.row_length`", 8, 2**14)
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
    name: str | None = setting(None, "Name of your task; null: that of `task.train_file`")
    train_file: str | None = setting(None, "CSV, TSV, JSON Lines or Parquet file, or Hub dataset; replaces GLUE")
    validation_file: str | None = setting(None, "File to score on; null: the dataset's own split, or held-out examples")
    subset: str | None = setting(None, "Configuration name of a Hub dataset")
    text_columns: DistinctList[str] | None = setting(
        None, "One or two text columns; null: `text`, or all but the label"
    )
    label_column: str = setting("label", "Column of the class names or the regression target")
    labels: DistinctList[str] | None = setting(None, "Class names; null: those of the training examples")
    type: Literal["auto", "classification", "regression"] = setting("auto", "auto regresses on continuous numbers")
    metric: MetricName | None = setting(None, "The reported score; null: accuracy, or Pearson for regression")
    validation_fraction: float = setting(0.1, "Fraction to hold out if there is no validation file", 0.001, 0.9)
    split_seed: Seed = setting(0, "Seed that selects the held-out examples")

    def validate(self) -> None:
        if self.name is not None and (self.name.lower() in GLUE_TASKS or not re.fullmatch(r"\w[\w-]{0,63}", self.name)):
            raise UserError(
                f"task.name={self.name} must have up to 64 letters, digits, _ and -, and not be a GLUE task's."
            )
        if self.text_columns and len(self.text_columns) > 2:
            raise UserError(f"task.text_columns=[{','.join(self.text_columns)}] must have one or two columns.")
        if not self.train_file and (self.name or self.validation_file):
            raise UserError("task.name and task.validation_file require task.train_file.")
        if self.labels and self.type == "regression":
            raise UserError("task.labels lists classes, so task.type must not be regression.")
