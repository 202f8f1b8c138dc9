"""The settings that an existing model supplies, through `init=` or `checkpoint=`."""

from ..errors import UserError
from ..storage.documents import flatten_dict
from ..storage.init_models import InitModel, resolve_init
from ..storage.migrations import migrate_model_config
from ..storage.model_sources import read_model_config, resolve_model
from ..storage.schemas import JsonObject
from .blocks import BlockPreset, is_block_source
from .presets import PRESET_SEQUENCE_LENGTH, check_preset_name, list_presets, load_preset
from .reference import describe_schema
from .schema import MIN_VOCAB_SIZE, MLP_EXPANSION_FACTORS, MODEL_CONFIG_KEYS, THIRD_PARTY_BLOCK

ADAPTATION_RECIPE = "adapt"
# The config.json keys under which the architectures in transformers store their shape.
THIRD_PARTY_CONFIG_KEYS = {
    "model.layers": ("num_hidden_layers", "n_layers", "encoder_layers"),
    "model.width": ("hidden_size", "dim", "emb_dim", "d_model"),
    "model.heads": ("num_attention_heads", "n_heads", "n_head", "encoder_attention_heads"),
    "model.mlp_width": ("intermediate_size", "hidden_dim", "d_inner", "encoder_ffn_dim"),
    "model.vocab_size": ("vocab_size",),
}
SPECIAL_TOKENS_PER_SEQUENCE = 2


def read_init_settings(init: str) -> tuple[JsonObject, BlockPreset]:
    """The model in `init` supplies its architecture, its tokenizer and the presets that it was trained with."""
    model = resolve_init(init)
    values, block = _read_third_party_settings(model) if model.is_third_party else _read_own_settings(model, init)
    return values | {"block": block.lineage[-1], "data.tokenizer": model.location, "data.tokenizer_folder": ""}, block


def _read_own_settings(model: InitModel, init: str) -> tuple[JsonObject, BlockPreset]:
    config = migrate_model_config(model.config)
    values = flatten_dict({"model": {name: config[key] for name, key in MODEL_CONFIG_KEYS.items() if key in config}})
    if config["intermediate_size"] == MLP_EXPANSION_FACTORS[config["mlp"]] * config["hidden_size"]:
        values["model.mlp_width"] = None
    presets = config.get("presets") or {}
    # A model's config never selects code: a custom block runs only if the user names it or trusts the model.
    if is_block_source(name := str(presets.get("block", config["block"]))):
        raise UserError(f"init={init} has an invalid block name in its config.json: {name}.")
    lineage = config.get("block_lineage") or [config["block"], name]
    block_values = {"model.block": config["block"], "model.code_hash": config["code_hash"]}
    return _select_built_in_presets(presets) | values, BlockPreset(lineage, None, block_values, {})


def _read_third_party_settings(model: InitModel) -> tuple[JsonObject, BlockPreset]:
    """The block is named after `model_type`. Only the shape is recorded: other `model.*` keep their defaults."""
    config = model.config
    check_preset_name("block", config["model_type"], config["model_type"])
    values = {key: info.default for key, info in describe_schema().items() if key.startswith("model.")}
    values = flatten_dict(values) | {"model.block": THIRD_PARTY_BLOCK, "recipe": ADAPTATION_RECIPE}
    for setting, keys in THIRD_PARTY_CONFIG_KEYS.items():
        values[setting] = next((config[key] for key in keys if type(config.get(key)) is int), values[setting])
    values["model.vocab_size"] = max(values["model.vocab_size"], MIN_VOCAB_SIZE)  # a protein model's is smaller
    # The other recipes' rates are for new weights, and would erase what the model has learned.
    values |= {"train.lr": load_preset("recipe", ADAPTATION_RECIPE)["train.lr"], "train.muon_factor": 0}
    max_length = (config.get("max_position_embeddings") or 0) - SPECIAL_TOKENS_PER_SEQUENCE
    if 0 < max_length < PRESET_SEQUENCE_LENGTH:
        values["data.row_length"] = max_length
    return values, BlockPreset([config["model_type"]], None, {"model.block": THIRD_PARTY_BLOCK}, {})


def read_checkpoint_settings(checkpoint: str) -> JsonObject:
    """Our models take the `glue.*` values of the size, recipe and sequence length of their pretraining."""
    try:
        config = read_model_config(resolve_model(checkpoint).config_directory)
    except UserError:  # a third-party model, or one that does not exist yet: the command that loads it validates it
        return {}
    values = _select_built_in_presets(config.get("presets") or {})
    length = config.get("max_position_embeddings", 0)
    return values | ({"glue.max_length": length} if length > PRESET_SEQUENCE_LENGTH else {})


def _select_built_in_presets(presets: JsonObject) -> JsonObject:
    """`presets` is from a model's config, which never selects a file. `base_size` is what its size file extended."""
    names = {"size": presets.get("base_size", presets.get("size")), "recipe": presets.get("recipe")}
    return {group: name for group, name in names.items() if name in list_presets(group)}
