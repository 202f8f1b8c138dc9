"""Naming and ordering the table's rows, and listing the settings in which they differ."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from ..config.lists import parse_list
from ..config.schema import BLOCK_OPTION_PREFIX
from ..storage.schemas import JsonObject
from .rows import Row, format_setting_value

BLOCK_TITLES = {
    "pre_ln": "Pre-LN",
    "post_ln": "Post-LN",
    "skipless": "Skipless",
    "parallel": "Parallel",
    "v_skipinit": "V-SkipInit",
    "sas": "SAS",
    "sas_p": "SAS-P",
    "sas_p_no_norm": "SAS-P, no norm",
}
PRESET_PREFIXES = "model.", "train.", "glue.", "data.filter_cutoff"
# The label or another column shows these, or they are hashes.
UNLISTED_KEYS = {
    *("block", "model.block", "model.code_hash", "step", "init", "weights", "data_fingerprint", "data.contents"),
    *("device", "device_count", "backend", "directory", "path", "data.tokens", "glue.protocol"),
}


def label_rows(rows: list[Row]) -> None:
    """Make the labels unique, sort the rows, and set each row's `differing_settings`."""
    by_label = defaultdict(list)
    for row in rows:
        by_label[row.label].append(row)
    for same_label in by_label.values():
        names = _select_distinguishing_keys([row.settings for row in same_label])
        for row in same_label:
            options = [name for name in row.settings if name.startswith(BLOCK_OPTION_PREFIX)]
            row.label_settings = {name: row.settings[name] for name in [*names, *options] if name in row.settings}
    rows.sort(key=_get_sort_key)
    _add_differing_settings(rows)
    for row in rows:
        if suffix := format_settings({k: v for k, v in row.label_settings.items() if v is not None}):
            row.label += f" ({suffix})"


def format_settings(settings: JsonObject) -> str:
    return ", ".join(f"{name}={format_setting_value(value)}" for name, value in settings.items())


def get_source_name(source: Any, is_on_hub: bool) -> str:
    """Drop a local path's directories, since a table may be published."""
    names = source if isinstance(source, list) else parse_list(source) if str(source).startswith("[") else [str(source)]
    return " + ".join(name if is_on_hub else Path(name).name for name in names)


def parse_number(value: Any) -> float | None:
    """Return the number in a setting's value, which may have a unit, as a budget does."""
    match = re.fullmatch(r"(-?[\d.]+(?:e[-+]?\d+)?)(?:s|tok)?", str(value))
    try:
        return float(match[1]) if match else None
    except ValueError:
        return None


def _select_distinguishing_keys(keys: list[JsonObject]) -> list[str]:
    """Select each name that tells more of the keys apart than the names before it."""
    selected = []
    identities: list[tuple[str, ...]] = [()] * len(keys)
    distinct_count = 1
    for name in dict.fromkeys(name for key in keys for name in key):
        if distinct_count == len(keys):
            break
        refined = [(*identity, str(key.get(name))) for identity, key in zip(identities, keys, strict=True)]
        if len(set(refined)) > distinct_count:
            selected.append(name)
            identities = refined
            distinct_count = len(set(refined))
    return selected


def _get_sort_key(row: Row) -> tuple[object, ...]:
    block = row.settings.get("block")
    numbers = ((name, parse_number(value), value) for name, value in row.label_settings.items())
    values = [(name, value is not None, number is None, number or 0, str(value)) for name, number, value in numbers]
    size_order = row.parameter_count if "size" in row.label_settings else 0
    return [*BLOCK_TITLES, block].index(block), block is None, row.label, size_order, values


def _add_differing_settings(rows: list[Row]) -> None:
    """Rows with another size or recipe are not compared key by key, since the preset's name summarizes its values."""
    by_presets = defaultdict(list)
    for row in rows:
        by_presets[row.settings.get("size"), row.settings.get("recipe")].append(row)
    shared_names = {name for name in _find_differing_names(rows) if not name.startswith(PRESET_PREFIXES)}
    for same_presets in by_presets.values():
        names = (shared_names | _find_differing_names(same_presets)) - UNLISTED_KEYS
        for row in same_presets:
            row.differing_settings = row.label_settings | {k: v for k, v in row.settings.items() if k in names}


def _find_differing_names(rows: list[Row]) -> set[str]:
    first_values: JsonObject = {}
    return {k for row in rows for k, value in row.settings.items() if first_values.setdefault(k, value) != value}
