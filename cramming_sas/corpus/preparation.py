"""How much of a corpus a budget needs, and opening the corpus after building what it lacks."""

import logging
import math
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ..config.schema import Settings
from ..config.units import format_count, parse_amount
from ..errors import OfflineError, UserError
from ..storage.hub import OFFLINE_REMEDY, find_offline_reason
from . import cache
from .building.builder import CorpusBuilder, ProcessGroup
from .dataset import Corpus
from .sources import format_source, has_hub_source

logger = logging.getLogger(__name__)

SPEED_MARGIN = 1.1


class CorpusTarget(NamedTuple):
    run_index: int  # of a run that reads it
    key: str
    tokens: int | None


def count_read_tokens(settings: Settings, tokens_per_second: float) -> float:
    if not 0 < tokens_per_second < math.inf:
        raise UserError(f"tokens_per_second={tokens_per_second} is not a positive number.")
    budget = parse_amount(settings.budget, "budget")
    return budget.value * (tokens_per_second if budget.unit == "seconds" else 1)


def count_stored_tokens(directory: Path) -> int:
    corpus = cache.open_stored_corpus(directory, None)
    return math.floor(corpus.tokens_per_pass) if corpus else 0


def choose_target_tokens(settings: Settings, read_tokens: float, stored_tokens: int) -> int:
    """Return the `data.tokens` for a run that reads `read_tokens`. A corpus has at least one full batch."""
    tokens = math.ceil(read_tokens)
    if parse_amount(settings.budget, "budget").unit == "seconds":
        # Measurements vary. Taking a stored corpus of about this size as it is gives repeated runs the same data.
        is_close = read_tokens <= stored_tokens <= 2 * read_tokens
        tokens = stored_tokens if is_close else math.ceil(SPEED_MARGIN * read_tokens)
    return max(tokens, settings.train.batch_size * settings.data.row_length)


@cache.reuse_file_listings()
def list_corpus_targets(runs: list[Settings], tokens_per_second: float | None) -> list[CorpusTarget]:
    """Return each corpus that the runs read, with the most tokens that any of them needs."""
    targets: dict[str, CorpusTarget] = {}
    needs_speed = False
    for index, settings in enumerate(runs):
        key = cache.compute_cache_key(settings)
        tokens = cache.get_target_token_count(settings)
        if cache.is_sized_by_budget(settings):
            if tokens_per_second is None and parse_amount(settings.budget, "budget").unit == "seconds":
                needs_speed = True
            else:
                read_tokens = count_read_tokens(settings, 1 if tokens_per_second is None else tokens_per_second)
                stored_tokens = count_stored_tokens(cache.get_corpus_directory(settings, key))
                tokens = choose_target_tokens(settings, read_tokens, stored_tokens)
        if key not in targets or (tokens or math.inf) > (targets[key].tokens or math.inf):
            targets[key] = CorpusTarget(index, key, tokens)
    if needs_speed:
        logger.warning(
            "The budget is a time, so the corpus has %s tokens, and a run that reads more downloads the rest. For an "
            "offline machine, pass its speed as --tokens-per-second.",
            format_count(cache.DEFAULT_HUB_TOKENS),
        )
    return list(targets.values())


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
        group.run_on_main_process(lambda: _check_source_is_reachable(settings, directory, target_tokens))
        CorpusBuilder(directory, settings, target_tokens, group).build_corpus(key, before_tokenizing)
        corpus = group.run_on_main_process(lambda: Corpus(directory, target_tokens))
    group.run_on_main_process(corpus.verify_metadata)
    _report_corpus(corpus)
    return corpus


def _check_source_is_reachable(settings: Settings, directory: Path, target_tokens: int | None) -> None:
    if not (has_hub_source(settings.data) and (reason := find_offline_reason())):
        return
    stored_tokens = count_stored_tokens(directory)
    cause = (
        f"{format_count(target_tokens or 0)} tokens of data.source={format_source(settings.data)} are needed, "
        f"{directory.parent} has {format_count(stored_tokens)}, and {reason}."
    )
    remedy = f"{OFFLINE_REMEDY} Add data.tokens={target_tokens} to that command."
    if stored_tokens:
        remedy += f" Or start a new run on the cached tokens alone, with data.tokens={stored_tokens}."
    raise OfflineError(cause, remedy)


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
