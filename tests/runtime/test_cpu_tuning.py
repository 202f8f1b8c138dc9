import pytest
import torch

from cramming_sas import load_settings
from cramming_sas.model import SasForSequenceClassification
from cramming_sas.runtime.cpu_tuning import CpuDropoutMode
from cramming_sas.runtime.setup import build_runtime
from tests.helpers import make_small_config


@pytest.mark.parametrize("compiled", ["auto", "false"])
def test_cpu_dropout_has_the_right_rate_and_mean(compiled):
    x = torch.ones(500, 401, requires_grad=True)
    layer = torch.nn.Dropout(0.1)
    twice = build_runtime(load_settings(f"compile={compiled}")).compiler.compile(lambda x: (layer(x), layer(x)))
    with CpuDropoutMode():
        torch.manual_seed(0)
        (first, second) = twice(x)
        (later, _) = twice(x)
        torch.manual_seed(0)
        assert torch.equal(twice(x)[0], first)
        assert torch.equal(layer.eval()(x), x)
    assert (first == 0).float().mean().item() == pytest.approx(0.1, abs=0.003)
    assert first.mean().item() == pytest.approx(1, abs=0.004)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)
    assert not torch.equal(first, second) and not torch.equal(first, later)


def test_cpu_dropout_causes_no_graph_break():
    model = SasForSequenceClassification(make_small_config(dropout=0.1, positions="rotary")).train()
    for block in model.encoder.blocks:
        block.forward = torch.compile(block.forward, backend="eager", fullgraph=True)
    with CpuDropoutMode():
        assert model(torch.ones(2, 40).long(), (torch.arange(40) < torch.tensor([[5], [40]]))).logits.isfinite().all()
