import json
import re
import shlex
from pathlib import Path

import pytest

from cramming_sas import cli
from cramming_sas.demo.generator import TOPICS
from cramming_sas.model import Block

TUTORIAL = Path(__file__).parent.parent / "docs/tutorial.md"


def read_entities(name):
    rows = map(json.loads, Path(name).read_text().splitlines())
    return [[(entity["label"], entity["text"]) for entity in row["entities"]] for row in rows]


def test_tutorial_runs(tmp_path, monkeypatch, capsys):
    """Code blocks that start with a file name are saved, and the others are run."""
    pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(Block, "registry", dict(Block.registry))
    monkeypatch.setattr("cramming_sas.report.html.draw_figures", lambda *_: [])
    variables = {}
    for language, code in re.findall(r"```(python|yaml|sh)\n(.*?)```", TUTORIAL.read_text(), re.DOTALL):
        if file_name := re.match(r"# (\S+\.(?:py|yaml))\n", code):
            Path(file_name[1]).write_text(code)
        elif language == "python":
            exec(code, variables)
        else:
            for command in code.replace("\\\n", "").splitlines():
                assert cli.main(shlex.split(command)[1:]) == 0, command
    output = capsys.readouterr().out
    assert "gated_sas_p (train.lr=0.003)" in output and "topics (accuracy)" in output and r"\toprule" in output
    predictions = [line.split(",")[-2] for line in Path("predicted.csv").read_text().splitlines()]
    assert predictions == ["prediction", "sea", "farm"]
    expected_entities = [[("WHO", "sailor"), ("WHERE", "harbour")], [("WHO", "goat"), ("WHERE", "barn")]]
    assert read_entities("tagged.jsonl") == read_entities("tagged-int8.jsonl") == expected_entities
    assert variables["best_note"].split()[2] in TOPICS[0][0].split()
