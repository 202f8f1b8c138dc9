import json
import shutil

import pytest

from cramming_sas import UserError, cli, compare, table, write_report
from tests.helpers import read_json, start_command, wait_for_exit

ONE_JOB = "glue.tasks=[rte]", "glue.seeds=[0]", "glue.epochs=1"


def test_compare_prints_the_table_and_is_idempotent(small_run_arguments, tmp_path, capsys):
    command = [
        "compare",
        *small_run_arguments,
        "blocks=[sas_p,pre_ln]",
        "--format",
        "json",
        "seeds=[0,1]",
        "glue.seeds=[0]",
    ]
    command += ["glue.epochs=1", "glue.tasks=[rte,stsb]", f"out={tmp_path}"]
    assert cli.main(command) == 0
    first = capsys.readouterr().out
    assert [(row["model"], row["pretraining_seeds"]) for row in json.loads(first)] == [("Pre-LN", 2), ("SAS-P", 2)]
    assert "STS-B + RTE" in (tmp_path / "report" / "index.html").read_text()
    stored = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/[gm]*/**/*.*")}
    assert cli.main(command) == 0 and capsys.readouterr().out == first
    assert stored == {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/[gm]*/**/*.*")}


def test_compare_checks_glue_before_pretraining(small_run_arguments, tmp_path, capsys):
    assert (
        cli.main(["compare", *small_run_arguments, f"glue.source={tmp_path / 'absent'}", f"out={tmp_path / 'out'}"])
        == 2
    )
    assert "is not a directory" in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_demo_ends_with_a_table_flagged_as_generated(tmp_path, capsys):
    shorter = ["budget=10ktok", "data.sample_bytes=200000", "glue.max_train_rows=32", "glue.seeds=[0]"]
    assert cli.main(["demo", f"out={tmp_path}", *shorter]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines[2:4]] == ["Pre-LN", "SAS-P"] and "generated data" in lines[-1]


@pytest.fixture
def without_figures(monkeypatch):
    monkeypatch.setattr("cramming_sas.report.html.draw_figures", lambda *_: [])


def test_sweep_by_loss_alone_is_plotted_and_resumes(small_run_arguments, tmp_path):
    arguments = *small_run_arguments, "blocks=[pre_ln]", "glue.tasks=[]", "glue.source=absent", "budget=2ktok"
    directories = compare(*arguments, "model.qk_norm=true", "sweep.train.lr=[1e-2,2e-3]", f"out={tmp_path}")
    assert [path.name for path in directories] == ["pre_ln-train.lr=0.01-seed0", "pre_ln-train.lr=0.002-seed0"]
    header, _, *rows = table(tmp_path).splitlines()
    assert "GLUE" not in header and [row.split()[1] for row in rows[:2]] == ["(train.lr=0.002)", "(train.lr=0.01)"]
    assert "Loss against train.lr" in (tmp_path / "report/index.html").read_text()


@pytest.mark.usefixtures("without_figures")
def test_fine_tuning_sweep_shares_its_pretraining(small_run_arguments, tmp_path):
    arguments = *small_run_arguments, "block=sas", *ONE_JOB, f"out={tmp_path}"
    (run,) = compare(*arguments, "sweep.glue.lr=[1e-3]")
    run_id = read_json(run / "summary.json")["id"]
    assert (
        compare(*arguments, "sweep.glue.lr=[0.001,1e-4]") == [run] and read_json(run / "summary.json")["id"] == run_id
    )
    rows = json.loads(table(tmp_path, "json"))
    assert [(row["model"], row["trials"]) for row in rows] == [("SAS (glue.lr=0.0001)", 1), ("SAS (glue.lr=0.001)", 1)]


@pytest.mark.usefixtures("without_figures")
def test_added_block_joins_the_table_and_the_report_with_its_options(small_run_arguments, tmp_path, capsys):
    command = "compare", *small_run_arguments, "glue.tasks=[]", "budget=2ktok", f"out={tmp_path}", "--format", "json"
    assert cli.main([*command, "block=sas", "sweep.train.lr=[1e-6,1e-2]"]) == 0
    capsys.readouterr()
    assert cli.main([*command, "block=pre_ln", "--best", "--metric", "loss", "--baseline", "sas"]) == 0
    assert [row["model"] for row in json.loads(capsys.readouterr().out)] == ["Pre-LN", "SAS (train.lr=0.01)"]
    assert "Against SAS (train.lr=0.01)" in (tmp_path / "report/index.html").read_text()


@pytest.mark.parametrize(("option", "suggestion"), [({"baseline": "sass"}, "sas"), ({"metric": "rtee"}, "rte")])
def test_report_options_are_checked_before_pretraining(small_run_arguments, tmp_path, option, suggestion):
    with pytest.raises(UserError, match=f"Did you mean '{suggestion}'"):
        compare(*small_run_arguments, "block=sas", *ONE_JOB, f"out={tmp_path / 'out'}", **option)
    assert not (tmp_path / "out").exists()


def test_ranks_of_a_spread_launch_take_whole_runs(small_run_arguments, corpus, tmp_path):
    command = "compare", *small_run_arguments, "block=pre_ln", "seeds=[0,1,2]", "glue.tasks=[]", "spread=true"
    processes = [
        start_command(
            *command, f"out={tmp_path}", output=tmp_path / f"{rank}.log", RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2"
        )
        for rank in "01"
    ]
    assert list(map(wait_for_exit, processes)) == [0, 0]
    logs = [(tmp_path / f"{rank}.log").read_text() for rank in "01"]
    assert sum(log.count("Warming up") for log in logs) == 3 and all("Warming up" in log for log in logs)
    (row,) = json.loads(table(tmp_path, "json"))
    assert (row["pretraining_seeds"], row["device_count"]) == (3, 1) and (tmp_path / "report/index.html").exists()


@pytest.mark.usefixtures("without_figures")
def test_resume_after_corrupt_manifest(small_run_arguments, tmp_path):
    arguments = *small_run_arguments, "block=sas", *ONE_JOB, f"out={tmp_path}"
    (run,) = compare(*arguments)
    expected = table(run)
    manifest = run / "glue/model.json"
    for content in "{", '{"format": "finetuning", "version": 2}':
        manifest.write_text(content)
        with pytest.raises(UserError, match="remove it"):
            table(run)
    manifest.unlink()
    assert table(run) == expected
    compare(*arguments)
    assert manifest.exists() and table(run) == expected
    (run / "summary.json").unlink()
    assert table(run) == expected and write_report(run).exists()


def test_report_skips_a_corrupt_log_line_and_a_missing_summary(finished_run, tmp_path, caplog):
    run, other = (shutil.copytree(finished_run, tmp_path / name) for name in "ab")
    lines = (run / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    (run / "metrics.jsonl").write_bytes(b"".join([*lines[:3], b"\0\0\xff" + lines[3], b"[]\n", b"{}\n", *lines[4:]]))
    (other / "summary.json").unlink()
    assert "Loss against time" in write_report(tmp_path).read_text()
    assert "3 damaged line(s), the first at line 4" in caplog.text and "b/summary.json is missing" in caplog.text
