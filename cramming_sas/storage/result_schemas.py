"""The fields of the fine-tuning documents. The keys are the stored format: add to them, but never rename one."""

from typing import Any, Literal, NotRequired, TypedDict

from .schemas import JsonObject, RunSummary


class RunOrigin(TypedDict):
    name: str  # of the run's or the model's directory
    tokens: int | None


class ResultSummary(RunSummary, total=False):
    """A run's summary, with the fields that only tables read."""

    origin: RunOrigin | None  # the model in `init`
    checkpoint_step: int  # present if the model is a checkpoint from before the end of the run
    checkpoint_progress: float  # the fraction of the budget at that checkpoint


class FinetuningManifest(TypedDict):
    name: str
    parameters: int
    weights: str  # a fingerprint
    glue: JsonObject
    pretraining: ResultSummary | None  # None unless the model comes from a run directory


class TaskDataInfo(TypedDict):
    rows: dict[str, int]  # the example count of each split
    fingerprint: str
    generated: bool
    mnli_train_rows: NotRequired[int]  # if the task starts from the MNLI model; `fingerprint` covers that data too


class TaskDefinition(TypedDict):
    text_columns: list[str]
    labels: list[str]  # empty for regression; predictions index it
    metrics: list[str]  # the first is the reported one
    type: NotRequired[str]  # if absent, classification or regression
    max_length: NotRequired[int]  # if absent, that of `settings`


class SearchTrial(TypedDict):
    lr: float
    epochs: int
    score: float | None  # on the held-out examples; None if training diverged or the metric is undefined


class Selection(TypedDict):
    """What the tuned protocol chose for a task, and on which data."""

    lr: float
    epochs: int
    started_from: str | None  # the task whose fine-tuned model it starts from
    metric: str
    rows: dict[str, int]  # the counts of the search's training and held-out examples
    fingerprint: str  # of the held-out examples
    trials: list[SearchTrial]


class TaskResult(TypedDict):
    task: str
    seed: int
    seconds: float
    settings: JsonObject  # its `epochs` is 0 if nothing was trained
    data: TaskDataInfo
    device: str
    precision: str
    backend: str
    status: Literal["finished", "constant", "diverged"]
    metrics: dict[str, dict[str, float | None]]  # by split, then by name
    predictions: dict[str, list[Any]]  # by split
    weights: NotRequired[str]  # as in the manifest, which can therefore be rebuilt
    arguments: NotRequired[JsonObject]  # the settings that name the task's data
    backend_fallback: NotRequired[str]  # how a preferred backend failed its check
    selection: NotRequired[Selection]  # only under glue.protocol=tuned
    definition: NotRequired[TaskDefinition]  # only for a user's task
    truncated_rows: NotRequired[dict[str, int]]  # by split, if any example was truncated
    leaked_rows: NotRequired[int]  # training examples dropped because the validation file has their text, if any
