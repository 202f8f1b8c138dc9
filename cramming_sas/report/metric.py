"""The quantity by which rows are tested and ranked: the GLUE mean, the loss, or the mean of some tasks."""

from collections.abc import Collection
from typing import NamedTuple

from ..config.lists import parse_list
from ..errors import make_unknown_name_error
from ..tasks.glue import AVERAGED_TASKS
from .flags import ResultFlag
from .results import ModelId
from .rows import Row, compute_mean, list_tasks


class Metric(NamedTuple):
    title: str
    task_names: tuple[str, ...]  # empty for the loss

    @property
    def is_loss(self) -> bool:
        return not self.task_names

    def get_samples(self, row: Row) -> dict[ModelId, list[float]]:
        """Return the values by pretrained model, then by fine-tuning seed. It is empty if one is missing."""
        if not self.is_loss:
            return row.compute_task_means(self.task_names)
        return {} if row.val_loss is None else {key: [run["val_loss"] or 0.0] for key, run in row.runs.items()}

    def list_values(self, row: Row) -> list[float]:
        return [value for model_values in self.get_samples(row).values() for value in model_values]

    def compute_mean(self, row: Row) -> float | None:
        return compute_mean(self.list_values(row))

    def identify_data(self, row: Row) -> object:
        """Two rows' values compare only if this is equal."""
        if self.is_loss:
            return row.corpus
        cells = [row.tasks[name] for name in self.task_names if name in row.tasks]
        return self.get_protocol_name(row), tuple((cell.data_fingerprint, cell.task.metric) for cell in cells)

    def get_protocol_name(self, row: Row) -> str | None:
        """Return None if fine-tuning does not affect the row's value."""
        is_trained = any(row.tasks[name].is_trained for name in self.task_names if name in row.tasks)
        return row.protocol.name if is_trained else None

    def has_constant_predictor(self, row: Row) -> bool:
        return any(ResultFlag.CONSTANT in row.tasks[name].flags for name in self.task_names if name in row.tasks)


GLUE = Metric("GLUE", tuple(task.name for task in AVERAGED_TASKS))
LOSS = Metric("Loss", ())


def select_metric(rows: list[Row], name: str | None) -> Metric:
    """By default take GLUE if a row has its mean, or else the tasks that all scored rows have, or else the loss."""
    titles = {task.name: task.title for task in list_tasks(rows)}
    if name is not None:
        names = parse_metric_name(name, titles)
    elif any(row.glue is not None for row in rows):
        names = GLUE.task_names
    else:
        names = tuple(each for each in titles if all(each in row.tasks for row in rows if row.tasks))
    if names == GLUE.task_names:
        return GLUE
    return Metric(" + ".join(titles[each] for each in names), names) if names else LOSS


def parse_metric_name(name: str, known_tasks: Collection[str]) -> tuple[str, ...]:
    """Return the names of the tasks that the metric averages."""
    for metric in GLUE, LOSS:
        if name.lower() == metric.title.lower():
            return metric.task_names
    for task_name in (task_names := tuple(parse_list(name))):
        if task_name not in known_tasks:
            raise make_unknown_name_error("metric", task_name, ["glue", "loss", *known_tasks])
    return task_names
