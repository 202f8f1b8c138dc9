import json

import pytest

from cramming_sas import bench, cli
from cramming_sas.runtime import profiling
from tests.helpers import SMALL_RUN_ARGUMENTS


def test_bench_counts_the_matmuls_that_run(capsys, monkeypatch):
    monkeypatch.setattr("cramming_sas.commands.bench.MIN_SECONDS", 0)
    monkeypatch.setattr(profiling, "CPU_MATMULS", (64, 1))
    assert cli.main(["bench", *SMALL_RUN_ARGUMENTS, "blocks=[pre_ln,sas_p]", "--format", "json"]) == 0
    pre_ln, sas_p = json.loads(capsys.readouterr().out)["blocks"]
    d = 32
    length = 16
    mask_rate = 0.25
    keys_and_values = 2 * d * d
    other_matmuls = 8 * d * d + 2 * length * d
    head = 400 * d
    assert pre_ln["flops_per_token"] == 6 * (2 * keys_and_values + (1 + mask_rate) * other_matmuls + mask_rate * head)
    assert pre_ln["relative_to_pre_ln"] == 1 and sas_p["tokens_per_day"] == sas_p["tokens_per_second"] * 86400
    assert sas_p["peak_memory_bytes"] > 16 * 20_000


def test_bench_amortizes_one_optimizer_step_over_a_full_batch(monkeypatch):
    monkeypatch.setattr(profiling, "CPU_MATMULS", (64, 1))
    monkeypatch.setattr("cramming_sas.commands.bench.time_interleaved", lambda functions, *_: [1.0] * len(functions))
    (block,) = bench(*SMALL_RUN_ARGUMENTS, "block=pre_ln", "train.batch_size=320", "micro_batch=8").blocks
    # Ten times the four micro-batches that were timed, and one update.
    assert block.tokens_per_second == pytest.approx(320 * 16 / 11)


def test_a_block_without_kernels_puts_every_block_on_torch(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(profiling, "CPU_MATMULS", (64, 1))
    monkeypatch.setattr("cramming_sas.commands.bench.MIN_SECONDS", 0)
    monkeypatch.setattr("cramming_sas.runtime.compilation.Compiler.is_enabled", False)
    (tmp_path / "mine.py").write_text("from cramming_sas.model import SasP\n\nclass Mine(SasP): ...\n")
    (tmp_path / "study.yaml").write_text(f"block: {tmp_path / 'mine.py'}:Mine\n")
    arguments = "model.heads=1", "compile=auto", "precision=fp16", f"config={tmp_path / 'study.yaml'}"
    result = bench(*SMALL_RUN_ARGUMENTS, *arguments)
    assert (result.backend, len(result.blocks)) == ("torch", 1) and "do not cover block=" in caplog.text
