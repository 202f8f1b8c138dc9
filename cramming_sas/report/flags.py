"""The flags that qualify a row or a score, each with its letter and its line in the legend."""

from collections.abc import Collection
from enum import Enum


class ResultFlag(Enum):
    MISSING = "m", "missing: not every task has every seed, so there is no GLUE mean"
    DIVERGED = "d", "diverged: a run has no score, so there is no GLUE mean"
    CONSTANT = "c", "constant: a run gave every example the same answer"
    UNIGRAM = "f", "frequencies: a run's loss is no better than that of predicting token frequencies"
    UNOFFICIAL = "u", "unofficial: not the full official GLUE data, so not comparable with published scores"
    TRUNCATED = "w", "truncated: the model saw only the start of some examples"
    LEAKED = "l", "leaked: training examples with the text of a validation example were dropped"
    GENERATED = "g", "generated data, not GLUE"
    MIXED = "x", "mixed: the pooled runs were scored on different data, so there is no GLUE mean"
    UNFINISHED = "n", "not finished: pretraining is short of its budget, and the loss is that of its latest validation"
    REPEATED = "e", "repeated data: pretraining made more than one pass over its corpus"
    ROLLED_BACK = "r", "rolled back: pretraining diverged once, and lost the steps since a healthy checkpoint"
    FALLBACK = "o", "fallback: a faster backend or execution mode failed, so training ran in a slower one"
    CONTINUED = "i", "continued from another model, whose tokens are included"
    UNCOUNTED = "k", "continued from another model, whose token count is unknown and not included"
    SINGLE_SEED = "s", "single seed: pretrained once, so the difference from another row may be chance"
    RANGE_EDGE = "b", "boundary: the best value is at the edge of the swept range, so a better one may lie beyond it"
    TUNED = "t", "tuned: the learning rate and epochs are chosen per task, so comparable only with other tuned rows"
    PUBLISHED = "p", "published, not measured here"

    def __init__(self, letter: str, description: str) -> None:
        self.letter = letter
        self.description = description


# With any other flag, a row's GLUE mean is not comparable with a published one.
COMPARABLE_FLAGS = {
    ResultFlag.UNIGRAM,
    ResultFlag.TRUNCATED,
    ResultFlag.FALLBACK,
    ResultFlag.SINGLE_SEED,
    ResultFlag.RANGE_EDGE,
    ResultFlag.TUNED,
    ResultFlag.PUBLISHED,
}

type FlagDetails = dict[ResultFlag, str]  # what the legend adds to a flag's description


def sort_flags(flags: Collection[ResultFlag]) -> list[ResultFlag]:
    return [flag for flag in ResultFlag if flag in flags] if flags else []
