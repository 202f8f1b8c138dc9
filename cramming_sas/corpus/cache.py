"""The corpus cache: the key of a corpus, its directory, and how much of it the settings ask for."""

import itertools
import json
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from ..config.data_schema import DataSettings
from ..config.schema import Settings
from ..config.units import parse_amount, parse_token_count
from ..formats.options import parse_file_name
from ..formats.streams import SourceFile
from ..storage.documents import CORPUS_MANIFEST
from ..storage.files import compute_fingerprint, compute_sha256, get_cache_directory, write_text_atomically
from ..storage.hub import is_hub_name
from ..storage.schemas import JsonObject
from .dataset import BUCKET_LENGTH, MANIFEST_FILE, VALIDATION_FILE, Corpus
from .earlier_releases import has_new_reading, list_version1_files, restrict_to_version2
from .local_files import find_local_files, select_corpus_files
from .sources import get_source_names, get_weights, has_hub_source, spread_evenly
from .tokenizer.files import BPE_FILES

logger = logging.getLogger(__name__)

# What `prepare` takes from the Hub for a timed budget. It has no training speed to go by.
DEFAULT_HUB_TOKENS = 11 * 10**9
# Hashing less is quicker than storing the result.
MIN_STORED_DIGEST_BYTES = 2**20
MIN_STORED_LISTING_FILES = 100
TIMESTAMP_RESOLUTION_SECONDS = 2  # a file that is newer than this can change again and keep its metadata
# Version 3 changes only the keys of the corpora whose contents differ from version 2's.
KEY_VERSION = 3
READER_SETTINGS = ("column", "format", "column_names", "header_line", "delimiter", "quoting", "sample_by")
# The `data.*` settings in the cache key, each with the value at which it is omitted. These are literals, so that
# neither a new setting nor a changed default alters the key of an existing corpus.
CACHE_KEY_SETTINGS: JsonObject = {
    **dict.fromkeys(["source", "subset", "files", "tokenizer", "weights"], None),
    **dict.fromkeys(["ascii", "filter", "curriculum"], False),
    **dict.fromkeys(["column_names", "header_line", "delimiter", "lowercase"], None),
    **dict.fromkeys(["format", "quoting", "sample_by"], "auto"),
    "column": "text",
    "vocabulary": "wordpiece",
    "tokenizer_folder": "",
    "row_length": 128,
    "filter_cutoff": 0.25,
    "sample_bytes": 50_000_000,
    "validation_rows": 512,
}

_identities = ContextVar[dict[str, list[Any]]]("identities")


def compute_cache_key(settings: Settings, version: int = KEY_VERSION) -> str:
    """Hash everything that determines the corpus's contents. Local files are identified by content, not by path."""
    if directory := find_prepared_source(settings):
        return CORPUS_MANIFEST.read(directory / MANIFEST_FILE)["key"]
    data = settings.data
    names = get_source_names(settings.data)
    inputs = {name: getattr(data, name) for name in CACHE_KEY_SETTINGS}
    inputs |= {"vocab_size": settings.model.vocab_size, "version": min(version, 2)}
    if version > 2 and data.curriculum and data.row_length > BUCKET_LENGTH:
        inputs["curriculum"] = "density"
    if not (data.tokenizer or data.tokenizer_folder) and data.lowercase == (data.vocabulary == "wordpiece"):
        del inputs["lowercase"]
    identities = [name if is_hub_name(name) else _identify_files(name, data, version) for name in names]
    inputs["source"] = identities[0] if len(names) == 1 else identities
    inputs["weights"] = weights if len(weights := get_weights(data)) > 1 else None
    if not data.filter:
        del inputs["filter_cutoff"]
    if not has_hub_source(data):
        del inputs["files"]
    if tokenizer := data.tokenizer or (data.tokenizer_folder and f"{names[0]}/{data.tokenizer_folder}"):
        del inputs["vocab_size"]
        if (path := Path(tokenizer).expanduser()).exists():
            files = sorted(path.iterdir()) if path.is_dir() else [path]
            if path.name in BPE_FILES:
                files = [file for file in map(path.with_name, BPE_FILES) if file.exists()]
            inputs["tokenizer"] = [compute_cached_sha256(f) for f in files if f.suffix in (".json", ".txt", ".model")]
    key = compute_fingerprint({name: value for name, value in inputs.items() if value != CACHE_KEY_SETTINGS.get(name)})
    return _replace_stale_key(settings, key) if version > 2 and has_hub_source(data) else key


def _replace_stale_key(settings: Settings, key: str) -> str:
    """A Hub source's key names no files, so only a cached manifest shows that version 2 read them differently."""
    new_key = compute_fingerprint([key, KEY_VERSION])
    if get_corpus_directory(settings, new_key).exists():
        return new_key
    path = get_corpus_directory(settings, key) / MANIFEST_FILE
    if not path.exists() or "key_version" in (manifest := CORPUS_MANIFEST.read(path)):
        return key
    files = filter(lambda file: file.is_remote, itertools.starmap(SourceFile, manifest["files"]))
    return new_key if any(has_new_reading(file, settings.data) for file in files) else key


@contextmanager
def reuse_file_listings() -> Iterator[None]:
    """List each local source only once inside the block, which must not build a corpus: the files may change."""
    token = _identities.set(_identities.get({}))
    try:
        yield
    finally:
        _identities.reset(token)


def _identify_files(source: str, data: DataSettings, version: int) -> list[Any]:
    identities = _identities.get({})
    key = repr([source, version, data.preset, data.files, *(getattr(data, name) for name in READER_SETTINGS)])
    if key not in identities:
        identities[key] = _hash_files(source, data, version)
    return identities[key]


def _hash_files(source: str, data: DataSettings, version: int) -> list[Any]:
    """Return each file's format and checksum. They are stored until any file's metadata changes."""
    if version == 1:
        return [(suffixes, compute_cached_sha256(path)) for suffixes, path in list_version1_files(source, data)]
    found = find_local_files(source, data)
    found = restrict_to_version2(found) if version == 2 else found
    states = [
        (path, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in found.stats.items()
    ]
    key = compute_fingerprint([states, bool(found.directory), version, [getattr(data, n) for n in READER_SETTINGS]])
    if (cache_path := get_cache_directory() / "digests" / key).exists():
        return json.loads(cache_path.read_bytes())
    start_time = time.time()
    identities = []
    for file in spread_evenly(select_corpus_files(found, data)):
        identity = [parse_file_name(file.url), compute_cached_sha256(Path(file.url))]
        identities.append([*identity, version] if version > 2 and has_new_reading(file, data) else identity)
    is_settled = all(stat.st_ctime < start_time - TIMESTAMP_RESOLUTION_SECONDS for stat in found.stats.values())
    if is_settled and len(states) >= MIN_STORED_LISTING_FILES:
        write_text_atomically(cache_path, json.dumps(identities))
    return identities


def compute_cached_sha256(path: Path) -> str:
    """Cache the checksum until the file's metadata changes, because hashing a corpus can take minutes."""
    stat = path.stat()
    if stat.st_size < MIN_STORED_DIGEST_BYTES:
        return compute_sha256(path)
    key = compute_fingerprint([str(path.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])
    cache_path = get_cache_directory() / "digests" / key
    if not cache_path.exists():
        if stat.st_size > 2**30:
            logger.info("Hashing %s, once", path)
        write_text_atomically(cache_path, compute_sha256(path))
    return cache_path.read_text()


def is_sized_by_budget(settings: Settings) -> bool:
    return settings.data.tokens is None and has_hub_source(settings.data)


def get_target_token_count(settings: Settings) -> int | None:
    """Return None for the entire source."""
    if settings.data.tokens is not None:
        return parse_token_count(settings.data.tokens, "data.tokens")
    if not has_hub_source(settings.data):
        return None
    budget = parse_amount(settings.budget, "budget")
    return (round(budget.value) or 1) if budget.unit == "tokens" else DEFAULT_HUB_TOKENS


def find_prepared_source(settings: Settings) -> Path | None:
    """Return `data.source` if it is itself a prepared corpus, such as a copy from another machine."""
    name, *others = get_source_names(settings.data)
    directory = Path(name).expanduser()
    is_prepared = not others and (directory / MANIFEST_FILE).exists() and (directory / VALIDATION_FILE).exists()
    return directory if is_prepared else None


def get_corpus_directory(settings: Settings, key: str) -> Path:
    return find_prepared_source(settings) or get_cache_directory() / f"corpus-{key}"


def open_stored_corpus(directory: Path, target_tokens: int | None) -> Corpus | None:
    """Return what has been prepared in `directory` so far."""
    return Corpus(directory, target_tokens) if (directory / MANIFEST_FILE).exists() else None
