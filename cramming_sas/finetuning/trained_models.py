"""Opening a fine-tuned model, whether kept, exported or on the Hub."""

from pathlib import Path
from typing import Any, NamedTuple

from ..config.schema import Settings
from ..deployment.onnx_model import ONNX_CONFIG_KEY, ONNX_FILE, OnnxModel
from ..errors import UserError
from ..storage.model_sources import ModelSource, resolve_model
from ..storage.run_directory import RunDirectory
from .loading import ModelLoader
from .models import build_task_tokenizer
from .task_types import FINETUNING_CONFIG_KEY, TASK_TYPES, find_model_type
from .task_types.base import TaskType
from .tokenization import TaskTokenizer


class TrainedModel(NamedTuple):
    task_type: TaskType
    model: Any
    tokenizer: TaskTokenizer
    text_columns: list[str] | None  # that it was trained on, if it records them


def load_trained_model(
    settings: Settings, source: ModelSource | None = None, default_type: type[TaskType] | None = None
) -> TrainedModel:
    """`task.type` and `task.max_length` override those of the model. `default_type` applies to one without a head."""
    source = source or resolve_model(settings.checkpoint)
    loader = ModelLoader(str(settings.checkpoint), source, settings.trust_remote_code)
    is_run = source.run or RunDirectory(source.path).glue_directory.exists()
    if (
        type_class := TASK_TYPES.get(settings.task.type)
        or (None if is_run else find_model_type(loader))
        or default_type
    ):
        if source.pending_checkpoint:
            raise UserError(
                f"{loader.name} is a training checkpoint. Convert it to a model with `cramming-sas export`."
            )
        config = loader.load_config()
        task_type = type_class.from_model(loader, config)
        model, new_keys = _load_graph(loader, config, task_type) or task_type.load_model(loader, config)
        if not new_keys:
            record = getattr(config, FINETUNING_CONFIG_KEY, {})
            max_length = settings.task.max_length or record.get("max_length")
            max_length = max_length or type_class.get_default_max_length(loader)
            tokenizer = build_task_tokenizer(loader, loader.load_tokenizer(), max_length, "task.max_length")
            return TrainedModel(task_type, model, tokenizer, record.get("text_columns"))
    kept_paths = sorted(Path(str(settings.checkpoint)).expanduser().glob("glue/*/seed*/config.json"))
    remedy = f"Pass a kept model, such as {kept_paths[0].parent}." if kept_paths else "Fine-tune with glue.keep=true."
    raise UserError(f"checkpoint={settings.checkpoint} has no trained head. {remedy}")


def _load_graph(loader: ModelLoader, config: Any, task_type: TaskType) -> tuple[OnnxModel, set[str]] | None:
    """Return None unless the model is an ONNX export."""
    if (type_name := getattr(config, ONNX_CONFIG_KEY, None)) is None:
        return None
    if type_name != task_type.name:
        raise UserError(f"{loader.name} is an ONNX graph for {type_name}. Export one with task.type={task_type.name}.")
    if (path := loader.find_file(ONNX_FILE)) is None:
        raise UserError(f"{loader.name} lacks {ONNX_FILE}. Export it again.")
    return OnnxModel(path, config), set()
