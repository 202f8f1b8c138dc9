"""JSON Lines, and JSON whose values span lines or form one array."""

import json
import re
from collections.abc import Iterator
from typing import Any

from . import records
from .records import LineReader, NoDocumentsError, Record

BLOCK_CHARACTERS = 2**18
DECODER = json.JSONDecoder(strict=False)
SEPARATORS = re.compile(r"[\s,]*")
# A syntax error this close to the end of the buffer may be a literal or an escape sequence that continues.
MAX_PARTIAL_TOKEN_LENGTH = 16


def is_json_lines(head: str) -> bool:
    """`read_json_lines` checks every line, so a file that only starts as JSON Lines is rejected."""
    first_line, has_line_end, _ = head.strip().partition("\n")
    is_multiline = first_line.startswith("{") and has_line_end and not first_line.rstrip().endswith("}")
    return not (first_line.startswith("[") or is_multiline)


def read_json_lines(lines: LineReader) -> Iterator[Record]:
    for line in lines:
        if not line.isspace():
            yield parse_json_line(lines, line)


def parse_json_line(lines: LineReader, line: str) -> Record:
    try:
        return _make_record(lines, DECODER.decode(line))
    except json.JSONDecodeError as error:
        cause = f"not one JSON object ({error.msg}, column {error.colno}). Expected one per line."
        raise lines.make_error(cause) from None


def _make_record(lines: LineReader, value: Any) -> Record:
    if not isinstance(value, dict):
        raise NoDocumentsError(lines.file, lines.line_number, 'expected one object such as {"text": "..."}.')
    return Record(lines.file, lines.line_number, [*value], [*value.values()])


def read_json_values(lines: LineReader, string_column: str) -> Iterator[Record]:
    """Read each top-level object, and each object or string of a top-level array, holding one at a time."""
    buffer = ""
    position = 0
    is_in_array = False
    lines.line_number = 1

    def extend_buffer() -> bool:
        nonlocal buffer, position
        remainder = buffer[position:]
        if len(remainder) >= (limit := records.MAX_LINE_CHARACTERS):
            raise lines.make_error(f"the value exceeds the limit of {limit:,} characters. Split it.")
        block = lines.read_block(max(BLOCK_CHARACTERS, len(remainder)), lines.line_number + remainder.count("\n"))
        buffer = remainder + block
        position = 0
        return bool(block)

    while position < len(buffer) or extend_buffer():
        if (separators := SEPARATORS.match(buffer, position)) and separators.end() > position:
            end = separators.end()
        elif buffer[position] == ("]" if is_in_array else "["):
            is_in_array = not is_in_array
            end = position + 1
        else:
            try:
                value, end = DECODER.raw_decode(buffer, position)
            except json.JSONDecodeError as error:
                line_number = lines.line_number + buffer.count("\n", position, error.pos)
                is_partial = error.msg.startswith("Unterminated") or len(buffer) - error.pos < MAX_PARTIAL_TOKEN_LENGTH
                if is_partial and extend_buffer():
                    continue
                raise lines.make_error(f"invalid JSON ({error.msg}).", line_number) from None
            yield _make_record(lines, {string_column: value} if isinstance(value, str) else value)
        lines.line_number += buffer.count("\n", position, end)
        position = end
    if is_in_array:
        raise lines.make_error("the array has no closing bracket. The file is truncated.")
