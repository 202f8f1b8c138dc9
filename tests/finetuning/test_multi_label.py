import json
from random import Random

import pyarrow.parquet as pq
import pytest
import transformers
from sklearn import metrics

from cramming_sas import UserError, evaluate, finetune, load_settings, predict
from tests.finetuning.test_user_task import load_task
from tests.helpers import read_json


def format_jsonl(labels):
    return "".join(json.dumps({"text": f"t{index}", "label": each}) + "\n" for index, each in enumerate(labels))


@pytest.mark.parametrize(
    ("name", "text", "values"),
    [
        ("lists.jsonl", format_jsonl([["c", "a"], ["b"], []]), {}),
        ("ids.jsonl", format_jsonl([[2, 0], [1], []]), {"labels": ["a", "b", "c"]}),
        ("vectors.jsonl", format_jsonl([[1, 0, 1], [0, 1, 0], [0, 0, 0]]), {"labels": ["a", "b", "c"]}),
        ("printed.csv", "text,labels\nt0,['c' 'a']\nt1,['b']\nt2,[]\n", {}),
        ("joined.csv", "text,label\nt0,c # a\nt1,b\nt2,\n", {"label_separator": "#"}),
        ("columns.csv", "text,a,b,c\nt0,1,0,TRUE\nt1,0,1.0,0\nt2,0,0,0\n", {"label_columns": ["a", "b", "c"]}),
    ],
)
def test_forms_of_labels_give_the_same_task(tmp_path, name, text, values):
    task, splits = load_task(tmp_path, text, name, **values)
    assert (task.type, task.labels, splits["train"].labels) == ("multi_label", ("a", "b", "c"), [[0, 2], [1], []])


def test_vectors_of_two_labels_are_not_ids(tmp_path):
    assert load_task(tmp_path, format_jsonl([[1, 0], [0, 1]]), "t.jsonl")[1]["train"].labels == [[0], [1]]


@pytest.mark.parametrize(
    ("text", "values", "message"),
    [
        ("text,a,b\nx,1,0\ny,-1,-1\n", {"label_columns": ["a", "b"]}, "line 3: .* must be 0 or 1"),
        ("text,label\nx,a\ny,b\nz,a;b\n", {"type": "multi_label"}, "line 4: .* task.label_separator=';'"),
        ('text,label\nx,a\ny,"[""a"", ""b""]"\n', {"type": "classification"}, "line 3 has 2 labels"),
    ],
)
def test_errors_name_the_line_and_the_cause(tmp_path, text, values, message):
    with pytest.raises(UserError, match=message):
        load_task(tmp_path, text, **values)


def test_scores_match_scikit_learn_and_probabilities_match_the_pipeline(finished_run, tmp_path):
    random = Random(0)
    labels = ["diver", "goat", "hen"]
    rows = []
    for _ in range(300):
        words = random.choices(["the", "a", "weary", "bitter", *labels], k=5)
        rows.append(
            {"text": " ".join(words), "label": [each for each in labels if each in words and random.random() < 0.9]}
        )
    path = tmp_path / "pets.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    glue = "glue.seeds=[0]", "glue.keep=true", "glue.lr=1e-2", "compile=false"
    out = finetune(load_settings(f"checkpoint={finished_run}", f"task.train_file={path}", f"out={tmp_path}", *glue))
    model = f"checkpoint={out / 'glue/pets/seed0'}", "precision=fp32"

    output = pq.read_table(
        predict(load_settings(*model, f"input_file={path}", f"out={tmp_path}/o.parquet"))
    ).to_pylist()
    (scores,) = transformers.pipeline("text-classification", str(out / "glue/pets/seed0"), top_k=None)(rows[0]["text"])
    assert output[0]["probabilities"] == pytest.approx({each["label"]: each["score"] for each in scores}, abs=1e-4)

    evaluate(load_settings(*model, f"task.validation_file={path}", f"out={tmp_path / 'scored'}"))
    expected, predicted = ([[each in row[key] for each in labels] for row in output] for key in ("label", "prediction"))
    reference = {f"{mode}_f1": metrics.f1_score(expected, predicted, average=mode) for mode in ("macro", "micro")}
    actual = read_json(tmp_path / "scored/glue/pets/seed0.json")["metrics"]["validation"]
    assert actual == pytest.approx(reference | {"accuracy": metrics.accuracy_score(expected, predicted)})
    assert 0.8 < actual["macro_f1"] < 1
