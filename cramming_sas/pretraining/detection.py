"""The generator and the head of replaced-token detection. Checkpoints store them, and the exported model does not."""

import torch
from torch import Tensor, nn

from ..model import SasConfig, SasForMaskedLM

# The generator has a quarter of the model's width and depth, and at least one head and two layers.
GENERATOR_DIVISOR, GENERATOR_HEAD_SIZE, MIN_GENERATOR_LAYERS = 4, 64, 2
# It is the same for every block and recipe, so that blocks are compared on the same task.
GENERATOR_ARCHITECTURE = {"block": "sas_p", "positions": "rotary", "rotary_base": 100_000.0, "neighbours": 2}


class DetectionModules(nn.Module):
    def __init__(self, config: SasConfig, seed: int) -> None:
        """`config` is the model's. Every rank draws the same weights from `seed`."""
        super().__init__()
        torch.manual_seed(seed + 1)  # `seed` itself would repeat the model's embeddings
        width = config.hidden_size
        head_count = max(width // (GENERATOR_DIVISOR * GENERATOR_HEAD_SIZE), 1)
        generator_config = SasConfig(
            **GENERATOR_ARCHITECTURE,
            vocab_size=config.vocab_size,
            hidden_size=head_count * GENERATOR_HEAD_SIZE,
            intermediate_size=2 * head_count * GENERATOR_HEAD_SIZE,
            num_attention_heads=head_count,
            num_hidden_layers=max(config.num_hidden_layers // GENERATOR_DIVISOR, MIN_GENERATOR_LAYERS),
        )
        self.generator = SasForMaskedLM(generator_config)
        self.head = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, 1))


def sample_tokens(logits: Tensor, draws: Tensor) -> Tensor:
    """Sample from each softmax by inverting its distribution function at `draws`, which are uniform in [0, 1)."""
    cumulative = logits.softmax(-1, dtype=torch.float32).cumsum_(-1)
    thresholds = draws[..., None] * cumulative[..., -1:]
    # The clamp keeps the ids valid if the logits are not finite, so that the step is skipped like any other.
    return torch.searchsorted(cumulative, thresholds, right=True)[..., 0].clamp(max=logits.shape[-1] - 1)
