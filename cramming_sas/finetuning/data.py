"""The tasks that the settings select, with their examples."""

import dataclasses
import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..config.finetuning_schema import GlueSettings, TaskSettings
from ..config.schema import Settings, flatten_settings
from ..config.task_files import list_task_settings
from ..errors import UserError
from ..storage.files import compute_fingerprint
from ..storage.result_schemas import TaskDataInfo
from ..storage.schemas import JsonObject
from ..tasks.glue import GENERATED_MARKER_FILE, GLUE_TASKS
from ..tasks.protocols import TRANSFER_SOURCE_JOB, TRANSFER_TASKS, apply_protocol
from ..tasks.readers import read_split, read_test_splits
from ..tasks.splitting import split_examples
from ..tasks.task import Splits, Task
from .sources import TaskSource
from .task_types import TASK_TYPES, select_task_type
from .task_types.base import TaskType

logger = logging.getLogger(__name__)


class TaskData(NamedTuple):
    task: Task
    splits: Splits
    glue: GlueSettings  # its `epochs` is 0 if the task is only scored
    max_length: int | None  # None selects the type's default for the model
    arguments: JsonObject  # the settings that name the data
    is_generated: bool = False
    transfer_source: TaskDataInfo | None = None  # the data of the model that it starts from
    leaked_count: int = 0

    @property
    def task_type(self) -> TaskType:
        return TASK_TYPES[self.task.type](self.task)

    @property
    def max_length_key(self) -> str:
        """The setting that `max_length` is from."""
        return "glue.max_length" if self.task.name in GLUE_TASKS else "task.max_length"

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


class UserTask(NamedTuple):
    task: Task
    splits: Splits
    leaked_count: int  # of the training examples that were dropped, because the validation examples have their text


def load_tasks(settings: Settings) -> list[TaskData]:
    """Read every task up front, so that an invalid file fails before any training."""
    tasks = []
    for task_settings in list_task_settings(settings):
        if task_settings.glue.protocol != settings.glue.protocol:
            raise UserError("glue.protocol applies to all tasks. Move it from the task's file to the command.")
        tasks += _load_glue_tasks(task_settings.glue)
        if task_settings.task.has_data:
            task, splits, leaked_count = load_user_task(task_settings.task)
            glue = get_user_task_glue(task_settings)
            splits = _select_training_examples(splits, glue)
            arguments = _list_task_arguments(task_settings)
            tasks.append(
                TaskData(task, splits, glue, task_settings.task.max_length, arguments, leaked_count=leaked_count)
            )
    if not tasks:
        raise UserError("There is no task. Set glue.tasks, task.train_file or task.validation_file.")
    return tasks


def get_user_task_glue(settings: Settings) -> GlueSettings:
    """A task without training examples is scored once."""
    if settings.task.train_file:
        return settings.glue
    return dataclasses.replace(settings.glue, epochs=0, seeds=[0], keep=False)


def needs_transfer(glue: GlueSettings) -> bool:
    return glue.protocol == "tuned" and any(name in TRANSFER_TASKS for name in glue.tasks)


def load_user_task(settings: TaskSettings) -> UserTask:
    source = TaskSource(settings)
    type_class = select_task_type(source)
    if settings.train_file and not type_class.is_trainable:
        raise UserError(f"task.type={type_class.name} trains nothing. Pass the data as task.validation_file.")
    task, splits = type_class.read_task(source)
    if settings.metric and settings.metric not in task.metrics:
        raise UserError(
            f"task.metric={settings.metric} does not apply to this {task.type} task. "
            f"Choose from: {', '.join(task.metrics)}."
        )
    leaked_count = 0
    if is_held_out := "validation" not in splits:
        pair = split_examples(
            splits["train"], settings.validation_fraction, settings.split_seed, type_class.is_stratified
        )
        splits = dict(zip(("train", "validation"), pair, strict=True))
    if "train" in splits:
        train = type_class(task).remove_leaks(splits["train"], splits["validation"])
        if not train:
            raise UserError(
                f"Every text in {settings.train_file} is also a validation text. Pass other examples as "
                "task.validation_file, or remove it to hold some out."
            )
        if leaked_count := len(splits["train"]) - len(train):
            logger.warning(
                "%s: dropped %d training example(s) whose text is a validation text.", task.name, leaked_count
            )
        splits["train"] = train
    sizes = {name: len(examples) for name, examples in splits.items()}
    if sizes["validation"] < 2:
        raise UserError(
            f"{settings.validation_file or settings.train_file} gives {sizes['validation']} validation example(s), and "
            "at least 2 are required. Add examples, check task.label_column, or raise task.validation_fraction."
        )
    logger.info(
        "%s: %s%s from %s, with %d training and %d %s examples.",
        *(task.name, task.type, f" with {len(task.labels)} labels" if task.labels else ""),
        " and ".join(repr(names[0]) for names in task.text_columns),
        *(sizes.get("train", 0), sizes["validation"], "held-out" if is_held_out else "validation"),
    )
    metrics = tuple(sorted(task.metrics, key=lambda metric: metric != settings.metric))
    return UserTask(dataclasses.replace(task, metrics=metrics, split_sizes=sizes), splits, leaked_count)


def _load_glue_tasks(glue: GlueSettings) -> list[TaskData]:
    """Read each of `glue.tasks`, and the task that they start from."""
    is_generated = (Path(glue.source).expanduser() / GENERATED_MARKER_FILE).exists()
    source_names = [TRANSFER_SOURCE_JOB[0]] if needs_transfer(glue) else []
    tasks = {}
    for name in dict.fromkeys([*glue.tasks, *source_names]):
        task = apply_protocol(GLUE_TASKS[name], glue.protocol)
        split_names = list(task.split_sizes) if glue.epochs else task.dev_splits
        splits = _select_training_examples({split: read_split(glue.source, task, split) for split in split_names}, glue)
        splits |= read_test_splits(glue.source, task) if glue.test else {}
        tasks[name] = TaskData(task, splits, glue, glue.max_length, {"glue.source": glue.source}, is_generated)
    source = tasks[source_names[0]].describe_data() if source_names else None
    return [data._replace(transfer_source=source) if name in TRANSFER_TASKS else data for name, data in tasks.items()]


def _list_task_arguments(settings: Settings) -> JsonObject:
    defaults = flatten_settings(Settings())
    values = flatten_settings(settings)
    return {key: value for key, value in values.items() if key.startswith("task.") and value != defaults[key]}


def _select_training_examples(splits: Splits, glue: GlueSettings) -> Splits:
    if not glue.epochs:
        return {name: examples for name, examples in splits.items() if name != "train"}
    if glue.max_train_rows and len(train := splits["train"]) > glue.max_train_rows:
        indices = np.random.default_rng(0).permutation(len(train))[: glue.max_train_rows]
        return splits | {"train": train.select(np.sort(indices))}
    return splits
