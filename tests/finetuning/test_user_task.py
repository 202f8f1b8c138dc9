import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from cramming_sas import UserError
from cramming_sas.config.finetuning_schema import TaskSettings
from cramming_sas.finetuning.data import load_user_task
from cramming_sas.finetuning.sources import TaskSource
from cramming_sas.finetuning.task_types import select_task_type
from cramming_sas.tasks.splitting import split_examples
from cramming_sas.tasks.task import Examples

HEADER = ["id", "text", "label"]
ROWS = [["1", '"Stop," she said; twice', "Sea life"], ["2", "two\nlines, é", "farm"], ["3", "n/a", "None"]]
TEXTS = [(row[1],) for row in ROWS]


def format_csv(rows, **options):
    text = io.StringIO()
    csv.writer(text, **options).writerows(rows)
    return text.getvalue()


def load_task(tmp_path, text, name="train.csv", **values):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    source = TaskSource(TaskSettings(train_file=str(tmp_path / name), **values))
    return select_task_type(source).read_task(source)


def format_parquet(rows):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist([dict(zip(HEADER, row, strict=True)) for row in rows]), file)
    return file.getvalue()


SAVED_AS = {
    "clean.csv": format_csv([HEADER, *ROWS]),
    "bom-crlf.CSV": "\ufeff" + format_csv([HEADER, *ROWS], lineterminator="\n").replace("\n", "\r\n").rstrip(),
    "semicolons.csv": "sep=;\n" + format_csv([HEADER, *ROWS], delimiter=";"),
    "title.csv": format_csv([["Topics, 2024", "", ""], [], HEADER, *ROWS, ["", "", ""]]),
    "spaces.csv": format_csv([[f" {name.upper()} " for name in HEADER], *([*r[:2], f" {r[2]} "] for r in ROWS)]),
    "padded.csv": format_csv(([*row, "", ""] for row in [HEADER, *ROWS]), quoting=csv.QUOTE_ALL),
    "total-row.csv": format_csv([HEADER, *ROWS, ["Total", "", "3"]]),
    "pasted.csv": format_csv([HEADER, *ROWS]).replace(" ", "\xa0").replace("farm", "\uff46arm"),
    "concatenated.csv": format_csv([HEADER, ROWS[0], HEADER, *ROWS[1:]]),
    "spreadsheet.tsv": format_csv((row[::-1] for row in [HEADER, *ROWS]), delimiter="\t"),
    "records.jsonl": "".join(json.dumps(dict(zip(HEADER, row, strict=True))) + "\n\n" for row in ROWS),
    "table.parquet": format_parquet(ROWS),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_forms_of_one_table_give_the_same_task(tmp_path, name):
    task, splits = load_task(tmp_path, SAVED_AS[name], name)
    assert (task.labels, splits["train"].texts, splits["train"].labels) == (
        ("farm", "None", "Sea life"),
        TEXTS,
        [2, 0, 1],
    )


def test_quotes_in_an_unquoted_tsv_are_text(tmp_path):
    _, splits = load_task(
        tmp_path,
        'a\tb\tlabel\n"An open quote\tx\t10\nsize 5"\t"y"\t9\n',
        "pairs.tsv",
        text_columns=["a", "b"],
        quoting="literal",
    )
    assert (splits["train"].texts, splits["train"].labels) == ([('"An open quote', "x"), ('size 5"', '"y"')], [1, 0])


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.text(',;\t|"\n aé\u2028', max_size=8), min_size=2, max_size=6), st.sampled_from(",;\t"))
def test_what_the_csv_module_writes_is_read_back(tmp_path, texts, delimiter):
    # With both a tab and a line break, a quoted cell is also valid as two rows of an unquoted TSV.
    assume(delimiter != "\t" or not any("\t" in text and "\n" in text for text in texts))
    rows = [[f"a{text}", f"class{index}"] for index, text in enumerate(texts)]
    _, splits = load_task(tmp_path, format_csv([["text", "label"], *rows], delimiter=delimiter))
    assert splits["train"].texts == [(row[0].strip(),) for row in rows]


@pytest.mark.parametrize(
    ("labels", "values", "classes", "expected"),
    [
        ("1.0 0 1", {}, ("0", "1"), [1, 0, 1]),
        ("1 2.5 \u22123e2", {}, (), [1, 2.5, -300]),
        ("1,5 2,125 3", {"type": "regression"}, (), [1.5, 2.125, 3]),
        ("1,200.25 3 1,000", {}, (), [1200.25, 3, 1000]),
        ("250.0 250.00", {"type": "classification"}, ("250.0", "250.00"), [0, 1]),
        ("1.0 2.0", {"labels": ["1.0", "2.0"]}, ("1.0", "2.0"), [0, 1]),
        ("-1 1", {}, ("-1", "1"), [0, 1]),
        ("0 -1 1 -", {"labels": ["0", "1"]}, ("0", "1"), [0, 1]),
        ("1 5 3", {"type": "regression"}, (), [1, 5, 3]),
        ("Yes no yes", {"labels": ["yes", "no"]}, ("yes", "no"), [0, 1, 0]),
    ],
)
def test_labels_are_classes_or_a_target(tmp_path, labels, values, classes, expected):
    task, splits = load_task(tmp_path, format_csv([["text", "label"], *enumerate(labels.split())]), **values)
    assert (task.labels, splits["train"].labels) == (classes, expected)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.csv", 'text,label\n"a\nb",x\nc,d,y\n', "line 4: 3 field.* where the header has 2"),
        ("t.csv", 'text,label\na,x\n"open,y\nb,x\n', "line 3: unbalanced quotes"),
        ("t.csv", "text,label\na,x\nb\n", "line 3: the label is missing"),
        ("t.csv", "text,label\na,Yes\nb,yes\n", "line 3: .* only in case"),
        ("t.csv", "text,label\na,sea\nb,sea.\n", "line 3: .* final period"),
        ("t.csv", "text,label\na,1.5\nb,2.5\nc,n/a\n", "line 4: 'n/a' is not a number"),
        ("t.csv", 'text,label\na,"1,234"\nb,7\n', "line 2: .* one number or several labels"),
        ("t.csv", "text,label\n" + "".join(f"a,{i}\n" for i in range(30)), "30 distinct integers. Set task.type"),
        ("t.csv", b"text,label\na,x\ncaf\xe9,y\n", "line 3: this is not UTF-8"),
        ("t.csv", "text;topic\na, b, c;x\n", "No column 'label' .* task.label_column to one of: 'text', 'topic'"),
        ("t.csv", "a,b,c,label\n1,2,3,x\n", "Set task.text_columns"),
        ("t.csv", "text,label,label\na,x,y\n", "2 columns named 'label'"),
        ("t.csv", "text,label\n", "has no examples"),
        ("t.csv", 'text,label\na,3\nb,"8,20"\n', "line 3: '8,20' may be one number or several labels"),
        ("t.csv", "text,label\na,250.0\nb,250.00\n", "line 3: .* or zeros"),
        ("t.csv", "text,label\na,$1.50\nb,$2.25\n", "line 2: .* is not a number"),
        ("t.csv", "text,label\na,0\nb,1\nc,-1\n", r"line 4: .* unlabeled .* task.labels=\[0,1\]"),
        ("t.csv", "text,label\na,x\nb,y\nc,-\n", "line 4: .* unlabeled"),
        ("t.csv", "text,label\na,x#y\nb,y#x\n", "line 3: .* task.label_separator='#'"),
        ("t.csv", "ticket_id,label,content\n1,x,a\n", "Set task.text_columns"),
        ("t.csv", "text,label\na,1.5\nb,2\nTotal,3.5\n", "is the total of the others"),
        ("t.csv", "", "is empty"),
        ("t.csv", "text,label\na,x\nb,x\n", "Every example .* has the label 'x'"),
        ("t.jsonl", '{"text": "a", "label": 1}\n{"text": "b"', "line 2: not one JSON object"),
        ("t.jsonl", '{"text": "a", "label": {"a": 1}}', "line 1: the label is a dict"),
        ("t.jsonl", '{"text": "\\ud83d", "label": 1}', "line 1: .* surrogate pair"),
        ("t.parquet", "text,label", "Cannot read"),
    ],
)
def test_errors_name_the_line_and_the_cause(tmp_path, name, text, message):
    with pytest.raises(UserError, match=message):
        load_task(tmp_path, text, name)


def test_validation_label_must_be_a_training_class(tmp_path):
    (tmp_path / "dev.csv").write_text("label,text\nfarm,a\nfram,b\n")
    with pytest.raises(UserError, match=r"dev.csv, line 3: 'fram' is not one of the classes"):
        load_task(tmp_path, SAVED_AS["clean.csv"], validation_file=str(tmp_path / "dev.csv"))


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 3)), min_size=1), st.floats(0.01, 0.9), st.integers(0, 9))
def test_split_loses_nothing_leaks_nothing_and_ignores_row_order(rows, fraction, seed):
    examples = Examples([(f"{text} {label}",) for text, label in rows], [label for _, label in rows])
    train, validation = split_examples(examples, fraction, seed, is_stratified=True)
    assert sorted(train.texts + validation.texts) == sorted(examples.texts)
    assert not set(train.texts) & set(validation.texts) and set(train.labels) == set(examples.labels)
    reversed_examples = examples.select(reversed(range(len(examples))))
    assert split_examples(reversed_examples, fraction, seed, True)[1].texts == validation.texts[::-1]


def test_hub_dataset_keeps_its_class_names_and_its_validation_split(tmp_path, hub):
    import datasets

    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["World", "Sports"]))
    for split, labels in ("train", [0, 1, 1]), ("validation", [1, 0]):
        rows = {"text": [f"{split} {i}" for i in range(len(labels))], "label": labels}
        datasets.Dataset.from_dict(rows, features).to_parquet(tmp_path / "data" / f"{split}-00000-of-00001.parquet")
    hub.repositories["generated/news"] = tmp_path
    task, splits, _ = load_user_task(TaskSettings(train_file="generated/news"))
    assert (task.name, task.labels, splits["validation"].labels) == ("news", ("Sports", "World"), [0, 1])


def test_split_ignores_the_unicode_normal_form():
    def list_held_out(word):
        examples = Examples([(f"{word} {index}",) for index in range(40)], list(range(40)))
        return split_examples(examples, 0.25, 0, is_stratified=False)[1].labels

    assert list_held_out("caf\u00e9") == list_held_out("cafe\u0301")


def test_validation_texts_are_dropped_from_training(tmp_path):
    (tmp_path / "train.csv").write_text("text,label\nA  goat,x\nhen,y\ncow,x\n")
    (tmp_path / "dev.csv").write_text("text,label\na goat,x\npig,y\n")
    settings = TaskSettings(train_file=str(tmp_path / "train.csv"), validation_file=str(tmp_path / "dev.csv"))
    _, splits, leaked_count = load_user_task(settings)
    assert (splits["train"].texts, len(splits["validation"]), leaked_count) == ([("hen",), ("cow",)], 2, 1)


def test_copies_in_another_case_or_spacing_stay_on_one_side():
    texts = [(template.format(index),) for index in range(30) for template in ("goat {} .", "Goat  {}.")]
    train, validation = split_examples(Examples(texts, [index // 2 for index in range(60)]), 0.5, 0, False)
    assert len(validation) == 30 and not set(train.labels) & set(validation.labels)


def test_unlabeled_rows_of_a_class_label_column_are_skipped(tmp_path, caplog):
    features = {"label": {"_type": "ClassLabel", "names": ["no", "yes"]}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table({"text": list("abc"), "label": [1, -1, 0]}, metadata=metadata), tmp_path / "t.parquet")
    task, splits = load_task(tmp_path, (tmp_path / "t.parquet").read_bytes(), "t.parquet")
    assert (task.labels, splits["train"].labels) == (("no", "yes"), [1, 0]) and "Skipped 1 row" in caplog.text


@pytest.mark.parametrize(
    ("name", "text", "values"),
    [
        ("t.tsv", "x\tgoat\ny\then\n", {"column_names": ["label", "text"]}),
        ("t.txt", "__label__x goat\n__label__y hen\n", {"format": "fasttext"}),
        ("t.json", '[{"text": "goat", "label": ["x"]},\n{"text": "hen", "label": ["y"]}]', {}),
    ],
)
def test_headerless_fasttext_and_one_element_lists(tmp_path, name, text, values):
    task, splits = load_task(tmp_path, text, name, **values)
    assert (task.type, task.labels, splits["train"].texts) == ("classification", ("x", "y"), [("goat",), ("hen",)])
