"""Collecting the source files of a custom block, without running them."""

import ast
import importlib.util
import sys
import traceback
from collections.abc import Iterable, Iterator
from importlib.machinery import PathFinder
from pathlib import Path

from ..errors import UserError, summarize_error

MAX_CODE_BYTES = 2**20


def collect_block_code(location: str) -> tuple[Path, dict[str, list[str]]]:
    """Return the import root, and the lines of `location` and then of the user's modules that it imports, by path.

    `location` is a .py file or a dotted module name. Installed libraries stay dependencies, and are not collected.
    """
    root, first_path, package = _locate_module(location)
    code: dict[str, list[str]] = {}
    pending_paths = [first_path]
    byte_count = 0
    while pending_paths:
        path = pending_paths.pop(0)
        if (relative_path := path.relative_to(root).as_posix()) in code:
            continue
        if (byte_count := byte_count + path.stat().st_size) > MAX_CODE_BYTES:
            raise UserError(
                f"{first_path} and the modules that it imports exceed 1 MiB. Move the block to its own file."
            )
        try:
            source = importlib.util.decode_source(path.read_bytes())
            tree = ast.parse(source, str(path))
        except (SyntaxError, ValueError) as error:
            raise UserError(f"Cannot parse {path}: {error}") from None
        code[relative_path] = source.split("\n")
        for candidates in _list_imports(tree, list(path.relative_to(root).parent.parts)):
            names = [
                parts for parts in candidates if parts and parts[0] != "cramming_sas" and package in (None, parts[0])
            ]
            pending_paths += [file for parts in names if (file := _find_module_file(root, parts))][:1]
    return root, code


def describe_code_error(error: BaseException, paths: Iterable[str]) -> str:
    """Summarize `error`, after the last line of its traceback that lies in one of a block's `paths`."""
    suffixes = tuple(f"/{path}" for path in paths)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.endswith(suffixes)]
    return (f"{frames[-1].filename}, line {frames[-1].lineno}: " if frames else "") + summarize_error(error)


def _locate_module(location: str) -> tuple[Path, Path, str | None]:
    """Return the import root, the module's file, and the only top-level name to collect, if there is one."""
    if location.endswith(".py"):
        path = Path(location).expanduser().resolve()
        if not path.is_file():
            raise UserError(f"The block's file {location} does not exist.")
        root = next(parent for parent in path.parents if not (parent / "__init__.py").exists())
        return root, path, None
    parts = location.split(".")
    spec = PathFinder.find_spec(parts[0], [str(Path.cwd()), *sys.path])
    if spec is None and parts[0].isidentifier() and parts[0] != "__main__":
        spec = importlib.util.find_spec(parts[0])  # an editable install
    for location_path in (spec.submodule_search_locations or [spec.origin or ""]) if spec else []:
        if location_path and (module_path := _find_module_file(Path(location_path).parent, parts)):
            return Path(location_path).parent, module_path, parts[0]
    raise UserError(f"There is no module {location}. Put the block in a file, and pass block=FILE.py:CLASS.")


def _list_imports(tree: ast.AST, package_parts: list[str]) -> Iterator[list[list[str]]]:
    """For each imported name, yield the modules that may define it, the most specific first."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ([alias.name.split(".")] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package_parts[: len(package_parts) + 1 - node.level] if node.level else []
            parts = base + (node.module.split(".") if node.module else [])
            yield from ([[*parts, alias.name], parts] for alias in node.names)


def _find_module_file(root: Path, parts: list[str]) -> Path | None:
    candidates = root.joinpath(*parts, "__init__.py"), root.joinpath(*parts[:-1], f"{parts[-1]}.py")
    return next((path for path in candidates if path.is_file()), None)
