import copy
import cProfile
import csv
import io
import json
import pstats
import shutil
import statistics
import subprocess

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cramming_sas import UserError, table
from cramming_sas.report.published import build_published_rows
from cramming_sas.report.results import read_results
from cramming_sas.tasks.glue import GLUE_TASKS
from tests.helpers import read_json, write_score
from tests.report.conftest import write_task_score


def read_table_rows(*directories):
    return json.loads(table(directories, "json"))


def test_glue_is_the_mean_of_nine_with_the_deviation_over_seeds(write_run):
    run = write_run("a", [0.5, 0.6, 0.7])
    write_score(run, GLUE_TASKS["mnli"], 0, 0.95)
    write_score(run, GLUE_TASKS["wnli"], 0, 0.0)
    (row,) = read_table_rows(run)
    assert (row["glue"], row["deviation"]) == pytest.approx((190 / 3, statistics.stdev([60, 60, 70])))
    assert (row["mnli_matched"], row["rte"], row["wnli"], row["comparable"]) == pytest.approx((75, 60, 0, True))


def test_pretraining_seeds_pool_and_copies_do_not_count_twice(write_run, tmp_path):
    shutil.copytree(write_run("a", [0.5, 0.6]), tmp_path / "copy")
    write_run("b", [0.7, 0.8], seed=1)
    (row,) = read_table_rows(tmp_path, tmp_path / "a")
    assert (row["glue"], row["pretraining_seeds"], row["trials"]) == pytest.approx((65, 2, 4))


def test_two_timed_runs_of_one_seed_are_two_models(write_run):
    (row,) = read_table_rows(write_run("a", [0.5], tokens=1000), write_run("b", [0.7], tokens=1100))
    assert (row["glue"], row["pretraining_seeds"]) == pytest.approx((60, 2))


def test_other_settings_and_devices_get_their_own_named_rows(write_run):
    names = [row["model"] for row in read_table_rows(write_run("a", [0.5]), write_run("b", [0.5], lr=1e-3))]
    assert names == ["SAS-P (glue.lr=0.0001)", "SAS-P (glue.lr=0.001)"]
    assert "8 × " in table([write_run("c", [0.5]), write_run("d", [0.5], seed=1, device_count=8)]).splitlines()[-1]


def test_speed_is_relative_to_pre_ln_on_the_same_device(write_run):
    runs = (
        write_run("a", [0.5], tokens_per_second=1160),
        write_run("b", [], "pre_ln"),
        write_run("c", [], "sas", device="other"),
    )
    assert [(row["model"], row["speed"]) for row in read_table_rows(*runs)] == [
        ("Pre-LN", 1),
        ("SAS", None),
        ("SAS-P", 1.16),
    ]


@pytest.mark.parametrize(
    ("change", "speed"),
    [({"lr": 1}, 1), ({"muon_factor": 9}, 1), ({"muon_factor": 0}, None), ({"mask_rate": 0.5}, None)],
)
def test_speed_is_compared_only_where_the_recipe_costs_the_same(write_run, finished_run, change, speed):
    settings = read_json(finished_run / "summary.json")["settings"]
    settings["train"] |= change
    assert read_table_rows(write_run("a", [], "pre_ln"), write_run("b", [], settings=settings))[1]["speed"] == speed


@pytest.mark.parametrize(
    ("change", "flag", "has_mean"),
    [
        ({"status": "constant"}, "c", True),
        ({"rows": {"train": 100}}, "u", True),
        ({"status": "diverged"}, "d", False),
        ({"fingerprint": "other"}, "x", False),
        (None, "m", False),
    ],
)
def test_flags_appear_in_every_format(write_run, change, flag, has_mean):
    run = write_run("a", [0.5, 0.6])
    (run / "glue/mrpc/seed1.json").unlink()
    if change:
        write_score(run, GLUE_TASKS["mrpc"], 1, 0.812, **change)
    (row,) = read_table_rows(run)
    assert (row["glue"] is not None, row["comparable"]) == (has_mean, False) and "mrpc " in row["notes"]
    assert next(csv.DictReader(io.StringIO(table([run], "csv"))))["notes"] == row["notes"]
    for name, mark in ("terminal", f"({flag})"), ("md", f"({flag})"), ("latex", rf"\textsuperscript{{{flag}}}"):
        assert table([run], name).count(mark) == 2  # at the task, and in the legend


def test_diverged_pretraining_seed_is_flagged(write_run):
    (row,) = read_table_rows(write_run("a", [0.5]), write_run("b", [], seed=1, status="diverged"))
    assert row["glue"] is None and "diverged" in row["notes"]


def test_labels_are_escaped_in_every_format(write_run):
    run = write_run("=a_b|<i>&{x}%[y]", [0.5], pretrained=False)
    assert r"| =a\_b\|\<i\>\&{x}%\[y\] |" in table([run], "md")
    assert r"=a\_b\textbar{}\textless{}i\textgreater{}\&\{x\}\%{[}y{]} &" in table([run], "latex")
    assert table([run], "csv").splitlines()[1].startswith("'=a_b")
    assert run.name in table([run])


def test_published_rows_are_optional_and_match_their_means(write_run):
    run = write_run("a", [0.5])
    assert "published" not in table([run]) and "SAS-P (published)" in table([run], published=True)
    for row in build_published_rows():
        if row.glue:
            assert statistics.fmean(s for cell in row.tasks.values() for s in cell.scores if s) == pytest.approx(
                row.glue, abs=0.1
            )


def test_invalid_paths_and_files_are_rejected(write_run, tmp_path):
    for path, message in (tmp_path / "absent", "does not exist"), (tmp_path, "No run or scores"):
        with pytest.raises(UserError, match=message):
            table([path])
    file = write_run("a", [0.5]) / "glue/rte/seed0.json"
    for content, message in ('{"format": "score", "version": 99}', "Upgrade cramming-sas"), ("{", "is corrupt"):
        file.write_text(content)
        with pytest.raises(UserError, match=message):
            table([tmp_path])


def test_scores_from_other_data_are_two_rows_in_either_order(write_run):
    first = write_run("a", [0.5])
    second = write_run("b", [0.7])
    write_score(second, GLUE_TASKS["rte"], 0, 0.7, fingerprint="other")
    assert [row["rte"] for row in read_table_rows(first, second)] == [50, 70]
    assert table([first, second]) == table([second, first])


def test_repeated_seed_with_other_scores_is_not_overwritten(write_run):
    rows = read_table_rows(write_run("cpu", [0.5]), write_run("gpu", [0.7]))
    assert [(row["model"], row["glue"]) for row in rows] == [
        ("SAS-P (directory=cpu)", 50),
        ("SAS-P (directory=gpu)", 70),
    ]


def test_runs_are_found_at_any_depth_and_an_empty_argument_is_reported(write_run, tmp_path, caplog):
    write_run("studies/first/sas-seed0", [0.5], "sas")
    (tmp_path / "studies/loop").symlink_to(tmp_path / "studies")
    (tmp_path / "empty").mkdir()
    rows = read_table_rows(write_run("a", [0.5]), tmp_path / "studies", tmp_path / "empty")
    assert [row["model"] for row in rows] == ["SAS", "SAS-P"] and "empty has no run or scores" in caplog.text


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"status": "unfinished"}, ["| SAS-P | (n) |", "(n) not finished"]),
        ({"status": "diverged"}, ["| SAS-P | (d) |"]),
        ({"val_loss": 7.0}, ["7.00 (f)", "(f) frequencies"]),
        ({"backend_fallback": "no C++ compiler"}, ["| SAS-P | (o) |", "(o) fallback", "(no C++ compiler)"]),
        ({"passes_over_data": 4.8}, ["| SAS-P | (e) |", "8k, 4.8 passes", "(e) repeated data"]),
    ],
)
def test_state_of_pretraining_is_marked(write_run, changes, expected):
    text = table(write_run("a", [], **changes), "md")
    assert [part for part in expected if part not in text] == []
    assert "(e)" not in table(write_run("single", [], passes_over_data=1.0001))


def test_losses_from_different_corpora_are_marked(write_run):
    first = write_run("a", [], "pre_ln", val_loss=3.0)
    longer = write_run("b", [], val_loss=2.5, data_fingerprint="longer", overrides={"data.tokens": 99})
    other = write_run("c", [], "sas", val_loss=2.0, source="/home/me/notes", overrides={"data.contents": "other"})
    assert "(A)" not in table([first, longer])
    text = table([first, longer, other])
    assert "3.00 (A)" in text and "2.50 (A)" in text and "2.00 (B)" in text and "(B) masked-LM loss on notes " in text
    assert [line.count(r"\textbf") for line in table([first, longer, other], "latex").splitlines()[6:9]] == [0, 0, 1]


def test_settings_in_which_rows_differ_are_shown(write_run):
    runs = write_run("a", [], "pre_ln", overrides={"train.lr": 1e-3}), write_run("b", [])
    assert [line.split()[-1] for line in table(runs).splitlines()[2:]] == ["train.lr=0.001", "train.lr=0.003"]
    assert [row["train.lr"] for row in read_table_rows(*runs)] == [1e-3, 3e-3]


@settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.permutations([1e-5, 3e-4, 0.002, 2.0, 10.0]))
def test_swept_values_sort_numerically_whatever_their_directories(write_run, rates):
    runs = [write_run(str(index), [], overrides={"train.lr": rate}) for index, rate in enumerate(rates)]
    assert [row["train.lr"] for row in read_table_rows(*runs)] == sorted(rates)


def test_latex_has_booktabs_used_columns_bold_and_deviations(write_run):
    runs = write_run("a", [0.5, 0.6], "pre_ln"), write_run("b", [0.7, 0.8], rollbacks=1)
    text = table(runs, "latex")
    assert r"\toprule" in text and r"\hline" not in text and "Device" not in text and "WNLI" not in text
    lines = table(runs, "latex", columns=["rte"], deviations=True).splitlines()
    assert lines[4:8] == [
        r"Model & RTE \\",
        r"\midrule",
        r"Pre-LN & 55.0{\scriptsize$\pm$7.1} \\",
        r"SAS-P\textsuperscript{r} & \textbf{75.0}{\scriptsize$\pm$7.1} \\",
    ]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex, with booktabs")
def test_latex_compiles_within_the_text_width(write_run, tmp_path):
    runs = write_run("[a]*_b\\input{x}|<i>&%#$~^é", [-0.1, 0.2], pretrained=False), write_run("b", [0.7], rollbacks=1)
    body = table(runs, "latex", published=True, deviations=True)
    document = "\n".join([r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}\begin{table}", body])
    (tmp_path / "paper.tex").write_text(document + "\n" + r"\end{table}\end{document}", encoding="utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "paper.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, check=False)
    assert result.returncode == 0 and b"Overfull" not in result.stdout, result.stdout


def test_row_with_one_pretraining_seed_is_flagged_among_rows_with_several(write_run):
    single = write_run("a", [0.5], "sas")
    assert "(s)" not in table([single, write_run("b", [0.5])])
    lines = table([single, write_run("b", [0.5]), write_run("c", [0.6], seed=1)]).splitlines()
    assert [line.split()[:2] for line in lines[2:4]] == [["SAS", "(s)"], ["SAS-P", "55.0±7.1"]]


def test_block_options_are_in_the_label(write_run):
    run = write_run("a", [], "gated", overrides={"model.block_options": {"gate_scale": 2}, "model.code_hash": "0a"})
    assert read_table_rows(run)[0]["model"] == "gated (model.block_options.gate_scale=2)"
    assert table(run, columns=["flops"]).split()[-1].startswith("~")


def test_adapted_third_party_model_is_named_after_its_origin(write_run):
    changes = {
        "origin": {"name": "org/bert", "tokens": None},
        "overrides": {"init": "0a", "model.block": "third_party"},
    }
    _, row = read_table_rows(write_run("a", [0.5]), write_run("b", [0.6], "bert", **changes))
    assert (row["model"], row["glue"], row["flops"], row["speed"]) == ("org/bert, adapted", 60, None, None)
    assert "token count is unknown" in row["notes"]


def test_tasks_with_their_own_hyperparameters_and_seeds_share_a_row(write_run):
    run = write_run("a", [0.5, 0.6])
    write_task_score(run, "ner", 0, {"span_f1": 0.7}, settings={"lr": 0.1, "epochs": 9})
    write_task_score(run, "blimp", 0, {"accuracy": 0.8}, settings={"epochs": 0})
    (row,) = read_table_rows(run)
    assert (row["glue"], row["ner"], row["blimp"], row["notes"]) == (pytest.approx(55), 70, 80, "")
    assert "blimp (accuracy)  ner (span_f1)" in table(run)


def test_untrained_score_joins_every_row_of_a_finetuning_sweep(write_run):
    runs = [write_run("a", [0.5], lr=0.1), write_run("b", [0.6], lr=0.2)]
    write_task_score(runs[0], "blimp", 0, {"accuracy": 0.8}, settings={"epochs": 0})
    assert [(row["glue.lr"], row["rte"], row["blimp"]) for row in read_table_rows(*runs)] == [
        (0.1, 50, 80),
        (0.2, 60, 80),
    ]


def test_glue_tasks_with_different_hyperparameters_do_not_form_a_mean(write_run):
    runs = [write_run("a", [0.5], lr=0.1), write_run("b", [0.6], lr=0.2)]
    shutil.rmtree(runs[0] / "glue/rte")
    for task in {task.name for task in (runs[1] / "glue").glob("*/")} - {"rte"}:
        shutil.rmtree(runs[1] / "glue" / task)
    assert [row["glue"] for row in read_table_rows(*runs)] == [None, None]


def test_task_that_one_pretraining_seed_lacks_is_flagged(write_run):
    runs = [write_run("a", [0.5]), write_run("b", [0.6], seed=1)]
    write_task_score(runs[0], "ner", 0, {"span_f1": 0.7})
    (row,) = read_table_rows(*runs)
    assert (row["glue"], row["notes"]) == (pytest.approx(55), "ner missing")


def test_truncated_and_leaked_examples_are_counted(write_run):
    run = write_run("a", [0.5])
    counts = {"truncated_rows": {"train": 1200, "validation": 3}, "leaked_rows": 7}
    write_task_score(run, "topics", 0, {"accuracy": 0.9}, **counts)
    text = table(run)
    assert "90.0 (wl)" in text and "(topics 1,200 of 2,000 train, 3 of 50 validation)" in text and "(topics 7)" in text
    assert read_table_rows(run)[0]["notes"] == (
        "topics truncated (1,200 of 2,000 train, 3 of 50 validation); topics leaked (7)"
    )


def test_seeds_with_different_truncation_do_not_pool(write_run, tmp_path):
    for seed, length in enumerate([64, 256]):
        definition = {"metrics": ["accuracy"], "max_length": length}
        fields = {"definition": definition, "truncated_rows": {"train": 1}, "arguments": {"task.max_length": length}}
        write_task_score(write_run(f"a{seed}", [], seed=seed), "topics", 0, {"accuracy": 0.9}, **fields)
    assert [row["task.max_length"] for row in read_table_rows(tmp_path)] == [64, 256]


def test_tuned_legend_mentions_transfer_only_for_tasks_that_use_it(write_run):
    run = write_run("a", [0.5])
    tuned = {"protocol": "tuned"}
    write_task_score(run, "topics", 0, {"accuracy": 0.9}, settings=tuned, selection={"started_from": None})
    legend = table(run).splitlines()[-1]
    assert legend.startswith("(t) tuned") and "MNLI" not in legend
    assert "STS-B starts from MNLI and is scored by spearmanr; RTE starts from MNLI;" in table([], published=True)


@pytest.mark.parametrize("swept_key", ["seed", "budget"])
def test_function_calls_grow_linearly_with_the_run_count(write_run, monkeypatch, swept_key):
    (original,) = read_results(write_run("a", [0.5], "pre_ln"))

    def count_calls(run_count):
        results = [copy.deepcopy(original) for _ in range(run_count)]
        for index, result in enumerate(results):
            result.summary["settings"][swept_key] = index
        monkeypatch.setattr("cramming_sas.report.aggregation.read_results", lambda _: results)
        with cProfile.Profile() as profile:
            for table_format in "latex", "json":
                table("unused", table_format, best=True)
        return pstats.Stats(profile).total_calls

    assert count_calls(80) < 4.1 * count_calls(20)
