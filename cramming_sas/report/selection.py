"""Choosing each block's best row, and the baseline for each row."""

import math
from collections import defaultdict
from typing import NamedTuple

from ..errors import make_unknown_name_error
from .flags import ResultFlag
from .labels import UNLISTED_KEYS, format_settings, parse_number
from .metric import Metric
from .rows import SCALE_KEYS, Row, format_setting_value


class Rank(NamedTuple):
    """A better row has a greater rank."""

    is_eligible: bool  # to be called best
    has_value: bool
    value: float  # a constant predictor's counts as the lowest
    negative_loss: float  # breaks a tie


def rank_row(row: Row, metric: Metric) -> Rank:
    mean = None if ResultFlag.UNFINISHED in row.flags else metric.compute_mean(row)
    negative_loss = -math.inf if row.val_loss is None else -row.val_loss
    if mean is None or metric.has_constant_predictor(row):
        return Rank(False, mean is not None, -math.inf, negative_loss)
    return Rank(not row.is_at_unigram_loss, True, -mean if metric.is_loss else mean, negative_loss)


def keep_best_rows(rows: list[Row], metric: Metric) -> list[Row]:
    """Keep each block's best row at each size and budget, among the rows that were measured on the same data.

    It is flagged if it lies at the edge of a swept range. A block that has no eligible row keeps one all the same, so
    that its flags show why.
    """
    groups: dict[tuple[str, object], list[Row]] = defaultdict(list)
    for row in rows:
        groups[row.base_label, row.scale].append(row)
    kept_rows: set[Row] = set()
    for candidates in groups.values():
        ranks = {row: rank_row(row, metric) for row in candidates}
        ranked_rows = sorted(candidates, key=ranks.__getitem__, reverse=True)
        best_by_data: dict[object, Row] = {}
        for row in ranked_rows:
            if ranks[row].is_eligible:
                best_by_data.setdefault(metric.identify_data(row), row)
        for row in best_by_data.values():
            _flag_range_edges(row, candidates, metric)
        kept_rows.update(best_by_data.values() or ranked_rows[:1])
    return [row for row in rows if row in kept_rows]


def find_baseline_rows(rows: list[Row], name: str | None) -> list[Row]:
    """Return the rows that `name` stands for: one if it is a row's label, or all those of a block.

    The default is the first block, or the first row if there is only one block.
    """
    if name is None:
        first_block_rows = [row for row in rows if row.block == rows[0].block]
        return rows[:1] if len(first_block_rows) == len(rows) else first_block_rows
    for attribute in "label", "base_label", "block":
        if matches := [row for row in rows if getattr(row, attribute) == name]:
            return matches
    names = [*(row.block for row in rows), *(row.label for row in rows)]
    raise make_unknown_name_error("baseline", name, dict.fromkeys(names))


def match_baselines(rows: list[Row], baseline_rows: list[Row], metric: Metric) -> dict[Row, Row]:
    """Give each row the best of the baseline rows that are most like it in data, size and budget."""

    def list_keys(row: Row) -> list[object]:
        data = metric.identify_data(row)
        return [("scale", data, row.scale), ("shape", data, row.shape), ("data", data), ("scale", row.scale), "any"]

    best: dict[object, Row] = {}
    for row in sorted(baseline_rows, key=lambda row: rank_row(row, metric), reverse=True):
        for key in list_keys(row):
            best.setdefault(key, row)
    return {row: next(best[key] for key in list_keys(row) if key in best) for row in rows}


def _flag_range_edges(row: Row, candidates: list[Row], metric: Metric) -> None:
    """A setting that changes the data, so that the scores do not compare, has no best value."""
    data = metric.identify_data(row)
    peers = [each for each in candidates if not metric.get_samples(each) or metric.identify_data(each) == data]
    if edges := [edge for key in row.label_settings if (edge := _describe_edge(row, key, peers, metric))]:
        row.flags.add(ResultFlag.RANGE_EDGE)
        scale = format_settings({key: value for key, value in row.label_settings.items() if key in SCALE_KEYS})
        row.details[ResultFlag.RANGE_EDGE] = f"{row.base_label}{scale and f' at {scale}'} has {' and '.join(edges)}"


def _describe_edge(row: Row, key: str, peers: list[Row], metric: Metric) -> str | None:
    value = parse_number(row.settings.get(key))
    # Most settings cannot go below zero, and fine-tuning cannot affect the loss.
    if not value or key in UNLISTED_KEYS or (metric.is_loss and key.startswith(("glue.", "task."))):
        return None
    other_keys = row.label_settings.keys() - {key}
    on_axis = [peer for peer in peers if all(peer.settings.get(name) == row.settings.get(name) for name in other_keys)]
    values = {number for peer in on_axis if (number := parse_number(peer.settings.get(key))) is not None}
    if len(values) < 2 or min(values) < value < max(values):
        return None
    return f"the {'lowest' if value == min(values) else 'highest'} {key}, {format_setting_value(row.settings[key])}"
