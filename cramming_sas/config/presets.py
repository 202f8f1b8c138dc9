"""The YAML presets in configs/, and settings files."""

import functools
from pathlib import Path

import yaml

from ..errors import UserError, make_unknown_name_error
from ..storage.documents import RUN_CONFIG, flatten_dict
from ..storage.run_directory import RunDirectory, get_run_path
from ..storage.schemas import JsonObject

# A wheel has the presets inside the package. A checkout has them beside it.
_PACKAGE = Path(__file__).parent.parent
PRESETS_DIRECTORY = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
# The key that selects each group's preset. Later groups override earlier ones.
PRESET_KEYS = {"block": "block", "size": "size", "recipe": "recipe", "data": "data.preset"}


@functools.cache
def list_presets(group: str) -> list[str]:
    return sorted(path.stem for path in (PRESETS_DIRECTORY / group).glob("*.yaml"))


def load_preset(group: str, name: str, *section_prefixes: str) -> JsonObject:
    """Merge the preset that it extends, its own values, and its `per_block` and `per_size` sections, in that order."""
    if name not in list_presets(group):
        raise make_unknown_name_error(group, name, list_presets(group))
    values = dict(_read_preset_file(PRESETS_DIRECTORY / group / f"{name}.yaml"))
    merged = load_preset(group, values.pop("extends"), *section_prefixes) if "extends" in values else {}
    merged |= {key: value for key, value in values.items() if not key.startswith("per_")}
    for prefix in section_prefixes:
        merged |= select_section(values, prefix)
    return merged


def select_section(values: JsonObject, prefix: str) -> JsonObject:
    return {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}


def read_settings_file(path: Path) -> JsonObject:
    """A run's config.yaml keeps its `format` key."""
    try:
        values = yaml.safe_load(path.read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read the settings file {path}: {error}") from None
    if not isinstance(values, dict):
        raise UserError(f"{path} must be a YAML mapping of `key: value` lines.")
    if values.get("format") == RUN_CONFIG.name:
        values = RUN_CONFIG.load(values, path)
        del values["version"]
        values |= _find_moved_run(values, RunDirectory(path.parent))
    return flatten_dict(values)


_read_preset_file = functools.cache(read_settings_file)


def _find_moved_run(values: JsonObject, run: RunDirectory) -> JsonObject:
    """A config.yaml inside a run refers to that run, wherever it was when the file was written."""
    stored_path = get_run_path(*(values[key] for key in ("out", "block", "size", "recipe", "seed")))
    if not run.template_directory.exists() or stored_path.resolve() == run.path.resolve():
        return {}
    keys = ["out", "checkpoint"] if values["out"] and values["checkpoint"] == values["out"] else ["out"]
    return dict.fromkeys(keys, str(run.path))
