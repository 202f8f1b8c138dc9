"""Replaced-token detection. Checkpoints store its generator and head, and the exported model does not."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..config.flops import GENERATOR_HEAD_SIZE, get_generator_shape
from ..config.schema import Settings
from ..model import LanguageModel, SasConfig, SasForMaskedLM
from ..model.context import AttentionContext
from ..runtime.setup import Runtime
from .backends import build_backend
from .masking import TrainingBatch, draw_uniform, mask_tokens
from .token_prediction import Losses, MicroBatch, TokenPrediction

# The generator is the same for every block and recipe, so that blocks are compared on the same task.
GENERATOR_ARCHITECTURE = {"block": "sas_p", "positions": "rotary", "rotary_base": 100_000.0, "neighbours": 2}


class DetectionModules(nn.Module):
    def __init__(self, config: SasConfig, seed: int) -> None:
        """`config` is the model's. Every rank draws the same weights from `seed`."""
        super().__init__()
        torch.manual_seed(seed + 1)  # `seed` itself would repeat the model's embeddings
        width = config.hidden_size
        layer_count, generator_width = get_generator_shape(config.num_hidden_layers, width)
        generator_config = SasConfig(
            **GENERATOR_ARCHITECTURE,
            vocab_size=config.vocab_size,
            hidden_size=generator_width,
            intermediate_size=2 * generator_width,
            num_attention_heads=generator_width // GENERATOR_HEAD_SIZE,
            num_hidden_layers=layer_count,
        )
        self.generator = SasForMaskedLM(generator_config)
        self.head = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, 1))


class ReplacedTokenDetection(TokenPrediction):
    """Masked-token prediction in which every other predicted position shows a sample from a generator.

    The model also classifies each token other than [MASK] as original or replaced, as in ELECTRA.
    """

    def __init__(self, model: LanguageModel, settings: Settings, backend_name: str, runtime: Runtime) -> None:
        super().__init__(model, settings, backend_name, runtime)
        self.modules["detection"] = detection = DetectionModules(model.config, settings.seed).to(model.device)
        self.generator = build_backend(backend_name, detection.generator, runtime)
        self.backends.append(self.generator)
        self.head = detection.head
        self.weight = settings.train.detection_weight
        self.samples_uniformly = False

    def remove_discontinuities(self) -> None:
        self.samples_uniformly = True

    def compute_losses(self, micro_batch: MicroBatch) -> Losses:
        batch = mask_tokens(micro_batch.tokens, micro_batch.first_index, *micro_batch.masking)
        input_ids, generator_losses = self._replace_tokens(batch, micro_batch)
        hidden = self.backend.compute_hidden_states(input_ids)
        predicted = AttentionContext(output_positions=batch.output_positions).select_outputs(hidden)
        token_losses = self.backend.predict_tokens(predicted, batch.targets).losses.mean(1)
        detection_losses = self._compute_detection_losses(hidden, input_ids, micro_batch)
        return Losses(token_losses + generator_losses + self.weight * detection_losses, token_losses)

    def _replace_tokens(self, batch: TrainingBatch, micro_batch: MicroBatch) -> tuple[Tensor, Tensor]:
        """Return the input with the generator's samples at every other predicted position, and its losses there."""
        assert batch.output_positions is not None
        positions = batch.output_positions[:, ::2].contiguous()
        hidden = self.generator.compute_hidden_states(batch.input_ids, positions)
        losses, logits = self.generator.predict_tokens(hidden, batch.targets[:, ::2].contiguous())
        draws = draw_uniform(micro_batch.tokens, micro_batch.first_index, micro_batch.masking.seed).gather(1, positions)
        samples = sample_tokens(0 * logits if self.samples_uniformly else logits, draws)
        return batch.input_ids.scatter(1, positions, samples), losses.mean(1)

    def _compute_detection_losses(self, hidden: Tensor, input_ids: Tensor, micro_batch: MicroBatch) -> Tensor:
        with self.backend.device.autocast():
            logits = self.head(hidden)[..., 0].float()
        is_replaced = input_ids != micro_batch.tokens
        is_visible = input_ids != micro_batch.masking.mask_token_id
        losses = F.binary_cross_entropy_with_logits(logits, is_replaced.float(), reduction="none")
        return (losses * is_visible).sum(1) / is_visible.sum(1).clamp(min=1)


def sample_tokens(logits: Tensor, draws: Tensor) -> Tensor:
    """Sample from each softmax by inverting its distribution function at `draws`, which are uniform in [0, 1)."""
    cumulative = logits.softmax(-1, dtype=torch.float32).cumsum_(-1)
    thresholds = draws[..., None] * cumulative[..., -1:]
    # The clamp keeps the ids valid if the logits are not finite, so that the step is skipped like any other.
    return torch.searchsorted(cumulative, thresholds, right=True)[..., 0].clamp(max=logits.shape[-1] - 1)
