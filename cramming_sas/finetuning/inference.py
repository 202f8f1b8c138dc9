"""Running a model over token sequences, for scoring and for `predict`."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..model.encoder import SasPreTrainedModel
from ..runtime.device import DeviceContext
from .batching import TokenSequences
from .task_types.base import TaskType
from .tokenization import TaskTokenizer

# A batch's length and unpadded token count are rounded up to multiples of these, so that shapes recur. On a GPU, each
# new shape costs a graph capture, and padding is cheap.
GPU_SHAPE_MULTIPLES = 32, 256
CPU_SHAPE_MULTIPLES = 4, 1
# A CPU is fastest while a batch's activations fit in its cache.
GPU_BATCH_TOKENS = 2**14
CPU_BATCH_TOKENS = 2**10

type ModelInputs = dict[str, Any]


class NonFiniteOutputError(ArithmeticError):
    """A model's output has a NaN or an infinity."""

    def __init__(self, sequence_index: int) -> None:
        super().__init__(f"The output for sequence {sequence_index} is not finite.")
        self.sequence_index = sequence_index


def build_model_inputs(model: Any, sequences: TokenSequences, device: DeviceContext) -> ModelInputs:
    """Pad `sequences`, and copy them to the device."""
    length_multiple, count_multiple = GPU_SHAPE_MULTIPLES if device.is_cuda else CPU_SHAPE_MULTIPLES
    is_sas_model = isinstance(model, SasPreTrainedModel)
    # Another model's length is not rounded, because that could exceed its position table.
    length = round_up(sequences.lengths.max(), length_multiple if is_sas_model else 1)
    inputs: ModelInputs = {name: device.copy_to_device(values) for name, values in sequences.pad_inputs(length).items()}
    if is_sas_model:
        inputs["skip_padding"] = True
        # Counted on the host, so that the model does not synchronize to sum the mask.
        inputs["unpadded_token_count"] = round_up(sequences.lengths.sum(), count_multiple)
    return inputs


def round_up(value: int, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple


@dataclass
class InferenceRunner:
    """The model runs uncompiled, because one pass over a split is cheaper than compiling each block again."""

    model: Any  # a transformers model, or a module with its `config`, its keyword args and its output fields
    task_type: TaskType
    tokenizer: TaskTokenizer
    device: DeviceContext
    report_progress: Callable[[float], None] = lambda fraction: None  # of the current call

    def iterate_batches(self, sequences: TokenSequences) -> Iterator[tuple[np.ndarray, ModelInputs]]:
        """Yield the indices and the inputs of batches with little padding."""
        self.model.eval()
        batches = sequences.batch_by_length(GPU_BATCH_TOKENS if self.device.is_cuda else CPU_BATCH_TOKENS)
        for count, indices in enumerate(batches, start=1):
            yield indices, build_model_inputs(self.model, sequences.select(indices), self.device)
            self.report_progress(count / len(batches))

    @torch.no_grad()
    def compute_outputs(self, sequences: TokenSequences) -> Tensor:
        """Return the type's outputs on the host, in float32: a row for each sequence, or for each token, in order."""
        has_token_outputs = self.task_type.has_token_outputs
        outputs = []
        row_indices = []
        with self.device.autocast():
            for indices, inputs in self.iterate_batches(sequences):
                output = self.task_type.compute_outputs(self.model, inputs)
                outputs.append(output[inputs["attention_mask"].bool()] if has_token_outputs else output)
                row_indices.append(sequences.get_token_indices(indices) if has_token_outputs else indices)
        rows = torch.cat(outputs).float().cpu()[np.concatenate(row_indices).argsort()]
        if not (is_finite := rows.isfinite().all(1)).all():
            row = int(is_finite.int().argmin())
            raise NonFiniteOutputError(
                int(sequences.starts.searchsorted(row, "right")) - 1 if has_token_outputs else row
            )
        return rows
