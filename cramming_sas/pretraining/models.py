"""Building a language model from settings, and loading and saving model directories."""

import json
import shutil
from pathlib import Path

import torch
from safetensors import SafetensorError
from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import logging as transformers_logging

from ..config.blocks import resolve_block
from ..config.resolution import read_size_file
from ..config.schema import MODEL_CONFIG_KEYS, Settings, get_config_values
from ..corpus.cache import compute_cached_sha256
from ..corpus.dataset import Corpus
from ..corpus.tokenizer.files import adapt_tokenizer_to_clients
from ..errors import UserError, make_unknown_name_error, summarize_error
from ..model import LanguageModel, SasConfig, SasForCausalLM, SasForMaskedLM
from ..model.blocks import Block
from ..runtime.custom_code import find_loaded_code, load_custom_block
from ..storage.files import compute_fingerprint, write_atomically
from ..storage.hub import is_hub_name
from ..storage.init_models import read_any_model_config, resolve_init
from ..storage.migrations import migrate_model_config
from ..storage.model_sources import MODEL_TYPES, read_model_config
from ..storage.schemas import JsonObject
from . import third_party
from .block_checks import check_configured_block, make_block_error

TOKENIZER_FILE_PATTERNS = "token*", "vocab*", "merges.txt", "*.model", "*_tokens*.json"


def build_model(settings: Settings, vocab_size: int, special_ids: dict[str, int] | None = None) -> LanguageModel:
    """Initialize the weights from `settings.seed`."""
    model = settings.model
    if model.is_third_party:
        return third_party.build_model(settings)
    ids = special_ids or {}
    if not model.code_hash and model.block not in Block.registry:
        raise make_unknown_name_error("model.block", model.block, Block.registry)
    presets = {"block": settings.block, "size": settings.size, "recipe": settings.recipe}
    if size_file := read_size_file({"size": settings.size_source}):
        presets["base_size"] = str(size_file.base)
    config = SasConfig(
        **get_config_values(model) | {"vocab_size": vocab_size},
        **_get_custom_block_values(settings),
        max_position_embeddings=settings.data.row_length,
        pooling=settings.glue.pooling,
        pad_token_id=ids.get("pad"),
        eos_token_id=ids.get("sep"),
        presets=presets,
    )
    torch.manual_seed(settings.seed)
    try:
        language_model = get_model_class(config)(config)
    except Exception as error:  # a custom block's code can raise anything
        if config.block_code:
            raise make_block_error(config, error) from error
        raise
    for skip in "alpha_sa", "alpha_ff":
        if getattr(model, skip) is not None and not hasattr(language_model.encoder.blocks[0], skip):
            raise UserError(f"block={settings.block} has no skip connection for model.{skip}. Use block=pre_ln.")
    return language_model


def _get_custom_block_values(settings: Settings) -> JsonObject:
    """Return the config fields with which a saved model carries its custom block."""
    values: JsonObject = {}
    if settings.block_source:
        values["block_lineage"] = resolve_block(settings.block_source).lineage
    elif settings.init:
        config = SasConfig.from_pretrained(resolve_init(settings.init).location)
        load_custom_block(config, settings.trust_remote_code)
        values["block_lineage"] = config.block_lineage
    if settings.model.code_hash and (loaded := find_loaded_code(settings.model.code_hash)):
        class_name, code = loaded
        values |= {"block_class": class_name, "block_code": [list(file) for file in code.items()]}
    return values


def validate_model(settings: Settings, is_new_run: bool) -> None:
    """Raise the errors of building the model and, unless the run has already started, those of its block's checks."""
    with torch.device("meta"):
        model = build_model(settings, settings.model.vocab_size)
    if settings.model.is_third_party:
        return third_party.validate_model(settings, model)
    if settings.init:
        _validate_init_model(settings)
    if is_new_run:
        check_configured_block(model.config)


def create_initial_model(settings: Settings, corpus: Corpus) -> LanguageModel:
    """Return the model from which a run starts."""
    if settings.init and not has_same_vocabulary(resolve_init(settings.init).location, settings, corpus):
        raise UserError(f"{corpus.directory} and init={settings.init} differ in vocabulary. Pass the source text.")
    if settings.model.is_third_party:
        return third_party.load_model(resolve_init(str(settings.init)).location, "init", settings.trust_remote_code)
    model = build_model(settings, corpus.vocab_size, corpus.special_ids)
    if settings.init:
        model.load_state_dict(load_model(_validate_init_model(settings)).state_dict())
    return model


def compute_init_fingerprint(init: str) -> str:
    """Identify a local model by its weights, and a third-party model on the Hub by its name."""
    location = resolve_init(init).location
    if is_hub_name(location):
        return compute_fingerprint(location)
    paths = sorted(Path(location).glob("model*.safetensors")) or sorted(Path(location).glob("pytorch_model*.bin"))
    checksums = list(map(compute_cached_sha256, paths))
    return checksums[0][:16] if len(checksums) == 1 else compute_fingerprint(checksums)


def get_blocks(model: PreTrainedModel) -> nn.ModuleList:
    """A third-party model's are its largest list of modules."""
    if isinstance(model, LanguageModel):
        return model.encoder.blocks
    lists = (module for module in model.modules() if isinstance(module, nn.ModuleList))
    return max(lists, key=lambda each: sum(map(torch.numel, each.parameters())), default=nn.ModuleList())


def get_model_class(config: SasConfig) -> type[LanguageModel]:
    return SasForCausalLM if config.causal else SasForMaskedLM


def load_model(directory: Path, trust_remote_code: bool = False) -> LanguageModel:
    if read_any_model_config(directory)["model_type"] not in MODEL_TYPES:
        return third_party.load_model(str(directory), "checkpoint", trust_remote_code)
    transformers_logging.disable_progress_bar()
    try:
        config = SasConfig.from_pretrained(directory, dropout=0.0)
        load_custom_block(config, trust_remote_code)
        options = {"dtype": torch.float32, "use_safetensors": True, "output_loading_info": True}
        model, loading_info = get_model_class(config).from_pretrained(directory, config=config, **options)
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise UserError(f"Cannot load the model in {directory}: {summarize_error(error)}") from None
    if missing_keys := sorted(loading_info["missing_keys"]):
        raise UserError(f"{directory} lacks {len(missing_keys)} weight(s), such as {missing_keys[0]}. Export it again.")
    return model


def save_model(model: LanguageModel, tokenizer_directory: Path, target: Path) -> None:
    transformers_logging.disable_progress_bar()
    _copy_tokenizer(tokenizer_directory, target)
    model.save_pretrained(target)


def _validate_init_model(settings: Settings) -> Path:
    """Check that the settings keep the architecture and tokenizer of the `init` model, and return its directory."""
    directory = Path(resolve_init(str(settings.init)).location)
    config = SasConfig.from_dict(migrate_model_config(read_model_config(directory)))
    values = get_config_values(settings.model)
    for name, key in MODEL_CONFIG_KEYS.items():
        if (value := values[key]) != (stored := getattr(config, key)):
            raise UserError(f"init={settings.init} has model.{name}={stored}, not {value}. Remove that override.")
    if config.presets and settings.block != config.presets["block"]:
        raise UserError(f"init={settings.init} has block={config.presets['block']}. Remove block={settings.block}.")
    if Path(settings.data.tokenizer or "").resolve() != directory.resolve():
        raise UserError(f"init={settings.init} requires its own vocabulary: data.tokenizer must be {directory}.")
    return directory


def get_named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the live parameters and persistent buffers. Unlike in `state_dict`, a tied weight appears once."""
    saved_names = model.state_dict().keys()
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return {name: tensor.detach() for name, tensor in tensors if name in saved_names}


def has_same_vocabulary(location: str | Path, settings: Settings, corpus: Corpus) -> bool:
    """`location` is that of the `init` model or of the run's template."""
    corpus_ids = Tokenizer.from_file(str(corpus.tokenizer_directory / "tokenizer.json")).get_vocab()
    if settings.model.is_third_party:  # the corpus adds any special token that the model lacks, and never uses it
        return bool(third_party.load_tokenizer(settings).get_vocab().items() <= corpus_ids.items())
    return bool(Tokenizer.from_file(str(Path(location, "tokenizer.json"))).get_vocab() == corpus_ids)


def write_template(directory: Path, model: LanguageModel, settings: Settings, corpus: Corpus) -> None:
    """Write the config and the tokenizer that the run's checkpoints and final model get."""
    if not directory.exists():
        with write_atomically(directory) as temporary_directory:
            if settings.model.is_third_party:
                third_party.load_tokenizer(settings).save_pretrained(temporary_directory)
            else:
                _copy_tokenizer(corpus.tokenizer_directory, temporary_directory, model.config.causal)
            model.config.to_json_file(temporary_directory / "config.json")
    if not settings.model.is_third_party:
        adapt_tokenizer_to_clients(directory, corpus.sequence_length)


def _copy_tokenizer(source: Path, target: Path, use_prompt_template: bool = False) -> None:
    target.mkdir(exist_ok=True)
    for path in (path for pattern in TOKENIZER_FILE_PATTERNS for path in source.glob(pattern)):
        shutil.copyfile(path, target / path.name)
    if use_prompt_template:
        # In pretraining [SEP] precedes each document, so a trailing [SEP] would make a decoder start a new one.
        tokenizer = json.loads((target / "tokenizer.json").read_bytes())
        template = tokenizer["post_processor"]
        _, first, separator, second, _ = template["pair"]
        template |= {"single": [separator, first], "pair": [separator, first, separator, second]}
        (target / "tokenizer.json").write_text(json.dumps(tokenizer), encoding="utf-8")
