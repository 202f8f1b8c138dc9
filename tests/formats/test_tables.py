import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cramming_sas import UserError
from cramming_sas.formats.options import FormatOptions
from cramming_sas.formats.tables import open_table

ROWS = [["Hello, world", "a"], ['He said "no"', "b"]]


def read_table(path, content=None, **options):
    if content is not None:
        path.write_bytes(content.encode())
    options = {"known_columns": ["label", "text"], "column_settings": "task.label_column"} | options
    table = open_table(path, FormatOptions("task", **options))
    return table.columns, [list(record.values) for record in table.records]


def format_table(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize("title", ["", "Title\n", "Title,,\n\n", "sep=,\n", "Reviews, March\n", "A line\n" * 12])
def test_title_above_header(tmp_path, title):
    content = title + format_table([["text", "label"], *ROWS])
    assert read_table(tmp_path / "a.csv", content) == (["text", "label"], ROWS)


@pytest.mark.parametrize(
    ("content", "known_columns", "message"),
    [
        ("body,kind\nfirst,image\nsecond,text\nthird,image\n", ["text"], "line 3: 'text' may be.*task.header_line"),
        ("first\ntext\nthird\n", ["text"], "line 2: 'text' may be"),
        ("billing\tone\nrepair\ttwo\n", ["label"], "line 1: no header.*task.label_column.*task.column_names"),
        ("billing\tone\nbilling\ttwo\nbilling\tthree\n", ["billing"], "line 1: 'billing' is also.*task.column_names"),
        ("__label__a Some text, more\n", ["label"], "task.format=fasttext"),
    ],
)
def test_data_row_is_not_taken_as_header(tmp_path, content, known_columns, message):
    with pytest.raises(UserError, match=message):
        read_table(tmp_path / "a.txt", content, known_columns=known_columns)


def test_header_line_and_column_names(tmp_path):
    path = tmp_path / "a.csv"
    assert read_table(path, "a;b\nx;text\n", header_line=1) == (["a", "b"], [["x", "text"]])
    assert read_table(path, column_names=["c", "d"]) == (["c", "d"], [["a", "b"], ["x", "text"]])
    assert read_table(path, column_names=["c", "d"], header_line=1) == (["c", "d"], [["x", "text"]])
    with pytest.raises(UserError, match=r"task.delimiter"):
        read_table(path, "good;3,5\nbad;1,5\n", column_names=["text", "label"])
    assert read_table(path, column_names=["text", "label"], delimiter=";")[1] == [["good", "3,5"], ["bad", "1,5"]]


def test_unnamed_and_duplicate_columns_are_kept(tmp_path):
    columns, rows = read_table(tmp_path / "a.csv", ",,x,x,text\n1,2,3,4,t\n")
    assert (columns, rows) == (["", "", "x", "x", "text"], [["1", "2", "3", "4", "t"]])
    with pytest.raises(UserError, match=r"2 columns named 'x'"):
        open_table(tmp_path / "a.csv", FormatOptions("task")).find_column("x", "task.label_column")


@pytest.mark.parametrize("quotes", [{5: '"Open', 900: 'close"'}, {950: '"Fragile" it said'}, {7: '"Open'}, {7: '"Hi"'}])
def test_literal_quotes_in_tsv(tmp_path, quotes):
    rows = [[str(index), quotes.get(index, "word " * 20)] for index in range(1000)]
    content = "".join("\t".join(row) + "\n" for row in [["id", "text"], *rows])
    assert read_table(tmp_path / "a.tsv", content)[1] == rows


def test_tsv_with_two_readings_is_rejected(tmp_path):
    path = tmp_path / "a.tsv"
    with pytest.raises(UserError, match=r"line 2.*task.quoting"):
        read_table(path, 'id\ttext\n1\t"a\n2\tb"\n')
    assert read_table(path, quoting="quoted")[1] == [["1", "a\n2\tb"]]
    assert read_table(path, quoting="literal")[1] == [["1", '"a'], ["2", 'b"']]


cells = st.one_of(st.text('ab ,;|\t"\n#é', min_size=1, max_size=8), st.sampled_from(["text", "label", "n/a"]))


@settings(max_examples=400, derandomize=True, deadline=None)
@given(
    data=st.data(),
    columns=st.sampled_from([["text"], ["text", "label"], ["id", "Text", "note"]]),
    delimiter=st.sampled_from(",;|\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    line_end=st.sampled_from(["\n", "\r\n"]),
    prefix=st.sampled_from(["", "\ufeff", "Title\n\n"]),
    has_header=st.booleans(),
)
def test_quoted_table_is_read_exactly_or_rejected(
    tmp_path_factory, data, columns, delimiter, quoting, line_end, prefix, has_header
):
    row = st.lists(cells.map(str.strip).filter(bool), min_size=len(columns), max_size=len(columns))
    rows = data.draw(st.lists(row.filter(lambda values: values != columns), min_size=1, max_size=6))
    table = format_table([columns] * has_header + rows, delimiter=delimiter, quoting=quoting, lineterminator=line_end)
    path = tmp_path_factory.getbasetemp() / ("table.tsv" if delimiter == "\t" else "table.csv")
    content = (prefix if has_header else prefix[:1].strip("T")) + table
    options = {} if has_header else {"column_names": columns}
    try:
        assert read_table(path, content, **options) == (columns, rows)
    except UserError:
        options |= {"header_line": prefix.count("\n") + 1} if has_header else {}
        assert read_table(path, delimiter=delimiter, quoting="quoted", **options) == (columns, rows)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(rows=st.lists(st.lists(st.text('ab ,"', min_size=1).filter(str.strip), min_size=2, max_size=2), max_size=8))
def test_unquoted_tsv_is_read_exactly_or_rejected(tmp_path_factory, rows):
    """A TSV file whose every quote is where a CSV writer puts one is a quoted file, so one quote here is not."""
    rows = [*rows, ['a 5" disk', "b"]]
    content = "".join("\t".join(row) + "\n" for row in [["text", "label"], *rows])
    assert read_table(tmp_path_factory.getbasetemp() / "literal.tsv", content)[1] == rows


@pytest.mark.parametrize("indent", [None, 1, "lines"])
def test_json_columns_are_the_union_of_keys(tmp_path, indent):
    objects = [{"text": "a"}, {"label": [1], "text": "b"}]
    content = "\n".join(map(json.dumps, objects)) if indent == "lines" else json.dumps(objects, indent=indent)
    assert read_table(tmp_path / "a.json", content) == (["text", "label"], [["a", None], ["b", [1]]])


def test_json_rejects_unpaired_surrogate(tmp_path):
    with pytest.raises(UserError, match=r"line 2: a .u escape"):
        read_table(tmp_path / "a.jsonl", '{"text": "a"}\n{"text": ["\\ud83d"]}')


def test_class_names_and_row_numbers(tmp_path):
    import datasets

    classes = datasets.ClassLabel(names=["no", "yes"])
    features = datasets.Features(label=classes, tags=datasets.List(classes), text=datasets.Value("string"))
    table = pa.table({"label": [1], "tags": [[0]], "text": ["a"]}, features.arrow_schema)
    pq.write_table(table, tmp_path / "a.parquet")
    table = open_table(tmp_path / "a.parquet", FormatOptions("task"))
    assert [table.get_class_names(index) for index in range(3)] == [["no", "yes"], ["no", "yes"], None]
    assert [(list(record.values), record.location[-5:]) for record in table.records] == [([1, [0], "a"], "row 1")]


CONLLU_ROW = "\t_\t{}\t_\t_\t0\troot\t_\t_\n"
CONLL_FILES = {
    "two-columns": "# O\nAnn B-PER\n\n\nRuns O",
    "2003": "-DOCSTART- -X- -X- O\n\n# SYM O O\nAnn NNP B-NP B-PER\n\nRuns VBZ B-VP O\n\n",
    "crlf-tabs": "\ufeff#\tO\r\nAnn\tB-PER\r\n\t\r\nRuns\tO\r\n",
    "numbered": "# sent_id = 1\n# text = # Ann\n1\t#\tO\t-\n2\tAnn\tB-PER\t-\n\n# a comment\n1\tRuns\tO\t-\n",
    "conllu": f"1-2\t#Ann{CONLLU_ROW}1\t#{CONLLU_ROW}2\tAnn{CONLLU_ROW}\n1\tRuns{CONLLU_ROW}".format(
        "_", "O", "B-PER", "O"
    ),
}


@pytest.mark.parametrize("variant", CONLL_FILES)
def test_conll_variants(tmp_path, variant):
    columns, rows = read_table(tmp_path / "a.conll", CONLL_FILES[variant])
    sentences = [(row[columns.index("tokens")], row[columns.index("tags")]) for row in rows]
    assert sentences == [(["#", "Ann"], ["O", "B-PER"]), (["Runs"], ["O"])]


def test_conll_errors(tmp_path):
    with pytest.raises(UserError, match=r"line 2: 1 column"):
        read_table(tmp_path / "a.conll", "Ann B-PER\nruns\n")
    with pytest.raises(UserError, match=r"holds tags.*task.column_names"):
        read_table(tmp_path / "a.bio", "B-PER\tAnn\nO\truns\n")
    assert read_table(tmp_path / "a.bio", column_names=["tags", "tokens"])[1] == [[["B-PER", "O"], ["Ann", "runs"]]]


def test_fasttext_and_fasta(tmp_path):
    assert read_table(tmp_path / "a.txt", "__label__a __label__b Text\n", format="fasttext")[1] == [
        [["a", "b"], "Text"]
    ]
    assert read_table(tmp_path / "a.fa", ">one x\nAC\nGT\n\n>two\nA\n")[1] == [["one x", "ACGT"], ["two", "A"]]
