"""A vector for each text, trained with in-batch negatives, and scored by retrieval or on scored pairs."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import PreTrainedModel

from ...config.finetuning_schema import GlueSettings
from ...errors import UserError
from ...formats.tables import Table
from ...tasks.columns import InputColumns, TextColumns
from ...tasks.retrieval import RANKING_DEPTH, RETRIEVAL_METRICS, RetrievalExamples, compute_retrieval_metrics
from ...tasks.splitting import fold_text
from ...tasks.task import Examples, Splits, Task
from ..batching import Batch, TokenizedSplit
from ..distinct_texts import DistinctTextSplit, batch_without_duplicates
from ..embedding_config import EmbeddingConfig, pool_states, read_embedding_config, write_embedding_config
from ..loading import ModelLoader
from ..nearest_neighbors import find_nearest_documents
from ..sources import TaskSource
from ..text_pairs import MatchingTexts, ScoredPairs, read_embedding_split
from ..tokenization import TaskTokenizer, split_into_chunks
from .base import SplitScore
from .token_states import EncoderStatesType

if TYPE_CHECKING:
    from ..backends import PackedEncoder
    from ..inference import InferenceRunner, ModelInputs

SIMILARITY_METRICS = "spearmanr", "pearson"
COSINE_SCALE = 20.0  # the inverse temperature of sentence-transformers' MultipleNegativesRankingLoss
MAX_DOCUMENT_CHUNK_CHARACTERS = 2**22
STORED_RANKING_DEPTH = 10
EMBEDDING_CONFIG_KEY = "embedding_config"  # config key, set from sentence-transformers' files on each load
PACKED_POOLING_NAMES = {"cls": "first", "mean": "mean"}


class Embedding(EncoderStatesType):
    name = "embedding"
    output_name = "sentence_embedding"
    default_prompt = ""  # of the model that `predict` runs

    # Data

    @classmethod
    def read_task(cls, source: TaskSource) -> tuple[Task, Splits]:
        columns, examples = zip(*(read_embedding_split(source, split) for split in source.split_names), strict=True)
        splits = dict(zip(source.split_names, examples, strict=True))
        metrics = SIMILARITY_METRICS if isinstance(splits.get("validation"), ScoredPairs) else RETRIEVAL_METRICS
        return source.make_task(cls.name, columns[0], [], metrics), splits

    def remove_leaks(self, train: Examples, validation: Examples) -> Examples:
        """Remove the examples that match a validation query, or are a scored pair. Documents may be shared."""
        if isinstance(validation, ScoredPairs):
            pairs = {frozenset(map(fold_text, texts)) for texts in validation.texts}
            is_kept = [frozenset(map(fold_text, texts[:2])) not in pairs for texts in train.texts]
        else:
            queries = {fold_text(texts[0]) for texts in validation.texts}
            is_kept = [queries.isdisjoint(map(fold_text, texts[:2])) for texts in train.texts]
        return train.select(np.flatnonzero(is_kept))

    def tokenize_split(self, examples: Examples, tokenizer: TaskTokenizer) -> TokenizedSplit:
        if isinstance(examples, MatchingTexts | ScoredPairs | RetrievalExamples):
            return DistinctTextSplit.tokenize(examples, tokenizer)
        # The rows of `predict`. Two columns, such as a title and a body, form one text.
        texts = [" ".join(filter(None, texts)) for texts in examples.texts]
        prompt = self.default_prompt
        return TokenizedSplit(examples, tokenizer.tokenize_texts([(text and prompt + text,) for text in texts]))

    # Model

    @classmethod
    def matches_model(cls, loader: ModelLoader) -> bool:
        return not loader.has_architecture("Classification") and read_embedding_config(loader) is not None

    @classmethod
    def from_model(cls, loader: ModelLoader, config: Any) -> Self:
        stored = read_embedding_config(loader) or EmbeddingConfig()
        setattr(config, EMBEDDING_CONFIG_KEY, stored._asdict())
        task_type = cls(Task(cls.name, cls.name, (), (), (), {}, type=cls.name))
        task_type.default_prompt = stored.default_prompt
        return task_type

    @classmethod
    def get_default_max_length(cls, loader: ModelLoader) -> int:
        if (stored := read_embedding_config(loader)) and stored.max_length:
            return min(stored.max_length, loader.max_length or stored.max_length)
        return super().get_default_max_length(loader)

    def configure_model(self, config: Any, loader: ModelLoader, glue: GlueSettings) -> None:
        """Training keeps the model's pooling. It reads no prompts, and it makes the cosine the similarity."""
        stored = read_embedding_config(loader) or EmbeddingConfig()
        embedding_config = EmbeddingConfig(stored.pooling, normalize=True) if glue.epochs else stored
        setattr(config, EMBEDDING_CONFIG_KEY, embedding_config._asdict())

    def save_extra_files(self, model: PreTrainedModel, tokenizer: TaskTokenizer, directory: Path) -> None:
        config = _get_config(model)._replace(max_length=tokenizer.max_length)
        write_embedding_config(config, model.config.hidden_size, directory)

    def compute_outputs(self, model: PreTrainedModel, inputs: "ModelInputs") -> Tensor:
        output = model(**inputs)
        if self.output_name in output:  # an exported graph includes the pooling
            return output[self.output_name]
        config = _get_config(model)
        vectors = pool_states(output.last_hidden_state.float(), inputs["attention_mask"], config.pooling)
        return F.normalize(vectors) if config.normalize else vectors

    def compute_packed_outputs(self, model: PreTrainedModel, encoder: "PackedEncoder") -> Tensor:
        if (pooling := _get_config(model).pooling) not in PACKED_POOLING_NAMES:
            raise UserError(f"The Triton backend has no {pooling} pooling. Set backend=torch.")
        return F.normalize(encoder.pool_sequences(PACKED_POOLING_NAMES[pooling]))

    # Training

    def sample_batches(self, split: TokenizedSplit, batch_size: int, generator: np.random.Generator) -> list[Any]:
        assert isinstance(split, DistinctTextSplit)
        rows = split.sequence_indices
        # Tokenization can make a negative equal to its own anchor or positive.
        has_false_negative = (rows[:, :2, None] == rows[:, None, 2:]).any((1, 2))
        order = generator.permutation(np.flatnonzero(~has_false_negative))
        batches = [batch for batch in batch_without_duplicates(rows, order, batch_size) if rows[batch, 1:].size > 1]
        if not batches:
            raise UserError(
                f"No batch of {self.task.title} has a negative. It needs pairs that share no text, and a "
                f"glue.batch_size of at least 2, got {batch_size}."
            )
        return [batches[index] for index in generator.permutation(len(batches))]  # the last ones are the smallest

    def build_batch(self, split: TokenizedSplit, indices: Any) -> Batch:
        """The anchors come first, then the positives, then the negatives."""
        assert isinstance(split, DistinctTextSplit)
        return Batch(split.sequences.select(split.sequence_indices[indices].T.ravel()), torch.arange(len(indices)))

    def count_batch_sequences(self, batch_size: int) -> int:
        return len(self.task.text_columns) * batch_size

    def compute_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        anchors = outputs[: len(targets)]
        candidates = outputs[len(targets) :]
        return F.cross_entropy(COSINE_SCALE * anchors @ candidates.T, targets)

    # Scoring and prediction

    @property
    def search_metric(self) -> str:
        """Held-out training pairs have no scores to correlate with."""
        return self.task.metrics[0] if self.task.metrics[0] in RETRIEVAL_METRICS else RETRIEVAL_METRICS[0]

    def score_split(self, split: TokenizedSplit, runner: "InferenceRunner") -> SplitScore:
        if isinstance(examples := split.examples, ScoredPairs):
            return self._score_pairs(examples, runner)
        if not isinstance(examples, RetrievalExamples):
            examples = RetrievalExamples.from_pairs(examples)
        score = self._score_retrieval(examples, runner)
        # The split itself counts the truncated texts of pairs.
        return score if examples is split.examples else score._replace(truncated_count=0)

    def _score_pairs(self, pairs: ScoredPairs, runner: "InferenceRunner") -> SplitScore:
        from ...tasks.metrics import compute_metrics  # imports evaluate and datasets, which only scoring requires

        split = DistinctTextSplit.tokenize(pairs, runner.tokenizer, _get_config(runner.model).default_prompt)
        first, second = F.normalize(runner.compute_outputs(split.sequences))[split.sequence_indices].unbind(1)
        cosines = (first * second).sum(1).tolist()
        return SplitScore(compute_metrics(self.task, cosines, pairs.labels), cosines, len(set(cosines)) == 1)

    def _score_retrieval(self, examples: RetrievalExamples, runner: "InferenceRunner") -> SplitScore:
        config = _get_config(runner.model)
        document_ids: list[str] = []
        truncated_count = 0

        def embed_texts(texts: list[str], prompt: str) -> tuple[Tensor, int]:
            def report_progress(fraction: float) -> None:
                runner.report_progress(min((len(document_ids) + fraction * len(texts)) / examples.document_count, 1))

            sequences = runner.tokenizer.tokenize_texts([(prompt + text,) for text in texts])
            vectors = dataclasses.replace(runner, report_progress=report_progress).compute_outputs(sequences)
            return F.normalize(vectors) if config.similarity == "cosine" else vectors, int(sequences.is_truncated.sum())

        def embed_documents() -> Iterator[Tensor]:
            nonlocal truncated_count
            documents = examples.iterate_documents()
            for chunk in split_into_chunks(documents, lambda each: len(each.text), MAX_DOCUMENT_CHUNK_CHARACTERS):
                vectors, count = embed_texts([document.text for document in chunk], config.document_prompt)
                document_ids.extend(document.id for document in chunk)
                truncated_count += count
                yield vectors

        queries, _ = embed_texts([query for (query,) in examples.texts], config.query_prompt)
        nearest = find_nearest_documents(queries.to(runner.device.torch_device), embed_documents(), RANKING_DEPTH + 1)
        rankings = [
            [index for index in row if index != examples.excluded_documents.get(query_index)][:RANKING_DEPTH]
            for query_index, row in enumerate(nearest.tolist())
        ]
        return SplitScore(
            compute_retrieval_metrics(rankings, examples.labels),
            [[document_ids[index] for index in ranking[:STORED_RANKING_DEPTH]] for ranking in rankings],
            is_constant=len(queries) > 1 and bool((nearest == nearest[0]).all()),
            truncated_count=truncated_count,
        )

    def find_input_columns(self, table: Table, names: list[str] | None) -> InputColumns:
        columns = TextColumns.find(table, names)
        if not names and len(columns.names) > 1:
            raise UserError(
                f"Set task.text_columns to the column of {table.name} to embed, such as [{columns.names[0]}]."
            )
        return columns

    def get_output_schema(self, columns: InputColumns) -> pa.Schema:
        return pa.schema({"embedding": pa.list_(pa.float32())})

    def predict_rows(self, split: TokenizedSplit, runner: "InferenceRunner") -> list[list[Any]]:
        return [[vector] for vector in runner.compute_outputs(split.sequences).double().round(decimals=7).tolist()]


def _get_config(model: PreTrainedModel) -> EmbeddingConfig:
    return EmbeddingConfig(**getattr(model.config, EMBEDDING_CONFIG_KEY))
