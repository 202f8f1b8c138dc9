"""A task, and the examples of one split."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Self

from ..errors import UserError
from ..storage.files import compute_fingerprint

DIAGNOSTIC_SPLIT = "diagnostic"


@dataclass(frozen=True)
class Task:
    name: str  # as on the Hub
    title: str  # as in tables and in GLUE's original directory names
    text_columns: tuple[tuple[str, ...], ...]  # for each text: its column on the Hub, then in the original files
    labels: tuple[str, ...]  # in the Hub's order; empty for regression
    metrics: tuple[str, ...]  # the first is the reported score
    split_sizes: dict[str, int]  # the official example counts
    extra_test_splits: tuple[str, ...] = ()
    type: str = "classification"  # a value of `task.type`

    @property
    def dev_splits(self) -> list[str]:
        return [split for split in self.split_sizes if split != "train"]

    @property
    def test_splits(self) -> list[str]:
        return [*(split.replace("validation", "test") for split in self.dev_splits), *self.extra_test_splits]

    def parse_label(self, text: str, location: str) -> float:
        """Parse a GLUE task's class name, a class id or a similarity score."""
        label = text.strip().lower().replace(" ", "_")
        if label in self.labels:
            return self.labels.index(label)
        try:
            number = float(label.replace(",", "."))
        except ValueError:
            number = -1.0
        if self.labels and number in range(len(self.labels)):
            return int(number)
        if not self.labels and 0 <= number <= 5:
            return round(number, 5)  # the Hub stores scores as float32
        expected = f"{', '.join(self.labels)}, or 0 to {len(self.labels) - 1}" if self.labels else "0 to 5"
        raise UserError(f"{location}: '{text}' is not a label of {self.title}. Expected {expected}.")


@dataclass
class Examples:
    texts: list[tuple[str, ...]] = field(default_factory=list)
    labels: list[Any] = field(default_factory=list)  # JSON values; in a test split, those of the index column
    is_labeled: bool = True

    def __len__(self) -> int:
        return len(self.labels)

    def select(self, indices: Iterable[int]) -> Self:
        indices = list(indices)
        return replace(self, texts=[self.texts[i] for i in indices], labels=[self.labels[i] for i in indices])

    @functools.cached_property
    def fingerprint(self) -> str:
        return compute_fingerprint([self.texts, self.labels])


type Splits = dict[str, Examples]
