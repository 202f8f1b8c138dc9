"""Merging the user's values with the presets and the defaults that they select."""

from pathlib import Path

from ..errors import UserError
from ..storage.documents import RUN_CONFIG
from ..storage.schemas import JsonObject
from .blocks import BlockPreset, is_block_source, resolve_block
from .finetuning_schema import TASK_DATA_KEYS
from .model_values import read_checkpoint_settings, read_init_settings
from .presets import (
    PRESET_KEYS,
    PRESET_SEQUENCE_LENGTH,
    PRESET_SUFFIXES,
    PresetFile,
    list_presets,
    load_preset,
    read_preset_file,
    read_settings_file,
    select_section,
)
from .reference import describe_schema, format_value
from .schema import Settings
from .validation import build_settings

SELECTING_KEYS = (*PRESET_KEYS.values(), "block_source", "size_source", "data.row_length")
TASK_KEYS = *TASK_DATA_KEYS, "tasks"  # each replaces GLUE


def normalize_overrides(overrides: JsonObject) -> JsonObject:
    """Expand `data` to `data.preset`, and replace the path in `config` with the file's values."""
    values = {"data.preset" if key == "data" else key: value for key, value in overrides.items()}
    if isinstance(path := values.get("config"), str | Path):
        values["config"] = read_settings_file(Path(path).expanduser())
    return values


def collect_explicit_values(overrides: JsonObject, reduce_stored: bool = False) -> JsonObject:
    """Merge `config` and the other overrides.

    A run's config.yaml lists every setting, and would mask a preset that `overrides` selects. So in that case, or with
    `reduce_stored`, only its values that differ from its own presets are kept.
    """
    values = normalize_overrides(overrides)
    file_values = normalize_overrides(values.pop("config", None) or {})
    if file_values.get("format") == RUN_CONFIG.name:
        del file_values["format"]
        if reduce_stored or any(str(values[k]) != str(file_values.get(k)) for k in SELECTING_KEYS if k in values):
            init_block = read_init_settings(init)[1] if (init := file_values.get("init")) else None
            file_values = list_nondefault_values(file_values, _resolve_selected_block(file_values, init_block))
        if any(map(values.get, TASK_KEYS)) and file_values.get("glue.tasks") == describe_schema()["glue.tasks"].default:
            del file_values["glue.tasks"]
    return file_values | values


def resolve_values(overrides: JsonObject) -> Settings:
    """Merge the user's values, by dotted key, over the presets that they select, and validate the result."""
    values = collect_explicit_values(overrides)
    if "glue.max_length" in values:
        values.setdefault("task.max_length", values["glue.max_length"])
    if "data.source" in values:
        values.setdefault("data.preset", "text")
    init_block = None
    if values.get("init"):
        init_values, init_block = read_init_settings(str(values["init"]))
        values = init_values | values
    elif values.get("checkpoint"):
        values = read_checkpoint_settings(str(values["checkpoint"])) | values
    block = _resolve_selected_block(values, init_block)
    for name in block.lineage:
        values |= select_section(values, f"per_block.{name}.")
    values = {key: value for key, value in values.items() if not key.startswith("per_block.")}
    merged = load_presets(values, block) | values | {"block": block.lineage[-1], "block_source": block.source}
    size_file = read_size_file(merged)
    merged |= {"size": size_file.names[-1], "size_source": size_file.source} if size_file else {"size_source": None}
    if merged["model.block"] != block.values["model.block"]:
        raise UserError(
            f"block={merged['block']} requires model.block={block.values['model.block']}, got {merged['model.block']}, "
            "perhaps from config= or init=. Select the block with block= alone."
        )
    return build_settings(merged | {"model.code_hash": block.values.get("model.code_hash")})


def list_nondefault_values(stored: JsonObject, block: BlockPreset) -> JsonObject:
    """Return the values of a run's config.yaml that select its presets, or that differ from them."""
    defaults = {key: info.default for key, info in describe_schema().items()} | load_presets(stored, block)
    keys = [k for k, v in stored.items() if v != defaults.get(k) and format_value(v) != format_value(defaults.get(k))]
    kept_keys = {*keys, *PRESET_KEYS.values()} - {"model.block", "model.code_hash"}
    return {key: value for key, value in stored.items() if key in kept_keys}


def _resolve_selected_block(values: JsonObject, init_block: BlockPreset | None = None) -> BlockPreset:
    name = str(values.get("block", describe_schema()["block"].default))
    source = values.get("block_source")
    is_custom_name = not is_block_source(name) and name not in list_presets("block")
    if source and is_custom_name and (block := resolve_block(source)).lineage[-1] == name:
        return block
    if is_custom_name and init_block and init_block.lineage[-1] == name:
        return init_block
    return resolve_block(name)


def read_size_file(values: JsonObject) -> PresetFile | None:
    """`size` is the file's path or, once resolved, its stem, with the path in `size_source`."""
    size = str(values.get("size"))
    source = str(values.get("size_source") or "")
    if not size.endswith(PRESET_SUFFIXES) and not (source and Path(source).stem == size):
        return None
    file = read_preset_file("size", size if size.endswith(PRESET_SUFFIXES) else source)
    return file._replace(base=file.base or describe_schema()["size"].default)


def load_presets(values: JsonObject, block: BlockPreset) -> JsonObject:
    """Merge the built-in presets that `values` select, then the user's size file and block file."""
    defaults = {key: info.default for key, info in describe_schema().items()}
    size_file = read_size_file(block.final_values | values)
    file_values = (size_file.values if size_file else {}) | block.final_values
    selected = defaults | file_values | values | ({"size": size_file.base} if size_file else {})
    prefixes = *(f"per_block.{name}." for name in block.lineage), f"per_size.{selected['size']}."
    merged = dict(block.values)
    for group, key in PRESET_KEYS.items():
        if group != "block":
            merged |= load_preset(group, str(selected[key]), *prefixes)
    length = str((defaults | merged | file_values | values)["data.row_length"])
    if length.isdecimal() and int(length) > PRESET_SEQUENCE_LENGTH:
        for key in "train.batch_size", "train.batch_step":  # keep the tokens per batch
            merged[key] = max(round(merged.get(key, defaults[key]) * PRESET_SEQUENCE_LENGTH / int(length)), 1)
        merged["glue.max_length"] = int(length)
    if any(selected[key] for key in TASK_KEYS):
        merged["glue.tasks"] = []
    return merged | file_values
