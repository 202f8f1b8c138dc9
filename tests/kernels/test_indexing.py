"""Few small cases in which every offset, mask and scale of the kernels matters. `mutate_kernels` shows that."""

import pytest
import torch

from cramming_sas.kernels import attention, convolution, cross_entropy, geglu, norm, reduction
from tests.kernels.cases import FAST_RECIPE, Case, assert_matches_reference, inject_dropout_masks

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU the kernels take only bf16 and fp16")

ONE_LAYER = {"num_hidden_layers": 1, "vocab_size": 71, "norm_eps": 0.01}


@pytest.fixture(autouse=True)
def _use_small_tiles(monkeypatch):
    """Each kernel then has several tiles in each dimension, of which the last is partial."""
    monkeypatch.setattr(attention, "SHORT_TILE_SIZE", 16)
    monkeypatch.setattr(attention, "TILE_SIZE", 16)
    monkeypatch.setattr(convolution, "TILE_ROWS", 16)
    monkeypatch.setattr(convolution, "TILE_COLUMNS", 16)
    monkeypatch.setattr(cross_entropy, "TILE_COLUMNS", 32)
    monkeypatch.setattr(cross_entropy, "VOCABULARY_ALIGNMENT", 8)
    monkeypatch.setattr(geglu, "TILE_COLUMNS", 32)
    monkeypatch.setattr(norm, "MAX_BACKWARD_PROGRAMS", 2)
    monkeypatch.setattr(norm, "TILE_ELEMENTS", 512)
    monkeypatch.setattr(reduction, "TILE_ROWS", 2)
    monkeypatch.setattr(reduction, "TILE_COLUMNS", 32)


@pytest.mark.parametrize(
    "case",
    [
        Case(length=19, head_size=12, has_padding=True, config=ONE_LAYER | FAST_RECIPE | {"dropout": 0.25}),
        Case("pre_ln", length=19, head_size=10, config=ONE_LAYER),
        Case(length=16, head_size=10, config=ONE_LAYER | {"positions": "rotary", "num_hidden_layers": 2}),
    ],
    ids=str,
)
def test_gradients_match_the_reference(case, monkeypatch):
    pair, batch = case.build_pair("fp32", lengths=[18, 5, 19] if case.has_padding else None)
    inject_dropout_masks(case, batch, monkeypatch)
    pair.model.train()
    assert_matches_reference(pair, [batch])


def test_large_logits_do_not_overflow():
    pair, batch = Case("pre_ln", length=19, head_size=10, head_count=1, config=ONE_LAYER).build_pair("fp32", 1)
    with torch.no_grad():
        pair.model.blocks[0].attention.mixing.query.weight.mul_(2000)
        pair.model.final_norm.weight.mul_(300)
    pair.fused_encoder.load_weights()
    torch.testing.assert_close(
        pair.backpropagate_fused(batch), pair.backpropagate_reference(batch), atol=0.01, rtol=1e-3
    )


@pytest.mark.parametrize("block", ["sas_p", "pre_ln"])
def test_fp16_hidden_states_hold_values_beyond_the_fp16_range(block):
    pair, batch = Case(block, length=8, head_count=1, config={"num_hidden_layers": 1}).build_pair("fp16", 1)
    with torch.no_grad():
        pair.model.embedding_norm.weight.mul_(1e5)
        expected = pair.model(batch.input_ids).last_hidden_state.flatten(0, 1)
        actual = pair.fused_encoder(batch.packed_ids, batch.layout)
    assert (actual - expected).norm() < 0.003 * expected.norm()


def test_geglu_is_exact_to_float32():
    gate = torch.linspace(-6, 6, 48)[None]
    actual = geglu.compute_geglu(torch.cat([torch.ones_like(gate), gate], 1))
    torch.testing.assert_close(actual, torch.nn.functional.gelu(gate), atol=1e-6, rtol=0)


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
def test_vocabulary_padding_gets_no_gradient_when_all_logits_are_far_below_zero():
    weight = torch.ones(5, 4, requires_grad=True)
    weight.grad = torch.zeros_like(weight)
    head = cross_entropy.FusedCrossEntropy(weight, torch.float32)
    head.load_weights()
    hidden = torch.full((1, 4), -50.0, requires_grad=True)
    head(hidden, torch.tensor([2]))[0].backward()
    torch.testing.assert_close(hidden.grad, torch.zeros(1, 4), atol=1e-4, rtol=0)
