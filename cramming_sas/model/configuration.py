"""The fields of `config.json`. The defaults are SAS-P at the paper's size."""

from typing import Any, ClassVar

from transformers import PreTrainedConfig

MODEL_FORMAT_VERSION = 3
# No installed class has this model type, so the Auto classes open such a model only with trust_remote_code=True.
CUSTOM_BLOCK_MODEL_TYPE = "cramming_sas_custom_block"
ENTRY_MODULE = "modeling"
AUTO_CLASS_SUFFIXES = "CausalLM MaskedLM MultipleChoice QuestionAnswering SequenceClassification TokenClassification"
MODEL_CLASSES = {"AutoModel": "SasModel"} | {f"AutoModelFor{s}": f"SasFor{s}" for s in AUTO_CLASS_SUFFIXES.split()}


class SasConfig(PreTrainedConfig):
    model_type = "cramming_sas"
    keys_to_ignore_at_inference: ClassVar[list[str]] = ["cache", "past_key_values"]

    format_version: int = MODEL_FORMAT_VERSION
    block: str = "sas_p"
    vocab_size: int = 32768
    hidden_size: int = 768
    intermediate_size: int = 1536
    num_hidden_layers: int = 16
    num_attention_heads: int = 12
    max_position_embeddings: int = 128
    positions: str = "sinusoidal"
    rotary_base: float = 1000.0
    neighbours: int = 0
    causal: bool = False
    mlp: str = "gated_gelu"
    qk_norm: bool = False
    norm: str = "layer"
    norm_eps: float = 1e-12
    embedding_norm: bool = True
    initializer_range: float = 0.02
    dropout: float = 0.0
    classifier_size: int = 1024
    pooling: str = "first"
    pad_token_id: int | None = None
    tie_word_embeddings: bool = True
    presets: dict[str, str] | None = None  # the block, size and recipe presets of pretraining
    trained_tokens: int | None = None  # recorded by `export`

    # A custom block. See custom_blocks.py.
    block_class: str = ""
    block_code: list[list[Any]] | None = None  # the path and the lines of each file
    block_lineage: list[str] | None = None  # the blocks whose recipe values it inherits
    block_options: dict[str, Any] | None = None  # the block's own; never None after construction
    code_hash: str | None = None

    # Ablations. None selects the block's default.
    mixing: str | None = None
    values: str | None = None
    first_values: str | None = None
    projection: str | None = None
    matrix_alpha: float = 1.0
    matrix_beta: float = 1.0
    train_matrix_gains: bool = True
    alpha_sa: float | None = None
    alpha_ff: float | None = None
    beta_sa: float | None = None
    beta_ff: float | None = None
    train_betas: bool | None = None

    def __post_init__(self, **kwargs: object) -> None:
        if self.format_version > MODEL_FORMAT_VERSION:
            raise ValueError(f"This model has format_version={self.format_version}. Upgrade cramming-sas to open it.")
        self.format_version = MODEL_FORMAT_VERSION  # keys that an older format lacks have taken their defaults
        self.block_options = self.block_options or {}
        if self.causal and self.neighbours:
            raise ValueError(f"neighbours must be 0 when causal=True, got {self.neighbours}.")
        super().__post_init__(**kwargs)

    def to_dict(self) -> dict[str, Any]:
        # save_pretrained alone would list only the class being saved.
        auto_map = {auto_class: f"{ENTRY_MODULE}.{name}" for auto_class, name in MODEL_CLASSES.items()}
        auto_map["AutoConfig"] = "configuration.SasConfig"
        model_type = CUSTOM_BLOCK_MODEL_TYPE if self.block_code else self.model_type
        return super().to_dict() | {"auto_map": auto_map, "model_type": model_type}

    @classmethod
    def get_config_dict(cls, *args: Any, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        values, unused_kwargs = super().get_config_dict(*args, **kwargs)
        is_custom = values.get("model_type") == CUSTOM_BLOCK_MODEL_TYPE
        return values | ({"model_type": cls.model_type} if is_custom else {}), unused_kwargs
