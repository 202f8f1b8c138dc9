"""Describing the schema, for `--help`, error messages and docs/settings.md.

`python -m cramming_sas.config.reference` prints the generated part of that page.
"""

import functools
import itertools
import shlex
from collections.abc import Collection
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from ..storage.schemas import JsonObject
from .presets import PRESET_KEYS, list_presets
from .schema import Settings, flatten_settings

SECTION_TITLES = {
    "": "General",
    "model": "Model",
    "data": "Data",
    "train": "Pretraining",
    "glue": "Fine-tuning",
    "task": "Your task",
}


class SettingInfo(NamedTuple):
    default: Any
    description: str
    choices: list[str]  # empty unless the values are enumerated
    bounds: str  # empty unless the values are numbers
    is_list: bool
    is_text: bool  # the value, or each item, is any string


@functools.cache
def describe_schema() -> dict[str, SettingInfo]:
    schema = TypeAdapter(Settings).json_schema()
    infos: dict[str, SettingInfo] = {}
    for name, field in schema["properties"].items():
        if reference := field.get("$ref"):
            section = schema["$defs"][reference.rpartition("/")[2]]["properties"]
            infos |= {f"{name}.{key}": _describe_field(subfield) for key, subfield in section.items()}
        else:
            infos[name] = _describe_field(field)
    return infos | {key: infos[key]._replace(choices=list_presets(group)) for group, key in PRESET_KEYS.items()}


def _describe_field(field: JsonObject) -> SettingInfo:
    non_null = field.get("anyOf", [field])[0]
    item = non_null.get("items", non_null)
    bounds = f"{item['minimum']:.10g} to {item['maximum']:.10g}" if "minimum" in item else ""
    choices = item.get("enum", [item["const"]] if "const" in item else [])
    is_text = item.get("type") == "string" and not choices
    return SettingInfo(field["default"], field["description"], choices, bounds, "items" in non_null, is_text)


def format_value(value: Any) -> str:
    if isinstance(value, list):
        items = (f'"{item}"' if "," in item else item for item in map(format_value, value))
        return f"[{','.join(items)}]"
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def format_overrides(settings: Settings) -> dict[str, str]:
    """Map each key to its `key=value` argument, quoted for a shell."""
    return {key: f"{key}={shlex.quote(format_value(value))}" for key, value in flatten_settings(settings).items()}


def format_settings_help(settings: Settings, names: Collection[str]) -> str:
    """List the resolved values of the keys and sections in `names`."""
    lines = ["settings:", f"  {'config=FILE':28}  YAML file of settings"]
    overrides = format_overrides(settings)
    for key, info in describe_schema().items():
        if key in names or (key.partition(".")[0] in names and "." in key):
            entries = [override for name, override in overrides.items() if f"{name}.".startswith(f"{key}.")]
            choices = f" ({'|'.join(info.choices)})" if info.choices else ""
            lines.append(f"  {' '.join(entries) or f'{key}={{}}':28}  {info.description.replace('`', '')}{choices}")
    return "\n".join(lines)


def format_markdown_reference() -> str:
    lines = []
    for section, entries in itertools.groupby(describe_schema().items(), lambda entry: entry[0].rpartition(".")[0]):
        lines.append(f"\n## {SECTION_TITLES[section]}\n\n| setting | default | values | description |\n{'|---' * 4}|")
        for key, info in entries:
            values = ", ".join(f"`{choice}`" for choice in info.choices) or info.bounds
            lines.append(f"| `{key}` | `{format_value(info.default) or repr('')}` | {values} | {info.description} |")
    return "\n".join(lines).lstrip()


if __name__ == "__main__":
    print(format_markdown_reference())
