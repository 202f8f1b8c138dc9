"""Reading full batches from a corpus that is not in the page cache. The shards hold generated tokens. Linux only.

Usage: python benchmarks/loading.py DIRECTORY_ON_THE_DISK_TO_TEST
"""

import os
import resource
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from cramming_sas.corpus.dataset import save_sequences
from cramming_sas.corpus.loading.sampler import CurriculumSampler

SHARD_COUNT = 16
SHARD_SEQUENCES = 2**18
LENGTH = 128
BATCH_SIZE = 8192
BATCH_COUNT = 10


def evict_files(directory):
    for path in directory.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main(parent):
    with tempfile.TemporaryDirectory(dir=parent) as name:
        directory = Path(name)
        sequences = np.random.default_rng(0).integers(2**15, size=(SHARD_SEQUENCES, LENGTH), dtype=np.uint16)
        layout = {"source": 0, "buckets": [SHARD_SEQUENCES]}
        shards = [save_sequences(directory / f"{number}.npy", sequences) | layout for number in range(SHARD_COUNT)]
        corpus = SimpleNamespace(
            directory=directory, shards=shards, weights=[1.0], sequence_length=LENGTH, vocab_size=2**15
        )
        sampler = CurriculumSampler(corpus, seed=0)
        cursors = sampler.get_initial_cursors()
        seconds = 0.0
        cpu_seconds = 0.0
        blocks = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        for _ in range(BATCH_COUNT):
            evict_files(directory)
            start_time = time.perf_counter()
            start_cpu_time = time.process_time()
            batch = sampler.sample_batch_indices(cursors, BATCH_SIZE, 0, 0)
            sampler.read_sequences(batch, slice(None))
            seconds = seconds + time.perf_counter() - start_time
            cursors = batch.next_cursors
            cpu_seconds += time.process_time() - start_cpu_time
        read_mb = (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - blocks) * 512 / BATCH_COUNT / 1e6
        speed = BATCH_COUNT * BATCH_SIZE * LENGTH / seconds / 1e6
        print(
            f"a cold batch: {read_mb:.1f} MB from disk, {cpu_seconds / BATCH_COUNT:.3f} s of CPU; {speed:.1f}M tokens/s"
        )


if __name__ == "__main__":
    main(sys.argv[1])
