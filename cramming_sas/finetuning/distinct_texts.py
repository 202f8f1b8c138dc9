"""Splits whose examples consist of separate texts, each of which is stored and computed once."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ..tasks.task import Examples
from .batching import TokenizedSplit
from .tokenization import TaskTokenizer


@dataclass(frozen=True, kw_only=True)
class DistinctTextSplit(TokenizedSplit):
    """Texts with the same tokens, such as copies that differ in case or after the length limit, share a sequence."""

    sequence_indices: np.ndarray  # [examples, texts]
    is_example_truncated: np.ndarray

    @classmethod
    def tokenize(cls, examples: Examples, tokenizer: TaskTokenizer, prefix: str = "") -> Self:
        text_indices: dict[str, int] = {}
        rows = np.array([[text_indices.setdefault(t, len(text_indices)) for t in texts] for texts in examples.texts])
        sequences = tokenizer.tokenize_texts([(prefix + text,) for text in text_indices])
        first_indices: dict[bytes, int] = {}
        token_rows = np.split(sequences.inputs["input_ids"], sequences.starts[1:])
        first_copies = [first_indices.setdefault(tokens.tobytes(), index) for index, tokens in enumerate(token_rows)]
        distinct_indices, sequence_indices = np.unique(first_copies, return_inverse=True)
        return cls(
            examples,
            sequences.select(distinct_indices),
            sequence_indices=sequence_indices[rows],
            is_example_truncated=sequences.is_truncated[rows].any(1),
        )

    def count_truncated_examples(self) -> int:
        return int(self.is_example_truncated.sum())

    def get_example_indices(self) -> np.ndarray:
        return np.unique(self.sequence_indices, return_index=True)[1] // self.sequence_indices.shape[1]


def batch_without_duplicates(sequence_indices: np.ndarray, order: np.ndarray, batch_size: int) -> list[np.ndarray]:
    """Assign the examples, in `order`, to batches in which no two share a text. It takes almost linear time.

    An example joins the first batch that has room and that comes after every batch that holds one of its texts.
    """
    first_allowed = [0] * (sequence_indices.max() + 1)  # by text
    next_open = list(range(len(order) + 1))  # by batch: itself if it has room, and else a later batch
    batches: list[list[int]] = []
    for example, texts in zip(order.tolist(), sequence_indices[order].tolist(), strict=True):
        index = max(first_allowed[text] for text in texts)
        while next_open[index] != index:
            next_open[index] = next_open[next_open[index]]
            index = next_open[index]
        if index == len(batches):
            batches.append([])
        batches[index].append(example)
        if len(batches[index]) == batch_size:
            next_open[index] = index + 1
        for text in texts:
            first_allowed[text] = index + 1
    return list(map(np.array, batches))
