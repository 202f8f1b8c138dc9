import shutil
from types import SimpleNamespace

import pytest

from cramming_sas import cli, load_settings, plan
from cramming_sas.commands.bench import count_flops_per_token
from cramming_sas.pretraining.estimates import (
    estimate_flops_per_token,
    estimate_memory_bytes,
    estimate_run_bytes,
    estimate_step_count,
)
from cramming_sas.runtime.setup import build_runtime
from tests.helpers import make_train_module, read_json


@pytest.fixture(autouse=True)
def _use_large_disk(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**12))


def test_timed_dry_run_estimates_the_day(monkeypatch, empty_cache, tmp_path):
    monkeypatch.setattr("cramming_sas.commands.plan.estimate_tokens_per_second", lambda *_: 1e6)
    result = plan(load_settings(f"out={tmp_path}", "precision=fp32"))
    assert result.estimates["device"].endswith(", fp32") and result.estimates["download"] == "about 266.11 GB"
    assert result.estimates["training"].startswith("about 86.4B tokens in 24:00:00 (1M tokens/s), ")
    assert result.estimates["training"].endswith(" steps, 0.91 passes over the data")
    assert result.disk_bytes[empty_cache] == pytest.approx(2 * 1.1 * 86.4e9)
    assert all(f"{label}: about" in result.render() for label in ("preparation", "memory"))


def test_step_estimate_follows_the_batch_ramp(small_run_arguments, finished_run):
    expected = read_json(finished_run / "summary.json")["steps"]
    assert estimate_step_count(load_settings(*small_run_arguments), 8000) == pytest.approx(expected, abs=1)


def test_estimates_include_the_generator_of_replaced_token_detection():
    plain, detecting = make_train_module(), make_train_module("train.detection_weight=1")
    flop_ratio = estimate_flops_per_token(detecting.settings) / estimate_flops_per_token(plain.settings)
    assert flop_ratio == pytest.approx(count_flops_per_token(detecting) / count_flops_per_token(plain), rel=0.25)
    size_ratio = len(detecting.gradient_buffer.gradients) / len(plain.gradient_buffer.gradients)
    assert estimate_run_bytes(detecting.settings) / estimate_run_bytes(plain.settings) == pytest.approx(
        size_ratio, rel=0.05
    )
    assert estimate_memory_bytes(detecting.settings, plain.runtime) > estimate_memory_bytes(
        plain.settings, plain.runtime
    )


def test_dry_run_shows_settings_parameters_data_and_disk_and_does_nothing(tmp_path, empty_cache, capsys):
    for option in "--dry-run", "--help":
        assert cli.main(["pretrain", "block=pre_ln", "budget=5Btok", f"out={tmp_path / 'run'}", option]) == 0
        output = capsys.readouterr().out
        assert "train.weight_decay=0.01\n" in output and "parameters: 119,589,889" in output
        assert "5B tokens of monology/pile-uncopyrighted" in output and f"10.00 GB in {empty_cache}" in output
    assert cli.main(["pretrain", "budget=20Btok", "data.tokens=5Btok", "--dry-run"]) == 0
    assert "4.0 passes" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_dry_run_of_the_other_commands(small_run_arguments, corpus, finished_run, tmp_path, capsys):
    assert cli.main(["compare", *small_run_arguments, "blocks=[sas,pre_ln]", f"out={tmp_path}", "--dry-run"]) == 0
    assert capsys.readouterr().out.count("already prepared") == 2
    assert (
        cli.main(["finetune", *small_run_arguments, f"checkpoint={finished_run}", "glue.tasks=[rte,cola]", "--dry-run"])
        == 0
    )
    parameters = read_json(finished_run / "summary.json")["parameters"]
    assert f"parameters: {parameters:,}\ndata: 96 training examples" in capsys.readouterr().out
    assert cli.main(["prepare", *small_run_arguments, "data.row_length=17", "--dry-run"]) == 0
    assert "estimated from a sample" in capsys.readouterr().out and not list(tmp_path.iterdir())


@pytest.mark.gpu
def test_memory_estimate_is_near_the_peak_on_a_gpu(tmp_path):
    settings = load_settings(f"out={tmp_path}", "compile=false")
    runtime, result = build_runtime(settings), plan(settings)
    assert "GPU memory: about" in result.render()
    estimated_bytes = estimate_memory_bytes(settings, runtime)
    assert 0.3 < estimated_bytes / runtime.device.get_peak_memory_bytes() < 3


def test_dry_run_of_a_users_task(finished_run, tmp_path, capsys):
    (tmp_path / "t.csv").write_text("text,label\n" + "".join(f"text {index},{index % 2}\n" for index in range(20)))
    assert cli.main(["finetune", f"checkpoint={finished_run}", f"task.train_file={tmp_path}/t.csv", "--dry-run"]) == 0
    assert f"data: 18 training examples of {tmp_path}/t.csv" in capsys.readouterr().out
