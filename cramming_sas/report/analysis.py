"""Everything that the report derives from a study's rows."""

from typing import NamedTuple

from .metric import Metric, select_metric
from .rows import Row
from .scaling import Multiplier, ScalingCurve, build_scaling_curves, compare_curves
from .selection import find_baseline_rows, keep_best_rows
from .significance import Difference, compute_differences


class Analysis(NamedTuple):
    all_rows: list[Row]
    rows: list[Row]  # all of them, or each block's best
    metric: Metric
    differences: list[Difference]
    scaling_curves: list[ScalingCurve]
    multipliers: list[Multiplier]


def analyze_rows(all_rows: list[Row], baseline: str | None, metric_name: str | None, best: bool) -> Analysis:
    metric = select_metric(all_rows, metric_name)
    rows = keep_best_rows(all_rows, metric) if best else all_rows
    baseline_rows = find_baseline_rows(rows if baseline is None else all_rows, baseline)
    curves = build_scaling_curves(rows)
    differences = compute_differences(rows, baseline_rows, metric)
    return Analysis(all_rows, rows, metric, differences, curves, compare_curves(curves, baseline_rows[0].block))
