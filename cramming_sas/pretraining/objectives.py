"""Which objective the settings select."""

from ..config.schema import Settings
from .detection import ReplacedTokenDetection
from .token_prediction import TokenPrediction


def get_objective_class(settings: Settings) -> type[TokenPrediction]:
    return ReplacedTokenDetection if settings.train.detection_weight else TokenPrediction
