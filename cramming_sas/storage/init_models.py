"""Resolving `init=`, the model whose pretraining a run continues, without importing torch."""

import functools
import json
from pathlib import Path
from typing import NamedTuple

from ..errors import UserError
from .hub import is_hub_name, translate_hub_errors
from .model_sources import MODEL_TYPES, count_all_tokens, resolve_local_model
from .result_schemas import RunOrigin
from .schemas import JsonObject

INIT_REMEDY = "Pass a finished run, or the directory or Hub name (owner/model) of a masked LM."


class InitModel(NamedTuple):
    location: str  # a model directory, or the Hub name of a third-party model
    config: JsonObject  # its config.json
    origin: RunOrigin

    @property
    def is_third_party(self) -> bool:
        return self.config["model_type"] not in MODEL_TYPES


def resolve_init(init: str) -> InitModel:
    """Of a third-party model on the Hub, this downloads only config.json."""
    if is_hub_name(init):
        location, config = _fetch_hub_model(init)
        return InitModel(location, config, RunOrigin(name=init, tokens=config.get("trained_tokens")))
    if not Path(init).expanduser().is_dir():
        raise UserError(f"init={init} is not a directory. {INIT_REMEDY}")
    source = resolve_local_model(init, "init")
    config = read_any_model_config(source.path)
    tokens = count_all_tokens(source.summary) if source.summary else config.get("trained_tokens")
    name = (source.run.path if source.run else source.path).resolve().name
    return InitModel(str(source.path), config, RunOrigin(name=name, tokens=tokens))


@functools.cache  # settings are resolved again on each assignment
def _fetch_hub_model(name: str) -> tuple[str, JsonObject]:
    from huggingface_hub import hf_hub_download, snapshot_download

    with translate_hub_errors("init", name, INIT_REMEDY):
        config = read_any_model_config(Path(hf_hub_download(name, "config.json")).parent)
        return snapshot_download(name) if config["model_type"] in MODEL_TYPES else name, config


def read_any_model_config(directory: Path) -> JsonObject:
    """Read the config.json of one of our models, or of a third-party model."""
    try:
        config = json.loads((directory / "config.json").read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{directory} is not a model directory: {error}") from None
    if not (isinstance(config, dict) and isinstance(config.get("model_type"), str)):
        raise UserError(f"{directory / 'config.json'} has no model_type, so transformers cannot load the model.")
    return config
