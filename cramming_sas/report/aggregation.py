"""Building table rows from groups of results."""

import statistics
from collections import defaultdict

from ..config.flops import compute_flops_per_token
from ..storage.model_sources import count_all_tokens
from ..storage.result_schemas import ResultSummary
from ..tasks.glue import AVERAGED_TASKS
from .flags import ResultFlag
from .grouping import Group, group_results
from .labels import BLOCK_TITLES, get_source_name, label_rows
from .metric import GLUE
from .protocols import CRAMMING, PROTOCOLS
from .results import RunPaths, RunResults, is_third_party, read_results
from .rows import LossCorpus, Row, compute_mean
from .task_cells import build_task_cells

# The settings, other than the block, on which throughput depends.
SPEED_SETTINGS = {
    "model": (
        *("layers", "width", "heads", "vocab_size", "positions"),
        *("neighbours", "causal", "mlp", "mlp_width", "qk_norm"),
    ),
    "train": ("batch_size", "batch_step", "batch_full_at", "mask_rate", "detection_weight", "muon_iterations"),
    "data": ("row_length",),
}
# A budget is rounded up to whole sequences, so exactly one pass can be stored as slightly more.
MAX_SINGLE_PASS = 1.005


def build_rows(runs: RunPaths) -> list[Row]:
    return aggregate_results(read_results(runs))


def aggregate_results(results: list[RunResults]) -> list[Row]:
    scored_names = {each["task"] for result in results for each in result.task_results}
    has_glue = all(task.name in scored_names for task in AVERAGED_TASKS)  # otherwise no GLUE mean is expected
    rows = [_build_row(group, has_glue) for group in group_results(results)]
    pretrained_rows = [row for row in rows if row.runs]
    _add_corpora(pretrained_rows)
    _add_relative_speeds(pretrained_rows)
    if any(len(row.pretraining_seeds) > 1 for row in pretrained_rows):
        for row in pretrained_rows:
            if len(row.pretraining_seeds) == 1:
                row.flags.add(ResultFlag.SINGLE_SEED)
    label_rows(rows)
    return rows


def count_flops(run: ResultSummary) -> float | None:
    """Return None if the run continues a model whose token count or architecture is unknown."""
    if (tokens := count_all_tokens(run)) is None or is_third_party(run):
        return None
    vocab_size = run.get("vocab_size", run["settings"]["model"]["vocab_size"])
    return tokens * compute_flops_per_token(run["settings"], vocab_size, run["parameters"])


def get_execution_key(run: ResultSummary) -> tuple[object, ...]:
    """Times and speeds compare only where this is equal."""
    return run["device"], run["device_count"], run["precision"], run["backend"], run["compiled"]


def _build_row(group: Group, has_glue: bool) -> Row:
    protocol = PROTOCOLS[group.key.get("glue.protocol", CRAMMING.name)]
    row = Row(_get_model_label(group.results[0]), protocol, settings=group.key, results=group.results)
    row.runs = {result.model_id: result.summary for result in group.results if result.summary}
    if row.runs:
        _add_pretraining_columns(row)
    elif manifest := group.results[0].finetuning:
        row.parameter_count = manifest["parameters"] or None
    row.tasks = build_task_cells(group.results, protocol)
    _add_glue_columns(row, has_glue)
    return row


def _get_model_label(result: RunResults) -> str:
    if (run := result.summary) is None:
        assert result.finetuning
        return result.finetuning["name"]
    label = BLOCK_TITLES.get(run["block"], run["block"])
    if run["settings"]["init"]:
        origin_name = origin["name"] if (origin := run.get("origin")) else "another model"
        label = f"{origin_name}, adapted" if is_third_party(run) else f"{label}, from {origin_name}"
    elif run["status"] == "finished" and not run["tokens"]:
        label += ", not pretrained"
    return label + (f", step {run['checkpoint_step']}" if "checkpoint_step" in run else "")


def _add_glue_columns(row: Row, has_glue: bool) -> None:
    trials = {trial for cell in row.tasks.values() if cell.is_trained for trial in cell.scores_by_trial}
    trials = trials or {trial for cell in row.tasks.values() for trial in cell.scores_by_trial}
    row.trial_count = len(trials)
    for task in AVERAGED_TASKS:
        if task.name in row.tasks:
            row.flags |= row.tasks[task.name].flags - {ResultFlag.TRUNCATED}
        elif has_glue:
            row.flags.add(ResultFlag.MISSING)
    for model_id in row.runs.keys() - {model_id for model_id, _ in trials} if trials else ():
        row.flags.add(ResultFlag.DIVERGED if row.runs[model_id]["status"] == "diverged" else ResultFlag.MISSING)
    if not row.flags & {ResultFlag.MISSING, ResultFlag.DIVERGED, ResultFlag.MIXED} and (means := GLUE.list_values(row)):
        row.glue = statistics.fmean(means)
        row.deviation = statistics.stdev(means) if len(means) > 1 else None


def _add_pretraining_columns(row: Row) -> None:
    runs = list(row.runs.values())
    first = runs[0]
    row.parameter_count = first["parameters"]
    row.backend = first["backend"]
    row.device = first["device"]
    row.device_count = first["device_count"]
    row.tokens = compute_mean([count_all_tokens(run) or run["tokens"] for run in runs])
    row.flops = compute_mean(list(map(count_flops, runs)))
    row.is_flops_estimated = bool(first["settings"]["model"]["code_hash"] or first["settings"]["init"])
    row.seconds = compute_mean([run["seconds"] for run in runs])
    row.passes = max(run.get("passes_over_data", 0.0) for run in runs)
    statuses = {run["status"] for run in runs}
    # Seeds that have stopped at different points have no common loss.
    if statuses == {"finished"} or (statuses == {"unfinished"} and len({run["tokens"] for run in runs}) == 1):
        row.val_loss = compute_mean([run["val_loss"] for run in runs])
    if statuses == {"finished"} and first["tokens"]:
        row.tokens_per_second = compute_mean([run["tokens_per_second"] for run in runs])
    if causes := dict.fromkeys(run["backend_fallback"] for run in runs if run.get("backend_fallback")):
        row.details[ResultFlag.FALLBACK] = "; ".join(causes)
    conditions = {
        ResultFlag.DIVERGED: "diverged" in statuses,
        ResultFlag.UNFINISHED: "unfinished" in statuses,
        ResultFlag.UNIGRAM: row.tokens_per_second and row.is_at_unigram_loss,
        ResultFlag.REPEATED: row.passes > MAX_SINGLE_PASS,
        ResultFlag.ROLLED_BACK: any(run.get("rollbacks") for run in runs),
        ResultFlag.FALLBACK: causes,
        ResultFlag.CONTINUED: first["settings"]["init"] and count_all_tokens(first) is not None,
        ResultFlag.UNCOUNTED: count_all_tokens(first) is None,
    }
    row.flags |= {flag for flag, is_set in conditions.items() if is_set}


def _add_corpora(rows: list[Row]) -> None:
    """Prefixes of one corpus share its validation set. Two preparations of equal length may differ in vocabulary."""
    first_runs = [next(iter(row.runs.values())) for row in rows]
    preparations = defaultdict(set)
    for run in first_runs:
        data = run["settings"]["data"]
        preparations[data["contents"], data["tokens"]].add(run["data_fingerprint"])
    for row, run in zip(rows, first_runs, strict=True):
        if row.val_loss is not None:
            data = run["settings"]["data"]
            is_ambiguous = len(preparations[data["contents"], data["tokens"]]) > 1
            row.corpus = LossCorpus(
                run["data_fingerprint"] if is_ambiguous else data["contents"],
                run["settings"]["model"]["causal"],
                get_source_name(run["source"], run["source_is_on_hub"]),
            )


def _add_relative_speeds(rows: list[Row]) -> None:
    # Sets, because a run appears in a row for each way in which it was fine-tuned.
    baseline_speeds: dict[tuple[object, ...], set[float]] = defaultdict(set)
    for run in (run for row in rows if row.block == "pre_ln" for run in row.runs.values()):
        if run["status"] == "finished" and run["tokens"] and not _is_ablated(run):
            baseline_speeds[_get_speed_key(run)].add(run["tokens_per_second"] or 0.0)
    mean_speeds = {key: statistics.fmean(speeds) for key, speeds in baseline_speeds.items()}
    for row in rows:
        if row.tokens_per_second:
            key, *other_keys = set(map(_get_speed_key, row.runs.values()))
            if not other_keys and key in mean_speeds:
                row.relative_speed = row.tokens_per_second / mean_speeds[key]


def _is_ablated(run: ResultSummary) -> bool:
    return any(run["settings"]["model"][name] for name in ("mixing", "values", "first_values", "projection"))


def _get_speed_key(run: ResultSummary) -> tuple[object, ...]:
    """Only runs with equal keys are compared by speed."""
    values = [run["settings"][section][name] for section, names in SPEED_SETTINGS.items() for name in names]
    return *get_execution_key(run), bool(run["settings"]["train"]["muon_factor"]), *values
