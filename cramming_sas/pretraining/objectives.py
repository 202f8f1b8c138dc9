"""Which objective the settings select."""

from ..config.schema import Settings
from .adaptation import Adaptation
from .detection import ReplacedTokenDetection
from .token_prediction import TokenPrediction


def get_objective_class(settings: Settings) -> type[TokenPrediction]:
    if settings.model.is_third_party:
        return Adaptation
    return ReplacedTokenDetection if settings.train.detection_weight else TokenPrediction
