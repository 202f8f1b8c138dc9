"""The masked-LM objective for a third-party model, which runs through its own `forward`."""

import logging

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedModel

from ..config.schema import Settings
from ..runtime.setup import Runtime
from ..runtime.sparse_head import select_encoder_outputs
from .masking import mask_tokens
from .models import get_blocks
from .third_party import get_max_length, load_tokenizer
from .token_prediction import MicroBatch, TokenPrediction

logger = logging.getLogger(__name__)

PROBE_LENGTH = 8


class Adaptation(TokenPrediction):
    """Each sequence gets the tokenizer's own special tokens, as in the model's pretraining and in fine-tuning.

    Dropout is off, so that an update depends neither on the micro-batch size nor on where the run was resumed.
    """

    def __init__(self, model: PreTrainedModel, settings: Settings, backend_name: str, runtime: Runtime) -> None:
        self.modules = nn.ModuleDict({"model": model.eval()})
        self.backends = []
        self.model = model
        self.device = runtime.device
        tokenizer = load_tokenizer(settings)
        template = torch.tensor(tokenizer(tokenizer.mask_token)["input_ids"], device=model.device)
        mask_index = template.tolist().index(tokenizer.mask_token_id)
        self.prefix = template[:mask_index]
        self.suffix = template[mask_index + 1 :]
        # At the model's limit, the special tokens take the place of a sequence's last tokens.
        max_length = get_max_length(model)
        self.max_text_length = max_length and max_length - len(self.prefix) - len(self.suffix)
        self.has_sparse_head = self._probe_sparse_head()
        runtime.compiler.compile_layers(get_blocks(model))

    def compute_token_losses(self, micro_batch: MicroBatch) -> Tensor:
        tokens = micro_batch.tokens[:, : self.max_text_length]
        batch = mask_tokens(tokens, micro_batch.first_index, *micro_batch.masking)
        assert batch.output_positions is not None
        compute_logits = self._compute_sparse_logits if self.has_sparse_head else self._compute_dense_logits
        with self.device.autocast():
            logits = compute_logits(
                self._add_special_tokens(batch.input_ids), batch.output_positions + len(self.prefix)
            )
        losses = F.cross_entropy(logits.flatten(0, 1).float(), batch.targets.flatten(), reduction="none")
        return losses.view_as(batch.targets)

    def _add_special_tokens(self, tokens: Tensor) -> Tensor:
        return torch.cat([self.prefix.expand(len(tokens), -1), tokens, self.suffix.expand(len(tokens), -1)], dim=1)

    def _compute_dense_logits(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        return self.model(input_ids=input_ids).logits.take_along_dim(positions[..., None], dim=1)

    def _compute_sparse_logits(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        with select_encoder_outputs(self.model, positions):
            return self.model(input_ids=input_ids).logits

    @torch.no_grad()
    def _probe_sparse_head(self) -> bool:
        """Return whether the head treats each position alone, and reads only the encoder's last hidden state."""
        input_ids = self._add_special_tokens(torch.arange(PROBE_LENGTH, 2 * PROBE_LENGTH).to(self.prefix)[None])
        positions = input_ids.new_tensor([[1, PROBE_LENGTH - 2]])
        expected = self._compute_dense_logits(input_ids, positions)
        try:
            torch.testing.assert_close(
                self._compute_sparse_logits(input_ids, positions), expected, rtol=0.01, atol=0.01
            )
        except (AssertionError, AttributeError, RuntimeError):
            logger.info("%s needs logits at every position, which is slower.", type(self.model).__name__)
            return False
        return True
