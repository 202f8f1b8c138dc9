"""Tokenizing texts of any length into overlapping windows, with the offsets of their words."""

import functools
import itertools
import unicodedata
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..errors import UserError
from ..tasks.task import Examples
from .batching import TokenizedSplit, TokenSequences
from .tokenization import MAX_CHUNK_CHARACTERS, TaskTokenizer, split_into_chunks

OVERLAP_FRACTION = 0.25


@dataclass(frozen=True, kw_only=True)
class WindowedSplit(TokenizedSplit):
    """Its sequences are windows. A word is read at its first token, in the window where that has the most context."""

    example_indices: np.ndarray  # by window
    word_offsets: np.ndarray  # [words, 2]: the start and the end in the example's text
    word_rows: np.ndarray  # [words]: the index of the first token among those of all windows
    word_bounds: np.ndarray  # [examples + 1]: the index of each example's first word

    def get_example_indices(self) -> np.ndarray:
        return self.example_indices

    def list_word_slices(self) -> list[slice]:
        return list(itertools.starmap(slice, itertools.pairwise(self.word_bounds.tolist())))


def tokenize_in_windows(examples: Examples, task_tokenizer: TaskTokenizer) -> WindowedSplit:
    tokenizer = task_tokenizer.tokenizer
    if not tokenizer.is_fast:
        raise UserError(f"Tagging needs character offsets, which {type(tokenizer).__name__} does not give.")
    prefix, suffix = _find_added_ids(tokenizer)
    capacity = task_tokenizer.max_length - len(prefix) - len(suffix)
    is_wordpiece = bool(getattr(tokenizer.backend_tokenizer.model, "continuing_subword_prefix", None))
    parts = []
    window_counts = []
    word_counts = []
    word_parts = []
    row_count = 0
    for texts in split_into_chunks((text for (text,) in examples.texts), len, MAX_CHUNK_CHARACTERS):
        encodings = tokenizer(texts, add_special_tokens=False, split_special_tokens=True, verbose=False).encodings
        windows = []
        words = []
        for text, encoding in zip(texts, encodings, strict=True):
            ids = encoding.ids
            starts = _list_window_starts(len(ids), capacity)
            window_length = len(prefix) + min(len(ids), capacity) + len(suffix)
            windows += [prefix + ids[start : start + capacity] + suffix for start in starts]
            text_words = _find_words(text, encoding, is_wordpiece)
            window = 0
            for word in text_words:
                token = word[2]
                while window + 1 < len(starts) and 2 * token >= starts[window] + capacity + starts[window + 1]:
                    window += 1
                word[2] = row_count + window * window_length + len(prefix) + token - starts[window]
            words += text_words
            word_counts.append(len(text_words))
            window_counts.append(len(starts))
            row_count += len(starts) * window_length
        parts.append(TokenSequences.from_lists({"input_ids": windows}, task_tokenizer.pad_values))
        if "token_type_ids" in task_tokenizer.pad_values:
            parts[-1].inputs["token_type_ids"] = np.zeros_like(parts[-1].inputs["input_ids"])
        word_parts.append(np.array(words, np.int64).reshape(-1, 3))
    all_words = np.concatenate(word_parts)
    return WindowedSplit(
        examples,
        TokenSequences.concatenate(parts),
        example_indices=np.repeat(np.arange(len(examples)), window_counts),
        word_offsets=all_words[:, :2],
        word_rows=all_words[:, 2],
        word_bounds=np.cumsum([0, *word_counts]),
    )


def _find_added_ids(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Return the special tokens before and after a text."""
    encoding = tokenizer("a").encodings[0]
    text_indices = [index for index, is_added in enumerate(encoding.special_tokens_mask) if not is_added]
    return encoding.ids[: text_indices[0]], encoding.ids[text_indices[-1] + 1 :]


def _list_window_starts(token_count: int, capacity: int) -> list[int]:
    last_start = max(token_count - capacity, 0)
    return [*range(0, last_start, capacity - int(OVERLAP_FRACTION * capacity)), last_start]


def _find_words(text: str, encoding: Any, is_wordpiece: bool) -> list[list[int]]:
    """Return each word's start, its end and the index of its first token.

    WordPiece marks its words. Other tokenizers may leave punctuation, or a sentence without spaces, in one word.
    """
    words: list[list[int]] = []
    previous_id = None
    previous_end = 0
    for index, (word_id, (start, end)) in enumerate(zip(encoding.word_ids, encoding.offsets, strict=True)):
        while start < end and text[start].isspace():
            start += 1
        if start == end:
            continue
        is_boundary = word_id != previous_id or not (is_wordpiece or all(map(_is_joining, text[start - 1 : start + 1])))
        if is_boundary and start >= previous_end:  # the bytes of one character have the same offsets
            words.append([start, end, index])
        else:
            words[-1][1] = end
        previous_id = word_id
        previous_end = end
    return words


@functools.cache
def _is_joining(character: str) -> bool:
    """Return whether it is a letter, a mark or a digit of a script that separates its words with spaces."""
    return unicodedata.category(character)[0] in "LMN" and unicodedata.east_asian_width(character) != "W"
