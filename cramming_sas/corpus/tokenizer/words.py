"""Splitting text into distinct words, and the patterns that our tokenizers apply to them."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..documents import Document

NON_ASCII = r"[^\x00-\x7F]+"
DOTTED_CAPITAL_I = "İ"  # Unicode lower-cases it to "i" and a combining dot
ZERO_WIDTH_SPACE = "\u200b"
# Control and format characters, except the joiners and the Mongolian vowel separator, which distinguish words.
INVISIBLE = r"[\p{Cc}\p{Cf}\x{FFFD}&&[^\t\n\r\x{200C}\x{200D}\x{180E}]]"
MAX_WORD_LENGTH = 100
LENGTH_LIMIT = f".{{1,{MAX_WORD_LENGTH}}}"


class Words(NamedTuple):
    distinct: pa.Array
    indices: np.ndarray  # into `distinct`, for every word in order
    offsets: np.ndarray  # into `indices`, of each document's start, and then the end

    def gather_ids(self, distinct_ids: pa.Array) -> pa.Array:
        """Return each document's token ids, given those of each distinct word."""
        ids = distinct_ids.take(self.indices)
        return pa.ListArray.from_arrays(ids.offsets.to_numpy()[self.offsets], ids.values)


def to_string_array(documents: list[Document]) -> pa.Array:
    return pa.array(documents, pa.binary()).view(pa.string())


def split_words(texts: pa.Array) -> Words:
    lists = pc.split_pattern(pc.replace_substring(texts, "\n", " "), " ")
    encoded = lists.values.dictionary_encode()
    return Words(encoded.dictionary, encoded.indices.to_numpy(), lists.offsets.to_numpy())


def get_buffers(strings: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the offsets and the bytes of an array that is not a slice."""
    offsets = np.frombuffer(strings.buffers()[1], np.int32, len(strings) + 1)
    return offsets, np.frombuffer(strings.buffers()[2] or b"", np.uint8, offsets[-1])
