import resource
from types import SimpleNamespace

import numpy as np
import pytest

from cramming_sas.corpus.loading.loader import SequenceLoader


def make_corpus(directory, shards):
    entries = []
    for number, sequences in enumerate(shards):
        np.save(path := directory / f"{number}.npy", sequences)
        entries.append({"file": path.name, "rows": len(sequences), "bytes": path.stat().st_size})
    vocab_size = np.iinfo(shards[0].dtype).max + 1
    return SimpleNamespace(directory=directory, shards=entries, sequence_length=8, vocab_size=vocab_size)


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32])
def test_sequences_are_right_whatever_was_prefetched(tmp_path, dtype):
    generator = np.random.default_rng(0)
    shards = generator.integers(2**16, size=(3, 200, 8)).astype(dtype)
    loader = SequenceLoader(make_corpus(tmp_path, shards))
    for _ in range(5):
        predicted, keys = ([tuple(key) for key in generator.integers([3, 200], size=(300, 2))] for _ in range(2))
        loader.prefetch_sequences(predicted)
        np.testing.assert_array_equal(loader.load_sequences(keys), [shards[key] for key in keys])
    assert loader.load_sequences([]).shape == (0, 8)  # a rank's part of a batch smaller than the world size


def test_prefetched_sequences_are_not_read_again(tmp_path):
    loader = SequenceLoader(make_corpus(tmp_path, np.ones((1, 4, 8), np.uint16)))
    loader.prefetch_sequences([(0, 1)])
    loader._pool.shutdown()
    (tmp_path / "0.npy").unlink()
    assert loader.load_sequences([(0, 1)]).sum() == 8


def test_more_shards_than_open_files(tmp_path, monkeypatch):
    loader = SequenceLoader(make_corpus(tmp_path, np.ones((600, 1, 8), np.uint16)))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    set_limit = resource.setrlimit
    monkeypatch.setattr(resource, "setrlimit", lambda *_: None)  # as under a hard limit
    set_limit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        assert loader.load_sequences([(shard, 0) for shard in range(600)]).all()
    finally:
        set_limit(resource.RLIMIT_NOFILE, limits)
