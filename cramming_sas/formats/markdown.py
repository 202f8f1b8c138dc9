"""Markdown, without its markup."""

import html
import re
from collections.abc import Iterable, Iterator
from typing import Any

FRONT_MATTER = re.compile(r"\A(---|\+\+\+)\n[\w-]+ ?[:=].*?\n\1\n", re.DOTALL)
# Each alternative stops at its next opening, so the time is linear.
HTML_MARKUP = re.compile(
    r"(?is)<!--(?:(?!<!--).)*?-->|<(script|style)\b(?:(?!<script|<style).)*?</\1>|</?[a-z][\w-]*+(?:\s[^<>]*+)?/?>"
)
# In prose, any other tag without attributes is text, such as `List<int>` or a mention of `<script>`.
INLINE_MARKUP = re.compile(
    r"(?is)<!--|</|<[^>]*(?:=|/>)"
    r"|<(?:[abipqsu]|abbr|big|br|center|cite|code|del|div|em|font|ins|kbd|li|mark|ol|small|span|strong|su[bp]|tt|ul)>"
)
BLOCK_ENDS = {
    **dict.fromkeys(["Paragraph", "Heading", "CodeBlock", "HtmlBlock", "List", "Table"], "\n\n"),
    **dict.fromkeys(["Item", "TableHead", "TableRow"], "\n"),
    "TableCell": " ",
}


def read_sections(text: str) -> Iterator[str]:
    """Yield the text and code under each level 1 or 2 heading. A blank line separates blocks."""
    import pyromark

    options = pyromark.Options.ENABLE_TABLES | pyromark.Options.ENABLE_STRIKETHROUGH | pyromark.Options.ENABLE_TASKLISTS
    parts: list[str] = []
    html_lines: list[str] = []
    events: Iterable[Any] = pyromark.events(FRONT_MATTER.sub("", text), options=options)
    for event in events:
        if isinstance(event, str):  # a line break or a rule
            parts.append("\n")
            continue
        kind, value = event.popitem()
        if kind == "Text" or kind == "Code":
            parts.append(value)
        elif kind == "End":
            if html_lines:
                parts.append(html.unescape(HTML_MARKUP.sub(" ", "".join(html_lines))))
                html_lines = []
            parts.append(BLOCK_ENDS.get(value if isinstance(value, str) else value.popitem()[0], ""))
        elif kind == "Start" and not isinstance(value, str):
            if "Heading" in value and value["Heading"]["level"] in ("H1", "H2"):
                yield "".join(parts)
                parts = []
            elif "List" in value or "CodeBlock" in value:  # it may follow an item's text directly
                parts.append("\n")
        elif kind == "Html":
            html_lines.append(value)
        elif kind == "InlineHtml":
            parts.append(value if not INLINE_MARKUP.match(value) else " " if value.lower().startswith("<br") else "")
    yield "".join(parts)
