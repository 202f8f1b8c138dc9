import shutil
from types import SimpleNamespace

import pytest

from cramming_sas import cli, load_settings, plan, plan_study
from cramming_sas.config.units import format_duration
from cramming_sas.pretraining.estimates import (
    estimate_memory_bytes,
    estimate_run_bytes,
    estimate_step_count,
)
from cramming_sas.runtime.setup import build_runtime
from cramming_sas.tasks.glue import GLUE_TASKS
from tests.helpers import make_train_module, read_json, write_score


@pytest.fixture(autouse=True)
def _use_large_disk(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**12))


def test_given_speed_plans_a_day_on_another_machine(monkeypatch, empty_cache, tmp_path):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**10))
    monkeypatch.setattr("cramming_sas.commands.plan.build_runtime", None)
    result = plan(load_settings(f"out={tmp_path}"), tokens_per_second=1e6)
    assert result.estimates["download"] == "about 266.11 GB" and result.seconds["pretraining"] == 86_400
    assert result.estimates["pretraining"].startswith("about 24:00:00, for 86.4B tokens at 1M tokens/s, ")
    assert result.estimates["pretraining"].endswith(" steps, 0.91 passes over the data")
    assert result.disk_bytes[empty_cache] == pytest.approx(2 * 1.1 * 86.4e9)
    assert "10 GB free, which is too little" in result.render()


def test_measured_speed_plans_within_this_machines_disk(monkeypatch, empty_cache, tmp_path, caplog):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**11))
    monkeypatch.setattr("cramming_sas.commands.plan.estimate_speeds", lambda *_: [1e6])
    result = plan(load_settings(f"out={tmp_path}", "precision=fp32"))
    assert result.estimates["device"].endswith(", fp32") and result.disk_bytes.total() < 10**11
    assert caplog.text.count("will repeat its data") == 1


def test_sweep_has_one_line_for_each_run_and_totals(empty_cache, tmp_path):
    arguments = "size=tiny", "blocks=[pre_ln,sas_p]", "sweep.budget=[1h,2h]", "seeds=[0,1]", f"out={tmp_path}"
    result = plan_study(*arguments, tokens_per_second=1e6)
    text = result.render()
    assert text.count("model.width=") == 1 and "  budget: 1h, 2h\n" in text and len(text.splitlines()) < 80
    rows = {row[0]: row for row in result.table[1:]}
    assert len(rows) == 8 and rows["sas_p-budget=2h-seed1"][2:6] == ["1M", "7.2B", "0.91", "2:00:00"]
    assert rows["pre_ln-budget=2h-seed1"][2].endswith("k")
    assert result.seconds["pretraining"] == pytest.approx(12 * 3600)
    # 949,098 examples, 5 epochs and 3 seeds, in steps of 32 examples and 5 ms.
    assert result.seconds["fine-tuning"] == pytest.approx(8 * 949_098 * 15 / 32 * 0.005)
    assert result.disk_bytes[empty_cache] == pytest.approx(2 * 1.1 * 7.2e9)  # both budgets read one corpus
    assert f"total time: about {format_duration(sum(result.seconds.values()))}\n" in text
    assert plan_study(*arguments, command="prepare", tokens_per_second=1e6).disk_bytes == {
        empty_cache: result.disk_bytes[empty_cache]
    }
    assert not list(tmp_path.iterdir())


def test_completed_work_is_not_counted(small_run_arguments, finished_run, tmp_path):
    arguments = *small_run_arguments, "blocks=[sas_p,sas]", "glue.tasks=[rte]", "glue.seeds=[0,1]", f"out={tmp_path}"
    before = plan_study(*arguments, tokens_per_second=100)
    write_score(shutil.copytree(finished_run, tmp_path / "sas_p-seed0"), GLUE_TASKS["rte"], 0, 0.5)
    after = plan_study(*arguments, tokens_per_second=100)
    assert [row[-1] for row in after.table[1:]] == ["finished", "new"]
    assert after.seconds["pretraining"] == pytest.approx(before.seconds["pretraining"] / 2, rel=0.02)
    assert after.seconds["fine-tuning"] == pytest.approx(before.seconds["fine-tuning"] * 3 / 4, rel=0.02)
    assert after.disk_bytes[tmp_path] < before.disk_bytes[tmp_path]


def test_tuned_protocol_counts_its_search_and_transfer(tmp_path):
    arguments = "size=tiny", "block=sas", "glue.tasks=[rte]", "glue.seeds=[0]", "glue.protocol=tuned", f"out={tmp_path}"
    rte_examples = 4 * (2 + 3) * 0.9 * 2490 + 3 * 2490
    mnli_examples = 4 * 3 * 0.9 * 100_000 + 3 * 392_702
    seconds = plan_study(*arguments, tokens_per_second=1e7).seconds["fine-tuning"]
    assert seconds == pytest.approx((rte_examples + mnli_examples) / 32 * 0.005)


@pytest.mark.parametrize("speed", ["0", "-5", "fast", "nan"])
def test_invalid_speed_is_rejected(speed, capsys):
    with pytest.raises(SystemExit):
        cli.main(["pretrain", "--dry-run", f"--tokens-per-second={speed}"])
    assert "expected a positive number" in capsys.readouterr().err


def test_step_estimate_follows_the_batch_ramp(small_run_arguments, finished_run):
    expected = read_json(finished_run / "summary.json")["steps"]
    assert estimate_step_count(load_settings(*small_run_arguments), 8000) == pytest.approx(expected, abs=1)


def test_estimates_include_the_generator_of_replaced_token_detection():
    plain = make_train_module()
    detecting = make_train_module("train.detection_weight=1")
    size_ratio = len(detecting.gradient_buffer.gradients) / len(plain.gradient_buffer.gradients)
    assert estimate_run_bytes(detecting.settings) / estimate_run_bytes(plain.settings) == pytest.approx(
        size_ratio, rel=0.05
    )
    assert estimate_memory_bytes(detecting.settings, plain.runtime) > estimate_memory_bytes(
        plain.settings, plain.runtime
    )


def test_dry_run_shows_settings_parameters_data_and_disk_and_does_nothing(tmp_path, empty_cache, capsys):
    for options in ["--dry-run", "--tokens-per-second", "600k"], ["--help"]:
        assert cli.main(["pretrain", "block=pre_ln", "budget=5Btok", f"out={tmp_path / 'run'}", *options]) == 0
        output = capsys.readouterr().out
        assert "train.weight_decay=0.01\n" in output and "parameters: 119,589,889" in output
        assert "5B tokens of monology/pile-uncopyrighted" in output and f"10.00 GB in {empty_cache}" in output
    assert cli.main(["pretrain", "budget=20Btok", "data.tokens=5Btok", "--dry-run", "--tokens-per-second=1e6"]) == 0
    assert "4.0 passes" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_dry_run_of_the_other_commands(small_run_arguments, corpus, finished_run, tmp_path, capsys):
    assert cli.main(["compare", *small_run_arguments, "blocks=[sas,pre_ln]", f"out={tmp_path}", "--dry-run"]) == 0
    assert capsys.readouterr().out.count("already prepared") == 1
    assert (
        cli.main(["finetune", *small_run_arguments, f"checkpoint={finished_run}", "glue.tasks=[rte,cola]", "--dry-run"])
        == 0
    )
    parameters = read_json(finished_run / "summary.json")["parameters"]
    assert f"5 epochs, 3 seeds\nparameters: {parameters:,}\n" in (output := capsys.readouterr().out)
    assert "data: 96 training examples" in output
    assert cli.main(["prepare", *small_run_arguments, "data.row_length=17", "--dry-run"]) == 0
    assert "estimated from a sample" in capsys.readouterr().out and not list(tmp_path.iterdir())


@pytest.mark.gpu
def test_memory_estimate_is_near_the_peak_on_a_gpu(tmp_path):
    settings = load_settings(f"out={tmp_path}", "compile=false")
    runtime = build_runtime(settings)
    result = plan(settings)
    assert "GPU memory: about" in result.render()
    estimated_bytes = estimate_memory_bytes(settings, runtime)
    assert 0.3 < estimated_bytes / runtime.device.get_peak_memory_bytes() < 3


def test_dry_run_of_a_users_task(finished_run, tmp_path, capsys):
    (tmp_path / "t.csv").write_text("text,label\n" + "".join(f"text {index},{index % 2}\n" for index in range(20)))
    assert cli.main(["finetune", f"checkpoint={finished_run}", f"task.train_file={tmp_path}/t.csv", "--dry-run"]) == 0
    assert f"data: 18 training examples of {tmp_path}/t.csv" in capsys.readouterr().out


def test_task_files_are_counted(small_run_arguments, tmp_path):
    for name, row_count in ("short", 20), ("long", 40):
        rows = "".join(f"text {index},{index % 2}\n" for index in range(row_count))
        (tmp_path / f"{name}.csv").write_text(f"text,label\n{rows}")
        (tmp_path / f"{name}.yaml").write_text(f"train_file: {name}.csv")
    tasks = f"tasks=[{tmp_path}/short.yaml,{tmp_path}/long.yaml]"
    result = plan_study(*small_run_arguments, "block=sas", tasks, f"out={tmp_path / 'study'}", tokens_per_second=100)
    assert [line.split()[0] for line in result.data[-2:]] == ["18", "36"] and result.seconds["fine-tuning"] > 0


def test_task_that_is_only_scored_adds_no_training_time(small_run_arguments, tmp_path):
    (tmp_path / "pairs.csv").write_text(
        "sentence_good,sentence_bad\na goat ran,goat a ran\nthe sea rose,sea the rose\n"
    )
    task = "task.type=minimal_pairs", f"task.validation_file={tmp_path / 'pairs.csv'}", "glue.tasks=[]"
    result = plan_study(*small_run_arguments, "block=sas", *task, f"out={tmp_path / 'study'}", tokens_per_second=100)
    assert result.seconds["fine-tuning"] == 0
