"""Fine-tuning jobs, one per task and seed: training, scoring and storing each."""

import logging
import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel

from ..config.finetuning_schema import GlueSettings
from ..config.schema import Settings
from ..config.task_files import list_task_settings
from ..console import show_progress
from ..runtime.setup import Runtime
from ..storage.documents import TASK_RESULT
from ..storage.result_schemas import Selection, TaskDefinition, TaskResult
from ..storage.run_directory import RunDirectory
from ..tasks.glue import GLUE_TASKS
from ..tasks.protocols import SEARCH_SEED
from .backends import FUSED_LENGTH_MULTIPLE
from .batching import TokenizedSplit
from .data import TaskData, get_user_task_glue
from .inference import InferenceRunner, NonFiniteOutputError, round_up
from .models import ModelFactory
from .results import get_hyperparameters
from .search import Candidate, Search
from .sources import get_task_name
from .step_check import ExecutionSelector
from .trainer import train_model

logger = logging.getLogger(__name__)

type Job = tuple[str, int]  # task name and seed
type TokenizedSplits = dict[str, TokenizedSplit]


class JobOutputs(NamedTuple):
    result_path: Path | None
    model_directories: list[Path]


def list_pending_jobs(run: RunDirectory, settings: Settings, tasks: Collection[TaskData] = ()) -> list[Job]:
    """Return the jobs that lack their score, their kept model, or predictions for a split of `tasks`."""
    split_names = {data.task.name: data.splits.keys() - {"train"} for data in tasks}
    glue_by_task: dict[str, GlueSettings] = {}
    for task_settings in list_task_settings(settings):
        glue_by_task |= dict.fromkeys(task_settings.glue.tasks, task_settings.glue)
        if task_settings.task.has_data:
            glue_by_task[get_task_name(task_settings.task)] = get_user_task_glue(task_settings)
    jobs = [(name, seed) for name, glue in glue_by_task.items() for seed in glue.seeds]
    return [job for job in jobs if _is_pending(run, job, glue_by_task[job[0]], split_names.get(job[0], set()))]


def _is_pending(run: RunDirectory, job: Job, glue: GlueSettings, split_names: set[str]) -> bool:
    if not (path := run.get_task_result_path(*job)).exists():
        return True
    if not (glue.keep or glue.test) or (result := TASK_RESULT.read(path))["status"] == "diverged":
        return False
    lacks_model = glue.keep and not run.get_finetuned_model_directory(*job).exists()
    return lacks_model or not split_names <= result["predictions"].keys()


@dataclass
class JobRunner:
    factory: ModelFactory
    runtime: Runtime
    run: RunDirectory
    weights: str  # the pretrained encoder's fingerprint
    selector: ExecutionSelector

    def run_task(
        self, data: TaskData, seeds: list[int], selection: Selection | None, outputs: dict[Job, JobOutputs]
    ) -> None:
        """Fine-tune with each seed, and store each job's outputs as it completes."""
        glue = replace(data.glue, lr=selection["lr"], epochs=selection["epochs"]) if selection else data.glue
        tokenized = self.factory.tokenize_task(data)
        _log_truncation(data, tokenized, self.factory.build_tokenizer(data).max_length)
        for seed in seeds:
            title = f"{data.task.title} seed {seed}"
            result_path, model_directories = outputs[data.task.name, seed]
            stored = TASK_RESULT.read(result_path) if result_path and result_path.exists() else None
            kept_directory = self.run.get_finetuned_model_directory(data.task.name, seed)
            if stored and kept_directory.exists():  # only the test predictions are missing
                model, result = self._score_kept_model(data, tokenized, seed, kept_directory)
                model_directories = [path for path in model_directories if path != kept_directory]
            else:
                splits = tokenized if result_path else {"train": tokenized["train"]}  # skips a score that is not stored
                model, result = self._train_and_score(data, splits, glue, seed, title)
            if selection:
                result["selection"] = selection
            for directory in model_directories if result["status"] != "diverged" else []:
                self.factory.save_model(model, data, result, directory)
            _log_result(title, data.task.metrics[0], result)
            if result_path:
                _store_result(result_path, result, stored)

    def run_trials(self, search: Search, candidates: list[Candidate]) -> None:
        data = search.data
        tokenized = self.factory.tokenize_task(data)
        for candidate in candidates:
            title = f"{data.task.title} search, lr={candidate.lr:g}, epochs={candidate.epochs}"
            glue = replace(data.glue, lr=candidate.lr, epochs=candidate.epochs)
            _, result = self._train_and_score(data, tokenized, glue, SEARCH_SEED, title)
            search.store_trial(candidate, result["metrics"].get("held_out", {}).get(search.metric))
            _log_result(title, search.metric, result)

    def _train_and_score(
        self, data: TaskData, tokenized: TokenizedSplits, glue: GlueSettings, seed: int, title: str
    ) -> tuple[PreTrainedModel, TaskResult]:
        start_time = time.monotonic()
        torch.manual_seed(seed)
        model = self.factory.build_model(data.task_type, glue).to(self.runtime.device.torch_device)
        result = self._build_result(data, seed)
        if not glue.epochs or self._train_model(model, data._replace(glue=glue), tokenized["train"], result, title):
            self._score_model(model, data, tokenized, result)
        result["seconds"] = time.monotonic() - start_time
        return model, result

    def _train_model(
        self, model: PreTrainedModel, data: TaskData, split: TokenizedSplit, result: TaskResult, title: str
    ) -> bool:
        """Record the backend in `result`. Return False if the loss became non-finite."""
        task_type = data.task_type
        glue = data.glue
        # GLUE's tasks share one check of the step, and a task of short texts is not checked at the default limit.
        longest = round_up(split.sequences.lengths.max(), FUSED_LENGTH_MULTIPLE)
        max_length = glue.max_length if data.task.name in GLUE_TASKS else longest
        with task_type.prepare_training(model, split) as split:
            indices = task_type.sample_batches(split, glue.batch_size, np.random.default_rng(0))[0]
            batch = task_type.build_batch(split, indices)
            mode, fallback_cause = self.selector.select_execution(model, task_type, glue, batch, max_length)
            result["backend"] = mode.backend
            if fallback_cause:
                result["backend_fallback"] = fallback_cause
            runtime = self.runtime.with_mode(mode)
            with show_progress(title) as callback:
                return train_model(model, task_type, split, glue, result["seed"], runtime, mode.backend, callback)

    def _score_kept_model(
        self, data: TaskData, tokenized: TokenizedSplits, seed: int, directory: Path
    ) -> tuple[PreTrainedModel, TaskResult]:
        model = self.factory.start_from(directory).build_model(data.task_type, replace(data.glue, epochs=0))
        result = self._build_result(data, seed)
        self._score_model(model.to(self.runtime.device.torch_device), data, tokenized, result)
        return model, result

    def _build_result(self, data: TaskData, seed: int) -> TaskResult:
        """Return the result of a job that diverged."""
        task = data.task
        result = TaskResult(
            task=task.name,
            seed=seed,
            seconds=0.0,
            settings=get_hyperparameters(data.glue),
            data=data.describe_data(),
            device=self.runtime.device.name,
            precision=self.runtime.device.precision,
            backend="torch",
            status="diverged",
            metrics={},
            predictions={},
            weights=self.weights,
            arguments=data.arguments,
        )
        if data.leaked_count:
            result["leaked_rows"] = data.leaked_count
        if task.name not in GLUE_TASKS:
            result["definition"] = TaskDefinition(
                text_columns=[names[0] for names in task.text_columns],
                labels=list(task.labels),
                metrics=list(task.metrics),
                type=task.type,
                max_length=self.factory.build_tokenizer(data).max_length,
            )
        return result

    def _score_model(
        self, model: PreTrainedModel, data: TaskData, tokenized: TokenizedSplits, result: TaskResult
    ) -> None:
        task_type = data.task_type
        scores = {}
        for name in (name for name in tokenized if name != "train"):
            with show_progress(f"{data.task.title} {name}") as callback:
                runner = InferenceRunner(model, task_type, self.factory.build_tokenizer(data), self.runtime.device)
                runner.report_progress = lambda fraction: callback(fraction, "")
                try:
                    scores[name] = task_type.score_split(tokenized[name], runner)
                except NonFiniteOutputError:
                    return
        dev_scores = {name: scores[name] for name in data.task.dev_splits if name in scores}
        result["status"] = "constant" if any(score.is_constant for score in dev_scores.values()) else "finished"
        result["metrics"] = {name: score.metrics for name, score in dev_scores.items()}
        result["predictions"] = {name: score.predictions for name, score in scores.items()}
        counts = {name: split.count_truncated_examples() for name, split in tokenized.items()}
        for name, score in scores.items():
            if score.truncated_count:
                logger.warning("%s %s: truncated %d document(s).", data.task.title, name, score.truncated_count)
                counts[f"{name} documents"] = score.truncated_count
        if any(counts.values()):
            result["truncated_rows"] = counts


def _store_result(path: Path, result: TaskResult, stored: TaskResult | None) -> None:
    """A stored score never changes. It gains only the predictions that it lacks."""
    if stored is None:
        TASK_RESULT.write(path, result)
        return
    if result["metrics"] != stored["metrics"]:
        logger.warning("Training again gave another score than %s, which is unchanged.", path)
    if result["predictions"].keys() - stored["predictions"].keys():
        stored["predictions"] = result["predictions"] | stored["predictions"]
        TASK_RESULT.write(path, stored)


def _log_truncation(data: TaskData, tokenized: TokenizedSplits, max_length: int) -> None:
    counts = {name: split.count_truncated_examples() for name, split in tokenized.items()}
    parts = [
        f"{count:,} of {len(data.splits[name]):,} {name} examples ({count / len(data.splits[name]):.1%})"
        for name, count in counts.items()
        if count
    ]
    if parts:
        logger.warning(
            "%s: truncated %s to %s=%d tokens.", data.task.title, " and ".join(parts), data.max_length_key, max_length
        )


def _log_result(title: str, metric: str, result: TaskResult) -> None:
    values = [metrics[metric] for metrics in result["metrics"].values()]
    scores = "/".join("undefined" if value is None else f"{100 * value:.1f}" for value in values) or "not scored"
    details = f"{result['seconds']:.0f} s" + ("" if result["status"] == "finished" else f", {result['status']}")
    logger.info("%s: %s %s (%s)", title, metric, scores, details)
