"""One class, or one number, for each text or pair of texts."""

import dataclasses
import logging
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, ClassVar, Self

import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedModel

from ...config.finetuning_schema import GlueSettings
from ...errors import UserError
from ...model import SasConfig
from ...tasks.columns import InputColumns
from ...tasks.glue import GLUE_TASKS
from ...tasks.labels import list_classes, map_classes, parse_targets
from ...tasks.task import Examples, Splits, Task
from ..batching import TokenizedSplit
from ..loading import ModelLoader
from ..sources import LabeledTexts, TaskSource
from .base import SplitScore
from .labeled_head import LabeledHeadType

if TYPE_CHECKING:
    from ..backends import PackedEncoder
    from ..inference import InferenceRunner

logger = logging.getLogger(__name__)

PROBABILITY_DIGITS = 6


class PooledHeadType(LabeledHeadType):
    """transformers' sequence classification head, in one of its three problem types."""

    auto_class = "AutoModelForSequenceClassification"
    has_fixed_text_columns = True
    problem_type: ClassVar[str]

    @classmethod
    def matches_model(cls, loader: ModelLoader) -> bool:
        config = loader.load_config()
        default = "regression" if config.num_labels == 1 else "single_label_classification"
        has_head = loader.has_architecture("ForSequenceClassification") or not config.architectures
        return has_head and (config.problem_type or default) == cls.problem_type

    def configure_model(self, config: Any, loader: ModelLoader, glue: GlueSettings) -> None:
        if not isinstance(config, SasConfig) and glue.pooling != "first":
            raise UserError(f"{loader.name} uses its own head, so glue.pooling must be first, got {glue.pooling}.")
        if isinstance(config, SasConfig) and glue.epochs:  # a trained head keeps its pooling
            config.pooling = glue.pooling
        super().configure_model(config, loader, glue)
        config.problem_type = self.problem_type

    def compute_packed_outputs(self, model: PreTrainedModel, encoder: "PackedEncoder") -> Tensor:
        return model.classifier(encoder.pool_sequences(model.config.pooling))


def find_output_layer(model: PreTrainedModel) -> nn.Linear:
    *_, layer = (m for m in model.modules() if isinstance(m, nn.Linear) and m.out_features == model.config.num_labels)
    return layer


class SingleLabelType(PooledHeadType):
    metrics: ClassVar[tuple[str, ...]]

    @classmethod
    def read_task(cls, source: TaskSource) -> tuple[Task, Splits]:
        rows_by_split = source.labeled_texts
        for rows in rows_by_split.values():
            if location := rows.count_locations.get(0):
                raise UserError(f"{location}: the label is missing. Add it, or remove the row.")
            if (count := max(rows.count_locations)) > 1:
                location = rows.count_locations[count]
                raise UserError(f"{location} has {count} labels. Keep one, or set task.type=multi_label.")
        first = rows_by_split[source.split_names[0]]
        task = source.make_task(cls.name, first.text_columns, cls._list_labels(source, first), cls.metrics)
        splits = {name: _build_examples(rows, cls(task)._map_labels(rows)) for name, rows in rows_by_split.items()}
        if "train" in splits and len(set(splits["train"].labels)) < 2:
            raise UserError(
                f"Every example in {source.settings.train_file} has the label '{first.labels[0][0]}'. "
                "Check task.label_column."
            )
        return task, splits

    @classmethod
    def _list_labels(cls, source: TaskSource, rows: LabeledTexts) -> list[str]:
        raise NotImplementedError

    def _map_labels(self, rows: LabeledTexts) -> Mapping[str, float | None]:
        raise NotImplementedError

    def _score_predictions(self, predictions: list[float], split: TokenizedSplit) -> SplitScore:
        from ...tasks.metrics import compute_metrics  # imports evaluate and datasets, which only scoring requires

        metrics = compute_metrics(self.task, predictions, split.examples.labels) if split.examples.is_labeled else {}
        return SplitScore(metrics, predictions, len(set(predictions)) == 1)


def _build_examples(rows: LabeledTexts, values: Mapping[str, float | None]) -> Examples:
    examples = Examples(rows.texts, [values[label] for (label,) in rows.labels])
    if markers := [label for label, value in values.items() if value is None]:
        location = rows.label_locations[markers[0]]
        logger.warning("Skipped %d unlabeled row(s). The first is %s.", examples.labels.count(None), location)
        return examples.select(index for index, label in enumerate(examples.labels) if label is not None)
    return examples


class Classification(SingleLabelType):
    name = "classification"
    problem_type = "single_label_classification"
    metrics = "accuracy", "macro_f1", "matthews_correlation"
    is_stratified = True

    @classmethod
    def _list_labels(cls, source: TaskSource, rows: LabeledTexts) -> list[str]:
        return source.settings.labels or list_classes(rows.label_locations, source.settings.type == cls.name)

    def _map_labels(self, rows: LabeledTexts) -> Mapping[str, float | None]:
        return map_classes(rows.label_locations, self.task.labels)

    @contextmanager
    def prepare_training(self, model: PreTrainedModel, split: TokenizedSplit) -> Iterator[TokenizedSplit]:
        targets = torch.tensor(self.get_output_indices(model))[torch.tensor(split.examples.labels)]
        yield dataclasses.replace(split, targets=targets)

    def compute_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(outputs, targets)

    def score_split(self, split: TokenizedSplit, runner: "InferenceRunner") -> SplitScore:
        logits = runner.compute_outputs(split.sequences)[:, self.get_output_indices(runner.model)]
        return self._score_predictions(logits.argmax(1).tolist(), split)

    def get_output_schema(self, columns: InputColumns) -> pa.Schema:
        return pa.schema({"prediction": pa.string(), "probability": pa.float64()})

    def predict_rows(self, split: TokenizedSplit, runner: "InferenceRunner") -> list[list[Any]]:
        probabilities, indices = runner.compute_outputs(split.sequences).softmax(1).max(1)
        pairs = zip(indices.tolist(), probabilities.tolist(), strict=True)
        return [[self.task.labels[index], round(probability, PROBABILITY_DIGITS)] for index, probability in pairs]


class Regression(SingleLabelType):
    name = "regression"
    problem_type = "regression"
    agreement_measure = "correlation"
    metrics = "pearson", "spearmanr"

    @classmethod
    def _list_labels(cls, source: TaskSource, rows: LabeledTexts) -> list[str]:
        return []

    def _map_labels(self, rows: LabeledTexts) -> Mapping[str, float | None]:
        targets = parse_targets(rows.label_locations)
        if re.fullmatch(r"(grand )?(totals?|sum):?", "".join(rows.texts[-1]), re.IGNORECASE):
            *others, last = (targets[label] for (label,) in rows.labels)
            if math.isclose(last, sum(others), rel_tol=1e-3):
                raise UserError(f"The last row of {self.task.title} is the total of the others, {last:g}. Remove it.")
        return targets

    @classmethod
    def from_model(cls, loader: ModelLoader, config: Any) -> Self:
        if config.num_labels != 1:
            raise UserError(f"A regression has one output, and {loader.name} has {config.num_labels}.")
        return cls(dataclasses.replace(super().from_model(loader, config).task, labels=()))

    def list_output_names(self) -> list[str]:
        return ["similarity" if self.task.name in GLUE_TASKS else "target"]

    @contextmanager
    def prepare_training(self, model: PreTrainedModel, split: TokenizedSplit) -> Iterator[TokenizedSplit]:
        """Standardize a user's targets, and afterwards fold the inverse into the output layer.

        A target in the thousands is otherwise out of the optimizer's reach. GLUE's protocol leaves STS-B unscaled.
        """
        targets = torch.tensor(split.examples.labels, dtype=torch.float64)
        if self.task.name in GLUE_TASKS:
            yield dataclasses.replace(split, targets=targets.float())
            return
        layer = find_output_layer(model)
        if layer.bias is None:
            raise UserError(f"{type(model).__name__} has no output bias, which a regression task requires.")
        mean = targets.mean().item()
        scale = targets.std(correction=0).item() or 1.0
        yield dataclasses.replace(split, targets=((targets - mean) / scale).float())
        with torch.no_grad():
            layer.weight.mul_(scale)
            layer.bias.mul_(scale).add_(mean)

    def compute_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.mse_loss(outputs[:, 0], targets)

    def score_split(self, split: TokenizedSplit, runner: "InferenceRunner") -> SplitScore:
        return self._score_predictions(runner.compute_outputs(split.sequences)[:, 0].tolist(), split)

    def measure_agreement(self, expected: Tensor, actual: Tensor) -> float:
        return float(torch.cat([expected, actual], 1).double().T.corrcoef()[0, 1])

    def get_output_schema(self, columns: InputColumns) -> pa.Schema:
        return pa.schema({"prediction": pa.float64()})

    def predict_rows(self, split: TokenizedSplit, runner: "InferenceRunner") -> list[list[Any]]:
        return [[float(f"{value:.7g}")] for value in runner.compute_outputs(split.sequences)[:, 0].tolist()]
