"""The hash that identifies a custom block. Comments, docstrings and formatting do not affect it."""

import ast
import hashlib
import json
from collections.abc import Mapping
from typing import Any

IGNORED_FIELDS = "ctx", "type_comment", "type_ignores"


def compute_code_hash(class_name: str, code: Mapping[str, list[str]]) -> str:
    """`code` has the lines of each file. It is parsed, and not run."""
    trees = sorted(json.dumps(_serialize_node(ast.parse("\n".join(lines)))) for lines in code.values())
    return hashlib.sha256(json.dumps([class_name, trees]).encode()).hexdigest()[:16]


def _serialize_node(node: Any) -> Any:
    """Unlike `ast.dump`, this omits empty and zero fields, so that one added by a later Python changes nothing."""
    if isinstance(node, list):
        return [_serialize_node(item) for item in node if not _is_docstring(item)]
    if isinstance(node, ast.Constant | ast.MatchSingleton):
        return ascii(node.value)
    if not isinstance(node, ast.AST):
        return node
    fields = ((name, _serialize_node(value)) for name, value in ast.iter_fields(node) if name not in IGNORED_FIELDS)
    return [type(node).__name__, sorted([name, value] for name, value in fields if value)]


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)
