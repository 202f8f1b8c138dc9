"""The examples, steps and disk space of fine-tuning, without downloading a dataset."""

import copy
import math
from collections import Counter
from typing import NamedTuple

from ..config.finetuning_schema import GlueSettings
from ..config.schema import Settings
from ..corpus.estimates import TEXT_BYTES_PER_TOKEN
from ..storage.hub import is_hub_name
from ..storage.run_directory import RunDirectory
from ..tasks import protocols
from ..tasks.glue import GLUE_TASKS
from .data import TaskData, load_tasks, needs_transfer
from .jobs import list_pending_jobs
from .sources import is_hub_dataset
from .task_types.base import DEFAULT_MAX_LENGTH

TASK_RESULT_BYTES = 2 * 10**6  # an upper bound, with test predictions
GLUE_TOKENS_PER_EXAMPLE = 35
SAMPLE_EXAMPLE_COUNT = 1000
# A fine-tuning batch does not fill a large GPU, where a step takes about this long however few tokens it has.
MIN_STEP_SECONDS = 0.005


class TaskSize(NamedTuple):
    source: str
    example_count: int
    tokens_per_example: float


def measure_tasks(settings: Settings) -> dict[str, TaskSize]:
    """Return each task's training split by task name. A Hub dataset other than GLUE is left out."""
    glue = settings.glue
    sizes = {}
    local_settings = copy.copy(settings)
    local_settings.glue.tasks = [] if is_hub_name(glue.source) else glue.tasks
    if is_hub_name(glue.source):
        for name in [*glue.tasks, *[protocols.TRANSFER_SOURCE_JOB[0]] * needs_transfer(glue)]:
            example_count = min(GLUE_TASKS[name].split_sizes["train"], glue.max_train_rows or 10**9)
            sizes[name] = TaskSize(glue.source, example_count, min(GLUE_TOKENS_PER_EXAMPLE, glue.max_length))
    if is_hub_dataset(settings.task.train_file or ""):
        local_settings.task.train_file = local_settings.task.validation_file = None
    if local_settings.glue.tasks or local_settings.task.train_file:
        sizes |= {data.task.name: _measure_task(data, settings) for data in load_tasks(local_settings)}
    return sizes


def _measure_task(data: TaskData, settings: Settings) -> TaskSize:
    source = settings.glue.source if data.task.name in GLUE_TASKS else str(settings.task.train_file)
    if (examples := data.splits.get("train")) is None:
        return TaskSize(source, 0, 0)
    sample = examples.texts[:: math.ceil(len(examples) / SAMPLE_EXAMPLE_COUNT)]
    max_length = data.max_length or DEFAULT_MAX_LENGTH
    token_counts = [min(sum(map(len, texts)) / TEXT_BYTES_PER_TOKEN, max_length) for texts in sample]
    return TaskSize(source, len(examples), sum(token_counts) / len(sample))


def estimate_finetuning_seconds(
    settings: Settings, run: RunDirectory, sizes: dict[str, TaskSize], tokens_per_second: float, world_size: int
) -> float:
    """Estimate the jobs that have no result yet, from the pretraining speed of all ranks."""
    glue = settings.glue
    seconds = 0.0
    job_counts = Counter(name for name, _ in list_pending_jobs(run, settings))
    if needs_transfer(glue) and job_counts.keys() & protocols.TRANSFER_TASKS:
        job_counts.setdefault(protocols.TRANSFER_SOURCE_JOB[0], 1)
    for name in job_counts.keys() & sizes.keys():
        _, example_count, tokens_per_example = sizes[name]
        min_seconds = MIN_STEP_SECONDS / glue.batch_size / world_size
        seconds_per_example = max(tokens_per_example / tokens_per_second, min_seconds)
        seconds += _count_trained_examples(name, example_count, job_counts[name], glue) * seconds_per_example
    return seconds


def _count_trained_examples(name: str, example_count: int, job_count: int, glue: GlueSettings) -> float:
    if glue.protocol != "tuned":
        return job_count * glue.epochs * example_count
    epoch_choices = glue.search_epochs or protocols.EPOCH_CHOICES.get(name, protocols.DEFAULT_EPOCH_CHOICES)
    rate_count = len(glue.search_lrs or protocols.LEARNING_RATE_FACTORS)
    search_epochs = rate_count * sum(epoch_choices) if rate_count * len(epoch_choices) > 1 else 0
    search_example_count = min(example_count, protocols.MAX_SEARCH_EXAMPLES) * (1 - protocols.HELD_OUT_FRACTION)
    return search_epochs * search_example_count + job_count * max(epoch_choices) * example_count


def estimate_finetuning_bytes(settings: Settings, run: RunDirectory, model_bytes: int) -> int:
    if not (job_count := len(list_pending_jobs(run, settings))):
        return 0
    model_count = settings.glue.keep * job_count + needs_transfer(settings.glue)
    return job_count * TASK_RESULT_BYTES + model_count * model_bytes
