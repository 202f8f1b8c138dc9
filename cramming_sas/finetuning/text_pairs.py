"""The examples of an embedding task: matching pairs, triplets, scored pairs or a BEIR directory."""

import re
from collections.abc import Iterator

from ..errors import UserError
from ..formats.records import Record, format_columns, normalize_column_name
from ..formats.tables import Table
from ..tasks.columns import TextColumns
from ..tasks.labels import FirstLocations, format_label, parse_targets
from ..tasks.retrieval import is_beir_path, read_beir_split
from ..tasks.task import Examples
from .sources import TaskSource, log_skipped_rows

DEFAULT_PAIR_COLUMNS = (
    ("anchor", "positive"),
    ("query", "positive"),
    ("query", "document"),
    ("query", "passage"),
    ("query", "answer"),
    ("question", "answer"),
    ("sentence1", "sentence2"),
    ("text1", "text2"),
)
BEIR_COLUMNS = ["query", "document"]
NEGATIVE_COLUMN = re.compile(r"(hard)?negative\d*")
SCORE_COLUMNS = "score", "similarity"


class MatchingTexts(Examples):
    """Each example has an anchor, a text that matches it, and any number of texts that do not."""


class ScoredPairs(Examples):
    """Each example has two texts, and their similarity on any scale."""


def read_embedding_split(source: TaskSource, split: str) -> tuple[list[str], Examples]:
    """Return the names of the text columns, and the examples."""
    if (path := source.get_path(split)) and is_beir_path(path):
        examples = read_beir_split(path, split)
        if split != "train":
            return BEIR_COLUMNS, examples
        pairs = examples.list_relevant_pairs()
        return BEIR_COLUMNS, MatchingTexts(pairs.texts, pairs.labels)

    names = source.settings.text_columns or []
    table = source.open_table(split, [*names, *(name for pair in DEFAULT_PAIR_COLUMNS for name in pair)])
    # The validation file may have its own layout, such as scored pairs beside training triplets.
    has_own_layout = split != source.split_names[0] and not all(map(table.has_column, names))
    columns = _find_text_columns(table, [] if has_own_layout else names)
    score_index = _find_score_column(table, columns, source, split)
    rows = []
    labels = []
    label_locations: FirstLocations = {}
    for record, texts in read_complete_rows(table, columns):
        if texts[1] in texts[2:]:
            raise UserError(f"{record.location}: the same text is both the positive and a negative.")
        rows.append(texts)
        if score_index is not None:
            labels.append(format_label(record.values[score_index], record.location))
            label_locations.setdefault(labels[-1], record.location)
    if len(label_locations) < 2:
        return columns.names, MatchingTexts(rows, [1] * len(rows))
    if split == "train":
        raise UserError(
            f"{table.name} labels its pairs, as in {list(label_locations.values())[1]}, and training takes every row "
            f"as a match. Keep only the matching rows, and remove the column of labels."
        )
    scores = parse_targets(label_locations)
    return columns.names, ScoredPairs(rows, [scores[label] for label in labels])


def _find_text_columns(table: Table, names: list[str]) -> TextColumns:
    if not names:
        pairs = [pair for pair in DEFAULT_PAIR_COLUMNS if all(map(table.has_column, pair))]
        negatives = [name for name in table.columns if NEGATIVE_COLUMN.fullmatch(normalize_column_name(name))]
        names = [*pairs[0], *negatives] if len(pairs) == 1 else []
    if len(names) < 2:
        raise UserError(
            f"Set task.text_columns=[ANCHOR,POSITIVE] or [ANCHOR,POSITIVE,NEGATIVE] to columns of {table.name}: "
            f"{format_columns(table.columns)}."
        )
    return TextColumns.find(table, names)


def _find_score_column(table: Table, columns: TextColumns, source: TaskSource, split: str) -> int | None:
    """A column named `positive`, or a negative beside it, states that the rows match whatever else they hold."""
    name = source.settings.label_column
    is_default_name = name == "label"
    if len(columns.names) > 2 or (is_default_name and normalize_column_name(columns.names[1]) == "positive"):
        return None
    candidates = [each for each in ([name, *SCORE_COLUMNS] if is_default_name else [name]) if table.has_column(each)]
    if len(candidates) > 1:
        raise UserError(f"{table.name} has both '{candidates[0]}' and '{candidates[1]}'. Set task.label_column.")
    if not candidates and (is_default_name or split == "train"):
        return None
    return table.find_column(candidates[0] if candidates else name, "task.label_column")


def read_complete_rows(table: Table, columns: TextColumns) -> Iterator[tuple[Record, tuple[str, ...]]]:
    """Skip a row that has none of the texts, and reject one that lacks some."""
    empty_locations = []
    row_count = 0
    for record in table.records:
        if not any(texts := columns.read_texts(record)):
            empty_locations.append(record.location)
        elif not all(texts):
            raise UserError(
                f"{record.location}: '{columns.names[texts.index('')]}' is empty. Fill in or remove the row."
            )
        else:
            row_count += 1
            yield record, texts
    if not row_count:
        raise UserError(f"{table.name} has no rows with text in {format_columns(columns.names)}.")
    log_skipped_rows(empty_locations, "no text")
