"""The interface of a task type. Seeds, resuming, the protocols, the backends and `predict` are written against it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
import pyarrow as pa
from torch import Tensor
from transformers import PreTrainedModel

from ...config.finetuning_schema import GlueSettings
from ...errors import UserError
from ...formats.tables import Table
from ...tasks.columns import DEFAULT_TEXT_COLUMN_NAMES, InputColumns, TextColumns
from ...tasks.splitting import remove_shared_texts
from ...tasks.task import Examples, Splits, Task
from ..batching import Batch, TokenizedSplit
from ..loading import ModelLoader
from ..sources import TaskSource
from ..tokenization import TaskTokenizer

if TYPE_CHECKING:
    from ..backends import PackedEncoder
    from ..inference import InferenceRunner, ModelInputs

# The default limit of a user's task, unless the model has a lower one or was pretrained on longer sequences.
DEFAULT_MAX_LENGTH = 512


class SplitScore(NamedTuple):
    metrics: dict[str, float | None]  # has each of `task.metrics`; None if it is undefined
    predictions: list[Any]  # JSON values, stored with the result
    is_constant: bool = False  # every example got the same prediction
    truncated_count: int = 0  # of the texts that `score_split` tokenized itself


class TaskType:
    """One kind of task: its columns, labels, head, loss, metrics and output. An instance serves one `task`."""

    name: ClassVar[str]  # the value of `task.type`
    auto_class: ClassVar[str]  # the transformers class that loads the model with its head
    has_token_outputs: ClassVar[bool] = False  # outputs and targets have a row per token, instead of per sequence
    is_stratified: ClassVar[bool] = False  # examples are held out from each label separately
    is_trainable: ClassVar[bool] = True
    has_fixed_text_columns: ClassVar[bool] = False  # a trained model needs the columns that it was trained on
    default_input_columns: ClassVar[tuple[str, ...]] = DEFAULT_TEXT_COLUMN_NAMES  # by which `predict` finds the header
    pipeline_tag: ClassVar[str] = "text-classification"  # the Hub's name for the task
    output_name: ClassVar[str] = "logits"  # of `compute_outputs` in an exported graph
    agreement_measure: ClassVar[str] = "equal labels"  # what `measure_agreement` returns

    def __init__(self, task: Task) -> None:
        self.task = task

    # Data

    @classmethod
    def read_task(cls, source: TaskSource) -> tuple[Task, Splits]:
        """Return the task, and the examples of each of `source.split_names`."""
        raise NotImplementedError

    def remove_leaks(self, train: Examples, validation: Examples) -> Examples:
        """Return the training examples that do not give away a validation example."""
        return remove_shared_texts(train, validation)

    def tokenize_split(self, examples: Examples, tokenizer: TaskTokenizer) -> TokenizedSplit:
        """Called once for all seeds. In `predict`, the labels are those of `find_input_columns`."""
        return TokenizedSplit(examples, tokenizer.tokenize_texts(examples.texts))

    # Model

    @classmethod
    def matches_model(cls, loader: ModelLoader) -> bool:
        """Return whether a model that does not record its type was trained for this one."""
        return False

    @classmethod
    def from_model(cls, loader: ModelLoader, config: Any) -> Self:
        """Return the task of a trained model, for `predict`. The model is then loaded with `config`."""
        labels = tuple(str(label) for _, label in sorted(config.id2label.items()))
        return cls(Task(cls.name, cls.name, (), labels, (), {}, type=cls.name))

    @classmethod
    def get_default_max_length(cls, loader: ModelLoader) -> int:
        return loader.limit_length(DEFAULT_MAX_LENGTH)

    def configure_model(self, config: Any, loader: ModelLoader, glue: GlueSettings) -> None:
        """Describe the head in `config`, before the weights load. `glue.epochs` is 0 if nothing will be trained."""

    def load_model(self, loader: ModelLoader, config: Any) -> tuple[PreTrainedModel, set[str]]:
        """Return the model, and the keys of the weights that it needs and that the checkpoint lacks."""
        return loader.load_model(config, self.auto_class)

    def check_trained_head(self, loader: ModelLoader, glue: GlueSettings) -> None:
        """Raise if the model, although it has every weight, cannot be scored on this task without training."""

    def save_extra_files(self, model: PreTrainedModel, tokenizer: TaskTokenizer, directory: Path) -> None:
        """Add to a kept model's directory, which has its weights, config and tokenizer."""

    def compute_outputs(self, model: PreTrainedModel, inputs: "ModelInputs") -> Tensor:
        """Return [sequences, features], or with `has_token_outputs` [sequences, length, features]."""
        return model(**inputs).logits

    def compute_packed_outputs(self, model: PreTrainedModel, encoder: "PackedEncoder") -> Tensor:
        """The same on the Triton backend, where token outputs are [tokens, features]."""
        raise NotImplementedError

    # Training

    @contextmanager
    def prepare_training(self, model: PreTrainedModel, split: TokenizedSplit) -> Iterator[TokenizedSplit]:
        """Yield `split` with its `targets` for this model, for the duration of training."""
        yield split

    def sample_batches(self, split: TokenizedSplit, batch_size: int, generator: np.random.Generator) -> list[Any]:
        """Return one epoch's arguments of `build_batch`."""
        order = generator.permutation(len(split.sequences))
        return np.split(order, range(batch_size, len(order), batch_size))

    def build_batch(self, split: TokenizedSplit, indices: Any) -> Batch:
        assert split.targets is not None
        rows = split.sequences.get_token_indices(indices) if self.has_token_outputs else indices
        return Batch(split.sequences.select(indices), split.targets[rows])

    def count_batch_sequences(self, batch_size: int) -> int:
        """Return the largest number of sequences in a batch of `batch_size` examples."""
        return batch_size

    def compute_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """`outputs` are float32 [rows, features]. With `has_token_outputs`, a padding row's target is `IGNORED_TARGET`.

        It is captured in a CUDA graph, so it must not synchronize, copy from the host or have data-dependent shapes.
        """
        raise NotImplementedError

    # Scoring and prediction

    @property
    def search_metric(self) -> str:
        """The metric by which the tuned protocol ranks its candidates, on held-out training examples."""
        return self.task.metrics[0]

    def score_split(self, split: TokenizedSplit, runner: "InferenceRunner") -> SplitScore:
        raise NotImplementedError

    def measure_agreement(self, expected: Tensor, actual: Tensor) -> float:
        """Compare two models' outputs for the same inputs. 1 means that they make the same predictions."""
        return float((expected.argmax(1) == actual.argmax(1)).double().mean())

    def find_input_columns(self, table: Table, names: list[str] | None) -> InputColumns:
        """Select the columns that `predict` reads. `names` are `task.text_columns`, or those that the model records."""
        return TextColumns.find(table, names)

    def get_output_schema(self, columns: InputColumns) -> pa.Schema:
        """Return the columns that `predict` adds."""
        raise UserError(f"predict does not apply to task.type={self.name}. Use evaluate.")

    def predict_rows(self, split: TokenizedSplit, runner: "InferenceRunner") -> list[list[Any]]:
        """Return each example's values of `get_output_schema`."""
        raise NotImplementedError
