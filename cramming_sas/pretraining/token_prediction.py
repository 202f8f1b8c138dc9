"""The default objective, which the others extend, and which validation uses for all of them."""

from typing import NamedTuple

from torch import Tensor, nn

from ..config.schema import Settings
from ..model import LanguageModel
from ..runtime.setup import Runtime
from .backends import build_backend
from .masking import MaskingSpec, TrainingBatch, mask_tokens


class MicroBatch(NamedTuple):
    tokens: Tensor  # [B, T]
    first_index: Tensor  # of `tokens[0]` among all the sequences of the run
    masking: MaskingSpec


class Losses(NamedTuple):
    """Each is [B]: a loss for each sequence."""

    total: Tensor  # what training minimizes
    token: Tensor  # the model's own cross-entropy, which is logged


class TokenPrediction:
    """Predicts the masked tokens or, in a causal model, the next ones.

    A subclass adds what it trains to `modules`, and to `backends` if that is a language model. Its `compute_losses`
    must not synchronize, since it is captured as a CUDA graph.
    """

    def __init__(self, model: LanguageModel, settings: Settings, backend_name: str, runtime: Runtime) -> None:
        self.modules = nn.ModuleDict({"model": model})  # a checkpoint stores each as <key>.safetensors
        self.backend = build_backend(backend_name, model, runtime)
        self.backends = [self.backend]
        self.is_causal = settings.model.causal

    def load_weights(self) -> None:
        for backend in self.backends:
            backend.load_weights()

    def finish_gradients(self) -> None:
        for backend in self.backends:
            backend.finish_gradients()

    def remove_discontinuities(self) -> None:
        """Keep rounding errors from changing any discrete choice, so that two backends can be compared."""

    def compute_losses(self, micro_batch: MicroBatch) -> Losses:
        losses = self.compute_token_losses(micro_batch).mean(1)
        return Losses(losses, losses)

    def compute_token_losses(self, micro_batch: MicroBatch) -> Tensor:
        """Return the cross-entropy [B, K] at each predicted position."""
        tokens = micro_batch.tokens
        if self.is_causal:
            batch = TrainingBatch(input_ids=tokens[:, :-1], output_positions=None, targets=tokens[:, 1:])
        else:
            batch = mask_tokens(tokens, micro_batch.first_index, *micro_batch.masking)
        hidden = self.backend.compute_hidden_states(batch.input_ids, batch.output_positions)
        return self.backend.predict_tokens(hidden, batch.targets).losses
