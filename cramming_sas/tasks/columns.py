"""Selecting the text columns of a user's table."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, Protocol, Self

from ..errors import UserError
from ..formats.records import Record, format_columns, normalize_column_name
from ..formats.tables import Table

DEFAULT_TEXT_COLUMNS = (
    ("text",),
    ("sentence",),
    ("question", "sentence"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("text1", "text2"),
    ("sentence1", "sentence2"),
)  # a later group has priority
DEFAULT_TEXT_COLUMN_NAMES = tuple(dict.fromkeys(name for group in DEFAULT_TEXT_COLUMNS for name in group))
INDEX_COLUMNS = "", "id", "idx", "index", "unnamed:0"


class InputColumns(Protocol):
    """The columns that a model reads."""

    @property
    def names(self) -> list[str]: ...

    def read_example(self, record: Record) -> tuple[tuple[str, ...], Any]:
        """Return the record's texts, and the label of an unlabeled example."""


class TextColumns(NamedTuple):
    names: list[str]
    indices: list[int]

    @classmethod
    def find(cls, table: Table, names: Sequence[str] | None, label_indices: Collection[int] = ()) -> Self:
        """Without `names`, take the usual names, or else the only column that is neither an index nor a label."""
        names = names or next((group for group in DEFAULT_TEXT_COLUMNS[::-1] if all(map(table.has_column, group))), ())
        indices = [table.find_column(name, "task.text_columns") for name in names]
        if not names:
            normalized = enumerate(map(normalize_column_name, table.columns))
            indices = [index for index, name in normalized if index not in label_indices and name not in INDEX_COLUMNS]
            if len(indices) != 1:
                raise UserError(
                    f"No column 'text' in {table.name}. Set task.text_columns to one or two of: "
                    f"{format_columns(table.columns)}."
                )
        if shared := set(indices).intersection(label_indices):
            raise UserError(f"The column '{table.columns[min(shared)]}' is both a text and the label. Check task.*.")
        return cls([table.columns[index] for index in indices], indices)

    def read_texts(self, record: Record) -> tuple[str, ...]:
        texts = (get_text(record, index) for index in self.indices)
        return tuple(text.replace("\r\n", "\n").replace("\xa0", " ").strip() for text in texts)

    def read_example(self, record: Record) -> tuple[tuple[str, ...], Any]:
        return self.read_texts(record), None


def peek_table(table: Table) -> tuple[list[Record], Table]:
    """Return a list of the first record, if there is one, and a table that still has it."""
    head = list(itertools.islice(table.records, 1))
    return head, table._replace(records=itertools.chain(head, table.records))


def get_text(record: Record, index: int) -> str:
    if isinstance(value := record.values[index], list | dict | bytes):
        kind = type(value).__name__
        raise UserError(f"{record.location}: the column '{record.columns[index]}' has a {kind} where text is expected.")
    return "" if value is None else str(value)
