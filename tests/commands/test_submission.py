"""Kept models, and test-set predictions for the GLUE server."""

import shutil
import zipfile
from unittest.mock import Mock

import pytest
import transformers

from cramming_sas import UserError, finetune, load_settings, submission
from cramming_sas.finetuning import jobs, trainer
from cramming_sas.tasks.glue import GLUE_TASKS
from cramming_sas.tasks.readers import read_split, read_test_splits
from tests.helpers import read_json


@pytest.fixture
def source(generated_directory, tmp_path):
    """Each dev set again as a test set, in reverse order."""
    directory = shutil.copytree(generated_directory / "glue", tmp_path / "data")
    for dev in list(directory.glob("*/dev*.tsv")):
        header, *rows = (line.rpartition("\t")[0] for line in dev.read_text().splitlines())
        lines = [f"index\t{header}", *reversed([f"{index}\t{row}" for index, row in enumerate(rows)])]
        dev.with_name(dev.name.replace("dev", "test")).write_text("\n".join(lines))
    (directory / "diagnostic").mkdir()
    shutil.copy(directory / "MNLI/test_matched.tsv", directory / "diagnostic/diagnostic.tsv")
    return directory


@pytest.fixture
def run_finetune(small_run_arguments, finished_run, source, tmp_path):
    common = f"checkpoint={finished_run}", f"glue.source={source}", "glue.seeds=[0]", "glue.epochs=1", "glue.lr=1e-2"
    return lambda *arguments: finetune(
        load_settings(*small_run_arguments, *common, f"out={tmp_path / 'out'}", *arguments)
    )


def test_zip_has_the_servers_files_labels_and_order(run_finetune):
    out = run_finetune("glue.test=true", f"glue.tasks=[{','.join(GLUE_TASKS)}]")
    with zipfile.ZipFile(submission(out)) as archive:
        files = {name: archive.read(name).decode().splitlines() for name in archive.namelist()}
    expected = "CoLA SST-2 MRPC STS-B QQP MNLI-m MNLI-mm QNLI RTE WNLI AX"
    assert set(files) == {f"{name}.tsv" for name in expected.split()}
    assert all(lines[0] == "index\tprediction" and len(lines) == 25 for lines in files.values())

    def read_dev_predictions(task, split="validation"):
        return enumerate(read_json(out / "glue" / task / "seed0.json")["predictions"][split])

    assert files["STS-B.tsv"][1:] == [
        f"{index}\t{min(max(value, 0), 5):.3f}" for index, value in read_dev_predictions("stsb")
    ]
    assert files["MRPC.tsv"][1:] == [f"{index}\t{value}" for index, value in read_dev_predictions("mrpc")]
    names = ["entailment", "neutral", "contradiction"]
    assert files["AX.tsv"][1:] == [
        f"{index}\t{names[value]}" for index, value in read_dev_predictions("mnli", "validation_matched")
    ]


def test_missing_test_files_are_reported_and_index_gaps_rejected(run_finetune, source, caplog):
    (source / "RTE/test.tsv").unlink()
    submission(run_finetune("glue.test=true", "glue.tasks=[rte,cola]"))
    assert "no test split for RTE" in caplog.text and "RTE.tsv" in caplog.messages[-1]
    (source / "CoLA/test.tsv").write_text("index\tsentence\n0\ta\n2\tb\n")
    with pytest.raises(UserError, match="each index from 0 to 1 once"):
        read_test_splits(str(source), GLUE_TASKS["cola"])


def test_kept_model_answers_with_label_names(run_finetune, source):
    out = run_finetune("glue.keep=true", "glue.tasks=[sst2]")
    texts = [text for (text,) in read_split(str(source), GLUE_TASKS["sst2"], "validation").texts]
    answers = transformers.pipeline("text-classification", str(out / "glue/sst2/seed0"))(texts)
    predictions = read_json(out / "glue/sst2/seed0.json")["predictions"]["validation"]
    assert [answer["label"] for answer in answers] == [["negative", "positive"][number] for number in predictions]


@pytest.mark.parametrize(("order", "training_counts"), [(("keep", "test"), [1, 0]), (("test", "keep"), [1, 1])])
def test_keep_and_test_can_be_added_later(run_finetune, monkeypatch, order, training_counts):
    out = run_finetune("glue.tasks=[stsb]")
    with pytest.raises(UserError, match="no test predictions"):
        submission(out)
    before = read_json(out / "glue/stsb/seed0.json")
    for count, expected in enumerate([*training_counts, 0], start=1):
        monkeypatch.setattr(jobs, "train_model", train := Mock(wraps=trainer.train_model))
        run_finetune("glue.tasks=[stsb]", *(f"glue.{name}=true" for name in order[:count]))
        assert train.call_count == expected
    after = read_json(out / "glue/stsb/seed0.json")
    assert after["predictions"].pop("test") == pytest.approx(before["predictions"]["validation"], abs=0.02)
    assert after == before and (out / "glue/stsb/seed0/model.safetensors").exists()


def test_real_test_files(test_data_directory):
    sizes = {"cola": 1063, "sst2": 1821, "mrpc": 1725, "stsb": 1379, "rte": 3000, "qnli": 5463, "wnli": 146}
    assert {
        name: len(read_test_splits(str(test_data_directory / "data/glue"), GLUE_TASKS[name])["test"]) for name in sizes
    } == sizes
