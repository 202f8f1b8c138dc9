"""The `compare` command: pretrain and fine-tune each block, seed and swept value under `out`, and report."""

import logging
from collections import defaultdict
from contextlib import nullcontext
from pathlib import Path

from ..config.loading import parse_overrides
from ..config.schema import Settings
from ..config.sweep import REPORT_DIRECTORY, Experiment, get_study_directory, list_experiments
from ..console import is_main_process
from ..errors import Diverged
from ..storage.files import lock_directory
from ..storage.run_directory import RunDirectory

logger = logging.getLogger(__name__)


def compare(
    *arguments: str,
    baseline: str | None = None,
    published: bool = False,
    metric: str | None = None,
    best: bool = False,
    tokens_per_second: float | None = None,
) -> list[Path]:
    """Return the run directories, for `table`. Completed stages are skipped.

    It takes `key=value` arguments instead of `Settings`, because each run resolves its own presets. With
    `spread=true`, a worker that finishes before the others returns no directories. The report covers every run
    in `out`. `tokens_per_second` sizes the corpus, and the other keyword arguments are those of `write_report`.
    """
    overrides = parse_overrides(arguments)
    experiments = list_experiments(overrides)
    study_directory = get_study_directory(overrides)
    # Imported after the settings are validated, because importing torch takes seconds.
    from ..corpus.cache import reuse_file_listings
    from ..pretraining.corpus_sizing import size_corpus_for_runs
    from ..runtime.workers import detach_from_process_group, try_lock_run
    from .report import check_report_options, write_report

    if is_spread := experiments[0].pretraining.spread:
        detach_from_process_group()
    with reuse_file_listings():
        task_names = _validate_experiments(experiments)
        if baseline or metric:
            blocks = {experiment.pretraining.block for experiment in experiments}
            check_report_options(study_directory, blocks, task_names, baseline, metric)
        size_corpus_for_runs([experiment.pretraining for experiment in experiments], tokens_per_second)
    directories = [_get_run(experiment.pretraining).path for experiment in experiments]
    for number, (experiment, directory) in enumerate(zip(experiments, directories, strict=True), start=1):
        with try_lock_run(directory) if is_spread else nullcontext(True) as is_locked:
            if is_locked:
                logger.info("\nRun %d of %d: %s", number, len(experiments), directory)
                _run_experiment(experiment)
    if is_spread and not all(map(_is_complete, experiments)):
        logger.info("Other workers have the remaining runs. The last to finish writes the report.")
        return []
    if is_main_process():
        with lock_directory(study_directory / REPORT_DIRECTORY, blocking=True):
            logger.info("Report: %s", write_report(study_directory, None, baseline, published, metric, best=best))
    return directories


def _get_run(settings: Settings) -> RunDirectory:
    return RunDirectory(Path(str(settings.out)).expanduser())


def _validate_experiments(experiments: list[Experiment]) -> set[str]:
    """Validate every run, and read each distinct set of task files once. Return the names of the tasks."""
    from ..finetuning.data import load_tasks
    from ..finetuning.results import check_stored_results
    from .pretrain import validate_run

    groups = defaultdict(list)
    for experiment in experiments:
        validate_run(experiment.pretraining)
        for settings in experiment.finetunings:
            groups[repr((settings.task, settings.tasks, settings.glue))].append(settings)
    task_names = set()
    for group in groups.values():
        tasks = load_tasks(group[0])
        task_names |= {data.task.name for data in tasks}
        for settings in group:
            check_stored_results(_get_run(settings), tasks)
    return task_names


def _run_experiment(experiment: Experiment) -> None:
    from .finetune import finetune
    from .pretrain import pretrain

    try:
        pretrain(experiment.pretraining)
    except Diverged as error:
        logger.warning("%s", error)
    else:
        for settings in experiment.finetunings:
            finetune(settings)


def _is_complete(experiment: Experiment) -> bool:
    from ..finetuning.jobs import list_pending_jobs

    run = _get_run(experiment.pretraining)
    status = run.read_summary()["status"] if run.summary_path.exists() else "unfinished"
    if status != "finished":
        return status == "diverged"
    return not any(list_pending_jobs(_get_run(settings), settings) for settings in experiment.finetunings)
