"""The `prepare` command: fill the caches, so that later commands need no network."""

import functools
import itertools
import logging
import os

from ..config.finetuning_schema import GlueSettings, TaskSettings
from ..config.loading import load_settings, parse_overrides
from ..config.schema import Settings
from ..config.sweep import list_experiments
from ..config.task_files import list_task_settings
from ..config.validation import validate_settings
from ..console import show_progress
from ..corpus import cache
from ..corpus.building.builder import ProcessGroup, SingleProcess
from ..corpus.dataset import Corpus
from ..corpus.preparation import list_corpus_targets, prepare_corpus
from ..errors import UserError
from ..storage.hub import is_hub_name
from ..storage.model_sources import resolve_model

logger = logging.getLogger(__name__)


def prepare(settings: Settings, tokens_per_second: float | None = None) -> Corpus:
    """Tokenize and pack `settings.data` into the cache. Shards that are already there are verified and reused.

    `tokens_per_second` is the training speed, which determines how much of a Hub source a timed budget needs.
    """
    settings = validate_settings(settings)
    return _prepare_corpora([settings], tokens_per_second, _build_process_group())[0]


def prepare_study(*arguments: str, tokens_per_second: float | None = None) -> list[Corpus]:
    """Prepare each corpus that `compare` reads with these arguments, and download its tasks and models."""
    runs, finetunings = list_prepared_runs(*arguments)
    group = _build_process_group()
    settings = (runs or finetunings)[0]
    if (model := settings.init if runs else settings.checkpoint) and is_hub_name(model):
        group.run_on_main_process(lambda: _download_model(model, settings.trust_remote_code))
    glue_error = group.run_on_main_process(lambda: _download_tasks(finetunings))
    corpora = _prepare_corpora(runs, tokens_per_second, group)
    if glue_error:
        logger.warning("GLUE was not downloaded, so fine-tuning on it will need the Hub. %s", glue_error)
    return corpora


def list_prepared_runs(*arguments: str) -> tuple[list[Settings], list[Settings]]:
    """Return the settings of each pretraining and each fine-tuning, for `compare`, `pretrain` or `finetune`."""
    overrides = parse_overrides(arguments)
    if "checkpoint" in overrides:
        return [], [load_settings(*arguments)]
    if overrides.keys() & {"init", "model.block"}:  # which `compare` rejects
        settings = load_settings(*arguments)
        return [settings], [settings]
    experiments = list_experiments(overrides)
    return [each.pretraining for each in experiments], [s for each in experiments for s in each.finetunings]


def _build_process_group() -> ProcessGroup:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return SingleProcess()
    from ..runtime.distributed import DistributedContext

    return DistributedContext(use_gpu=False)


def _prepare_corpora(runs: list[Settings], tokens_per_second: float | None, group: ProcessGroup) -> list[Corpus]:
    corpora = []
    with cache.reuse_file_listings():
        targets = group.run_on_main_process(lambda: list_corpus_targets(runs, tokens_per_second))
    for run_index, key, target_tokens in targets:
        settings = runs[run_index]
        group.run_on_main_process(functools.partial(_verify_stored_shards, settings, key, target_tokens))
        corpora.append(prepare_corpus(settings, key, target_tokens, group))
    return corpora


def _verify_stored_shards(settings: Settings, key: str, target_tokens: int | None) -> None:
    if corpus := cache.open_stored_corpus(cache.get_corpus_directory(settings, key), target_tokens):
        with show_progress("verify") as report_progress:
            for number, shard in enumerate(corpus.shards, start=1):
                corpus.verify_file(shard["file"], shard["sha256"])
                report_progress(number / len(corpus.shards), shard["file"])


def _download_model(name: str, trust_remote_code: bool) -> None:
    """Loading the model caches exactly the files that training needs."""
    from ..finetuning.loading import ModelLoader

    loader = ModelLoader(name, resolve_model(name), trust_remote_code)
    loader.load_tokenizer()
    loader.load_model(loader.load_config(), "AutoModelForSequenceClassification")
    logger.info("Model: %s", name)


def _download_tasks(finetunings: list[Settings]) -> UserError | None:
    """Reading a task caches and validates it. Return an error for the default GLUE, which a corpus may never need."""
    from ..finetuning.data import load_tasks

    default_glue_error = None
    distinct = {repr((each.glue, each.task, each.tasks)): each for each in finetunings}.values()
    for settings in itertools.chain.from_iterable(map(list_task_settings, distinct)):
        try:
            logger.info("Tasks: %s", ", ".join(data.task.title for data in load_tasks(settings)))
        except UserError as error:
            if settings.task != TaskSettings() or settings.glue.source != GlueSettings.source:
                raise
            default_glue_error = error
    return default_glue_error
