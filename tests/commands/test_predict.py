import csv
import json
from random import Random

import pyarrow.parquet as pq
import pytest
import transformers

from cramming_sas import UserError, cli, finetune, load_settings, predict, table
from cramming_sas.demo.generator import generate_sentence
from tests.helpers import make_small_bert_config, read_json

MOODS = "Bad mood", "Good"


def write_examples(path, count, labels=MOODS, seed=0):
    random = Random(seed)
    rows = [[index, generate_sentence(random, index % 3, index % 2), labels[index % 2]] for index in range(count)]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([["id", "Review text", "mood"], *rows])
    return path


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def run_finetune(checkpoint, train_file, out, *arguments):
    task = f"task.train_file={train_file}", "task.text_columns=[Review text]", "task.label_column=mood"
    glue = "glue.seeds=[0]", "glue.keep=true", "glue.lr=3e-3", "compile=false", "precision=fp32"
    return finetune(load_settings(f"checkpoint={checkpoint}", f"out={out}", *task, *glue, *arguments))


def run_predict(model, input_file, *arguments):
    return predict(load_settings(f"checkpoint={model}", f"input_file={input_file}", "precision=fp32", *arguments))


@pytest.fixture(scope="module")
def scored_run(finished_run, tmp_path_factory):
    pytest.importorskip("evaluate")
    directory = tmp_path_factory.mktemp("task")
    return run_finetune(finished_run, write_examples(directory / "moods.csv", 400), directory / "out")


@pytest.fixture
def kept_model(scored_run):
    return scored_run / "glue/moods/seed0"


def test_task_replaces_glue_resumes_and_is_in_the_table(scored_run, finished_run):
    (path,) = scored_run.glob("glue/*/*.json")
    result, modified_time = read_json(path), path.stat().st_mtime_ns
    assert result["definition"]["labels"] == list(MOODS) and sum(result["data"]["rows"].values()) == 400
    run_finetune(finished_run, scored_run.parent / "moods.csv", scored_run)
    assert path.stat().st_mtime_ns == modified_time
    assert json.loads(table(scored_run, "json"))[0]["moods"] > 90
    header, _, row = table(scored_run).splitlines()[:3]
    assert header.split()[:3] == ["Model", "moods", "(accuracy)"] and row.split()[0] == "SAS-P"
    with pytest.raises(UserError, match=r"moods.fingerprint: stored"):
        run_finetune(finished_run, scored_run.parent / "moods.csv", scored_run, "task.split_seed=1")


def test_predictions_keep_the_rows_and_match_the_pipeline_across_chunks(kept_model, tmp_path, monkeypatch):
    monkeypatch.setattr("cramming_sas.finetuning.tokenization.MAX_CHUNK_ROWS", 7)
    rows = read_csv(write_examples(tmp_path / "new.csv", 30, seed=1))
    assert (
        cli.main(["predict", f"checkpoint={kept_model}", f"input_file={tmp_path / 'new.csv'}", "precision=fp32"]) == 0
    )
    expected = transformers.pipeline("text-classification", str(kept_model), device="cpu")(
        [r["Review text"] for r in rows]
    )
    output = read_csv(tmp_path / "new-predicted.csv")
    assert [float(row.pop("probability")) for row in output] == pytest.approx([e["score"] for e in expected], abs=1e-4)
    assert [row.pop("prediction") for row in output] == [each["label"] for each in expected] and output == rows


def test_output_formats_keep_types_and_formulas_stay_text(kept_model, tmp_path):
    rows = [{"Review text": "=cmd()", "n": -5, "tags": ["é"]}, {"Review text": None, "n": 2, "late": "-1.5"}]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    paths = [
        run_predict(kept_model, tmp_path / "in.jsonl", f"out={tmp_path}/o.{s}") for s in ("jsonl", "parquet", "csv")
    ]
    records = [json.loads(line) for line in paths[0].read_text(encoding="utf-8").splitlines()]
    assert records == pq.read_table(paths[1]).to_pylist()
    assert all(row.items() <= record.items() for row, record in zip(rows, records, strict=True))
    first, second = read_csv(paths[2])
    assert (first["Review text"], first["n"], second["late"]) == ("'=cmd()", "-5", "-1.5")


def test_invalid_input_writes_nothing(kept_model, scored_run, finished_run, tmp_path):
    valid = write_examples(tmp_path / "valid.csv", 3)
    (tmp_path / "broken.csv").write_text(valid.read_text() + "4,a, b,Good\n")
    (tmp_path / "again.csv").write_text("Review text,prediction\na,b\n")
    for model, name, arguments, message in [
        (kept_model, "broken.csv", [], "line 5: 4 field"),
        (kept_model, "again.csv", [], "two columns named 'prediction'"),
        (kept_model, "valid.csv", [f"out={valid}"], "nothing is overwritten"),
        (kept_model, "valid.csv", ["task.text_columns=[id,mood]"], r"reads 1 text\(s\)"),
        (finished_run, "valid.csv", [], "glue.keep=true"),
        (scored_run, "valid.csv", [], "such as .*glue/moods/seed0"),
    ]:
        with pytest.raises(UserError, match=message):
            run_predict(model, tmp_path / name, *arguments)
    assert len(list(tmp_path.iterdir())) == 3


def test_third_party_model_regresses_on_a_target_of_any_scale(tokenizer, tmp_path):
    transformers.set_seed(0)
    for part in transformers.BertModel(make_small_bert_config(tokenizer)), tokenizer:
        part.save_pretrained(tmp_path / "bert")
    examples = write_examples(tmp_path / "prices.csv", 400, (10_000.5, 30_000.5))
    out = run_finetune(tmp_path / "bert", examples, tmp_path / "out", "glue.lr=1e-2", "glue.dropout=0")
    rows = read_csv(run_predict(out / "glue/prices/seed0", examples))
    errors = sorted(abs(float(row["prediction"]) - float(row["mood"])) for row in rows)
    assert errors[len(errors) // 2] < 2000 and "probability" not in rows[0]
