"""The task types. To add one, subclass `TaskType`, and list it here and in `TaskTypeName`."""

from contextlib import suppress

from ...errors import UserError
from ...tasks.labels import is_regression
from ..loading import ModelLoader
from ..sources import TaskSource
from .base import TaskType
from .embedding import Embedding
from .minimal_pairs import MinimalPairs
from .multi_label import MultiLabel
from .sequence_classification import Classification, Regression
from .token_classification import TokenClassification

# The config.json key under which a kept model records its task, text columns, maximum length and scores.
FINETUNING_CONFIG_KEY = "finetuning_inputs"

TASK_TYPES: dict[str, type[TaskType]] = {
    type_class.name: type_class
    for type_class in (
        Classification,
        Regression,
        MultiLabel,
        TokenClassification,
        Embedding,
        MinimalPairs,
    )
}


def select_task_type(source: TaskSource) -> type[TaskType]:
    """Resolve `task.type`."""
    settings = source.settings
    if settings.type != "auto":
        return TASK_TYPES[settings.type]
    if settings.label_separator or settings.label_columns:
        return MultiLabel
    try:
        rows = source.labeled_texts[source.split_names[0]]
    except UserError:  # lists of words and lists of spans are neither texts nor labels
        with suppress(UserError):
            if TokenClassification.matches_source(source):
                return TokenClassification
        raise
    if rows.has_lists and max(rows.count_locations) > 1:
        return MultiLabel
    return Regression if not settings.labels and is_regression(rows.label_locations) else Classification


def find_model_type(loader: ModelLoader) -> type[TaskType] | None:
    """Return the type that a model was trained for, or None if it has no head."""
    if name := getattr(loader.load_config(), FINETUNING_CONFIG_KEY, {}).get("type"):
        return TASK_TYPES[name]
    return next((type_class for type_class in TASK_TYPES.values() if type_class.matches_model(loader)), None)
