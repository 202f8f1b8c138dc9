"""Token sequences, stored end to end without padding, and their batches."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ..tasks.task import Examples

IGNORED_TARGET = -100  # the default `ignore_index` of torch's losses
# A second forward pass costs about as much as this many padding tokens.
MIN_PADDING_SAVED_BY_SPLIT = 160


@dataclass(frozen=True)
class TokenSequences:
    inputs: dict[str, np.ndarray]  # `input_ids`, and `token_type_ids` if the model reads them; each [tokens]
    lengths: np.ndarray
    pad_values: dict[str, int]  # for each of `inputs`
    is_truncated: np.ndarray

    @classmethod
    def from_lists(cls, inputs: dict[str, Sequence[Sequence[int]]], pad_values: dict[str, int]) -> Self:
        lengths = np.array([len(ids) for ids in inputs["input_ids"]], np.int64)
        arrays = {name: np.fromiter(itertools.chain.from_iterable(rows), np.int32) for name, rows in inputs.items()}
        return cls(arrays, lengths, pad_values, np.zeros(len(lengths), bool))

    @classmethod
    def concatenate(cls, parts: Iterable["TokenSequences"]) -> Self:
        parts = list(parts)
        return cls(
            {name: np.concatenate([part.inputs[name] for part in parts]) for name in parts[0].inputs},
            np.concatenate([part.lengths for part in parts]),
            parts[0].pad_values,
            np.concatenate([part.is_truncated for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.lengths)

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """The index of each sequence's first token."""
        return self.lengths.cumsum() - self.lengths

    def get_token_indices(self, indices: np.ndarray) -> np.ndarray:
        """Return the indices of the tokens of these sequences, in order."""
        lengths = self.lengths[indices]
        return np.arange(lengths.sum()) + np.repeat(self.starts[indices] - lengths.cumsum() + lengths, lengths)

    def select(self, indices: np.ndarray) -> Self:
        token_indices = self.get_token_indices(indices)
        inputs = {name: values[token_indices] for name, values in self.inputs.items()}
        return type(self)(inputs, self.lengths[indices], self.pad_values, self.is_truncated[indices])

    def build_mask(self, length: int) -> Tensor:
        return torch.from_numpy(np.arange(length) < self.lengths[:, None])

    def pad_inputs(self, length: int) -> dict[str, Tensor]:
        """Return the inputs and `attention_mask`, each [sequences, length]."""
        mask = self.build_mask(length)
        padded = {name: pad_tokens(torch.from_numpy(v), mask, self.pad_values[name]) for name, v in self.inputs.items()}
        return padded | {"attention_mask": mask.long()}

    def split_by_length(self, padding_cost: float = 1.0) -> list[np.ndarray]:
        """Return the indices of the short and of the long sequences, or of all if that saves little padding.

        `padding_cost` is the time that a padding token takes, relative to a real one.
        """
        order = np.argsort(self.lengths, kind="stable")
        saved = padding_cost * np.arange(1, len(order) + 1) * (self.lengths[order[-1]] - self.lengths[order])
        return np.split(order, [saved.argmax() + 1]) if saved.max() > MIN_PADDING_SAVED_BY_SPLIT else [order]

    def batch_by_length(self, max_token_count: int) -> list[np.ndarray]:
        """Return batches of similar lengths, longest first, each of at most `max_token_count` tokens with padding."""
        order = np.argsort(-self.lengths, kind="stable")
        batches = []
        while len(order):
            batch, order = np.split(order, [max(max_token_count // max(self.lengths[order[0]], 1), 1)])
            batches.append(batch)
        return batches


def pad_tokens(values: Tensor, mask: Tensor, pad_value: int) -> Tensor:
    """Arrange the integers `values`, one per token, in the shape of `mask`."""
    return torch.full(mask.shape, pad_value).masked_scatter_(mask, values.long())


@dataclass(frozen=True)
class TokenizedSplit:
    """Its sequences are one per example, unless the task type arranges them otherwise and overrides the methods."""

    examples: Examples
    sequences: TokenSequences
    targets: Tensor | None = None  # set by `TaskType.prepare_training`

    def count_truncated_examples(self) -> int:
        return int(self.sequences.is_truncated.sum())

    def get_example_indices(self) -> np.ndarray:
        """Return the example that each sequence belongs to."""
        return np.arange(len(self.sequences))


class Batch(NamedTuple):
    """The input of one optimizer step, on the host."""

    sequences: TokenSequences
    targets: Tensor  # passed to `TaskType.compute_loss`; one integer per token if the type `has_token_outputs`
