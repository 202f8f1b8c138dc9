"""CoNLL's layout: a word on each line, and a blank line after each sentence."""

import itertools
import re
from collections.abc import Iterator

from .options import FormatOptions
from .records import LineReader, Record

CONLLU_COLUMNS = ["id", "tokens", "lemma", "tags", "xpos", "feats", "head", "deprel", "deps", "misc"]
# `#` alone is a word too: "# O".
COMMENT = re.compile(r"# ?[\w.:-]+ ?=|# new(?:doc|par)\s*$|# id ")
INSERTED_WORD_ID = re.compile(r"\d+[-.]\d+")  # CoNLL-U's multiword tokens and empty nodes
TAG = re.compile(r"O|[BIESLU]-\S+")
HEAD_SENTENCES = 100

type Sentence = list[tuple[int, str]]


def read_conll(lines: LineReader, options: FormatOptions) -> Iterator[Record]:
    """Yield a record for each sentence. Each of its values is a list with an item for each word."""
    sentences = _read_sentences(lines)
    head = list(itertools.islice(sentences, HEAD_SENTENCES))
    if not (word_lines := [line for sentence in head for _, line in sentence if not line.startswith("#")]):
        return
    split_line = re.compile(r" *\t *" if "\t" in word_lines[0] else "[ \t]+").split
    width = len(options.column_names or split_line(word_lines[0]))
    remedy = f"Set {options.section}.column_names, such as [tokens,tags]."

    def parse_sentence(sentence: Sentence) -> tuple[int, list[list[str]]]:
        rows: list[list[str]] = []
        for number, line in sentence:
            cells = split_line(line)
            if not rows and line.startswith("#") and (len(cells) != width or COMMENT.match(line)):
                continue
            if len(cells) != width:
                raise lines.make_error(f"{len(cells)} column(s) where {width} are expected. Correct the line.", number)
            if width != len(CONLLU_COLUMNS) or not INSERTED_WORD_ID.fullmatch(cells[0]):
                rows.append(cells)
        return sentence[0][0], list(map(list, zip(*rows, strict=True)))

    parsed_head = [item for item in map(parse_sentence, head) if item[1]]
    is_numbered = not options.column_names and width > 1 and all(_is_numbering(values[0]) for _, values in parsed_head)
    columns = list(options.column_names or _name_columns(width, is_numbered))
    if not options.column_names and width > 1:
        words = {word for _, values in parsed_head for word in values[columns.index("tokens")]}
        if len(words) > 1 and all(map(TAG.fullmatch, words)):
            raise lines.make_error(f"the column of the words holds tags. {remedy}", parsed_head[0][0])
    for number, values in itertools.chain(parsed_head, map(parse_sentence, sentences)):
        if values and is_numbered and not _is_numbering(values[0]):
            raise lines.make_error(f"unlike the first sentences, this one does not number its words. {remedy}", number)
        if values:
            yield Record(lines.file, number, columns, values)


def _read_sentences(lines: LineReader) -> Iterator[Sentence]:
    numbered = ((lines.line_number, line.strip(" \t\n")) for line in lines)
    for is_word, group in itertools.groupby(numbered, lambda item: bool(item[1]) and "-DOCSTART-" not in item[1]):
        if is_word:
            yield list(group)


def _is_numbering(cells: list[str]) -> bool:
    first = int(cells[0] != "0")
    return cells == list(map(str, range(first, first + len(cells))))


def _name_columns(width: int, is_numbered: bool) -> list[str]:
    """The tags follow the word in a numbered file, and are last in any other."""
    if is_numbered and width == len(CONLLU_COLUMNS):
        return CONLLU_COLUMNS
    names = {0: "id", 1: "tokens", 2: "tags"} if is_numbered else {width - 1: "tags", 0: "tokens"}
    return [names.get(index, f"column_{index + 1}") for index in range(width)]
