"""Size files, task files and block options."""

from pathlib import Path

import pytest

from cramming_sas import UserError, load_settings, pretrain
from cramming_sas.config.sweep import list_experiments
from cramming_sas.config.task_files import list_task_settings


@pytest.fixture(autouse=True)
def _write_settings_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("study").mkdir()
    Path("study/narrow.yaml").write_text("extends: tiny\nmodel: {layers: 1, width: 16, heads: 2}\ntrain: {lr: 7e-3}")
    Path("deep.yaml").write_text("extends: study/narrow.yaml\nmodel: {layers: 3}\nbudget: 2Mtok")
    Path("study/topics.yaml").write_text("train_file: topics.csv\nglue: {lr: 0.5, epochs: 2}")
    Path("study/topics.csv").touch()
    Path("reviews.yaml").write_text("task: {name: stars, train_file: owner/reviews, label_column: stars}")
    Path("open.yaml").write_text("label_column: topic")


def test_size_file_overrides_the_presets_and_inherits_per_size_values():
    settings = load_settings("size=deep.yaml", "recipe=fast", "model.heads=4")
    explicit = "model.layers=3", "model.width=16", "model.heads=4", "train.lr=7e-3"
    expected = load_settings("size=tiny", "recipe=fast", *explicit)
    assert (settings.size, settings.size_source, settings.budget) == ("deep", str(Path.cwd() / "deep.yaml"), "2Mtok")
    assert (settings.model, settings.train, settings.glue) == (expected.model, expected.train, expected.glue)
    settings.size = "tiny"
    assert settings == load_settings("size=tiny", "recipe=fast", "model.heads=4")


def test_sizes_and_block_options_are_swept():
    sweep = {"sweep.size": "[tiny,study/narrow.yaml]", "sweep.model.block_options.gain": "[1,2e0]", "block": "sas"}
    runs = [experiment.pretraining for experiment in list_experiments(sweep)]
    assert [(run.model.width, run.model.block_options["gain"]) for run in runs] == [
        (256, 1),
        (16, 1),
        (256, 2),
        (16, 2),
    ]
    assert Path(runs[1].out).name == "sas-model.block_options.gain=1-size=narrow-seed0"


def test_run_of_a_size_file_resumes_and_supplies_its_base_size(small_run_arguments):
    settings = load_settings(*small_run_arguments, "size=deep.yaml", "recipe=fast", "budget=0tok", "out=run")
    assert pretrain(settings)["size"] == "deep"
    assert load_settings("config=run/config.yaml") == settings
    assert load_settings("config=run/config.yaml", "size=small").size_source is None
    Path("deep.yaml").unlink()
    assert load_settings("checkpoint=run").glue.lr == load_settings("size=tiny", "recipe=fast").glue.lr
    assert load_settings("init=run").model.layers == settings.model.layers


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("tiny.yaml", "", "is a built-in size"),
        ("a.yaml", "extends: a.yaml", "leads back"),
        ("a.yaml", "extends: tyni", "Unknown size 'tyni'"),
        ("a.yaml", "size: tiny", "cannot set `size`"),
        ("a.yaml", "layers: 2", "Did you mean 'model.layers'"),
    ],
)
def test_invalid_size_file_names_its_cause(name, text, message):
    Path(name).write_text(text)
    with pytest.raises(UserError, match=message):
        load_settings(f"size={name}")


def test_block_options_take_their_type_from_their_text():
    texts = {"a": "2", "b": "1e-3", "c": "False", "d": "[1,x]", "e": "nan", "f": "null"}
    settings = load_settings(*(f"model.block_options.{name}={text}" for name, text in texts.items()))
    assert repr(settings.model.block_options) == "{'a': 2, 'b': 0.001, 'c': False, 'd': [1, 'x'], 'e': 'nan'}"
    settings.model.block_options = {"a": 3}
    settings.model.block_options["g"] = 4
    settings.recipe = "fast"
    assert settings.model.block_options == {"a": 3, "g": 4}
    with pytest.raises(UserError, match=r"Write model.block_options.NAME=VALUE"):
        load_settings("model.block_options=3")


def test_task_files_expand_after_the_other_tasks():
    arguments = "tasks=[study/topics.yaml,reviews.yaml]", "glue.epochs=3"
    topics, reviews = list_task_settings(load_settings(*arguments))
    assert (topics.task.name, topics.task.train_file, topics.glue.tasks) == ("topics", "study/topics.csv", [])
    assert (topics.glue.lr, topics.glue.epochs, reviews.glue.lr) == (0.5, 3, load_settings().glue.lr)
    assert (reviews.task.name, reviews.task.train_file) == ("stars", "owner/reviews")
    first, *others = list_task_settings(load_settings(*arguments, "glue.tasks=rte", "task.train_file=own.csv"))
    assert (first.glue.tasks, first.task.train_file, others) == (["rte"], "own.csv", [topics, reviews])


def test_command_line_completes_a_task_file_without_data():
    completed, reviews = list_task_settings(load_settings("tasks=[open.yaml,reviews.yaml]", "task.train_file=a.csv"))
    assert (completed.task.train_file, completed.task.label_column) == ("a.csv", "topic")
    assert reviews.task.train_file == "owner/reviews"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "name: a", "names no data"),
        ("a.yaml", "{name: topics, train_file: b.csv}", "Two of the tasks are named 'topics'"),
        ("a.yaml", "{train_file: b.csv, budget: 1h}", "cannot set budget"),
        ("a.yaml", "{train_file: b.csv, type: sorting}", "a.yaml: Unknown task.type"),
        ("topics.csv", "", "could be study/topics.csv or"),
    ],
)
def test_invalid_task_file_names_its_cause(name, text, message):
    Path(name).write_text(text)
    with pytest.raises(UserError, match=message):
        list_task_settings(load_settings("tasks=[study/topics.yaml,a.yaml]"))
