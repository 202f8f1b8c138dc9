"""Checking settings against the schema and against one another. No check reads data or uses the network."""

import re
from typing import NamedTuple

from pydantic import ValidationError

from ..errors import UserError, make_unknown_name_error
from ..storage.schemas import JsonObject
from .blocks import is_block_source
from .lists import parse_list
from .presets import load_preset
from .reference import describe_schema, format_value
from .resolution import collect_explicit_values, merge_presets, read_config_argument
from .schema import Settings, flatten_settings
from .units import parse_amount, parse_token_count

MIN_BPE_VOCAB_SIZE = 256 + 5  # the bytes and the special tokens


class Provenance(NamedTuple):
    overrides: JsonObject
    resolved_values: JsonObject  # a value that differs from these has been assigned since


def resolve_settings(overrides: JsonObject) -> Settings:
    overrides = read_config_argument(overrides)
    settings = build_settings(merge_presets(collect_explicit_values(overrides)))
    vars(settings)["provenance"] = Provenance(overrides, flatten_settings(settings))
    return settings


def validate_settings(settings: Settings) -> None:
    """Validate the values that have been assigned, and apply the presets that they select."""
    update_settings(settings, {})


def update_settings(settings: Settings, changes: JsonObject) -> None:
    """Resolve `settings` again in place, with `changes` and every assigned value as further overrides."""
    provenance = vars(settings)["provenance"]
    overrides, resolved_values = provenance or Provenance({}, flatten_settings(Settings()))
    assigned = {key: value for key, value in flatten_settings(settings).items() if value != resolved_values[key]}
    if assigned or changes or not provenance or settings.block_source:  # a custom block's file may have changed
        vars(settings).update(vars(resolve_settings(overrides | assigned | changes)))


def build_settings(values: JsonObject) -> Settings:
    """Convert values by dotted key to their declared types, and validate them."""
    schema = describe_schema()
    nested: JsonObject = {}
    for key, value in values.items():
        if key.startswith("sweep."):
            raise UserError(f"{key}= is for the compare command. Use that, or set one {key.removeprefix('sweep.')}=.")
        if key not in schema:
            raise make_unknown_name_error("setting", key, [*schema, "data", "config"])
        if schema[key].is_list and not isinstance(value, list | None):
            value = parse_list(value)
            value = value if schema[key].is_text else [word for item in value for word in str(item).split()]
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    try:
        settings = Settings(**nested)
    except ValidationError as error:
        raise _translate_error(error, values) from None
    _check_constraints(settings)
    for section in settings.model, settings.data, settings.train, settings.glue, settings.task:
        section.validate()
    return settings


def _translate_error(error: ValidationError, values: JsonObject) -> UserError:
    details = error.errors()[0]
    key = ".".join(part for part in details["loc"] if isinstance(part, str))
    info, override = describe_schema()[key], f"{key}={format_value(values[key])}"
    if details["type"] == "literal_error":
        return make_unknown_name_error(key, format_value(details["input"]), info.choices)
    if details["type"] in ("greater_than_equal", "less_than_equal", "finite_number"):
        return UserError(f"{override} is out of range: expected {info.bounds}.")
    if details["type"] == "value_error":
        return UserError(f"{override} {details['ctx']['error']}.")
    return UserError(f"{override} is not valid: {details['msg']}.")


def _check_constraints(settings: Settings) -> None:
    for block in settings.blocks:
        if not is_block_source(block):
            load_preset("block", block)
    if settings.data.vocabulary == "bpe" and (settings.data.ascii or settings.model.vocab_size < MIN_BPE_VOCAB_SIZE):
        raise UserError(f"data.vocabulary=bpe requires data.ascii=false and model.vocab_size >= {MIN_BPE_VOCAB_SIZE}.")
    if settings.model.causal and (weight := settings.train.detection_weight):
        raise UserError(f"train.detection_weight must be 0 when model.causal=true, got {weight:g}.")
    parse_amount(settings.budget, "budget")
    parse_amount(settings.save_every, "save_every")
    if settings.data.tokens is not None:
        parse_token_count(settings.data.tokens, "data.tokens")
    if not re.fullmatch(r"auto|[1-9]\d{0,5}", settings.micro_batch):
        raise UserError(f"micro_batch={settings.micro_batch} must be auto or a positive number of sequences.")
