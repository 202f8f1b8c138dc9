"""CSV and TSV, as programs and spreadsheets write them."""

import csv
import itertools
import logging
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..storage.spreadsheets import DELIMITERS
from . import records
from .options import FormatOptions
from .records import LineReader, NoDocumentsError, Record, format_columns, normalize_column_name

logger = logging.getLogger(__name__)

NO_DELIMITER = "\x1f"  # for a single column, in which a spreadsheet quotes only its own locale's delimiter
MAX_TITLE_LINES = 100
HEAD_CHARACTERS = 2**16
QUOTING_LOOKAHEAD_CHARACTERS = 2**20
# A whole cell in quotes. The lookahead may end inside one.
QUOTED_CELL = re.compile(r'(?<![^\t\r\n]) *+"((?:[^"]++|"")*+)(?:" *+(?![^\t\r\n])|(\Z))')


class Header(NamedTuple):
    line: int  # 0 if the file has none
    delimiter: str
    names: list[str]


def read_delimited(lines: LineReader, options: FormatOptions, is_tsv: bool) -> tuple[Header, Iterator[Record]]:
    csv.field_size_limit(max(csv.field_size_limit(), records.MAX_LINE_CHARACTERS))
    stream = iter(lines)
    head = [*itertools.islice(stream, options.header_line or 0), *_read_ahead(stream, HEAD_CHARACTERS)]
    if not any(map(str.strip, head)):
        return Header(0, ",", []), iter(())
    header = _find_header(lines, head, options, is_tsv)
    is_header_quoted = bool(header.line) and '"' in head[header.line - 1]
    rows = _split_rows(lines, itertools.chain(head[header.line :], stream), header, is_header_quoted, options)
    names = list(options.column_names or header.names)
    return header._replace(names=names), _check_rows(lines, rows, header, names, options)


def _read_ahead(lines: Iterable[str], character_count: int) -> Iterator[str]:
    for line in lines:
        yield line
        if (character_count := character_count - len(line)) <= 0:
            return


def _split_line(line: str, delimiter: str) -> list[str]:
    """Return the stripped cells, up to the last that is not empty."""
    cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _find_header(lines: LineReader, head: list[str], options: FormatOptions, is_tsv: bool) -> Header:
    """The header is the line with the most known names, unless that line can also be read as a data row."""
    section = options.section
    known_names = set(map(normalize_column_name, options.known_columns)) - {""}
    delimiters = {None: DELIMITERS, "tab": "\t", "\\t": "\t"}.get(options.delimiter, options.delimiter or "")
    numbers = [number for number, line in enumerate(head, start=1) if line.strip(DELIMITERS + " \r\n")] or [1]
    numbers = [min(options.header_line, len(head))] if options.header_line else numbers[:MAX_TITLE_LINES]

    def count_known_names(header: Header) -> int:
        return len(known_names.intersection(map(normalize_column_name, header.names)))

    if options.column_names:
        delimiter = _select_delimiter(lines, head[numbers[0] - 1 :], numbers[0], delimiters, options, is_tsv)
        names = _split_line(head[numbers[0] - 1], delimiter) if options.header_line else list(options.column_names)
        return Header(options.header_line or 0, delimiter, names)
    candidates = [Header(n, mark, _split_line(head[n - 1], mark)) for n in numbers for mark in delimiters]
    header = max(candidates, key=lambda item: (count_known_names(item), -item.line, len(item.names)))
    remedy = f"Set {section}.header_line to the header's line, or {section}.column_names if the file has no header."
    if not count_known_names(header) and not options.header_line:
        if header.names and header.names[0].startswith("__label__"):
            raise lines.make_error(f"this is fastText's format. Set {section}.format=fasttext.", header.line)
        raise NoDocumentsError(
            lines.file,
            header.line,
            f"no header with the column '{options.known_columns[0]}'. This line has {format_columns(header.names)}. If "
            f"it is the header, set {options.column_settings}. If the header is missing, set {section}.column_names.",
        )
    if any(count_known_names(other) for other in candidates if other.line < header.line):
        raise lines.make_error(f"this line and one above it may each be the header. {remedy}", header.line)
    if len(header.names) == 1 and not options.delimiter:
        padding = [mark for mark in DELIMITERS if mark in head[header.line - 1]]
        header = header._replace(delimiter=padding[0] if padding else "\t" if is_tsv else NO_DELIMITER)
    if count_known_names(header) == 1 and not options.header_line:
        rows = [_split_line(line, header.delimiter) for line in head]
        above = [row for row in rows[: header.line - 1] if row and not row[0].startswith(("#", "sep="))]
        is_set_apart = not rows[header.line - 2] and any(rows[header.line : header.line + 1])
        index = next(i for i, name in enumerate(header.names) if normalize_column_name(name) in known_names)
        name = header.names[index]
        if any(len(row) >= len(header.names) for row in above) and not is_set_apart:
            raise lines.make_error(f"'{name}' may be a column's name, or a value of a row. {remedy}", header.line)
        if sum(row[index : index + 1] == [name] and row != header.names for row in rows) > 1:
            raise lines.make_error(f"'{name}' is also a value in its column, so this is a row. {remedy}", header.line)
    return header


def _select_delimiter(
    lines: LineReader, head: list[str], line_number: int, delimiters: str, options: FormatOptions, is_tsv: bool
) -> str:
    """Return the one delimiter that gives the first rows a cell for each of `options.column_names`."""
    width = len(options.column_names or ())
    if options.delimiter or (is_tsv and (width == 1 or any("\t" in line for line in head))):
        return delimiters if options.delimiter else "\t"
    if width == 1:
        return NO_DELIMITER
    matches = []
    for delimiter in delimiters:
        rows = [row for row in csv.reader(head, delimiter=delimiter, skipinitialspace=True) if any(map(str.strip, row))]
        if all(len(row) >= width and not "".join(row[width:]).strip() for row in rows[:-1] or rows):
            matches.append(delimiter)
    if len(matches) != 1:
        cause = f"{len(matches)} of {list(delimiters)} split each row into the {width} {options.section}.column_names"
        raise lines.make_error(f"{cause}. Check them, or set {options.section}.delimiter.", line_number)
    return matches[0]


def _split_rows(
    lines: LineReader, stream: Iterator[str], header: Header, is_header_quoted: bool, options: FormatOptions
) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's line number and cells."""
    number = header.line
    quoting = "quoted" if options.quoting == "auto" and header.delimiter != "\t" else options.quoting
    has_unquoted: set[str] = set()
    if quoting == "auto":
        for line in stream:
            if '"' in line:
                ahead = [line, *_read_ahead(stream, QUOTING_LOOKAHEAD_CHARACTERS)]
                is_quoted = is_header_quoted or _is_quoted(ahead, len(header.names), has_unquoted)
                if is_quoted is None and not options.prefers_literal_quotes:
                    raise lines.make_error(
                        "the quotes from here on may enclose cells that span lines, or be text. "
                        f"Set {options.section}.quoting=quoted or literal.",
                        number + 1,
                    )
                quoting = "quoted" if is_quoted else "literal"
                stream = itertools.chain(ahead, stream)
                break
            has_unquoted.update(mark for mark in ",;" if mark in line)
            number += 1
            yield number, line.rstrip("\r\n").split("\t")
    if quoting == "literal":
        yield from enumerate((line.rstrip("\r\n").split(header.delimiter) for line in stream), start=number + 1)
        return
    reader = csv.reader(stream, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    offset = number
    try:
        for cells in reader:
            yield number + 1, cells
            number = offset + reader.line_num
    except csv.Error as error:
        raise lines.make_error(
            f'unbalanced quotes ({error}). Enclose the text in "...", and write each quote inside it as "". '
            f"If no cell is quoted, set {options.section}.quoting=literal.",
            number + 1,
        ) from None


def _is_quoted(lines: list[str], width: int, unquoted_marks: set[str]) -> bool | None:
    """Return whether a CSV writer put the quotes into these tab-separated lines, or None if both readings hold."""
    text = "".join(lines)
    matches = list(QUOTED_CELL.finditer(text))
    is_complete = len(text) - len(lines[0]) < QUOTING_LOOKAHEAD_CHARACTERS
    if '"' in (remainder := QUOTED_CELL.sub("\0", text)) or (is_complete and matches[-1][2] is not None):
        return False
    cells = [match[1] for match in matches]
    if spanning := [cell for cell in cells if "\n" in cell or "\r" in cell]:
        if any(line.strip() and line.count("\t") < width - 1 for line in lines):
            return True
        enclosed = [line for cell in spanning for line in cell.splitlines()[1:-1] if line.strip()]
        return False if width > 1 and len(enclosed) > 1 and not any(line[0] == "\t" for line in enclosed) else None
    if any('"' in cell or "\t" in cell for cell in cells):
        return True
    # No cell needed its quotes. Writers also quote whole columns, and Excel each cell with the locale's list separator.
    rows = [tuple(cell == "\0" for cell in line.split("\t")) for line in remainder.splitlines() if line.strip()]
    if len(set(rows)) == 1 and (len(rows) > 1 or all(rows[0])):
        return True
    return any(mark not in remainder and all(mark in cell for cell in cells) for mark in set(",;") - unquoted_marks)


def _check_rows(
    lines: LineReader, rows: Iterator[tuple[int, list[str]]], header: Header, names: list[str], options: FormatOptions
) -> Iterator[Record]:
    width = len(names)
    last_name = header.names[-1] if header.names else ""
    for number, cells in rows:
        if not any(map(str.strip, cells)):
            continue
        if len(cells) != width:
            # Spreadsheets omit empty cells at the end of a row. With a quote, the row is part of a broken cell.
            is_broken = len(cells) < width and (options.on_malformed_row or any('"' in cell for cell in cells))
            if is_broken or any(map(str.strip, cells[width:])):
                error = lines.make_error(
                    f"{len(cells)} field(s) where the header has {width}. Remove the line, or quote each text that "
                    f"contains {header.delimiter!r} or a line break.",
                    number,
                )
                if options.on_malformed_row is None:
                    raise error
                options.on_malformed_row(error)
                continue
            cells = cells[:width] + [None] * (width - len(cells))  # type: ignore[list-item]
        if last_name in (cells[-1] or "") and _is_repeated_header(cells, header, number):
            logger.info("%s, line %d: skipped a repeated header.", lines.file, number)
            continue
        yield Record(lines.file, number, names, cells)


def _is_repeated_header(cells: list[str], header: Header, line_number: int) -> bool:
    """Concatenated files repeat the header. In a single column it cannot be told from a value, which is kept."""
    return (len(cells) > 1 or line_number == 1) and [(cell or "").strip('\ufeff" ') for cell in cells] == header.names
