"""`--dry-run`: what a command would build, read and store. It trains nothing and downloads no data."""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from transformers import AutoModel

from ..config.reference import format_overrides
from ..config.schema import Settings
from ..config.units import format_count, format_duration, parse_amount
from ..config.validation import validate_settings
from ..corpus.cache import compute_cache_key, get_corpus_directory, get_target_token_count, is_sized_by_budget
from ..corpus.estimates import (
    DOWNLOAD_BYTES_PER_TOKEN,
    estimate_corpus,
    estimate_disk_bytes,
    estimate_preparation_seconds,
)
from ..corpus.sources import format_source, has_hub_source
from ..finetuning.data import load_task_data, needs_transfer
from ..finetuning.loading import ModelLoader, translate_load_errors
from ..finetuning.results import get_results_directory
from ..finetuning.user_task import is_hub_dataset, load_user_task
from ..pretraining.corpus_sizing import choose_token_count, warn_if_corpus_is_short
from ..pretraining.estimates import (
    BYTES_PER_WEIGHT,
    estimate_memory_bytes,
    estimate_run_bytes,
    estimate_step_count,
    estimate_tokens_per_second,
)
from ..pretraining.models import count_parameters
from ..pretraining.run import choose_corpus, get_run_directory
from ..runtime.setup import Runtime, build_runtime
from ..storage.files import get_cache_directory, get_free_bytes
from ..storage.hub import is_hub_name
from ..storage.model_sources import resolve_model
from ..storage.run_directory import RunDirectory
from ..tasks.glue import GLUE_TASKS
from .pretrain import validate_run

TASK_RESULT_BYTES = 2 * 10**6  # an upper bound, with test predictions


@dataclass
class Plan:
    settings: Settings
    parameters: int
    data: list[str] = field(default_factory=list)
    disk_bytes: dict[Path, int] = field(default_factory=dict)
    estimates: dict[str, str] = field(default_factory=dict)  # by label

    def render(self) -> str:
        lines = [*format_overrides(self.settings).values(), "", f"parameters: {self.parameters:,}"]
        lines += [f"data: {line}" for line in self.data]
        lines += [f"{label}: {text}" for label, text in self.estimates.items()]
        for directory, size in self.disk_bytes.items():
            warning = ", which is too little" if (free := get_free_bytes(directory)) < size else ""
            lines.append(f"disk: up to {size / 1e9:.2f} GB in {directory} ({free / 1e9:.0f} GB free{warning})")
        return "\n".join(lines)


def plan(settings: Settings, command: str = "pretrain") -> Plan:
    """Estimate what `prepare`, `pretrain`, `finetune` or one run of `compare` needs, and validate as it would."""
    validate_settings(settings)
    result = Plan(settings, _count_stored_parameters(settings) if command == "finetune" else count_parameters(settings))
    if command == "prepare":
        _add_corpus(result, compute_cache_key(settings), get_target_token_count(settings), world_size=1)
        return result
    runtime = build_runtime(settings)
    result.estimates["device"] = f"{runtime.distributed.world_size} × {runtime.device.name}, {runtime.device.precision}"
    if command in ("pretrain", "compare"):
        _add_pretraining(result, runtime)
    if command in ("finetune", "compare"):
        run = get_run_directory(settings) if command == "compare" else get_results_directory(settings)
        _add_finetuning(result, run)
    return result


def _add_corpus(result: Plan, key: str, target_tokens: int | None, world_size: int) -> float:
    """Return the tokens in one pass."""
    settings = result.settings
    corpus = estimate_corpus(settings, target_tokens, key)
    result.data.append(f"{format_count(corpus.tokens)} tokens of {format_source(settings.data)}, {corpus.basis}")
    result.disk_bytes[get_cache_directory()] = estimate_disk_bytes(corpus.missing_tokens, settings.model.vocab_size)
    download_bytes = corpus.missing_tokens * DOWNLOAD_BYTES_PER_TOKEN * has_hub_source(settings.data)
    seconds = estimate_preparation_seconds(corpus.missing_tokens, world_size)
    result.estimates["download"] = f"about {download_bytes / 1e9:.2f} GB" if download_bytes else "none"
    result.estimates["preparation"] = f"about {format_duration(seconds)}" if seconds else "none"
    if download_bytes:
        result.estimates["preparation"] += f", if the download reaches {download_bytes / seconds / 1e6:.0f} MB/s"
    return corpus.tokens_per_pass


def _add_pretraining(result: Plan, runtime: Runtime) -> None:
    settings, run = result.settings, get_run_directory(result.settings)
    validate_run(settings)
    budget, speed = parse_amount(settings.budget, "budget"), estimate_tokens_per_second(settings, runtime)
    tokens, seconds = (
        (budget.value * speed, budget.value) if budget.unit == "seconds" else (budget.value, budget.value / speed)
    )
    choice, run_bytes = choose_corpus(run, settings), estimate_run_bytes(settings)
    target_tokens, is_limited_by_disk = choice.target_tokens, False
    if is_sized_by_budget(settings) and not choice.is_started:
        directory = get_corpus_directory(settings, choice.key)
        target_tokens = choose_token_count(settings, tokens, directory, run.path, run_bytes)
        is_limited_by_disk = target_tokens < tokens
    tokens_per_pass = _add_corpus(result, choice.key, target_tokens, runtime.distributed.world_size)
    if not is_limited_by_disk:  # which `choose_token_count` has reported
        warn_if_corpus_is_short(tokens, tokens_per_pass, target_tokens)
    result.estimates["training"] = (
        f"about {format_count(tokens)} tokens in {format_duration(seconds)} ({format_count(speed)} tokens/s), "
        f"{estimate_step_count(settings, tokens):,} steps, {tokens / max(tokens_per_pass, 1):.2f} passes over the data"
    )
    memory = f"about {estimate_memory_bytes(settings, runtime) / 1e9:.1f} GB"
    if runtime.device.is_cuda:
        total_bytes = torch.cuda.get_device_properties(runtime.device.torch_device).total_memory
        result.estimates["GPU memory"] = f"{memory} of {total_bytes / 1e9:.0f} GB; micro_batch is halved until it fits"
    else:
        result.estimates["memory"] = memory
    result.disk_bytes[run.path] = run_bytes


def _count_stored_parameters(settings: Settings) -> int:
    name, trust_remote_code = str(settings.checkpoint), settings.trust_remote_code
    config = ModelLoader(name, resolve_model(settings.checkpoint), trust_remote_code).load_config()
    with translate_load_errors(name), torch.device("meta"):
        return int(AutoModel.from_config(config, trust_remote_code=trust_remote_code).num_parameters())


def _add_finetuning(result: Plan, run: RunDirectory) -> None:
    glue, task = result.settings.glue, result.settings.task
    max_count, counts = glue.max_train_rows or 10**9, {}
    if glue.tasks and is_hub_name(glue.source):
        counts[glue.source] = sum(min(GLUE_TASKS[name].split_sizes["train"], max_count) for name in glue.tasks)
    elif glue.tasks:
        counts[glue.source] = sum(len(splits.get("train", ())) for splits in load_task_data(glue).values())
    if task.train_file and is_hub_dataset(task.train_file):
        result.data.append(f"the training examples of {task.train_file}, to be downloaded")
    elif task.train_file:
        counts[task.train_file] = min(len(load_user_task(task)[1]["train"]), max_count)
    epochs = f"{glue.epochs} epochs" if glue.protocol == "cramming" else "a search for each task"
    result.data += [
        f"{n:,} training examples of {name}, {epochs}, {len(glue.seeds)} seeds" for name, n in counts.items()
    ]
    if job_count := (len(glue.tasks) + bool(task.train_file)) * len(glue.seeds):
        model_count = glue.keep * job_count + needs_transfer(glue)
        model_bytes = model_count * result.parameters * BYTES_PER_WEIGHT
        result.disk_bytes[run.glue_directory] = job_count * TASK_RESULT_BYTES + model_bytes
