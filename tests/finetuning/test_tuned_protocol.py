import json
import shutil
import socket

import pytest
from safetensors.torch import load_file

from cramming_sas import UserError, differences, finetune, load_settings, table
from cramming_sas.finetuning.scheduling import assign_jobs
from tests.helpers import read_json, start_command, wait_for_exit

TUNED = "glue.protocol=tuned", "glue.search_lrs=[1e-7,3e-3]", "glue.search_epochs=[2]", "glue.keep=true"


@pytest.fixture(scope="module")
def run_finetune(small_run_arguments, finished_run, tmp_path_factory):
    pytest.importorskip("evaluate")
    run = shutil.copytree(finished_run, tmp_path_factory.mktemp("tuned") / "run")
    common = *small_run_arguments, f"checkpoint={run}", "glue.tasks=[stsb]", "glue.seeds=[1,2]"
    return lambda *arguments: finetune(load_settings(*common, *arguments))


def test_choice_is_the_best_on_held_out_training_examples_and_is_stored(run_finetune):
    selection = read_json(run_finetune(*TUNED) / "glue/stsb/seed1.json")["selection"]
    best = max(selection["trials"], key=lambda trial: trial["score"])
    assert len(selection["trials"]) == 2 and (selection["lr"], selection["epochs"]) == (best["lr"], 2)
    assert (selection["rows"], selection["metric"]) == ({"train": 43, "held_out": 5}, "spearmanr")


def test_small_tasks_start_from_the_mnli_model(run_finetune, finished_run, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "cramming_sas.finetuning.trainer.compute_learning_rate", lambda step, total, glue: 0.01 * (step == 3)
    )
    # 48 examples take two steps an epoch, so only MNLI, with its three epochs, reaches step 3 and changes.
    monkeypatch.setattr("cramming_sas.tasks.protocols.EPOCH_CHOICES", {"mnli": (3,), "stsb": (1,), "sst2": (1,)})
    out = run_finetune(
        *TUNED, "glue.search_lrs=[1]", "glue.search_epochs=null", "glue.tasks=[stsb,sst2]", f"out={tmp_path}"
    )
    paths = finished_run / "model", out / "glue/sst2/seed1", *out.glob("glue/mnli/transfer-*"), out / "glue/stsb/seed1"
    pretrained, sst2, mnli, stsb = (
        load_file(path / "model.safetensors")["encoder.final_norm.weight"] for path in paths
    )
    assert pretrained.equal(sst2) and mnli.equal(stsb) and not pretrained.equal(mnli)


def test_search_resumes_from_its_stored_trials(run_finetune, caplog):
    out = run_finetune(*TUNED)
    expected = read_json(out / "glue/stsb/seed1.json")
    (out / "glue/stsb/seed1.json").unlink(), next(out.glob("glue/stsb/search-*/*.json")).unlink(), caplog.clear()
    resumed = read_json(run_finetune(*TUNED) / "glue/stsb/seed1.json")
    assert resumed | {"seconds": 0} == expected | {"seconds": 0} and caplog.text.count(" search, ") == 1


def test_protocols_are_separate_rows_and_are_not_tested_against_each_other(run_finetune):
    tuned = run_finetune(*TUNED)
    run = run_finetune("glue.epochs=1")
    rows = json.loads(table(run, "json"))
    assert [(row["model"], row["protocol"]) for row in rows] == [("SAS-P", "cramming"), ("SAS-P, tuned", "tuned")]
    scores = [read_json(tuned / f"glue/stsb/seed{seed}.json")["metrics"]["validation"]["spearmanr"] for seed in (1, 2)]
    assert rows[1]["stsb"] == pytest.approx(50 * sum(scores)) and "missing" not in rows[1]["notes"]
    assert differences(run, metric="stsb")[0].verdict == "fine-tuned under another protocol"


def test_epochs_are_not_silently_ignored():
    for arguments in ["glue.protocol=tuned", "glue.epochs=1"], ["glue.search_epochs=[1]"]:
        with pytest.raises(UserError, match=r"glue\.search_epochs"):
            load_settings(*arguments)


def test_jobs_are_balanced_by_cost():
    assert assign_jobs([1, 5, 2, 2], int, 2) == [[5], [2, 2, 1]]


def test_ranks_share_the_search_and_reach_the_same_result(run_finetune, small_run_arguments, finished_run, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": "2"}
    command = "finetune", *small_run_arguments, f"checkpoint={finished_run}", "glue.tasks=[stsb]", "glue.seeds=[1,2]"
    ranks = [
        start_command(*command, *TUNED, f"out={tmp_path}", RANK=r, LOCAL_RANK=r, CUDA_VISIBLE_DEVICES="", **group)
        for r in "01"
    ]
    assert list(map(wait_for_exit, ranks)) == [0, 0]
    actual, expected = (read_json(out / "glue/stsb/seed2.json") for out in (tmp_path, run_finetune(*TUNED)))
    assert len(list(tmp_path.glob("glue/*/search-*/*.json"))) == 4
    assert actual["selection"]["fingerprint"] == expected["selection"]["fingerprint"] and actual["status"] == "finished"
