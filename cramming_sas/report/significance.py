"""A t-test of each row against its baseline row."""

import statistics
import warnings
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import stats

from ..config.reference import format_value
from ..console import TextTable
from .flags import ResultFlag
from .metric import GLUE, LOSS, Metric
from .rows import Row
from .selection import match_baselines

CONFIDENCE_LEVEL = 0.95
PRETRAINING_SEEDS = "pretraining seeds"
FINETUNING_SEEDS = "fine-tuning seeds"


@dataclass
class Difference:
    model: str
    baseline: str
    verdict: str
    points: float | None = None  # the difference of the means of `metric`
    low: float | None = None  # with `high`, its confidence interval
    high: float | None = None
    p_value: float | None = None
    over: str = ""  # the sample sizes, and the kind of seed
    metric: str = GLUE.title
    remedy: str = ""  # the setting that would give a verdict, such as `seeds=[0,1]`


class _Sample(NamedTuple):
    values: list[float]
    unit: str | None  # the kind of seed over which the values vary; None if no seed affects the one value
    remedy: str  # empty if there are enough seeds


def compute_differences(rows: list[Row], baseline_rows: list[Row], metric: Metric) -> list[Difference]:
    baselines = match_baselines(rows, baseline_rows, metric)
    return [_compare_rows(row, baseline, metric) for row, baseline in baselines.items() if row is not baseline]


def format_difference_cells(differences: list[Difference]) -> TextTable:
    first = differences[0]
    has_one_baseline = all(each.baseline == first.baseline for each in differences)
    header = [f"Against {first.baseline}"] if has_one_baseline else ["Model", "Against"]
    table = [[*header, first.metric, f"{CONFIDENCE_LEVEL:.0%} interval", "p", "Over", "Verdict"]]
    style = "+z.3f" if first.metric == LOSS.title else "+z.1f"
    for each in differences:
        labels = [each.model] if has_one_baseline else [each.model, each.baseline]
        points = "-" if each.points is None else f"{each.points:{style}}"
        test = ["-", "-"]
        if each.p_value is not None:
            test = [f"{each.low:{style}} to {each.high:{style}}", f"{each.p_value:.2g}"]
        verdict = each.verdict + (f"; set {each.remedy}" if each.remedy else "")
        table.append([*labels, points, *test, each.over or "-", verdict])
    return table


def _compare_rows(row: Row, baseline: Row, metric: Metric) -> Difference:
    difference = Difference(row.label, baseline.label, "", metric=metric.title)
    mean = metric.compute_mean(row)
    baseline_mean = metric.compute_mean(baseline)
    if mean is None or baseline_mean is None:
        difference.verdict = f"no {'loss' if metric.is_loss else metric.title + ' mean'} to compare"
    elif metric.get_protocol_name(row) and row.protocol != baseline.protocol:
        difference.verdict = "fine-tuned under another protocol"
    elif metric.identify_data(row) != metric.identify_data(baseline):
        difference.verdict = "scored on different data"
    else:
        difference.points = mean - baseline_mean
        _run_test(difference, row, baseline, metric)
    return difference


def _run_test(difference: Difference, row: Row, baseline: Row, metric: Metric) -> None:
    """Fill in the verdict and, if the seeds allow a test, its interval."""
    has_same_models = bool(row.runs) and _identify_models(row) == _identify_models(baseline)
    samples = [_draw_sample(each, metric, is_fixed=has_same_models and len(each.runs) == 1) for each in (row, baseline)]
    first, second = samples
    difference.over = _describe_samples(first, second)
    if remedies := {sample.unit: sample.remedy for sample in samples if sample.remedy}:
        difference.verdict = "too few seeds to tell"
        difference.remedy = " ".join(remedies.values())
        return
    tested = [first.values, second.values]
    # Values from the same models are paired, and a fixed score is subtracted from each of the other row's values.
    if (has_same_models and first.unit == PRETRAINING_SEEDS) or not (first.unit and second.unit):
        tested = [np.subtract(first.values, second.values).tolist()]
    if all(len(set(values)) == 1 for values in tested):
        difference.verdict = "the seeds do not vary, so there is nothing to test"
        return
    with warnings.catch_warnings(action="ignore"):  # one sample may have zero variance
        test = stats.ttest_1samp(tested[0], 0) if len(tested) == 1 else stats.ttest_ind(*tested, equal_var=False)
    low, high = map(float, test.confidence_interval(CONFIDENCE_LEVEL))
    difference.points = (low + high) / 2
    difference.low = low
    difference.high = high
    difference.p_value = float(test.pvalue)
    is_better = (low > 0) != metric.is_loss
    winner = row if is_better else baseline
    if low <= 0 <= high:
        difference.verdict = "no clear difference"
    elif not metric.is_loss and all(ResultFlag.CONSTANT in winner.tasks[name].flags for name in metric.task_names):
        difference.verdict = "the higher score is a constant predictor's"
    else:
        difference.verdict = "better" if is_better else "worse"
    if PRETRAINING_SEEDS not in (first.unit, second.unit):
        difference.verdict += " (fine-tuning variance only)"


def _identify_models(row: Row) -> object:
    return {model_id: (run.get("id"), run["settings"]) for model_id, run in row.runs.items()}


def _draw_sample(row: Row, metric: Metric, is_fixed: bool) -> _Sample:
    """Fine-tuning seeds are the observations only if the pretrained model is not itself in question.

    That holds for a model from elsewhere, and for one that both rows share. Otherwise each model is one observation.
    """
    by_model = metric.get_samples(row)
    if row.runs and not is_fixed:
        means = [statistics.fmean(by_model[model_id]) for model_id in sorted(by_model, key=str)]
        seeds = row.pretraining_seeds
        return _Sample(means, PRETRAINING_SEEDS, "" if len(seeds) > 1 else _suggest_seeds("seeds", seeds))
    (values,) = by_model.values()
    if not metric.get_protocol_name(row):
        return _Sample(values, None, "")
    cells = [row.tasks[name] for name in metric.task_names if row.tasks[name].is_trained]
    seeds = {seed for cell in cells for _, seed in cell.scores_by_trial}
    return _Sample(values, FINETUNING_SEEDS, "" if len(values) > 1 else _suggest_seeds("glue.seeds", seeds))


def _suggest_seeds(key: str, seeds: set[int]) -> str:
    """Keep the seeds that have run, so that their results are reused."""
    return f"{key}={format_value(sorted(seeds) if len(seeds) > 1 else [*seeds, max(seeds) + 1])}"


def _describe_samples(first: _Sample, second: _Sample) -> str:
    if first.unit and first.unit == second.unit:
        return f"{len(first.values)} and {len(second.values)} {first.unit}"
    return " and ".join(map(_describe_sample, (first, second)))


def _describe_sample(sample: _Sample) -> str:
    if sample.unit is None:
        return "a fixed score"
    return f"1 {sample.unit.removesuffix('s')}" if len(sample.values) == 1 else f"{len(sample.values)} {sample.unit}"
