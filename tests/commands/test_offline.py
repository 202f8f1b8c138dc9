"""`prepare` on a machine that reaches the Hub, and then the other commands on one that does not."""

import re
import shutil

import pytest
import transformers
from huggingface_hub import constants

from cramming_sas import Interrupted, UserError, cli, load_settings, prepare, prepare_study, pretrain
from cramming_sas.corpus.building import packing
from cramming_sas.errors import OfflineError
from cramming_sas.pretraining import corpus_sizing
from cramming_sas.pretraining.trainer import Trainer
from tests.helpers import SMALL_RUN_ARGUMENTS, make_small_bert_config, read_json, write_jsonl
from tests.mock_hub import write_glue_repository


@pytest.fixture
def arguments(hub, generated_directory, tmp_path, empty_cache, monkeypatch):
    """A corpus of 120k tokens and RTE, both on the Hub, under names that no other test has cached."""
    (tmp_path / "text").mkdir()
    shutil.copy(generated_directory / "text.jsonl", tmp_path / "text" / "train.jsonl")
    write_glue_repository(tmp_path / "glue", generated_directory / "glue", ["rte"])
    owner = tmp_path.name
    hub.repositories |= {f"{owner}/text": tmp_path / "text", f"{owner}/glue": tmp_path / "glue"}
    monkeypatch.setattr(packing, "MIN_SHARD_TOKENS", 4000)
    sources = f"data.source={owner}/text", f"glue.source={owner}/glue", "glue.tasks=[rte]"
    return [*SMALL_RUN_ARGUMENTS, *sources, "glue.seeds=[0]", "glue.epochs=1", f"out={tmp_path / 'study'}"]


@pytest.fixture
def set_offline(hub, monkeypatch):
    """Return a function that switches offline mode, in which a request fails the test."""
    requests = []

    def set_offline_mode(is_offline=True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        monkeypatch.setattr(hub, "get_error_status", lambda method, url: requests.append(url) if is_offline else None)

    yield set_offline_mode
    assert requests == []


@pytest.mark.parametrize("budget", [["budget=2s", "--tokens-per-second=20k"], ["sweep.budget=[2ktok,20ktok]"]])
def test_compare_runs_offline_after_prepare(arguments, budget, set_offline, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("cramming_sas.commands.report.write_report", lambda *_, **__: None)
    monkeypatch.setattr(corpus_sizing, "measure_tokens_per_second", lambda settings: 19_000)
    arguments = [*arguments, "blocks=[sas_p]", *budget]
    assert cli.main(["prepare", *arguments]) == 0
    set_offline()
    assert cli.main(["compare", *arguments]) == 0
    runs = [path.parent for path in (tmp_path / "study").glob("*/summary.json")]
    assert runs and all(read_json(run / "glue/rte/seed0.json")["metrics"] for run in runs)
    assert "RTE" in capsys.readouterr().out


@pytest.fixture
def hub_model(hub, tokenizer, tmp_path):
    transformers.BertForMaskedLM(make_small_bert_config(tokenizer)).save_pretrained(tmp_path / "bert")
    tokenizer.save_pretrained(tmp_path / "bert")
    hub.repositories[name := f"{tmp_path.name}/bert"] = tmp_path / "bert"
    return name


def test_hub_model_continues_pretraining_offline(arguments, hub_model, set_offline):
    arguments = [each for each in arguments if not each.startswith(("model.", "size=", "recipe="))]
    arguments += f"init={hub_model}", "budget=1ktok"
    prepare_study(*arguments)
    set_offline()
    assert pretrain(load_settings(*arguments))["status"] == "finished"


def test_hub_model_and_task_are_fine_tuned_offline(arguments, hub, hub_model, set_offline, tmp_path, empty_cache):
    (tmp_path / "topics").mkdir()
    rows = "".join(f"the{' goat' * count},{count % 2}\n" for count in range(1, 21))
    (tmp_path / "topics/train.csv").write_text(f"text,label\n{rows}")
    owner = tmp_path.name
    hub.repositories |= {f"{owner}/topics": tmp_path / "topics"}
    arguments = [*arguments, f"checkpoint={hub_model}", f"task.train_file={owner}/topics", "recipe=paper"]
    assert prepare_study(*arguments) == [] and not empty_cache.exists()
    set_offline()
    assert cli.main(["finetune", *arguments]) == 0
    assert {path.parent.name for path in (tmp_path / "study/glue").glob("*/seed0.json")} == {"rte", "topics"}


@pytest.mark.parametrize("remedy", ["prepare", "use-cached-tokens", "give-the-speed"])
def test_each_remedy_for_a_short_offline_corpus_works(arguments, remedy, set_offline, monkeypatch):
    monkeypatch.setattr(corpus_sizing, "measure_tokens_per_second", lambda settings: 20_000)
    monkeypatch.setattr(Trainer, "train_step", lambda *_: None)  # interrupts the run at its first step
    arguments = [*arguments, "budget=2s"]
    prepare(load_settings(*arguments), tokens_per_second=5000)
    set_offline()
    with pytest.raises(OfflineError, match=r"44k tokens of .* are needed, .* has 1\d.*k, and HF_HUB_OFFLINE") as info:
        pretrain(load_settings(*arguments))
    needed_tokens, cached_tokens = re.findall(r"data.tokens=\d+", str(info.value))
    if remedy == "prepare":
        set_offline(False)
        prepare_study(*arguments, needed_tokens)
        set_offline()
    elif remedy == "use-cached-tokens":
        arguments.append(cached_tokens)
    with pytest.raises(Interrupted):
        pretrain(load_settings(*arguments), 5000 if remedy == "give-the-speed" else None)


@pytest.mark.parametrize("status", [401, 403, 404])
def test_denied_download_is_not_retried(arguments, hub, monkeypatch, caplog, status):
    prepare(load_settings(*arguments, "data.tokens=4ktok"))
    monkeypatch.setattr(hub, "get_error_status", lambda method, url: status if "/resolve/" in url else None)
    with pytest.raises(UserError, match=rf"(?s)Cannot read .* HTTP {status} .*HF_TOKEN"):
        prepare(load_settings(*arguments, "data.tokens=50ktok"))
    assert "Retrying" not in caplog.text


def test_uncached_glue_stops_compare_before_pretraining(arguments, set_offline, tmp_path, capsys):
    set_offline()
    assert cli.main(["compare", *arguments]) == cli.EXIT_USER_ERROR
    assert re.search(r"glue.source=.*HF_HUB_OFFLINE is set.\nRun `cramming-sas prepare`", capsys.readouterr().err)
    assert not (tmp_path / "study").exists()


def test_only_the_default_glue_may_be_unavailable(hub, texts, tmp_path, empty_cache, caplog, monkeypatch):
    monkeypatch.setattr(hub, "repositories", {})
    arguments = *SMALL_RUN_ARGUMENTS, f"data.source={write_jsonl(tmp_path / 'a.jsonl', texts[:300])}"
    with pytest.raises(UserError, match=r"glue.source=nobody/glue"):
        prepare_study(*arguments, "glue.source=nobody/glue")
    assert not empty_cache.exists()
    assert len(prepare_study(*arguments, "glue.tasks=[cola]")) == 1 and "GLUE was not downloaded" in caplog.text
