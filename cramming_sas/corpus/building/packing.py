"""Packing a token stream into fixed-length sequences, and those into shards."""

from pathlib import Path

import numpy as np

from ...config.units import format_count
from ...errors import UserError
from ...storage.documents import CORPUS_MANIFEST
from ...storage.schemas import CorpusManifest, ShardEntry
from ..dataset import BUCKET_LENGTH, MANIFEST_FILE, get_token_dtype, save_sequences
from .partitions import Chunk
from .tokenization import DOCUMENT_STATUSES, TokenizedDocuments

# Within these bounds each shard adds a quarter to the corpus, so that little is prepared beyond `data.tokens`.
MIN_SHARD_TOKENS = 2**17
MAX_SHARD_TOKENS = 2**26
BUCKET_COUNT = 16
MAX_UNKNOWN_FRACTION = 0.01


def pack_sequences(tokens: np.ndarray, length: int, period_id: int | None, seed: int) -> tuple[np.ndarray, list[int]]:
    """Return the sequences, bucketed by descending period density and shuffled within buckets, and the bucket sizes."""
    sequences = tokens[: len(tokens) // length * length].reshape(-1, length)
    order = np.random.default_rng(seed).permutation(len(sequences))
    if period_id is None:
        return sequences[order], [len(sequences)]
    densities = (sequences == period_id).sum(1) * BUCKET_LENGTH // max(length, BUCKET_LENGTH)
    buckets = np.maximum(BUCKET_COUNT - 1 - densities, 0)
    order = order[buckets[order].argsort(kind="stable")]
    return sequences[order], np.bincount(buckets, minlength=BUCKET_COUNT).tolist()


class ShardWriter:
    """Appends one source's shards to a manifest. Each ends at a document boundary and records it, for resuming."""

    def __init__(self, directory: Path, manifest: CorpusManifest, source_index: int, target_tokens: int | None) -> None:
        self.directory = directory
        self.manifest = manifest
        self.source_index = source_index
        self.source = manifest["sources"][source_index]
        self.target_tokens = target_tokens
        shards = [shard for shard in manifest["shards"] if shard["source"] == source_index]
        last = shards[-1] if shards else None
        self.shard_count = len(shards)
        self.round_index, self.document_index = last["next_document"] if last else (0, 0)
        self.cursors = self.source["cursors"]  # of the partitions, at the start of the round
        self.status_counts = np.array([last["documents"][status] if last else 0 for status in DOCUMENT_STATUSES])
        self.unknown_count = last["unknown_tokens"] if last else 0
        self.stored_tokens = sum(shard["rows"] for shard in shards) * manifest["row_length"]
        self.buffer = [np.array(last["leftover"] if last else [], get_token_dtype(manifest["vocab_size"]))]
        self.buffered_tokens = len(self.buffer[0])

    @property
    def is_complete(self) -> bool:
        return self.source["exhausted"] or (self.target_tokens is not None and self.stored_tokens >= self.target_tokens)

    def add_round(self, chunks: list[Chunk]) -> None:
        """Add a round's chunks, in the order of their partitions. No chunks mean that the source is exhausted."""
        if not chunks:
            self.source["exhausted"] = True
            self._write_shard()
            return
        cursors = list(self.cursors)
        skip_count = self.document_index  # after a resume, those are stored already
        for chunk in chunks:
            self._add_documents(chunk.documents.split(skip_count)[1])
            skip_count = max(skip_count - len(chunk.documents.lengths), 0)
            cursors[chunk.partition_index] = chunk.next_cursor
        self.round_index = self.round_index + 1
        self.document_index = 0
        self.cursors = cursors

    def _add_documents(self, documents: TokenizedDocuments) -> None:
        while len(documents.lengths) and not self.is_complete:
            shard_tokens = min(max(self.stored_tokens // 4, MIN_SHARD_TOKENS), MAX_SHARD_TOKENS)
            count = int(documents.lengths.cumsum().searchsorted(shard_tokens - self.buffered_tokens)) + 1
            head, documents = documents.split(count)
            self.buffer.append(head.tokens)
            self.buffered_tokens += len(head.tokens)
            self.document_index += len(head.lengths)
            self.status_counts += np.bincount(head.statuses, minlength=len(DOCUMENT_STATUSES))
            self.unknown_count += int(head.unknown_counts.sum())
            if self.buffered_tokens >= shard_tokens:
                self._write_shard()

    def _check_unknown_fraction(self) -> None:
        total = max(self.stored_tokens + self.buffered_tokens, self.unknown_count)
        if self.unknown_count > MAX_UNKNOWN_FRACTION * total:
            raise UserError(
                f"The vocabulary does not cover {self.source['name']}: {self.unknown_count / total:.1%} of its first "
                f"{format_count(total)} tokens are [UNK] or deleted, and the limit is {MAX_UNKNOWN_FRACTION:.0%}. Use "
                "data.vocabulary=bpe, which covers every script, or raise model.vocab_size or data.sample_bytes. A "
                "tokenizer from data.tokenizer or init must suit the text."
            )

    def _write_shard(self) -> None:
        self._check_unknown_fraction()
        manifest = self.manifest
        index = self.shard_count
        tokens = np.concatenate(self.buffer)
        self.buffer = []
        sequences, bucket_sizes = pack_sequences(tokens, manifest["row_length"], manifest["full_stop"], seed=index)
        self.buffer = [tokens[sequences.size :].copy()]
        self.buffered_tokens = len(tokens) - sequences.size
        self.stored_tokens += sequences.size
        name = f"shard-{self.source_index}-{index:05}.npy" if self.source_index else f"shard-{index:05}.npy"
        entry: ShardEntry = {
            **save_sequences(self.directory / name, sequences),
            "source": self.source_index,
            "buckets": bucket_sizes,
            "documents": dict(zip(DOCUMENT_STATUSES, self.status_counts.tolist(), strict=True)),
            "unknown_tokens": self.unknown_count,
            "next_document": [self.round_index, self.document_index],
            "leftover": self.buffer[0].tolist(),
        }
        manifest["shards"].append(entry)
        manifest["exhausted"] = all(source["exhausted"] for source in manifest["sources"])
        self.source["cursors"] = self.cursors
        self.shard_count = index + 1
        CORPUS_MANIFEST.write(self.directory / MANIFEST_FILE, manifest)
