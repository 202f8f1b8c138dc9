"""The models, as transformers classes. Importing this package registers them with the Auto classes.

Its other modules need only torch and transformers, and they are copied into every saved model.
"""

import transformers

from . import modeling
from .attention import Attention, AttentionSpec, ShapedAttention, SoftmaxAttention, UncenteredAttention
from .blocks import Block, Parallel, PostLn, PreLn, Sas, SasP, SasPNoNorm, VSkipInit
from .checks import check_block
from .configuration import MODEL_CLASSES, SasConfig
from .context import AttentionContext
from .convolution import ShortConvolution
from .encoder import SasModel
from .heads import (
    LanguageModel,
    SasForCausalLM,
    SasForMaskedLM,
    SasForMultipleChoice,
    SasForQuestionAnswering,
    SasForSequenceClassification,
    SasForTokenClassification,
)
from .layers import Dense, Gain, Mlp, make_gain, make_matrix, make_norm

transformers.AutoConfig.register(SasConfig.model_type, SasConfig)
SasConfig.register_for_auto_class()
for _auto_class, _class_name in MODEL_CLASSES.items():
    _model_class = getattr(modeling, _class_name)
    getattr(transformers, _auto_class).register(SasConfig, _model_class)
    _model_class.register_for_auto_class(_auto_class)

__all__ = [
    "Attention",
    "AttentionContext",
    "AttentionSpec",
    "Block",
    "Dense",
    "Gain",
    "LanguageModel",
    "Mlp",
    "Parallel",
    "PostLn",
    "PreLn",
    "Sas",
    "SasConfig",
    "SasForCausalLM",
    "SasForMaskedLM",
    "SasForMultipleChoice",
    "SasForQuestionAnswering",
    "SasForSequenceClassification",
    "SasForTokenClassification",
    "SasModel",
    "SasP",
    "SasPNoNorm",
    "ShapedAttention",
    "ShortConvolution",
    "SoftmaxAttention",
    "UncenteredAttention",
    "VSkipInit",
    "check_block",
    "make_gain",
    "make_matrix",
    "make_norm",
]
