"""Creating a run directory, and checking that an existing one matches the settings."""

import dataclasses
import uuid
from typing import NamedTuple

import yaml

from ..config.presets import read_settings_file
from ..config.schema import Settings
from ..config.units import parse_amount
from ..config.validation import build_settings
from ..corpus.cache import (
    CACHE_KEY_SETTINGS,
    DEFAULT_HUB_TOKENS,
    KEY_VERSION,
    compute_cache_key,
    get_target_token_count,
    is_sized_by_budget,
)
from ..corpus.dataset import Corpus
from ..corpus.sources import format_source
from ..errors import UserError
from ..model import LanguageModel
from ..storage.documents import RUN_CONFIG, RUN_SUMMARY, check_settings_match
from ..storage.files import write_text_atomically
from ..storage.hub import is_hub_name
from ..storage.init_models import resolve_init
from ..storage.result_schemas import ResultSummary
from ..storage.run_directory import RunDirectory, get_run_path
from ..storage.schemas import JsonObject, RunSummary
from .models import compute_init_fingerprint, has_same_vocabulary, write_template

# For a version of the cache key, a data setting whose absence from config.yaml identifies it if the summary is lost.
NEXT_VERSION_SETTINGS = {1: "sample_by", 2: "format"}
ADDED_DATA_SETTINGS = (
    "weights",
    "sample_by",
    "format",
    "column_names",
    "header_line",
    "delimiter",
    "quoting",
    "lowercase",
)


def get_run_directory(settings: Settings) -> RunDirectory:
    return RunDirectory(get_run_path(settings.out, settings.block, settings.size, settings.recipe, settings.seed))


class CorpusChoice(NamedTuple):
    """Which corpus a run reads, and how much of it."""

    key: str
    target_tokens: int | None
    is_started: bool = False  # the run exists, so neither can change
    key_version: int = KEY_VERSION  # lower if the run was started on a corpus that this release builds differently


def choose_corpus(run: RunDirectory, settings: Settings) -> CorpusChoice:
    """A run that exists keeps the format version and, unless `data.tokens` is set, the size that it started with."""
    choice = CorpusChoice(compute_cache_key(settings), get_target_token_count(settings))
    if run.summary_path.exists():
        data = run.read_summary()["settings"]["data"]
        stored_tokens = data["tokens"]
        versions = (2, 1) if data["contents"] != choice.key else ()
        version = next((v for v in versions if data["contents"] == compute_cache_key(settings, v)), KEY_VERSION)
    elif (config := _read_config(run)) is not None:
        stored_tokens = _get_configured_token_count(config)
        version = next((v for v, name in NEXT_VERSION_SETTINGS.items() if f"data.{name}" not in config), KEY_VERSION)
    else:
        return choice
    key = choice.key if version == KEY_VERSION else compute_cache_key(settings, version)
    target_tokens = stored_tokens if is_sized_by_budget(settings) else choice.target_tokens
    return CorpusChoice(key, target_tokens, is_started=True, key_version=KEY_VERSION if key == choice.key else version)


def get_result_settings(settings: Settings, choice: CorpusChoice) -> JsonObject:
    """Return the settings that determine a run's result, normalized. Files are identified by content, not by path."""
    budget = parse_amount(settings.budget, "budget")
    data = dataclasses.asdict(settings.data) | {"tokens": choice.target_tokens, "contents": choice.key}
    # Runs from before these settings existed lack them.
    omitted = [key for key in ADDED_DATA_SETTINGS if data[key] == CACHE_KEY_SETTINGS[key]]
    omitted += ["preset", "source", "files", "tokenizer"]
    return {
        "seed": settings.seed,
        "init": settings.init and compute_init_fingerprint(settings.init),
        "budget": f"{budget.value:.0f}tok" if budget.unit == "tokens" else f"{budget.value:g}s",
        "model": dataclasses.asdict(settings.model),
        "train": dataclasses.asdict(settings.train),
        "data": {key: value for key, value in data.items() if key not in omitted},
    }


def read_matching_summary(run: RunDirectory, settings: Settings) -> RunSummary | None:
    """Return None if there is no summary yet. Reject a directory that holds another run, or conflicting files."""
    choice = choose_corpus(run, settings)
    if run.summary_path.exists():
        summary = run.read_summary()
        check_settings_match(summary["settings"], get_result_settings(settings, choice), run.path)
        return summary
    # The summary can be recomputed from the config and the checkpoints, unless that would retrain a stored model.
    if (config := _read_config(run)) is not None and (run.list_checkpoint_steps() or not run.model_directory.exists()):
        stored_settings = build_settings(config | {"init": config["init"] and settings.init})
        stored = get_result_settings(
            stored_settings, choice._replace(target_tokens=_get_configured_token_count(config))
        )
        check_settings_match(stored, get_result_settings(settings, choice), run.path)
    elif run.has_conflicting_files():
        raise UserError(f"{run.path} contains files that a new run would overwrite. Choose another out=.")
    return None


def _read_config(run: RunDirectory) -> JsonObject | None:
    """Return the values in config.yaml by dotted key, if a run wrote it."""
    if run.config_path.is_file() and run.config_path.read_bytes().startswith(b"format: run"):
        return {key: value for key, value in read_settings_file(run.config_path).items() if key != "format"}
    return None


def _get_configured_token_count(config: JsonObject) -> int | None:
    """Only a run on a version 1 corpus leaves the size of a Hub corpus unset in its config."""
    settings = build_settings(config)
    tokens = get_target_token_count(settings)
    return min(tokens, DEFAULT_HUB_TOKENS) if tokens and is_sized_by_budget(settings) else tokens


def initialize_run(
    run: RunDirectory, settings: Settings, choice: CorpusChoice, corpus: Corpus, model: LanguageModel
) -> None:
    """Create the run's files, or check that the existing run uses the same corpus."""
    summary = read_matching_summary(run, settings)
    if summary is not None and summary["data_fingerprint"] != corpus.fingerprint:
        raise make_missing_corpus_error(run, settings, choice, summary["corpus_folder"])
    if summary is None:
        if run.template_directory.exists() and not has_same_vocabulary(run.template_directory, settings, corpus):
            raise make_missing_corpus_error(run, settings, choice, "its corpus")
        RUN_SUMMARY.write(run.summary_path, _build_initial_summary(settings, choice, corpus, model))
    config = dataclasses.asdict(settings)
    del config["format"]  # the key belongs to the document's header, and only `export` reads the setting
    if is_sized_by_budget(settings):
        config["data"]["tokens"] = str(choice.target_tokens)
    if choice.key_version in NEXT_VERSION_SETTINGS:
        del config["data"][NEXT_VERSION_SETTINGS[choice.key_version]]
    write_text_atomically(run.config_path, yaml.safe_dump(RUN_CONFIG.add_header(config), sort_keys=False))
    write_template(run.template_directory, model, settings, corpus)


def make_missing_corpus_error(run: RunDirectory, settings: Settings, choice: CorpusChoice, location: str) -> UserError:
    return UserError(
        f"{run.path} was started on another preparation of this corpus. Restore {location}, or pass a copy of it with "
        f"data={settings.data.preset} data.source=COPY data.tokens={choice.target_tokens or 'null'}. Or choose another "
        "out=."
    )


def _build_initial_summary(
    settings: Settings, choice: CorpusChoice, corpus: Corpus, model: LanguageModel
) -> RunSummary:
    return ResultSummary(
        status="unfinished",
        id=uuid.uuid4().hex,
        block=settings.block,
        size=settings.size,
        recipe=settings.recipe,
        parameters=model.num_parameters(),
        vocab_size=corpus.vocab_size,
        tokens=0,
        seconds=0.0,
        tokens_per_second=None,
        val_loss=None,
        device=None,
        device_count=1,
        source=format_source(settings.data),
        source_is_on_hub=is_hub_name(format_source(settings.data)),
        data_fingerprint=corpus.fingerprint,
        corpus_folder=str(corpus.directory),
        settings=get_result_settings(settings, choice),
        origin=resolve_init(settings.init).origin if settings.init else None,
    )
