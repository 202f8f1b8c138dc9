import itertools
import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForMaskedLM, AutoTokenizer

from cramming_sas import Diverged, Interrupted, UserError, compare, load_settings, pretrain, table
from cramming_sas.corpus.building import packing
from cramming_sas.corpus.loading.verification import ShardVerifier
from cramming_sas.pretraining import corpus_sizing
from cramming_sas.pretraining.corpus_sizing import size_corpus_for_runs
from cramming_sas.pretraining.estimates import measure_tokens_per_second
from cramming_sas.pretraining.models import build_model
from cramming_sas.pretraining.train_module import TrainModule
from cramming_sas.pretraining.trainer import Trainer
from tests.helpers import read_json, read_metrics, read_weights, wait_for_step, write_jsonl


def test_run_directory(finished_run, small_run_arguments):
    summary = read_json(finished_run / "summary.json")
    lines = read_metrics(finished_run)
    assert (summary["status"], summary["block"], summary["tokens"]) == ("finished", "sas_p", 8000)
    assert [line["step"] for line in lines] == list(range(1, len(lines) + 1))
    assert [line["tokens"] for line in lines] == list(itertools.accumulate(16 * line["batch_size"] for line in lines))
    assert (lines[0]["batch_size"], lines[-2]["batch_size"], max(line["lr"] for line in lines)) == (8, 16, 3e-3)
    assert lines[-1]["val_loss"] == summary["val_loss"] < lines[0]["loss"] - 0.5
    assert load_settings(f"config={finished_run / 'config.yaml'}") == load_settings(
        *small_run_arguments, f"out={finished_run}"
    )
    model = AutoModelForMaskedLM.from_pretrained(finished_run / "model")
    inputs = AutoTokenizer.from_pretrained(finished_run / "model")("the [MASK] sailor", return_tensors="pt")
    assert model.num_parameters() == summary["parameters"] and model(**inputs).logits.shape[:2] == (1, 5)


def test_finished_run_is_not_repeated_and_other_settings_are_rejected(
    finished_run, small_run_arguments, caplog, tmp_path
):
    before = (finished_run / "summary.json").read_bytes()
    pretrain(
        load_settings(*small_run_arguments, f"out={finished_run}", "save_every=1h", "micro_batch=2", "budget=8000tok")
    )
    assert "has finished" in caplog.text
    with pytest.raises(UserError, match=r"train.lr: stored 0.003, requested 0.01"):
        pretrain(load_settings(*small_run_arguments, f"out={finished_run}", "train.lr=0.01"))
    (tmp_path / "other.txt").write_text("other text")
    with pytest.raises(UserError, match=r"data.contents"):
        pretrain(load_settings(*small_run_arguments, f"out={finished_run}", f"data.source={tmp_path / 'other.txt'}"))
    assert (finished_run / "summary.json").read_bytes() == before


def test_zero_budget_gives_the_initial_weights_and_a_separate_table_row(finished_run, small_run_arguments, tmp_path):
    arguments = (
        *small_run_arguments,
        "blocks=[pre_ln]",
        "budget=0tok",
        "glue.tasks=[rte]",
        "glue.seeds=[0]",
        f"out={tmp_path}",
    )
    (run,) = compare(*arguments)
    fresh = build_model(
        load_settings(*small_run_arguments, "block=pre_ln"), read_json(run / "model/config.json")["vocab_size"]
    )
    assert all(torch.equal(weight, fresh.get_parameter(name)) for name, weight in read_weights(run).items())
    untrained, trained = json.loads(table([run, finished_run], "json"))
    assert (untrained["model"], untrained["tokens"], untrained["trials"]) == ("Pre-LN, not pretrained", 0, 1)
    assert untrained["val_loss"] > trained["val_loss"] and trained["speed"] is None
    assert compare(*arguments) == [run]


@pytest.mark.parametrize("source", [".", "**/*"])
def test_own_files_stay_out_of_a_corpus_in_the_working_directory(
    small_run_arguments, texts, tmp_path, monkeypatch, source
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("cramming_sas.report.html.draw_figures", lambda *_: [])
    monkeypatch.setenv("CRAMMING_SAS_CACHE", "cache")
    write_jsonl(tmp_path / "text.jsonl", texts[:300])
    arguments = *small_run_arguments, f"data.source={source}", "budget=1ktok", "glue.tasks=[]", "out=runs/study"
    compare(*arguments, "blocks=[sas]")
    runs = compare(*arguments, "blocks=[sas,pre_ln]")
    (manifest_path,) = tmp_path.glob("cache/corpus-*/manifest.json")
    assert [Path(url).name for url, _ in read_json(manifest_path)["files"]] == ["text.jsonl"]
    assert len({read_json(run / "summary.json")["data_fingerprint"] for run in runs}) == 1


def test_foreign_files_are_not_overwritten(small_run_arguments, tmp_path):
    (tmp_path / "model").mkdir()
    with pytest.raises(UserError, match="would overwrite"):
        pretrain(load_settings(*small_run_arguments, f"out={tmp_path}"))


def test_warnings_come_before_training(small_run_arguments, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(Trainer, "train_step", lambda *_: None)
    with pytest.raises(Interrupted):
        pretrain(load_settings(*small_run_arguments, f"out={tmp_path}", "recipe=paper", "budget=5Mtok"))
    assert "will repeat its data" in caplog.text and "source has no more" in caplog.text and "plateau" in caplog.text


def test_exhausted_source_does_not_suggest_more_tokens(small_run_arguments, corpus, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(Trainer, "train_step", lambda *_: None)
    start_run(*small_run_arguments, f"out={tmp_path}", "budget=5Mtok", f"data.tokens={corpus.tokens}")
    assert "The source has no more" in caplog.text


def test_corpus_too_small_for_one_batch(small_run_arguments, tmp_path):
    with pytest.raises(UserError, match="too few for one batch"):
        pretrain(load_settings(*small_run_arguments, f"out={tmp_path}", "train.batch_size=100000"))


@pytest.fixture
def _use_simulated_clock(monkeypatch):
    """A sequence takes a second to train on and half a second to validate."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now, perf_counter=lambda: clock.now)
    for module in "pretraining.budget", "runtime.profiling":
        monkeypatch.setattr(f"cramming_sas.{module}.time", clock)
    for name, seconds in ("accumulate_gradients", 1.0), ("_validate_micro_batch", 0.5):

        def advance_clock(self, sequences, *rest, original=getattr(TrainModule, name), seconds=seconds):  # noqa: B008
            clock.now += seconds * len(sequences)
            return original(self, sequences, *rest)

        monkeypatch.setattr(TrainModule, name, advance_clock)


@pytest.mark.usefixtures("_use_simulated_clock")
@pytest.mark.parametrize("batch", [16, 4000], ids=["short-steps", "steps-longer-than-the-budget"])
def test_timed_run_ends_its_schedule_on_time(small_run_arguments, tmp_path, batch):
    summary = pretrain(
        load_settings(*small_run_arguments, f"out={tmp_path}", "budget=15m", f"train.batch_size={batch}")
    )
    last = read_metrics(tmp_path)[-1]
    assert summary["seconds"] == pytest.approx(900, rel=0.01) and last["progress"] == 1
    assert last["lr"] < 0.1 * 3e-3 if batch == 16 else last["batch_size"] < 1000


def stop_before_steps(monkeypatch, steps):
    """Request a stop once in each of these steps, after its first micro-batch."""
    pending = set(steps)
    original = Trainer.train_step

    def train_step(self, should_stop):
        if self.state.step not in pending:
            return original(self, should_stop)
        pending.remove(self.state.step)
        stop_flags = itertools.chain([False], itertools.repeat(True))
        return original(self, lambda: next(stop_flags))

    monkeypatch.setattr(Trainer, "train_step", train_step)


@settings(max_examples=4)
@given(stops=st.sets(st.integers(0, 45), min_size=2, max_size=3))
def test_resume_at_any_step_gives_identical_weights(small_run_arguments, finished_run, tmp_path_factory, stops):
    out = tmp_path_factory.mktemp("resumed")
    with pytest.MonkeyPatch.context() as monkeypatch:
        stop_before_steps(monkeypatch, stops)
        for _ in stops:
            with pytest.raises(Interrupted):
                pretrain(load_settings(*small_run_arguments, f"out={out}"))
        pretrain(load_settings(*small_run_arguments, f"out={out}"))
    torch.testing.assert_close(read_weights(out), read_weights(finished_run), atol=0, rtol=0)
    assert [line["loss"] for line in read_metrics(out)] == [line["loss"] for line in read_metrics(finished_run)]


def test_run_resumes_without_its_cache_unless_the_vocabulary_changes(
    small_run_arguments, finished_run, tmp_path, monkeypatch, empty_cache
):
    run = load_settings(*small_run_arguments, f"out={tmp_path / 'run'}")
    stop_before_steps(monkeypatch, [3])
    with pytest.raises(Interrupted):
        pretrain(run)
    shutil.rmtree(empty_cache)
    with monkeypatch.context() as other_version, pytest.raises(UserError, match="another preparation"):
        other_version.setattr("cramming_sas.corpus.tokenizer.training.LENGTH_LIMIT", ".{1,3}")
        pretrain(run)
    shutil.rmtree(empty_cache)
    pretrain(run)
    torch.testing.assert_close(read_weights(tmp_path / "run"), read_weights(finished_run), atol=0, rtol=0)


@pytest.fixture
def hub_arguments(hub, small_run_arguments, generated_directory, tmp_path, empty_cache, monkeypatch):
    """A Hub source of 120k tokens, and a machine on which `sas_p` reads 20k tokens/s and other blocks half that."""
    (tmp_path / "hub").mkdir()
    shutil.copy(generated_directory / "text.jsonl", tmp_path / "hub" / "train.jsonl")
    hub.repositories["generated/text"] = tmp_path / "hub"
    monkeypatch.setattr(packing, "MIN_SHARD_TOKENS", 4000)
    monkeypatch.setattr(Trainer, "train_step", lambda *_: None)
    monkeypatch.setattr(corpus_sizing, "measure_tokens_per_second", lambda s: 20_000 if s.block == "sas_p" else 10_000)
    return [*small_run_arguments, "data.source=generated/text", f"out={tmp_path / 'run'}", "budget=2s"]


def start_run(*arguments):
    settings = load_settings(*arguments)
    with pytest.raises(Interrupted):
        pretrain(settings)
    return read_json(Path(settings.out, "summary.json"))


def test_timed_run_prepares_what_it_reads_and_measures_once(hub_arguments, monkeypatch, tmp_path, hub):
    with monkeypatch.context() as offline, pytest.raises(UserError, match="Cannot load"):
        offline.setattr(hub, "repositories", {})
        pretrain(load_settings(*hub_arguments))
    monkeypatch.setattr(corpus_sizing, "measure_tokens_per_second", None)
    first = start_run(*hub_arguments)
    assert first["settings"]["data"]["tokens"] == pytest.approx(44_000, abs=1)
    (tmp_path / "run" / "corpus_size.json").unlink()
    assert start_run(*hub_arguments)["id"] == first["id"]
    (tmp_path / "run" / "summary.json").unlink()
    assert start_run(*hub_arguments)["settings"] == first["settings"]
    monkeypatch.setattr(corpus_sizing, "measure_tokens_per_second", lambda *_: 20_900)
    assert start_run(*hub_arguments, "seed=1", f"out={tmp_path / 'b'}")["data_fingerprint"] == first["data_fingerprint"]


@pytest.mark.usefixtures("_use_simulated_clock")
def test_measured_speed_is_a_close_upper_bound_of_a_run(small_run_arguments, tmp_path):
    settings = load_settings(*small_run_arguments, f"out={tmp_path}", "budget=20m", "data.validation_rows=2")
    speed = measure_tokens_per_second(settings)
    assert speed == settings.data.row_length
    assert 1 <= speed / pretrain(settings)["tokens_per_second"] < corpus_sizing.SPEED_MARGIN


def test_compared_runs_share_the_corpus_of_the_fastest(hub_arguments, tmp_path, monkeypatch):
    def list_runs(*blocks):
        runs = [load_settings(*hub_arguments, f"block={block}", f"out={tmp_path / block}") for block in blocks]
        size_corpus_for_runs(runs)
        return runs

    assert [int(run.data.tokens) for run in list_runs("pre_ln", "sas_p")] == pytest.approx([44_000] * 2, abs=1)
    monkeypatch.setattr(corpus_sizing, "measure_tokens_per_second", None)
    with pytest.raises(Interrupted):
        pretrain(list_runs("pre_ln", "sas_p")[0])
    for run in list_runs("sas", "pre_ln", "sas_p"):
        with pytest.raises(Interrupted):
            pretrain(run)
    assert len({read_json(path)["data_fingerprint"] for path in tmp_path.glob("*/summary.json")}) == 1


def test_compare_sizes_the_corpus_before_its_first_run(hub_arguments, tmp_path):
    with pytest.raises(Interrupted):
        compare(*hub_arguments, "blocks=[pre_ln,sas_p]", "glue.tasks=[]")
    summary = read_json(tmp_path / "run/pre_ln-seed0/summary.json")
    assert summary["settings"]["data"]["tokens"] == pytest.approx(44_000, abs=1)


@pytest.mark.parametrize(
    ("budget", "free_bytes", "message"),
    [
        ("18s", 10**12, r"make 3.0 passes over 12\dk. The source has no more"),
        ("5s", 140_000, "make 2.0 passes .* GB free"),
    ],
)
@pytest.mark.parametrize("is_compared", [False, True])
def test_short_source_or_disk_is_reported_before_preparing(
    hub_arguments, monkeypatch, caplog, budget, free_bytes, message, is_compared
):
    monkeypatch.setattr(corpus_sizing, "estimate_run_bytes", lambda settings: 0)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free_bytes))
    run = load_settings(*hub_arguments, f"budget={budget}")
    if is_compared:
        size_corpus_for_runs([run])
    with pytest.raises(Interrupted):
        pretrain(run)
    assert re.search(f"(?s){message}.*Preparing about", caplog.text)


def test_zeroed_shard_is_not_trained_on(small_run_arguments, corpus, tmp_path):
    copy = shutil.copytree(corpus.directory, tmp_path / "copy")
    settings = load_settings(*small_run_arguments, f"data.source={copy}", f"out={tmp_path / 'run'}")
    (copy / "shard-00000.npy").write_bytes(bytes(corpus.shards[0]["bytes"]))
    with pytest.raises(UserError, match="Checksum mismatch"):
        pretrain(settings)
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


def test_slow_verification_delays_checkpoints_but_not_training(
    small_run_arguments, corpus, finished_run, tmp_path, monkeypatch
):
    copy = shutil.copytree(corpus.directory, tmp_path / "copy")
    run = tmp_path / "run"
    settings = load_settings(*small_run_arguments, f"data.source={copy}", f"out={run}", "save_every=500tok")
    (copy / "shard-00000.npy").write_bytes(bytes(corpus.shards[0]["bytes"]))
    verify_shards = ShardVerifier._verify_shards
    with monkeypatch.context() as slow, pytest.raises(UserError, match="Checksum mismatch"):
        slow.setattr("cramming_sas.pretraining.trainer.VERIFICATION_TIMEOUT_SECONDS", 0)
        slow.setattr(ShardVerifier, "_verify_shards", lambda self: (wait_for_step(run, 20), verify_shards(self)))
        pretrain(settings)
    shutil.copy(corpus.directory / "shard-00000.npy", copy)
    pretrain(settings)
    torch.testing.assert_close(read_weights(run), read_weights(finished_run), atol=0, rtol=0)


@pytest.mark.parametrize("is_finished", [False, True])
@pytest.mark.parametrize("content", ['{"format": "summ', '{"format": "summary", "version": 2}', "[]"])
def test_resume_after_corrupt_summary(small_run_arguments, finished_run, tmp_path, monkeypatch, is_finished, content):
    settings = load_settings(*small_run_arguments, f"out={tmp_path}")
    if is_finished:
        shutil.copytree(finished_run, tmp_path, dirs_exist_ok=True)
    else:
        stop_before_steps(monkeypatch, [40])
        start_run(*small_run_arguments, f"out={tmp_path}")
    (tmp_path / "summary.json").write_text(content)
    with pytest.raises(UserError, match="remove it to recompute it"):
        pretrain(settings)
    (tmp_path / "summary.json").unlink()
    with pytest.raises(UserError, match=r"train.lr: stored 0.003, requested 0.01"):
        pretrain(load_settings(*small_run_arguments, f"out={tmp_path}", "train.lr=0.01"))
    first_line = read_metrics(tmp_path)[0]
    summary = pretrain(settings)
    expected = read_json(finished_run / "summary.json")
    assert summary.keys() == expected.keys() and read_metrics(tmp_path)[0] == first_line
    assert all(summary[key] == expected[key] for key in ("status", "tokens", "val_loss", "settings", "backend"))
    torch.testing.assert_close(read_weights(tmp_path), read_weights(finished_run), atol=0, rtol=0)


def test_model_without_summary_or_checkpoints_is_not_retrained(small_run_arguments, finished_run, tmp_path):
    shutil.copytree(finished_run, tmp_path / "run", ignore=shutil.ignore_patterns("summary.json", "checkpoints"))
    with pytest.raises(UserError, match="would overwrite"):
        pretrain(load_settings(*small_run_arguments, f"out={tmp_path / 'run'}"))


def test_resuming_drops_corrupt_metrics(small_run_arguments, finished_run, tmp_path, monkeypatch):
    stop_before_steps(monkeypatch, [10])
    start_run(*small_run_arguments, f"out={tmp_path}")
    lines = (tmp_path / "metrics.jsonl").read_bytes().splitlines(keepends=True)
    (tmp_path / "metrics.jsonl").write_bytes(b"".join([*lines[:2], b"\0\xff\n", b"{}\n", *lines[4:9], lines[9][:20]]))
    steps = pretrain(load_settings(*small_run_arguments, f"out={tmp_path}"))["steps"]
    assert [line["step"] for line in read_metrics(tmp_path)] == [1, 2, *range(5, 10), *range(11, steps + 1)]


@pytest.mark.parametrize("recipe", ["paper", "fast"])
def test_learning_rate_of_1_diverges_and_a_short_budget_does_not(small_run_arguments, tmp_path, recipe):
    arguments = *small_run_arguments, f"recipe={recipe}"
    with pytest.raises(Diverged):
        pretrain(load_settings(*arguments, "train.lr=1", "budget=30ktok", f"out={tmp_path / 'high'}"))
    short = pretrain(load_settings(*arguments, "budget=2ktok", f"out={tmp_path / 'short'}"))
    assert short["status"] == "finished" and short["val_loss"] > short["unigram_loss"]


def test_long_run_validates_early(small_run_arguments, tmp_path, monkeypatch):
    stop_before_steps(monkeypatch, [130])
    start_run(*small_run_arguments, f"out={tmp_path}", "budget=1Btok")
    assert [line["tokens"] for line in read_metrics(tmp_path) if "val_loss" in line] == [8192, 16384]
