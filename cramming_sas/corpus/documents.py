"""The documents of a file: one column of its records."""

import csv
import re
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

from ..config.data_schema import DataSettings
from ..formats.options import FormatOptions, parse_file_name
from ..formats.reader import FileReader
from ..formats.records import (
    FormatError,
    NoDocumentsError,
    Record,
    format_columns,
    match_columns,
    normalize_column_name,
)
from ..formats.streams import SourceFile

# UTF-8 text, or int32 token ids if the column is TOKEN_COLUMN. An empty or null text is b"".
type Document = bytes

TOKEN_COLUMN = "input_ids"
# A longer document is split, because the tokenizer needs about 100 bytes of memory per input byte.
MAX_DOCUMENT_BYTES = 2**20
SUPPORTED_FORMATS = (
    "A corpus is text, source code, Markdown, JSON, JSON Lines, CSV, TSV, CoNLL or FASTA (plain, .gz, .zst, .xz or "
    ".bz2), Parquet or Arrow."
)
CODE_EXTENSIONS = frozenset(
    "asm bash c cc clj cpp cs css cu cuh cxx dart erl ex exs f90 go h hh hpp hs java jl js jsx kt lean lisp lua m mjs "  # noqa: SIM905
    "ml php pl ps1 py pyi pyx r rb rs scala scm sh sol sql sv swift ts tsx v vhd vue zig".split()
)
JSON_START = re.compile(r'\s*(?:\{\s*"[^"\n]*"\s*:|\[\s*\{\s*"|\[\s*"(?:[^"\\\n]|\\.)*"\s*,\s*")')
FORMAT_STARTS = {
    "json": JSON_START,
    "wiki": re.compile(r"\s*<doc id="),
    "fasta": re.compile(r"\s*>\S.*\n[A-Za-z*-]{20,}\s*\n"),
    "fasttext": re.compile(r"\s*__label__"),
}
MARKUP_START = re.compile(r"(?is)\s*(?:<(?:!doctype|\?xml|html|mediawiki)\b|\{\\rtf|\\documentclass|%PDF-)")
CLOSING_TAG = re.compile(r"</(?!s>)[A-Za-z][\w:-]*>")  # `</s>` ends a sentence in many plain corpora
TAGGED_WORD = re.compile(r"\S+(?:[ \t]\S+){0,2}[ \t](?:O|[BIESLU]-\S+|[A-Z$]{2,6})(?:\t.*|\s*)")


class DocumentReader(FileReader):
    def __init__(self, file: SourceFile, data: DataSettings) -> None:
        self.data = data
        self.is_code = data.format in ("auto", "text") and parse_file_name(file.url).extension in CODE_EXTENSIONS
        options = FormatOptions(
            "data",
            known_columns=(data.column, "id", "label"),
            format=data.format,
            fallback_format="text",
            column_names=data.column_names,
            header_line=data.header_line,
            delimiter=data.delimiter,
            quoting=data.quoting,
            sample_by="file" if self.is_code and data.sample_by == "auto" else data.sample_by,
        )
        super().__init__(file, options, only_column=data.column)

    def read_documents(self, part: int = 0, part_count: int = 1) -> Generator[Document]:
        """The parts, in order, yield each document once."""
        is_tokenized = self.data.column == TOKEN_COLUMN
        has_columns = self.format not in ("text", "markdown", "fasta", "fasttext")
        columns = None
        index = -1  # the text is last in the formats without columns
        with self.translate_errors():
            for record in self.read_records(part, part_count):
                if has_columns and record.columns != columns:
                    columns = record.columns
                    index = self._find_column(record)
                value = record.values[index]
                if isinstance(value, str) and not is_tokenized:
                    document = value.encode(errors="replace")  # JSON can contain an unpaired surrogate
                    document = document.lstrip(b"\n").rstrip() if self.is_code else document.strip()
                    if self.header:
                        document = document.replace(b"\r\n", b"\n")
                else:
                    document = self._convert_value(record, value)
                if len(document) <= MAX_DOCUMENT_BYTES or is_tokenized:
                    yield document
                else:
                    yield from _split_document(document)

    def check_head(self, head: str) -> None:
        """A text file that also reads as another format is rejected, unless `data.format` is set."""
        super().check_head(head)
        url = self.file.url
        if self.data.column == TOKEN_COLUMN and self.format != "json":
            raise NoDocumentsError(url, 1, f"data.column={TOKEN_COLUMN} requires JSON, Parquet or Arrow.")
        if self.format != "text":
            return
        if "\0" in head and parse_file_name(url).extension != "txt":
            raise NoDocumentsError(url, 1, f"this is a binary file. {SUPPORTED_FORMATS}")
        if self.data.format != "auto" or self.is_code:
            return
        other_format = next((name for name, start in FORMAT_STARTS.items() if start.match(head)), None)
        if not other_format and self.data.sample_by == "auto":
            if MARKUP_START.match(head) or len(CLOSING_TAG.findall(head)) > max(len(head) // 400, 2):
                cause = "this is markup, not prose. Extract its text, or set data.sample_by=file to train on it."
                raise NoDocumentsError(url, 1, cause)
            other_format = "csv" if _is_table(head, self.data.column) else "conll" if _is_conll(head) else None
        if other_format:
            is_metadata = other_format == "json" and "{" in head[:99] and self.data.column.lower() not in head.lower()
            raise (NoDocumentsError if is_metadata else FormatError)(
                url, 1, f"this text file also reads as {other_format}. Set data.format={other_format} or text."
            )

    def _find_column(self, record: Record) -> int:
        name = self.data.column
        indices = match_columns(record.columns, name)
        if not indices and (self.format == "conll" or (tuple(record.columns) == ("text",) and self.format == "wiki")):
            indices = match_columns(record.columns, "tokens" if self.format == "conll" else "text")
        if len(indices) > 1:
            cause = f"{len(indices)} columns are named '{name}'. Rename all but one."
            raise FormatError(record.file, record.line, cause, record.unit)
        if not indices:
            cause = f"no '{name}' among {format_columns(record.columns)}. Set data.column to the text column's name."
            raise NoDocumentsError(record.file, self.header.line if self.header else record.line, cause, record.unit)
        return indices[0]

    def _convert_value(self, record: Record, value: Any) -> Document:
        column = self.data.column
        if column == TOKEN_COLUMN and isinstance(value, list | np.ndarray):
            return np.asarray(value, np.int32).tobytes()
        if self.format == "conll":
            return " ".join(value).encode()
        if value is None and not self.header:
            return b""
        if value is None:
            cause = f"the row ends before the column '{column}'. Quote each text that contains a line break."
        else:
            expected = "a list of token ids" if column == TOKEN_COLUMN else "text"
            cause = f"'{column}' has type {type(value).__name__}, expected {expected}. Check data.column."
        raise FormatError(record.file, record.line, cause, record.unit)


def _is_table(head: str, column: str) -> bool:
    """Return whether the first line names `column` among others, as in a spreadsheet's "Text" export."""
    line = "".join(head.lstrip().partition("\n")[0].splitlines()[:1])
    for delimiter in "\t,;|" if normalize_column_name(column) in normalize_column_name(line) else "":
        names = next(csv.reader([line], delimiter=delimiter), [])
        is_prose = any((name.startswith(" ") and " " in name.strip()) or name.count(" ") > 2 for name in names)
        if len(names) > 1 and match_columns(names, column) and not is_prose:
            return True
    return False


def _is_conll(head: str) -> bool:
    lines = [line for line in head[:8192].splitlines() if line.strip() and not line.startswith("#")][:30]
    return len(lines) > 2 and sum(bool(TAGGED_WORD.fullmatch(line)) for line in lines) > 0.7 * len(lines)


def _split_document(text: Document) -> Iterator[Document]:
    """Split into parts of at most MAX_DOCUMENT_BYTES, at a space if possible, and never inside a character."""
    start = 0
    while len(text) - start > MAX_DOCUMENT_BYTES:
        limit = start + MAX_DOCUMENT_BYTES
        end = text.rfind(b" ", limit - MAX_DOCUMENT_BYTES // 2, limit)
        if end < 0:
            end = next(i for i in range(limit, start, -1) if text[i] >> 6 != 0b10)
        yield text[start:end]
        start = end
    yield text[start:]
