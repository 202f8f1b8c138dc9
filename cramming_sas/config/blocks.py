"""Resolving `block=`: a built-in preset, a user's preset file, or a user's class."""

from typing import NamedTuple

from ..errors import UserError
from ..storage.code_hash import compute_code_hash
from ..storage.schemas import JsonObject
from .block_code import collect_block_code, describe_code_error
from .presets import PRESET_SUFFIXES, check_preset_name, list_presets, load_preset, read_preset_file


class BlockPreset(NamedTuple):
    lineage: list[str]  # the names whose `per_block` values apply, ending with its own
    source: str | None  # an absolute `block=` argument; None for a built-in preset
    values: JsonObject  # merged before the size and the recipe
    final_values: JsonObject  # merged after them


def is_block_source(name: str) -> bool:
    return ":" in name or name.endswith((".py", *PRESET_SUFFIXES))


def resolve_block(name: str) -> BlockPreset:
    """A custom class's code runs here, so `name` must come from the user."""
    if not is_block_source(name):
        return BlockPreset([name], None, load_preset("block", name), {})
    if not name.endswith(PRESET_SUFFIXES):
        return _resolve_class(name)
    file = read_preset_file("block", name)
    if not file.base:
        raise UserError(f"{file.source} needs `extends: BLOCK`.")
    base = resolve_block(file.base)
    return BlockPreset([*base.lineage, *file.names], file.source, base.values, file.values)


def _resolve_class(argument: str) -> BlockPreset:
    location, separator, class_name = argument.rpartition(":")
    if not (separator and class_name.isidentifier()):
        raise UserError(f"block={argument} does not name a class. Pass block=FILE.py:CLASS or package.module:CLASS.")
    root, code = collect_block_code(location)
    # Only running the class gives its name and its ancestors. No other setting needs torch.
    from ..model.custom_blocks import load_block_code

    try:
        block_class = load_block_code(class_name, code, root)
    except Exception as error:  # the user's code can raise anything
        raise UserError(f"Cannot load block={argument}: {describe_code_error(error, code)}") from error
    check_preset_name("block", argument, block_class.name)
    names = [vars(ancestor)["name"] for ancestor in block_class.__mro__ if vars(ancestor).get("name")]
    # Built-in blocks do not inherit one another's recipe values, so the lineage ends at the nearest.
    nearest = next((index for index, name in enumerate(names) if name in list_presets("block")), len(names))
    source = f"{root / next(iter(code))}:{class_name}" if location.endswith(".py") else argument
    values = {"model.block": block_class.name, "model.code_hash": compute_code_hash(class_name, code)}
    return BlockPreset(names[: nearest + 1][::-1], source, values, {})
