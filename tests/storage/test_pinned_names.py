"""Names and hashes that stored files depend on. A release may add entries to stored/pinned.json, and change none."""

import dataclasses
import json
from pathlib import Path

import pytest
from safetensors.torch import load_file

from cramming_sas import cli, diagnose, finetune, load_settings, table
from cramming_sas.config.data_schema import DataSettings
from cramming_sas.corpus.cache import CACHE_KEY_SETTINGS, compute_cache_key
from cramming_sas.model import SasForMaskedLM, SasForSequenceClassification
from cramming_sas.pretraining.detection import DetectionModules
from cramming_sas.pretraining.models import get_named_tensors
from cramming_sas.runtime import profiling
from tests.helpers import SMALL_RUN_ARGUMENTS, make_small_config, read_json

PINNED_PATH = Path(__file__).parent.parent / "stored" / "pinned.json"


def assert_pinned(name, actual):
    assert actual == read_json(PINNED_PATH)[name]


def list_fields(value, prefix=""):
    """The dotted path of every field. The elements of a list share one path."""
    if isinstance(value, dict):
        return sorted({prefix + key for key in value}.union(*(list_fields(value[k], f"{prefix}{k}.") for k in value)))
    return sorted(set().union(*(list_fields(item, prefix) for item in value))) if isinstance(value, list) else []


@pytest.mark.parametrize(
    "arguments",
    [
        "data=pile",
        "data=pile size=tiny",
        "data=pile_cramming",
        "data=codeparrot size=base18",
        "data.source=owner/name data.subset=en data.row_length=512 data.sample_bytes=1000 data.validation_rows=8",
        "data.source=text.jsonl",
        "data.source=text.jsonl data=pile data.tokenizer=tokenizer.json",
    ],
)
def test_corpus_cache_key(arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.jsonl").write_bytes(b'{"text": "a"}\n')
    Path("tokenizer.json").write_bytes(b"{}")
    assert_pinned(f"corpus key: {arguments}", compute_cache_key(load_settings(*arguments.split()), version=1))
    assert_pinned(f"corpus key 2: {arguments}", compute_cache_key(load_settings(*arguments.split()), version=2))


@pytest.mark.parametrize("block", ["pre_ln", "post_ln", "parallel", "sas", "v_skipinit", "sas_p", "sas_p_no_norm"])
def test_state_dict_keys(block):
    assert_pinned(
        f"state_dict: {block}", list(SasForMaskedLM(make_small_config(block, num_hidden_layers=2)).state_dict())
    )


def test_every_data_setting_is_in_the_cache_key_or_cannot_affect_it():
    assert set(dataclasses.asdict(DataSettings())) == {*CACHE_KEY_SETTINGS, "preset", "tokens"}


def test_state_dict_keys_of_ablations_and_classifier():
    config = make_small_config(
        "sas", num_hidden_layers=1, neighbours=2, mixing="uncentred", projection="near_orthogonal"
    )
    assert_pinned("state_dict: ablated classifier", list(SasForSequenceClassification(config).state_dict()))


def test_state_dict_keys_of_replaced_token_detection():
    assert_pinned("state_dict: detection", list(get_named_tensors(DetectionModules(make_small_config(), 0))))


def test_fields_of_run_and_corpus_files(finished_run, corpus):
    checkpoint = max(finished_run.glob("checkpoints/step-*"))
    for path in finished_run / "summary.json", checkpoint / "checkpoint.json":
        assert_pinned(path.name, list_fields(read_json(path)))
    assert_pinned("state.json 2", list_fields(read_json(checkpoint / "state.json")))
    assert_pinned("manifest.json 2, key 3", list_fields(read_json(corpus.directory / "manifest.json")))
    metrics = [json.loads(line) for line in (finished_run / "metrics.jsonl").read_text().splitlines()]
    assert_pinned("metrics.jsonl", list_fields(metrics))
    assert_pinned("optimizer.safetensors", sorted(load_file(checkpoint / "optimizer.safetensors")))


def test_fields_of_scores_and_table(small_run_arguments, finished_run, tmp_path):
    arguments = f"checkpoint={finished_run}", f"out={tmp_path}", "glue.tasks=[rte]", "glue.seeds=[0]", "glue.epochs=1"
    finetune(load_settings(*small_run_arguments, *arguments))
    for name in "glue/model.json", "glue/rte/seed0.json":
        assert_pinned(name, list_fields(read_json(tmp_path / name)))
    assert_pinned("table", list(json.loads(table(tmp_path, "json"))[0]))


def test_fields_of_bench_and_diagnose(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("cramming_sas.commands.bench.MIN_SECONDS", 0)
    monkeypatch.setattr(profiling, "CPU_MATMULS", (64, 1))
    assert cli.main(["bench", *SMALL_RUN_ARGUMENTS, "block=pre_ln", "--format", "json"]) == 0
    assert_pinned("bench", list_fields(json.loads(capsys.readouterr().out)))
    diagnose(*SMALL_RUN_ARGUMENTS, "block=sas", f"out={tmp_path}")
    assert_pinned("diagnose", list_fields(read_json(tmp_path / "signal-2-layers.json")))
