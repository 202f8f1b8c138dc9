import numpy as np
import pytest

from cramming_sas import compute_multipliers, write_report
from cramming_sas.report.aggregation import build_rows
from cramming_sas.report.scaling import Multiplier, PowerLaw, estimate_multiplier

TRUE_MULTIPLIER = 1.5
TRIAL_COUNT = 1000


def compute_loss(compute, irreducible_loss=0.0):
    """A curve that starts at a loss of 5."""
    return irreducible_loss + (5 - irreducible_loss) * compute ** (-0.4 / (5 - irreducible_loss))


def estimate_from_points(compute, losses, baseline_losses):
    multiplier = Multiplier("model", "baseline", "FLOPs")
    estimate_multiplier(multiplier, PowerLaw(compute, losses), PowerLaw(compute, baseline_losses))
    return multiplier


@pytest.mark.parametrize(
    ("size_count", "seed_count", "irreducible_loss", "noises", "expected_coverage"),
    [
        (3, 1, 0, (0.002, 0.002), (0.93, 0.97)),
        (2, 2, 0, (0.005, 0.005), (0.93, 0.97)),
        (4, 3, 0, (0.01, 0.01), (0.93, 0.97)),
        (4, 3, 0, (0.01, 0.002), (0.92, 0.97)),
        (4, 3, 2, (0.005, 0.005), (0.93, 1)),  # the curvature counts as noise, which widens the interval
    ],
)
def test_interval_covers_a_known_multiplier(size_count, seed_count, irreducible_loss, noises, expected_coverage):
    generator = np.random.default_rng(0)
    compute = np.repeat(np.geomspace(1, 64, size_count), seed_count)
    curves = [compute_loss(factor * compute, irreducible_loss) for factor in (TRUE_MULTIPLIER, 1)]
    estimates = [
        estimate_from_points(compute, *(curves * generator.lognormal(0, np.c_[[*noises]], np.shape(curves))))
        for _ in range(TRIAL_COUNT)
    ]
    coverage = np.mean([each.low <= TRUE_MULTIPLIER <= each.high for each in estimates])
    assert expected_coverage[0] <= coverage <= expected_coverage[1]
    assert np.median([each.value for each in estimates]) == pytest.approx(TRUE_MULTIPLIER, rel=0.01)


def test_different_exponents_give_the_multiplier_at_both_ends_of_the_shared_range():
    compute = np.array([1, 10, 100])
    multiplier = estimate_from_points(compute, 5 * compute**-0.2, 5 * compute**-0.1)
    # The baseline needs the square of the model's compute, and reaches its lowest loss where the model has used 10.
    assert multiplier.loss_range == pytest.approx((5 * 100**-0.1, 5))
    assert (*multiplier.end_values, multiplier.value) == pytest.approx((10, 1, 10**0.5))


@pytest.mark.parametrize(
    ("compute", "losses", "baseline_losses", "has_value", "note"),
    [
        ([1, 2, 4], [3.0, 2.9, 2.8], [4.0, 3.9, 3.8], False, "do not overlap"),
        ([1, 4], [3.9, 3.0], [4.0, 3.1], True, "a third size"),
        ([1, 1, 4, 4], [4.0, 3.0, 3.9, 2.9], [4.0, 3.1, 3.9, 3.0], True, "does not clearly fall"),
    ],
)
def test_unsupported_estimate_is_withheld(compute, losses, baseline_losses, has_value, note):
    multiplier = estimate_from_points(compute, losses, baseline_losses)
    assert (multiplier.value is not None, multiplier.low) == (has_value, None) and note in multiplier.note


@pytest.fixture
def write_curve(write_run):
    """Write a block's runs at three budgets, on a curve that is `multiplier` times as efficient as `compute_loss`."""
    unit_flops = build_rows(write_run(".unit", [], tokens=1000))[0].flops  # a hidden directory is not searched

    def write(block, multiplier, seconds_per_unit=1, rate=1, **changes):
        for units in 1, 4, 16:
            name = f"{block}-{rate}-{units}"
            changes |= {"tokens": 1000 * units, "overrides": {"budget": f"{units}ktok", "train.lr": rate}}
            compute = build_rows(write_run(name, [], block, **changes))[0].flops / unit_flops
            loss = compute_loss(multiplier * compute)
            write_run(name, [], block, val_loss=loss, seconds=seconds_per_unit * compute, **changes)

    return write


def test_report_plots_each_blocks_best_rate_and_states_its_multipliers(write_curve, tmp_path):
    write_curve("pre_ln", 1)
    write_curve("pre_ln", 0.1, rate=2)
    write_curve("sas_p", TRUE_MULTIPLIER, seconds_per_unit=2)
    flops, time = compute_multipliers(tmp_path)
    assert (flops.model, flops.baseline, flops.resource, time.resource) == ("SAS-P", "Pre-LN", "FLOPs", "time")
    assert (flops.value, time.value) == pytest.approx((TRUE_MULTIPLIER, TRUE_MULTIPLIER / 2))
    assert compute_multipliers(tmp_path, "sas_p")[0].value == pytest.approx(1 / TRUE_MULTIPLIER)
    page = write_report(tmp_path, best=True)
    assert "<td>1.50×</td>" in page.read_text() and (page.parent / "scaling.png").read_bytes().startswith(b"\x89PNG")


def test_inefficient_size_is_not_fitted(write_curve, write_run, tmp_path):
    write_curve("pre_ln", 1)
    write_curve("sas_p", TRUE_MULTIPLIER)
    write_run("oversized", [], size="huge", tokens=100_000, val_loss=6.0)
    assert compute_multipliers(tmp_path)[0].value == pytest.approx(TRUE_MULTIPLIER)


def test_times_on_different_devices_are_not_compared(write_curve, tmp_path):
    write_curve("pre_ln", 1)
    write_curve("sas_p", TRUE_MULTIPLIER, device="other")
    flops, time = compute_multipliers(tmp_path)
    assert (flops.value, time.value) == (pytest.approx(TRUE_MULTIPLIER), None) and "device" in time.note


def test_sizes_with_different_vocabularies_are_not_fitted(write_run, tmp_path):
    for block in "pre_ln", "sas":
        for units in 1, 4, 16:
            changes = {"size": str(units), "tokens": 1000 * units, "overrides": {"data.contents": str(units)}}
            write_run(f"{block}-{units}", [], block, val_loss=compute_loss(units), **changes)
    multipliers = compute_multipliers(tmp_path)
    assert multipliers and all(each.value is None and "vocabulary" in each.note for each in multipliers)
