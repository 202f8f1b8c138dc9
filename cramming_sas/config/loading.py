"""The `Settings` that users hold, from `key=value` arguments or from assignments."""

import dataclasses
from collections.abc import Iterable
from typing import Any

from ..errors import UserError
from ..storage.documents import flatten_dict
from ..storage.schemas import JsonObject
from . import schema
from .fields import Section
from .presets import PRESET_KEYS
from .reference import describe_schema
from .resolution import collect_explicit_values, normalize_overrides, resolve_values
from .schema import SECTION_NAMES, flatten_settings

# The explicit values, and those that they resolved to, which reveal a change by `dataclasses.replace` or within a list.
type Provenance = tuple[JsonObject, JsonObject]


@dataclasses.dataclass(init=False)
class Settings(schema.Settings):
    """Assigning a setting has the effect of passing it as `key=value`, so assigning a preset applies its values."""

    # As an InitVar it is not a setting, and `dataclasses.replace` still passes it on.
    provenance: dataclasses.InitVar[Provenance | None] = None

    def __init__(self, provenance: Provenance | None = None, **fields: Any) -> None:
        vars(self).update(vars(schema.Settings()))
        overrides, previous = provenance or ({}, flatten_settings(self))
        self._resolve(overrides | _find_changes(previous, fields))
        for section in self, *(vars(self)[name] for name in SECTION_NAMES):
            vars(section)["_assign"] = self._assign_field

    def __copy__(self) -> "Settings":
        return dataclasses.replace(self)

    def _assign_field(self, section: object, name: str, value: Any) -> None:
        prefix = "" if section is self else next((f"{n}." for n in SECTION_NAMES if vars(self)[n] is section), None)
        if prefix is None:  # a copy of a section
            return object.__setattr__(section, name, value)
        overrides, previous = vars(self)["provenance"]
        key = PRESET_KEYS["data"] if (prefix + name, type(value)) == ("data", str) else prefix + name
        changes = _find_changes(previous, {key: value}) if isinstance(value, dict | Section) else {key: value}
        overrides = overrides | _find_changes(previous, dataclasses.asdict(self)) | changes
        try:
            self._resolve(overrides)
        except UserError:
            if key in PRESET_KEYS.values() or key not in describe_schema():
                raise
            # A later assignment may make it valid, as model.width does for model.heads. If not, the command raises.
            vars(section)[name] = value
            vars(self)["provenance"] = overrides, flatten_settings(self)

    def _resolve(self, overrides: JsonObject) -> None:
        """Update the sections in place, so that a reference to one stays current."""
        resolved = vars(resolve_values(overrides))
        for name in SECTION_NAMES:
            vars(vars(self)[name]).update(vars(resolved.pop(name)))
        vars(self).update(resolved)
        vars(self)["provenance"] = overrides, flatten_settings(self)


def _find_changes(previous: JsonObject, fields: JsonObject) -> JsonObject:
    """Return the values in `fields`, which may be whole sections, that differ from `previous`, by dotted key."""
    values = flatten_dict({k: flatten_settings(v) if isinstance(v, Section) else v for k, v in fields.items()})
    if "model" in fields or "model.block_options" in fields:  # None removes an option that the new mapping lacks
        values = dict.fromkeys(key for key in previous if key.startswith(schema.BLOCK_OPTION_PREFIX)) | values
    return {key: value for key, value in normalize_overrides(values).items() if value != previous.get(key, ...)}


def get_explicit_values(settings: schema.Settings) -> JsonObject:
    """Return what the user has passed or assigned. Of a run's config.yaml, only what differs from its presets."""
    return collect_explicit_values(vars(settings)["provenance"][0], reduce_stored=True)


def resolve_settings(overrides: JsonObject) -> schema.Settings:
    return Settings((normalize_overrides(overrides), {}))


def load_settings(*arguments: str) -> schema.Settings:
    """Merge the defaults, the presets of block, size, recipe and data, `config=FILE` and the other `key=value`s.

    Later sources override earlier ones. Raises `UserError` if the result is invalid.
    """
    return resolve_settings(parse_overrides(arguments))


def parse_overrides(arguments: Iterable[str]) -> JsonObject:
    """Values stay strings until validation knows their types, so that a path such as `007` or `no` is unchanged."""
    overrides: JsonObject = {}
    for argument in arguments:
        key, separator, value = argument.partition("=")
        if not separator:
            raise UserError(f"Expected key=value, got '{argument}'. Quote a glob or a path with spaces.")
        overrides[key] = None if value == "null" else value
    return overrides
