"""What the types whose head has one output for each label share."""

from typing import Any

from ...config.finetuning_schema import GlueSettings
from ...config.reference import format_value
from ...errors import UserError
from ..loading import ModelLoader
from .base import TaskType


class LabeledHeadType(TaskType):
    """A trained head keeps the order of its outputs, which are matched to the task's labels by name."""

    def configure_model(self, config: Any, loader: ModelLoader, glue: GlueSettings) -> None:
        task = self.task
        if (order := glue.label_order) and not self._match_labels(order):
            expected = ", ".join(task.labels) or "none, as it is a regression"
            raise UserError(f"glue.label_order={format_value(order)} must list the labels of {task.title}: {expected}.")
        names = self._match_labels(order or list_head_labels(config)) or self.list_output_names()
        config.id2label = dict(enumerate(names))
        config.label2id = {name: index for index, name in enumerate(names)}

    def list_output_names(self) -> list[str]:
        return list(self.task.labels)

    def check_trained_head(self, loader: ModelLoader, glue: GlueSettings) -> None:
        task = self.task
        head_labels = list_head_labels(loader.load_config())
        if task.labels and not self._match_labels(glue.label_order or head_labels):
            raise UserError(
                f"The outputs of {loader.name} are named {', '.join(head_labels)}, so their meaning for {task.title} "
                f"is unknown. Set glue.label_order={format_value(list(task.labels))}, reordered to match those outputs."
            )

    def get_output_indices(self, model: Any) -> list[int]:
        """Return the index of the output of each of `task.labels`."""
        head_labels = list_head_labels(model.config)
        if head_labels == list(self.task.labels):  # a head may repeat a name
            return list(range(len(head_labels)))
        return list(map(head_labels.index, self.task.labels))

    def _match_labels(self, names: list[str]) -> list[str] | None:
        """Return the task's labels in the order of `names`, or None if they are not the same labels."""
        labels = self.task.labels
        by_lowercase = {label.lower(): label for label in labels}
        matches = [name if name in labels else by_lowercase.get(name.lower().replace(" ", "_"), "") for name in names]
        return matches if sorted(matches) == sorted(labels) else None


def list_head_labels(config: Any) -> list[str]:
    return [str(name) for _, name in sorted(config.id2label.items())]
