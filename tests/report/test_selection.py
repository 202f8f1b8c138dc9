import json

import pytest

from cramming_sas import UserError, cli, differences, table
from cramming_sas.tasks.glue import GLUE_TASKS
from tests.helpers import write_score

# The loss and the score at each learning rate. SAS wins at the lowest rate, and Pre-LN wins best against best.
SWEEP = {
    "pre_ln": {1: (5.0, 0.4), 2: (3.0, 0.5), 3: (4.0, 0.7)},
    "sas": {1: (3.5, 0.5), 2: (4.0, 0.6), 3: (4.5, 0.4)},
}


@pytest.fixture
def study(write_run, tmp_path):
    for block, rates in SWEEP.items():
        for rate, (loss, score) in rates.items():
            for seed in range(2):
                changes = {"val_loss": loss + seed / 100, "overrides": {"train.lr": rate}}
                write_run(f"{block}-{rate}-{seed}", [score + seed / 1000], block, seed, **changes)
    return tmp_path


def read_best_rows(runs, metric=None):
    return json.loads(table(runs, "json", best=True, metric=metric))


def test_best_row_of_each_block(study):
    for metric, expected in (None, [3, 2]), ("rte,mrpc", [3, 2]), ("loss", [2, 1]):
        assert [row["train.lr"] for row in read_best_rows(study, metric)] == expected
    with pytest.raises(UserError, match="Did you mean 'rte'"):
        table(study, best=True, metric="rtee")


def test_best_value_at_the_edge_of_the_range_is_flagged(study):
    assert table(study, best=True, metric="loss").endswith("beyond it (SAS has the lowest train.lr, 1)")
    assert table(study, best=True).endswith("beyond it (Pre-LN has the highest train.lr, 3)")
    assert "(b)" not in table(study)


def test_diverged_run_extends_the_range(study, write_run):
    write_run("diverged", [], "pre_ln", status="diverged", overrides={"train.lr": 4})
    assert "(b)" not in table(study, best=True)


def test_best_rows_are_tested_against_each_other(study):
    (result,) = differences(study, metric="loss", best=True)
    assert (result.model, result.baseline) == ("SAS (train.lr=1)", "Pre-LN (train.lr=2)")
    assert (result.points, result.verdict) == (pytest.approx(0.5), "worse")


@pytest.mark.parametrize(
    ("baseline", "expected"),
    [
        (None, "Pre-LN (train.lr=2)"),
        ("sas", "SAS (train.lr=1)"),
        ("SAS", "SAS (train.lr=1)"),
        ("SAS (train.lr=3)", "SAS (train.lr=3)"),
    ],
)
def test_baseline_is_a_block_or_a_row(study, baseline, expected):
    assert [result.baseline for result in differences(study, baseline, "loss")] == [expected] * 5


def test_unknown_baseline_is_rejected(study):
    with pytest.raises(UserError, match="Did you mean 'pre_ln'"):
        differences(study, "preln")


@pytest.mark.usefixtures("without_figures")
def test_report_command_uses_the_best_rows(study):
    assert cli.main(["report", str(study), "--best", "--metric", "loss", "--baseline", "pre_ln"]) == 0
    page = (study / "report/index.html").read_text()
    assert "Against Pre-LN (train.lr=2)" in page and "SAS (train.lr=1)" in page and "(train.lr=3)" not in page


def test_best_row_and_baseline_are_chosen_within_each_size(write_run, tmp_path):
    for block in "pre_ln", "sas":
        for size, rate, loss in ("a", 1, 5), ("a", 2, 4), ("b", 1, 2), ("b", 2, 3):
            write_run(f"{block}-{size}-{rate}", [], block, size=size, val_loss=loss, overrides={"train.lr": rate})
    assert [(row["size"], row["train.lr"]) for row in read_best_rows(tmp_path)] == [("a", 2), ("b", 1)] * 2
    assert [(result.model, result.baseline) for result in differences(tmp_path, best=True)] == [
        ("SAS (size=a, train.lr=2)", "Pre-LN (size=a, train.lr=2)"),
        ("SAS (size=b, train.lr=1)", "Pre-LN (size=b, train.lr=1)"),
    ]


def test_constant_predictor_and_unigram_loss_are_never_best_or_bold(write_run, tmp_path):
    write_run("learned", [0.6], overrides={"train.lr": 1})
    write_run("unigram", [0.9], val_loss=7.0, overrides={"train.lr": 2})
    constant = write_run("constant", [0.5], overrides={"train.lr": 3})
    write_score(constant, GLUE_TASKS["mrpc"], 0, 0.812, status="constant")
    assert [row["mrpc"] for row in read_best_rows(tmp_path, "mrpc")] == [60]
    text = table(tmp_path, "latex", columns=["glue", "mrpc"])
    assert text.count(r"\textbf") == text.count(r"\textbf{60.0}") == 2


def test_block_without_an_eligible_row_stays_flagged(write_run, tmp_path):
    for rate, loss in (1, 9.0), (2, 8.0):
        write_run(str(rate), [], val_loss=loss, overrides={"train.lr": rate})
    text = table(tmp_path, best=True)
    assert "8.00 (f)" in text and "(b)" not in text and r"\textbf" not in table(tmp_path, "latex")
