"""The YAML presets in configs/, and settings files."""

import functools
import re
from pathlib import Path
from typing import NamedTuple

import yaml

from ..errors import UserError, make_unknown_name_error
from ..storage.documents import RUN_CONFIG, flatten_dict
from ..storage.run_directory import RunDirectory, get_run_path
from ..storage.schemas import JsonObject

# A wheel has the presets inside the package. A checkout has them beside it.
_PACKAGE_DIRECTORY = Path(__file__).parent.parent
PRESETS_DIRECTORY = (
    _PACKAGE_DIRECTORY / "configs"
    if (_PACKAGE_DIRECTORY / "configs").is_dir()
    else _PACKAGE_DIRECTORY.parent / "configs"
)
# The key that selects each group's preset. Later groups override earlier ones.
PRESET_KEYS = {"block": "block", "size": "size", "recipe": "recipe", "data": "data.preset"}
PRESET_SUFFIXES = ".yaml", ".yml"
MAX_EXTENDS_DEPTH = 16
# The presets' batch sizes and `glue.max_length` are for sequences of this many tokens.
PRESET_SEQUENCE_LENGTH = 128


class PresetFile(NamedTuple):
    """A user's preset file, merged with the files that it extends."""

    base: str | None  # what the last of them extends
    names: list[str]  # the stems of the files, ending with its own
    source: str  # its absolute path
    values: JsonObject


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


def read_preset_file(group: str, argument: str, depth: int = 0) -> PresetFile:
    """A path in `extends` is relative to the file."""
    path = Path(argument).expanduser().resolve()
    check_preset_name(group, argument, path.stem)
    values = read_settings_file(path)
    base = str(values.pop("extends", None) or "") or None
    if keys := sorted({"block", group} & set(values)):
        raise UserError(f"{path} is a {group} preset, so it cannot set `{keys[0]}`. Remove it, or use `extends`.")
    if base and (".py" in base or base.endswith(PRESET_SUFFIXES)):
        base = str(path.parent / Path(base).expanduser())
    if not (base and base.endswith(PRESET_SUFFIXES)):
        return PresetFile(base, [path.stem], str(path), values)
    if depth >= MAX_EXTENDS_DEPTH:
        raise UserError(f"`extends` in {path} leads back to that file. Remove the cycle.")
    parent = read_preset_file(group, base, depth + 1)
    return PresetFile(parent.base, [*parent.names, path.stem], str(path), parent.values | values)


def check_preset_name(group: str, argument: str, name: str) -> None:
    if name in list_presets(group):
        raise UserError(f"{group}={argument} is named '{name}', which is a built-in {group}. Choose another name.")
    if not re.fullmatch(r"\w[\w-]{0,63}", name):
        raise UserError(f"{group}={argument} is named '{name}'. Use up to 64 letters, digits, _ and -.")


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
