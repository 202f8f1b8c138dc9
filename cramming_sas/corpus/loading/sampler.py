"""The order in which a run reads the corpus."""

import math
from typing import NamedTuple

import numpy as np

from ..dataset import Corpus
from ..sources import GOLDEN_RATIO
from .loader import SequenceKey, SequenceLoader

# Sequences are already shuffled within a shard, so this many adjacent ones are read with one seek.
CHUNK_SIZE = 8


class BatchIndices(NamedTuple):
    shard_indices: np.ndarray
    sequence_indices: np.ndarray  # within each shard
    next_cursors: list[int]

    def list_keys(self, part: slice) -> list[SequenceKey]:
        return list(zip(self.shard_indices[part].tolist(), self.sequence_indices[part].tolist(), strict=True))


class CurriculumSampler:
    """Weights select the source, progress selects the bucket, and each pass over a bucket is a seeded permutation.

    No sequence of a source is read twice before all have been read once. The only state is one cursor for each bucket
    of each source, which the caller stores.
    """

    def __init__(self, corpus: Corpus, seed: int) -> None:
        self.corpus = corpus
        self.seed = seed
        self.loader = SequenceLoader(corpus)
        self.weight_ends = np.cumsum(corpus.weights)[:-1]
        self.bucket_count = bucket_count = len(corpus.shards[0]["buckets"])
        counts = np.zeros((len(corpus.shards), len(corpus.weights) * bucket_count), np.int64)
        for shard_counts, shard in zip(counts, corpus.shards, strict=True):
            shard_counts.reshape(-1, bucket_count)[shard["source"]] = shard["buckets"]
        self.bucket_sizes = counts.sum(0)
        self.shard_ends = counts.cumsum(0)  # within each bucket
        self.offsets = counts.cumsum(1) - self.shard_ends  # maps an index in a bucket to an index in the shard

    def get_initial_cursors(self) -> list[int]:
        return [0] * len(self.bucket_sizes)

    def sample_batch_indices(self, cursors: list[int], batch_size: int, start: float, end: float) -> BatchIndices:
        """Sample the batch that takes progress from `start` to `end`."""
        progress = start + (end - start) * (np.arange(batch_size) + 0.5) / batch_size
        sources = self.weight_ends.searchsorted((sum(cursors) + np.arange(batch_size)) * GOLDEN_RATIO % 1, side="right")
        buckets = np.empty(batch_size, np.int64)
        for source in np.unique(sources).tolist():
            span = slice(source * self.bucket_count, (source + 1) * self.bucket_count)
            in_source = sources == source
            selected = _select_buckets(self.bucket_sizes[span], np.array(cursors[span]), progress[in_source])
            buckets[in_source] = span.start + selected
        batch = BatchIndices(np.empty(batch_size, np.int64), np.empty(batch_size, np.int64), list(cursors))
        for bucket in np.unique(buckets).tolist():
            in_bucket = buckets == bucket
            batch.next_cursors[bucket] += int(in_bucket.sum())
            indices = self._permute_indices(bucket, np.arange(cursors[bucket], batch.next_cursors[bucket]))
            batch.shard_indices[in_bucket] = shards = self.shard_ends[:, bucket].searchsorted(indices, side="right")
            batch.sequence_indices[in_bucket] = indices + self.offsets[shards, bucket]
        return batch

    def read_sequences(self, batch: BatchIndices, part: slice) -> np.ndarray:
        return self.loader.load_sequences(batch.list_keys(part))

    def _permute_indices(self, bucket: int, cursors: np.ndarray) -> np.ndarray:
        """Step through the bucket's chunks with a stride coprime to their count, which is a permutation."""
        size = int(self.bucket_sizes[bucket])
        chunk_count = size // CHUNK_SIZE
        epochs, indices = np.divmod(cursors, size)
        for epoch in np.unique(epochs).tolist() if chunk_count else []:
            generator = np.random.default_rng([self.seed, bucket, epoch])
            stride = round(chunk_count * (GOLDEN_RATIO + generator.uniform(-0.1, 0.1)))
            while math.gcd(stride, chunk_count) != 1:
                stride += 1
            in_epoch = epochs == epoch
            chunks, offsets = np.divmod(indices[in_epoch], CHUNK_SIZE)
            permuted = np.where(chunks < chunk_count, chunks * stride % chunk_count, chunks) * CHUNK_SIZE + offsets
            indices[in_epoch] = (permuted + generator.integers(size)) % size
        return indices


def _select_buckets(sizes: np.ndarray, cursors: np.ndarray, progress: np.ndarray) -> np.ndarray:
    """Return a bucket for each of `progress`. Each pass follows the curriculum over what remains of the budget."""
    total = int(sizes.sum())
    selected = []
    while len(progress):
        completed_passes = int((cursors[sizes > 0] // sizes[sizes > 0]).min())
        unread = np.maximum((completed_passes + 1) * sizes - cursors, 0)
        current, progress = np.split(progress, [unread.sum()])
        # The progress at which this pass began, assuming a constant rate of reading.
        pass_start = current * completed_passes * total / (cursors.sum() + np.arange(len(current)) + 0.5)
        positions = (current - pass_start) / np.maximum(1 - pass_start, 1e-12) * total
        preferred = sizes.cumsum().searchsorted(np.minimum(positions, total - 1), side="right")
        for bucket, count in zip(*np.unique(preferred, return_counts=True), strict=True):
            # What an exhausted bucket cannot supply comes from the following ones, and then from the preceding ones.
            order = np.r_[bucket : len(sizes), bucket - 1 : -1 : -1]
            taken = np.diff(np.minimum(unread[order].cumsum(), count), prepend=0)
            unread[order] -= taken
            cursors[order] += taken
            selected.append(np.repeat(order, taken))
    return np.concatenate(selected)
