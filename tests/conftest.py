import importlib.util
import json
import logging
import os
import shutil
import tempfile
from pathlib import Path

import hypothesis
import pytest
import torch

from tests.kernels.interpreter import instrument_interpreter
from tests.mock_hub import MockHub

# The Hub's clients read these on import. They keep the tests away from the network or the user's caches.
HUB = MockHub()
HOME = tempfile.mkdtemp(prefix="cramming-sas-tests-")
os.environ.update(
    HF_ENDPOINT=HUB.url,
    HF_HOME=f"{HOME}/hub",
    HF_HUB_DISABLE_XET="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    # Not inherited: httpcore2 2.19 raises OverflowError for a timeout above 2³¹ milliseconds.
    HF_HUB_ETAG_TIMEOUT="60",
    HF_HUB_DOWNLOAD_TIMEOUT="60",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    HF_TOKEN="made-up",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    CRAMMING_SAS_CACHE=f"{HOME}/cache",
)
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import
    if importlib.util.find_spec("triton"):
        instrument_interpreter()
hypothesis.settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("quick")


def pytest_unconfigure():
    shutil.rmtree(HOME, ignore_errors=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """Training from shards needs neither datasets nor evaluate, so a GPU image may lack them."""
    try:
        return (yield)
    except ModuleNotFoundError as error:
        if error.name in ("datasets", "evaluate"):
            pytest.importorskip(error.name)
        raise


@pytest.fixture(autouse=True)
def _capture_log_messages(caplog):
    caplog.set_level(logging.INFO, "cramming_sas")


@pytest.fixture
def hub(monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)  # a service on another host
    monkeypatch.setattr(HUB, "downloads", [])
    monkeypatch.setattr(HUB, "upload_root", None)
    monkeypatch.setattr(HUB, "should_fail", lambda path, start: False)
    return HUB


@pytest.fixture(scope="session")
def test_data_directory():
    if not os.environ.get("CRAMMING_SAS_TEST_DATA"):
        pytest.skip("CRAMMING_SAS_TEST_DATA does not name a directory with the reference values and real data")
    return Path(os.environ["CRAMMING_SAS_TEST_DATA"])


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CRAMMING_SAS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def generated_directory(tmp_path_factory):
    from cramming_sas.demo.generator import write_corpus, write_tasks

    directory = tmp_path_factory.mktemp("generated")
    write_corpus(directory / "text.jsonl", documents=1500)
    write_tasks(directory / "glue", train_rows=48, dev_rows=24)
    return directory


@pytest.fixture(scope="session")
def texts(generated_directory):
    return [json.loads(line)["text"] for line in (generated_directory / "text.jsonl").read_text().splitlines()]


@pytest.fixture(scope="session")
def small_run_arguments(generated_directory):
    """Arguments for a run that takes a fraction of a second."""
    from tests.helpers import SMALL_RUN_ARGUMENTS

    return [
        *SMALL_RUN_ARGUMENTS,
        f"data.source={generated_directory / 'text.jsonl'}",
        f"glue.source={generated_directory / 'glue'}",
    ]


@pytest.fixture(scope="session")
def corpus(small_run_arguments):
    from cramming_sas import load_settings, prepare

    return prepare(load_settings(*small_run_arguments))


@pytest.fixture(scope="session")
def finished_run(small_run_arguments, tmp_path_factory):
    from cramming_sas import load_settings, pretrain

    out = tmp_path_factory.mktemp("finished") / "run"
    pretrain(load_settings(*small_run_arguments, f"out={out}"))
    return out


@pytest.fixture(scope="session")
def tokenizer(finished_run):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(finished_run / "model")


@pytest.fixture(scope="session")
def variable_length_split(tokenizer, texts):
    from cramming_sas.finetuning.batching import TokenizedSplit
    from cramming_sas.finetuning.tokenization import TaskTokenizer
    from cramming_sas.tasks.task import Examples

    examples = Examples([(text[: 20 + 25 * index],) for index, text in enumerate(texts[:24])], [0.0, 2.5, 5.0] * 8)
    sequences = TaskTokenizer(tokenizer, 128).tokenize_texts(examples.texts)
    return TokenizedSplit(examples, sequences, torch.tensor(examples.labels))
