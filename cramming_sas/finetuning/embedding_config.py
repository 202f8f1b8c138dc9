"""How a model's token states become a vector, and the files in which sentence-transformers stores that."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import UserError
from .loading import ModelLoader, translate_load_errors

MODULES_FILE = "modules.json"
TRANSFORMER_FILE = "sentence_bert_config.json"
MODEL_FILE = "config_sentence_transformers.json"
POOLING_DIRECTORY = "1_Pooling"
# Each mode, and its flag in the layout that every version of sentence-transformers reads.
POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "mean": "pooling_mode_mean_tokens",
    "max": "pooling_mode_max_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


class EmbeddingConfig(NamedTuple):
    """The defaults are those of sentence-transformers for a model that has none of its files."""

    pooling: str = "mean"
    normalize: bool = False
    similarity: str = "cosine"
    max_length: int | None = None
    default_prompt: str = ""
    query_prompt: str = ""
    document_prompt: str = ""


def pool_states(states: Tensor, attention_mask: Tensor, pooling: str) -> Tensor:
    """`states` are [sequences, length, width], padded on the right. Those of the padding may hold any value."""
    is_padding = (attention_mask == 0)[..., None]
    if pooling == "cls":
        return states[:, 0]
    if pooling == "max":
        return states.masked_fill(is_padding, -torch.inf).amax(1)
    lengths = attention_mask.sum(1, keepdim=True)
    if pooling == "lasttoken":
        return states.gather(1, (lengths - 1)[..., None].expand(-1, 1, states.shape[2]))[:, 0]
    return states.masked_fill(is_padding, 0).sum(1) / lengths


def read_embedding_config(loader: ModelLoader) -> EmbeddingConfig | None:
    """Return None for a model without sentence-transformers' files. Reject one whose vectors would differ here."""

    def read_json(name: str) -> Any:
        return json.loads(path.read_bytes()) if (path := loader.find_file(name)) else {}

    def reject_feature(feature: str) -> UserError:
        return UserError(f"checkpoint={loader.name} uses {feature}, which is not supported. Use sentence-transformers.")

    with translate_load_errors(loader.name):
        if not (modules := read_json(MODULES_FILE)):
            return None
        kinds = [module["type"].rpartition(".")[2] for module in modules]
        if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
            raise reject_feature(f"the modules {', '.join(kinds)}")
        pooling = read_json(f"{modules[1]['path']}/config.json")
        transformer = read_json(TRANSFORMER_FILE)
        model = read_json(MODEL_FILE)
    if len(modes := _list_pooling_modes(pooling)) != 1 or modes[0] not in POOLING_FLAGS:
        raise reject_feature(f"the pooling {' and '.join(modes) or 'of a missing file'}")
    if (similarity := model.get("similarity_fn_name") or "cosine") not in ("cosine", "dot"):
        raise reject_feature(f"similarity_fn_name={similarity}")
    if transformer.get("do_lower_case"):
        tokenizer = loader.load_tokenizer()
        if tokenizer.tokenize("A") != tokenizer.tokenize("a"):
            raise reject_feature("do_lower_case with a cased tokenizer")
    prompts = {name: prompt for name, prompt in (model.get("prompts") or {}).items() if prompt}
    if prompts and not pooling.get("include_prompt", True):
        raise reject_feature("include_prompt=false")
    default_prompt = prompts.get(model.get("default_prompt_name"), "")
    return EmbeddingConfig(
        pooling=modes[0],
        normalize="Normalize" in kinds,
        similarity=similarity,
        max_length=transformer.get("max_seq_length") or loader.load_tokenizer().model_max_length,
        default_prompt=default_prompt,
        query_prompt=prompts.get("query", default_prompt),
        document_prompt=next((prompts[n] for n in ("document", "passage", "corpus") if n in prompts), default_prompt),
    )


def _list_pooling_modes(stored: dict[str, Any]) -> list[str]:
    if modes := stored.get("pooling_mode"):
        return [modes] if isinstance(modes, str) else modes
    names = {flag: mode for mode, flag in POOLING_FLAGS.items()}
    return [names.get(key, key) for key, value in stored.items() if key.startswith("pooling_mode_") and value]


def write_embedding_config(config: EmbeddingConfig, width: int, directory: Path) -> None:
    module_paths = {"Transformer": "", "Pooling": POOLING_DIRECTORY}
    if config.normalize:
        module_paths["Normalize"] = "2_Normalize"
    prompts = {"query": config.query_prompt, "document": config.document_prompt, "default": config.default_prompt}
    documents = {
        MODULES_FILE: [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (kind, path) in enumerate(module_paths.items())
        ],
        f"{POOLING_DIRECTORY}/config.json": {"word_embedding_dimension": width}
        | {flag: mode == config.pooling for mode, flag in POOLING_FLAGS.items()},
        TRANSFORMER_FILE: {"max_seq_length": config.max_length, "do_lower_case": False},
        MODEL_FILE: {
            "similarity_fn_name": config.similarity,
            "prompts": {name: prompt for name, prompt in prompts.items() if prompt},
            "default_prompt_name": "default" if config.default_prompt else None,
        },
    }
    (directory / POOLING_DIRECTORY).mkdir()
    for name, document in documents.items():
        (directory / name).write_text(json.dumps(document, indent=2) + "\n")
