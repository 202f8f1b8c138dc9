"""CPU time to prepare the same text from each format, with a given tokenizer, relative to JSON Lines. Best of three.

Usage: python benchmarks/readers.py SOURCE
"""

import bz2
import csv
import io
import json
import logging
import lzma
import os
import shutil
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from cramming_sas import load_settings, prepare
from cramming_sas.corpus.documents import DocumentReader
from cramming_sas.corpus.sources import find_source_files

SIZES = 10**6, 2 * 10**7


def format_table(texts, delimiter):
    csv.writer(table := io.StringIO(), delimiter=delimiter).writerows([["id", "text"], *enumerate(texts)])
    return table.getvalue()


def format_markdown(text):
    """One link and one bold phrase in each paragraph."""
    return "# Title\n\n" + "\n\n".join(f"**A** [b](https://x.example) {p}" for p in text.splitlines() if p) + "\n"


def write_files(directory, texts):
    records = [{"text": text} for text in texts]
    paragraphs = [p for text in texts for p in text.splitlines() if p]
    contents = {
        "lines.jsonl": "".join(json.dumps(record) + "\n" for record in records),
        "array.json": json.dumps(records, indent=1),
        "table.csv": format_table(texts, ","),
        "table.tsv": format_table(texts, "\t"),
        "lines.txt": "\n".join(paragraphs),
        "wrapped.txt": "\n\n".join(textwrap.fill(paragraph) for paragraph in paragraphs),
        "notes.md": "".join(map(format_markdown, texts)),
        "wiki_00": "".join(f'<doc id="{number}">\n{text}\n</doc>\n' for number, text in enumerate(texts)),
    }
    for name, content in contents.items():
        (directory / name).write_text(content)
    (directory / "lines.jsonl.xz").write_bytes(lzma.compress(contents["lines.jsonl"].encode(), preset=0))
    (directory / "lines.jsonl.bz2").write_bytes(bz2.compress(contents["lines.jsonl"].encode()))
    pq.write_table(table := pa.table({"text": texts}), directory / "table.parquet")
    with pa.ipc.new_stream(directory / "table.arrow", table.schema) as writer:
        writer.write_table(table, 1000)
    return [*contents, "table.parquet", "table.arrow", "lines.jsonl.xz", "lines.jsonl.bz2"]


def read_texts(source, size):
    data = load_settings(f"data.source={source}").data
    for file in sorted(find_source_files(source, data), key=lambda file: -file.size):
        for document in DocumentReader(file, data).read_documents():
            if (size := size - len(document)) < 0:
                return
            yield document.decode()


def time_prepare(path, tokenizer):
    start_time = time.process_time()
    corpus = prepare(load_settings(f"data.source={path}", tokenizer))
    seconds = time.process_time() - start_time
    shutil.rmtree(corpus.directory)
    return seconds


def main(source):
    logging.getLogger("cramming_sas").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as name:
        os.environ["CRAMMING_SAS_CACHE"] = name
        corpus = prepare(load_settings(f"data.source={source}", "data.tokens=1", "data.sample_bytes=10000000"))
        tokenizer = f"data.tokenizer={corpus.tokenizer_directory / 'tokenizer.json'}"
        for size in SIZES:
            (directory := Path(name, str(size))).mkdir()
            names = write_files(directory, list(read_texts(source, size)))
            rounds = [[time_prepare(directory / file_name, tokenizer) for file_name in names] for _ in range(3)]
            best = [min(times) for times in zip(*rounds, strict=True)]
            for file_name, seconds in zip(names, best, strict=True):
                print(f"{size / 1e6:3.0f} MB  {file_name:16}{seconds:6.2f} s  {seconds / best[0]:.2f} ×", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
