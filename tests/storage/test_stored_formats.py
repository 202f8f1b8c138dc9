"""Files of each format version, which every later release must open. Never regenerate them: add a directory."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer

from cramming_sas import UserError, finetune, load_settings, predict, prepare, pretrain, table
from cramming_sas.corpus.cache import compute_cache_key
from cramming_sas.pretraining.checkpoints import CheckpointManager
from cramming_sas.pretraining.corpus_sizing import size_corpus_for_runs
from cramming_sas.pretraining.models import load_model
from cramming_sas.storage.documents import CORPUS_SIZE
from cramming_sas.storage.run_directory import RunDirectory
from tests.helpers import read_json, read_metrics, read_shard, read_weights, write_jsonl

pytestmark = pytest.mark.usefixtures("empty_cache")


STORED = Path(__file__).parent.parent / "stored"
first_version = pytest.mark.parametrize("stored", ["v1"], indirect=True)


@pytest.fixture(params=["v1", "v2", "v3", "v4"])
def stored(request, tmp_path, monkeypatch):
    shutil.copytree(STORED / request.param, tmp_path / "stored")
    for unchanged in "corpus", "glue":
        shutil.copytree(STORED / "v1" / unchanged, tmp_path / "stored" / unchanged, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path / "stored")
    return Path()


@first_version
def test_corpus_opens(stored):
    corpus = prepare(load_settings("data.source=corpus"))
    text = AutoTokenizer.from_pretrained(corpus.tokenizer_directory).decode(read_shard(corpus, 0)[0].tolist())
    assert text == read_json(stored / "expected.json")["first_row"]
    assert corpus.fingerprint == read_json(stored / "finished" / "summary.json")["data_fingerprint"]


def test_model_gives_the_same_logits(stored):
    logits = AutoModelForMaskedLM.from_pretrained("finished/model")(torch.tensor([[5, 9, 4, 20]])).logits[0, 2, :8]
    assert logits.tolist() == pytest.approx(read_json(stored / "expected.json")["logits"], abs=1e-5)


def test_unfinished_run_resumes_to_the_stored_result(stored):
    assert CheckpointManager(RunDirectory(stored / "unfinished")).find_latest_valid_step() == 10
    pretrain(load_settings("config=unfinished/config.yaml"))
    torch.testing.assert_close(
        read_weights(stored / "unfinished"), read_weights(stored / "finished"), atol=2e-3, rtol=0
    )


@first_version
def test_older_run_is_not_resumed_with_newer_settings(stored):
    with pytest.raises(UserError, match=r"train.muon_factor: stored 0.0, requested 2.0"):
        pretrain(load_settings("config=unfinished/config.yaml", "train.muon_factor=2"))
    with pytest.raises(UserError, match=r"glue.pooling: stored first, requested mean"):
        finetune(load_settings("config=finished/config.yaml", "checkpoint=finished", "glue.pooling=mean"))
    assert load_settings("init=finished").model == load_settings("config=finished/config.yaml").model


def test_scores_open_and_accept_additional_seeds(stored):
    (row,) = json.loads(table(["finished"], "json"))
    assert row["stsb"] == read_json(stored / "expected.json")["stsb"]
    finetune(load_settings("config=finished/config.yaml", "checkpoint=finished", "glue.seeds=[0,1]"))
    assert json.loads(table(["finished"], "json"))[0]["trials"] == 2


@first_version
@pytest.mark.skipif(torch.cuda.is_available(), reason="the curves are a CPU's")
@pytest.mark.parametrize(
    ("run", "overrides"),
    [("block=sas_p recipe=paper", ""), ("block=pre_ln recipe=fast", "recipe=paper model.positions=rotary")],
)
def test_reference_loss_curve(stored, run, overrides):
    """Any change to the initialization, data order, masks, schedules or optimizer shows here."""
    pretrain(load_settings("config=settings.yaml", *run.split(), *overrides.split(), "out=fresh"))
    losses = [line["loss"] for line in read_metrics(stored / "fresh")]
    assert losses == pytest.approx(read_json(stored / "expected.json")["curves"][run], abs=2e-3)


def move_corpus_to_cache(stored, cache, source):
    """Make the stored run look as it would had it prepared `source` itself, in format version 1."""
    arguments = "config=unfinished/config.yaml", f"data.source={source}"
    key = compute_cache_key(load_settings(*arguments), version=1)
    summary = read_json(stored / "unfinished/summary.json")
    summary["settings"]["data"] |= {"contents": key, "tokens": 3000 if "/" in source else None}
    (stored / "unfinished/summary.json").write_text(json.dumps(summary))
    config = stored / "unfinished/config.yaml"
    config.write_text(config.read_text().replace("source: corpus", f"source: {source}"))
    manifest = stored / "corpus/manifest.json"
    manifest.write_text(json.dumps(read_json(manifest) | {"key": key}))
    cache.mkdir(exist_ok=True)
    return shutil.move(stored / "corpus", cache / f"corpus-{key}")


@pytest.mark.parametrize("has_summary", [True, False])
@pytest.mark.parametrize("source", ["text", "owner/name"])
@pytest.mark.parametrize("stored", ["v2"], indirect=True)
def test_run_resumes_on_its_cached_version_1_corpus(stored, empty_cache, source, has_summary):
    write_jsonl(stored / "text" / "a.jsonl", ["never read"])
    (stored / "text" / "notes.md").write_text("Only version 2 reads Markdown.")
    directory = move_corpus_to_cache(stored, empty_cache, source)
    if not has_summary:
        (stored / "unfinished/summary.json").unlink()
    runs = [load_settings("config=unfinished/config.yaml", f"out={out}") for out in ("unfinished", "joined")]
    size_corpus_for_runs(runs)
    for settings in runs:
        assert pretrain(settings)["corpus_folder"] in ("corpus", str(directory))
    expected = read_weights(stored / "finished")
    torch.testing.assert_close(read_weights(stored / "unfinished"), expected, atol=2e-3, rtol=0)
    assert pretrain(load_settings("config=unfinished/config.yaml", "out=joined"))["status"] == "finished"


@first_version
def test_lost_version_1_corpus_is_reported_without_downloading(stored, empty_cache):
    shutil.rmtree(move_corpus_to_cache(stored, empty_cache, "owner/name"))
    with pytest.raises(UserError, match=r"Restore .*corpus-"):
        pretrain(load_settings("config=unfinished/config.yaml"))


def test_version_2_corpus_opens_and_grows(tmp_path, monkeypatch, empty_cache):
    """It has two weighted sources, both interleaved, and ends within a round."""
    monkeypatch.chdir(shutil.copytree(STORED / "corpus-v2", tmp_path / "stored"))
    monkeypatch.setattr("cramming_sas.corpus.building.packing.MIN_SHARD_TOKENS", 1000)
    shutil.copytree("cache", empty_cache)
    expected = read_json(Path("expected.json"))
    corpus = prepare(load_settings("config=settings.yaml", "data.tokens=1500"))
    assert corpus.directory.name == expected["directory"] and corpus.fingerprint == expected["fingerprint"]
    assert prepare(load_settings("config=settings.yaml")).fingerprint == expected["complete_fingerprint"]
    assert CORPUS_SIZE.read(Path("corpus_size.json"))["tokens"] == 1500


@pytest.mark.parametrize("stored", ["v3"], indirect=True)
def test_custom_block_snapshot_users_task_and_tuned_scores_open(stored):
    expected = read_json(stored / "expected.json")
    model = AutoModelForMaskedLM.from_pretrained("custom/model", trust_remote_code=True)
    assert model(torch.tensor([[5, 9]])).logits[0, 1, :4].tolist() == pytest.approx(expected["custom_logits"], abs=1e-5)
    rows = json.loads(table(["custom", "unfinished/snapshots"], "json"))
    assert {row["model"]: row["topics"] for row in rows} == expected["topics"]
    assert finetune(
        load_settings("config=custom.yaml", "checkpoint=custom", "trust_remote_code=true", "glue.seeds=[1]")
    )
    assert len(list(stored.glob("custom/finetuning/*/glue/topics/*.json"))) == 2


@pytest.mark.parametrize("stored", ["v3-plain-tensor"], indirect=True)
def test_custom_block_with_an_unsaved_tensor_resumes_and_loads(stored):
    Path("scaled.py").write_text(f"# A comment that the stored text hash lacks.\n{Path('scaled.py').read_text()}")
    assert pretrain(load_settings("config=unfinished/config.yaml"))["status"] == "finished"
    resumed, finished = (load_model(stored / name / "model") for name in ("unfinished", "finished"))
    torch.testing.assert_close(resumed.state_dict(), finished.state_dict(), atol=2e-3, rtol=0)
    assert finished.encoder.blocks[0].scale.tolist() == torch.linspace(0.5, 1.5, 8).tolist()

    config = Path("finished/model/config.json")
    config.write_text(config.read_text().replace("linspace(0.5, 1.5, ", "rand("))
    with pytest.raises(UserError, match=r"lack blocks.0.scale, which is random"):
        load_model(config.parent, trust_remote_code=True)


@pytest.mark.parametrize("stored", ["v4-tasks"], indirect=True)
def test_scores_and_kept_model_of_each_task_type_open(stored):
    expected = read_json(stored / "expected.json")
    (row,) = json.loads(table("scores", "json"))
    assert {name: row[name] for name in expected["scores"]} == expected["scores"]
    output = predict(load_settings("checkpoint=scores/glue/tags/seed0", "input_file=generated-tags.jsonl"))
    entities = [json.loads(line)["entities"] for line in output.read_text().splitlines()]
    assert [[entity["text"] for entity in each] for each in entities] == expected["entities"]
