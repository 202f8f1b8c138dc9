import pytest
import torch

from tests.helpers import BLOCKS
from tests.kernels.cases import DEVICE, Case, inject_dropout_masks

PROBABILITY = 0.25
PRECISION = "fp16" if DEVICE.type == "cuda" else "fp32"
TOLERANCE = 0.03 if DEVICE.type == "cuda" else 1e-4
CASES = [*(Case(block) for block in BLOCKS), Case(length=70, head_size=72, has_padding=True)]


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.gpu] * (DEVICE.type == "cuda")) for case in CASES], ids=str
)
def test_dropout_matches_the_reference_given_the_same_masks(case, monkeypatch):
    case.config |= {"dropout": PROBABILITY}
    pair, batch = case.build_pair(PRECISION)
    inject_dropout_masks(case, batch, monkeypatch)
    pair.backpropagate_reference(batch)
    without_dropout = pair.gradients.clone()
    pair.gradients.zero_()
    pair.model.train()
    pair.backpropagate_reference(batch)
    expected = pair.gradients.clone()
    pair.gradients.zero_()
    pair.backpropagate_fused(batch)
    pair.fused_encoder.finish_gradients()
    assert (pair.gradients - expected).norm() < TOLERANCE * (without_dropout - expected).norm()


def test_attention_dropout_keeps_the_expected_fraction_and_varies(monkeypatch):
    masks = []
    bernoulli = torch.Tensor.bernoulli_
    monkeypatch.setattr(torch.Tensor, "bernoulli_", lambda mask, p: masks.append(mask) or bernoulli(mask, p))
    pair, batch = Case(config={"dropout": PROBABILITY}).build_pair(PRECISION)
    pair.model.train()
    pair.fused_encoder(batch.packed_ids, batch.layout)
    assert torch.stack(masks).float().mean().item() == pytest.approx(0.75, abs=0.02) and not torch.equal(*masks)
