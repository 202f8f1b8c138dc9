"""The `finetune` command."""

import logging
from pathlib import Path

from ..config.schema import Settings
from ..config.validation import validate_settings
from ..finetuning.data import load_tasks
from ..finetuning.jobs import JobRunner, list_pending_jobs
from ..finetuning.models import ModelFactory
from ..finetuning.results import get_results_directory, initialize_results
from ..finetuning.scheduling import run_jobs
from ..finetuning.step_check import ExecutionSelector
from ..runtime.setup import build_runtime
from ..storage.model_sources import resolve_model, save_snapshot

logger = logging.getLogger(__name__)


def finetune(settings: Settings) -> Path:
    """Fine-tune `settings.checkpoint` on each task and seed that has no stored result. Return the results directory."""
    settings = validate_settings(settings)
    resolve_model(settings.checkpoint)  # fails before the data is read
    tasks = load_tasks(settings)
    runtime = build_runtime(settings)
    distributed = runtime.distributed
    # One rank decides, because a run in progress gains checkpoints.
    source = distributed.run_on_main_process(lambda: save_snapshot(resolve_model(settings.checkpoint)))
    run = get_results_directory(settings, source)
    factory = ModelFactory(settings, source)
    with distributed.lock_directory(run.path):
        weights = distributed.run_on_main_process(lambda: initialize_results(run, factory, tasks))
        if jobs := distributed.run_on_main_process(lambda: list_pending_jobs(run, settings, tasks)):
            run_jobs(
                JobRunner(factory, runtime, run, weights, ExecutionSelector(settings.backend, runtime)), tasks, jobs
            )
        else:
            logger.info("Every task and seed is already scored in %s", run.path)
    return run.path
