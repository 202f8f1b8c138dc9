"""Plain text, and the formats that mark its lines: FASTA, fastText and WikiExtractor's output."""

import html
import itertools
import re
from collections.abc import Iterable, Iterator

from . import records
from .json_values import parse_json_line
from .records import LineReader, Record

TEXT_COLUMNS = ("text",)
SENTENCE_END = re.compile(r"[.!?。！？।؟…][\"'”’»)\]」』]*$")
INNER_SENTENCE_END = re.compile(r"[.!?।؟][\"'”’»)]* +\S|[。！？].")
MIN_WRAP_WIDTH = 20
MAX_WRAP_WIDTH = 132
# Wrapped prose without blank lines is cut after this many characters, at the next line that ends a sentence.
MAX_WRAPPED_CHARACTERS = 4096
FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)")


def is_hard_wrapped(head: str) -> bool:
    """Return whether most lines fill a fixed width and end in mid-sentence, while sentences end inside lines."""
    lines = [line.rstrip() for line in head.splitlines()]
    continued = [line for line, following in itertools.pairwise(lines) if line and following]
    if not continued:
        return False
    width = sorted(map(len, continued))[int(0.9 * len(continued))]
    broken_count = sum(len(line) >= 0.75 * width and not SENTENCE_END.search(line[-8:]) for line in continued)
    return (
        MIN_WRAP_WIDTH <= width <= MAX_WRAP_WIDTH
        and broken_count >= 0.6 * len(continued)
        and any(SENTENCE_END.search(line[-8:]) for line in lines)
        and sum(bool(INNER_SENTENCE_END.search(line)) for line in lines) >= len(continued) // 20
    )


def read_lines(file: str, lines: Iterable[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, start=1):
        if not line.isspace():  # `Record(...)` would take as long as reading the line
            yield tuple.__new__(Record, (file, number, TEXT_COLUMNS, (line,), "line"))


def read_paragraphs(file: str, lines: Iterable[str], is_wrapped: bool = False) -> Iterator[Record]:
    """Join the lines between blank lines."""
    parts: list[str] = []
    length = 0
    for number, line in enumerate(itertools.chain(lines, [""]), start=1):
        if line := line.strip():
            parts.append(line)
            length += len(line)
        is_long = is_wrapped and length > MAX_WRAPPED_CHARACTERS and SENTENCE_END.search(line[-8:])
        if parts and (not line or is_long or length > records.MAX_LINE_CHARACTERS):
            yield Record(file, number - len(parts) + bool(line), TEXT_COLUMNS, (" ".join(parts),))
            parts = []
            length = 0


def read_fasttext(lines: LineReader) -> Iterator[Record]:
    for line in lines:
        if not line.isspace():
            values = FASTTEXT_LABEL.findall(line), FASTTEXT_LABEL.sub("", line).strip()
            yield Record(lines.file, lines.line_number, ("label", "text"), values)


def read_fasta(lines: LineReader) -> Iterator[Record]:
    """Yield each record's header and its sequence, without line breaks."""
    header = None
    parts: list[str] = []
    for line in itertools.chain(lines, [">"]):
        if line.startswith(">"):
            if header:
                yield Record(lines.file, header[0], ("id", "text"), (header[1], "".join(parts)))
            header = lines.line_number, line[1:].strip()
            parts = []
        elif line.strip() and not line.startswith(";"):
            if not header:
                raise lines.make_error("expected '>', which starts a FASTA record.")
            parts.append(line.strip())


def read_wiki_articles(lines: LineReader) -> Iterator[Record]:
    """Read the text between each `<doc ...>` line and its `</doc>`, or each line that `--json` wrote."""
    stream = iter(lines)
    for line in stream:
        if line.startswith("{"):
            yield parse_json_line(lines, line)
        elif line.startswith("<doc "):
            number = lines.line_number
            parts = []
            while (part := next(stream, "")) and not part.startswith("</doc>"):
                parts.append(part)
            if not part:
                raise lines.make_error("the last article has no </doc>. The file is truncated.")
            yield Record(lines.file, number, TEXT_COLUMNS, (html.unescape("".join(parts)),))
        elif not line.isspace():
            raise lines.make_error("expected <doc ...>, which starts an article in WikiExtractor's output.")
