"""What the readers share: the record, its errors, and numbered lines."""

import re
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

from ..errors import UserError

MAX_LINE_CHARACTERS = 2**28
NOT_UTF8 = "this is not UTF-8. Save the file as UTF-8."


class Record(NamedTuple):
    """A row of a table, a JSON object, a sentence or a text."""

    file: str
    line: int  # where it starts
    columns: Sequence[str]
    values: Sequence[Any]
    unit: str = "line"  # what `line` counts: "row" in Parquet and Arrow

    @property
    def location(self) -> str:
        return f"{self.file}, {self.unit} {self.line}"


class FormatError(UserError):
    """A file's contents are invalid, or have two readings."""

    def __init__(self, file: str, line: int, cause: str, unit: str = "line") -> None:
        super().__init__(file, line, cause, unit)
        self.file, self.line, self.cause, self.unit = self.args

    def __str__(self) -> str:
        return f"{self.file}, {self.unit} {self.line}: {self.cause}"


class NoDocumentsError(FormatError):
    """The file holds something other than the expected records, such as metadata or an image."""


class LineReader:
    """Iterates over validated lines with their line ends. `text` decodes with errors="surrogateescape"."""

    def __init__(self, file: str, text: IO[str]) -> None:
        self.file = file
        self.text = text
        self.line_number = 0
        self.byte_count = 0

    def __iter__(self) -> Iterator[str]:
        while line := self.text.readline(MAX_LINE_CHARACTERS):
            self.line_number += 1
            if len(line) == MAX_LINE_CHARACTERS:
                raise self.make_error(f"the line exceeds the limit of {MAX_LINE_CHARACTERS:,} characters. Split it.")
            self.byte_count += len(line) if line.isascii() else self._count_bytes(line, self.line_number)
            yield line

    def read_block(self, length: int, line_number: int) -> str:
        """Read up to `length` characters, which start on line `line_number`."""
        block = self.text.read(length)
        self._count_bytes(block, line_number)
        return block

    def read_all(self) -> str:
        if len(text := self.read_block(MAX_LINE_CHARACTERS, 1)) == MAX_LINE_CHARACTERS:
            raise self.make_error(f"the file exceeds the limit of {len(text):,} characters for one text. Split it.", 1)
        return text

    def make_error(self, cause: str, line_number: int | None = None) -> FormatError:
        return FormatError(self.file, line_number or self.line_number, cause)

    def _count_bytes(self, text: str, line_number: int) -> int:
        try:
            return len(text.encode())
        except UnicodeEncodeError as error:
            raise self.make_error(NOT_UTF8, line_number + text.count("\n", 0, error.start)) from None


def normalize_column_name(name: str) -> str:
    return re.sub(r"[\s_\ufeff-]", "", name.lower())


def match_columns(columns: Sequence[str], name: str) -> list[int]:
    """Return the indices of the columns named `name`: exactly, or else ignoring case and spacing."""
    normalized = normalize_column_name(name)
    exact_indices = [index for index, column in enumerate(columns) if column == name]
    return exact_indices or [i for i, column in enumerate(columns) if normalize_column_name(column) == normalized]


def format_columns(columns: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in columns[:30]) or "none"
