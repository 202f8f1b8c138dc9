"""Power laws of the loss against compute, and each block's compute multiplier over the baseline."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import stats

from ..console import TextTable
from ..storage.result_schemas import ResultSummary
from .aggregation import count_flops, get_execution_key
from .metric import LOSS
from .rows import LossCorpus, Row
from .selection import rank_row
from .significance import CONFIDENCE_LEVEL

# A narrower range of compute, as from one time budget, says nothing about the slope.
MIN_COMPUTE_RATIO = 1.5


class Resource(NamedTuple):
    """A measure of compute."""

    name: str
    measure: Callable[[ResultSummary], float | None]
    identify_unit: Callable[[ResultSummary], object]  # two runs' amounts compare only if this is equal


FLOPS = Resource("FLOPs", count_flops, lambda run: None)
TIME = Resource("time", lambda run: run["seconds"], get_execution_key)


class PowerLaw:
    """`loss = coefficient × compute^slope`, fitted by least squares to the logarithms of single runs."""

    def __init__(self, compute: Sequence[float], losses: Sequence[float]) -> None:
        x = np.log(compute)
        y = np.log(losses)
        self.run_count = len(x)
        self.mean_x = float(x.mean())
        self.mean_y = float(y.mean())
        self.x_sum_of_squares = float(np.square(x - self.mean_x).sum())
        self.slope = float((x - self.mean_x) @ y) / self.x_sum_of_squares
        self.residual_sum_of_squares = float(np.square(y - self.mean_y - self.slope * (x - self.mean_x)).sum())
        self.compute_range = math.exp(x.min()), math.exp(x.max())
        # The losses that the law reaches within that range, and that were also measured.
        ends = list(map(self.predict_loss, self.compute_range))
        self.loss_range = max(min(ends), math.exp(y.min())), min(max(ends), math.exp(y.max()))

    def predict_loss(self, compute: float) -> float:
        return math.exp(self.mean_y + self.slope * (math.log(compute) - self.mean_x))

    def predict_compute(self, loss: float) -> float:
        return math.exp(self.mean_x + (math.log(loss) - self.mean_y) / self.slope)

    def compute_variance_factor(self, loss: float) -> float:
        """Return the variance of `log(predict_compute(loss))` over that of the residuals, by the delta method."""
        offset = math.log(self.predict_compute(loss)) - self.mean_x
        return (1 / self.run_count + offset**2 / self.x_sum_of_squares) / self.slope**2


@dataclass
class Multiplier:
    """How many times as much compute the baseline needs as the model, for the same loss."""

    model: str
    baseline: str
    resource: str  # FLOPs or time
    value: float | None = None
    low: float | None = None  # with `high`, its confidence interval
    high: float | None = None
    loss: float | None = None  # at which it holds: the middle of `loss_range`
    loss_range: tuple[float, float] | None = None  # the losses that both blocks reached
    end_values: tuple[float, float] | None = None  # the multiplier at those two losses
    note: str = ""  # why there is no value, or no interval


@dataclass
class ScalingCurve:
    """One block's best rows at several sizes or budgets, under one recipe and on one corpus."""

    label: str
    rows: list[Row]

    def list_points(self, resource: Resource) -> list[tuple[Row, float, bool]]:
        """Return each row with its mean compute, and whether every cheaper row has a higher loss."""
        amounts = {row: float(np.mean([*map(resource.measure, row.runs.values())])) for row in self.rows}
        points = []
        lowest_loss = math.inf
        for row in sorted(self.rows, key=amounts.__getitem__):
            assert row.val_loss is not None
            points.append((row, amounts[row], row.val_loss < lowest_loss))
            lowest_loss = min(lowest_loss, row.val_loss)
        return points

    def list_units(self, resource: Resource) -> set[object]:
        return {resource.identify_unit(run) for row in self.rows for run in row.runs.values()}

    def fit_power_law(self, resource: Resource) -> PowerLaw | None:
        """Fit the efficient rows only, since an oversized or undersized model does not show what compute can buy."""
        efficient = [(row, amount) for row, amount, is_efficient in self.list_points(resource) if is_efficient]
        if len(self.list_units(resource)) > 1 or efficient[-1][1] < MIN_COMPUTE_RATIO * efficient[0][1]:
            return None
        runs = [run for row, _ in efficient for run in row.runs.values()]
        law = PowerLaw([resource.measure(run) or 0 for run in runs], [run["val_loss"] or 0 for run in runs])
        return law if law.slope < 0 else None


def build_scaling_curves(rows: list[Row]) -> list[ScalingCurve]:
    """Return nothing unless a block was pretrained at several sizes or budgets under one recipe."""
    eligible = [
        row
        for row in rows
        if row.flops and row.seconds and not row.settings["init"] and rank_row(row, LOSS).is_eligible
    ]
    best: dict[tuple[str, str, LossCorpus | None], dict[object, Row]] = defaultdict(dict)
    scales = defaultdict(set)
    for row in eligible:
        by_scale = best[row.model_label, row.settings["recipe"], row.corpus]
        by_scale[row.scale] = max(by_scale.get(row.scale, row), row, key=lambda each: rank_row(each, LOSS))
        scales[row.model_label, row.settings["recipe"]].add(row.scale)
    if all(len(each) == 1 for each in scales.values()):
        return []
    has_one_recipe = len({recipe for _, recipe, _ in best}) == 1
    has_one_corpus = len({corpus for _, _, corpus in best}) == 1
    curves = []
    for (label, recipe, corpus), by_scale in best.items():
        suffixes = [] if has_one_recipe else [f"recipe={recipe}"]
        suffixes += [] if has_one_corpus or not corpus else [f"corpus {corpus.fingerprint[:8]}"]
        curves.append(ScalingCurve(f"{label} ({', '.join(suffixes)})" if suffixes else label, [*by_scale.values()]))
    return curves


def compare_curves(curves: list[ScalingCurve], baseline_block: str) -> list[Multiplier]:
    """Compare each curve with the baseline block's on the same corpus, under the same recipe if it has that."""
    multipliers = []
    for curve in curves:
        row = curve.rows[0]
        candidates = [
            each for each in curves if (each.rows[0].block, each.rows[0].corpus) == (baseline_block, row.corpus)
        ]
        if row.block != baseline_block:
            candidates.sort(key=lambda each: each.rows[0].settings["recipe"] != row.settings["recipe"])
        if candidates and candidates[0] is not curve:
            multipliers += [_compare_pair(curve, candidates[0], resource) for resource in (FLOPS, TIME)]
    return multipliers


def estimate_multiplier(multiplier: Multiplier, law: PowerLaw, baseline: PowerLaw) -> None:
    """Fill in the ratio of the two laws' compute, in the middle of the losses that both were measured at."""
    lowest_loss = max(law.loss_range[0], baseline.loss_range[0])
    highest_loss = min(law.loss_range[1], baseline.loss_range[1])
    if lowest_loss > highest_loss:
        multiplier.note = "the losses do not overlap; widen the range of sizes or budgets"
        return

    def compute_ratio(loss: float) -> float:
        return baseline.predict_compute(loss) / law.predict_compute(loss)

    multiplier.loss = loss = math.sqrt(lowest_loss * highest_loss)
    multiplier.value = compute_ratio(loss)
    multiplier.loss_range = lowest_loss, highest_loss
    multiplier.end_values = compute_ratio(lowest_loss), compute_ratio(highest_loss)
    laws = law, baseline
    if min(each.run_count for each in laws) < 3:
        multiplier.note = "an interval needs a third size or budget, or a second pretraining seed"
        return
    degrees_of_freedom = sum(each.run_count - 2 for each in laws)
    variance = sum(each.residual_sum_of_squares for each in laws) / degrees_of_freedom
    margin = stats.t.ppf((1 + CONFIDENCE_LEVEL) / 2, degrees_of_freedom) * math.sqrt(variance)
    # If a slope may be zero, the interval is unbounded.
    if any(each.slope + margin / math.sqrt(each.x_sum_of_squares) >= 0 for each in laws):
        multiplier.note = "the loss does not clearly fall with compute; add pretraining seeds or widen the range"
        return
    factor = math.exp(margin * math.sqrt(sum(each.compute_variance_factor(loss) for each in laws)))
    multiplier.low = multiplier.value / factor
    multiplier.high = multiplier.value * factor


def format_multiplier_cells(multipliers: list[Multiplier]) -> TextTable:
    table = [["Model", "Against", "In", "Multiplier", f"{CONFIDENCE_LEVEL:.0%} interval", "At loss", "Range", "Note"]]
    for each in multipliers:
        cells = ["-"] * 4
        if each.loss_range and each.end_values:
            interval = "-" if each.low is None else f"{each.low:.2f} to {each.high:.2f}"
            ends = (f"{value:.2f}× at {loss:.2f}" for value, loss in zip(each.end_values, each.loss_range, strict=True))
            cells = [f"{each.value:.2f}×", interval, f"{each.loss:.2f}", ", ".join(ends)]
        table.append([each.model, each.baseline, each.resource, *cells, each.note])
    return table if any(each.note for each in multipliers) else [cells[:-1] for cells in table]


def _compare_pair(curve: ScalingCurve, baseline: ScalingCurve, resource: Resource) -> Multiplier:
    multiplier = Multiplier(curve.label, baseline.label, resource.name)
    law = curve.fit_power_law(resource)
    baseline_law = baseline.fit_power_law(resource)
    if len(curve.list_units(resource) | baseline.list_units(resource)) > 1:
        multiplier.note = "the runs differ in their device, precision, backend or compilation"
    elif law and baseline_law:
        estimate_multiplier(multiplier, law, baseline_law)
    else:
        multiplier.note = (
            f"a fit needs a loss that falls over {MIN_COMPUTE_RATIO}× the {resource.name} or more, on one corpus and "
            "vocabulary"
        )
    return multiplier
