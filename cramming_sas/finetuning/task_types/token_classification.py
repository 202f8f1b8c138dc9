"""A tag for each word, and the entities that the tags delimit."""

import dataclasses
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import PreTrainedModel

from ...errors import UserError
from ...formats.tables import Table
from ...tasks import annotations
from ...tasks.annotations import AnnotatedTexts, Annotation, TaggedColumn
from ...tasks.columns import InputColumns
from ...tasks.labels import list_classes
from ...tasks.spans import OUTSIDE_TAG, Span, compute_span_metrics, decode_spans, encode_span, has_spans, split_tag
from ...tasks.task import Examples, Splits, Task
from ..batching import IGNORED_TARGET, TokenizedSplit
from ..loading import ModelLoader
from ..sources import TaskSource
from ..tokenization import TaskTokenizer
from ..windows import WindowedSplit, tokenize_in_windows
from .base import SplitScore
from .labeled_head import LabeledHeadType
from .sequence_classification import PROBABILITY_DIGITS

if TYPE_CHECKING:
    from ..backends import PackedEncoder
    from ..inference import InferenceRunner

logger = logging.getLogger(__name__)

# Windows cover a text of any length, so one of our models reads no longer sequences than it was pretrained on.
MIN_WINDOW_LENGTH = 128
ENTITY_TYPE = pa.struct(
    {"label": pa.string(), "start": pa.int64(), "end": pa.int64(), "text": pa.string(), "probability": pa.float64()}
)


class TaggedWords(NamedTuple):
    """The prediction for one example."""

    offsets: list[list[int]]
    tags: list[str]
    probabilities: list[float]


class TokenClassification(LabeledHeadType):
    """`task.labels` are the tags, and an example's label is an `Annotation`.

    It trains on the tokenizer's words, whichever words the data has, so that a model of either input reads both.
    """

    name = "token_classification"
    auto_class = "AutoModelForTokenClassification"
    has_token_outputs = True
    pipeline_tag = "token-classification"
    agreement_measure = "tokens with equal tags"
    default_input_columns = "text", *annotations.WORD_COLUMNS
    metrics = "span_f1", "span_precision", "span_recall"

    @classmethod
    def matches_source(cls, source: TaskSource) -> bool:
        return annotations.has_annotations(
            _open_table(source, source.split_names[0], "csv"), source.settings.label_column
        )

    @classmethod
    def read_task(cls, source: TaskSource) -> tuple[Task, Splits]:
        settings = source.settings
        arguments = settings.text_columns, settings.label_column, settings.labels
        splits = {
            name: annotations.read_annotated_texts(_open_table(source, name, "conll"), *arguments)
            for name in source.split_names
        }
        first = splits[source.split_names[0]]
        tags = _list_tags(first, settings.labels)
        known_labels = {split_tag(tag)[1] for tag in tags}
        for split in splits.values():
            for label in sorted(split.label_locations.keys() - known_labels):
                message = f"{split.label_locations[label]}: '{label}' is not one of {', '.join(sorted(known_labels))}"
                if "train" in splits:
                    raise UserError(f"{message}. Fix it, or set task.labels.")
                logger.warning("%s, so its spans count as missed.", message)
        task = source.make_task(cls.name, [first.column_name], tags, cls.metrics)
        return task, {name: split.examples for name, split in splits.items()}

    def tokenize_split(self, examples: Examples, tokenizer: TaskTokenizer) -> TokenizedSplit:
        return tokenize_in_windows(examples, tokenizer)

    @classmethod
    def matches_model(cls, loader: ModelLoader) -> bool:
        return loader.has_architecture("ForTokenClassification")

    @classmethod
    def get_default_max_length(cls, loader: ModelLoader) -> int:
        return super().get_default_max_length(loader) if loader.max_length else loader.limit_length(MIN_WINDOW_LENGTH)

    def compute_packed_outputs(self, model: PreTrainedModel, encoder: "PackedEncoder") -> Tensor:
        return model.classifier(model.drop(encoder.encode_tokens()))

    @contextmanager
    def prepare_training(self, model: PreTrainedModel, split: TokenizedSplit) -> Iterator[TokenizedSplit]:
        assert isinstance(split, WindowedSplit)
        tag_ids = dict(zip(self.task.labels, self.get_output_indices(model), strict=True))
        word_targets = np.full(len(split.word_rows), tag_ids.get(OUTSIDE_TAG, IGNORED_TARGET))
        misaligned_count = 0
        for annotation, words in zip(split.examples.labels, split.list_word_slices(), strict=True):
            starts, ends = split.word_offsets[words].T
            for span in annotation.spans:
                first = ends.searchsorted(span.start, "right")
                if (last := starts.searchsorted(span.end)) > first:
                    tags = encode_span(span.label, last - first, tag_ids)
                    word_targets[words][first:last] = [tag_ids[tag] for tag in tags]
                    misaligned_count += starts[first] < span.start or ends[last - 1] > span.end
        if misaligned_count:
            logger.warning("%d span(s) start or end inside a word, and are trained as whole words.", misaligned_count)
        targets = np.full(split.sequences.lengths.sum(), IGNORED_TARGET)
        targets[split.word_rows] = word_targets
        yield dataclasses.replace(split, targets=torch.from_numpy(targets))

    def compute_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(outputs, targets, reduction="sum") / (targets != IGNORED_TARGET).sum().clamp(1)

    def score_split(self, split: TokenizedSplit, runner: "InferenceRunner") -> SplitScore:
        """The predictions are each example's spans, in characters."""
        tagged = self._tag_words(split, runner)
        predicted = [[span for span, _ in self._list_entities(words)] for words in tagged]
        metrics = compute_span_metrics(predicted, [annotation.spans for annotation in split.examples.labels])
        is_constant = len({tag for words in tagged for tag in words.tags}) == 1
        return SplitScore(metrics, [list(map(list, spans)) for spans in predicted], is_constant)

    def find_input_columns(self, table: Table, names: list[str] | None) -> InputColumns:
        return TaggedColumn.find(table, names)

    def get_output_schema(self, columns: InputColumns) -> pa.Schema:
        assert isinstance(columns, TaggedColumn)
        return pa.schema(
            {"prediction": pa.list_(pa.string())} if columns.has_words else {"entities": pa.list_(ENTITY_TYPE)}
        )

    def predict_rows(self, split: TokenizedSplit, runner: "InferenceRunner") -> list[list[Any]]:
        examples = split.examples
        rows: list[list[Any]] = []
        for (text,), annotation, words in zip(
            examples.texts, examples.labels, self._tag_words(split, runner), strict=True
        ):
            if annotation.word_lengths is not None:
                rows.append([words.tags])
                continue
            entities = [
                {"label": label, "start": start, "end": end, "text": text[start:end], "probability": probability}
                for (start, end, label), probability in self._list_entities(words)
            ]
            rows.append([entities])
        return rows

    def _tag_words(self, split: TokenizedSplit, runner: "InferenceRunner") -> list[TaggedWords]:
        assert isinstance(split, WindowedSplit)
        logits = runner.compute_outputs(split.sequences)[split.word_rows][:, self.get_output_indices(runner.model)]
        probabilities, indices = (values.tolist() for values in logits.softmax(1).max(1))
        tags = [self.task.labels[index] for index in indices]
        offsets = split.word_offsets.tolist()
        return [
            self._align_words(TaggedWords(offsets[words], tags[words], probabilities[words]), annotation)
            for annotation, words in zip(split.examples.labels, split.list_word_slices(), strict=True)
        ]

    def _align_words(self, tagged: TaggedWords, annotation: Annotation) -> TaggedWords:
        """Give each of the user's own words the tag of its first token, or O if the tokenizer drops all of it."""
        if annotation.word_lengths is None:
            return tagged
        aligned = TaggedWords([], [], [])
        index = 0
        for start, length in zip(annotation.list_word_starts(), annotation.word_lengths, strict=False):
            while index < len(tagged.offsets) and tagged.offsets[index][1] <= start:
                index += 1
            has_token = index < len(tagged.offsets) and tagged.offsets[index][0] < start + length
            aligned.offsets.append([start, start + length])
            aligned.tags.append(tagged.tags[index] if has_token else OUTSIDE_TAG)
            aligned.probabilities.append(tagged.probabilities[index] if has_token else 0.0)
        return aligned

    def _list_entities(self, words: TaggedWords) -> list[tuple[Span, float]]:
        """Return spans in characters, each with the mean probability of its words' tags."""
        return [
            (
                Span(words.offsets[start][0], words.offsets[end - 1][1], label),
                round(sum(words.probabilities[start:end]) / (end - start), PROBABILITY_DIGITS),
            )
            for start, end, label in decode_spans(words.tags, has_spans(self.task.labels))
        ]


def _open_table(source: TaskSource, split: str, fallback_format: Any) -> Table:
    settings = source.settings
    text_columns = settings.text_columns or TokenClassification.default_input_columns
    known_columns = [*text_columns, settings.label_column, *annotations.ANNOTATION_COLUMNS]
    return source.open_table(split, known_columns, fallback_format)


def _list_tags(split: AnnotatedTexts, names: list[str] | None) -> list[str]:
    """`names` are the tags, or the labels of the spans."""
    if names and has_spans(names):
        return names if OUTSIDE_TAG in names else [OUTSIDE_TAG, *names]
    if not (labels := names or list_classes(split.label_locations, is_categorical=True)):
        raise UserError("No word has a tag other than O, and no text has a span. Check task.label_column.")
    return [OUTSIDE_TAG, *(f"{prefix}-{label}" for label in labels for prefix in "BI")] if split.is_chunked else labels
