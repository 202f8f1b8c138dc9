"""Selecting a reader, from the file's name and the settings alone."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..errors import UserError

Format = Literal[
    "auto", "text", "csv", "tsv", "json", "parquet", "arrow", "markdown", "conll", "fasta", "fasttext", "wiki"
]
Quoting = Literal["auto", "quoted", "literal"]
SampleBy = Literal["auto", "line", "paragraph", "file"]

EXTENSIONS: dict[Format, str] = {
    "json": "jsonl ndjson json",
    "markdown": "md markdown",
    "csv": "csv",
    "tsv": "tsv tab",
    "parquet": "parquet",
    "arrow": "arrow",
    "conll": "conll conllu conll03 iob iob2 bio",
    "fasta": "fasta fa faa fna ffn",
}
FORMATS = {extension: name for name, extensions in EXTENSIONS.items() for extension in extensions.split()}
CODECS = ("gz", "zst", "zstd", "xz", "bz2")
WIKI_FILE = re.compile(r"(?:.*/)?wiki_\d+(?:\.bz2)?")


class FileName(NamedTuple):
    """Both fields are part of the corpus cache key."""

    extension: str
    codec: str | None


def parse_file_name(url: str) -> FileName:
    suffixes = url.rpartition("/")[2].lower().split(".")[1:]
    codec = suffixes.pop() if suffixes and suffixes[-1] in CODECS else None
    return FileName(suffixes[-1] if suffixes else "", codec)


@dataclass(frozen=True)
class FormatOptions:
    section: str  # the prefix of the settings that errors name: "data" or "task"
    known_columns: Sequence[str] = ("text",)  # the names by which a header is recognized
    column_settings: str = "data.column"  # the settings that name those columns
    format: Format = "auto"
    fallback_format: Format = "csv"  # for an extension that names no format, such as .txt
    column_names: Sequence[str] | None = None
    header_line: int | None = None
    delimiter: str | None = None
    quoting: Quoting = "auto"
    prefers_literal_quotes: bool = False  # if both readings hold; for files whose specification has no quoting
    sample_by: SampleBy = "auto"
    on_malformed_row: Callable[[UserError], None] | None = None  # if set, a row of the wrong width is skipped

    def select_format(self, url: str) -> Format:
        if self.format != "auto":
            return self.format
        return "wiki" if WIKI_FILE.fullmatch(url) else FORMATS.get(parse_file_name(url).extension, self.fallback_format)
