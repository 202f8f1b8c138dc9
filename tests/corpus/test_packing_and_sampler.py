import itertools
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cramming_sas.corpus.building import packing
from cramming_sas.corpus.building.packing import ShardWriter, pack_sequences
from cramming_sas.corpus.building.partitions import Chunk
from cramming_sas.corpus.building.tokenization import TokenizedDocuments
from cramming_sas.corpus.loading.sampler import CurriculumSampler

bucket_counts = (
    st.integers(1, 4)
    .flatmap(
        lambda buckets: st.lists(
            st.lists(st.integers(0, 70), min_size=buckets, max_size=buckets), min_size=1, max_size=4
        )
    )
    .filter(lambda shards: sum(map(sum, shards)))
)


@given(lengths=st.lists(st.integers(0, 40), min_size=1, max_size=40), cut=st.integers(0, 40))
def test_packing_keeps_every_token_once_however_the_stream_is_batched(lengths, cut):
    zeros = np.zeros(len(lengths), np.int8)
    stream = TokenizedDocuments(np.arange(sum(lengths), dtype=np.uint16), np.array(lengths), zeros, zeros)

    def write_shards(batches):
        manifest = {"shards": [], "row_length": 8, "vocab_size": 2**16, "full_stop": None}
        manifest["sources"] = [{"cursors": [[0, 0]], "exhausted": False}]
        with tempfile.TemporaryDirectory() as directory, mock.patch.object(packing, "MIN_SHARD_TOKENS", 100):
            writer = ShardWriter(Path(directory), manifest, 0, None)
            for batch in batches:
                writer.add_round([Chunk(0, [0, 0], batch)])
            writer.add_round([])
            return np.concatenate([np.load(Path(directory, shard["file"])) for shard in manifest["shards"]])

    sequences = write_shards([stream])
    np.testing.assert_array_equal(sequences, write_shards(stream.split(cut)))
    np.testing.assert_array_equal(sequences[sequences[:, 0].argsort()].ravel(), stream.tokens[: sum(lengths) // 8 * 8])


def test_sequences_with_more_periods_come_first():
    sequences, buckets = pack_sequences(np.random.default_rng(0).integers(4, size=8000), 8, period_id=0, seed=0)
    period_counts = (sequences == 0).sum(1)
    assert (np.diff(period_counts) <= 0).all()
    assert buckets == np.bincount(period_counts, minlength=16)[::-1].tolist()


def make_sampler(shards, seed=0):
    return CurriculumSampler(
        SimpleNamespace(shards=[{"buckets": buckets, "source": 0} for buckets in shards], weights=[1.0]), seed
    )


def sample_all(sampler, total, batch):
    cursors = sampler.get_initial_cursors()
    sequences = []
    for start in range(0, total, batch):
        count = min(batch, total - start)
        indices = sampler.sample_batch_indices(cursors, count, start / total, (start + count) / total)
        cursors = indices.next_cursors
        sequences += zip(indices.shard_indices.tolist(), indices.sequence_indices.tolist(), strict=True)
    return sequences


@given(shards=bucket_counts, seed=st.integers(0, 9), batch=st.integers(1, 50), passes=st.integers(1, 3))
def test_each_epoch_reads_every_sequence_once_for_any_batch_size(shards, seed, batch, passes):
    all_sequences = [(number, index) for number, buckets in enumerate(shards) for index in range(sum(buckets))]
    sequences = sample_all(make_sampler(shards, seed), passes * len(all_sequences), batch)
    assert sorted(sequences) == sorted(all_sequences * passes)
    assert sequences == sample_all(make_sampler(shards, seed), passes * len(all_sequences), batch + 7)


def test_short_run_covers_every_bucket_and_shard():
    sequences = sample_all(make_sampler([[1000, 2000, 1000]] * 3), total=400, batch=16)
    assert (
        np.searchsorted([1000, 3000], [index for _, index in sequences], "right").tolist()
        == [0] * 100 + [1] * 200 + [2] * 100
    )
    assert {shard for shard, _ in sequences[:100]} == {0, 1, 2}
    assert len(set(sequences) & set(sample_all(make_sampler([[1000, 2000, 1000]] * 3, seed=1), 400, 16))) < 100


@given(shards=bucket_counts, steps=st.lists(st.tuples(st.integers(1, 200), st.floats(0, 1)), min_size=1, max_size=12))
def test_no_sequence_is_read_twice_before_all_are_read_once_however_progress_moves(shards, steps):
    sampler = make_sampler(shards)
    total = sum(map(sum, shards))
    cursors = sampler.get_initial_cursors()
    counts = Counter()
    bounds = [0, *sorted(end for _, end in steps)]
    for (size, _), (start, end) in zip(steps, itertools.pairwise(bounds), strict=True):
        batch = sampler.sample_batch_indices(cursors, size, start, end)
        cursors = batch.next_cursors
        counts.update(batch.list_keys(slice(None)))
        passes, remainder = divmod(counts.total(), total)
        assert sorted(counts.values()) == [passes] * (total - remainder) * bool(passes) + [passes + 1] * remainder


def test_every_pass_follows_the_curriculum_to_its_end():
    sequences = sample_all(make_sampler([[100, 200, 100]]), total=1000, batch=16)
    buckets = np.searchsorted([100, 300], [index for _, index in sequences], "right").tolist()
    assert buckets == ([0] * 100 + [1] * 200 + [2] * 100) * 2 + [0] * 50 + [1] * 100 + [2] * 50


def test_cursors_that_have_repeated_a_bucket_read_the_other_buckets_next():
    assert make_sampler([[10, 20, 10]]).sample_batch_indices([35, 0, 0], 30, 0.2, 0.21).next_cursors == [35, 20, 10]


@given(shards=bucket_counts, fraction=st.floats(0.01, 1), batch=st.integers(1, 50))
def test_within_one_pass_progress_alone_selects_the_bucket(shards, fraction, batch):
    sampler = make_sampler(shards)
    sizes = np.sum(shards, axis=0)
    count = max(int(fraction * sizes.sum()), 1)
    buckets = [
        np.cumsum(shards[shard]).searchsorted(index, "right") for shard, index in sample_all(sampler, count, batch)
    ]
    bounds = (np.arange(count) + 0.5) / count * sizes.sum() + np.array([[-1e-6], [1e-6]])
    lowest, highest = sizes.cumsum().searchsorted(bounds, "right")
    assert ((lowest <= buckets) & (buckets <= highest)).all()


@pytest.mark.parametrize("length", [128, 512, 2048])
def test_curriculum_follows_period_density_at_any_length(length):
    densities = np.arange(16)[:, None]
    tokens = (np.arange(length) % 128 < densities).astype(np.uint16)
    sequences, bucket_sizes = pack_sequences(tokens.ravel(), length, period_id=1, seed=0)
    assert bucket_sizes == [1] * 16
    np.testing.assert_array_equal(sequences, tokens[::-1])
