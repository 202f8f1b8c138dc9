"""Tokenizing a task's texts, in memory that depends on the number of tokens kept."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from .batching import TokenSequences

# The tokenizer's own objects take about 150 bytes per character, so it gets this many at a time.
MAX_CHUNK_CHARACTERS = 2**18
MAX_CHUNK_ROWS = 8192
# Of a longer text, only a prefix of this many characters per token of `max_length` is tokenized at first.
PREFIX_CHARACTERS_PER_TOKEN = 12
# A text is unreadable if more than this fraction of its words' tokens are unknown.
MAX_UNKNOWN_WORD_FRACTION = 0.75

type Texts = tuple[str, ...]


def split_into_chunks[T](items: Iterable[T], get_size: Callable[[T], int], max_size: int) -> Iterator[list[T]]:
    """A chunk ends with the item that reaches `max_size`, or after `MAX_CHUNK_ROWS` items."""
    chunk = []
    size = 0
    for item in items:
        chunk.append(item)
        if (size := size + get_size(item)) >= max_size or len(chunk) == MAX_CHUNK_ROWS:
            yield chunk
            chunk = []
            size = 0
    if chunk:
        yield chunk


class TaskTokenizer:
    def __init__(self, tokenizer: Any, max_length: int) -> None:
        self.tokenizer = tokenizer
        self.max_length = max_length
        self.pad_values = {"input_ids": tokenizer.pad_token_id}
        if "token_type_ids" in tokenizer.model_input_names:
            self.pad_values["token_type_ids"] = tokenizer.pad_token_type_id

    def tokenize_texts(self, examples: Sequence[Texts]) -> TokenSequences:
        """Return a sequence for each text or pair, truncated to `max_length`."""
        chunks = split_into_chunks(examples, lambda texts: sum(map(len, texts)), MAX_CHUNK_CHARACTERS)
        return TokenSequences.concatenate(map(self._tokenize_chunk, chunks))

    def _tokenize_chunk(self, examples: list[Texts]) -> TokenSequences:
        prefixes = [tuple(map(self._cut_prefix, texts)) for texts in examples]
        inputs = self._encode_texts(prefixes, self.max_length)
        if short_indices := [
            i for i, ids in enumerate(inputs["input_ids"]) if len(ids) < self.max_length and prefixes[i] != examples[i]
        ]:
            for name, rows in self._encode_texts([examples[index] for index in short_indices], self.max_length).items():
                for index, row in zip(short_indices, rows, strict=True):
                    inputs[name][index] = row
                    prefixes[index] = examples[index]
        sequences = TokenSequences.from_lists(inputs, self.pad_values)
        is_truncated = np.array([prefix != texts for prefix, texts in zip(prefixes, examples, strict=True)])
        # A sequence of exactly `max_length` tokens is truncated if a higher limit makes it longer.
        if len(full_indices := np.flatnonzero((sequences.lengths == self.max_length) & ~is_truncated)):
            longer = self._encode_texts([examples[index] for index in full_indices], self.max_length + 1)
            is_truncated[full_indices] = [len(ids) > self.max_length for ids in longer["input_ids"]]
        return dataclasses.replace(sequences, is_truncated=is_truncated)

    def _cut_prefix(self, text: str) -> str:
        """Cut before a space, which no token spans."""
        end = text.find(" ", PREFIX_CHARACTERS_PER_TOKEN * self.max_length)
        return text if end < 0 else text[:end]

    def _encode_texts(self, examples: list[Texts], max_length: int) -> dict[str, Any]:
        encoded = self.tokenizer(
            *map(list, zip(*examples, strict=True)),
            truncation=True,
            max_length=max_length,
            split_special_tokens=True,
            return_attention_mask=False,
        )
        return {name: encoded[name] for name in self.pad_values}

    def compute_unknown_fraction(self, sequences: TokenSequences) -> float:
        """Return the fraction of the texts' tokens that are the unknown token."""
        input_ids = sequences.inputs["input_ids"]
        return float(self._is_unknown(input_ids).sum() / max((~self._is_added(input_ids)).sum(), 1))

    def find_unreadable_sequences(self, sequences: TokenSequences) -> np.ndarray:
        """Return whether each sequence has no text, or words that are mostly unknown."""
        input_ids = sequences.inputs["input_ids"]
        sequence_indices = np.repeat(np.arange(len(sequences)), sequences.lengths)

        def count_tokens(mask: np.ndarray) -> np.ndarray:
            return np.bincount(sequence_indices[mask], minlength=len(sequences))

        is_text = ~self._is_added(input_ids)
        is_unreadable = count_tokens(is_text) == 0
        if (is_unknown := self._is_unknown(input_ids)).any():
            known_ids = np.unique(input_ids[is_text & ~is_unknown]).tolist()
            is_word = (any(map(str.isalpha, token)) for token in self.tokenizer.convert_ids_to_tokens(known_ids))
            word_counts = count_tokens(np.isin(input_ids, list(itertools.compress(known_ids, is_word))) | is_unknown)
            is_unreadable |= count_tokens(is_unknown) > MAX_UNKNOWN_WORD_FRACTION * word_counts
        return is_unreadable

    def _is_unknown(self, input_ids: np.ndarray) -> np.ndarray:
        """A byte-level tokenizer may name its end token as the unknown one, and never produces an unknown token."""
        unknown_id = self.tokenizer.unk_token_id
        return input_ids == (-1 if unknown_id in (None, self.tokenizer.eos_token_id) else unknown_id)

    def _is_added(self, input_ids: np.ndarray) -> np.ndarray:
        return np.isin(input_ids, self.tokenizer.all_special_ids) & ~self._is_unknown(input_ids)
