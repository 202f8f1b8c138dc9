import csv
import io

import pytest

from cramming_sas import UserError
from cramming_sas.tasks.glue import GLUE_TASKS
from cramming_sas.tasks.readers import read_split

HEADER = ["index", "sentence1", "sentence2", "label"]
ROWS = [
    ["0", '"Stop," she said', "n/a", "not_entailment"],
    ["1", '"An open quote', "null", "entailment"],
    ["2", "a\u2028b", "NaN", "entailment"],
]
TEXTS = [tuple(row[1:3]) for row in ROWS]
LABELS = [1, 0, 0]
RTE = GLUE_TASKS["rte"]


def format_tsv(rows):
    return "".join("\t".join(row) + "\n" for row in rows)


def format_as_spreadsheet(rows, quoting):
    text = io.StringIO()
    csv.writer(text, delimiter="\t", quoting=quoting).writerows(rows)
    return text.getvalue()


def read_examples(tmp_path, text, name="RTE/dev.tsv", task=RTE):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_split(str(tmp_path), task, "validation")


SAVED_AS = {
    "clean": format_tsv([HEADER, *ROWS]),
    "bom-crlf": "\ufeff" + format_tsv([HEADER, *ROWS]).replace("\n", "\r\n").rstrip(),
    "blank-rows": "\n" + format_tsv([HEADER, *ROWS]).replace("\n", "\n\t\t\t\n\n"),
    "case-and-spaces": format_tsv([[f" {h.title()} " for h in HEADER], *([*r[:3], f" {r[3].upper()} "] for r in ROWS)]),
    "reordered": format_tsv(row[::-1] for row in [HEADER, *ROWS]),
    "title": "RTE, dev set\t\t\n" + format_tsv([HEADER, *ROWS]),
    "trailing-tabs": format_tsv([*row, "", ""] for row in [HEADER, *ROWS]),
    "quoted-where-needed": format_as_spreadsheet([HEADER, *ROWS], csv.QUOTE_MINIMAL),
    "all-quoted": format_as_spreadsheet([HEADER, *ROWS], csv.QUOTE_ALL),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_common_file_variants(tmp_path, form):
    examples = read_examples(tmp_path, SAVED_AS[form], name="rte/Dev.TSV")
    assert (examples.texts, examples.labels) == (TEXTS, LABELS)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (format_tsv([HEADER, ROWS[0], ["1", "only one text"]]), "line 3: 2 field.* where the header has 4"),
        (format_tsv([HEADER, ["1", "a", "tab", "inside", "entailment"]]), "line 2: 5 field"),
        (format_tsv([HEADER, [*ROWS[0][:3], "maybe"]]), "line 2: 'maybe' is not a label of RTE"),
        (format_tsv([HEADER, [*ROWS[0][:3], "-1"]]), "line 2: '-1' is not a label"),
        (format_tsv([[*HEADER, "Label"], [*ROWS[0], "0"]]), "has several columns named 'label'"),
        (format_tsv([HEADER, *ROWS]).replace("\t", ","), "line 1: no tab-separated header"),
        (format_tsv([HEADER]).encode() + b"0\tcaf\xe9\tb\t0\n", "line 2: this is not UTF-8"),
    ],
)
def test_errors_name_the_file_and_line(tmp_path, text, message):
    with pytest.raises(UserError, match=f"dev.tsv,? {message}"):
        read_examples(tmp_path, text)


def test_rare_malformed_lines_are_skipped_and_counted_at_any_size(tmp_path, caplog):
    broken = [["3", '"A line break inside'], ['"', "b", "entailment"]]
    assert read_examples(tmp_path, format_tsv([HEADER, *ROWS * 10, *broken, *ROWS * 10])).labels == LABELS * 20
    assert "Skipped 2 malformed line(s), and kept 60" in caplog.text and "line 32" in caplog.text
    with pytest.raises(UserError, match="10 malformed in total"):
        read_examples(tmp_path, format_tsv([HEADER, *ROWS * 20, *broken * 5]))


def test_quotes_that_excel_puts_around_commas_are_removed(tmp_path):
    rows = [["0", '"slow , very slow . "', "no comma", "entailment"], ["1", "plain", '"a , b"', "entailment"]]
    assert read_examples(tmp_path, format_tsv([HEADER, *rows])).texts == [
        ("slow , very slow .", "no comma"),
        ("plain", "a , b"),
    ]
    rows[1][1] = "a comma, unquoted"  # so the quotes are the author's
    assert read_examples(tmp_path, format_tsv([HEADER, *rows])).texts[1][1] == '"a , b"'


def test_cola_has_no_header(tmp_path):
    examples = read_examples(
        tmp_path, "CoLA dev\ngj04\t1\t\tFine.\ngj04\t0\t*\tFine not.", "CoLA/dev.tsv", GLUE_TASKS["cola"]
    )
    assert (examples.texts, examples.labels) == ([("Fine.",), ("Fine not.",)], [1, 0])
    with pytest.raises(UserError, match="line 2: '' is not a label"):
        read_examples(
            tmp_path, "CoLA dev\t\t\t\ngj04\t\t\tFine.\ngj04\t0\t*\tFine not.", "CoLA/dev.tsv", GLUE_TASKS["cola"]
        )


@pytest.mark.parametrize("layout", ["parquet", "arrow", "hub"])
def test_the_hubs_layouts_give_the_same_examples(tmp_path, layout, hub):
    import datasets

    first, second = zip(*TEXTS, strict=True)
    rows = datasets.Dataset.from_dict({"sentence1": first, "sentence2": second, "label": LABELS, "idx": [0, 1, 2]})
    if layout == "arrow":
        datasets.DatasetDict(validation=rows).save_to_disk(tmp_path / "rte")
    else:
        rows.to_parquet(tmp_path / "rte" / "validation-00000-of-00001.parquet")
    card = "configs:\n- config_name: rte\n  data_files:\n  - {split: validation, path: rte/validation-*}"
    (tmp_path / "README.md").write_text(f"---\n{card}\n---\n")
    hub.repositories["nyu-mll/glue"] = tmp_path
    examples = read_split("nyu-mll/glue" if layout == "hub" else str(tmp_path), RTE, "validation")
    assert (examples.texts, examples.labels) == (TEXTS, LABELS)


def test_missing_data_error_gives_the_remedy(tmp_path, hub):
    (tmp_path / "some" / "RTE").mkdir(parents=True)
    for source, message in [
        (tmp_path / "absent", "is not a directory"),
        (tmp_path, "has no directory RTE"),
        (tmp_path / "some", "expected dev.tsv"),
        ("nobody/glue", "To use local files"),
    ]:
        with pytest.raises(UserError, match=message):
            read_split(str(source), RTE, "validation")


@pytest.mark.parametrize(
    ("task", "split", "counts"),
    [
        ("cola", "train", [2528, 6023]),
        ("cola", "validation", [322, 721]),
        ("sst2", "train", [29780, 37569]),
        ("mrpc", "train", [1194, 2474]),
        ("mrpc", "validation", [129, 279]),
        ("qqp", "train", [12237, 7259]),
        ("mnli", "train", [4604, 4475, 4519]),
        ("mnli", "validation_matched", [3479, 3123, 3213]),
        ("qnli", "validation", [2702, 2761]),
        ("rte", "validation", [146, 131]),
        ("wnli", "validation", [40, 31]),
    ],
)
def test_real_glue_label_counts(test_data_directory, task, split, counts):
    labels = read_split(str(test_data_directory / "data" / "glue"), GLUE_TASKS[task], split).labels
    assert [labels.count(label) for label in range(len(counts))] == counts


def test_real_stsb_scores_and_real_arrow_files(test_data_directory):
    scores = read_split(str(test_data_directory / "data" / "glue"), GLUE_TASKS["stsb"], "validation").labels
    assert (len(scores), round(sum(scores) / len(scores), 2)) == (1500, 2.36)
    for split in GLUE_TASKS["mnli"].dev_splits:
        tsvs, arrows = (
            read_split(str(test_data_directory / "data" / s), GLUE_TASKS["mnli"], split)
            for s in ("glue", "extra/hf_arrow")
        )
        assert tsvs == arrows


def test_glue_quotes_that_could_span_two_rows_are_literal(tmp_path):
    (tmp_path / "SST-2").mkdir()
    (tmp_path / "SST-2/train.tsv").write_text('label\tsentence\n1\t"good\n0\tbad"\n')
    assert read_split(str(tmp_path), GLUE_TASKS["sst2"], "train").texts == [('"good',), ('bad"',)]
