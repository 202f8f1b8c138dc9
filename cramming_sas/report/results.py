"""Finding run directories and reading their stored results."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from ..config.presets import read_settings_file
from ..config.schema import THIRD_PARTY_BLOCK
from ..errors import UserError
from ..storage.documents import FINETUNING_MANIFEST, RUN_SUMMARY, TASK_RESULT
from ..storage.model_sources import SNAPSHOT_SUMMARY_FILE, describe_missing_summary, read_model_config
from ..storage.result_schemas import FinetuningManifest, ResultSummary, RunOrigin, TaskResult
from ..storage.run_directory import RunDirectory

logger = logging.getLogger(__name__)

type RunPaths = str | Path | Sequence[str | Path]
type ModelId = tuple[int, int, float | None] | None

MAX_SEARCH_DEPTH = 8


@dataclass
class RunResults:
    directory: RunDirectory
    summary: ResultSummary | None  # None for a model that has no pretraining run
    finetuning: FinetuningManifest | None
    task_results: list[TaskResult]  # without their predictions

    @property
    def model_id(self) -> ModelId:
        """Identify a pretrained model within its row. The seed alone does not, as timed runs are not reproducible."""
        run = self.summary
        return (run["settings"]["seed"], run["tokens"], run["val_loss"]) if run else None


def is_trained(result: TaskResult) -> bool:
    return result["settings"].get("epochs") != 0


def normalize_paths(runs: RunPaths) -> list[Path]:
    return [Path(run).expanduser() for run in ([runs] if isinstance(runs, str | Path) else runs)]


def is_third_party(run: ResultSummary) -> bool:
    """Return whether the run adapts a model of another architecture."""
    return bool(run["settings"]["model"]["block"] == THIRD_PARTY_BLOCK)


def has_results(directory: Path) -> bool:
    return any(_find_runs(directory, set(), 0))


def read_results(runs: RunPaths) -> list[RunResults]:
    """Read every run at or below each path, in an order that does not depend on that of the paths."""
    paths = normalize_paths(runs)
    directories: dict[Path, RunDirectory] = {}
    empty_paths = []
    for path in paths:
        if not path.exists():
            raise UserError(f"{path} does not exist. Pass the directories that pretrain, finetune or compare wrote.")
        matches = dict(_find_runs(path, set(), 0))
        directories |= matches
        empty_paths += [] if matches else [path]
    if not directories:
        raise UserError(f"No run or scores in {', '.join(map(str, paths)) or 'the arguments'}. Pass run directories.")
    for path in empty_paths:
        if path.is_dir() and not (path / "index.html").exists():  # `runs/*` also matches logs and reports
            logger.warning("%s has no run or scores.", path)
    return [read_run(directories[path]) for path in sorted(directories, key=lambda path: path.parts)]


def _find_runs(path: Path, visited: set[Path], depth: int) -> Iterator[tuple[Path, RunDirectory]]:
    """Yield each run with its resolved path."""
    if not path.is_dir() or (resolved_path := path.resolve()) in visited or depth > MAX_SEARCH_DEPTH:
        return
    visited.add(resolved_path)
    run = RunDirectory(path)
    skipped_paths = [run.checkpoints_directory]
    if run.summary_path.is_file() or run.finetuning_manifest_path.is_file() or run.list_task_result_paths():
        yield resolved_path, run
        skipped_paths += [run.glue_directory, run.model_directory, run.template_directory]
    elif run.config_path.is_file() and run.template_directory.is_dir():
        logger.warning("%s", describe_missing_summary(run))
    for child in sorted(path.glob("*/")):
        if not child.name.startswith(".") and child not in skipped_paths:
            yield from _find_runs(child, visited, depth + 1)


def read_run(run: RunDirectory) -> RunResults:
    task_results = [TASK_RESULT.read(path) | {"predictions": {}} for path in run.list_task_result_paths()]
    manifest = FINETUNING_MANIFEST.read(run.finetuning_manifest_path) if run.finetuning_manifest_path.exists() else None
    if manifest:
        summary = manifest["pretraining"]
    else:
        paths = [path for path in (run.summary_path, run.path / SNAPSHOT_SUMMARY_FILE) if path.exists()]
        summary = cast(ResultSummary, RUN_SUMMARY.read(paths[0])) if paths else None
    if task_results and not manifest:  # it was removed, and the scores repeat most of it
        name = run.path.resolve().name
        first = task_results[0]
        weights = first.get("weights", name)
        manifest = FinetuningManifest(
            name=name, parameters=0, weights=weights, glue=first["settings"], pretraining=summary
        )
    if manifest:
        for each in task_results:
            each["settings"] = manifest["glue"] | each["settings"]
    if summary:
        _complete_summary(summary, run)
    # A manifest without scores only shows that fine-tuning began.
    return RunResults(run, summary, manifest if task_results or not summary else None, task_results)


def _complete_summary(summary: ResultSummary, run: RunDirectory) -> None:
    """Recover the fields that a summary from an earlier release lacks from the run's other files."""
    if summary["settings"]["init"] and not summary.get("origin") and run.config_path.exists():
        init = Path(str(read_settings_file(run.config_path).get("init")))
        summary["origin"] = RunOrigin(name=(init.parent if init.name == "model" else init).name, tokens=None)
    if "vocab_size" not in summary and run.template_directory.exists():
        with contextlib.suppress(UserError):  # `model.vocab_size` then stands in for it
            summary["vocab_size"] = read_model_config(run.template_directory)["vocab_size"]
