"""Resolving `block=`: a built-in preset, a user's preset file, or a user's class."""

import re
import traceback
from pathlib import Path
from typing import NamedTuple

from ..errors import UserError, summarize_error
from ..storage.schemas import JsonObject
from .block_code import collect_block_code
from .presets import list_presets, load_preset, read_settings_file

MAX_EXTENDS_DEPTH = 16
PRESET_SUFFIXES = ".yaml", ".yml"


class BlockPreset(NamedTuple):
    lineage: list[str]  # the names whose `per_block` values apply, ending with its own
    source: str | None  # an absolute `block=` argument; None for a built-in preset
    values: JsonObject  # merged before the size and the recipe
    final_values: JsonObject  # merged after them


def is_block_source(name: str) -> bool:
    return ":" in name or name.endswith((".py", *PRESET_SUFFIXES))


def resolve_block(name: str, depth: int = 0) -> BlockPreset:
    """A custom class's code runs here, so `name` must come from the user."""
    if not is_block_source(name):
        return BlockPreset([name], None, load_preset("block", name), {})
    block = _resolve_preset_file(Path(name), depth) if name.endswith(PRESET_SUFFIXES) else _resolve_class(name)
    own_name = block.lineage[-1]
    if own_name in list_presets("block"):
        raise UserError(f"block={name} is named '{own_name}', which is a built-in block. Choose another name.")
    if not re.fullmatch(r"\w[\w-]{0,63}", own_name):
        raise UserError(f"block={name} is named '{own_name}'. Use up to 64 letters, digits, _ and -.")
    return block


def _resolve_preset_file(path: Path, depth: int) -> BlockPreset:
    path = path.expanduser().resolve()
    values = read_settings_file(path)
    parent_name = str(values.pop("extends", None) or "")
    if not parent_name or depth >= MAX_EXTENDS_DEPTH:
        raise UserError(f"{path} needs `extends: BLOCK`, where BLOCK does not lead back to this file.")
    is_path = ".py" in parent_name or parent_name.endswith(PRESET_SUFFIXES)
    parent = resolve_block(str(path.parent / Path(parent_name).expanduser()) if is_path else parent_name, depth + 1)
    return BlockPreset([*parent.lineage, path.stem], str(path), parent.values, parent.final_values | values)


def _resolve_class(argument: str) -> BlockPreset:
    location, separator, class_name = argument.rpartition(":")
    if not (separator and class_name.isidentifier()):
        raise UserError(f"block={argument} does not name a class. Pass block=FILE.py:CLASS or package.module:CLASS.")
    root, code = collect_block_code(location)
    # Only running the class gives its name and its ancestors. No other setting needs torch.
    from ..model.custom_blocks import compute_code_hash, load_block_code

    try:
        block_class = load_block_code(class_name, code, root)
    except Exception as error:  # the user's code can raise anything
        paths = {str(root / path) for path in code}
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in paths]
        line = f"{frames[-1].filename}, line {frames[-1].lineno}: " if frames else ""
        raise UserError(f"Cannot load block={argument}: {line}{summarize_error(error)}") from error
    names = [vars(ancestor)["name"] for ancestor in block_class.__mro__ if vars(ancestor).get("name")]
    # Built-in blocks do not inherit one another's recipe values, so the lineage ends at the nearest.
    nearest = next((index for index, name in enumerate(names) if name in list_presets("block")), len(names))
    source = f"{root / next(iter(code))}:{class_name}" if location.endswith(".py") else argument
    values = {"model.block": block_class.name, "model.code_hash": compute_code_hash(class_name, code)}
    return BlockPreset(names[: nearest + 1][::-1], source, values, {})
