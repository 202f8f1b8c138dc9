"""Reading texts whose words are tagged, or whose characters are covered by labeled spans."""

import itertools
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from ..errors import UserError
from ..formats.records import Record, format_columns
from ..formats.tables import Table
from .columns import TextColumns, get_text, peek_table
from .labels import FirstLocations, format_label, get_class_name, parse_list_cell
from .spans import OUTSIDE_TAG, PREFIXED_TAG, Span, decode_spans, has_spans
from .task import Examples

logger = logging.getLogger(__name__)

WORD_COLUMNS = "tokens", "words"
LABEL_STUDIO_COLUMNS = "data", "annotations"
# In order of preference.
ANNOTATION_COLUMNS = "ner_tags", "tags", "label", "labels", "entities", "spans", "annotations"


class Annotation(NamedTuple):
    """The label of an example. A list of words has the text of those words, joined by spaces."""

    word_lengths: list[int] | None
    spans: list[Span]  # in characters, sorted

    def list_word_starts(self) -> list[int]:
        """The last item is one past the end of the text."""
        return list(itertools.accumulate((length + 1 for length in self.word_lengths or ()), initial=0))


class TaggedColumn(NamedTuple):
    """The column of a text, or of a list of words. A text is never changed, so that offsets refer to it."""

    names: list[str]
    column_index: int
    has_words: bool

    @classmethod
    def find(cls, table: Table, names: Sequence[str] | None, prefers_words: bool = False) -> Self:
        """This reads the first of `table.records`."""
        if names and len(names) > 1:
            raise UserError(f"Tagging reads one column, and task.text_columns has {len(names)}.")
        usual_names = (*WORD_COLUMNS, "text") if prefers_words else ("text", *WORD_COLUMNS)
        names = names or list(filter(table.has_column, usual_names))[:1]
        (name,), (index,) = TextColumns.find(table, names)
        first = next(table.records, None)
        has_words = name.lower() in WORD_COLUMNS or bool(first and isinstance(first.values[index], list))
        return cls([name], index, has_words)

    def read_example(self, record: Record) -> tuple[tuple[str, ...], Annotation]:
        if not self.has_words:
            return (get_text(record, self.column_index),), Annotation(None, [])
        words = _read_items(record, self.column_index)
        if any(isinstance(word, list | dict | None) for word in words):
            raise UserError(f"{record.location}: '{self.names[0]}' must be a list of words.")
        words = list(map(str, words))
        return (" ".join(words),), Annotation(list(map(len, words)), [])


class AnnotatedTexts(NamedTuple):
    column_name: str
    examples: Examples
    label_locations: FirstLocations
    is_chunked: bool  # false if every word has a label of its own


def has_annotations(table: Table, label_column: str) -> bool:
    """Return whether a table has lists of words, or lists of spans, as opposed to labels of whole texts."""
    if not (name := _find_annotation_column(table, label_column)):
        return False
    index = table.find_column(name, "task.label_column")
    items = (item for record in table.records for item in parse_list_cell(record.values[index]) or ())
    return any(map(table.has_column, WORD_COLUMNS)) or isinstance(next(items, None), list | dict)


def read_annotated_texts(
    table: Table, text_columns: list[str] | None, label_column: str, tag_names: list[str] | None
) -> AnnotatedTexts:
    """`tag_names` are the names of tags that are integers, if the table does not have them."""
    if all(map(table.has_column, LABEL_STUDIO_COLUMNS)):
        table = _flatten_label_studio(table, text_columns[0] if text_columns else "text")
    index = table.find_column(_find_annotation_column(table, label_column) or label_column, "task.label_column")
    head, table = peek_table(table)
    first_items = [item for record in head for item in _read_items(record, index)]
    has_tags = bool(first_items) and not isinstance(first_items[0], list | dict)
    column = TaggedColumn.find(
        table._replace(records=iter(head)), text_columns, prefers_words=has_tags or not table.has_column("text")
    )
    if has_tags or column.has_words:
        result = _read_tags(table, column._replace(has_words=True), index, table.get_class_names(index) or tag_names)
    else:
        result = AnnotatedTexts(column.names[0], Examples(), {}, True)
        for record in table.records:
            texts, _ = column.read_example(record)
            spans = _read_spans(_read_items(record, index), texts[0], record.location)
            result.examples.texts.append(texts)
            result.examples.labels.append(Annotation(None, spans))
            for span in spans:
                result.label_locations.setdefault(span.label, record.location)
    examples = result.examples.select(i for i, (text,) in enumerate(result.examples.texts) if text.strip())
    if not examples:
        raise UserError(f"{table.name} has no examples with text in '{column.names[0]}'.")
    if skipped_count := len(result.examples) - len(examples):
        logger.warning("%s: skipped %d row(s) that have no text.", table.name, skipped_count)
    return result._replace(examples=examples)


def _find_annotation_column(table: Table, label_column: str) -> str | None:
    return next(filter(table.has_column, ANNOTATION_COLUMNS if label_column == "label" else [label_column]), None)


def _read_items(record: Record, index: int) -> list[Any]:
    """Read a list, or a text whose items are separated by spaces."""
    if (items := parse_list_cell(record.values[index])) is not None:
        return items
    text = get_text(record, index).strip()
    if text.startswith(("['", '["', "[[", "[{", "[(")) and text.endswith("]"):
        raise UserError(f"{record.location}: '{record.columns[index]}' is not a valid list. Write it as JSON.")
    return text.split()


def _read_tags(table: Table, column: TaggedColumn, index: int, tag_names: list[str] | None) -> AnnotatedTexts:
    examples = Examples()
    tag_lists = []
    tags_by_value: dict[Any, str] = {}
    tag_locations: FirstLocations = {}
    for record in table.records:
        texts, annotation = column.read_example(record)
        values = _read_items(record, index)
        if len(values) != (word_count := len(annotation.word_lengths or ())):
            raise UserError(f"{record.location}: {len(values)} tag(s) for {word_count} word(s). Give each word a tag.")
        for value in values:
            if isinstance(value, list | dict) or value not in tags_by_value:
                tags_by_value[value] = _parse_tag(value, tag_names, record.location)
                tag_locations.setdefault(tags_by_value[value], record.location)
        examples.texts.append(texts)
        examples.labels.append(annotation)
        tag_lists.append([tags_by_value[value] for value in values])
    if len(tag_lists) > 1 and max(map(len, tag_lists)) == 1:
        raise UserError(f"Each row of {table.name} is one word. Remove any header, and set task.format=conll.")
    if any(map(PREFIXED_TAG.fullmatch, tag_locations)):
        for tag, location in tag_locations.items():
            if tag != OUTSIDE_TAG and not PREFIXED_TAG.fullmatch(tag):
                raise UserError(f"{location}: the tag '{tag}' is neither O nor of the form B-NAME, as the others are.")
    is_chunked = has_spans(tag_locations)
    for annotation, tags in zip(examples.labels, tag_lists, strict=True):
        starts = annotation.list_word_starts()
        spans = decode_spans(tags, is_chunked)
        annotation.spans.extend(Span(starts[start], starts[end] - 1, label) for start, end, label in spans)
    labels = {span.label: at for tag, at in reversed(tag_locations.items()) for span in decode_spans([tag])}
    return AnnotatedTexts(column.names[0], examples, labels, is_chunked)


def _parse_tag(value: Any, tag_names: list[str] | None, location: str) -> str:
    if not (tag := format_label(value, location)):
        raise UserError(f"{location}: a tag is missing. Give each word a tag.")
    if not tag.removeprefix("-").isdecimal() or tag in (tag_names or ()):
        return tag
    if not tag_names:
        raise UserError(f"{location}: the tag {tag} is a number. Set task.labels to the tags' names, in order.")
    return get_class_name(int(tag), tag_names, location)


def _read_spans(items: list[Any], text: str, location: str) -> list[Span]:
    spans = sorted({_parse_span(item, text, location) for item in items})
    for first, second in itertools.pairwise(spans):
        if second.start < first.end:
            raise UserError(f"{location}: the spans {list(first)} and {list(second)} overlap. Keep one of them.")
    return spans


def _parse_span(item: Any, text: str, location: str) -> Span:
    """Read the forms of doccano, Label Studio and spaCy. Spaces at the ends are not part of a span."""
    match item:
        case (
            [int(start), int(end), str(label)]
            | {"start": int(start), "end": int(end), "label": str(label)}
            | {"start": int(start), "end": int(end), "labels": [str(label)]}
            | {"start_offset": int(start), "end_offset": int(end), "label": str(label)}
        ) if label.strip():
            covered = text[start:end]
        case _:
            raise UserError(f"{location}: {str(item)[:80]} is not a span. Expected a start, an end and one label.")
    if not (0 <= start < end <= len(text) and covered.strip()):
        raise UserError(f"{location}: the span {start} to {end} covers no word of the text of {len(text)} characters.")
    if isinstance(item, dict) and str(item.get("text") or covered).replace("\\n", "\n").split() != covered.split():
        raise UserError(
            f"{location}: the span {start} to {end} covers '{covered[:40]}', and its text is '{item['text'][:40]}'. "
            "Offsets must count Unicode characters from 0, with an exclusive end."
        )
    return Span(end - len(covered.lstrip()), start + len(covered.rstrip()), format_label(label, location))


def _flatten_label_studio(table: Table, text_key: str) -> Table:
    """Convert Label Studio's full JSON export to a text and a list of spans for each annotated task."""
    data_index, annotations_index = (table.find_column(name, "task.label_column") for name in LABEL_STUDIO_COLUMNS)
    columns = [text_key, "label"]
    records = []
    skipped_count = 0
    for record in table.records:
        match record.values[data_index], record.values[annotations_index] or []:
            case dict(data), list(annotations) if all(isinstance(item, dict) for item in annotations):
                results = [item.get("result") or [] for item in annotations if not item.get("was_cancelled")]
            case _:
                raise UserError(f"{record.location}: this is not a task of Label Studio's JSON export.")
        if text_key not in data:
            raise UserError(f"{record.location}: no '{text_key}'. Set task.text_columns to: {format_columns([*data])}.")
        if len(results) > 1:
            raise UserError(f"{record.location}: the text has {len(results)} annotations. Export one for each text.")
        skipped_count += not results
        for result in results:
            spans = [item.get("value") for item in result if isinstance(item, dict) and item.get("type") == "labels"]
            records.append(record._replace(columns=columns, values=[data[text_key], spans]))
    if skipped_count:
        logger.warning("%s: skipped %d text(s) that have no annotation.", table.name, skipped_count)
    return Table(table.name, columns, iter(records))
