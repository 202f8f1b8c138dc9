"""Training a WordPiece or byte-level BPE vocabulary."""

import logging
from collections import Counter
from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from ..documents import Document
from .words import (
    DOTTED_CAPITAL_I,
    INVISIBLE,
    LENGTH_LIMIT,
    MAX_WORD_LENGTH,
    NON_ASCII,
    ZERO_WIDTH_SPACE,
    split_words,
    to_string_array,
)

logger = logging.getLogger(__name__)

SPECIAL_TOKENS = {role: f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")}
MAX_UNCOVERED_FRACTION = 1e-4
MIN_ALPHABET_SIZE = 128
# BERT's cleaning deletes these. They delimit or distinguish words in Persian, Sinhala, Khmer, Mongolian and others.
SIGNIFICANT_INVISIBLE = r"[\x{200B}-\x{200D}\x{180E}\p{Co}]"
MIN_SIGNIFICANT_PER_BYTE = 1e-5  # below that they are noise from web pages

# The `tokenizers` object, and its special tokens by role.
type Vocabulary = tuple[Tokenizer, dict[str, str]]
# Words, each followed by a space, and the frequency that they share.
type CountedWords = tuple[str, int]


def train_vocabulary(
    documents: list[Document], size: int, ascii_only: bool, kind: str = "wordpiece", lowercase: bool | None = None
) -> Vocabulary:
    """With `lowercase=None`, WordPiece lower-cases and BPE does not."""
    if kind == "bpe":
        tokenizer = _train_bpe(documents, size, bool(lowercase))
    else:
        tokenizer = _train_wordpiece(documents, size, _build_normalizer(documents, ascii_only, lowercase is not False))
    if tokenizer.get_vocab_size() < size:
        logger.warning(
            "The corpus is too small for model.vocab_size=%d. Using a vocabulary of %d tokens.",
            *(size, tokenizer.get_vocab_size()),
        )
    return tokenizer, SPECIAL_TOKENS


def _train_bpe(documents: list[Document], size: int, lowercase: bool) -> Tokenizer:
    """Without `lowercase` it is lossless: decoding restores case, whitespace and every byte."""
    tokenizer = Tokenizer(models.BPE())
    if lowercase:
        tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=list(SPECIAL_TOKENS.values()),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator((document.decode() for document in documents), trainer)
    return tokenizer


def _build_normalizer(documents: list[Document], ascii_only: bool, lowercase: bool) -> normalizers.Normalizer:
    if ascii_only:
        bert_normalizer = normalizers.BertNormalizer(
            strip_accents=True, handle_chinese_chars=False, lowercase=lowercase
        )
        return normalizers.Sequence([normalizers.NFKD(), bert_normalizer, normalizers.Replace(Regex(NON_ASCII), "")])
    min_count = MIN_SIGNIFICANT_PER_BYTE * sum(map(len, documents))
    count = pc.sum(pc.count_substring_regex(to_string_array(documents), SIGNIFICANT_INVISIBLE)).as_py() or 0
    has_dotted_i = lowercase and sum(document.count(DOTTED_CAPITAL_I.encode()) for document in documents) > min_count
    casing = [normalizers.Replace(DOTTED_CAPITAL_I, "i")] if has_dotted_i else []
    cleaning = []
    if count > min_count:
        cleaning = [normalizers.Replace(ZERO_WIDTH_SPACE, " "), normalizers.Replace(Regex(INVISIBLE), "")]
    # Keep combining marks, which distinguish words in Hindi, Thai and Japanese.
    bert_normalizer = normalizers.BertNormalizer(clean_text=not cleaning, strip_accents=False, lowercase=lowercase)
    return normalizers.Sequence([normalizers.NFC(), *casing, *cleaning, bert_normalizer])


def _train_wordpiece(documents: list[Document], size: int, normalizer: normalizers.Normalizer) -> Tokenizer:
    # Split long words, which WordPiece would map to [UNK]. They are common in scripts without spaces.
    length_limiter = pre_tokenizers.Split(Regex(LENGTH_LIMIT), "isolated")
    splitter = pre_tokenizers.Sequence([pre_tokenizers.BertPreTokenizer(), length_limiter])

    tokens = _train_word_pieces(list(_count_words(documents, normalizer, splitter)), size)
    model = models.WordPiece(tokens, unk_token=SPECIAL_TOKENS["unk"], max_input_chars_per_word=MAX_WORD_LENGTH)
    tokenizer = Tokenizer(model)
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS.values()))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = splitter
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def _count_words(
    documents: list[Document], normalizer: normalizers.Normalizer, splitter: pre_tokenizers.PreTokenizer
) -> Iterator[CountedWords]:
    """Normalize and pre-tokenize each distinct word once. The trainer needs only the word counts."""
    words = split_words(to_string_array(documents))
    counts = np.bincount(words.indices)
    # Words of equal frequency are normalized in one call.
    order = counts.argsort(kind="stable")
    for group in np.split(order, np.flatnonzero(np.diff(counts[order])) + 1):
        for chunk in np.array_split(group, len(group) // 1024 + 1):
            text = normalizer.normalize_str(" ".join(words.distinct.take(chunk).to_pylist()))
            yield "".join(piece + " " for piece, _ in splitter.pre_tokenize_str(text)), int(counts[chunk[0]])


def _train_word_pieces(words: list[CountedWords], size: int) -> dict[str, int]:
    # The trainer assigns character ids in hash map order, and breaks ties by id. Passing the alphabet as special
    # tokens, whose ids follow the list's order, makes the result deterministic.
    initial = [*SPECIAL_TOKENS.values(), *_select_alphabet(words, size)]
    trainer = trainers.WordPieceTrainer(vocab_size=size, special_tokens=initial, limit_alphabet=0, show_progress=False)
    tokenizer = Tokenizer(models.WordPiece())
    tokenizer.pre_tokenizer = pre_tokenizers.CharDelimiterSplit(" ")
    tokenizer.train_from_iterator(_repeat_words(words), trainer)
    return tokenizer.get_vocab()


def _select_alphabet(words: list[CountedWords], size: int) -> list[str]:
    """Cover every script in regular use, but not the rarest characters, which would displace word pieces."""
    counts: Counter[str] = Counter()
    non_initial: set[str] = set()
    for line, frequency in words:
        counts.update({character: count * frequency for character, count in Counter(line).items() if character != " "})
        non_initial.update("".join(word[1:] for word in line.split(" ")))
    required_size = int((np.cumsum(sorted(counts.values())) > MAX_UNCOVERED_FRACTION * counts.total()).sum())
    by_frequency = sorted(counts, key=lambda character: (-counts[character], character))
    # A character takes a second token, ##x, only if it occurs inside a word. Chinese characters do not.
    free_size = size - len(SPECIAL_TOKENS)
    fitting_size = int((np.cumsum([1 + (character in non_initial) for character in by_frequency]) <= free_size).sum())
    preferred_size = min(max(MIN_ALPHABET_SIZE, size // 16), free_size // 2)
    characters = sorted(by_frequency[: max(min(required_size, fitting_size), preferred_size)])
    return characters + [f"##{character}" for character in characters if character in non_initial]


def _repeat_words(words: list[CountedWords]) -> Iterator[str]:
    for line, frequency in words:
        max_repeats = 2**12 // (len(line) + 1) + 1
        for remaining in range(frequency, 0, -max_repeats):
            yield line * min(remaining, max_repeats)
