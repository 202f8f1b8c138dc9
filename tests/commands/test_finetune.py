import json
import shutil
import signal

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from cramming_sas import UserError, finetune, load_settings, pretrain, table
from cramming_sas.config.finetuning_schema import GlueSettings
from cramming_sas.demo.generator import write_tasks
from cramming_sas.finetuning.models import ModelFactory
from cramming_sas.finetuning.task_types import Classification
from cramming_sas.tasks.glue import GLUE_TASKS
from cramming_sas.tasks.readers import read_split
from tests.helpers import make_small_bert_config, read_json, start_command, wait_for_exit, wait_until

ONE_JOB = "glue.tasks=[stsb]", "glue.seeds=[0]", "glue.epochs=1"


@pytest.fixture
def run_finetune(small_run_arguments, finished_run, tmp_path):
    def run(*arguments):
        return finetune(
            load_settings(
                *small_run_arguments, f"checkpoint={finished_run}", f"out={tmp_path / 'out'}", *ONE_JOB, *arguments
            )
        )

    return run


def build_rte_model(settings):
    return ModelFactory(settings).build_model(Classification(GLUE_TASKS["rte"]), settings.glue)


def test_it_learns_and_stores_predictions_in_file_order(run_finetune, tmp_path):
    write_tasks(tmp_path / "glue", train_rows=400, dev_rows=70)
    out = run_finetune(f"glue.source={tmp_path / 'glue'}", "glue.tasks=[sst2]", "glue.epochs=5", "glue.lr=3e-3")
    stored = read_json(out / "glue" / "sst2" / "seed0.json")
    labels = read_split(str(tmp_path / "glue"), GLUE_TASKS["sst2"], "validation").labels
    assert (
        stored["metrics"]["validation"]["accuracy"]
        == np.equal(stored["predictions"]["validation"], labels).mean()
        > 0.9
    )
    assert stored["data"]["rows"] == {"train": 400, "validation": 70}


def test_stored_scores_are_kept_and_seeds_are_independent(run_finetune, tmp_path):
    first = run_finetune() / "glue" / "stsb" / "seed0.json"
    before = first.stat().st_mtime_ns
    run_finetune("glue.seeds=[0,1]", "glue.tasks=[mnli,stsb]")
    assert first.stat().st_mtime_ns == before
    alone = run_finetune("glue.seeds=[1]", f"out={tmp_path / 'alone'}") / "glue" / "stsb" / "seed1.json"
    assert read_json(alone)["predictions"] == read_json(first.with_name("seed1.json"))["predictions"]
    assert read_json(alone)["predictions"] != read_json(first)["predictions"]


def test_other_settings_data_or_weights_are_rejected(run_finetune, tmp_path, finished_run):
    run_finetune()
    write_tasks(tmp_path / "glue", train_rows=10, dev_rows=24)
    other = shutil.copytree(finished_run / "model", tmp_path / "other") / "model.safetensors"
    save_file({name: value + 1 for name, value in load_file(other).items()}, other)
    for argument, message in [
        ("glue.lr=2e-3", "glue.lr: stored 0.001, requested 0.002"),
        (f"glue.source={tmp_path / 'glue'}", "stsb.rows.train: stored 48, requested 10"),
        (f"checkpoint={other.parent}", "weights: "),
    ]:
        with pytest.raises(UserError, match=message):
            run_finetune(argument)


def test_killed_fine_tuning_resumes(small_run_arguments, finished_run, tmp_path):
    pytest.importorskip("evaluate")
    command = (
        "finetune",
        *small_run_arguments,
        f"checkpoint={finished_run}",
        f"out={tmp_path}",
        "glue.seeds=[0]",
        "glue.epochs=2",
    )
    process = start_command(*command)
    wait_until(lambda: list(tmp_path.glob("glue/*/seed0.json")))
    process.kill()
    assert wait_for_exit(process) == -signal.SIGKILL
    done = {path: path.stat().st_mtime_ns for path in tmp_path.glob("glue/*/seed0.json")}
    assert wait_for_exit(start_command(*command)) == 0
    assert len(done) < len(list(tmp_path.glob("glue/*/seed0.json"))) == 8
    assert all(path.stat().st_mtime_ns == time for path, time in done.items())


@pytest.mark.parametrize(
    ("change", "outcome"),
    [
        (lambda name, value: (name, value * torch.nan), "diverged"),
        (lambda name, value: (name, value.bfloat16()), "finished"),
        (lambda name, value: (f"_orig_mod.{name}", value), None),
    ],
)
def test_non_finite_bf16_and_misnamed_weights(run_finetune, finished_run, tmp_path, change, outcome):
    file = shutil.copytree(finished_run / "model", tmp_path / "odd") / "model.safetensors"
    save_file(dict(change(*item) for item in load_file(file).items()), file)
    if outcome is None:
        with pytest.raises(UserError, match=r"lacks \d+ encoder weight"):
            run_finetune(f"checkpoint={file.parent}")
    else:
        assert (
            read_json(run_finetune(f"checkpoint={file.parent}") / "glue" / "stsb" / "seed0.json")["status"] == outcome
        )


def test_hub_encoder_gets_float32_weights_and_our_dropout(run_finetune, tokenizer, tmp_path, hub):
    transformers.BertForMaskedLM(make_small_bert_config(tokenizer)).bfloat16().save_pretrained(tmp_path / "bert")
    tokenizer.save_pretrained(tmp_path / "bert")
    hub.repositories["generated/bert"] = tmp_path / "bert"
    with pytest.raises(UserError, match="uses its own head"):
        run_finetune("checkpoint=generated/bert", "glue.pooling=mean")
    assert (
        read_json(run_finetune("checkpoint=generated/bert", "recipe=paper") / "glue/model.json")["name"]
        == "generated/bert"
    )
    model = build_rte_model(load_settings("checkpoint=generated/bert", "glue.dropout=0.3"))
    assert model.dtype == torch.float32
    assert {module.p for module in model.modules() if isinstance(module, torch.nn.Dropout)} == {0.3}


def test_checkpoint_supplies_its_recipe_unless_overridden(finished_run):
    own, overridden = (load_settings(f"checkpoint={finished_run}", *more) for more in ([], ["recipe=paper"]))
    assert own.glue == load_settings("recipe=fast", "size=tiny").glue and overridden.glue == GlueSettings()
    assert [build_rte_model(each).config.pooling for each in (own, overridden)] == ["mean", "first"]


def test_trained_head_is_scored_by_its_label_names(run_finetune, tokenizer, tmp_path):
    labels = {0: "CONTRADICTION", 1: "NEUTRAL", 2: "ENTAILMENT"}
    model = transformers.BertForSequenceClassification(make_small_bert_config(tokenizer, id2label=labels))
    model.classifier.bias.data[0] = 100
    for part in model, tokenizer:
        part.save_pretrained(tmp_path / "nli")
    stored = read_json(
        run_finetune(f"checkpoint={tmp_path / 'nli'}", "recipe=paper", "glue.tasks=[mnli]", "glue.epochs=0")
        / "glue/mnli/seed0.json"
    )
    assert stored["predictions"]["validation_matched"] == [2] * 24 and stored["status"] == "constant"
    with pytest.raises(UserError, match="needs a trained head"):
        run_finetune("glue.epochs=0", f"out={tmp_path / 'headless'}")


def test_models_own_code_runs_only_on_request(run_finetune, finished_run, tmp_path):
    directory = shutil.copytree(finished_run / "model", tmp_path / "custom")
    marker_file = tmp_path / "ran"
    (directory / "config.json").write_text('{"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}')
    (directory / "custom.py").write_text(f"open({str(marker_file)!r}, 'w').close()\n")
    for arguments, runs in ((), False), (("trust_remote_code=true",), True):
        with pytest.raises(UserError, match="trust_remote_code=true"):
            run_finetune(f"checkpoint={directory}", *arguments)
        assert marker_file.exists() == runs


def test_head_with_unnamed_labels_needs_their_order(run_finetune, tokenizer, tmp_path):
    model = transformers.BertForSequenceClassification(make_small_bert_config(tokenizer, num_labels=3))
    model.classifier.bias.data[0] = 100
    for part in model, tokenizer:
        part.save_pretrained(tmp_path / "nli")
    arguments = f"checkpoint={tmp_path / 'nli'}", "recipe=paper", "glue.tasks=[mnli]", "glue.epochs=0"
    for order, message in ("null", r"named LABEL_0, .* Set glue.label_order="), ("[a,b,c]", "must list the labels"):
        with pytest.raises(UserError, match=message):
            run_finetune(*arguments, f"glue.label_order={order}")
    out = run_finetune(*arguments, "glue.label_order=[contradiction,neutral,entailment]")
    assert read_json(out / "glue/mnli/seed0.json")["predictions"]["validation_matched"] == [2] * 24


def test_removed_manifest_is_rebuilt_only_for_the_same_weights(run_finetune, finished_run, tmp_path):
    (run_finetune() / "glue/model.json").unlink()
    other = shutil.copytree(finished_run / "model", tmp_path / "other") / "model.safetensors"
    save_file({name: value + 1 for name, value in load_file(other).items()}, other)
    with pytest.raises(UserError, match="weights: "):
        run_finetune(f"checkpoint={other.parent}")
    assert (run_finetune() / "glue/model.json").exists()


def test_checkpoint_of_an_unfinished_run_keeps_its_block_tokens_and_loss(
    small_run_arguments, generated_directory, tmp_path
):
    run = tmp_path / "run"
    pretrain(load_settings(*small_run_arguments, "data.validation_rows=2", "save_every=3ktok", f"out={run}"))
    *_, checkpoint, last = sorted(run.glob("checkpoints/step-*"))
    shutil.rmtree(last)
    (run / "summary.json").write_text(json.dumps(read_json(run / "summary.json") | {"status": "unfinished"}))
    state = read_json(checkpoint / "state.json")
    arguments = (f"glue.source={generated_directory / 'glue'}", "compile=false", *ONE_JOB)
    out = finetune(load_settings(f"checkpoint={run}", *arguments))
    (row,) = json.loads(table(out, "json"))
    assert (row["model"], row["tokens"]) == (f"SAS-P, step {state['step']}", state["tokens"]) and row["stsb"]
    assert row["val_loss"] == state["val_loss"] > 0 and "not finished" in row["notes"]
    assert read_json(out / "glue/model.json")["glue"]["pooling"] == "mean"  # from the run's recipe
    torch.testing.assert_close(load_file(out / "model.safetensors"), load_file(checkpoint / "model.safetensors"))
    shutil.rmtree(checkpoint)  # as training does when it proceeds
    assert finetune(load_settings(f"checkpoint={checkpoint}", *arguments)) == out


def test_max_length_follows_the_sequence_length_of_pretraining(finished_run, tmp_path):
    config = read_json(finished_run / "model/config.json") | {"max_position_embeddings": 512}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert load_settings(f"checkpoint={tmp_path}").glue.max_length == 512
