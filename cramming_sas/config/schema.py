"""Every setting, declared once with its type, default, description and bounds.

Validation, `--help` and docs/settings.md derive from these classes. A new setting that affects a result also needs an
entry in storage/migrations.py and, if it affects the corpus, in corpus/cache.py.
"""

import dataclasses
import math
import re
from typing import Any, Literal

from pydantic.dataclasses import dataclass

from ..errors import UserError
from ..storage.documents import flatten_dict
from ..storage.schemas import JsonObject
from .data_schema import DataSettings
from .fields import (
    DATACLASS_CONFIG,
    AutoOrBoolean,
    Betas,
    DistinctList,
    Fraction,
    FractionBelowOne,
    GainValue,
    NonNegative,
    Options,
    Positive,
    Section,
    Seed,
    setting,
)
from .finetuning_schema import GlueSettings, TaskSettings
from .units import parse_amount, parse_token_count

SECTION_NAMES = "model", "data", "train", "glue", "task"
BLOCK_OPTION_PREFIX = "model.block_options."
THIRD_PARTY_BLOCK = "third_party"  # `model.block` when `init` is not a model of this package
MIN_VOCAB_SIZE = 128
MIN_BPE_VOCAB_SIZE = 256 + 5  # the bytes and the special tokens

MatrixKind = Literal["dense", "orthogonal", "identity", "near_identity", "near_orthogonal"]


@dataclass(config=DATACLASS_CONFIG)
class ModelSettings(Section):
    block: str = setting("sas_p", "Block class; set by `block`")
    code_hash: str | None = setting(None, "Hash of a custom block's code; set by `block`")
    block_options: Options = setting({}, "A custom block's own options, each set as `model.block_options.NAME`")
    layers: int = setting(16, "Number of blocks", 1, 1024)
    width: int = setting(768, "Hidden size", 2, 2**15)
    heads: int = setting(12, "Number of attention heads", 1, 1024)
    vocab_size: int = setting(32768, "Size of the vocabulary to train", MIN_VOCAB_SIZE, 2**20)
    positions: Literal["sinusoidal", "rotary"] = setting("sinusoidal", "Position embeddings")
    rotary_base: float = setting(1000.0, "Base of the rotary frequencies", 1, 10**9)
    neighbours: int = setting(0, "Radius of the short convolution before each block; 0 disables it", 0, 32)
    causal: bool = setting(False, "Use causal attention and next-token prediction")
    mlp: Literal["gated_gelu", "swiglu", "relu"] = setting("gated_gelu", "MLP type")
    mlp_width: int | None = setting(None, "Hidden size of the MLP; null: 2 × width, or 4 × for `relu`", 1, 2**18)
    qk_norm: bool = setting(False, "Apply RMSNorm to each head's queries and keys")
    norm: Literal["layer", "rms"] = setting("layer", "LayerNorm or RMSNorm")
    norm_eps: Positive = setting(1e-12, "Epsilon of the norms")
    embedding_norm: bool = setting(True, "Normalize the embeddings")
    mixing: Literal["plain", "uncentred", "shaped"] | None = setting(None, "Attention matrix; null: the block's own")
    values: MatrixKind | None = setting(None, "Value matrix; null: the block's own")
    first_values: MatrixKind | None = setting(None, "Value matrix of the first layer; null: the block's own")
    projection: MatrixKind | None = setting(None, "Output projection; null: the block's own")
    matrix_alpha: GainValue = setting(1.0, "Initial gain on the fixed part of a `near_*` matrix")
    matrix_beta: GainValue = setting(1.0, "Initial gain on the trained part of a `near_*` matrix")
    train_matrix_gains: bool = setting(True, "Train the two gains of a `near_*` matrix")
    alpha_sa: GainValue | None = setting(None, "Fixed gain on the attention skip connection; null: 1")
    alpha_ff: GainValue | None = setting(None, "Fixed gain on the MLP skip connection; null: 1")
    beta_sa: GainValue | None = setting(None, "Initial gain on the attention branch; null: 1")
    beta_ff: GainValue | None = setting(None, "Initial gain on the MLP branch; null: the block's own")
    train_betas: bool | None = setting(None, "Train the two branch gains; null: only in skipless blocks")

    @property
    def is_third_party(self) -> bool:
        return self.block == THIRD_PARTY_BLOCK

    def validate(self) -> None:
        if self.is_third_party:
            return
        if self.width % self.heads:
            remedy = f"model.heads={math.gcd(self.width, self.heads)} would"
            raise UserError(f"model.heads={self.heads} does not divide model.width={self.width}; {remedy}.")
        if self.causal and self.neighbours:
            raise UserError(f"model.neighbours must be 0 when model.causal=true, got {self.neighbours}.")
        if self.positions == "rotary" and (head_size := self.width // self.heads) % 2:
            raise UserError(f"model.width / model.heads must be even when model.positions=rotary, got {head_size}.")
        if self.width % 2:
            raise UserError(f"model.width must be even when model.positions={self.positions}, got {self.width}.")


# The config.json key of each model setting.
MODEL_CONFIG_KEYS = {field.name: field.name for field in dataclasses.fields(ModelSettings)} | {
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "mlp_width": "intermediate_size",
}
# A gated MLP has three matrices where a ReLU MLP has two.
MLP_EXPANSION_FACTORS = {"gated_gelu": 2, "swiglu": 2, "relu": 4}


def get_config_values(model: ModelSettings) -> JsonObject:
    """Return the model settings by config.json key."""
    values = dataclasses.asdict(model) | {
        "mlp_width": model.mlp_width or MLP_EXPANSION_FACTORS[model.mlp] * model.width
    }
    return {MODEL_CONFIG_KEYS[name]: value for name, value in values.items()}


@dataclass(config=DATACLASS_CONFIG)
class TrainSettings(Section):
    lr: Positive = setting(1e-3, "Peak learning rate")
    lr_start: Fraction = setting(0.25, "Initial learning rate, as a fraction of the peak")
    lr_peak_at: FractionBelowOne = setting(0.75, "Fraction of the budget at which the warmup ends")
    lr_hold: Fraction = setting(0.0, "Fraction of the budget spent at the peak learning rate")
    muon_factor: NonNegative = setting(0.0, "Muon's learning rate as a multiple of `train.lr`; 0 disables Muon")
    muon_iterations: int = setting(5, "Newton-Schulz iterations in each step of Muon", 1, 20)
    betas: Betas = setting([0.9, 0.98], "AdamW betas")
    eps: Positive = setting(1e-12, "AdamW epsilon")
    weight_decay: NonNegative = setting(0.1, "Weight decay, applied to matrices only")
    clip: Positive = setting(0.5, "Maximum gradient norm")
    mask_rate: float = setting(0.25, "Fraction of each sequence to predict", 0.01, 1)
    detection_weight: NonNegative = setting(0.0, "Weight of the replaced-token detection loss; 0 disables it")
    batch_size: int = setting(8192, "Final batch size in sequences", 1, 2**20)
    batch_step: int = setting(64, "Initial batch size, and the increment of the batch ramp", 1, 2**20)
    batch_full_at: Fraction = setting(0.6, "Fraction of the budget at which the batch ramp ends")

    def validate(self) -> None:
        if (decay_start := self.lr_peak_at + self.lr_hold) >= 1:
            raise UserError(f"train.lr_peak_at + train.lr_hold must be below 1 to allow a decay, got {decay_start:g}.")


@dataclass(config=DATACLASS_CONFIG)
class Settings(Section):
    block: str = setting("sas_p", "Block preset, preset file, or your class as `FILE.py:CLASS` or `MODULE:CLASS`")
    block_source: str | None = setting(None, "Location of a custom block; set by `block`")
    size: str = setting("base", "Size preset, or a preset file")
    size_source: str | None = setting(None, "Location of a size's preset file; set by `size`")
    recipe: str = setting("paper", "Recipe preset")
    budget: str = setting("24h", "Pretraining time (`24h`, `30m`) or tokens (`5Btok`); `0tok` trains nothing")
    seed: Seed = setting(0, "Seed of the initial weights, the data order and the masks")
    out: str | None = setting(None, "Output directory; `pretrain` defaults to `runs/BLOCK-SIZE-RECIPE-seedN`")
    init: str | None = setting(None, "Finished run, or any masked LM's directory or Hub name, to continue pretraining")
    checkpoint: str | None = setting(None, "Run, checkpoint or model to use; ours supply `size` and `recipe`")
    blocks: DistinctList[str] = setting(["pre_ln", "parallel", "v_skipinit", "sas", "sas_p"], "Blocks to compare")
    seeds: DistinctList[Seed] | None = setting(None, "Pretraining seeds for `compare`; null: `seed`")
    tasks: DistinctList[str] | None = setting(None, "YAML files of `task.*` settings, one for each task; replaces GLUE")
    spread: bool = setting(False, "Give each rank or array job of `compare` whole runs, on one GPU each")
    input_file: str | None = setting(None, "CSV, TSV, JSON Lines or Parquet file for `predict` to label")
    save_every: str = setting("14m", "Checkpoint interval, as a time or a token count")
    backend: Literal["auto", "triton", "torch"] = setting("auto", "Fused kernels or PyTorch modules; auto tests both")
    compile: AutoOrBoolean = setting(
        "auto", "Use torch.compile and CUDA graphs; auto falls back to eager mode if it fails"
    )
    precision: Literal["auto", "bf16", "fp16", "fp32"] = setting("auto", "Autocast precision")
    micro_batch: str = setting("auto", "Sequences per forward pass, or `auto`")
    trackers: list[Literal["tensorboard", "wandb"]] = setting([], "Experiment trackers")
    trust_remote_code: bool = setting(False, "Allow a model to run its own code, such as a custom block")
    format: Literal["safetensors", "onnx"] = setting("safetensors", "Format in which `export` writes the model")
    quantize: Literal["int8"] | None = setting(None, "Type to which `export` quantizes the weights; null: float32")
    push: str | None = setting(None, "Hub repository to which `export` uploads")
    private: bool = setting(True, "Upload only to a private repository")
    model: ModelSettings = dataclasses.field(default_factory=ModelSettings)
    data: DataSettings = dataclasses.field(default_factory=DataSettings)
    train: TrainSettings = dataclasses.field(default_factory=TrainSettings)
    glue: GlueSettings = dataclasses.field(default_factory=GlueSettings)
    task: TaskSettings = dataclasses.field(default_factory=TaskSettings)

    def validate(self) -> None:
        for name in SECTION_NAMES:
            getattr(self, name).validate()
        if self.data.vocabulary == "bpe" and (self.data.ascii or self.model.vocab_size < MIN_BPE_VOCAB_SIZE):
            raise UserError(
                f"data.vocabulary=bpe requires data.ascii=false and model.vocab_size >= {MIN_BPE_VOCAB_SIZE}."
            )
        if self.model.causal and (weight := self.train.detection_weight):
            raise UserError(f"train.detection_weight must be 0 when model.causal=true, got {weight:g}.")
        parse_amount(self.budget, "budget")
        parse_amount(self.save_every, "save_every")
        if self.data.tokens is not None:
            parse_token_count(self.data.tokens, "data.tokens")
        if not re.fullmatch(r"auto|[1-9]\d{0,5}", self.micro_batch):
            raise UserError(f"micro_batch={self.micro_batch} must be auto or a positive number of sequences.")


def flatten_settings(settings: Any) -> JsonObject:
    """Map each dotted key of `settings`, or of one section, to its value."""
    return flatten_dict(dataclasses.asdict(settings))
