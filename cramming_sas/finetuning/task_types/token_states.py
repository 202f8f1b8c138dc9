"""The encoder without a head. It is no `task.type`: `export` uses it for a model that has no task."""

from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.nn import functional as F
from transformers import PreTrainedModel

from ..loading import ModelLoader
from .base import TaskType

if TYPE_CHECKING:
    from ..inference import ModelInputs


class EncoderStatesType(TaskType):
    """What the types that read the encoder's own states share."""

    auto_class = "AutoModel"
    pipeline_tag = "feature-extraction"
    agreement_measure = "mean cosine"

    def load_model(self, loader: ModelLoader, config: Any) -> tuple[PreTrainedModel, set[str]]:
        """The loader has checked every weight but the pooler's, which is unused."""
        return loader.load_model(config, self.auto_class)[0], set()

    def measure_agreement(self, expected: Tensor, actual: Tensor) -> float:
        return float(F.cosine_similarity(expected, actual).mean())


class TokenStates(EncoderStatesType):
    name = "token_states"
    output_name = "last_hidden_state"
    has_token_outputs = True

    def compute_outputs(self, model: PreTrainedModel, inputs: "ModelInputs") -> Tensor:
        return model(**inputs).last_hidden_state
