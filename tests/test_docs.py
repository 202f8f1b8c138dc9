import re
import shlex
from pathlib import Path

import pytest

from cramming_sas import Settings, load_settings
from cramming_sas.config.reference import format_markdown_reference
from cramming_sas.config.schema import flatten_settings
from cramming_sas.config.task_files import list_task_settings
from cramming_sas.pretraining.models import validate_model
from tests.config.test_sweep import list_runs

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_python_page_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)), {})
    assert "| SAS |" in capsys.readouterr().out
    assert (tmp_path / "report/index.html").exists() and (tmp_path / "my-model/README.md").exists()


def test_settings_page_matches_the_schema():
    text = (ROOT / "docs/settings.md").read_text()
    assert text.endswith(format_markdown_reference() + "\n"), "Run `make docs`."
    assert [key for key in flatten_settings(Settings()) if f"`{key}`" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_settings_in_examples_are_real(page):
    text = page.read_text()
    for target in re.findall(r"\]\(([^)#]+)", text):
        assert "://" in target or (page.parent / target).exists(), target
    commands = r"\b(pretrain|finetune|predict|compare|prepare|diagnose|bench|export) ([^`#\n]*=[^`#\n]*)"
    for name, command in re.findall(commands, text.replace("\\\n", "")):
        arguments = [
            word
            for word in shlex.split(command.removesuffix('"') if command.count('"') % 2 else command)
            if re.match(r"[a-z][\w.]*=", word) and not word.startswith(("init", "block=B"))
        ]
        if not re.search(r"(blocks?|size|tasks)=\S*\.(py|yaml)|config=", command):  # those name the reader's own files
            (list_runs if name == "compare" else load_settings)(*arguments)


def test_files_on_the_blocks_and_settings_pages_load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (ROOT / "docs/blocks.md").read_text() + (ROOT / "docs/settings.md").read_text()
    for code, name in re.findall(r"```\w+\n(# (\S+)\n.*?)```", text, re.DOTALL):
        Path(name).write_text(code)
    (compare_command,) = re.findall(r"cramming-sas compare (.*gated.*)", text)
    runs = list_runs(*compare_command.split(), "size=narrow.yaml")
    assert [run.model.block_options for run in runs] == [{}, {"gate_scale": 1}, {"gate_scale": 2}]
    others = [load_settings("size=narrow.yaml", f"block={block}") for block in ("my_block.py:MlpFirst", "wide.yaml")]
    for settings in runs[-1], *others:
        validate_model(settings, is_new_run=True)
    assert [each.task.name for each in list_task_settings(load_settings("tasks=[topics.yaml]"))] == ["topics"]
