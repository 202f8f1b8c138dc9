"""Opening a corpus, after building what it lacks."""

import logging
from collections import Counter
from collections.abc import Callable

from ..config.schema import Settings
from ..config.units import format_count
from ..errors import UserError
from . import cache
from .builder import CorpusBuilder, ProcessGroup
from .dataset import Corpus

logger = logging.getLogger(__name__)


def prepare_corpus(
    settings: Settings,
    key: str,
    target_tokens: int | None,
    group: ProcessGroup,
    before_tokenizing: Callable[[], object] = lambda: None,
) -> Corpus:
    """Build what is missing. Rank 0 calls `before_tokenizing` once the source's size has been estimated."""
    directory = cache.get_corpus_directory(settings, key)
    corpus = group.run_on_main_process(lambda: cache.open_stored_corpus(directory, target_tokens))
    if corpus is None or not (corpus.is_complete or cache.find_prepared_source(settings)):
        CorpusBuilder(directory, settings, target_tokens, group).build_corpus(key, before_tokenizing)
        corpus = group.run_on_main_process(lambda: Corpus(directory, target_tokens))
    group.run_on_main_process(corpus.verify_metadata)
    _report_corpus(corpus)
    return corpus


def _report_corpus(corpus: Corpus) -> None:
    last_shards = {shard["source"]: shard for shard in corpus.shards}.values()
    counts: Counter[str] = Counter()
    for shard in last_shards:
        counts.update(shard["documents"])
    total = max(counts.total(), 1)
    statuses = ", ".join(f"{count:,} {name.replace('_', ' ')} ({count / total:.1%})" for name, count in counts.items())
    for source, tokens in zip(corpus.manifest["sources"], corpus.source_tokens, strict=True):
        if not tokens:
            raise UserError(f"data.source={source['name']} yields no full sequence. Documents: {statuses}.")
        if len(corpus.weights) > 1:
            logger.info(
                "%.0f%% of each batch: %s, %s tokens", 100 * source["weight"], source["name"], format_count(tokens)
            )
    logger.info("Corpus: %s tokens in %s\nDocuments: %s", format_count(corpus.tokens), corpus.directory, statuses)
    if unknown_count := sum(shard["unknown_tokens"] for shard in last_shards):
        logger.info("%.3f%% of the tokens are [UNK]", 100 * unknown_count / corpus.tokens)
