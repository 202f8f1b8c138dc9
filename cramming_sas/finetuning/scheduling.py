"""The order of a launch's fine-tuning jobs, and their assignment to ranks."""

import dataclasses
from collections.abc import Callable

from ..errors import UserError
from ..storage.files import compute_fingerprint
from ..storage.result_schemas import Selection
from ..tasks.protocols import TRANSFER_SOURCE_JOB, TRANSFER_TASKS
from .data import TaskData
from .jobs import Job, JobOutputs, JobRunner
from .results import get_hyperparameters
from .search import Search


def assign_jobs[T](jobs: list[T], get_cost: Callable[[T], int], world_size: int) -> list[list[T]]:
    """Assign each job, costliest first, to the rank with the lowest cost so far."""
    jobs_by_rank: list[list[T]] = [[] for _ in range(world_size)]
    for job in sorted(jobs, key=get_cost, reverse=True):
        min(jobs_by_rank, key=lambda assigned: sum(map(get_cost, assigned))).append(job)
    return jobs_by_rank


def run_jobs(runner: JobRunner, tasks: list[TaskData], jobs: list[Job]) -> None:
    run = runner.run
    tasks_by_name = {data.task.name: data for data in tasks}
    outputs = {}
    for job in jobs:
        model_directories = [run.get_finetuned_model_directory(*job)] if tasks_by_name[job[0]].glue.keep else []
        outputs[job] = JobOutputs(run.get_task_result_path(*job), model_directories)
    transfer_outputs = {job: outputs.pop(job) for job in jobs if tasks_by_name[job[0]].transfer_source}
    if not transfer_outputs:
        _run_stage(runner, tasks, outputs)
        return
    source = tasks_by_name[TRANSFER_SOURCE_JOB[0]]
    inputs = compute_fingerprint([runner.weights, get_hyperparameters(source.glue), source.describe_data()])
    directory = run.glue_directory / TRANSFER_SOURCE_JOB[0] / f"transfer-{inputs}"
    if not runner.runtime.distributed.run_on_main_process(directory.exists):
        # If that job was not requested, its score is not stored, since the table would lack its other seeds.
        outputs.setdefault(TRANSFER_SOURCE_JOB, JobOutputs(None, [])).model_directories.append(directory)
    _run_stage(runner, tasks, outputs)
    if not directory.exists():
        raise UserError(f"MNLI diverged, so {', '.join(TRANSFER_TASKS)} have no model to start from. Lower glue.lr.")
    _run_stage(dataclasses.replace(runner, factory=runner.factory.start_from(directory)), tasks, transfer_outputs)


def _count_examples(data: TaskData) -> int:
    return sum(map(len, data.splits.values()))


def _run_stage(runner: JobRunner, tasks: list[TaskData], outputs: dict[Job, JobOutputs]) -> None:
    """Run jobs that do not depend on one another, after their tasks' searches."""
    distributed = runner.runtime.distributed
    tasks = [data for data in tasks if any(name == data.task.name for name, _ in outputs)]
    selections = _run_searches(runner, [data for data in tasks if data.glue.protocol == "tuned" and data.glue.epochs])
    epochs = {data.task.name: data.glue.epochs or 1 for data in tasks}
    epochs |= {name: selection["epochs"] for name, selection in selections.items()}
    costs = {data.task.name: _count_examples(data) * epochs[data.task.name] for data in tasks}
    local_jobs = assign_jobs(list(outputs), lambda job: costs[job[0]], distributed.world_size)[distributed.rank]
    for data in tasks:
        if seeds := [seed for name, seed in local_jobs if name == data.task.name]:
            runner.run_task(data, seeds, selections.get(data.task.name), outputs)
    distributed.barrier()


def _run_searches(runner: JobRunner, tasks: list[TaskData]) -> dict[str, Selection]:
    distributed = runner.runtime.distributed
    searches = {data.task.name: Search(data, runner.run, runner.weights, runner.factory) for data in tasks}
    trials = distributed.run_on_main_process(
        lambda: [(name, each) for name, search in searches.items() for each in search.list_pending_candidates()]
    )
    trials_by_rank = assign_jobs(
        trials, lambda trial: _count_examples(searches[trial[0]].data) * trial[1].epochs, distributed.world_size
    )
    for name, search in searches.items():
        if candidates := [candidate for task_name, candidate in trials_by_rank[distributed.rank] if task_name == name]:
            runner.run_trials(search, candidates)
    distributed.barrier()
    return distributed.run_on_main_process(lambda: {name: each.select_candidate() for name, each in searches.items()})
