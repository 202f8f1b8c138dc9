import shutil
from pathlib import Path

import pytest

from cramming_sas import load_settings
from cramming_sas.storage.code_hash import compute_code_hash
from cramming_sas.storage.documents import FINETUNING_MANIFEST, RUN_SUMMARY
from tests.helpers import read_json

CODE = 'class A(B, name="a"):\n    def f(self, x=None):\n        return f"{x!r:>3}é" * (x + 1)'


def hash_text(text):
    return compute_code_hash("A", {"a.py": text.split("\n")})


def test_hash_is_pinned():
    assert hash_text(CODE) == "7ecc405d04092821"


def test_comments_docstrings_and_formatting_keep_the_hash():
    text = CODE.replace('"a"):', "'a',\n):  # why\n    'Docs.'\n").replace("x + 1", "(x+1)").replace("    ", "\t")
    assert hash_text(text) == hash_text(CODE)


@pytest.mark.parametrize(("old", "new"), [("1", "1.0"), ("1", "True"), ("None", "'None'"), ("(x + 1)", "x + 1")])
def test_changed_code_changes_the_hash(old, new):
    assert hash_text(CODE.replace(old, new)) != hash_text(CODE)


def test_stored_text_hash_matches_the_reformatted_file(tmp_path):
    run = shutil.copytree(Path(__file__).parent.parent / "stored/v3/custom", tmp_path / "run")
    config = read_json(run / "model/config.json")
    ((name, lines),) = config["block_code"]
    (tmp_path / name).write_text("\n".join(["# a new comment", *lines]))
    settings = load_settings(f"block={tmp_path / name}:{config['block_class']}")
    manifest = FINETUNING_MANIFEST.read(next(run.glob("finetuning/*/glue/model.json")))
    for summary in RUN_SUMMARY.read(run / "summary.json"), manifest["pretraining"]:
        assert summary["settings"]["model"]["code_hash"] == settings.model.code_hash != config["code_hash"]
    assert load_settings(f"init={run}").model.code_hash == settings.model.code_hash
