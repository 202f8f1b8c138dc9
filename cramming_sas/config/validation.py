"""Converting values to their declared types, and checking them. No check reads data or uses the network."""

import dataclasses

from pydantic import ValidationError

from ..errors import UserError, make_unknown_name_error
from ..storage.schemas import JsonObject
from .lists import parse_list
from .reference import describe_schema, format_value
from .schema import BLOCK_OPTION_PREFIX, Settings


def validate_settings(settings: Settings) -> Settings:
    """Return a copy, which construction resolves and validates again. A custom block's file may have changed."""
    return dataclasses.replace(settings)


def build_settings(values: JsonObject) -> Settings:
    """`values` are by dotted key."""
    schema = describe_schema()
    nested: JsonObject = {}
    for key, value in values.items():
        if key.startswith(("sweep.", "group.")):
            raise UserError(f"{key}= is for the compare command. Use that, or remove it.")
        if key.startswith(BLOCK_OPTION_PREFIX) and (name := key.removeprefix(BLOCK_OPTION_PREFIX)).isidentifier():
            nested.setdefault("model", {}).setdefault("block_options", {})[name] = value
            continue
        if key.startswith(BLOCK_OPTION_PREFIX.rstrip(".")):
            raise UserError(
                f"{key}= is not an option. Write {BLOCK_OPTION_PREFIX}NAME=VALUE, where NAME is an identifier."
            )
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
    settings.validate()
    return settings


def _translate_error(error: ValidationError, values: JsonObject) -> UserError:
    details = error.errors()[0]
    location = ".".join(part for part in details["loc"] if isinstance(part, str))
    key = max((key for key in values if f"{location}.".startswith(f"{key}.")), key=len)
    override = f"{key}={format_value(values[key])}"
    if key not in describe_schema():
        return UserError(f"{override} must be a finite number, a boolean, a string or a list of those.")
    info = describe_schema()[key]
    if details["type"] == "literal_error":
        return make_unknown_name_error(key, format_value(details["input"]), info.choices)
    if details["type"] in ("greater_than_equal", "less_than_equal", "finite_number"):
        return UserError(f"{override} is out of range: expected {info.bounds}.")
    if details["type"] == "value_error":
        return UserError(f"{override} {details['ctx']['error']}.")
    return UserError(f"{override} is not valid: {details['msg']}.")
