"""Reading sequences from the shards, one batch ahead of the training step."""

import os
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from ...errors import UserError
from ..dataset import Corpus, get_token_dtype

type SequenceKey = tuple[int, int]  # the shard's index, and the sequence's index within it
type Sequences = dict[SequenceKey, bytes]

# A cold batch is a thousand scattered reads, so latency limits it unless several are in flight.
THREAD_COUNT = 16
MIN_SEQUENCES_PER_THREAD = 64


class SequenceLoader:
    """Reads only the requested bytes, and keeps no file open. A memory map would read ahead around every sequence."""

    def __init__(self, corpus: Corpus) -> None:
        self.corpus = corpus
        self._pool = ThreadPoolExecutor(THREAD_COUNT, "sequence-loader")  # its threads start on demand
        self._prefetched: list[Future[Sequences]] = []

    def prefetch_sequences(self, keys: Iterable[SequenceKey]) -> None:
        """Start reading what the next `load_sequences` will probably ask for."""
        self._prefetched = self._submit_reads(keys)

    def load_sequences(self, keys: list[SequenceKey]) -> np.ndarray:
        found: Sequences = {}
        for future in self._prefetched:
            found |= future.result()
        self._prefetched = []
        for future in self._submit_reads(key for key in keys if key not in found):
            found |= future.result()
        content = bytearray().join(map(found.__getitem__, keys))
        return np.frombuffer(content, get_token_dtype(self.corpus.vocab_size)).reshape(-1, self.corpus.sequence_length)

    def _submit_reads(self, keys: Iterable[SequenceKey]) -> list[Future[Sequences]]:
        ordered = sorted(set(keys))
        size = max(len(ordered) // THREAD_COUNT + 1, MIN_SEQUENCES_PER_THREAD)
        return [self._pool.submit(self._read_keys, ordered[i : i + size]) for i in range(0, len(ordered), size)]

    def _read_keys(self, keys: list[SequenceKey]) -> Sequences:
        runs: dict[int, list[list[int]]] = {}  # by shard, the start and end of each run of adjacent sequences
        for shard_index, index in keys:
            shard_runs = runs.setdefault(shard_index, [])
            if shard_runs and shard_runs[-1][1] == index:
                shard_runs[-1][1] += 1
            else:
                shard_runs.append([index, index + 1])
        found: Sequences = {}
        size = self.corpus.sequence_length * get_token_dtype(self.corpus.vocab_size).itemsize
        for shard_index, shard_runs in runs.items():
            shard = self.corpus.shards[shard_index]
            header_bytes = shard["bytes"] - shard["rows"] * size
            with (self.corpus.directory / shard["file"]).open("rb", buffering=0) as file:
                if hasattr(os, "posix_fadvise"):
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
                for start, end in shard_runs:
                    content = os.pread(file.fileno(), (end - start) * size, header_bytes + start * size)
                    if len(content) != (end - start) * size:
                        raise UserError(f"{file.name} was truncated during the run. Restore it.")
                    for offset in range(end - start):
                        found[shard_index, start + offset] = content[offset * size : (offset + 1) * size]
        return found
