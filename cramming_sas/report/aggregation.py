"""Building table rows from groups of results: averaging their scores and flagging them."""

import statistics
from collections import defaultdict

from ..storage.model_sources import count_all_tokens
from ..storage.result_schemas import ResultSummary, TaskResult
from ..tasks.glue import AVERAGED_TASKS, GLUE_TASKS
from ..tasks.protocols import apply_protocol
from ..tasks.task import Task
from .grouping import Group, group_results
from .labels import BLOCK_TITLES, get_source_name, label_rows
from .results import RunPaths, RunResults, read_results
from .rows import LossCorpus, ResultFlag, Row, TaskCell

# The settings, other than the block, on which throughput depends.
SPEED_SETTINGS = {
    "model": (
        "layers",
        "width",
        "heads",
        "vocab_size",
        "positions",
        "neighbours",
        "causal",
        "mlp",
        "mlp_width",
        "qk_norm",
    ),
    "train": ("batch_size", "batch_step", "batch_full_at", "mask_rate", "detection_weight", "muon_iterations"),
    "data": ("row_length",),
}
# A budget is rounded up to whole sequences, so exactly one pass can be stored as slightly more.
MAX_SINGLE_PASS = 1.005

type Trial = dict[str, TaskResult]  # by task, for one pretrained model and one fine-tuning seed


def build_rows(runs: RunPaths) -> list[Row]:
    return aggregate_results(read_results(runs))


def aggregate_results(results: list[RunResults]) -> list[Row]:
    summaries = [result.summary for result in results if result.summary]
    scored_names = {each["task"] for result in results for each in result.task_results}
    has_glue = all(task.name in scored_names for task in AVERAGED_TASKS)  # otherwise no GLUE mean is expected
    rows = [_build_row(group, summaries, has_glue) for group in group_results(results)]
    label_rows(rows)
    return rows


def _build_row(group: Group, all_summaries: list[ResultSummary], has_glue: bool) -> Row:
    # Keyed by model and seed, so that a copied directory counts once and tasks from two directories are merged.
    trials: dict[tuple[object, int], Trial] = defaultdict(dict)
    for result in group.results:
        for task_result in result.task_results:
            trials[result.model_id, task_result["seed"]][task_result["task"]] = task_result
    summaries = {result.model_id: result.summary for result in group.results if result.summary}
    if first := group.results[0].summary:
        row = Row(BLOCK_TITLES.get(first["block"], first["block"]), parameter_count=first["parameters"])
        _add_pretraining_columns(row, list(summaries.values()), all_summaries)
    else:
        manifest = group.results[0].finetuning
        assert manifest
        row = Row(manifest["name"], parameter_count=manifest["parameters"] or None)

    if group.key.get("glue.protocol") == "tuned":
        row.label += ", tuned"
        row.flags.add(ResultFlag.TUNED)
    row.settings, row.results, row.trial_count = group.key, group.results, len(trials)
    for name in dict.fromkeys(name for trial in trials.values() for name in trial):
        row.tasks[name] = _build_cell({key: trial[name] for key, trial in trials.items() if name in trial}, len(trials))
    for task in AVERAGED_TASKS:
        if task.name in row.tasks:
            row.flags |= row.tasks[task.name].flags
        elif has_glue:
            row.flags.add(ResultFlag.MISSING)
    for model_id, summary in summaries.items():
        if trials and all(scored_id != model_id for scored_id, _ in trials):
            row.flags.add(ResultFlag.DIVERGED if summary["status"] == "diverged" else ResultFlag.MISSING)
        row.flags |= _get_pretraining_flags(summary)
    if not row.flags & {ResultFlag.MISSING, ResultFlag.DIVERGED, ResultFlag.MIXED}:
        row.glue_by_model = row.compute_task_means([task.name for task in AVERAGED_TASKS]) or []
    if means := [mean for model_means in row.glue_by_model for mean in model_means]:
        row.glue, row.deviation = statistics.fmean(means), statistics.stdev(means) if len(means) > 1 else None
    return row


def _get_pretraining_flags(summary: ResultSummary) -> set[ResultFlag]:
    conditions = {
        ResultFlag.DIVERGED: summary["status"] == "diverged",
        ResultFlag.UNFINISHED: summary["status"] == "unfinished",
        ResultFlag.REPEATED: summary.get("passes_over_data", 0) > MAX_SINGLE_PASS,
        ResultFlag.ROLLED_BACK: summary.get("rollbacks"),
        ResultFlag.CONTINUED: summary["settings"]["init"] and count_all_tokens(summary) is not None,
        ResultFlag.UNCOUNTED: count_all_tokens(summary) is None,
    }
    return {flag for flag, is_set in conditions.items() if is_set}


def _get_task(result: TaskResult) -> Task:
    if (definition := result.get("definition")) is None:
        return apply_protocol(GLUE_TASKS[result["task"]], result["settings"]["protocol"])
    columns, sizes = tuple((name,) for name in definition["text_columns"]), result["data"]["rows"]
    return Task(
        result["task"], result["task"], columns, tuple(definition["labels"]), tuple(definition["metrics"]), sizes
    )


def _get_scores(task: Task, result: TaskResult) -> list[float | None]:
    values = (result["metrics"].get(split, {}).get(task.metrics[0]) for split in task.dev_splits)
    return [None if value is None else 100 * value for value in values]


def _compute_mean(values: list[float | None]) -> float | None:
    """Return None if any value is None, because dropping failures would bias the mean upward."""
    defined = [value for value in values if value is not None]
    return statistics.fmean(defined) if defined and len(defined) == len(values) else None


def _build_cell(results: dict[tuple[object, int], TaskResult], trial_count: int) -> TaskCell:
    task, data = _get_task(next(iter(results.values()))), [result["data"] for result in results.values()]
    is_official = all(d["generated"] or d["rows"].items() <= task.split_sizes.items() for d in data)
    mnli_size = GLUE_TASKS["mnli"].split_sizes["train"]
    is_official &= all(d["generated"] or d.get("mnli_train_rows", mnli_size) == mnli_size for d in data)
    conditions = {
        ResultFlag.MISSING: len(results) < trial_count,
        ResultFlag.DIVERGED: any(result["status"] == "diverged" for result in results.values()),
        ResultFlag.CONSTANT: any(result["status"] == "constant" for result in results.values()),
        ResultFlag.UNOFFICIAL: task.name in GLUE_TASKS and not is_official,
        ResultFlag.GENERATED: any(d["generated"] for d in data),
        ResultFlag.MIXED: len({d["fingerprint"] for d in data}) > 1,
    }
    scores_by_trial = {key: _get_scores(task, result) for key, result in results.items()}
    return TaskCell(
        task=task,
        scores=[_compute_mean(list(scores)) for scores in zip(*scores_by_trial.values(), strict=True)],
        flags={flag for flag, is_set in conditions.items() if is_set},
        scores_by_trial=scores_by_trial,
        data_fingerprint=data[0]["fingerprint"],
    )


def _add_pretraining_columns(row: Row, runs: list[ResultSummary], all_runs: list[ResultSummary]) -> None:
    first = runs[0]
    row.backend, row.device, row.device_count = first["backend"], first["device"], first["device_count"]
    row.pretraining_seed_count = len(runs)
    row.tokens = _compute_mean([count_all_tokens(run) or run["tokens"] for run in runs])
    row.passes = max(run.get("passes_over_data", 0.0) for run in runs)
    if first["settings"]["init"]:
        row.label += f", from {origin['name'] if (origin := first.get('origin')) else 'another model'}"
    if "checkpoint_step" in first:
        row.label += f", step {first['checkpoint_step']}"
    # Seeds that have stopped at different points have no common loss.
    statuses = {run["status"] for run in runs}
    if statuses == {"finished"} or (statuses == {"unfinished"} and len({run["tokens"] for run in runs}) == 1):
        row.val_loss = _compute_mean([run["val_loss"] for run in runs])
    if row.val_loss is not None:
        row.losses, row.corpus = [run["val_loss"] or 0.0 for run in runs], _identify_corpus(first, all_runs)
    if statuses != {"finished"}:
        return
    if not first["tokens"]:
        row.label += "" if first["settings"]["init"] else ", not pretrained"
        return
    row.tokens_per_second = _compute_mean_speed(runs)
    trained = [run for run in all_runs if run["status"] == "finished" and run["tokens"]]
    comparable = [run for run in trained if _get_speed_key(run) == _get_speed_key(first)]
    baselines = [run for run in comparable if run["block"] == "pre_ln" and not _is_ablated(run)]
    if baselines and all(run in comparable for run in runs):
        row.relative_speed = row.tokens_per_second / _compute_mean_speed(baselines)


def _identify_corpus(run: ResultSummary, all_runs: list[ResultSummary]) -> LossCorpus:
    """Prefixes of one corpus share its validation set. Two preparations of equal length may differ in vocabulary."""
    data = run["settings"]["data"]
    is_ambiguous = any(
        o["settings"]["data"] == data and o["data_fingerprint"] != run["data_fingerprint"] for o in all_runs
    )
    fingerprint = run["data_fingerprint"] if is_ambiguous else data["contents"]
    return LossCorpus(
        fingerprint, run["settings"]["model"]["causal"], get_source_name(run["source"], run["source_is_on_hub"])
    )


def _is_ablated(run: ResultSummary) -> bool:
    return any(run["settings"]["model"][name] for name in ("mixing", "values", "first_values", "projection"))


def _compute_mean_speed(runs: list[ResultSummary]) -> float:
    # A set, because a run appears once for each directory of its scores.
    return statistics.fmean({run["tokens_per_second"] or 0.0 for run in runs})


def _get_speed_key(run: ResultSummary) -> tuple[object, ...]:
    """Only runs with equal keys are compared by speed."""
    values = [run["settings"][section][name] for section, names in SPEED_SETTINGS.items() for name in names]
    uses_muon = bool(run["settings"]["train"]["muon_factor"])
    return run["device"], run["device_count"], run["precision"], run["backend"], run["compiled"], uses_muon, *values
