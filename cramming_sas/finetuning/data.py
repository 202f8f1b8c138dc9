"""The tasks that the settings select, with their examples."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..config.finetuning_schema import GlueSettings
from ..config.schema import Settings, flatten_settings
from ..errors import UserError
from ..storage.files import compute_fingerprint
from ..storage.result_schemas import TaskDataInfo
from ..storage.schemas import JsonObject
from ..tasks.glue import GENERATED_MARKER_FILE, GLUE_TASKS
from ..tasks.protocols import TRANSFER_SOURCE_JOB, TRANSFER_TASKS, apply_protocol
from ..tasks.readers import read_split, read_test_splits
from ..tasks.task import Splits, Task
from .user_task import load_user_task


class TaskData(NamedTuple):
    task: Task
    splits: Splits
    arguments: JsonObject  # the settings that name the data
    is_generated: bool = False
    transfer_source: TaskDataInfo | None = None  # the data of the model that it starts from

    def describe_data(self) -> TaskDataInfo:
        splits = {name: examples for name, examples in self.splits.items() if name in self.task.split_sizes}
        inputs: list[object] = [examples.fingerprint for examples in splits.values()]
        inputs += [] if self.task.name in GLUE_TASKS else [self.task.labels]
        inputs += [self.transfer_source["fingerprint"]] if self.transfer_source else []
        rows = {name: len(examples) for name, examples in splits.items()}
        info = TaskDataInfo(rows=rows, fingerprint=compute_fingerprint(inputs), generated=self.is_generated)
        if self.transfer_source:
            info["mnli_train_rows"] = self.transfer_source["rows"]["train"]
        return info


def load_tasks(settings: Settings) -> list[TaskData]:
    """Read every task up front, so that an invalid file fails before any training."""
    glue = settings.glue
    is_generated = (Path(glue.source).expanduser() / GENERATED_MARKER_FILE).exists()
    tasks = [
        TaskData(apply_protocol(GLUE_TASKS[name], glue.protocol), splits, {"glue.source": glue.source}, is_generated)
        for name, splits in load_task_data(glue).items()
    ]
    if needs_transfer(glue):
        source = next(data.describe_data() for data in tasks if data.task.name == TRANSFER_SOURCE_JOB[0])
        tasks = [data._replace(transfer_source=source) if data.task.name in TRANSFER_TASKS else data for data in tasks]
    if settings.task.train_file:
        task, splits = load_user_task(settings.task)
        defaults = flatten_settings(Settings())
        arguments = {k: v for k, v in flatten_settings(settings).items() if k.startswith("task.") and v != defaults[k]}
        tasks.append(TaskData(task, _select_training_examples(splits, glue), arguments))
    if not tasks:
        raise UserError("There is no task to fine-tune on. Set glue.tasks or task.train_file.")
    return tasks


def needs_transfer(glue: GlueSettings) -> bool:
    return glue.protocol == "tuned" and any(name in TRANSFER_TASKS for name in glue.tasks)


def load_task_data(glue: GlueSettings) -> dict[str, Splits]:
    """Read the splits of each of `glue.tasks`, and of the task that they start from."""
    data = {}
    for task in (
        GLUE_TASKS[name]
        for name in dict.fromkeys([*glue.tasks, *([TRANSFER_SOURCE_JOB[0]] if needs_transfer(glue) else [])])
    ):
        names = list(task.split_sizes) if glue.epochs else task.dev_splits
        splits = _select_training_examples({split: read_split(glue.source, task, split) for split in names}, glue)
        data[task.name] = splits | (read_test_splits(glue.source, task) if glue.test else {})
    return data


def _select_training_examples(splits: Splits, glue: GlueSettings) -> Splits:
    if not glue.epochs:
        return {name: examples for name, examples in splits.items() if name != "train"}
    if glue.max_train_rows and len(train := splits["train"]) > glue.max_train_rows:
        indices = np.random.default_rng(0).permutation(len(train))[: glue.max_train_rows]
        return splits | {"train": train.select(np.sort(indices))}
    return splits
