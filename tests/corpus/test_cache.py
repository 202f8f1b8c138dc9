import json
import os

import pytest

from cramming_sas import load_settings, prepare, pretrain
from cramming_sas.corpus import cache
from cramming_sas.corpus.cache import compute_cache_key
from cramming_sas.pretraining import run
from tests.helpers import SMALL_RUN_ARGUMENTS, read_json, write_jsonl

pytestmark = pytest.mark.usefixtures("empty_cache")


@pytest.mark.parametrize(
    ("name", "content", "arguments", "is_changed"),
    [
        ("a.txt", "Plain prose.\nMore.", "", False),
        ("a.jsonl", '{"text": "a"}', "data=pile", False),
        ("a.csv", "Title\nid,text\n1,a", "", False),
        ("a.txt", "Plain prose.", "data.lowercase=true", False),
        ("a.jsonl", '{"text": "a"}', "data=pile data.row_length=512", True),
        ("a.txt", "Images, text, and video\nMore.", "", True),
        ("a.txt", "Ann B-PER\nruns O\n. O\n", "", True),
        ("a.csv", "body,kind\none,text\n", "", True),
        ("a.csv", 'id\ttext\n1\t"a', "", True),
        ("a.md", "text", "", True),
        ("a.py", "x = 1", "", True),
    ],
)
def test_key_changes_only_where_the_corpus_does(tmp_path, name, content, arguments, is_changed):
    (tmp_path / name).write_text(content)
    settings = load_settings(f"data.source={tmp_path / name}", *arguments.split())
    assert (compute_cache_key(settings) != compute_cache_key(settings, version=2)) == is_changed


@pytest.mark.parametrize(("name", "is_stale"), [("train.tsv", True), ("train.jsonl.xz", False)])
def test_hub_corpus_with_an_earlier_reading_is_not_served(corpus, empty_cache, name, is_stale):
    settings = load_settings("data.source=owner/name")
    key = compute_cache_key(settings, version=2)
    (path := empty_cache / f"corpus-{key}" / "manifest.json").parent.mkdir(parents=True)
    manifest = corpus.manifest | {"files": [[f"hf://datasets/owner/name@0/{name}", 1]]}
    path.write_text(json.dumps(manifest))
    assert compute_cache_key(settings) == key
    del manifest["key_version"]
    path.write_text(json.dumps(manifest))
    assert (compute_cache_key(settings) != key) == is_stale


@pytest.mark.parametrize("has_summary", [True, False])
def test_started_run_keeps_its_corpus_and_a_new_run_does_not_get_it(tmp_path, texts, monkeypatch, has_summary):
    (tmp_path / "text").mkdir()
    (tmp_path / "text" / "a.md").write_text("".join(f"# {text}\n" for text in texts[:300]))
    arguments = *SMALL_RUN_ARGUMENTS, f"data.source={tmp_path / 'text'}", "budget=0tok"
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(cache, "has_new_reading", lambda file, data: False)
        started = pretrain(load_settings(*arguments, f"out={tmp_path / 'old'}"))
    config = tmp_path / "old" / "config.yaml"
    config.write_text(config.read_text().replace("  format: auto\n", ""))
    if not has_summary:
        (tmp_path / "old" / "summary.json").unlink()
    (tmp_path / "text" / "skipped-by-version-2.fa").write_text(">id\nsailor\n")
    settings = load_settings(*arguments, f"out={tmp_path / 'old'}")
    choice = run.choose_corpus(run.get_run_directory(settings), settings)
    assert (choice.key, choice.key_version) == (started["settings"]["data"]["contents"], 2)
    if has_summary:
        assert pretrain(settings)["corpus_folder"] == started["corpus_folder"]
        assert str(prepare(load_settings(*arguments)).directory) != started["corpus_folder"]


def test_many_small_files_are_hashed_once(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "TIMESTAMP_RESOLUTION_SECONDS", -1)
    for index in range(cache.MIN_STORED_LISTING_FILES):
        write_jsonl(tmp_path / "text" / f"{index}.jsonl", [f"text {index}"])
    source = f"data.source={tmp_path / 'text'}"
    key = compute_cache_key(load_settings(source))
    with monkeypatch.context() as cached:
        cached.setattr(cache, "compute_sha256", None)
        assert compute_cache_key(load_settings(source)) == key
        assert compute_cache_key(load_settings(source, "model.vocab_size=500")) != key
    os.utime(write_jsonl(tmp_path / "text" / "0.jsonl", ["text 1"]), (0, 0))
    assert compute_cache_key(load_settings(source)) != key


def test_corpus_without_shards_is_initialized_again(tmp_path, texts):
    settings = load_settings(*SMALL_RUN_ARGUMENTS, f"data.source={write_jsonl(tmp_path / 'a.jsonl', texts[:200])}")
    corpus = prepare(settings)
    manifest = read_json(path := corpus.directory / "manifest.json")
    manifest["sources"][0]["exhausted"] = False
    path.write_text(json.dumps(manifest | {"shards": []}))
    (corpus.tokenizer_directory / "tokenizer.json").write_text("{}")
    assert prepare(settings).fingerprint == corpus.fingerprint


def test_listing_is_reused_only_inside_the_block(tmp_path):
    settings = load_settings(f"data.source={write_jsonl(tmp_path / 'a.jsonl', ['one'])}")
    with cache.reuse_file_listings():
        key = compute_cache_key(settings)
        write_jsonl(tmp_path / "a.jsonl", ["other"])
        assert compute_cache_key(settings) == key
    assert compute_cache_key(settings) != key
