import sys

import pytest
import torch
from safetensors.torch import load_file

from cramming_sas import UserError, load_settings, pretrain, table
from tests.helpers import read_metrics, read_weights, write_jsonl


@pytest.fixture
def init_arguments(finished_run, texts, tmp_path):
    text_file = write_jsonl(tmp_path / "own.jsonl", [text.upper() for text in texts[:300]])
    overrides = "budget=2ktok data.row_length=16 train.batch_size=16 compile=false precision=fp32"
    return [f"init={finished_run}", f"data.source={text_file}", f"out={tmp_path / 'run'}", *overrides.split()]


def test_pretraining_starts_from_a_model_with_its_shape_and_vocabulary(init_arguments, finished_run, tmp_path):
    summary = pretrain(load_settings(*init_arguments))
    first = load_file(tmp_path / "run/checkpoints/step-00000000/model.safetensors")
    torch.testing.assert_close(first, read_weights(finished_run), atol=0, rtol=0)
    assert (summary["size"], summary["recipe"]) == ("tiny", "fast")
    assert (tmp_path / "run/model/tokenizer.json").read_text() == (finished_run / "model/tokenizer.json").read_text()
    assert "continued from another model" in table(tmp_path / "run")


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("model.layers=5", "has model.layers=2, not 5"),
        ("block=pre_ln", "block"),
        ("data.tokenizer=.", "own vocabulary"),
    ],
)
def test_settings_incompatible_with_init_are_rejected(init_arguments, argument, message):
    with pytest.raises(UserError, match=message):
        pretrain(load_settings(*init_arguments, argument))


def test_tensorboard_gets_every_step(small_run_arguments, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    pretrain(load_settings(*small_run_arguments, "trackers=[tensorboard]", f"out={tmp_path}"))
    logged = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert {e.step: e.value for e in logged} == pytest.approx({m["step"]: m["loss"] for m in read_metrics(tmp_path)})


def test_wandb_gets_the_settings_and_every_step(small_run_arguments, tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    logged = []
    monkeypatch.setenv("WANDB_MODE", "disabled")
    original_init = wandb.init

    def init(**options):
        run = original_init(**options)
        run.log = lambda values, step: logged.append((options["config"]["block"], step, values["loss"]))
        return run

    monkeypatch.setattr(wandb, "init", init)
    pretrain(load_settings(*small_run_arguments, "trackers=[wandb]", f"out={tmp_path}"))
    assert logged == [("sas_p", line["step"], line["loss"]) for line in read_metrics(tmp_path)]


def test_missing_tracker_is_rejected_before_any_work(small_run_arguments, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match="pip install wandb"):
        pretrain(load_settings(*small_run_arguments, "trackers=[wandb]", f"out={tmp_path / 'run'}"))
    assert not (tmp_path / "run").exists()
