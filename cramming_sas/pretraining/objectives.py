"""The pretraining objectives, on either backend. Each returns the token loss, summed over the sequences."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..model.context import AttentionContext
from .backends import Backend, MicroBatch
from .detection import sample_tokens
from .masking import TrainingBatch, draw_uniform, mask_tokens


class TokenPrediction:
    """Predicts the masked tokens or, in a causal model, the next ones."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self.backends = backend, [backend]

    def compute_loss(self, micro_batch: MicroBatch) -> Tensor:
        tokens = micro_batch.tokens
        if self.backend.model.config.causal:
            batch = TrainingBatch(input_ids=tokens[:, :-1], output_positions=None, targets=tokens[:, 1:])
        else:
            batch = mask_tokens(tokens, micro_batch.first_index, *micro_batch.masking)
        hidden = self.backend.compute_hidden_states(batch.input_ids, batch.output_positions)
        return self.backend.compute_token_loss(hidden, batch.targets, micro_batch)


class ReplacedTokenDetection:
    """Masked-token prediction in which every other predicted position shows a sample from a generator.

    The model also classifies each token other than [MASK] as original or replaced, as in ELECTRA.
    """

    def __init__(self, backend: Backend, generator: Backend, head: nn.Module, weight: float) -> None:
        self.backend, self.generator, self.backends = backend, generator, [backend, generator]
        self.head, self.weight = head, weight

    def compute_loss(self, micro_batch: MicroBatch) -> Tensor:
        """The generator's loss and the detection loss add to the gradient, but not to the result."""
        batch = mask_tokens(micro_batch.tokens, micro_batch.first_index, *micro_batch.masking)
        input_ids = self._replace_tokens(batch, micro_batch)
        output = self.backend.compute_hidden_states(input_ids)
        # Both heads backpropagate to `hidden`, so that the encoder needs one backward pass.
        hidden = output.detach().requires_grad_()
        predicted = AttentionContext(output_positions=batch.output_positions).select_outputs(hidden)
        loss = self.backend.compute_token_loss(predicted, batch.targets, micro_batch)
        (self.weight * self._compute_detection_loss(hidden, input_ids, micro_batch)).backward(micro_batch.scale)
        output.backward(hidden.grad)
        return loss

    def _replace_tokens(self, batch: TrainingBatch, micro_batch: MicroBatch) -> Tensor:
        """Train the generator on every other predicted position, and return the input with its samples there."""
        assert batch.output_positions is not None
        positions, targets = batch.output_positions[:, ::2].contiguous(), batch.targets[:, ::2].contiguous()
        draws = draw_uniform(micro_batch.tokens, micro_batch.first_index, micro_batch.masking.seed).gather(1, positions)
        hidden = self.generator.compute_hidden_states(batch.input_ids, positions)
        with torch.no_grad(), self.generator.device.autocast():
            samples = sample_tokens(self.generator.model.lm_head(hidden), draws)
        self.generator.compute_token_loss(hidden, targets, micro_batch)
        return batch.input_ids.scatter(1, positions, samples)

    def _compute_detection_loss(self, hidden: Tensor, input_ids: Tensor, micro_batch: MicroBatch) -> Tensor:
        with self.backend.device.autocast():
            logits = self.head(hidden)[..., 0].float()
        is_replaced, is_visible = input_ids != micro_batch.tokens, input_ids != micro_batch.masking.mask_token_id
        losses = F.binary_cross_entropy_with_logits(logits, is_replaced.float(), reduction="none")
        return ((losses * is_visible).sum(1) / is_visible.sum(1).clamp(min=1) * micro_batch.weights).sum()


type Objective = TokenPrediction | ReplacedTokenDetection
