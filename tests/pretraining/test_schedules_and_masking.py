import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cramming_sas.config.schema import TrainSettings
from cramming_sas.pretraining.masking import mask_tokens
from cramming_sas.pretraining.schedules import compute_batch_size, compute_learning_rate

PAPER = TrainSettings(lr=3e-3)
progress = st.floats(0, 1)
MASK_ID = 40_000
VOCABULARY = 32768


@given(p=progress)
def test_learning_rate_is_the_papers(p):
    assert compute_learning_rate(p, PAPER) == pytest.approx(3e-3 * min(0.25 + p, 4 * (1 - p)))


@given(p=progress)
def test_warmup_stable_decay_schedule(p):
    train = TrainSettings(lr=2, lr_start=0, lr_peak_at=0.1, lr_hold=0.4)
    assert compute_learning_rate(p, train) == pytest.approx(min(20 * p, 2, 4 * (1 - p)))


def test_batch_ramp_is_the_papers():
    assert [compute_batch_size(p, PAPER) for p in (0, 0.3, 0.5999, 0.6, 1)] == [64, 4096, 8128, 8192, 8192]


@given(early=progress, late=progress, size=st.integers(1, 9000), step=st.integers(1, 200))
def test_batch_size_grows_in_multiples_of_batch_step(early, late, size, step):
    first, second = (
        compute_batch_size(p, TrainSettings(batch_size=size, batch_step=step)) for p in sorted([early, late])
    )
    assert min(step, size) <= first <= second <= size
    assert first == size or first % step == 0


@given(seed=st.integers(0, 2**32 - 1), first=st.integers(0, 10**10), cut=st.integers(1, 5), quarter=st.integers(2, 40))
def test_mask_rate_is_exact_and_independent_of_micro_batches(seed, first, cut, quarter):
    sequences = torch.arange(6 * 4 * quarter).view(6, -1)
    full = mask_tokens(sequences, first, seed, 0.25, MASK_ID, VOCABULARY)
    assert all(len(set(output_positions)) == quarter for output_positions in full.output_positions.tolist())
    assert torch.equal(full.input_ids.scatter(1, full.output_positions, full.targets), sequences)
    tail = mask_tokens(sequences[cut:], first + cut, seed, 0.25, MASK_ID, VOCABULARY)
    assert torch.equal(tail.input_ids, full.input_ids[cut:]) and torch.equal(
        tail.output_positions, full.output_positions[cut:]
    )


def test_replacement_fractions_and_uniform_positions():
    sequences = torch.full((4000, 128), -1)
    masked = mask_tokens(sequences, 0, 0, 0.25, MASK_ID, VOCABULARY)
    replacement_ids = masked.input_ids.gather(1, masked.output_positions)
    random = replacement_ids[(replacement_ids != MASK_ID) & (replacement_ids != -1)]
    fractions = [(replacement_ids == MASK_ID).sum(), len(random), (replacement_ids == -1).sum()]
    assert [float(count / replacement_ids.numel()) for count in fractions] == pytest.approx([0.8, 0.1, 0.1], abs=0.004)
    assert random.float().mean().item() == pytest.approx(VOCABULARY / 2, rel=0.02) and random.min() >= 0
    assert (masked.output_positions.flatten().bincount() - 1000).abs().max() < 120
    other = mask_tokens(sequences, 0, 1, 0.25, MASK_ID, VOCABULARY)
    assert ((masked.input_ids == MASK_ID) & (other.input_ids == MASK_ID)).float().mean() == pytest.approx(
        0.04, abs=0.002
    )


@pytest.mark.gpu
def test_masks_are_the_same_on_a_gpu():
    sequences = torch.arange(1280).view(10, 128)
    on_cpu, on_gpu = (mask_tokens(sequences.to(device), 77, 5, 0.25, MASK_ID, VOCABULARY) for device in ("cpu", "cuda"))
    assert torch.equal(on_cpu.input_ids, on_gpu.input_ids.cpu())
