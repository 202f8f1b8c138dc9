import bz2
import lzma
from pathlib import Path

import pytest

from cramming_sas import UserError
from cramming_sas.config.data_schema import DataSettings
from cramming_sas.corpus.sources import find_source_files
from tests.corpus.test_documents import TEXTS, read_texts


def read_directory(directory):
    files = find_source_files(str(directory), DataSettings(), log_skipped=True)
    return sorted(text for file in files for text in read_texts(Path(file.url)))


def test_directory_has_every_format_and_link_but_no_metadata(tmp_path, caplog):
    files = {
        "text/one.json": b'{\n "text": "json"\n}',
        "text/AA/wiki_00.bz2": bz2.compress(b'<doc id="1">\nwiki &amp; more\n</doc>'),
        "text/note.md": b"note",
        "text/big.txt.xz": lzma.compress(b"xz"),
        "text/README.md": b"metadata",
        "text/stats.json": b'{"rows": 3}',
        "text/program": b"\x7fELF\x00",
        "text/.git/HEAD": b"hidden",
        "elsewhere/linked.txt": b"linked",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    (tmp_path / "text" / "link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere" / "cycle").symlink_to(tmp_path / "text")
    assert read_directory(tmp_path / "text") == ["json", "linked", "note", "wiki & more", "xz"]
    assert "Skipping 2 file(s) without documents" in caplog.text
    (tmp_path / "text" / "unmounted").symlink_to(tmp_path / "missing")
    with pytest.raises(UserError, match="link to a missing target"):
        read_directory(tmp_path / "text")


def test_save_to_disk(tmp_path):
    import datasets

    train, test = (datasets.Dataset.from_dict({"text": texts}) for texts in (TEXTS, ["test"]))
    train.save_to_disk(tmp_path / "dataset", num_shards=2)
    datasets.DatasetDict(train=train, test=test).save_to_disk(tmp_path / "splits")
    assert read_directory(tmp_path / "dataset") == read_directory(tmp_path / "splits") == sorted(TEXTS)


def test_directory_has_source_files_only_if_they_outweigh_the_rest(tmp_path):
    (tmp_path / "notes.txt").write_text("a longer text than the script")
    (tmp_path / "script.py").write_text("x = 1")
    assert read_directory(tmp_path) == ["a longer text than the script"]
    (tmp_path / "module.py").write_text("y = 2  # and a long comment that outweighs the text")
    assert len(read_directory(tmp_path)) == 3


@pytest.mark.parametrize("run_name", ["runs/first", "."])
@pytest.mark.parametrize("pattern", ["", "/**/*.*"])
def test_output_files_are_not_part_of_the_source(tmp_path, monkeypatch, run_name, pattern):
    monkeypatch.setenv("CRAMMING_SAS_CACHE", str(tmp_path / "cache"))
    outputs = {
        f"{run_name}/summary.json": '{"format": "summary"}',
        f"{run_name}/metrics.jsonl": '{"step": 1}',
        f"{run_name}/glue/topics/notes.txt": "output",
        "runs/report/index.html": "",
        "runs/report/table.md": "output",
        "exported/config.json": "{}",
        "exported/model.safetensors": "",
        "exported/card.md": "output",
        "cache/digests/0123": "output",
    }
    for name, content in {**outputs, "a.txt": "one", "runs/b.txt": "two"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert read_directory(f"{tmp_path}{pattern}") == ["one", "two"]
