"""Any number of labels for each text, with an independent probability for each label."""

import dataclasses
import itertools
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import PreTrainedModel

from ...errors import UserError
from ...tasks.columns import InputColumns
from ...tasks.labels import list_classes, map_classes, resolve_label_ids
from ...tasks.task import Examples, Splits, Task
from ..batching import Batch, TokenizedSplit
from ..sources import LabeledTexts, TaskSource
from .base import SplitScore
from .sequence_classification import PROBABILITY_DIGITS, PooledHeadType, find_output_layer

if TYPE_CHECKING:
    from ..inference import InferenceRunner

logger = logging.getLogger(__name__)


class MultiLabel(PooledHeadType):
    """An example's label is the sorted list of its indices into `task.labels`. A label is predicted above 0.5."""

    name = "multi_label"
    problem_type = "multi_label_classification"
    agreement_measure = "equal label sets"
    metrics = "macro_f1", "micro_f1", "accuracy"

    @classmethod
    def read_task(cls, source: TaskSource) -> tuple[Task, Splits]:
        settings = source.settings
        rows_by_split = {name: _expand_indicator_vectors(rows) for name, rows in source.labeled_texts.items()}
        first = rows_by_split[source.split_names[0]]
        if not first.label_locations:
            raise UserError(f"No example of {source.name} has a label. Check task.label_column.")
        is_split = first.has_lists or bool(settings.label_separator)
        labels = settings.label_columns or settings.labels or list_classes(first.label_locations, is_split)
        splits = {name: _build_examples(rows, labels) for name, rows in rows_by_split.items()}
        return source.make_task(cls.name, first.text_columns, labels, cls.metrics), splits

    def _build_indicators(self, examples: Examples) -> np.ndarray:
        indicators = np.zeros((len(examples), len(self.task.labels)), bool)
        rows = np.repeat(np.arange(len(examples)), list(map(len, examples.labels)))
        indicators[rows, list(itertools.chain.from_iterable(examples.labels))] = True
        return indicators

    @contextmanager
    def prepare_training(self, model: PreTrainedModel, split: TokenizedSplit) -> Iterator[TokenizedSplit]:
        """A new head starts at the labels' frequencies. Learning those first would saturate its hidden layer."""
        targets = self._build_indicators(split.examples)[:, np.argsort(self.get_output_indices(model))]
        if (bias := find_output_layer(model).bias) is not None and not bias.any():
            with torch.no_grad():
                bias.copy_(torch.from_numpy((targets.sum(0) + 1) / (len(targets) + 2)).logit())
        yield dataclasses.replace(split, targets=torch.from_numpy(targets))

    def build_batch(self, split: TokenizedSplit, indices: Any) -> Batch:
        sequences, targets = super().build_batch(split, indices)
        return Batch(sequences, targets.float())

    def compute_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(outputs, targets)

    def score_split(self, split: TokenizedSplit, runner: "InferenceRunner") -> SplitScore:
        predicted = (runner.compute_outputs(split.sequences)[:, self.get_output_indices(runner.model)] > 0).numpy()
        expected = self._build_indicators(split.examples)
        # F1 = 2 TP / (predicted + expected). A label that is neither predicted nor expected scores 0.
        hit_counts = 2 * (predicted & expected).sum(0)
        totals = predicted.sum(0) + expected.sum(0)
        metrics: dict[str, float | None] = {
            "macro_f1": float((hit_counts / totals.clip(1)).mean()),
            "micro_f1": float(hit_counts.sum() / max(totals.sum(), 1)),
            "accuracy": float((predicted == expected).all(1).mean()),
        }
        return SplitScore(
            metrics, [np.flatnonzero(row).tolist() for row in predicted], (predicted == predicted[0]).all()
        )

    def measure_agreement(self, expected: Tensor, actual: Tensor) -> float:
        return float(((expected > 0) == (actual > 0)).all(1).double().mean())

    def get_output_schema(self, columns: InputColumns) -> pa.Schema:
        probabilities = pa.struct(dict.fromkeys(self.task.labels, pa.float64()))
        return pa.schema({"prediction": pa.list_(pa.string()), "probabilities": probabilities})

    def predict_rows(self, split: TokenizedSplit, runner: "InferenceRunner") -> list[list[Any]]:
        labels = self.task.labels
        logits = runner.compute_outputs(split.sequences)
        probabilities = logits.double().sigmoid().round(decimals=PROBABILITY_DIGITS).tolist()
        return [
            [list(itertools.compress(labels, is_predicted)), dict(zip(labels, row, strict=True))]
            for is_predicted, row in zip((logits > 0).tolist(), probabilities, strict=True)
        ]


def _expand_indicator_vectors(rows: LabeledTexts) -> LabeledTexts:
    """Lists of one length above 1 that hold only 0 and 1 have an entry for each label."""
    is_binary = rows.label_locations.keys() <= {"0", "1"} and len(rows.count_locations) == 1
    if not is_binary or max(rows.count_locations) < 2:
        return rows
    ((width, location),) = rows.count_locations.items()
    labels = [tuple(str(index) for index, value in enumerate(vector) if value == "1") for vector in rows.labels]
    return rows._replace(labels=labels, label_locations=dict.fromkeys(map(str, range(width)), location))


def _build_examples(rows: LabeledTexts, labels: list[str]) -> Examples:
    names = resolve_label_ids(rows.label_locations, labels)
    indices = map_classes({names.get(label, label): at for label, at in rows.label_locations.items()}, labels)
    if markers := [label for label, index in indices.items() if index is None]:
        location = rows.label_locations[markers[0]]
        raise UserError(f"{location}: '{markers[0]}' is not a label. Empty the cell if no label applies to the row.")
    if count := rows.labels.count(()):
        logger.info("%d example(s) have no label, and are kept as such.", count)
    return Examples(
        rows.texts, [sorted({indices[names.get(label, label)] or 0 for label in row}) for row in rows.labels]
    )
