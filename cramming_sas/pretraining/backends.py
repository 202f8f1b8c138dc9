"""A language model's encoder and output head, on each backend. Objectives are written against this interface."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..kernels.layout import SequenceLayout
from ..model import LanguageModel
from ..runtime.device import DTYPES
from ..runtime.setup import Runtime


class TokenPredictions(NamedTuple):
    losses: Tensor  # [B, K], the cross-entropy in float32
    logits: Tensor  # [B, K, vocabulary]; not differentiable, and valid until the backward pass


def predict_tokens(head: nn.Module, hidden: Tensor, targets: Tensor) -> TokenPredictions:
    logits = head(hidden.flatten(0, 1))
    losses = F.cross_entropy(logits.float(), targets.flatten(), reduction="none")
    return TokenPredictions(losses.view_as(targets), logits.detach().unflatten(0, targets.shape))


class TorchBackend:
    """The modules of `model/`, under torch.compile."""

    adjacent_gradients: Sequence[Sequence[Tensor]] = ()

    def __init__(self, model: LanguageModel, runtime: Runtime) -> None:
        self.model = model
        self.device = runtime.device
        runtime.compiler.compile_layers(model.encoder.get_repeated_layers())
        self._predict_tokens = runtime.compiler.compile(predict_tokens)

    def load_weights(self) -> None:
        """The modules read their parameters directly."""

    def finish_gradients(self) -> None:
        """Autograd's gradients are final."""

    def compute_hidden_states(self, input_ids: Tensor, output_positions: Tensor | None = None) -> Tensor:
        """Return the last hidden states [B, K, d] at `output_positions` [B, K], or at all positions."""
        with self.device.autocast():
            return self.model.encoder(input_ids, output_positions=output_positions).last_hidden_state

    def predict_tokens(self, hidden: Tensor, targets: Tensor) -> TokenPredictions:
        with self.device.autocast():
            return self._predict_tokens(self.model.lm_head, hidden, targets)


class TritonBackend:
    """The kernels of `kernels/`."""

    def __init__(self, model: LanguageModel, runtime: Runtime) -> None:
        from ..kernels.cross_entropy import FusedCrossEntropy
        from ..kernels.encoder import FusedEncoder

        self.model = model
        self.device = runtime.device
        self.encoder = FusedEncoder(model.encoder, DTYPES[self.device.precision])
        self.head = FusedCrossEntropy(model.lm_head.weight, DTYPES[self.device.precision])
        self.adjacent_gradients = self.encoder.parameter_groups

    def load_weights(self) -> None:
        self.encoder.load_weights()
        self.head.load_weights()

    def finish_gradients(self) -> None:
        self.encoder.finish_gradients()

    def compute_hidden_states(self, input_ids: Tensor, output_positions: Tensor | None = None) -> Tensor:
        sequence_count, length = input_ids.shape
        output_indices = None
        if output_positions is not None:
            starts = torch.arange(0, input_ids.numel(), length, device=input_ids.device)
            output_indices = (starts[:, None] + output_positions).flatten()
        layout = SequenceLayout.from_shape(sequence_count, length, input_ids.device)
        return self.encoder(input_ids.flatten(), layout, output_indices).unflatten(0, (sequence_count, -1))

    def predict_tokens(self, hidden: Tensor, targets: Tensor) -> TokenPredictions:
        losses, logits = self.head(hidden.flatten(0, 1), targets.flatten())
        return TokenPredictions(losses.view_as(targets), logits.unflatten(0, targets.shape))


type Backend = TorchBackend | TritonBackend


def build_backend(name: str, model: LanguageModel, runtime: Runtime) -> Backend:
    return TritonBackend(model, runtime) if name == "triton" else TorchBackend(model, runtime)
