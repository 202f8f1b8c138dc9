"""A batch's inputs, loss and gradient, on each backend."""

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import PreTrainedModel

from ..kernels.layout import SequenceLayout
from ..model.encoder import SasPreTrainedModel
from ..runtime.cpu_tuning import CpuDropoutMode
from ..runtime.device import DTYPES
from ..runtime.gradients import allocate_gradients
from ..runtime.setup import Runtime
from .batching import IGNORED_TARGET, Batch, pad_tokens
from .inference import ModelInputs, build_model_inputs, round_up
from .task_types.base import TaskType

if TYPE_CHECKING:
    from ..kernels.encoder import FusedEncoder

# The kernels are compiled once for each length, so a batch's length and token count are rounded up to these.
FUSED_LENGTH_MULTIPLE = 64
FUSED_TOKEN_MULTIPLE = 128
# Our models skip padding in their dense layers, but not in attention.
SAS_PADDING_COST = 0.2


class PaddedInputs(NamedTuple):
    micro_batches: list[ModelInputs]
    targets: Tensor
    output_order: Tensor | None  # restores the batch's order of sequences, if the micro-batches changed it


class TorchBackend:
    """Any transformers model. Ours are compiled."""

    def __init__(self, model: PreTrainedModel, task_type: TaskType, runtime: Runtime) -> None:
        self.model = model
        self.task_type = task_type
        self.device = runtime.device
        self.compiler = runtime.compiler
        self.is_sas_model = isinstance(model, SasPreTrainedModel)
        self.dropout_mode = nullcontext() if self.device.is_cuda else CpuDropoutMode()

    def compile_model(self) -> AbstractContextManager[None]:
        layers = self.model.base_model.get_repeated_layers() if self.is_sas_model else []
        return self.compiler.compile_layers_temporarily(layers, dynamic=True)

    def build_inputs(self, batch: Batch) -> PaddedInputs:
        sequences, targets = batch
        is_whole = self.device.is_cuda  # there, a second forward pass costs more than the padding
        padding_cost = SAS_PADDING_COST if self.is_sas_model else 1.0
        parts = [np.arange(len(sequences))] if is_whole else sequences.split_by_length(padding_cost)
        selections = list(map(sequences.select, parts))
        micro_batches = [build_model_inputs(self.model, selection, self.device) for selection in selections]
        output_order = None
        if self.task_type.has_token_outputs:
            padded_targets = []
            for part, selection, inputs in zip(parts, selections, micro_batches, strict=True):
                mask = selection.build_mask(inputs["input_ids"].shape[1])
                padded_targets.append(pad_tokens(targets[sequences.get_token_indices(part)], mask, IGNORED_TARGET))
            targets = torch.cat([each.flatten() for each in padded_targets])
        elif not is_whole:
            output_order = torch.from_numpy(np.concatenate(parts).argsort())
        return PaddedInputs(micro_batches, self.device.copy_to_device(targets), output_order)

    def compute_gradients(self, grad_scaler: torch.amp.GradScaler, inputs: PaddedInputs) -> Tensor:
        """Replace the gradients with those of the batch's scaled loss, and return the loss."""
        self.model.zero_grad()
        with self.device.autocast(), self.dropout_mode:
            parts = [self.task_type.compute_outputs(self.model, each) for each in inputs.micro_batches]
        outputs = torch.cat([part.flatten(0, -2) for part in parts]).float()
        outputs = outputs if inputs.output_order is None else outputs[inputs.output_order]
        loss = self.task_type.compute_loss(outputs, inputs.targets)
        grad_scaler.scale(loss).backward()
        return loss.detach()


class PackedInputs(NamedTuple):
    input_ids: Tensor  # [tokens]
    layout: SequenceLayout  # its sequences after `sequence_count` are padding
    sequence_count: int
    targets: Tensor


class PackedEncoder(NamedTuple):
    """The encoder on the kernels, bound to one batch. Each method is a forward pass, and returns float32."""

    encoder: "FusedEncoder"
    inputs: PackedInputs

    def encode_tokens(self) -> Tensor:
        return self.encoder(self.inputs.input_ids, self.inputs.layout).float()

    def pool_sequences(self, pooling: str) -> Tensor:
        """`pooling` is "first" or "mean"."""
        input_ids, layout, sequence_count, _ = self.inputs
        assert layout.offsets is not None
        starts = layout.offsets[:sequence_count]
        if pooling == "first":
            return self.encoder(input_ids, layout, starts.long()).float()
        ends = layout.offsets[1 : sequence_count + 1]
        indices = torch.arange(len(input_ids), device=input_ids.device)
        weights = ((starts[:, None] <= indices) & (indices < ends[:, None])) / (ends - starts)[:, None]
        return weights @ self.encode_tokens()


class TritonBackend:
    """Our models on the kernels of `kernels/`, with the sequences of a batch packed end to end."""

    def __init__(self, model: PreTrainedModel, task_type: TaskType, runtime: Runtime) -> None:
        from ..kernels.encoder import FusedEncoder

        self.model = model
        self.task_type = task_type
        self.device = runtime.device
        self.encoder = FusedEncoder(model.base_model, DTYPES[self.device.precision])
        self.gradients = allocate_gradients(model.parameters(), self.encoder.parameter_groups)

    def compile_model(self) -> AbstractContextManager[None]:
        return nullcontext()  # Triton compiles each kernel at its first launch

    def build_inputs(self, batch: Batch) -> PackedInputs:
        """A fixed number of unlabeled, possibly empty sequences rounds up the token count."""
        sequences, targets = batch
        lengths = sequences.lengths
        max_length = round_up(lengths.max(), FUSED_LENGTH_MULTIPLE)
        padding = int(-lengths.sum() % FUSED_TOKEN_MULTIPLE)
        padding_lengths = np.clip(padding - np.arange(0, FUSED_TOKEN_MULTIPLE, max_length), 0, max_length)
        layout = SequenceLayout.from_lengths(torch.from_numpy(np.append(lengths, padding_lengths)), max_length)
        input_ids = torch.from_numpy(np.pad(sequences.inputs["input_ids"], (0, padding)))
        if self.task_type.has_token_outputs:
            targets = F.pad(targets.long(), (0, padding), value=IGNORED_TARGET)
        copy_to_device = self.device.copy_to_device
        return PackedInputs(
            copy_to_device(input_ids), layout.map_tensors(copy_to_device), len(sequences), copy_to_device(targets)
        )

    def compute_gradients(self, grad_scaler: torch.amp.GradScaler, inputs: PackedInputs) -> Tensor:
        self.gradients.zero_()
        self.encoder.load_weights()
        outputs = self.task_type.compute_packed_outputs(self.model, PackedEncoder(self.encoder, inputs))
        loss = self.task_type.compute_loss(outputs, inputs.targets)
        grad_scaler.scale(loss).backward()
        self.encoder.finish_gradients()
        return loss.detach()


BACKENDS: dict[str, Any] = {"torch": TorchBackend, "triton": TritonBackend}
