"""The `evaluate` command."""

import re
from pathlib import Path

from ..config.schema import Settings
from ..config.validation import validate_settings
from ..errors import UserError
from ..finetuning.loading import ModelLoader
from ..finetuning.task_types import FINETUNING_CONFIG_KEY, find_model_type
from ..storage.model_sources import resolve_model
from .finetune import finetune


def evaluate(settings: Settings) -> Path:
    """Score `settings.checkpoint` on each task without training, as seed 0. Return the results directory."""
    settings = validate_settings(settings)
    if settings.glue.protocol != "cramming":
        raise UserError(f"evaluate trains nothing, so glue.protocol={settings.glue.protocol} does not apply.")
    settings.glue.epochs = 0
    settings.glue.seeds = [0]
    settings.glue.keep = False
    if settings.task.has_data and not settings.tasks:
        _adopt_model_task(settings)
    return finetune(settings)


def _adopt_model_task(settings: Settings) -> None:
    """A trained model supplies the `task.*` values that are not set: its type, labels, text columns and length."""
    task = settings.task
    loader = ModelLoader(str(settings.checkpoint), resolve_model(settings.checkpoint), settings.trust_remote_code)
    if (type_class := find_model_type(loader)) is None or task.type not in ("auto", type_class.name):
        return
    config = loader.load_config()
    record = getattr(config, FINETUNING_CONFIG_KEY, {})
    labels = settings.glue.label_order or list(dict.fromkeys(type_class.from_model(loader, config).task.labels))
    task.type = type_class.name  # type: ignore[assignment]
    task.max_length = task.max_length or record.get("max_length")
    if not (task.labels or task.label_columns or all(re.fullmatch(r"LABEL_\d+", label) for label in labels)):
        task.labels = labels
    if not task.text_columns and type_class.has_fixed_text_columns:
        task.text_columns = record.get("text_columns")
