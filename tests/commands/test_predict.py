import csv
import json
import resource
from random import Random

import pyarrow.parquet as pq
import pytest
import transformers

from cramming_sas import UserError, cli, evaluate, finetune, load_settings, predict, table
from cramming_sas.demo.generator import generate_sentence
from cramming_sas.finetuning.models import ModelFactory
from cramming_sas.tasks.writers import write_table
from tests.helpers import make_small_bert_config, read_json, write_jsonl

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
    result = read_json(path)
    modified_time = path.stat().st_mtime_ns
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


def test_unreadable_texts_get_no_prediction_and_truncation_is_counted(kept_model, tmp_path, caplog):
    write_jsonl(tmp_path / "in.jsonl", ["a goat", " ", "ακσκι, τγνττ.", "goat " * 600], "Review text")
    output = read_csv(run_predict(kept_model, tmp_path / "in.jsonl", f"out={tmp_path / 'o.csv'}"))
    assert [bool(row["prediction"] or row["probability"]) for row in output] == [True, False, False, True]
    assert "2 row(s) have no prediction" in caplog.text and "Truncated 1 of 4" in caplog.text


def test_output_that_appears_meanwhile_is_not_overwritten(kept_model, tmp_path, monkeypatch):
    def write_both_tables(path, *arguments):
        (tmp_path / "in-predicted.csv").write_text("other")
        write_table(path, *arguments)

    monkeypatch.setattr("cramming_sas.commands.predict.write_table", write_both_tables)
    with pytest.raises(UserError, match="nothing is overwritten"):
        run_predict(kept_model, write_examples(tmp_path / "in.csv", 3))
    assert (tmp_path / "in-predicted.csv").read_text() == "other"


def test_evaluate_takes_the_task_from_the_model(kept_model, tmp_path):
    path = write_examples(tmp_path / "test.csv", 20, ("bad mood", "bad mood"), seed=1)
    task = f"task.validation_file={path}", "task.label_column=mood"
    result = read_json(
        evaluate(load_settings(f"checkpoint={kept_model}", *task, f"out={tmp_path}")) / "glue/test/seed0.json"
    )
    assert result["definition"]["labels"] == list(MOODS) and result["data"]["rows"] == {"validation": 20}
    assert result["metrics"]["validation"]["accuracy"] == pytest.approx(0.5, abs=0.1)


def test_task_in_an_unknown_script_is_rejected(finished_run, tmp_path):
    (tmp_path / "t.csv").write_text("Review text,mood\n" + "".join(f"{'α' * n} β,{n % 2}\n" for n in range(1, 30)))
    with pytest.raises(UserError, match=r"100% of the tokens .* are \[UNK\]"):
        run_finetune(finished_run, tmp_path / "t.csv", tmp_path / "out")


def test_default_length_covers_the_texts_and_a_lower_one_is_counted(finished_run, tmp_path, caplog):
    (tmp_path / "t.csv").write_text("Review text,mood\n" + "".join(f"{'goat ' * n},{n % 2}\n" for n in range(130, 150)))
    arguments = finished_run, tmp_path / "t.csv"
    assert "truncated_rows" not in read_json(
        run_finetune(*arguments, tmp_path / "a", "glue.epochs=1") / "glue/t/seed0.json"
    )
    result = read_json(
        run_finetune(*arguments, tmp_path / "b", "glue.epochs=1", "glue.max_length=128") / "glue/t/seed0.json"
    )
    assert result["truncated_rows"] == {"train": 18, "validation": 2}
    assert "truncated 18 of 18" in caplog.text and "to task.max_length=128 tokens" in caplog.text
    with pytest.raises(UserError, match=r"Set task\.max_length=128"):
        run_finetune(*arguments, tmp_path / "b", "glue.epochs=1")


def test_task_files_have_their_own_hyperparameters(finished_run, tmp_path):
    write_examples(tmp_path / "moods.csv", 40)
    for name, epochs in ("a", 1), ("b", 2):
        (tmp_path / f"{name}.yaml").write_text(
            f"train_file: moods.csv\nlabel_column: mood\nglue: {{epochs: {epochs}}}\n"
        )
    tasks = f"tasks=[{tmp_path / 'a.yaml'},{tmp_path / 'b.yaml'}]"
    for _ in range(2):
        finetune(
            load_settings(f"checkpoint={finished_run}", tasks, f"out={tmp_path}", "glue.seeds=[0]", "compile=false")
        )
    assert [read_json(tmp_path / f"glue/{name}/seed0.json")["settings"]["epochs"] for name in "ab"] == [1, 2]
    assert len(json.loads(table(tmp_path, "json"))) == 1


def test_full_disk_while_keeping_a_model_is_a_user_error(finished_run, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    arguments = finished_run, write_examples(tmp_path / "t.csv", 40), tmp_path, "glue.epochs=1"
    with pytest.MonkeyPatch.context() as patch, pytest.raises(UserError, match="Free disk space"):
        save_model = ModelFactory.save_model

        def save_model_under_limit(*arguments):
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
            try:
                save_model(*arguments)
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)

        patch.setattr(ModelFactory, "save_model", save_model_under_limit)
        run_finetune(*arguments)
    directory = run_finetune(*arguments) / "glue/t/seed0"
    assert (directory / "model.safetensors").stat().st_mode == (directory / "config.json").stat().st_mode
