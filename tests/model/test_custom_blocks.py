import json
import os
import subprocess
import sys
import uuid

import pytest
import torch
from transformers import AutoModelForMaskedLM

from cramming_sas import UserError, diagnose, export, finetune, load_settings, pretrain, table, write_report
from cramming_sas.kernels.support import _check_model
from cramming_sas.model import AttentionContext, Block, PreLn, SasForMaskedLM, SasP, check_block, custom_blocks
from cramming_sas.pretraining.models import build_model
from tests.helpers import BLOCKS, make_small_config, read_json

SMALL = "size=tiny", "model.width=16", "model.layers=2"
BLOCK_FILE = """
import os

import torch
from torch import nn

import my_layers
from cramming_sas.model import SasP

os.environ["BLOCK_RUNS"] = os.environ.get("BLOCK_RUNS", "") + "x"


class Unchanged(SasP, name="unchanged"):
    pass


class MyBlock(SasP, name="my_block"):
    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.extra = my_layers.make_layer(config.hidden_size)
        self.register_buffer("offset", torch.full((1,), 0.25), persistent=False)
        nn.init.zeros_(self.mlp.down.weight)
        nn.init.constant_(self.norm1.weight, 0.5)
        self.mlp.up.weight.data *= 10

    def forward(self, x, context):
        return self.extra(super().forward(x, context)) + self.offset
"""
LAYERS_FILE = """
from torch import nn

from cramming_sas.model.layers import Gain


def make_layer(width):
    linear = nn.Linear(width, width)
    nn.init.eye_(linear.weight)
    return nn.Sequential(linear, Gain(2.0))
"""


@pytest.fixture
def block_file(tmp_path, monkeypatch):
    monkeypatch.setenv("BLOCK_RUNS", "")
    (tmp_path / "my_layers.py").write_text(LAYERS_FILE)
    (tmp_path / "my_block.py").write_text(f"ID = {uuid.uuid4().int}{BLOCK_FILE}")  # new code for each test
    return tmp_path / "my_block.py"


@pytest.fixture
def private_registry(monkeypatch):
    monkeypatch.setattr(Block, "registry", dict(Block.registry))


def test_subclass_inherits_its_parents_recipe_and_initial_weights(block_file):
    own = load_settings(*SMALL, f"block={block_file}:Unchanged")
    parent = load_settings(*SMALL, "block=sas_p")
    assert (own.block, own.train) == ("unchanged", parent.train)
    torch.testing.assert_close(build_model(own, 50).state_dict(), build_model(parent, 50).state_dict(), atol=0, rtol=0)
    assert load_settings(f"block={block_file}:Unchanged", "recipe=decoder").model.beta_ff == 0.1
    assert "do not cover block=unchanged" in _check_model(build_model(own, 50).config)


def test_custom_initialization_is_preserved(block_file):
    block = build_model(load_settings(*SMALL, f"block={block_file}:MyBlock"), 50).encoder.blocks[1]
    assert not block.mlp.down.weight.any() and torch.equal(block.extra[0].weight, torch.eye(16))
    assert (block.norm1.weight.mean().item(), block.extra[1].weight.item()) == (0.5, 2)
    assert block.mlp.up.weight.std().item() == pytest.approx(0.2, rel=0.15)
    inputs = torch.randn(1, 3, 16), AttentionContext()
    torch.testing.assert_close(torch.compile(block, backend="eager", fullgraph=True)(*inputs), block(*inputs))


def test_module_path_and_preset_file(block_file, tmp_path, monkeypatch):
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab/__init__.py").write_text("raise RuntimeError('neither run nor saved')")
    (tmp_path / "lab/base.py").write_text("from cramming_sas import model\nclass Base(model.Sas): pass")
    (tmp_path / "lab/blocks.py").write_text("from .base import Base\nclass Child(Base): pass")
    (tmp_path / "wide.yaml").write_text("extends: my_block.py:MyBlock\nmodel: {mlp_width: 99}\ntrain: {clip: 7}")
    wide = load_settings(f"block={tmp_path / 'wide.yaml'}", "per_block.my_block.seed=3")
    assert (wide.block, wide.model.block, wide.model.mlp_width, wide.train.lr, wide.seed) == (
        "wide",
        "my_block",
        99,
        3e-3,
        3,
    )
    monkeypatch.chdir(tmp_path)
    config = build_model(load_settings(*SMALL, "block=lab.blocks:Child"), 50).config
    assert (config.block_lineage, list(dict(config.block_code))) == (["sas", "Child"], ["lab/blocks.py", "lab/base.py"])


@pytest.mark.parametrize(
    ("source", "argument", "message"),
    [
        ("class Mine(SasP, name='sas'): pass", "b.py:Mine", "b.py, line 2: The block name 'sas' is taken by Sas"),
        ("class Mine(SasP, name='skipless'): pass", "b.py:Mine", "is a built-in block"),
        ("class Mine(SasP, name='../up'): pass", "b.py:Mine", "letters, digits"),
        ("class Mine(SasP): pass", "b.py:Other", "no subclass of Block named Other, only: SasP, Mine"),
        ("class Mine(", "b.py:Mine", "Cannot parse .*line 2"),
        ("from cramming_sas.runtime import muon", "b.py:Mine", "can import only cramming_sas.model"),
        ("", "b.py", "does not name a class"),
        ("", "absent.py:Mine", "does not exist"),
        ("", "absent.module:Mine", "There is no module"),
    ],
)
def test_invalid_block_names_its_cause(tmp_path, monkeypatch, source, argument, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "b.py").write_text(f"from cramming_sas.model import SasP\n{source}")
    with pytest.raises(UserError, match=message):
        load_settings(f"block={argument}")


@pytest.mark.usefixtures("private_registry")
def test_duplicate_name_is_an_error_unless_the_class_is_redefined():
    for _ in range(2):

        class First(SasP, name="mine"):
            pass

    with pytest.raises(ValueError, match="'mine' is taken by First"):

        class Second(SasP, name="mine"):
            pass


def test_resume_rejects_changed_block_file(small_run_arguments, block_file, tmp_path):
    pretrain(
        load_settings(*small_run_arguments, f"block={block_file}:MyBlock", "budget=0tok", f"out={tmp_path / 'run'}")
    )
    settings = load_settings(f"config={tmp_path / 'run/config.yaml'}")
    assert pretrain(settings)["block"] == "my_block"
    (tmp_path / "my_layers.py").write_text(LAYERS_FILE.replace("2.0", "3.0"))
    with pytest.raises(UserError, match=r"model.code_hash: stored"):
        pretrain(settings)


def test_saved_code_runs_only_if_named_or_trusted(small_run_arguments, block_file, tmp_path, monkeypatch):
    run = tmp_path / "run"
    pretrain(load_settings(*small_run_arguments, f"block={block_file}:MyBlock", "budget=1ktok", f"out={run}"))
    expected = SasForMaskedLM.from_pretrained(run / "model")(torch.tensor([[5, 6]])).logits[0, 0, :4].tolist()
    common = (
        *small_run_arguments,
        "model.vocab_size=240",
        "glue.tasks=[rte]",
        "glue.seeds=[0]",
        "glue.epochs=1",
        "glue.keep=true",
    )
    commands = [
        lambda *overrides: finetune(load_settings(*common, f"checkpoint={run}", *overrides)),
        lambda *overrides: export(load_settings(f"checkpoint={run}", f"out={tmp_path / 'exported'}", *overrides)),
        lambda *overrides: pretrain(
            load_settings(*common, f"init={run}", "budget=0tok", f"out={tmp_path / 'next'}", *overrides)
        ),
        lambda *overrides: diagnose(f"checkpoint={run}", f"out={tmp_path / 'signal'}", *overrides),
    ]
    monkeypatch.setattr("cramming_sas.commands.diagnose._draw_signals", lambda *_: None)
    monkeypatch.setattr("cramming_sas.report.html.draw_figures", lambda *_: [])
    for command in commands:
        for permission in "trust_remote_code=true", f"block={block_file}:MyBlock":
            custom_blocks.loaded_blocks.clear()  # as in a new process
            with pytest.raises(UserError, match=r"trust_remote_code=true, or name .* block=my_block.py:MyBlock"):
                command()
            command(permission)
    assert read_json(tmp_path / "next/summary.json")["block"] == "my_block"
    assert "Its block is custom code" in (tmp_path / "exported/README.md").read_text()

    block_file.unlink(), (tmp_path / "my_layers.py").unlink(), custom_blocks.loaded_blocks.clear()
    assert "my_block" in table(run) and "my_block.py:MyBlock" in write_report(run).read_text()
    for load in SasForMaskedLM.from_pretrained, AutoModelForMaskedLM.from_pretrained:
        with pytest.raises(ValueError, match="trust_remote_code=True"):
            load(run / "model", trust_remote_code=False)
    assert not custom_blocks.loaded_blocks and os.environ["BLOCK_RUNS"] == "x"
    trusted = AutoModelForMaskedLM.from_pretrained(tmp_path / "exported", trust_remote_code=True)
    assert trusted(torch.tensor([[5, 6]])).logits[0, 0, :4].tolist() == expected

    script = f"""if True:
        import sys; sys.modules["cramming_sas"] = None
        import torch, transformers
        load = lambda path: transformers.AutoModelForMaskedLM.from_pretrained(path, trust_remote_code=True)
        load("{run}/model").save_pretrained("copy")
        transformers.pipeline("text-classification", "{run}/glue/rte/seed0", trust_remote_code=True)("a goat")
        print(load("copy")(torch.tensor([[5, 6]])).logits[0, 0, :4].tolist())
    """
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=tmp_path, check=False)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("name", BLOCKS)
def test_built_in_blocks_pass_the_checks(name):
    check_block(Block.registry[name])


def mix_positions(x, context):
    return context.unpad_tokens(context.pad_tokens(x).cumsum(1))


@pytest.mark.usefixtures("private_registry")
@pytest.mark.parametrize(
    ("forward", "invariant"),
    [
        (lambda block, x, context: PreLn.forward(block, mix_positions(x, context), context), "Padding"),
        (lambda block, x, context: x + block.attention(x, context) + block.mlp(x), "Output positions"),
        (lambda block, x, context: context.select_outputs(x) + block.attention(x, context), "Gradients"),
        (lambda block, x, context: PreLn.forward(block, x + x.detach(), context), "Gradients"),
        (lambda block, x, context: PreLn.forward(block, x, context._replace(causal=False)), "Causality"),
        (lambda block, x, context: PreLn.forward(block, x, context._replace(update_kv_cache=None)), "Cache"),
        (lambda block, x, context: PreLn.forward(block, x * block.scales[0], context), "Reloading"),
    ],
)
def test_checks_name_the_broken_invariant(forward, invariant):
    class Broken(PreLn, name="broken"):
        def __init__(self, config, layer):
            super().__init__(config, layer)
            self.scales = [torch.rand(config.hidden_size, device="cpu")]

    Broken.forward = forward
    with pytest.raises(AssertionError, match=rf"Broken fails with .*\. {invariant}:"):
        check_block(Broken)


@pytest.mark.parametrize("changes", [{"mlp": "swiglu"}, {"qk_norm": True}], ids=str)
def test_kernels_reject_unsupported_settings(changes):
    assert f"do not cover model.{next(iter(changes))}=" in _check_model(make_small_config(**changes))
