"""`--dry-run`: what a command would build, read and store, and for how long. It trains and downloads nothing."""

import textwrap
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoModel

from ..config.loading import parse_overrides
from ..config.reference import format_overrides
from ..config.schema import Settings
from ..config.sweep import Experiment, list_experiments
from ..config.task_files import list_task_settings
from ..config.units import format_count, format_duration, parse_amount
from ..config.validation import validate_settings
from ..console import TextTable, format_text_table
from ..corpus.cache import reuse_file_listings
from ..corpus.estimates import (
    DOWNLOAD_BYTES_PER_TOKEN,
    TOKENS_PER_CORE_SECOND,
    CorpusEstimate,
    estimate_corpus,
    estimate_disk_bytes,
    estimate_preparation_seconds,
)
from ..corpus.preparation import count_read_tokens, list_corpus_targets
from ..corpus.sources import format_source, has_hub_source
from ..finetuning.estimates import TaskSize, estimate_finetuning_bytes, estimate_finetuning_seconds, measure_tasks
from ..finetuning.loading import ModelLoader, translate_load_errors
from ..finetuning.results import get_results_directory
from ..finetuning.sources import is_hub_dataset
from ..pretraining.corpus_sizing import plan_corpora
from ..pretraining.estimates import (
    BYTES_PER_WEIGHT,
    estimate_memory_bytes,
    estimate_run_bytes,
    estimate_speeds,
    estimate_step_count,
    list_trained_models,
)
from ..pretraining.run import get_run_directory
from ..runtime.setup import Runtime, build_runtime
from ..storage.files import find_existing_parent, get_cache_directory, get_free_bytes
from ..storage.model_sources import resolve_model
from .prepare import list_prepared_runs
from .pretrain import validate_run

LINE_WIDTH = 120
RUN_COLUMNS = "run", "parameters", "tokens/s", "tokens", "passes", "pretraining", "fine-tuning", "disk", "status"


@dataclass
class Plan:
    """Times and sizes are of the work that remains."""

    runs: list[Settings]
    table: TextTable = field(default_factory=list)  # a row for each run of a study
    data: list[str] = field(default_factory=list)
    estimates: dict[str, str] = field(default_factory=dict)  # by label
    seconds: dict[str, float] = field(default_factory=dict)  # by stage
    disk_bytes: Counter[Path] = field(default_factory=Counter)

    def render(self) -> str:
        lines = [*_format_shared_settings(self.runs), ""]
        if self.table:
            lines += [format_text_table(self.table), ""]
        lines += [f"data: {line}" for line in dict.fromkeys(self.data)]
        lines += [f"{label}: {text}" for label, text in self.estimates.items()]
        if len(self.seconds) > 1:
            lines.append(f"total time: about {format_duration(sum(self.seconds.values()))}")
        return "\n".join([*lines, *self._format_disk_space()])

    def _format_disk_space(self) -> list[str]:
        devices = {directory: find_existing_parent(directory).stat().st_dev for directory in self.disk_bytes}
        lines = []
        for directory, size in self.disk_bytes.items():
            free_bytes = get_free_bytes(directory)
            required_bytes = sum(each for path, each in self.disk_bytes.items() if devices[path] == devices[directory])
            warning = ", which is too little" if free_bytes < required_bytes else ""
            lines.append(f"disk: up to {_format_bytes(size)} in {directory} ({free_bytes / 1e9:.0f} GB free{warning})")
        if len(lines) > 1:
            lines.append(f"total disk: up to {_format_bytes(self.disk_bytes.total())}")
        return lines


class RunEstimate(NamedTuple):
    parameter_count: int
    tokens_per_second: float
    tokens: float
    pass_count: float
    pretraining_seconds: float
    finetuning_seconds: float
    disk_bytes: int
    status: str


def plan(settings: Settings, command: str = "pretrain", tokens_per_second: float | None = None) -> Plan:
    """Estimate what `prepare`, `pretrain`, `finetune` or one run of `compare` needs, and validate as it would.

    `tokens_per_second` replaces the speed that is otherwise measured on this machine.
    """
    settings = validate_settings(settings)
    if command == "prepare":
        return _plan_preparation([settings], tokens_per_second)
    if command == "finetune":
        return _plan_finetuning(settings)
    return _plan_experiments([Experiment(settings, [settings] * (command == "compare"))], tokens_per_second)


def plan_study(*arguments: str, command: str = "compare", tokens_per_second: float | None = None) -> Plan:
    """Estimate all runs of `compare`, or their `prepare`. `tokens_per_second` is the speed of the fastest run."""
    if command == "prepare":
        runs, finetunings = list_prepared_runs(*arguments)
        return _plan_preparation(runs, tokens_per_second) if runs else _plan_finetuning(finetunings[0])
    return _plan_experiments(list_experiments(parse_overrides(arguments)), tokens_per_second)


def _plan_preparation(runs: list[Settings], tokens_per_second: float | None) -> Plan:
    result = Plan(runs)
    targets = list_corpus_targets(runs, tokens_per_second)
    corpora = [(runs[index], estimate_corpus(runs[index], tokens, key)) for index, key, tokens in targets]
    _add_preparation(result, corpora, world_size=1)
    return result


def _plan_finetuning(settings: Settings) -> Plan:
    name = str(settings.checkpoint)
    config = ModelLoader(name, resolve_model(settings.checkpoint), settings.trust_remote_code).load_config()
    with translate_load_errors(name), torch.device("meta"):
        parameter_count = AutoModel.from_config(config, trust_remote_code=settings.trust_remote_code).num_parameters()
    result = Plan([settings])
    result.estimates = {"parameters": f"{parameter_count:,}", "device": _describe_device(build_runtime(settings))}
    run = get_results_directory(settings)
    model_bytes = parameter_count * BYTES_PER_WEIGHT
    for task_settings in list_task_settings(settings):
        result.data += _describe_tasks(task_settings, measure_tasks(task_settings))
        result.disk_bytes[run.glue_directory] += estimate_finetuning_bytes(task_settings, run, model_bytes)
    return result


@reuse_file_listings()
def _plan_experiments(experiments: list[Experiment], tokens_per_second: float | None) -> Plan:
    experiments = [
        Experiment(pretraining, [task for each in finetunings for task in list_task_settings(each)])
        for pretraining, finetunings in experiments
    ]
    runs = [experiment.pretraining for experiment in experiments]
    for settings in runs:
        validate_run(settings)
    runtime = build_runtime(runs[0]) if tokens_per_second is None else None
    world_size = runtime.distributed.world_size if runtime else 1
    speeds = estimate_speeds(runs, tokens_per_second)
    corpora = plan_corpora(runs, speeds, tokens_per_second)

    result = Plan(runs)
    result.estimates["device"] = (
        _describe_device(runtime) if runtime else f"not measured; assuming {format_count(max(speeds))} tokens/s"
    )
    _add_preparation(result, list(zip(runs, corpora, strict=True)), world_size)
    task_sizes: dict[str, dict[str, TaskSize]] = {}
    for settings in (settings for experiment in experiments for settings in experiment.finetunings):
        if (key := _get_task_key(settings)) not in task_sizes:
            task_sizes[key] = measure_tasks(settings)
            result.data += _describe_tasks(settings, task_sizes[key])
    estimates = [
        _estimate_run(experiment, speed, corpus, task_sizes, world_size)
        for experiment, speed, corpus in zip(experiments, speeds, corpora, strict=True)
    ]
    _add_training(result, estimates)
    if task_sizes:
        result.seconds["fine-tuning"] = sum(estimate.finetuning_seconds for estimate in estimates)
        result.estimates["fine-tuning"] = f"about {format_duration(result.seconds['fine-tuning'])}"
    _add_memory(result, runtime)
    return result


def _estimate_run(
    experiment: Experiment,
    tokens_per_second: float,
    corpus: CorpusEstimate,
    task_sizes: dict[str, dict[str, TaskSize]],
    world_size: int,
) -> RunEstimate:
    settings = experiment.pretraining
    run = get_run_directory(settings)
    parameter_count = list_trained_models(settings)[0].parameter_count
    tokens = count_read_tokens(settings, tokens_per_second)
    seconds = tokens / tokens_per_second
    status = "new"
    if run.summary_path.exists():
        summary = run.read_summary()
        status = summary["status"]
        is_timed = parse_amount(settings.budget, "budget").unit == "seconds"
        elapsed_seconds = summary["seconds"] if is_timed else summary["tokens"] / tokens_per_second
        seconds = max(seconds - elapsed_seconds, 0) if status == "unfinished" else 0
    disk_bytes = estimate_run_bytes(settings) if status in ("new", "unfinished") else 0
    finetuning_seconds = 0.0
    for finetuning in experiment.finetunings if status != "diverged" else []:
        results = get_run_directory(finetuning)
        sizes = task_sizes[_get_task_key(finetuning)]
        finetuning_seconds += estimate_finetuning_seconds(finetuning, results, sizes, tokens_per_second, world_size)
        disk_bytes += estimate_finetuning_bytes(finetuning, results, parameter_count * BYTES_PER_WEIGHT)
    pass_count = tokens / max(corpus.tokens_per_pass, 1)
    return RunEstimate(
        parameter_count, tokens_per_second, tokens, pass_count, seconds, finetuning_seconds, disk_bytes, status
    )


def _add_preparation(result: Plan, corpora: list[tuple[Settings, CorpusEstimate]], world_size: int) -> None:
    """Runs that read different amounts of one corpus share its shards, so only the largest amount counts."""
    largest = {each[1].directory: each for each in sorted(corpora, key=lambda each: each[1].tokens)}
    tokens = download_bytes = 0.0
    for settings, corpus in largest.values():
        result.data.append(f"{format_count(corpus.tokens)} tokens of {format_source(settings.data)}, {corpus.basis}")
        tokens += corpus.missing_tokens
        download_bytes += corpus.missing_tokens * DOWNLOAD_BYTES_PER_TOKEN * has_hub_source(settings.data)
        result.disk_bytes[get_cache_directory()] += estimate_disk_bytes(
            corpus.missing_tokens, settings.model.vocab_size
        )
    result.seconds["preparation"] = seconds = estimate_preparation_seconds(tokens, world_size)
    preparation = f"about {tokens / TOKENS_PER_CORE_SECOND / 3600:.1f} core-hours, or {format_duration(seconds)} here"
    if download_bytes:
        preparation += f" if the download reaches {download_bytes / seconds / 1e6:.0f} MB/s"
    result.estimates["download"] = f"about {_format_bytes(download_bytes)}" if download_bytes else "none"
    result.estimates["preparation"] = preparation if tokens else "none"


def _add_training(result: Plan, estimates: list[RunEstimate]) -> None:
    result.seconds["pretraining"] = sum(estimate.pretraining_seconds for estimate in estimates)
    duration = format_duration(result.seconds["pretraining"])
    paths = [get_run_directory(settings).path for settings in result.runs]
    if len(estimates) == 1:
        (estimate,) = estimates
        directory = paths[0]
        result.estimates = {"parameters": f"{estimate.parameter_count:,}"} | result.estimates
        result.estimates["pretraining"] = (
            f"about {duration}, for {format_count(estimate.tokens)} tokens at "
            f"{format_count(estimate.tokens_per_second)} tokens/s, "
            f"{estimate_step_count(result.runs[0], estimate.tokens):,} steps, "
            f"{estimate.pass_count:.2f} passes over the data"
        )
    else:
        directory = next(parent for parent in paths[0].parents if all(path.is_relative_to(parent) for path in paths))
        result.estimates["pretraining"] = f"about {duration}, for {len(estimates)} runs"
        rows = [_format_run(path.relative_to(directory), each) for path, each in zip(paths, estimates, strict=True)]
        result.table = [list(RUN_COLUMNS), *rows]
    result.disk_bytes[directory] += sum(estimate.disk_bytes for estimate in estimates)


def _add_memory(result: Plan, runtime: Runtime | None) -> None:
    """Without a `runtime`, estimate for one GPU that has bf16."""
    memory = f"about {max(estimate_memory_bytes(settings, runtime) for settings in result.runs) / 1e9:.1f} GB"
    if runtime and not runtime.device.is_cuda:
        result.estimates["memory"] = memory
        return
    if runtime:
        memory += f" of {torch.cuda.get_device_properties(runtime.device.torch_device).total_memory / 1e9:.0f} GB"
    result.estimates["GPU memory"] = f"{memory}; micro_batch is halved until it fits"


def _get_task_key(settings: Settings) -> str:
    return repr((settings.glue, settings.task))


def _describe_tasks(settings: Settings, sizes: dict[str, TaskSize]) -> list[str]:
    glue = settings.glue
    example_counts: Counter[str] = Counter()
    for size in sizes.values():
        example_counts[size.source] += size.example_count
    epochs = "a search for each task" if glue.protocol == "tuned" else f"{glue.epochs} epochs"
    lines = [
        f"{count:,} training examples of {source}, {epochs}, {len(glue.seeds)} seeds"
        for source, count in example_counts.items()
    ]
    if is_hub_dataset(settings.task.train_file or ""):
        lines.append(f"the training examples of {settings.task.train_file}, to be downloaded; not in the time")
    return lines


def _describe_device(runtime: Runtime) -> str:
    return f"{runtime.distributed.world_size} × {runtime.device.name}, {runtime.device.precision}"


def _format_run(name: Path, estimate: RunEstimate) -> list[str]:
    return [
        str(name),
        *map(format_count, (estimate.parameter_count, estimate.tokens_per_second, estimate.tokens)),
        f"{estimate.pass_count:.2f}",
        *map(format_duration, (estimate.pretraining_seconds, estimate.finetuning_seconds)),
        _format_bytes(estimate.disk_bytes),
        estimate.status,
    ]


def _format_shared_settings(runs: list[Settings]) -> list[str]:
    """List one run's settings a line each. For several runs, give the shared values, and then the others by key."""
    first, *others = overrides = list(map(format_overrides, runs))
    if not others:
        return list(first.values())
    keys = [key for key in first if key not in ("out", "checkpoint")]
    values = {key: dict.fromkeys(each.get(key, "").partition("=")[2] for each in overrides) for key in keys}
    shared = " ".join(first[key] for key in keys if len(values[key]) == 1)
    lines = textwrap.wrap(shared, LINE_WIDTH - 2, break_long_words=False, break_on_hyphens=False)
    varied = [f"  {key}: {', '.join(values[key])}" for key in keys if len(values[key]) > 1]
    return ["shared settings:", *(f"  {line}" for line in lines), "settings that vary:", *varied]


def _format_bytes(byte_count: float) -> str:
    return f"{byte_count / 1e9:,.2f} GB"
