"""Loading the tokenizer, config and weights of a model directory or a Hub model."""

import copy
import functools
import sys
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedModel
from transformers.utils import cached_file
from transformers.utils import logging as transformers_logging

from .. import model as sas_models
from ..deployment.onnx_model import ONNX_CONFIG_KEY
from ..errors import UserError
from ..model import SasConfig
from ..model.configuration import MODEL_CLASSES
from ..runtime.custom_code import load_custom_block
from ..storage.hub import translate_hub_errors
from ..storage.model_sources import MODEL_TYPES, ModelSource


def translate_load_errors(checkpoint: str) -> AbstractContextManager[None]:
    remedy = "Pass a run directory, a model directory or a Hub model. Custom code requires trust_remote_code=true."
    return translate_hub_errors("checkpoint", checkpoint, remedy)


class ModelLoader:
    """Our models load into the installed classes, whichever version of them a directory has a copy of."""

    def __init__(self, name: str, source: ModelSource, trust_remote_code: bool) -> None:
        self.name = name
        self.source = source
        self.trust_remote_code = trust_remote_code

    def load_config(self) -> Any:
        """Return a copy that the caller may change."""
        return copy.deepcopy(self._config)

    @functools.cached_property
    def _config(self) -> Any:
        """Read once, because each read of a Hub model's config makes requests."""
        path = str(self.source.config_directory)
        with translate_load_errors(self.name):
            if PreTrainedConfig.get_config_dict(path)[0].get("model_type") not in MODEL_TYPES:
                return AutoConfig.from_pretrained(path, trust_remote_code=self.trust_remote_code)
            config = SasConfig.from_pretrained(path)
            load_custom_block(config, self.trust_remote_code)
            return config

    def load_tokenizer(self) -> Any:
        config = self.load_config()
        path = str(self.source.config_directory)
        with translate_load_errors(self.name):
            tokenizer = AutoTokenizer.from_pretrained(path, config=config, trust_remote_code=self.trust_remote_code)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token  # a decoder may have none
        if tokenizer.pad_token_id is None or len(tokenizer) <= len(tokenizer.all_special_ids):
            raise UserError(f"checkpoint={self.name} has no tokenizer with a vocabulary and a padding token.")
        return tokenizer

    @functools.cached_property
    def max_length(self) -> int | None:
        """The longest sequence that the model accepts. Ours accept any."""
        if isinstance(config := self.load_config(), SasConfig):
            return None
        length = getattr(config, "max_position_embeddings", None) or sys.maxsize
        # RoBERTa's position table has two rows more than it can use, and only its tokenizer has the limit.
        return length - 2 if self.load_tokenizer().model_max_length == length - 2 else length

    def limit_length(self, length: int) -> int:
        """Return `length`, lowered to the model's limit or raised to the length that one of ours was pretrained on."""
        if self.max_length is None:
            return max(length, self.load_config().max_position_embeddings)
        return min(length, self.max_length)

    def has_architecture(self, suffix: str) -> bool:
        """Return whether the model was saved from a class whose name ends in `suffix`."""
        return any(name.endswith(suffix) for name in self.load_config().architectures or [])

    def find_file(self, name: str) -> Path | None:
        """Return the local path of one of the model's files, which is downloaded if the model is on the Hub."""
        with translate_load_errors(self.name):
            path = cached_file(str(self.source.config_directory), name, _raise_exceptions_for_missing_entries=False)
        return Path(path) if path else None

    def load_model(self, config: Any, auto_class: str) -> tuple[PreTrainedModel, set[str]]:
        """Return the model of transformers' `auto_class`, and the keys of its newly initialized weights."""
        if hasattr(config, ONNX_CONFIG_KEY):
            raise UserError(f"{self.name} is an ONNX graph, which only predict runs. Pass the model that it came from.")
        # transformers would print its loading report for every seed. The report is checked below.
        verbosity = transformers_logging.get_verbosity()
        transformers_logging.set_verbosity_error()
        transformers_logging.disable_progress_bar()
        if is_sas_model := isinstance(config, SasConfig):
            model_class = getattr(sas_models, MODEL_CLASSES[auto_class])
        else:
            model_class = getattr(transformers, auto_class)
        try:
            with translate_load_errors(self.name):
                model, loading_info = model_class.from_pretrained(
                    str(self.source.path),
                    config=config,
                    dtype=torch.float32,
                    attn_implementation=None if torch.cuda.is_available() else "eager",  # see `compute_attention`
                    ignore_mismatched_sizes=True,
                    output_loading_info=True,
                    **({} if is_sas_model else {"trust_remote_code": self.trust_remote_code}),
                )
        finally:
            transformers_logging.set_verbosity(verbosity)
        new_keys = {*loading_info["missing_keys"], *(key for key, *_ in loading_info["mismatched_keys"])}
        prefix = "" if model.base_model is model else model.base_model_prefix + "."
        if missing := sorted(key for key in new_keys if key.startswith(prefix) and "pooler" not in key):
            raise UserError(f"{self.name} lacks {len(missing)} encoder weight(s), such as {missing[0]}. Re-export it.")
        return model, new_keys
