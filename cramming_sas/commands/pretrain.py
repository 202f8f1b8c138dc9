"""The `pretrain` command: check the run, prepare the corpus, warm up, and train."""

import logging
import math
import time
from importlib import metadata

from .. import __version__
from ..config.schema import Settings
from ..config.units import format_count, format_duration
from ..config.validation import validate_settings
from ..errors import Diverged
from ..kernels.selection import reject_triton_backend
from ..pretraining.corpus_sizing import open_run_corpus, warn_if_corpus_is_short
from ..pretraining.metrics import MetricsLogger, check_trackers_installed
from ..pretraining.models import create_initial_model, validate_model
from ..pretraining.run import get_run_directory, initialize_run, read_matching_summary
from ..pretraining.train_module import SecondsPerSequence, TrainModule, find_backend_limitation
from ..pretraining.trainer import Trainer
from ..runtime.setup import build_runtime
from ..storage.run_directory import RunDirectory
from ..storage.schemas import RunSummary

logger = logging.getLogger(__name__)

# With sinusoidal positions, the masked-LM loss reportedly stays near 6 for about the first 100M tokens.
PLATEAU_TOKENS = 200 * 10**6
RECORDED_LIBRARIES = ("torch", "transformers", "accelerate", "tokenizers")


def pretrain(settings: Settings, tokens_per_second: float | None = None) -> RunSummary:
    """Train within `settings.budget`, or resume the run in `settings.out`. Return its summary.

    `tokens_per_second` replaces the measured speed with which a timed run sizes a Hub corpus.
    """
    settings = validate_settings(settings)
    summary = validate_run(settings)
    run = get_run_directory(settings)
    if summary is None or summary["status"] == "unfinished":
        summary = _train(settings, run, tokens_per_second)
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
    check_trackers_installed(settings)
    run = get_run_directory(settings)
    validate_model(settings, is_new_run=not run.summary_path.exists())
    summary = read_matching_summary(run, settings)
    if settings.backend == "triton" and (summary is None or summary["status"] == "unfinished"):
        reject_triton_backend(find_backend_limitation(settings, build_runtime(settings)))
    return summary


def _train(settings: Settings, run: RunDirectory, assumed_speed: float | None) -> RunSummary:
    runtime = build_runtime(settings)
    distributed = runtime.distributed
    metrics_logger = MetricsLogger(run)
    with distributed.lock_directory(run.path):
        start_time = time.monotonic()
        choice, corpus, has_warned = open_run_corpus(settings, run, distributed, assumed_speed)
        prepared_time = time.monotonic()
        model = create_initial_model(settings, corpus)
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
                is_whole_source = corpus.manifest["exhausted"] and len(corpus.shards) == len(corpus.manifest["shards"])
                target_tokens = None if is_whole_source else choice.target_tokens
                warn_if_corpus_is_short(tokens, corpus.tokens_per_pass, target_tokens)
            _warn_if_below_plateau(settings, tokens)
            return trainer.train()


def _warm_up(module: TrainModule) -> SecondsPerSequence:
    logger.info(
        "%s, %s parameters, on %d × %s, %s, %s. Warming up.",
        *(module.settings.block, format_count(module.model.num_parameters()), module.distributed.world_size),
        *(module.device.name, module.device.precision, module.mode),
    )
    return module.warm_up()


def _record_launch(run: RunDirectory, preparation_seconds: float, warm_up_seconds: float) -> None:
    logger.info("Outside the budget: %.0f s of preparation, %.0f s of warm-up.", preparation_seconds, warm_up_seconds)
    summary = run.read_summary()
    summary["versions"] = {"cramming-sas": __version__} | {name: metadata.version(name) for name in RECORDED_LIBRARIES}
    summary["preparation_seconds"] = summary.get("preparation_seconds", 0) + preparation_seconds
    summary["warm_up_seconds"] = summary.get("warm_up_seconds", 0) + warm_up_seconds
    run.update_summary(summary)


def _warn_if_below_plateau(settings: Settings, tokens: float) -> None:
    has_plateau = settings.model.positions == "sinusoidal" and not (settings.model.causal or settings.init)
    if has_plateau and 0 < tokens < PLATEAU_TOKENS:
        logger.warning(
            "With model.positions=sinusoidal, about %s tokens are probably too few to leave the loss plateau near 6, "
            "where blocks cannot be ranked. Use recipe=fast for short runs.",
            format_count(tokens),
        )
