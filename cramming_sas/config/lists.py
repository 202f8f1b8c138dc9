"""Parsing a list that is written on the command line."""

import re
from typing import Any

_TOKEN_PATTERN = re.compile(r"""(?:(?<=[\[(,])|^)\s*(?:"[^"]*"|'[^']*')|.""", re.DOTALL)


def parse_list(value: Any) -> list[Any]:
    """Split `[a,b]` or `a,b` at the commas outside quotes and inner brackets. A list is returned unchanged."""
    if isinstance(value, list | tuple):
        return list(value)
    text = str(value).strip()
    if text[:1] + text[-1:] in ("[]", "()"):
        text = text[1:-1]
    items = [""]
    depth = 0
    for token in _TOKEN_PATTERN.findall(text):
        depth += (token == "[") - (token == "]")
        if token == "," and not depth:
            items.append("")
        else:
            items[-1] += token
    return [re.sub(r"""^(["'])(.*)\1$""", r"\2", item.strip(), flags=re.DOTALL) for item in items if item.strip()]
