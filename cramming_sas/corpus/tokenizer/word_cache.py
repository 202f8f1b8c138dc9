"""Tokenizing each distinct word only once. The ids are those that the tokenizer itself gives."""

import json
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import AddedToken, Tokenizer, pre_tokenizers

from .words import (
    DOTTED_CAPITAL_I,
    INVISIBLE,
    LENGTH_LIMIT,
    MAX_WORD_LENGTH,
    NON_ASCII,
    ZERO_WIDTH_SPACE,
    Words,
    get_buffers,
    split_words,
)

LOCAL_NORMALIZERS = {"BertNormalizer", "Lowercase", "NFC", "NFD", "NFKC", "NFKD", "StripAccents"}
LOCAL_PATTERNS = [
    {"Regex": NON_ASCII},
    {"Regex": INVISIBLE},
    {"String": ZERO_WIDTH_SPACE},
    {"String": DOTTED_CAPITAL_I},
]
WHITESPACE_SPLITTERS = {"BertPreTokenizer", "Whitespace", "WhitespaceSplit"}
WORDS_PER_CALL = 256
WORD_CACHE_SIZE = 500_000
WORD_CACHE_CHARACTERS = 2**24
IS_PUNCTUATION = np.array([32 < code < 127 and not chr(code).isalnum() for code in range(256)])
# The first bytes of characters that cannot be white space.
STARTS_NON_SPACE = np.array([32 < code < 127 or (code > 0xC2 and code not in b"\xe1\xe2\xe3") for code in range(256)])
IS_ALPHANUMERIC = np.array([code < 128 and chr(code).isalnum() for code in range(256)])
# Whether GPT-2's pattern always cuts between two bytes. It also cuts before the space that leads a word.
IS_BOUNDARY = np.outer(IS_ALPHANUMERIC, IS_PUNCTUATION) | np.outer(IS_PUNCTUATION, IS_ALPHANUMERIC)
IS_BOUNDARY[ord("'")] = False  # it may start a contraction
IS_BOUNDARY[:, ord("\n")] = IS_ALPHANUMERIC | IS_PUNCTUATION


class WordCache:
    """Maps each word to the bytes of its int32 ids. It is emptied when full, and threads may share it."""

    def __init__(self, tokenize_words: Callable[[list[str]], Iterable[tuple[str, bytes]]]) -> None:
        self.tokenize_words = tokenize_words
        self._entries: dict[str, bytes] = {}
        self._character_count = 0

    def look_up_words(self, words: pa.Array) -> pa.Array:
        if len(self._entries) > WORD_CACHE_SIZE or self._character_count > WORD_CACHE_CHARACTERS:
            self._entries = {}
            self._character_count = 0
        entries = self._entries
        names = words.to_numpy(zero_copy_only=False).tolist()  # another thread may replace it
        new_words = [name for name in names if name not in entries]
        entries.update(self.tokenize_words(new_words))
        self._character_count += sum(map(len, new_words))
        encoded = list(map(entries.__getitem__, names))
        offsets = np.append(0, np.fromiter(map(len, encoded), np.int32, len(encoded)).cumsum() // 4)
        return pa.ListArray.from_arrays(offsets.astype(np.int32), np.frombuffer(b"".join(encoded), np.int32))


class CachedByteLevelBpe:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._cache = WordCache(self._tokenize_new_words)
        self._tokenizer = Tokenizer.from_str(tokenizer.to_str())
        self._tokenizer.encode_special_tokens = True

    def __call__(self, texts: pa.Array) -> pa.Array:
        offsets, content = get_buffers(texts)
        is_start = np.zeros(len(content) + 1, bool)
        is_start[1:-1] = IS_BOUNDARY[content[:-1], content[1:]]
        is_start[: len(content[1:])] |= (content[:-1] == ord(" ")) & STARTS_NON_SPACE[content[1:]]
        is_start[offsets] = True
        starts = np.flatnonzero(is_start).astype(np.int32)
        strings = pa.StringArray.from_buffers(len(starts) - 1, pa.py_buffer(starts), pa.py_buffer(content))
        encoded = strings.dictionary_encode()
        words = Words(encoded.dictionary, encoded.indices.to_numpy(), starts.searchsorted(offsets))
        return words.gather_ids(self._cache.look_up_words(words.distinct))

    def _tokenize_new_words(self, words: list[str]) -> Iterator[tuple[str, bytes]]:
        for start in range(0, len(words), 16 * WORDS_PER_CALL):
            group = words[start : start + 16 * WORDS_PER_CALL]
            yield from zip(group, (ids.tobytes() for ids in encode_texts(self._tokenizer, group)), strict=True)


class CachedWordPiece:
    """Gives the ids of a WordPiece tokenizer, calling it only for words that are new."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        config = json.loads(tokenizer.to_str())
        self._cache = WordCache(self._tokenize_new_words)
        self._tokenizer = Tokenizer.from_str(tokenizer.to_str())
        self._tokenizer.encode_special_tokens = True
        self._tokenizer.add_tokens([AddedToken("\n", normalized=False)])  # no word contains it, so it delimits them
        first, *others = _list_steps(config["pre_tokenizer"], "pretokenizers")
        self._isolates_punctuation = first["type"] == "BertPreTokenizer"
        self._is_uncased = bool(tokenizer.normalizer) and tokenizer.normalizer.normalize_str("A") == "a"
        # Normalizing and pre-tokenizing take most of the time, and leave ASCII letters and digits unchanged.
        self._model_only = None
        keeps_words = all(step.get("pattern") == {"Regex": LENGTH_LIMIT} for step in others)
        if keeps_words and config["model"]["continuing_subword_prefix"] == "##":
            self._model_only = Tokenizer(tokenizer.model)
            self._model_only.pre_tokenizer = pre_tokenizers.CharDelimiterSplit(" ")
            vocabulary = tokenizer.get_vocab()
            self._starts_word = np.ones(max(vocabulary.values()) + 1, bool)
            self._starts_word[[number for token, number in vocabulary.items() if token.startswith("##")]] = False

    def __call__(self, texts: pa.Array) -> pa.Array:
        """Return a list of token ids for each text."""
        words = split_words(texts)
        pieces = split_words(self._simplify_words(words.distinct))
        return words.gather_ids(pieces.gather_ids(self._cache.look_up_words(pieces.distinct)))

    def _simplify_words(self, words: pa.Array) -> pa.Array:
        """Lower-case ASCII words and set their punctuation apart, as the tokenizer would, to leave fewer distinct."""
        if not len(words):
            return words
        simplified = pc.ascii_lower(words) if self._is_uncased else words
        if self._isolates_punctuation:
            offsets, content = get_buffers(simplified)
            positions = np.flatnonzero(IS_PUNCTUATION[content])
            content = np.insert(content, np.stack([positions, positions + 1], axis=1).ravel(), ord(" "))
            offsets = (offsets + 2 * positions.searchsorted(offsets)).astype(np.int32)
            simplified = pa.StringArray.from_buffers(len(words), pa.py_buffer(offsets), pa.py_buffer(content))
        # In a non-ASCII word, a combining mark may compose with the preceding character.
        return pc.if_else(pc.string_is_ascii(words), simplified, words)

    def _tokenize_new_words(self, words: list[str]) -> Iterator[tuple[str, bytes]]:
        plain: list[str] = []
        others: list[str] = []
        for word in words:
            is_plain = self._model_only and word.isascii() and word.isalnum() and len(word) <= MAX_WORD_LENGTH
            (plain if is_plain else others).append(word)
        for group, tokenize in (plain, self._tokenize_plain_words), (others, self._tokenize_other_words):
            if group:
                ids, offsets = tokenize(group)
                content = ids.tobytes()
                bounds = (ids.itemsize * offsets).tolist()
                yield from zip(group, map(content.__getitem__, map(slice, bounds, bounds[1:])), strict=True)

    def _tokenize_plain_words(self, words: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids, and the offset of each word's first id followed by the end."""
        assert self._model_only
        ids = _encode_words(self._model_only, words, " ")
        return ids, np.append(np.flatnonzero(self._starts_word[ids]), len(ids))

    def _tokenize_other_words(self, words: list[str]) -> tuple[np.ndarray, np.ndarray]:
        ids = _encode_words(self._tokenizer, words, "\n")
        is_delimiter = ids == self._tokenizer.token_to_id("\n")
        return ids[~is_delimiter], np.append(0, np.flatnonzero(is_delimiter) - np.arange(len(words)))


def encode_texts(tokenizer: Tokenizer, texts: list[str]) -> list[np.ndarray]:
    return [np.array(item.ids, np.int32) for item in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]


def _encode_words(tokenizer: Tokenizer, words: list[str], delimiter: str) -> np.ndarray:
    starts = range(0, len(words), WORDS_PER_CALL)
    return np.concatenate(
        encode_texts(tokenizer, [delimiter.join([*words[i : i + WORDS_PER_CALL], ""]) for i in starts])
    )


def build_cached_tokenizer(tokenizer: Tokenizer) -> CachedWordPiece | CachedByteLevelBpe | None:
    """Return None unless a word's tokens are independent of its context. An unknown component means None."""
    config = json.loads(tokenizer.to_str())
    if not all(token["special"] for token in config["added_tokens"]):
        return None
    if is_plain_byte_level(config) and not config["model"].get("dropout"):
        return CachedByteLevelBpe(tokenizer)
    return CachedWordPiece(tokenizer) if _is_local_wordpiece(config) else None


def is_plain_byte_level(config: dict) -> bool:
    splitter = config["pre_tokenizer"] or {}
    is_byte_level = splitter.get("type") == "ByteLevel" and splitter["use_regex"] and not splitter["add_prefix_space"]
    return is_byte_level and config["normalizer"] is None


def _is_local_wordpiece(config: dict) -> bool:
    normalizers = _list_steps(config["normalizer"], "normalizers")
    splitters = _list_steps(config["pre_tokenizer"], "pretokenizers")
    return (
        config["model"]["type"] == "WordPiece"
        and all(step["type"] in LOCAL_NORMALIZERS or step.get("pattern") in LOCAL_PATTERNS for step in normalizers)
        and bool(splitters)
        and splitters[0]["type"] in WHITESPACE_SPLITTERS
        and all(step["type"] in {*WHITESPACE_SPLITTERS, "Split", "Digits", "Punctuation"} for step in splitters)
    )


def _list_steps(component: dict | None, key: str) -> list[dict]:
    return [] if component is None else component.get(key, [component])
