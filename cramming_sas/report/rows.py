"""A row of the comparison table, and its scores on each task."""

import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from ..config.reference import format_value
from ..config.units import format_count
from ..storage.result_schemas import ResultSummary
from ..storage.schemas import JsonObject
from ..tasks.glue import GLUE_TASKS
from ..tasks.protocols import apply_protocol
from .flags import FlagDetails, ResultFlag
from .protocols import CRAMMING, Protocol
from .results import ModelId, RunResults

type TrialId = tuple[ModelId, int]  # the pretrained model and the fine-tuning seed

# Rows are ranked against one another only where these are equal, since more compute would always win.
SHAPE_KEYS = "size", "model.layers", "model.width"
SCALE_KEYS = *SHAPE_KEYS, "budget", "init", "step"


def format_setting_value(value: Any) -> str:
    """Abbreviate a token budget where that is exact."""
    text = format_value(value)
    if text.endswith("tok") and text[:-3].isdecimal() and float(f"{int(text[:-3]):.3g}") == int(text[:-3]):
        return f"{format_count(int(text[:-3]))}tok"
    return text


def format_scientific(value: float, format_spec: str) -> str:
    """Write an exponent as in `2e9`, and not `2e+09`."""
    return re.sub(r"e\+0?", "e", format(value, format_spec))


def compute_mean(values: Sequence[float | None]) -> float | None:
    """Return None if any value is None, because dropping failures would bias the mean upward."""
    defined = [value for value in values if value is not None]
    return statistics.fmean(defined) if defined and len(defined) == len(values) else None


@dataclass(frozen=True)
class LossCorpus:
    """Losses compare only where this is equal."""

    fingerprint: str
    is_causal: bool
    name: str = field(compare=False)


class ScoredTask(NamedTuple):
    name: str
    title: str
    metric: str
    splits: tuple[str, ...]  # the validation splits

    @classmethod
    def from_glue(cls, name: str, protocol: Protocol = CRAMMING) -> Self:
        task = apply_protocol(GLUE_TASKS[name], protocol.name)
        return cls(name, task.title, task.metrics[0], tuple(task.dev_splits))


@dataclass
class TaskCell:
    task: ScoredTask
    scores: list[float | None]  # ×100, one per split
    flags: set[ResultFlag] = field(default_factory=set)
    details: FlagDetails = field(default_factory=dict)
    scores_by_trial: dict[TrialId, list[float | None]] = field(default_factory=dict)  # then by split
    data_fingerprint: str | None = None
    is_trained: bool = True  # otherwise no fine-tuning seed affects the score
    other_metrics: dict[str, float | None] = field(default_factory=dict)  # ×100, averaged over the trials

    @property
    def trial_scores(self) -> list[float]:
        """Each trial's mean over the splits."""
        return [mean for scores in self.scores_by_trial.values() if (mean := compute_mean(scores)) is not None]

    @property
    def deviations(self) -> list[float | None]:
        """The sample standard deviation over the trials, by split."""
        if len(self.scores_by_trial) < 2:
            return [None] * len(self.scores)
        by_split = [[s for s in scores if s is not None] for scores in zip(*self.scores_by_trial.values(), strict=True)]
        return [statistics.stdev(scores) if len(scores) == len(self.scores_by_trial) else None for scores in by_split]


@dataclass(eq=False)
class Row:
    model_label: str  # names the block and its pretraining, or a model from elsewhere
    protocol: Protocol = CRAMMING
    glue: float | None = None
    deviation: float | None = None
    flags: set[ResultFlag] = field(default_factory=set)
    details: FlagDetails = field(default_factory=dict)
    tasks: dict[str, TaskCell] = field(default_factory=dict)
    parameter_count: int | None = None
    relative_speed: float | None = None  # to Pre-LN
    tokens_per_second: float | None = None
    tokens: float | None = None
    flops: float | None = None
    is_flops_estimated: bool = False
    seconds: float | None = None
    passes: float | None = None  # over the corpus
    val_loss: float | None = None
    corpus: LossCorpus | None = None
    device: str | None = None
    device_count: int | None = None
    backend: str | None = None
    trial_count: int | None = None
    runs: dict[ModelId, ResultSummary] = field(default_factory=dict)  # empty for a model with no pretraining run
    results: list[RunResults] = field(default_factory=list)
    settings: JsonObject = field(default_factory=dict)  # all that its results have in common
    label_settings: JsonObject = field(default_factory=dict)  # those that make its label unique
    differing_settings: JsonObject = field(default_factory=dict)  # those in which some other row differs

    def __post_init__(self) -> None:
        self.base_label = self.model_label + self.protocol.label_suffix  # the label without `label_settings`
        self.label = self.base_label
        if self.protocol.flag:
            self.flags.add(self.protocol.flag)

    @property
    def block(self) -> str:
        return str(self.settings.get("block", self.model_label))

    @property
    def shape(self) -> tuple[object, ...]:
        return tuple(map(self.settings.get, SHAPE_KEYS))

    @property
    def scale(self) -> tuple[object, ...]:
        return tuple(map(self.settings.get, SCALE_KEYS))

    @property
    def pretraining_seeds(self) -> set[int]:
        return {run["settings"]["seed"] for run in self.runs.values()}

    @property
    def is_at_unigram_loss(self) -> bool:
        """Whether a model has learned no more than token frequencies. That includes one that is not pretrained."""
        return any((run["val_loss"] or 0) >= run.get("unigram_loss", float("inf")) for run in self.runs.values())

    def compute_task_means(self, names: Sequence[str]) -> dict[ModelId, list[float]]:
        """Return the mean over the tasks for each fine-tuning seed of each model, or nothing if a score is missing.

        If the tasks have different seeds, a model has a single value.
        """
        cells = [self.tasks[name] for name in names if name in self.tasks]
        invalid_flags = {ResultFlag.MISSING, ResultFlag.MIXED}
        if len(cells) < len(names) or any(None in cell.scores or cell.flags & invalid_flags for cell in cells):
            return {}
        weights = [1 if self.protocol.weights_tasks_equally else len(cell.scores) for cell in cells]
        scores: dict[ModelId, list[dict[int, float]]] = defaultdict(lambda: [{} for _ in cells])  # by cell, then seed
        for index, cell in enumerate(cells):
            for (model_id, seed), score in zip(cell.scores_by_trial, cell.trial_scores, strict=True):
                scores[model_id][index][seed] = score
        if len(scores) < len(self.runs) or not all(map(all, scores.values())):
            return {}
        means = {}
        for model_id, by_cell in scores.items():
            cell_means = [statistics.fmean(by_seed.values()) for by_seed in by_cell]
            trained = [by_seed if cell.is_trained else {} for by_seed, cell in zip(by_cell, cells, strict=True)]
            seed_sets = {frozenset(by_seed) for by_seed in trained if by_seed}
            by_trial = [cell_means]
            if len(seed_sets) == 1:
                pairs = list(zip(trained, cell_means, strict=True))
                by_trial = [[by_seed.get(seed, mean) for by_seed, mean in pairs] for seed in sorted(*seed_sets)]
            means[model_id] = [statistics.fmean(values, weights) for values in by_trial]
        return means


def list_tasks(rows: list[Row]) -> list[ScoredTask]:
    """Return the tasks that have a score: GLUE's in their usual order, then the user's."""
    tasks = {name: cell.task for row in rows for name, cell in row.tasks.items()}
    return [tasks[name] for name in dict.fromkeys([*GLUE_TASKS, *sorted(tasks)]) if name in tasks]
