"""Building a task's model from a run, a model directory or an encoder on the Hub, and keeping it."""

import copy
import hashlib
from pathlib import Path
from typing import Any, Self

from transformers import PreTrainedModel

from ..config.finetuning_schema import GlueSettings
from ..config.schema import Settings
from ..errors import UserError
from ..storage.files import remove_atomically, write_atomically
from ..storage.model_sources import ModelSource, resolve_model, save_snapshot
from ..storage.result_schemas import TaskResult
from .batching import TokenizedSplit
from .data import TaskData
from .loading import ModelLoader
from .task_types import FINETUNING_CONFIG_KEY
from .task_types.base import TaskType
from .tokenization import TaskTokenizer


def build_task_tokenizer(loader: ModelLoader, tokenizer: Any, max_length: int, key: str) -> TaskTokenizer:
    """`key` is the setting that `max_length` is from."""
    if loader.max_length and max_length > loader.max_length:
        raise UserError(f"{loader.name} accepts at most {loader.max_length} tokens. Set {key}={loader.max_length}.")
    return TaskTokenizer(tokenizer, max_length)


class ModelFactory:
    def __init__(self, settings: Settings, source: ModelSource | None = None) -> None:
        self.source = source or save_snapshot(resolve_model(settings.checkpoint))
        self.name = str(settings.checkpoint)
        self.loader = ModelLoader(self.name, self.source, settings.trust_remote_code)
        self.tokenizer = self.loader.load_tokenizer()

    def start_from(self, directory: Path) -> Self:
        """Return a factory for a model that this one has fine-tuned and saved."""
        factory = copy.copy(self)
        factory.loader = ModelLoader(str(directory), ModelSource(directory), self.loader.trust_remote_code)
        return factory

    def fingerprint_encoder(self) -> tuple[str, int]:
        """Return a hash of the pretrained encoder's weights, and their count. Neither depends on the task."""
        model, new_keys = self.loader.load_model(self.loader.load_config(), "AutoModelForSequenceClassification")
        digest = hashlib.sha256()
        parameter_count = 0
        for name, parameter in model.named_parameters():
            if name not in new_keys and name.startswith(model.base_model_prefix + "."):
                digest.update(parameter.detach().contiguous().numpy().data)
                parameter_count += parameter.numel()
        return digest.hexdigest()[:16], parameter_count

    def build_tokenizer(self, data: TaskData) -> TaskTokenizer:
        max_length = data.max_length or data.task_type.get_default_max_length(self.loader)
        return build_task_tokenizer(self.loader, self.tokenizer, max_length, data.max_length_key)

    def tokenize_task(self, data: TaskData) -> dict[str, TokenizedSplit]:
        tokenizer = self.build_tokenizer(data)
        return {name: data.task_type.tokenize_split(examples, tokenizer) for name, examples in data.splits.items()}

    def is_equivalent_length(self, data: TaskData, max_length: int) -> bool:
        """Return whether the limit `max_length` gives the same sequences as the task's own."""
        if (own_length := self.build_tokenizer(data).max_length) == max_length:
            return True
        longest = max(split.sequences.lengths.max(initial=0) for split in self.tokenize_task(data).values())
        return bool(longest < own_length and longest <= max_length)

    def build_config(self, task_type: TaskType, glue: GlueSettings) -> Any:
        config = self.loader.load_config()
        for key, value in config.to_dict().items():
            if "dropout" in key and type(value) in (int, float):
                setattr(config, key, glue.dropout)
        task_type.configure_model(config, self.loader, glue)
        return config

    def build_model(self, task_type: TaskType, glue: GlueSettings) -> PreTrainedModel:
        """Load the pretrained weights. A new head is initialized from torch's global RNG."""
        model, new_keys = task_type.load_model(self.loader, self.build_config(task_type, glue))
        if not glue.epochs:
            if new_keys:
                raise UserError(
                    f"Scoring without training needs a trained head, and {self.name} has none for "
                    f"{task_type.task.title}. Fine-tune it with glue.keep=true, and pass the kept model."
                )
            task_type.check_trained_head(self.loader, glue)
        return model

    def save_model(self, model: PreTrainedModel, data: TaskData, result: TaskResult, directory: Path) -> None:
        tokenizer = self.build_tokenizer(data)
        record = {
            "text_columns": [names[0] for names in data.task.text_columns],
            "max_length": tokenizer.max_length,
            "type": data.task.type,
            "task": data.task.name,
            "metrics": result["metrics"],
        }
        setattr(model.config, FINETUNING_CONFIG_KEY, record)
        model.should_save_on_this_rank = lambda _: True  # transformers assumes that all ranks hold the same model
        remove_atomically(directory)  # exists if a process was killed before it stored the result
        with write_atomically(directory) as temporary_directory:
            model.save_pretrained(temporary_directory)
            self.tokenizer.save_pretrained(temporary_directory)
            data.task_type.save_extra_files(model, tokenizer, temporary_directory)
