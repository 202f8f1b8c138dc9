"""The types and the field constructor that the settings share."""

import math
import re
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, JsonValue

from .lists import parse_list

DATACLASS_CONFIG = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True)
T = TypeVar("T")


def _check_distinct(items: list[Any]) -> list[Any]:
    if not 0 < len(items) == len(set(items)):
        raise ValueError("must have at least one value and no duplicates")
    return items


def _check_delimiter(value: str | None) -> str | None:
    if value not in (None, "tab", "\\t") and (len(value or "") != 1 or value in ('"', "\n", "\r")):
        raise ValueError("must be one character other than a quote, or tab")
    return value


def _parse_option(value: Any) -> Any:
    """An option has no declared type, so text that spells a number, a boolean or a list becomes one."""
    if isinstance(value, list | tuple) or (isinstance(value, str) and re.fullmatch(r"\[.*\]", value)):
        return [_parse_option(item) for item in parse_list(value)]
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", value) and math.isfinite(float(value)):
        return int(value) if value.lstrip("+-").isdecimal() else float(value)
    return {"true": True, "false": False}.get(value.lower(), value)


def _parse_options(options: dict[str, Any]) -> dict[str, Any]:
    return {name: _parse_option(value) for name, value in sorted(options.items()) if value is not None}


# On the command line, only commas separate the items of a list of `str`. In other lists, spaces do too.
DistinctList = Annotated[list[T], AfterValidator(_check_distinct)]
Seed = Annotated[int, Field(ge=0, le=2**32 - 1)]
EpochCount = Annotated[int, Field(ge=1, le=1000)]
Positive = Annotated[float, Field(ge=1e-30, le=1e6)]
NonNegative = Annotated[float, Field(ge=0, le=1000)]
Fraction = Annotated[float, Field(ge=0, le=1)]
FractionBelowOne = Annotated[float, Field(ge=0, le=0.999999)]
GainValue = Annotated[float, Field(ge=-1000, le=1000)]
Betas = Annotated[list[FractionBelowOne], Field(min_length=2, max_length=2)]
Delimiter = Annotated[str | None, AfterValidator(_check_delimiter)]
Options = Annotated[dict[str, JsonValue], BeforeValidator(_parse_options)]
# YAML parses true and false as booleans.
AutoOrBoolean = Annotated[Literal["auto", "true", "false"], BeforeValidator(lambda value: str(value).lower())]


class Section:
    """The base of the settings dataclasses. `loading.Settings` sets `_assign`, to record what the user assigns."""

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self).get("_assign", object.__setattr__)(self, name, value)

    def validate(self) -> None:
        """Raise `UserError` if the section's values, each of which has its declared type, contradict one another."""


def setting(default: Any, description: str, minimum: float | None = None, maximum: float | None = None) -> Any:
    return Field(default, description=description, ge=minimum, le=maximum)
