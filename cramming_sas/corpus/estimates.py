"""Estimating a corpus's size and the cost of preparing it, without using the Hub."""

import dataclasses
import logging
from pathlib import Path
from typing import NamedTuple

from ..config.schema import Settings
from ..config.units import format_count
from .building.source_sample import sample_source
from .building.workers import count_cores
from .cache import compute_cache_key, find_prepared_source, get_corpus_directory, open_stored_corpus
from .dataset import divide_target, get_token_dtype
from .sources import get_weights, group_sources, has_hub_source, list_source_files

logger = logging.getLogger(__name__)

TEXT_BYTES_PER_TOKEN = 4
# FineWeb's sample of 100B tokens is 277 GB of Parquet. Zstandard-compressed JSON Lines take less.
DOWNLOAD_BYTES_PER_TOKEN = 2.8
TOKENS_PER_CORE_SECOND = 3 * 10**6


class CorpusEstimate(NamedTuple):
    directory: Path
    tokens: int
    tokens_per_pass: float
    missing_tokens: int  # still to prepare
    basis: str


def estimate_corpus(settings: Settings, target_tokens: int | None, key: str | None = None) -> CorpusEstimate:
    data = settings.data
    directory = get_corpus_directory(settings, key or compute_cache_key(settings))
    corpus = open_stored_corpus(directory, target_tokens)
    if corpus and (corpus.is_complete or find_prepared_source(settings)):
        return CorpusEstimate(directory, corpus.tokens, corpus.tokens_per_pass, 0, "already prepared")
    weights = get_weights(data)
    basis = "estimated from a sample"
    if corpus:
        available = [float(source["estimated_tokens"]) for source in corpus.manifest["sources"]]
    elif has_hub_source(data):
        available = [float("inf")] * len(weights)
        basis = "to be streamed"
    else:
        brief = dataclasses.replace(data, sample_bytes=10**7)
        sources = group_sources(data, list_source_files(data))
        available = [sample_source(source, brief).source_bytes / TEXT_BYTES_PER_TOKEN for source in sources]
    counts = [min(divide_target(target_tokens, w) or size, size) for size, w in zip(available, weights, strict=True)]
    tokens = round(sum(counts))
    tokens_per_pass = min(count / w for count, w in zip(counts, weights, strict=True))
    return CorpusEstimate(directory, tokens, tokens_per_pass, max(tokens - (corpus.tokens if corpus else 0), 0), basis)


def estimate_disk_bytes(tokens: float, vocab_size: int) -> int:
    return round(tokens * get_token_dtype(vocab_size).itemsize)


def estimate_preparation_seconds(tokens: float, world_size: int) -> float:
    return tokens / (TOKENS_PER_CORE_SECOND * count_cores() * world_size)


def warn_if_data_repeats(read_tokens: float, tokens_per_pass: float, cause: str) -> bool:
    """Return whether a run that reads `read_tokens` makes more than one pass. `cause` includes the remedy."""
    if is_repeated := read_tokens > tokens_per_pass > 0:
        logger.warning(
            "This run will repeat its data: about %s tokens make %.1f passes over %s. %s",
            *(format_count(read_tokens), read_tokens / tokens_per_pass, format_count(tokens_per_pass), cause),
        )
    return is_repeated
