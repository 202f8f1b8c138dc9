import pytest
import torch
from transformers import AutoModelForMaskedLM

from cramming_sas import UserError, finetune, load_settings, pretrain
from cramming_sas.pretraining.models import validate_model
from tests.helpers import read_json

BLOCK_FILE = """
import torch
from torch import nn

from cramming_sas.model import Dense, PreLn


class Tied(PreLn):
    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.mlp.gate.weight = self.mlp.up.weight
        self.norm2 = self.norm1
        self.scale = 1 + torch.rand(config.hidden_size) * config.block_options.get("noise", 0)

    def forward(self, x, context):
        return super().forward(x, context) * self.scale


class Options(PreLn):
    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.options = config.block_options
        self.gain = config.block_options["gain"] if layer == 1 else 1

    def forward(self, x, context):
        return super().forward(x, context) * self.gain + self.options.get("shift", 0)


class Leaky(PreLn):
    def forward(self, x, context):
        return super().forward(x + context.unpad_tokens(context.pad_tokens(x).mean(1, keepdim=True).expand(
            context.pad_tokens(x).shape)), context)


class Acausal(PreLn):
    def forward(self, x, context):
        return super().forward(x, context._replace(causal=False))


class StraightThrough(PreLn):
    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.unused = Dense(2, 2)

    def forward(self, x, context):
        return super().forward(x.float() + (x.tanh() - x).detach(), context)
"""


@pytest.fixture
def validate_block(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "blocks.py").write_text(BLOCK_FILE)
    shape = "size=tiny", "model.width=32", "model.layers=2"
    return lambda block, *arguments: validate_model(load_settings(*shape, f"block={block}", *arguments), True)


@pytest.mark.usefixtures("validate_block")
def test_tied_weights_and_plain_tensors_are_saved_and_finetuned(small_run_arguments, tmp_path):
    arguments = *small_run_arguments, "block=blocks.py:Tied", "budget=2ktok", "out=run"
    pretrain(load_settings(*arguments, "model.block_options.noise=0.5"))
    assert read_json(tmp_path / "run/model/config.json")["block_options"] == {"noise": 0.5}
    finetune(
        load_settings(*arguments, "checkpoint=run", "glue.tasks=rte", "glue.seeds=0", "glue.epochs=1", "glue.keep=true")
    )
    pretrained, finetuned = (
        AutoModelForMaskedLM.from_pretrained(path, trust_remote_code=True).encoder.blocks[1]
        for path in ("run/model", "run/glue/rte/seed0")
    )
    assert finetuned.mlp.gate.weight is finetuned.mlp.up.weight and finetuned.norm1 is finetuned.norm2
    assert torch.equal(finetuned.scale, pretrained.scale) and 1 < finetuned.scale.mean() < 1.5
    assert load_settings("init=run").model.block_options == {"noise": 0.5}
    with pytest.raises(UserError, match=r"model.block_options.noise: stored 0.5, requested None"):
        pretrain(load_settings(*arguments))
    with pytest.raises(UserError, match=r"model.block_options.other: stored None, requested 1"):
        pretrain(load_settings("config=run/config.yaml", "model.block_options.other=1"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("blocks.py:Leaky", "'Leaky' fails a check. Padding"),
        ("blocks.py:Acausal recipe=decoder", "'Acausal' fails a check. Causality"),
        ("blocks.py:Options", r"blocks.py, line 23: 'gain' is missing.* set model.block_options.gain="),
        ("blocks.py:Options model.block_options.gain=2 model.block_options.shfit=1", r"shfit. It reads: gain, shift\."),
        ("blocks.py:Options model.block_options.gain=high", "raised TypeError: .*blocks.py, line 26"),
        ("sas model.block_options.gain=2", "'sas' never reads model.block_options.gain"),
    ],
)
def test_invalid_block_is_rejected_before_training(validate_block, arguments, message):
    with pytest.raises(UserError, match=message):
        validate_block(*arguments.split())


def test_checks_accept_blocks_that_train_correctly(validate_block, caplog):
    validate_block("blocks.py:Options", "recipe=fast", "model.block_options.gain=2", "model.block_options.shift=.5")
    validate_block("blocks.py:Acausal")
    assert "fails a check" not in caplog.text
    validate_block("blocks.py:StraightThrough")
    assert "No finite gradient for blocks.0.unused.weight" in caplog.text
