"""Loading the masked LM of another project, such as BERT, for `init=`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoConfig, AutoModelForMaskedLM, AutoTokenizer, PreTrainedModel
from transformers.utils import logging as transformers_logging

from ..config.loading import resolve_settings
from ..config.reference import format_value
from ..config.schema import Settings, flatten_settings
from ..errors import UserError
from ..storage.hub import translate_hub_errors
from ..storage.init_models import INIT_REMEDY, resolve_init


@contextmanager
def _translate_errors(key: str, location: str) -> Iterator[None]:
    """Also silence transformers' loading reports, which this module checks itself."""
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    try:
        with translate_hub_errors(key, location, f"{INIT_REMEDY} Custom code requires trust_remote_code=true."):
            yield
    finally:
        transformers_logging.set_verbosity(verbosity)


def build_model(settings: Settings) -> PreTrainedModel:
    """Return the architecture with random weights, without downloading the trained ones."""
    location = resolve_init(str(settings.init)).location
    with _translate_errors("init", location):
        config = AutoConfig.from_pretrained(location, trust_remote_code=settings.trust_remote_code)
        has_own_class = "AutoModelForMaskedLM" in getattr(config, "auto_map", {})
        if not (has_own_class or type(config) in MODEL_FOR_MASKED_LM_MAPPING) or getattr(config, "is_decoder", False):
            raise UserError(f"init={settings.init} is a {config.model_type} model, not a masked LM. {INIT_REMEDY}")
        return AutoModelForMaskedLM.from_config(
            config, dtype=torch.float32, trust_remote_code=settings.trust_remote_code
        )


def load_model(location: str, key: str, trust_remote_code: bool) -> PreTrainedModel:
    """`key` is the setting that selected the model."""
    with _translate_errors(key, location):
        model, loading_info = AutoModelForMaskedLM.from_pretrained(
            location, dtype=torch.float32, trust_remote_code=trust_remote_code, output_loading_info=True
        )
    if missing_keys := sorted(key for key in loading_info["missing_keys"] if "pooler" not in key):
        raise UserError(
            f"{key}={location} lacks {len(missing_keys)} weight(s) of {type(model).__name__}, such as "
            f"{missing_keys[0]}. If it is a fine-tuned model, pass the pretrained one that it started from."
        )
    return model


def load_tokenizer(settings: Settings) -> Any:
    location = resolve_init(str(settings.init)).location
    with _translate_errors("init", location):
        tokenizer = AutoTokenizer.from_pretrained(location, trust_remote_code=settings.trust_remote_code)
    if tokenizer.mask_token_id is None or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"init={settings.init} has no tokenizer with a vocabulary and a mask token. Add its files.")
    return tokenizer


def get_max_length(model: PreTrainedModel) -> int | None:
    """Return the longest input, with its special tokens. RoBERTa's positions start after its padding index."""
    if not (position_count := getattr(model.config, "max_position_embeddings", None)):
        return None
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding_index = table.padding_idx if isinstance(table, nn.Embedding) else None
    return int(position_count if padding_index is None else position_count - padding_index - 1)


def validate_model(settings: Settings, model: PreTrainedModel) -> None:
    """Check that the settings keep the architecture and the tokenizer of `model`, which may be on the meta device."""
    values = flatten_settings(settings)
    expected = flatten_settings(resolve_settings({"init": settings.init}))
    for key, value in values.items():
        if key.startswith(("model.", "data.tokenizer")) and value != expected.get(key):
            raise UserError(f"init={settings.init} has its own {key}. Remove {key}={format_value(value)}.")
    if settings.train.detection_weight:
        raise UserError(f"train.detection_weight must be 0 with init={settings.init}, which is a third-party model.")
    if (max_length := get_max_length(model)) and settings.data.row_length > max_length:
        raise UserError(f"init={settings.init} takes {max_length} tokens. Set data.row_length={max_length} or less.")
    if (token_count := len(load_tokenizer(settings))) > model.config.vocab_size:
        raise UserError(
            f"init={settings.init} has {token_count} tokens in its tokenizer, but embeddings for "
            f"{model.config.vocab_size}. Call resize_token_embeddings, and save it again."
        )
    # Weights are otherwise downloaded after the corpus is prepared. Those saved from another class may lack the head.
    if not any(name.endswith(("MaskedLM", "PreTraining")) for name in model.config.architectures or ["MaskedLM"]):
        load_model(resolve_init(str(settings.init)).location, "init", settings.trust_remote_code)
