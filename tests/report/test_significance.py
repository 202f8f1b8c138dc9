import shutil

import pytest

from cramming_sas import differences
from cramming_sas.tasks.glue import GLUE_TASKS
from tests.helpers import write_score
from tests.report.conftest import write_task_score

HIGH_SCORES = [0.60, 0.61, 0.62]
LOW_SCORES = [0.50, 0.51, 0.52]


@pytest.mark.parametrize("changes", [{"lr": 1}, {"pretrained": False}], ids=["one model", "fixed models"])
def test_finetuning_seeds_decide_if_pretraining_is_not_in_question(write_run, changes):
    runs = write_run("a", LOW_SCORES, **changes | {"lr": 0.1}), write_run("b", HIGH_SCORES, **changes)
    (result,) = differences(runs)
    # Both deviations are 1, so the error is sqrt(2/3) with 4 degrees of freedom, where the 97.5% point is 2.776.
    margin = 2.776 * (2 / 3) ** 0.5
    assert (result.points, result.low, result.high) == pytest.approx((10, 10 - margin, 10 + margin), abs=1e-3)
    assert (result.verdict, result.over) == ("better (fine-tuning variance only)", "3 and 3 fine-tuning seeds")


@pytest.mark.parametrize(
    "changes", [{"block": "sas"}, {"overrides": {"train.lr": 1e-9}}, {"pretrained": False}], ids=str
)
def test_one_pretraining_seed_gives_the_difference_and_no_verdict(write_run, changes):
    (result,) = differences([write_run("a", HIGH_SCORES, seed=2), write_run("b", LOW_SCORES, seed=2, **changes)])
    assert (abs(result.points), result.p_value) == (pytest.approx(10), None)
    assert (result.verdict, result.remedy) == ("too few seeds to tell", "seeds=[2,3]")


def test_two_runs_of_one_seed_give_no_verdict(write_run, tmp_path):
    for index in range(2):
        write_run(f"a{index}", [HIGH_SCORES[index]], tokens=1000 + index)
        write_run(f"b{index}", [LOW_SCORES[index]], "sas", tokens=1000 + index)
    assert differences(tmp_path)[0].remedy == "seeds=[0,1]"


def test_one_finetuning_seed_names_its_setting(write_run):
    assert differences([write_run("a", [0.5], lr=0.1), write_run("b", [0.6])])[0].remedy == "glue.seeds=[0,1]"


def test_finetuning_settings_on_the_same_models_are_paired(write_run, tmp_path):
    for seed, (score, gain) in enumerate([(0.3, 0.02), (0.5, 0.021), (0.7, 0.019)]):
        write_run(f"a{seed}", [score], seed=seed, lr=0.1)
        write_run(f"b{seed}", [score + gain], seed=seed, lr=0.2)
    (result,) = differences(tmp_path)
    margin = 4.303 * 0.1 / 3**0.5  # the gains have a deviation of 0.1 points, with 2 degrees of freedom
    assert (result.verdict, result.low, result.high) == (
        "better",
        *map(pytest.approx, (2 - margin, 2 + margin), [1e-3] * 2),
    )


def test_pretraining_seeds_are_tested_against_a_fixed_model(write_run, tmp_path):
    runs = [write_run(f"a{seed}", [score], seed=seed) for seed, score in enumerate(HIGH_SCORES)]
    runs.append(write_run("bert", LOW_SCORES, pretrained=False))
    for run, score in zip(runs, [*LOW_SCORES, 0.8], strict=True):
        write_task_score(run, "blimp", 0, {"accuracy": score}, settings={"epochs": 0})
    (glue,) = differences(tmp_path, baseline="bert")
    assert (glue.verdict, glue.over) == ("better", "3 pretraining seeds and 3 fine-tuning seeds")
    (blimp,) = differences(tmp_path, baseline="bert", metric="blimp")
    assert (blimp.points, blimp.verdict) == (pytest.approx(-29), "worse")
    assert blimp.over == "3 pretraining seeds and a fixed score"


def test_constant_predictor_is_not_better(write_run, tmp_path):
    for seed, score in enumerate(LOW_SCORES):
        write_run(f"a{seed}", [score], "pre_ln", seed=seed)
        write_score(write_run(f"b{seed}", [score], seed=seed), GLUE_TASKS["mrpc"], 0, 0.812, status="constant")
    assert differences(tmp_path, metric="mrpc")[0].verdict == "the higher score is a constant predictor's"
    assert differences(tmp_path)[0].verdict == "better"  # one constant task of eight is only flagged in the table


def test_pretraining_seeds_count_once_each(write_run, tmp_path):
    for seed, (score, baseline_score) in enumerate([(0.6, 0.5), (0.4, 0.52)]):
        write_run(f"a{seed}", [score, score + 0.001, score - 0.001], seed=seed)
        write_run(f"b{seed}", [baseline_score, baseline_score + 0.001, baseline_score - 0.001], "pre_ln", seed=seed)
    (result,) = differences(tmp_path, baseline="SAS-P")
    assert (result.model, result.over, result.verdict) == ("Pre-LN", "2 and 2 pretraining seeds", "no clear difference")
    assert result.high - result.low > 200
    assert differences([tmp_path / name for name in ("a0", "b0", "b1")])[0].verdict == "too few seeds to tell"


def test_untestable_difference_gives_its_reason(write_run):
    base = write_run("base", [0.5, 0.6], "pre_ln")
    other = write_run("other", [0.5])
    assert differences([base, other])[0].verdict == "too few seeds to tell"
    write_score(other, GLUE_TASKS["rte"], 0, 0.5, fingerprint="another")
    assert differences([base, other])[0].verdict == "scored on different data"
    shutil.rmtree(other / "glue/rte")
    assert differences([base, other])[0].verdict == "no GLUE mean to compare"


def test_difference_in_loss_or_in_some_tasks(write_run, tmp_path):
    for seed in range(3):
        write_run(f"a{seed}", [0.5], "pre_ln", seed=seed, val_loss=3 + seed / 100)
        run = write_run(f"b{seed}", [0.5], seed=seed, val_loss=2.9 + seed / 100)
        write_score(run, GLUE_TASKS["rte"], 0, 0.3 + seed / 100)
    (loss,) = differences(tmp_path, metric="loss")
    (tasks,) = differences(tmp_path, metric="rte,mrpc")
    assert (loss.points, loss.verdict, loss.over) == (pytest.approx(-0.1), "better", "3 and 3 pretraining seeds")
    assert (tasks.points, tasks.verdict, tasks.metric) == (pytest.approx(-9.5), "worse", "RTE + MRPC")
    other = write_run("other", [], "sas", overrides={"data.contents": "other"})
    assert differences([tmp_path / "a0", other], metric="loss")[0].verdict == "scored on different data"
