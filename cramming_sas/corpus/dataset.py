"""A prepared corpus on disk: its manifest and its shards."""

import math
from pathlib import Path

import numpy as np

from ..errors import UserError
from ..storage.documents import CORPUS_MANIFEST
from ..storage.files import compute_fingerprint, compute_sha256, describe_checksum_mismatch, write_atomically
from ..storage.schemas import SequenceFile, ShardEntry

MANIFEST_FILE = "manifest.json"
VALIDATION_FILE = "validation.npy"
TOKENIZER_DIRECTORY = "tokenizer"
BUCKET_LENGTH = 128  # the curriculum buckets a longer sequence by its periods per this many tokens


def get_token_dtype(vocab_size: int) -> np.dtype:
    return np.dtype(np.uint16 if vocab_size <= 2**16 else np.uint32)


def save_sequences(path: Path, sequences: np.ndarray) -> SequenceFile:
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.save(file, sequences)
    return SequenceFile(file=path.name, rows=len(sequences), bytes=path.stat().st_size, sha256=compute_sha256(path))


def divide_target(target_tokens: int | None, weight: float) -> int | None:
    return target_tokens and math.ceil(target_tokens * weight)


class Corpus:
    """Of each source, the shortest prefix of the shards that has its share of `target_tokens`.

    Shards added later do not change it.
    """

    def __init__(self, directory: Path, target_tokens: int | None = None) -> None:
        self.directory = directory
        self.tokenizer_directory = directory / TOKENIZER_DIRECTORY
        self.manifest = manifest = CORPUS_MANIFEST.read(directory / MANIFEST_FILE)
        self.sequence_length = manifest["row_length"]
        self.vocab_size = manifest["vocab_size"]
        self.special_ids = manifest["special_ids"]
        self.weights = [source["weight"] for source in manifest["sources"]]
        self.shards: list[ShardEntry] = []
        self.source_tokens = [0] * len(self.weights)
        self.is_complete = True
        for index, source in enumerate(manifest["sources"]):
            target = divide_target(target_tokens, source["weight"]) or math.inf
            for shard in manifest["shards"]:
                if shard["source"] == index and self.source_tokens[index] < target:
                    self.shards.append(shard)
                    self.source_tokens[index] += shard["rows"] * self.sequence_length
            self.is_complete &= source["exhausted"] or self.source_tokens[index] >= target
        self.tokens = sum(self.source_tokens)
        # How many tokens a run can read before it repeats a sequence.
        self.tokens_per_pass = min(tokens / w for tokens, w in zip(self.source_tokens, self.weights, strict=True))
        entries = [manifest["validation"], *self.shards]
        checksums = [manifest["tokenizer_sha256"], *(entry["sha256"] for entry in entries)]
        self.fingerprint = compute_fingerprint([*checksums, *self.weights] if len(self.weights) > 1 else checksums)
        for entry in entries:
            path = directory / entry["file"]
            if not path.exists() or path.stat().st_size != entry["bytes"]:
                raise UserError(f"{path} is missing or truncated. Restore it, or remove {directory} to rebuild it.")

    def load_validation_sequences(self) -> np.ndarray:
        return np.load(self.directory / VALIDATION_FILE)

    def verify_file(self, name: str, expected: str) -> None:
        path = self.directory / name
        if (actual := compute_sha256(path) if path.exists() else "no file") != expected:
            mismatch = describe_checksum_mismatch(path, expected, actual)
            raise UserError(f"{mismatch} Restore it, or remove {self.directory} to rebuild it.")

    def verify_metadata(self) -> None:
        """Verify the small files: the tokenizer and the validation set."""
        self.verify_file(f"{TOKENIZER_DIRECTORY}/tokenizer.json", self.manifest["tokenizer_sha256"])
        self.verify_file(VALIDATION_FILE, self.manifest["validation"]["sha256"])
