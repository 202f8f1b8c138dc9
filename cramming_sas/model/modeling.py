"""The module that a saved model's `auto_map` names. transformers copies every module that it imports."""

from .checks import check_block  # noqa: F401
from .encoder import SasModel  # noqa: F401
from .heads import *  # noqa: F403
