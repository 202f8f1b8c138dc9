"""Averaging a row's stored scores on each task, and flagging them."""

from collections import defaultdict

from ..storage.result_schemas import TaskResult
from ..tasks.glue import GLUE_TASKS
from .flags import FlagDetails, ResultFlag
from .grouping import get_suite
from .protocols import Protocol
from .results import RunResults, is_trained
from .rows import ScoredTask, TaskCell, TrialId, compute_mean


def build_task_cells(results: list[RunResults], protocol: Protocol) -> dict[str, TaskCell]:
    # Keyed by trial, so that a copied directory counts once and tasks from two directories are merged.
    by_task: dict[str, dict[TrialId, TaskResult]] = defaultdict(dict)
    trials_by_suite: dict[str, set[TrialId]] = defaultdict(set)
    for result in results:
        model_id = result.model_id
        for each in result.task_results:
            by_task[each["task"]][model_id, each["seed"]] = each
            trials_by_suite[get_suite(each["task"])].add((model_id, each["seed"]))
    scored_models = {model_id for trials in trials_by_suite.values() for model_id, _ in trials}
    cells = {name: _build_cell(trials, protocol) for name, trials in by_task.items()}
    for name, trials in by_task.items():
        if trials.keys() < trials_by_suite[get_suite(name)] or {model_id for model_id, _ in trials} < scored_models:
            cells[name].flags.add(ResultFlag.MISSING)
    return cells


def describe_protocol(task: ScoredTask, protocol: Protocol, started_from: str | None) -> FlagDetails:
    """Say how the protocol treats this task differently from the default one."""
    changes = [f"starts from {GLUE_TASKS[started_from].title}"] if started_from else []
    if task.name in GLUE_TASKS and task.metric != GLUE_TASKS[task.name].metrics[0]:
        changes.append(f"is scored by {task.metric}")
    return {protocol.flag: " and ".join(changes)} if protocol.flag and changes else {}


def _build_cell(trials: dict[TrialId, TaskResult], protocol: Protocol) -> TaskCell:
    results = list(trials.values())
    first = results[0]
    task = _get_task(first, protocol)
    details = _collect_details(results)
    conditions = {
        ResultFlag.DIVERGED: any(result["status"] == "diverged" for result in results),
        ResultFlag.CONSTANT: any(result["status"] == "constant" for result in results),
        ResultFlag.UNOFFICIAL: task.name in GLUE_TASKS and not all(map(_has_official_data, results)),
        ResultFlag.GENERATED: any(result["data"]["generated"] for result in results),
        ResultFlag.MIXED: len({result["data"]["fingerprint"] for result in results}) > 1,
    }
    scores_by_trial = {
        trial: [_get_score(result, split, task.metric) for split in task.splits] for trial, result in trials.items()
    }
    # GLUE's other metrics are left out, since its reported ones are conventional.
    other_names = [] if task.name in GLUE_TASKS else first["metrics"].get(task.splits[0], {})
    return TaskCell(
        task=task,
        scores=[compute_mean(scores) for scores in zip(*scores_by_trial.values(), strict=True)],
        flags={flag for flag, is_set in conditions.items() if is_set} | details.keys(),
        details=details | describe_protocol(task, protocol, first.get("selection", {}).get("started_from")),
        scores_by_trial=scores_by_trial,
        data_fingerprint=first["data"]["fingerprint"],
        is_trained=is_trained(first),
        other_metrics={
            name: compute_mean([_get_score(result, task.splits[0], name) for result in results])
            for name in other_names
            if name != task.metric
        },
    )


def _get_task(result: TaskResult, protocol: Protocol) -> ScoredTask:
    if (definition := result.get("definition")) is None:
        return ScoredTask.from_glue(result["task"], protocol)
    return ScoredTask(result["task"], result["task"], definition["metrics"][0], ("validation",))


def _get_score(result: TaskResult, split: str, metric: str) -> float | None:
    value = result["metrics"].get(split, {}).get(metric)
    return None if value is None else 100 * value


def _has_official_data(result: TaskResult) -> bool:
    data = result["data"]
    mnli_size = GLUE_TASKS["mnli"].split_sizes["train"]
    has_official_sizes = data["rows"].items() <= GLUE_TASKS[result["task"]].split_sizes.items()
    return data["generated"] or (has_official_sizes and data.get("mnli_train_rows", mnli_size) == mnli_size)


def _collect_details(results: list[TaskResult]) -> FlagDetails:
    """Every trial of a task has the same counts, unless it is from an earlier release and has none."""
    details = {}
    for result in results:
        sizes = result["data"]["rows"]
        counts = result.get("truncated_rows", {})
        if counts := {split: count for split, count in counts.items() if count and split.split()[0] in sizes}:
            # The documents that a split's queries search have their own count, and are not among its rows.
            totals = {split: f" of {size:,}" for split, size in sizes.items()}
            parts = (f"{count:,}{totals.get(split, '')} {split}" for split, count in counts.items())
            details[ResultFlag.TRUNCATED] = ", ".join(parts)
        if leaked_count := result.get("leaked_rows"):
            details[ResultFlag.LEAKED] = f"{leaked_count:,}"
        if cause := result.get("backend_fallback"):
            details[ResultFlag.FALLBACK] = cause
    return details
