import bz2
import csv
import gzip
import io
import json
import lzma
import random
import sys
import textwrap
import time
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cramming_sas import UserError
from cramming_sas.config.data_schema import DataSettings
from cramming_sas.corpus.documents import MAX_DOCUMENT_BYTES, DocumentReader
from cramming_sas.formats import json_values, records
from cramming_sas.formats.streams import SourceFile
from tests.helpers import compress_zstd

TEXTS = ["First one.", "Второй \u2028 текст", "第三"]
LINES = [
    json.dumps({"text": text, "meta": meta}, ensure_ascii=False) for text, meta in zip(TEXTS, [{}, 1, "x"], strict=True)
]
CLEAN = "\n".join(LINES).encode() + b"\n"


def make_reader(path, **settings):
    return DocumentReader(SourceFile(str(path), path.stat().st_size), DataSettings(**settings))


def read_texts(path, content=None, **settings):
    if content is not None:
        path.write_bytes(content)
    return [document.decode() for document in make_reader(path, **settings).read_documents()]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", CLEAN),
        ("a.jsonl", b"\xef\xbb\xbf" + CLEAN.replace(b"\n", b"\r\n")),
        ("a.jsonl", b"\n" + CLEAN.replace(b"\n", b"\n  \n").rstrip()),
        ("A.JSONL", CLEAN.replace(b'"text"', b'"Text"')),
        ("a.jsonl.gz", gzip.compress(CLEAN, mtime=0)),
        ("a.jsonl.zst", compress_zstd(CLEAN[:20]) + compress_zstd(CLEAN[20:])),
        ("a.txt", b"\xef\xbb\xbf" + " \r\n\r\n".join(TEXTS).encode()),
        ("a.jsonl.xz", lzma.compress(CLEAN)),
        ("a.jsonl.bz2", bz2.compress(CLEAN[:20]) + bz2.compress(CLEAN[20:])),
        *((name, "\n".join(TEXTS).encode()) for name in ("wiki.train.raw", "a.text", "train.en", "text8")),
        *((name, CLEAN) for name in ("a.json", "wiki_00")),
        *((name, f"[{','.join(LINES)}]".encode()) for name in ("array.json", "array.jsonl")),
        ("strings.json", json.dumps(TEXTS, indent=1).encode()),
        ("objects.json", "".join(json.dumps({"text": text}, indent=1) for text in TEXTS).encode()),
        ("wiki_01", "".join(f'<doc id="1" title="T">\n{text}\n\n</doc>\n' for text in TEXTS).encode()),
        ("a.csv", "".join(f"{text}\r\n" for text in ["\ufeffText", *TEXTS]).encode()),
        ("b.csv", "".join(f"{text};;\r" for text in ["My title", "", " TEXT ", *TEXTS]).encode() + b";;\r"),
        ("c.csv", b"sep=|\n" + "".join(f'1| "{text}"\n' for text in ["text", *TEXTS]).encode()),
        ("a.tsv", "".join(f"id\t{text}\n" for text in ["text", *TEXTS]).encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_common_file_variants(tmp_path, name, content):
    assert read_texts(tmp_path / name, content) == TEXTS


def test_parquet_with_another_column_and_a_null(tmp_path):
    pq.write_table(pa.table({"id": range(4), "body": [*TEXTS, None]}), tmp_path / "a.parquet")
    assert read_texts(tmp_path / "a.parquet", column="body") == [*TEXTS, ""]
    with pytest.raises(UserError, match=r"no 'text' among 'id', 'body'.*data.column"):
        read_texts(tmp_path / "a.parquet")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"My corpus", "not one JSON object"),
        (b'{"body": "x"}', "no 'text' among"),
        (b'{"text": 5}', "'text' has type int"),
        (b'["x"]', "expected one object"),
        (b'{"text": "caf\xe9"}', "this is not UTF-8"),
    ],
)
def test_errors_name_the_file_and_line(tmp_path, line, cause):
    with pytest.raises(UserError, match=f"a.jsonl, line 5: {cause}"):
        read_texts(tmp_path / "a.jsonl", CLEAN + b"\n" + line)


def test_unpaired_surrogate_is_replaced(tmp_path):
    assert read_texts(tmp_path / "a.jsonl", rb'{"text": "cut \ud83d"}') == ["cut ?"]


def test_zstd_truncated_between_lines_is_an_error(tmp_path):
    sink = io.BytesIO()
    stream = pa.CompressedOutputStream(sink, "zstd")
    stream.write(CLEAN)
    stream.flush()  # ends the block, but not the frame
    with pytest.raises(UserError, match="If it is truncated"):
        read_texts(tmp_path / "a.jsonl.zst", sink.getvalue())


def test_line_past_the_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MAX_LINE_CHARACTERS", 100)
    with pytest.raises(UserError, match="line 2: the line exceeds the limit of 100"):
        read_texts(tmp_path / "a.txt", b"short\n" + b"x" * 500)


@pytest.mark.parametrize("unit", ["word ", "語"])
def test_long_document_is_split_losslessly(tmp_path, unit):
    text = (unit * 700_000).strip()
    parts = read_texts(tmp_path / "a.txt", text.encode())
    assert "".join(parts) == text
    assert len(parts) > 2 and all(len(part.encode()) <= MAX_DOCUMENT_BYTES for part in parts)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="pyarrow, which is used before 3.14, limits the window")
def test_zstd_with_a_long_window(tmp_path):
    # A frame that declares a window of 2**31 bytes, with one uncompressed block.
    frame = b"\x28\xb5\x2f\xfd\x00" + bytes([(31 - 10) << 3]) + (len(CLEAN) << 3 | 1).to_bytes(3, "little") + CLEAN
    assert read_texts(tmp_path / "a.jsonl.zst", frame) == TEXTS


@pytest.mark.parametrize(("name", "compress"), [("gz", gzip.compress), ("xz", lzma.compress), ("bz2", bz2.compress)])
def test_truncated_archive_is_an_error(tmp_path, name, compress):
    with pytest.raises(UserError, match="If it is truncated"):
        read_texts(tmp_path / f"a.jsonl.{name}", compress(CLEAN)[:-9])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"id,body\n1,x", r"line 1: no 'text' among 'id', 'body'"),
        ("a.csv", b'id,text\n1,"a\nb"\n2,one, two', "line 4: 3 field"),
        ("a.csv", b"id,text\n1,broken\nline", "line 3: the row ends before"),
        ("a.csv", b'id,text\n1,x\n2,"open\n3,y', "line 3: unbalanced quotes"),
        ("a.csv", b"id,text\n1,caf\xe9", "line 2: this is not UTF-8"),
        ("a.txt", "text\nx".encode("utf-16"), "line 1: this is not UTF-8"),
        ("a.json", b'[\n{"text": "a"},\n{"text": b}]', "line 3: invalid JSON"),
        ("a.json", b'[\n{"text": "a"},\n{"body": "b"}]', "line 3: no 'text'"),
        ("a.json", b'[\n{"text": "a"},\n{"text": "\xe9"}]', "line 3: this is not UTF-8"),
        ("a.json", b'[{"text": "a"},', "line 1: the array has no closing bracket"),
        ("a.txt", b'{"body": "JSON, not prose"}', "line 1: this text file also reads as json"),
        ("a.txt", b"<!DOCTYPE html>\n<p>x", "line 1: this is markup"),
        ("a.txt", b"<page>\n<title>T</title>\n<p>x</p>\n</page>", "line 1: this is markup"),
        ("wiki_00", b'<doc id="1">\ncut', "line 2: the last article has no </doc>"),
    ],
)
def test_errors_in_other_formats_name_the_line(tmp_path, name, content, message):
    with pytest.raises(UserError, match=f"{name}, {message}"):
        read_texts(tmp_path / name, content)


cell_texts = st.lists(st.text('ab ,;\t"\n\\é[]{}', min_size=1).map(str.strip).filter(bool), min_size=1, max_size=8)


@given(texts=cell_texts, delimiter=st.sampled_from(",;|"), block=st.integers(1, 40))
def test_tables_and_json_arrays_round_trip(tmp_path_factory, texts, delimiter, block):
    directory = tmp_path_factory.getbasetemp()
    table = io.StringIO()
    csv.writer(table, delimiter=delimiter).writerows([["id", "text"], *enumerate(texts)])
    assert read_texts(directory / "table.csv", table.getvalue().encode()) == texts
    with mock.patch.object(json_values, "BLOCK_CHARACTERS", block):
        array = json.dumps(
            [{"flag": False, "text": text, "score": -1.5e10} for text in texts], indent=block % 2 or None
        )
        assert read_texts(directory / "array.json", array.encode()) == texts


def test_tsv_without_quoting_keeps_its_quotes(tmp_path):
    texts = ['"Open quote', '"Yes," he said.', "n/a"]
    assert read_texts(tmp_path / "a.tsv", "".join(f"{text}\t1\n" for text in ["text", *texts]).encode()) == texts


@given(lengths=st.lists(st.integers(1, 30), min_size=1, max_size=30), part_count=st.integers(1, 40))
def test_parts_of_a_file_yield_each_document_once(tmp_path_factory, lengths, part_count):
    directory = tmp_path_factory.getbasetemp()
    texts = [f"{n}{'é' * length}" for n, length in enumerate(lengths)]
    (directory / "parts.txt").write_bytes("\r\n".join(texts).encode())
    (directory / "parts.json").write_text(json.dumps(texts))
    pq.write_table(pa.table({"text": texts}), directory / "parts.parquet", row_group_size=lengths[0])
    for name, max_group_bytes in ("parts.txt", 0), ("parts.json", 0), ("parts.parquet", 0), ("parts.parquet", 2**20):
        with mock.patch("cramming_sas.formats.arrow.MAX_SPLIT_GROUP_BYTES", max_group_bytes):
            reader = make_reader(directory / name)
            assert [d.decode() for part in range(part_count) for d in reader.read_documents(part, part_count)] == texts


@pytest.mark.parametrize("width", [40, 72, 120])
def test_hard_wrapped_prose_is_joined(tmp_path, texts, width):
    wrapped = [textwrap.fill(text, width) for text in texts[:60]]
    path = tmp_path / "book.txt"
    content = "\n\n".join(wrapped).replace("\n", "\r\n").encode()
    assert read_texts(path, content) == texts[:60]
    assert read_texts(path, sample_by="line") == "\n".join(wrapped).splitlines()
    assert read_texts(path, sample_by="file") == ["\n\n".join(wrapped)]
    without_blank_lines = read_texts(path, "\n".join(wrapped).encode())
    assert len(without_blank_lines) > 2 and all(text.endswith(".") for text in without_blank_lines)
    assert " ".join(without_blank_lines) == " ".join(texts[:60])


def test_lines_that_are_documents_are_not_joined(tmp_path, texts):
    sentences = [f"{sentence.strip()}." for text in texts[:50] for sentence in text.split(".")[:-1]]
    headlines = [sentence[:-1] for sentence in sentences]
    for lines in texts[:50], sentences, headlines, [f"[{n}] <unk> {line} </s>" for n, line in enumerate(headlines)]:
        assert read_texts(tmp_path / "a.txt", "\n".join(lines).encode()) == lines
    assert read_texts(tmp_path / "a.txt", b"a\nb\n\nc", sample_by="paragraph") == ["a b", "c"]


MARKDOWN = """---
title: Front matter
---
# The *first* section

A **bold [link](https://x.example/a_(b))** and snake_case_name, 2 * 3 < 7,<br/>
![an image](a.png) <!-- a comment --> `**code**` _stressed_.

- an item
> a quote

```python
# not a heading
f(**kwargs)
```

## Second
[label]: https://x.example
"""


def test_markdown_keeps_text_and_code_only(tmp_path):
    assert [" ".join(text.split()) for text in read_texts(tmp_path / "a.md", MARKDOWN.encode())] == [
        "The first section A bold link and snake_case_name, 2 * 3 < 7, an image **code** stressed. an item a quote "
        "# not a heading f(**kwargs)",
        "Second",
    ]


@pytest.mark.parametrize("unit", ["[", "[a](", "**a ", "<!--", "<a b=", "<script ", " _a", "`", "\n[", "\n```x\n~~~"])
def test_unbalanced_markdown_takes_linear_time(tmp_path, unit):
    start_time = time.process_time()
    assert read_texts(tmp_path / "a.md", f"{unit * 30_000} end".encode() + b"\nend")[-1].endswith("end")
    assert time.process_time() - start_time < 1


@pytest.mark.parametrize(
    ("format_name", "content", "expected"),
    [
        ("json", CLEAN.decode(), TEXTS),
        ("json", json.dumps(TEXTS), TEXTS),
        ("csv", "id\ttext\n1\tone\n", ["one"]),
        ("wiki", '<doc id="1">\none\n</doc>\n', ["one"]),
        ("conll", "Ann B-PER\nruns O\n. O\n\nStop O\n", ["Ann runs .", "Stop"]),
        ("conll", "# text = x\n1\tAnn\tB-PER\t-\n2\truns\tO\t-\n3\t.\tO\t-\n", ["Ann runs ."]),
        ("fasta", f">one\n{'ACGT' * 15}\nAC\n>two\nTT\n", ["ACGT" * 15 + "AC", "TT"]),
        ("fasttext", "__label__a One text\n", ["One text"]),
    ],
)
def test_text_file_with_two_readings_requires_data_format(tmp_path, format_name, content, expected):
    path = tmp_path / "a.txt"
    with pytest.raises(UserError, match=f"Set data.format={format_name} or text"):
        read_texts(path, content.encode())
    assert read_texts(path, format=format_name) == expected
    assert read_texts(path, format="text") == [line.strip() for line in content.split("\n") if line]


def test_prose_that_mentions_the_column_is_text(tmp_path):
    lines = ["Images, text, and video", "First, second, third.", "More, or less, prose."]
    assert read_texts(tmp_path / "a.txt", "\n".join(lines).encode()) == lines


def test_data_row_with_the_column_name_is_not_a_header(tmp_path):
    path = tmp_path / "a.csv"
    with pytest.raises(UserError, match=r"line 3: 'text' may be.*data.header_line.*data.column_names"):
        read_texts(path, b"body,kind\none,image\ntwo,text\nthree,image\n")
    assert read_texts(path, column="body") == ["one", "two", "three"]
    assert read_texts(path, column_names=["text", "kind"]) == ["body", "one", "two", "three"]
    assert read_texts(path, b"text\none\ntext\n") == ["one", "text"]


@pytest.mark.parametrize("quotes", [{5: '"Open', 900: 'close"'}, {990: '"Fragile" was on it'}])
def test_literal_quotes_anywhere_in_a_tsv_file(tmp_path, quotes):
    texts = [quotes.get(index, "word " * 30 + "end") for index in range(1000)]
    content = "id\ttext\n" + "".join(f"{index}\t{text}\n" for index, text in enumerate(texts))
    assert read_texts(tmp_path / "a.tsv", content.encode()) == texts


@pytest.mark.parametrize(("codec", "compress"), [("bz2", bz2.compress), ("xz", lzma.compress), ("zst", compress_zstd)])
def test_corrupt_byte_never_ends_a_multi_stream_file_early(tmp_path, codec, compress):
    texts = [f"line {index} " + "word " * 20 + "end" for index in range(40)]
    streams = [
        compress("".join(f"{text}\n" for text in texts[start : start + 10]).encode()) for start in (0, 10, 20, 30)
    ]
    path = tmp_path / f"a.txt.{codec}"
    assert read_texts(path, b"".join(streams)) == texts
    generator = random.Random(0)
    for _ in range(100):
        content = bytearray(b"".join(streams))
        # zstd has no checksum by default, so only a frame's magic number is changed there.
        content[len(streams[0]) + generator.randrange(4 if codec == "zst" else len(streams[1]))] ^= 0x10
        try:
            assert read_texts(path, content) == texts
        except UserError as error:
            assert "truncated or corrupt" in str(error) or "not UTF-8" in str(error)


def test_padding_between_xz_streams(tmp_path):
    assert read_texts(tmp_path / "a.txt.xz", (lzma.compress(b"one\n") + bytes(20_000)) * 2) == ["one", "one"]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("- item\n\n  ```c\n  List<int> __a__;\n    indented\n  ```\n", "List<int> __a__;\n  indented"),
        ("Put <script> first. This stays. End with </script>.", "Put <script> first. This stays. End with ."),
        ("A List<int> in <b>bold</b>.", "A List<int> in bold."),
        ("<script>\nhidden()\n</script>\n\n<div>Shown &amp; kept</div>", "Shown & kept"),
        ("one\n\n---\nkey: value\n---\n\ntwo", "key: value"),
        ("| a | b |\n|---|---|\n| 1 | 2 |", "a b \n1 2"),
    ],
)
def test_markdown_follows_commonmark(tmp_path, content, expected):
    text = read_texts(tmp_path / "a.md", content.encode(), sample_by="file")[0]
    assert expected in text and "hidden" not in text


def test_source_file_is_one_document_with_its_indentation(tmp_path):
    code = "    # indented\ndef f():\n\n    return {'a': 1}"
    assert read_texts(tmp_path / "a.py", f"\n{code}\n".encode()) == [code]
    assert read_texts(tmp_path / "a.py", sample_by="line") == [line for line in code.split("\n") if line]
