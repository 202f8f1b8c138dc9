"""Streaming the records of one file, or of one part of it.

This does not use `datasets`, which accepts a .zst file that is truncated between two lines, and reports no line
numbers.
"""

import codecs
import io
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import IO

import pyarrow as pa

from ..errors import UserError, summarize_error
from . import text
from .arrow import ArrowReader
from .conll import read_conll
from .delimited import Header, read_delimited
from .json_values import is_json_lines, read_json_lines, read_json_values
from .markdown import read_sections
from .options import FormatOptions, parse_file_name
from .records import NOT_UTF8, FormatError, LineReader, Record
from .streams import ByteRange, SourceFile, count_lines, decompress_stream, find_line_start, open_file

HEAD_BYTES = 2**16
SPLITTABLE_FORMATS = ("parquet", "json", "text", "wiki")


class FileReader:
    """Reads `file` in the format that its name and `options` select. See `ArrowReader` for `only_column`."""

    def __init__(self, file: SourceFile, options: FormatOptions, only_column: str | None = None) -> None:
        self.file = file
        self.options = options
        self.only_column = only_column
        self.format = options.select_format(file.url)
        self.codec = parse_file_name(file.url).codec
        # Reading sets these three. `get_bytes_read` counts the stored bytes that the records so far account for.
        self.header: Header | None = None
        self.schema: pa.Schema | None = None
        self.get_bytes_read: Callable[[], float] = lambda: 0
        self._start = 0

    def count_parts(self) -> int:
        """Return how many parts of the file can be read without reading what precedes them."""
        if self.codec or self.format not in SPLITTABLE_FORMATS:
            return 1
        with self.translate_errors(), open_file(self.file) as raw:
            if self.format == "parquet":
                return ArrowReader(self.file.url, raw, is_parquet=True).count_parts()
            return sys.maxsize if self._has_record_per_line(self.read_head(raw)) else 1

    def read_records(self, part: int = 0, part_count: int = 1) -> Generator[Record]:
        """The parts, in order, yield each record once. If the format cannot be split, part 0 yields them all.

        Lines are numbered from the start of the part. Call this under `translate_errors`.
        """
        with open_file(self.file) as raw:
            if self.format in ("parquet", "arrow"):
                reader = ArrowReader(self.file.url, raw, self.format == "parquet", self.only_column)
                self.schema = reader.schema
                position = 0
                self.get_bytes_read = lambda: reader.fraction_read * self.file.size or position
                for record in reader.read_records(part, part_count):
                    position = 0 if reader.parquet else raw.tell()
                    yield record
                return
            head = self.read_head(raw)
            self.check_head(head)
            bounds = [0, self.file.size]
            if part_count > 1 and not self.codec and self._has_record_per_line(head):
                bounds = [find_line_start(raw, self.file.size * number // part_count) for number in (part, part + 1)]
            elif part:
                return
            self._start = raw.seek(bounds[0])
            stored = ByteRange(raw, bounds[1] - bounds[0])
            newline = "" if self.format in ("csv", "tsv") else None
            stream = io.TextIOWrapper(decompress_stream(stored, self.codec), "utf-8-sig", "surrogateescape", newline)
            lines = LineReader(self.file.url, stream)
            # The stream reads ahead of the lines.
            self.get_bytes_read = lambda: stored.bytes_read if self.codec else lines.byte_count or stored.bytes_read
            yield from self._parse_lines(lines, head)

    def check_head(self, head: str) -> None:
        """Reject a file whose start contradicts its format."""
        if head.startswith(("\udcff\udcfe", "\udcfe\udcff")) or head[1:4:2] == "\0\0":  # UTF-16
            raise FormatError(self.file.url, 1, NOT_UTF8)

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        try:
            yield
        except FormatError as error:
            if self._start:
                with open_file(self.file) as raw:
                    line = error.line + count_lines(raw, self._start)
                raise type(error)(error.file, line, error.cause) from None
            raise
        except UserError:
            raise
        except Exception as error:  # each decompressor, and pyarrow, raises its own types
            remedy = "" if isinstance(error, PermissionError) else " If it is truncated or corrupt, download it again."
            raise UserError(f"Cannot read {self.file.url}: {summarize_error(error)}.{remedy}") from error

    def read_head(self, raw: IO[bytes]) -> str:
        content = decompress_stream(ByteRange(raw, self.file.size), self.codec).read(HEAD_BYTES)
        return codecs.decode(content, "utf-8-sig", "surrogateescape")

    def _has_record_per_line(self, head: str) -> bool:
        if self.format != "text":
            return (self.format == "json" or (self.format == "wiki" and head[:1] == "{")) and is_json_lines(head)
        return self.options.sample_by == "line" or (self.options.sample_by == "auto" and not text.is_hard_wrapped(head))

    def _parse_lines(self, lines: LineReader, head: str) -> Iterator[Record]:
        match self.format:
            case "json" if is_json_lines(head):
                return read_json_lines(lines)
            case "json":
                return read_json_values(lines, self.only_column or "text")
            case "csv" | "tsv":
                self.header, rows = read_delimited(lines, self.options, is_tsv=self.format == "tsv")
                return rows
            case "conll":
                return read_conll(lines, self.options)
            case "fasta":
                return text.read_fasta(lines)
            case "fasttext":
                return text.read_fasttext(lines)
            case "wiki":
                return text.read_wiki_articles(lines)
        sample_by = self.options.sample_by
        source: LineReader | list[str] = lines
        if self.format == "markdown" or sample_by == "file":
            content = lines.read_all()
            texts = list(filter(str.strip, read_sections(content))) if self.format == "markdown" else [content]
            if sample_by in ("auto", "file"):
                texts = texts if sample_by == "auto" else ["".join(texts)]
                return (Record(lines.file, 1, text.TEXT_COLUMNS, (item,)) for item in texts)
            source = "".join(texts).splitlines(keepends=True)
        if sample_by == "line" or self._has_record_per_line(head):
            return text.read_lines(lines.file, source)
        return text.read_paragraphs(lines.file, source, is_wrapped=sample_by == "auto")
