"""What `glue.protocol=tuned` does for each task. docs/glue.md compares it with the published protocols."""

import dataclasses

from .task import Task

LEARNING_RATE_FACTORS = 0.1, 0.2, 0.5, 1.0  # of glue.lr
DEFAULT_EPOCH_CHOICES = 5, 10
EPOCH_CHOICES = {"mnli": (3,), "sst2": (3,), "qqp": (5,), "qnli": (2, 5), "rte": (2, 3)}
# These tasks start from the model of one MNLI job.
TRANSFER_TASKS = "rte", "mrpc", "stsb"
TRANSFER_SOURCE_JOB = "mnli", 0
HELD_OUT_FRACTION = 0.1
MAX_SEARCH_EXAMPLES = 100_000
SEARCH_SEED = 0
_REPORTED_METRICS = {"qqp": "accuracy", "mrpc": "accuracy", "stsb": "spearmanr"}


def apply_protocol(task: Task, protocol: str) -> Task:
    """Return `task` with the protocol's reported metric first."""
    if protocol != "tuned" or task.name not in _REPORTED_METRICS:
        return task
    return dataclasses.replace(task, metrics=tuple(sorted(task.metrics, key=_REPORTED_METRICS[task.name].__ne__)))
