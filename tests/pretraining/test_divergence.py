import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cramming_sas.pretraining.divergence import MAX_CONSECUTIVE_SPIKE_STEPS, DivergenceDetector

UNIFORM_LOSS = 10.4
UNIGRAM_LOSS = 7.0


def check_curve(losses, val_loss, is_final=False, prediction_count=2048, detector=None):
    detector = detector or DivergenceDetector()
    for loss in losses:
        detector.record_loss(loss, False, prediction_count)
    return detector.check_divergence(val_loss, UNIFORM_LOSS, UNIGRAM_LOSS, len(losses), is_final)


def interpolate_losses(*losses, steps=300):
    return np.interp(np.linspace(0, len(losses) - 1, steps), range(len(losses)), losses).tolist()


def test_harder_data_is_not_divergence():
    detector = DivergenceDetector(best_val_loss=4.0)
    assert check_curve([2.0] * 50 + [4.0] * MAX_CONSECUTIVE_SPIKE_STEPS, 3.9, detector=detector) is None
    assert detector.is_loss_stable


@pytest.mark.parametrize(
    ("losses", "is_final"),
    [
        (interpolate_losses(10.4, 4.0) + [7.0] * MAX_CONSECUTIVE_SPIKE_STEPS, False),
        (interpolate_losses(14.4, 6.3, 6.6, 6.95), False),
        (interpolate_losses(10.4, 30, 12, 7.1), True),
        (interpolate_losses(10.4, 30, 7.1, 7.1, steps=1000), False),
    ],
    ids=["before-the-first-validation", "gradual", "never-learned", "never-learned-in-a-long-run"],
)
def test_collapse_to_the_unigram_loss(losses, is_final):
    assert "token frequencies" in check_curve(losses, losses[-1], is_final)


def test_gradual_rise_from_the_best_is_divergence_at_the_end():
    losses = interpolate_losses(10.4, 3.0, 3.8)
    assert "rose from 3.00" in check_curve(losses, 3.8, True, detector=DivergenceDetector(best_val_loss=3.0))


def test_early_spike_may_recover_and_overfitting_is_not_divergence():
    assert check_curve(interpolate_losses(10.4, 14, 8), 8.0) is None
    assert (
        check_curve(interpolate_losses(10.4, 14, 8, 6.45, 6.45, 6.55), 7.2) is None
    )  # on the curriculum's first bucket
    assert check_curve(interpolate_losses(10.4, 14, 8, 1), 7.5, is_final=True) is None


@given(seed=st.integers(0, 999), final_loss=st.floats(6.8, 10.4), prediction_count=st.sampled_from([16, 256, 8192]))
def test_noisy_run_that_is_too_short_to_learn_finishes(seed, final_loss, prediction_count):
    noise = np.random.default_rng(seed).normal(0, 2.5 / prediction_count**0.5, 300) * np.linspace(0, 1, 300)
    losses = interpolate_losses(10.4, final_loss, final_loss) + noise
    assert check_curve(losses, final_loss, True, prediction_count) is None
