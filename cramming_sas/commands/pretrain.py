"""The `pretrain` command: check the run, prepare the corpus, warm up, and train."""

import logging
import math
import time
from importlib import metadata

from .. import __version__
from ..config.schema import Settings
from ..config.units import format_count, format_duration, parse_amount
from ..config.validation import update_settings, validate_settings
from ..corpus.cache import (
    compute_cache_key,
    find_prepared_source,
    get_corpus_directory,
    is_sized_by_budget,
    open_stored_corpus,
)
from ..corpus.dataset import Corpus
from ..corpus.estimates import estimate_corpus, warn_if_data_repeats
from ..corpus.sources import has_hub_source
from ..errors import Diverged, UserError
from ..kernels.selection import describe_backend, reject_triton_backend
from ..model import LanguageModel
from ..pretraining.corpus_sizing import SPEED_MARGIN, choose_token_count, measure_tokens_per_second
from ..pretraining.estimates import estimate_run_bytes
from ..pretraining.metrics import MetricsLogger, check_trackers_installed
from ..pretraining.models import build_model, count_parameters, load_model, validate_init_model
from ..pretraining.run import (
    CorpusChoice,
    choose_corpus,
    get_result_settings,
    get_run_directory,
    has_same_vocabulary,
    initialize_run,
    make_missing_corpus_error,
    read_matching_summary,
)
from ..pretraining.train_module import SecondsPerSequence, TrainModule, find_backend_limitation
from ..pretraining.trainer import Trainer
from ..runtime.distributed import DistributedContext
from ..runtime.setup import build_runtime
from ..storage.documents import CORPUS_SIZE
from ..storage.files import compute_fingerprint
from ..storage.run_directory import RunDirectory
from ..storage.schemas import CorpusSize, RunSummary
from .prepare import prepare_corpus

logger = logging.getLogger(__name__)

# With sinusoidal positions, the masked-LM loss reportedly stays near 6 for about the first 100M tokens.
PLATEAU_TOKENS = 200 * 10**6
RECORDED_LIBRARIES = ("torch", "transformers", "accelerate", "tokenizers")


def pretrain(settings: Settings) -> RunSummary:
    """Train within `settings.budget`, or resume the run in `settings.out`. Return its summary."""
    summary, run = validate_run(settings), get_run_directory(settings)
    if summary is None or summary["status"] == "unfinished":
        summary = _train(settings, run)
    if summary["status"] == "diverged":
        raise Diverged(f"The run in {run.path} diverged: {summary['cause']}. Try a lower train.lr, with a new out=.")
    logger.info(
        "The run in %s has finished: %s tokens in %s (%s tokens/s), validation loss %.3f",
        *(run.path, format_count(summary["tokens"]), format_duration(summary["seconds"])),
        *(format_count(summary["tokens_per_second"] or 0), summary["val_loss"]),
    )
    if summary["tokens"] and (summary["val_loss"] or 0) > summary.get("unigram_loss", math.inf):
        logger.warning("That is no better than predicting token frequencies (%.3f).", summary["unigram_loss"])
    return summary


def validate_run(settings: Settings) -> RunSummary | None:
    """Reject invalid settings, or a directory that holds another run. Return the stored summary, if any."""
    validate_settings(settings)
    check_trackers_installed(settings)
    count_parameters(settings)
    if settings.init:
        validate_init_model(settings)
    summary = read_matching_summary(get_run_directory(settings), settings)
    if settings.backend == "triton" and (summary is None or summary["status"] == "unfinished"):
        reject_triton_backend(find_backend_limitation(settings, build_runtime(settings)))
    return summary


def size_corpus_for_runs(runs: list[Settings]) -> None:
    """Make runs with the same data settings and budget read one corpus, which is large enough for the fastest.

    This sets `data.tokens` where it is unset for a Hub source, and stores it in the first run's directory. Runs that
    join a study take the corpus of those already started. Every rank must call it.
    """
    groups: dict[tuple[str, str], list[Settings]] = {}
    for settings in runs:
        groups.setdefault((compute_cache_key(settings), settings.budget), []).append(settings)
    for group in groups.values():
        choices = [choose_corpus(get_run_directory(settings), settings) for settings in group]
        new_runs = [settings for settings, choice in zip(group, choices, strict=True) if not choice.is_started]
        started = next((choice for choice in choices if choice.is_started), None)
        if started and started.is_version1 and (directory := get_corpus_directory(group[0], started.key)).exists():
            for settings in new_runs:
                _set_token_count(settings, started.target_tokens)
                update_settings(settings, {"data.source": str(directory), "data.preset": settings.data.preset})
        elif unsized_runs := list(filter(is_sized_by_budget, new_runs)):
            tokens = started.target_tokens if started else _size_corpus(unsized_runs)[0]
            for settings in unsized_runs:
                _set_token_count(settings, tokens)


def _set_token_count(settings: Settings, tokens: int | None) -> None:
    if is_sized_by_budget(settings):
        settings.data.tokens = str(tokens)


def _size_corpus(runs: list[Settings]) -> tuple[int, float]:
    """Return the tokens to prepare and the most that a run reads. Measure unless a run's directory has the result."""
    first, key = runs[0], compute_cache_key(runs[0])
    distributed, directories = DistributedContext(), list(map(get_run_directory, runs))
    corpus_directory = get_corpus_directory(first, key)
    fingerprints = [compute_fingerprint(get_result_settings(settings, CorpusChoice(key, None))) for settings in runs]

    def read_stored_size() -> CorpusSize | None:
        for run, fingerprint in zip(directories, fingerprints, strict=True):
            if run.corpus_size_path.exists():
                size = CORPUS_SIZE.read(run.corpus_size_path)
                if size["settings_fingerprint"] == fingerprint:
                    return size
        return None

    def choose_and_store_size(read_tokens: float) -> CorpusSize:
        run_bytes = sum(map(estimate_run_bytes, runs))
        tokens = choose_token_count(first, read_tokens, corpus_directory, directories[0].path, run_bytes)
        size = CorpusSize(tokens=tokens, read_tokens=read_tokens, settings_fingerprint=fingerprints[0])
        return CORPUS_SIZE.write(directories[0].corpus_size_path, size)

    # Independent processes that share a study must not each choose a size.
    with distributed.lock_directory(corpus_directory, blocking=True):
        if not (size := distributed.run_on_main_process(read_stored_size)):
            read_tokens = _count_read_tokens(runs)
            size = distributed.run_on_main_process(lambda: choose_and_store_size(read_tokens))
    return size["tokens"], size["read_tokens"]


def _count_read_tokens(runs: list[Settings]) -> float:
    """Return the most tokens that any of the runs, which have the same budget, reads."""
    if (budget := parse_amount(runs[0].budget, "budget")).unit == "tokens":
        return budget.value
    distinct = {
        (repr(s.model), s.train.mask_rate, s.train.detection_weight, s.train.batch_size, s.backend, s.precision): s
        for s in runs
    }
    return budget.value * max(measure_tokens_per_second(s, build_runtime(s)) for s in distinct.values())


def warn_if_corpus_is_short(read_tokens: float, tokens_per_pass: float, target_tokens: int | None) -> bool:
    is_source_exhausted = target_tokens is None or tokens_per_pass < 0.99 * target_tokens
    remedy = f"To avoid that, set data.tokens={math.ceil(SPEED_MARGIN * read_tokens / 1e6)}Mtok, with a new out=."
    return warn_if_data_repeats(
        read_tokens, tokens_per_pass, "The source has no more." if is_source_exhausted else remedy
    )


def _open_corpus(
    settings: Settings, run: RunDirectory, distributed: DistributedContext
) -> tuple[CorpusChoice, Corpus, bool]:
    """Prepare the run's corpus. Also return whether the user has been told that it will repeat."""
    choice = distributed.run_on_main_process(lambda: choose_corpus(run, settings))
    budget, warnings = parse_amount(settings.budget, "budget"), []
    read_tokens = budget.value if budget.unit == "tokens" else 0
    if is_sized_by_budget(settings) and not choice.is_started:
        target_tokens, read_tokens = _size_corpus([settings])
        choice = choice._replace(target_tokens=target_tokens)
    elif not choice.is_started and run.corpus_size_path.exists():  # written by `size_corpus_for_runs`
        size = CORPUS_SIZE.read(run.corpus_size_path)
        read_tokens = size["read_tokens"] if size["tokens"] == choice.target_tokens else read_tokens
    key = choice.key
    if choice.is_version1:
        directory = get_corpus_directory(settings, key)
        corpus = distributed.run_on_main_process(lambda: open_stored_corpus(directory, choice.target_tokens))
        if not (corpus and (corpus.is_complete or find_prepared_source(settings))):
            if has_hub_source(settings.data):
                raise make_missing_corpus_error(run, settings, choice, str(directory))
            key = compute_cache_key(settings)  # a source that fits in the sample gives the same shards in version 2

    def warn_before_tokenizing() -> None:
        tokens_per_pass = estimate_corpus(settings, choice.target_tokens, key).tokens_per_pass
        warnings.append(warn_if_corpus_is_short(read_tokens, tokens_per_pass, choice.target_tokens))

    return (
        choice,
        prepare_corpus(settings, key, choice.target_tokens, distributed, warn_before_tokenizing),
        any(warnings),
    )


def _train(settings: Settings, run: RunDirectory) -> RunSummary:
    runtime = build_runtime(settings)
    distributed, metrics_logger = runtime.distributed, MetricsLogger(run)
    with distributed.lock_directory(run.path):
        start_time = time.monotonic()
        choice, corpus, has_warned = _open_corpus(settings, run, distributed)
        _validate_corpus(corpus, settings, distributed)
        prepared_time = time.monotonic()
        model = build_model(settings, corpus.vocab_size, corpus.special_ids)
        if settings.init:
            model.load_state_dict(_load_init_model(settings, corpus).state_dict())
        distributed.run_on_main_process(lambda: initialize_run(run, settings, choice, corpus, model))
        with metrics_logger.start_trackers(settings.trackers if distributed.is_main_process else [], settings):
            train_module = TrainModule(model, corpus.special_ids["mask"], settings, runtime)
            timings = _warm_up(train_module)
            seconds = prepared_time - start_time, time.monotonic() - prepared_time
            distributed.run_on_main_process(lambda: _record_launch(run, *seconds))
            trainer = Trainer(train_module, corpus, metrics_logger, timings)
            tokens_per_second = distributed.world_size * corpus.sequence_length / timings.training
            tokens = trainer.budget.estimate_total_tokens(tokens_per_second)
            if not has_warned:
                warn_if_corpus_is_short(tokens, corpus.tokens_per_pass, choice.target_tokens)
            _warn_if_below_plateau(settings, tokens)
            return trainer.train()


def _warm_up(module: TrainModule) -> SecondsPerSequence:
    logger.info(
        "%s, %s parameters, on %d × %s, %s, %s. Warming up.",
        *(module.settings.block, format_count(module.model.num_parameters()), module.distributed.world_size),
        *(module.device.name, module.device.precision, describe_backend(module.backend.name, module.is_compiled)),
    )
    return module.warm_up()


def _record_launch(run: RunDirectory, preparation_seconds: float, warm_up_seconds: float) -> None:
    logger.info("Outside the budget: %.0f s of preparation, %.0f s of warm-up.", preparation_seconds, warm_up_seconds)
    summary = run.read_summary()
    summary["versions"] = {"cramming-sas": __version__} | {name: metadata.version(name) for name in RECORDED_LIBRARIES}
    summary["preparation_seconds"] = summary.get("preparation_seconds", 0) + preparation_seconds
    summary["warm_up_seconds"] = summary.get("warm_up_seconds", 0) + warm_up_seconds
    run.update_summary(summary)


def _validate_corpus(corpus: Corpus, settings: Settings, distributed: DistributedContext) -> None:
    length, batch_size = corpus.sequence_length, settings.train.batch_size
    if not all(distributed.all_gather_object(corpus.tokenizer_directory.exists())):
        raise UserError(f"Not every rank can read {corpus.directory}. Put CRAMMING_SAS_CACHE on a shared file system.")
    if length != settings.data.row_length:
        raise UserError(f"{corpus.directory} has sequences of {length} tokens. Set data.row_length={length}.")
    if (sequence_count := corpus.tokens // length) < batch_size:
        raise UserError(
            f"The corpus has {sequence_count} sequences, too few for one batch of {batch_size}. Add text, raise "
            f"data.tokens, choose a smaller size=, or set train.batch_size={sequence_count} or less."
        )


def _load_init_model(settings: Settings, corpus: Corpus) -> LanguageModel:
    directory = validate_init_model(settings)
    if not has_same_vocabulary(directory, corpus):
        raise UserError(f"{corpus.directory} and init={settings.init} differ in vocabulary. Pass the source text.")
    return load_model(directory)


def _warn_if_below_plateau(settings: Settings, tokens: float) -> None:
    has_plateau = settings.model.positions == "sinusoidal" and not (settings.model.causal or settings.init)
    if has_plateau and 0 < tokens < PLATEAU_TOKENS:
        logger.warning(
            "With model.positions=sinusoidal, about %s tokens are probably too few to leave the loss plateau near 6, "
            "where blocks cannot be ranked. Use recipe=fast for short runs.",
            format_count(tokens),
        )
