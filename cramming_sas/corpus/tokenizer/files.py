"""Loading an existing tokenizer, and saving one for `AutoTokenizer`."""

import json
import re
import tempfile
import unicodedata
from pathlib import Path

import fsspec
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from ...config.data_schema import DataSettings
from ...errors import UserError
from ...formats.streams import SourceFile
from ...storage.files import write_text_atomically
from ...storage.hub import is_hub_name, translate_hub_errors
from ..sources import get_source_names
from .training import SPECIAL_TOKENS, Vocabulary
from .word_cache import is_plain_byte_level

TOKENIZER_HINT = (
    "Pass a tokenizer.json, a vocab.txt, a vocab.json beside its merges.txt, their directory or a Hub model."
)
TRANSFORMERS_FILES = ("tokenizer.json", "tokenizer_config.json", "config.json")
BPE_FILES = ("vocab.json", "merges.txt")
ROBERTA_TOKENS = {"cls": "<s>", "sep": "</s>"}


def load_vocabulary(data: DataSettings, files: list[SourceFile]) -> Vocabulary:
    """Load `data.tokenizer`, or the tokenizer in the first source's `data.tokenizer_folder`."""
    source = get_source_names(data)[0]
    name = data.tokenizer or f"{source}/{data.tokenizer_folder}"
    with translate_hub_errors("data.tokenizer", name, TOKENIZER_HINT):
        if data.tokenizer or not is_hub_name(source):
            return _load_tokenizer(name, data.lowercase)
        repository = "/".join(files[0].url.split("/")[:5])  # hf://datasets/owner/name@commit
        with tempfile.TemporaryDirectory() as download_directory:
            hub = fsspec.filesystem("hf")
            for path in hub.ls(f"{repository}/{data.tokenizer_folder}", detail=False):
                Path(download_directory, Path(path).name).write_bytes(hub.cat_file(path))
            return _load_tokenizer(download_directory, data.lowercase)


def _load_tokenizer(name: str, lowercase: bool | None) -> Vocabulary:
    path = Path(name).expanduser()
    declared = {}
    if path.is_dir() and not any((path / file).exists() for file in TRANSFORMERS_FILES):
        path = next((path / file for file in ("vocab.txt", *BPE_FILES) if (path / file).exists()), path)
    if path.is_file() and path.name in BPE_FILES:
        tokenizer = _load_bpe(path.parent)
    elif path.is_file():
        tokenizer = _load_wordpiece(path, lowercase) if path.suffix == ".txt" else Tokenizer.from_file(str(path))
    elif path.is_dir() or is_hub_name(name):
        from transformers import AutoTokenizer

        loaded = AutoTokenizer.from_pretrained(path if path.is_dir() else name, trust_remote_code=False)
        tokenizer = loaded.backend_tokenizer
        declared = loaded.special_tokens_map
    else:
        raise UserError(f"data.tokenizer={name} is not a file, a directory or a Hub name of the form owner/model.")
    is_uncased = bool(tokenizer.normalizer) and tokenizer.normalizer.normalize_str("A").endswith("a")
    if lowercase not in (None, is_uncased):
        raise UserError(f"data.lowercase={str(lowercase).lower()} contradicts the tokenizer {name}. Leave it unset.")
    special_tokens = {}
    for role, default in SPECIAL_TOKENS.items():
        candidates = [declared.get(f"{role}_token"), default, f"<{role}>", ROBERTA_TOKENS.get(role)]
        if role == "unk":
            candidates.insert(0, getattr(tokenizer.model, "unk_token", None))
        special_tokens[role] = next((s for s in candidates if s and tokenizer.token_to_id(s) is not None), default)
    tokenizer.add_special_tokens(list(special_tokens.values()))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return _add_unknown_token(tokenizer, special_tokens["unk"]), special_tokens


def _load_wordpiece(path: Path, lowercase: bool | None) -> Tokenizer:
    """Normalize as BERT does, but keep case and accents if the vocabulary has them."""
    tokens = [line.rstrip() for line in path.read_text(encoding="utf-8-sig").rstrip().split("\n")]
    if spaced := next((number for number, token in enumerate(tokens, start=1) if re.search("[ \t]", token)), None):
        raise UserError(f"{path}, line {spaced} has several fields, and a vocab.txt has one token. {TOKENIZER_HINT}")
    ids = {token: number for number, token in enumerate(tokens)}
    if len(ids) < len(tokens):
        token = next(token for number, token in enumerate(tokens) if ids[token] != number)
        raise UserError(f"{path}, line {ids[token] + 1}: {token!r} occurs twice. Give each line its own token.")
    text = "".join(token for token in tokens if not re.fullmatch(r"\[.+\]|<.+>", token))
    is_cased = text != text.lower() if lowercase is None else not lowercase
    has_accents = any(unicodedata.category(character) == "Mn" for character in set(unicodedata.normalize("NFD", text)))
    unknown = "<unk>" if "<unk>" in tokens else SPECIAL_TOKENS["unk"]
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token=unknown))
    tokenizer.normalizer = normalizers.BertNormalizer(
        lowercase=not is_cased, strip_accents=not (is_cased or has_accents)
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def _load_bpe(directory: Path) -> Tokenizer:
    if missing := [name for name in BPE_FILES if not (directory / name).exists()]:
        raise UserError(f"{directory} lacks {missing[0]}. A BPE tokenizer needs both vocab.json and merges.txt.")
    tokenizer = Tokenizer(models.BPE.from_file(*(str(directory / name) for name in BPE_FILES)))
    if tokenizer.token_to_id("Ġ") is None:
        raise UserError(f"{directory} is not a byte-level BPE: vocab.json lacks 'Ġ'. Pass its tokenizer.json.")
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _add_unknown_token(tokenizer: Tokenizer, token: str) -> Tokenizer:
    """Without it in the model's own vocabulary, an unseen character raises an error or is deleted."""
    config = json.loads(tokenizer.to_str())
    model = config["model"]
    if "unk_token" not in model or model["unk_token"] in model["vocab"]:
        return tokenizer
    if model.get("byte_fallback") or set(pre_tokenizers.ByteLevel.alphabet()) <= set(model["vocab"]):
        return tokenizer
    # Every added token moves into the model, because loading numbers those outside it after the model's last id.
    model["vocab"] |= {added["content"]: added["id"] for added in config["added_tokens"]}
    model["unk_token"] = token
    return Tokenizer.from_str(json.dumps(config))


def save_vocabulary(vocabulary: Vocabulary, directory: Path, max_length: int) -> None:
    """Save for `AutoTokenizer`, replacing any post-processor with `[CLS] a [SEP] b [SEP]`."""
    tokenizer, special_tokens = vocabulary
    cls = special_tokens["cls"]
    sep = special_tokens["sep"]
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[cls, "$A", sep],
        pair=[cls, "$A", sep, "$B", sep],
        special_tokens=[(token, tokenizer.token_to_id(token)) for token in {cls, sep}],
    )
    directory.mkdir()
    tokenizer.save(str(directory / "tokenizer.json"))
    # Written directly, because importing transformers takes seconds.
    config: dict[str, object] = {f"{role}_token": token for role, token in special_tokens.items()}
    config |= {"tokenizer_class": "TokenizersBackend", "model_input_names": ["input_ids", "attention_mask"]}
    config |= {"model_max_length": max_length}
    (directory / "tokenizer_config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")


def adapt_tokenizer_to_clients(directory: Path, max_length: int) -> None:
    """Give a model's copy of a corpus's tokenizer what transformers' clients assume. The ids of plain text stay."""
    config_path = directory / "tokenizer_config.json"
    tokenizer_path = directory / "tokenizer.json"
    config = json.loads(config_path.read_bytes())
    tokenizer = json.loads(tokenizer_path.read_bytes())
    config["model_max_length"] = max_length  # `truncation=True` uses it
    if config.get("tokenizer_class") == "TokenizersBackend" and _is_gpt2_style(tokenizer):
        # Only this class applies `add_prefix_space=True`, which `is_split_into_words` needs.
        config |= {"tokenizer_class": "GPT2Tokenizer", "bos_token": None, "eos_token": None}
    for token in tokenizer["added_tokens"]:
        # In pretraining the mask replaces a token together with its leading space.
        token["lstrip"] |= token["content"] == config["mask_token"] and tokenizer["model"]["type"] != "WordPiece"
    write_text_atomically(config_path, json.dumps(config, indent=2))
    write_text_atomically(tokenizer_path, json.dumps(tokenizer, ensure_ascii=False))


def _is_gpt2_style(config: dict) -> bool:
    """Return whether `GPT2Tokenizer`, which keeps only the vocabulary and the merges, gives the same tokens."""
    model = config["model"]
    options = "dropout", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback", "ignore_merges"
    return is_plain_byte_level(config) and model["type"] == "BPE" and not any(map(model.get, options))
