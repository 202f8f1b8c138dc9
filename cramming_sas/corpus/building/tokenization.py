"""Tokenizing documents, and deciding which to keep."""

from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import Tokenizer

from ...config.data_schema import DataSettings
from ...errors import UserError, summarize_error
from ..dataset import get_token_dtype
from ..documents import TOKEN_COLUMN, Document
from ..tokenizer.word_cache import build_cached_tokenizer, encode_texts
from ..tokenizer.words import to_string_array
from .source_sample import hash_document

DOCUMENT_STATUSES = ("kept", "empty", "filtered", "held_out")  # stored in the manifest
KEPT, EMPTY, FILTERED, HELD_OUT = range(len(DOCUMENT_STATUSES))
# The letters and digits of which the ASCII reduction leaves nothing.
NON_LATIN = r"[^\x00-\x7F\p{Latin}\p{M}\p{Z}\p{P}\p{S}\p{C}]"


class TokenizedDocuments(NamedTuple):
    tokens: np.ndarray  # of the kept documents, each followed by the separator
    lengths: np.ndarray  # each document's token count; 0 unless it is kept
    statuses: np.ndarray
    unknown_counts: np.ndarray  # each document's [UNK] tokens, and the letters that the tokenizer deleted unasked

    def split(self, document_count: int) -> tuple[Self, Self]:
        token_count = self.lengths[:document_count].sum()
        return (
            type(self)(self.tokens[:token_count], *(values[:document_count] for values in self[1:])),
            type(self)(self.tokens[token_count:], *(values[document_count:] for values in self[1:])),
        )


class DocumentTokenizer:
    def __init__(self, tokenizer: Tokenizer, special_ids: dict[str, int], data: DataSettings) -> None:
        self.data = data
        self.special_ids = special_ids
        self.vocab_size = tokenizer.get_vocab_size()
        self.word_tokenizer = build_cached_tokenizer(tokenizer)
        self.tokenizer = Tokenizer.from_str(tokenizer.to_str())
        self.tokenizer.encode_special_tokens = True  # "[MASK]" in a document is ordinary text
        self.is_ascii_only = bool(tokenizer.normalizer) and not tokenizer.normalizer.normalize_str("я").strip()

    def __call__(self, documents: list[Document], held_out: frozenset[str] = frozenset()) -> TokenizedDocuments:
        statuses = np.array([HELD_OUT if hash_document(doc) in held_out else KEPT for doc in documents], np.int8)
        unknown_counts = np.zeros(len(documents), np.int64)
        if self.data.column == TOKEN_COLUMN:
            tokens, lengths = self._parse_pretokenized(documents)
        else:
            texts = to_string_array(documents)
            tokens, lengths = self._tokenize_texts(texts)
            if self.data.filter:
                statuses[self.compute_filter_ratios(texts, lengths) >= self.data.filter_cutoff] = FILTERED
            elif not self.data.ascii:
                unknown_counts += self._count_deleted_letters(texts)
        statuses[lengths == 0] = EMPTY
        is_kept = statuses == KEPT
        tokens = tokens[np.repeat(is_kept, lengths)].astype(get_token_dtype(self.vocab_size))
        lengths = lengths * is_kept
        if self.special_ids["unk"] != self.special_ids["sep"]:
            owners = lengths.cumsum().searchsorted(np.flatnonzero(tokens == self.special_ids["unk"]), side="right")
            unknown_counts += np.bincount(owners, minlength=len(documents))
        if self.data.column != TOKEN_COLUMN:
            tokens = np.insert(tokens, lengths.cumsum()[is_kept], self.special_ids["sep"])
            lengths = lengths + is_kept
        return TokenizedDocuments(tokens, lengths, statuses, unknown_counts)

    def compute_filter_ratios(self, texts: pa.Array, token_counts: np.ndarray) -> np.ndarray:
        """Return the tokens per character of the raw texts: a letter that the ASCII reduction deletes is one token."""
        return (token_counts + self._count_deleted_letters(texts)) / np.maximum(pc.utf8_length(texts).to_numpy(), 1)

    def _count_deleted_letters(self, texts: pa.Array) -> np.ndarray | int:
        return pc.count_substring_regex(texts, NON_LATIN).to_numpy() if self.is_ascii_only else 0

    def _parse_pretokenized(self, documents: list[Document]) -> tuple[np.ndarray, np.ndarray]:
        tokens = np.frombuffer(b"".join(documents), np.int32)
        if ((tokens < 0) | (tokens >= self.vocab_size)).any():
            raise UserError(f"{self.data.source} has ids outside 0 to {self.vocab_size - 1}. Check data.tokenizer.")
        return tokens, np.array([len(document) // tokens.itemsize for document in documents], np.int64)

    def _tokenize_texts(self, texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        if not len(texts):
            return np.zeros(0, np.int32), np.zeros(0, np.int64)
        if self.word_tokenizer:
            lists = self.word_tokenizer(texts)
            return lists.values.to_numpy(), np.diff(lists.offsets.to_numpy()).astype(np.int64)
        try:
            ids = encode_texts(self.tokenizer, texts.to_pylist())
        except Exception as error:  # `tokenizers` raises no specific type
            raise UserError(f"data.tokenizer cannot tokenize this corpus: {summarize_error(error)}.") from error
        return np.concatenate(ids), np.array([len(document) for document in ids])
