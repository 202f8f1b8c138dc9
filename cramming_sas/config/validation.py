"""Checking settings against the schema and against one another. No check reads data or uses the network."""

import math
import re
from typing import NamedTuple

from pydantic import ValidationError

from ..errors import UserError, make_unknown_name_error
from ..storage.schemas import JsonObject
from ..tasks.glue import GLUE_TASKS
from .blocks import is_block_source
from .finetuning_schema import GlueSettings, TaskSettings
from .lists import parse_list
from .presets import load_preset
from .reference import describe_schema, format_value
from .resolution import collect_explicit_values, merge_presets, read_config_argument
from .schema import ModelSettings, Settings, flatten_settings
from .units import parse_amount, parse_token_count

MIN_BPE_VOCAB_SIZE = 256 + 5  # the bytes and the special tokens
# The items of these lists may contain spaces. In the others a space separates items.
FREE_TEXT_LISTS = "blocks", "data.source", "glue.label_order", "task.labels", "task.text_columns"
NON_EMPTY_LISTS = (
    "blocks",
    "seeds",
    "glue.seeds",
    "glue.label_order",
    "glue.search_lrs",
    "glue.search_epochs",
    "task.labels",
    "task.text_columns",
)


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
            value = value if key in FREE_TEXT_LISTS else [word for item in value for word in str(item).split()]
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = value
    try:
        settings = Settings(**nested)
    except ValidationError as error:
        raise _translate_error(error, values) from None
    _check_constraints(settings)
    _check_architecture(settings.model)
    _check_task(settings.task)
    _check_protocol(settings.glue)
    return settings


def _translate_error(error: ValidationError, values: JsonObject) -> UserError:
    details = error.errors()[0]
    key = ".".join(part for part in details["loc"] if isinstance(part, str))
    info, override = describe_schema()[key], f"{key}={format_value(values[key])}"
    if details["type"] == "literal_error":
        return make_unknown_name_error(key, format_value(details["input"]), info.choices)
    if details["type"] in ("greater_than_equal", "less_than_equal", "finite_number"):
        return UserError(f"{override} is out of range: expected {info.bounds}.")
    return UserError(f"{override} is not valid: {details['msg']}.")


def _check_constraints(settings: Settings) -> None:
    values = flatten_settings(settings)
    for key in NON_EMPTY_LISTS:
        if values[key] is not None and not 0 < len(values[key]) == len(set(values[key])):
            raise UserError(f"{key}={format_value(values[key])} must have at least one value and no duplicates.")
    if len(settings.glue.tasks) != len(set(settings.glue.tasks)):
        raise UserError(f"glue.tasks={format_value(settings.glue.tasks)} must have no duplicates.")
    for block in settings.blocks:
        if not is_block_source(block):
            load_preset("block", block)
    if settings.data.vocabulary == "bpe" and (settings.data.ascii or settings.model.vocab_size < MIN_BPE_VOCAB_SIZE):
        raise UserError(f"data.vocabulary=bpe requires data.ascii=false and model.vocab_size >= {MIN_BPE_VOCAB_SIZE}.")
    if (decay_start := settings.train.lr_peak_at + settings.train.lr_hold) >= 1:
        raise UserError(f"train.lr_peak_at + train.lr_hold must be below 1 to allow a decay, got {decay_start:g}.")
    if settings.model.causal and (weight := settings.train.detection_weight):
        raise UserError(f"train.detection_weight must be 0 when model.causal=true, got {weight:g}.")
    parse_amount(settings.budget, "budget")
    parse_amount(settings.save_every, "save_every")
    if settings.data.tokens is not None:
        parse_token_count(settings.data.tokens, "data.tokens")
    if not re.fullmatch(r"auto|[1-9]\d{0,5}", settings.micro_batch):
        raise UserError(f"micro_batch={settings.micro_batch} must be auto or a positive number of sequences.")


def _check_architecture(model: ModelSettings) -> None:
    if model.width % model.heads:
        remedy = f"model.heads={math.gcd(model.width, model.heads)} would"
        raise UserError(f"model.heads={model.heads} does not divide model.width={model.width}; {remedy}.")
    if model.causal and model.neighbours:
        raise UserError(f"model.neighbours must be 0 when model.causal=true, got {model.neighbours}.")
    name, divisor = ("model.width / model.heads", model.heads) if model.positions == "rotary" else ("model.width", 1)
    if model.width // divisor % 2:
        raise UserError(f"{name} must be even when model.positions={model.positions}, got {model.width // divisor}.")


def _check_task(task: TaskSettings) -> None:
    if task.name is not None and (task.name.lower() in GLUE_TASKS or not re.fullmatch(r"\w[\w-]{0,63}", task.name)):
        raise UserError(f"task.name={task.name} must have up to 64 letters, digits, _ and -, and not be a GLUE task's.")
    if len(task.text_columns or []) > 2:
        raise UserError(f"task.text_columns={format_value(task.text_columns)} must have one or two columns.")
    if not task.train_file and (task.name or task.validation_file):
        raise UserError("task.name and task.validation_file require task.train_file.")
    if task.labels and task.type == "regression":
        raise UserError("task.labels lists classes, so task.type must not be regression.")


def _check_protocol(glue: GlueSettings) -> None:
    if glue.protocol == "tuned" and glue.epochs != describe_schema()["glue.epochs"].default:
        raise UserError("glue.protocol=tuned chooses each task's epochs. Replace glue.epochs with glue.search_epochs.")
    if glue.protocol != "tuned" and (glue.search_lrs or glue.search_epochs):
        raise UserError("glue.search_lrs and glue.search_epochs require glue.protocol=tuned.")
