"""The corpus of a run: which one it reads, how many tokens of it, and opening it."""

import math
from collections import defaultdict
from pathlib import Path

from ..config.schema import Settings
from ..config.units import format_count, parse_amount
from ..corpus import cache
from ..corpus.building.packing import MAX_SHARD_TOKENS
from ..corpus.dataset import Corpus
from ..corpus.estimates import CorpusEstimate, estimate_corpus, estimate_disk_bytes, warn_if_data_repeats
from ..corpus.preparation import (
    SPEED_MARGIN,
    choose_target_tokens,
    count_read_tokens,
    count_stored_tokens,
    prepare_corpus,
)
from ..corpus.sources import has_hub_source
from ..errors import UserError
from ..runtime.distributed import DistributedContext
from ..storage.documents import CORPUS_SIZE
from ..storage.files import compute_fingerprint, find_existing_parent, get_free_bytes
from ..storage.run_directory import RunDirectory
from ..storage.schemas import CorpusSize
from .estimates import estimate_run_bytes, measure_tokens_per_second
from .run import CorpusChoice, choose_corpus, get_result_settings, get_run_directory, make_missing_corpus_error

MAX_DISK_FRACTION = 0.9


def size_corpus_for_runs(runs: list[Settings], tokens_per_second: float | None = None) -> None:
    """Make runs with the same data settings and budget read one corpus, which is large enough for the fastest.

    This sets `data.tokens` where it is unset for a Hub source, and stores it in the first run's directory. Runs that
    join a study take the corpus of those already started. Without `tokens_per_second`, it measures the speed. Every
    rank must call it.
    """
    for group, choices in _group_runs(runs):
        new_runs = [settings for settings, choice in zip(group, choices, strict=True) if not choice.is_started]
        started = next((choice for choice in choices if choice.is_started), None)
        if unsized_runs := list(filter(cache.is_sized_by_budget, new_runs)):
            tokens = started.target_tokens if started else _size_corpus(unsized_runs, tokens_per_second)["tokens"]
            for settings in unsized_runs:
                settings.data.tokens = str(tokens)
        is_earlier = started and started.key_version < cache.KEY_VERSION
        if started and is_earlier and (path := cache.get_corpus_directory(group[0], started.key)).exists():
            for settings in new_runs:
                settings.data.preset = settings.data.preset  # explicit, or `data.source` would select another preset
                settings.data.source = str(path)


def plan_corpora(runs: list[Settings], speeds: list[float], tokens_per_second: float | None) -> list[CorpusEstimate]:
    """Return the corpus that `size_corpus_for_runs` would give each run, and warn of one that a run repeats."""
    speeds_by_id = dict(zip(map(id, runs), speeds, strict=True))
    corpora_by_id = {}
    for group, choices in _group_runs(runs):
        read_tokens = max(count_read_tokens(settings, speeds_by_id[id(settings)]) for settings in group)
        shared = next((choice for choice in choices if choice.is_started), choices[0])
        has_warned = False
        if not shared.is_started and any(map(cache.is_sized_by_budget, group)):
            directory = cache.get_corpus_directory(group[0], shared.key)
            if tokens_per_second is None:
                tokens = _fit_tokens_to_disk(group, read_tokens, directory)
                has_warned = tokens < read_tokens
            else:  # the speed may be of another machine, so this one's disk is no limit
                assumed_tokens = count_read_tokens(group[0], tokens_per_second)
                tokens = choose_target_tokens(group[0], assumed_tokens, count_stored_tokens(directory))
            shared = shared._replace(target_tokens=tokens)
        estimates: dict[int | None, CorpusEstimate] = {}
        for settings, choice in zip(group, choices, strict=True):
            target_tokens = (shared if cache.is_sized_by_budget(settings) else choice).target_tokens
            if target_tokens not in estimates:
                estimates[target_tokens] = estimate_corpus(settings, target_tokens, shared.key)
                if not has_warned:
                    warn_if_corpus_is_short(read_tokens, estimates[target_tokens].tokens_per_pass, target_tokens)
            corpora_by_id[id(settings)] = estimates[target_tokens]
    return [corpora_by_id[id(settings)] for settings in runs]


def open_run_corpus(
    settings: Settings, run: RunDirectory, distributed: DistributedContext, tokens_per_second: float | None
) -> tuple[CorpusChoice, Corpus, bool]:
    """Size, prepare and validate the run's corpus. Also return whether a warning has said that the run repeats it."""
    choice = distributed.run_on_main_process(lambda: choose_corpus(run, settings))
    budget = parse_amount(settings.budget, "budget")
    read_tokens = budget.value if budget.unit == "tokens" else 0
    if cache.is_sized_by_budget(settings) and not choice.is_started:
        size = _size_corpus([settings], tokens_per_second)
        choice = choice._replace(target_tokens=size["tokens"])
        read_tokens = size["read_tokens"]
    elif not choice.is_started and run.corpus_size_path.exists():  # written by `size_corpus_for_runs`
        size = CORPUS_SIZE.read(run.corpus_size_path)
        read_tokens = size["read_tokens"] if size["tokens"] == choice.target_tokens else read_tokens
    key = distributed.run_on_main_process(lambda: _select_cache_key(settings, run, choice))
    has_warned = False

    def warn_before_tokenizing() -> None:
        nonlocal has_warned
        tokens_per_pass = estimate_corpus(settings, choice.target_tokens, key).tokens_per_pass
        has_warned = warn_if_corpus_is_short(read_tokens, tokens_per_pass, choice.target_tokens)

    corpus = prepare_corpus(settings, key, choice.target_tokens, distributed, warn_before_tokenizing)
    _validate_corpus(corpus, settings, distributed)
    return choice, corpus, has_warned


def warn_if_corpus_is_short(read_tokens: float, tokens_per_pass: float, target_tokens: int | None) -> bool:
    is_source_exhausted = target_tokens is None or tokens_per_pass < 0.99 * target_tokens
    remedy = f"To avoid that, set data.tokens={math.ceil(SPEED_MARGIN * read_tokens / 1e6)}Mtok, with a new out=."
    return warn_if_data_repeats(
        read_tokens, tokens_per_pass, "The source has no more." if is_source_exhausted else remedy
    )


@cache.reuse_file_listings()
def _group_runs(runs: list[Settings]) -> list[tuple[list[Settings], list[CorpusChoice]]]:
    groups = defaultdict(list)
    for settings in runs:
        groups[cache.compute_cache_key(settings), settings.budget].append(settings)
    return [(group, [choose_corpus(get_run_directory(each), each) for each in group]) for group in groups.values()]


def _fit_tokens_to_disk(runs: list[Settings], read_tokens: float, corpus_directory: Path) -> int:
    """Return the `data.tokens` for runs that read up to `read_tokens`, leaving space for their own files."""
    settings = runs[0]
    stored_tokens = count_stored_tokens(corpus_directory)
    tokens = choose_target_tokens(settings, read_tokens, stored_tokens)
    run_bytes = sum(map(estimate_run_bytes, runs))
    run_directory = get_run_directory(settings).path
    free_bytes = get_free_bytes(corpus_directory)
    is_same_disk = len({find_existing_parent(path).stat().st_dev for path in (corpus_directory, run_directory)}) == 1
    usable_bytes = max(MAX_DISK_FRACTION * free_bytes - run_bytes * is_same_disk, 0)
    new_tokens = usable_bytes / estimate_disk_bytes(1, settings.model.vocab_size)
    # The last shard overshoots the target.
    capacity = stored_tokens + math.floor(max(0.8 * new_tokens, new_tokens - MAX_SHARD_TOKENS))
    if capacity < tokens:
        remedy = "Free some, or set CRAMMING_SAS_CACHE to a larger disk, and start with a new out=."
        cause = f"{corpus_directory.parent} has only {free_bytes / 1e9:.1f} GB free. {remedy}"
        if capacity < settings.train.batch_size * settings.data.row_length:
            raise UserError(f"The run needs {format_count(run_bytes)}B and a corpus, but {cause}")
        warn_if_data_repeats(read_tokens, capacity, cause)
    return min(tokens, capacity)


def _size_corpus(runs: list[Settings], tokens_per_second: float | None) -> CorpusSize:
    """Return the size that a run's directory has stored, or else measure it and store it in the first."""
    key = cache.compute_cache_key(runs[0])
    corpus_directory = cache.get_corpus_directory(runs[0], key)
    directories = list(map(get_run_directory, runs))
    fingerprints = [compute_fingerprint(get_result_settings(settings, CorpusChoice(key, None))) for settings in runs]
    given_tokens = None if tokens_per_second is None else count_read_tokens(runs[0], tokens_per_second)

    def read_stored_size() -> CorpusSize | None:
        for run, fingerprint in zip(directories, fingerprints, strict=True):
            size = CORPUS_SIZE.read(run.corpus_size_path) if run.corpus_size_path.exists() else None
            if size and size["settings_fingerprint"] == fingerprint and given_tokens in (None, size["read_tokens"]):
                return size
        return None

    def choose_and_store_size(read_tokens: float) -> CorpusSize:
        tokens = _fit_tokens_to_disk(runs, read_tokens, corpus_directory)
        size = CorpusSize(tokens=tokens, read_tokens=read_tokens, settings_fingerprint=fingerprints[0])
        return CORPUS_SIZE.write(directories[0].corpus_size_path, size)

    distributed = DistributedContext()
    # Independent processes that share a study must not each choose a size.
    with distributed.lock_directory(corpus_directory, blocking=True):
        if size := distributed.run_on_main_process(read_stored_size):
            return size
        read_tokens = _measure_read_tokens(runs) if given_tokens is None else given_tokens
        return distributed.run_on_main_process(lambda: choose_and_store_size(read_tokens))


def _measure_read_tokens(runs: list[Settings]) -> float:
    """Return the most tokens that any of the runs, which have the same budget, reads."""
    if (budget := parse_amount(runs[0].budget, "budget")).unit == "tokens":
        return budget.value
    distinct = {
        (repr(s.model), s.train.mask_rate, s.train.detection_weight, s.train.batch_size, s.backend, s.precision): s
        for s in runs
    }
    return budget.value * max(map(measure_tokens_per_second, distinct.values()))


def _select_cache_key(settings: Settings, run: RunDirectory, choice: CorpusChoice) -> str:
    """The corpus of an earlier key version can be read, but not built."""
    if choice.key_version == cache.KEY_VERSION:
        return choice.key
    directory = cache.get_corpus_directory(settings, choice.key)
    corpus = cache.open_stored_corpus(directory, choice.target_tokens)
    if corpus and (corpus.is_complete or cache.find_prepared_source(settings)):
        return choice.key
    if has_hub_source(settings.data):
        raise make_missing_corpus_error(run, settings, choice, str(directory))
    return cache.compute_cache_key(settings)  # the shards may be the same, which `initialize_run` checks


def _validate_corpus(corpus: Corpus, settings: Settings, distributed: DistributedContext) -> None:
    length = corpus.sequence_length
    batch_size = settings.train.batch_size
    if not all(distributed.all_gather_object(corpus.tokenizer_directory.exists())):
        raise UserError(f"Not every rank can read {corpus.directory}. Put CRAMMING_SAS_CACHE on a shared file system.")
    if length != settings.data.row_length:
        raise UserError(f"{corpus.directory} has sequences of {length} tokens. Set data.row_length={length}.")
    if (sequence_count := corpus.tokens // length) < batch_size:
        raise UserError(
            f"The corpus has {sequence_count} sequences, too few for one batch of {batch_size}. Add text, raise "
            f"data.tokens, choose a smaller size=, or set train.batch_size={sequence_count} or less."
        )
