"""A language model's encoder and token loss on each backend. `objectives.py` combines them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..kernels.layout import SequenceLayout
from ..model import LanguageModel
from ..runtime.cuda_graphs import CudaGraphRunner
from ..runtime.device import DTYPES
from ..runtime.setup import Runtime
from .masking import MaskingSpec


class MicroBatch(NamedTuple):
    tokens: Tensor  # [B, T]
    first_index: int | Tensor  # of `tokens[0]` among all the sequences of the run
    masking: MaskingSpec
    weights: Tensor | float  # of each sequence's loss; 0 for padding
    scale: Tensor | None  # of the gradient; None computes only the loss


type LossFunction = Callable[[MicroBatch], Tensor]


def compute_summed_loss(head: nn.Module, hidden: Tensor, targets: Tensor, weights: Tensor | float) -> Tensor:
    """Return the weighted sum, over sequences, of each sequence's mean cross-entropy."""
    losses = F.cross_entropy(head(hidden.flatten(0, 1)).float(), targets.flatten(), reduction="none")
    return (losses.view_as(targets).mean(1) * weights).sum()


class TorchBackend:
    """The modules of `model/`, under torch.compile."""

    name = "torch"
    adjacent_gradients: Sequence[Sequence[Tensor]] = ()

    def __init__(self, model: LanguageModel, runtime: Runtime) -> None:
        self.model, self.device = model, runtime.device
        runtime.compiler.compile_layers(model.encoder.get_repeated_layers())
        self._compute_summed_loss = runtime.compiler.compile(compute_summed_loss)

    def load_weights(self) -> None:
        """The modules read their parameters directly."""

    def finish_gradients(self) -> None:
        """Autograd's gradients are final."""

    def run_micro_batch(
        self,
        compute_loss: LossFunction,
        sequences: np.ndarray,
        first_index: int,
        masking: MaskingSpec,
        micro_batch_size: int,
        scale: Tensor | None,
    ) -> Tensor:
        # Zero-weight sequences pad the micro-batch, and grad mode stays on, so that each block compiles once.
        padded = np.resize(sequences, (micro_batch_size, sequences.shape[1])).astype(np.int64)
        weights = torch.arange(micro_batch_size, device=self.device.torch_device) < len(sequences)
        tokens = self.device.copy_to_device(torch.from_numpy(padded))
        return compute_loss(MicroBatch(tokens, first_index, masking, weights, scale))

    def compute_hidden_states(self, input_ids: Tensor, output_positions: Tensor | None = None) -> Tensor:
        """Return the last hidden states [B, K, d] at `output_positions` [B, K], or at all positions."""
        with self.device.autocast():
            return self.model.encoder(input_ids, output_positions=output_positions).last_hidden_state

    def compute_token_loss(self, hidden: Tensor, targets: Tensor, micro_batch: MicroBatch) -> Tensor:
        """Return the sum of the sequences' losses, and backpropagate that sum times `micro_batch.scale`."""
        with self.device.autocast():
            loss = self._compute_summed_loss(self.model.lm_head, hidden, targets, micro_batch.weights)
        if micro_batch.scale is not None:
            loss.backward(micro_batch.scale)
        return loss.detach()


class TritonBackend:
    """The kernels of `kernels/`, replayed as one CUDA graph per micro-batch size. It needs no padding."""

    name = "triton"

    def __init__(self, model: LanguageModel, runtime: Runtime, graphs: CudaGraphRunner) -> None:
        from ..kernels.cross_entropy import FusedCrossEntropy
        from ..kernels.encoder import FusedEncoder

        self.model, self.device, self.graphs = model, runtime.device, graphs
        self.encoder = FusedEncoder(model.encoder, DTYPES[self.device.precision])
        self.head = FusedCrossEntropy(model.lm_head.weight, DTYPES[self.device.precision])
        self.adjacent_gradients = self.encoder.parameter_groups

    def load_weights(self) -> None:
        self.graphs.run(self.encoder.load_weights)
        self.head.load_weights()

    def finish_gradients(self) -> None:
        self.graphs.run(self.encoder.finish_gradients)

    def run_micro_batch(
        self,
        compute_loss: LossFunction,
        sequences: np.ndarray,
        first_index: int,
        masking: MaskingSpec,
        micro_batch_size: int,
        scale: Tensor | None,
    ) -> Tensor:
        tokens = self.device.copy_to_device(torch.from_numpy(sequences.astype(np.int64)))
        micro_batch = MicroBatch(tokens, tokens.new_full((), first_index), masking, 1.0, scale)
        with torch.set_grad_enabled(scale is not None):
            return self.graphs.run(compute_loss, micro_batch)

    def compute_hidden_states(self, input_ids: Tensor, output_positions: Tensor | None = None) -> Tensor:
        (sequence_count, length), device, output_indices = input_ids.shape, input_ids.device, None
        if output_positions is not None:
            starts = torch.arange(0, input_ids.numel(), length, device=device)
            output_indices = (starts[:, None] + output_positions).flatten()
        layout = SequenceLayout.from_shape(sequence_count, length, device)
        return self.encoder(input_ids.flatten(), layout, output_indices).unflatten(0, (sequence_count, -1))

    def compute_token_loss(self, hidden: Tensor, targets: Tensor, micro_batch: MicroBatch) -> Tensor:
        output_count = targets.shape[1]
        scale = None if micro_batch.scale is None else micro_batch.scale / output_count
        return self.head.compute_losses(hidden.flatten(0, 1), targets.flatten(), scale).sum() / output_count


type Backend = TorchBackend | TritonBackend
