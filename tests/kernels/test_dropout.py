import pytest
import torch
from torch.nn import functional as F

from tests.helpers import BLOCKS
from tests.kernels.cases import DEVICE, Case

PROBABILITY = 0.25
PRECISION = "fp16" if DEVICE.type == "cuda" else "fp32"
TOLERANCE = 0.03 if DEVICE.type == "cuda" else 1e-4
CASES = [
    *(Case(block) for block in BLOCKS),
    Case(length=41, has_padding=True, config={"num_hidden_layers": 1}),
    Case("pre_ln", length=70, head_size=72, has_padding=True, config={"num_hidden_layers": 1}),
]


def draw_mask(*shape):
    return (torch.rand(shape, generator=torch.Generator().manual_seed(0)) >= PROBABILITY).to(DEVICE)


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.gpu] * (DEVICE.type == "cuda")) for case in CASES], ids=str
)
def test_dropout_matches_the_reference_given_the_same_masks(case, monkeypatch):
    """Attention's mask differs by sequence, head, query and key. The others, which torch applies, only by feature."""
    case.config |= {"dropout": PROBABILITY}
    pair, batch = case.build_pair(PRECISION)
    attention_mask = draw_mask(len(batch.input_ids), case.head_count, case.length, case.length)

    def drop_in_reference(inputs, p=0.5, training=True, inplace=False):
        # The last layer has only the first queries.
        mask = attention_mask[:, :, : inputs.shape[2]] if inputs.dim() == 4 else draw_mask(inputs.shape[-1])
        return inputs * mask / (1 - p) if training and p else inputs

    def attend_in_reference(query, key, value, attn_mask=None, dropout_p=0.0, **_):
        scores = query @ key.mT * query.shape[-1] ** -0.5
        scores = scores if attn_mask is None else scores.masked_fill(~attn_mask, -torch.inf)
        return drop_in_reference(scores.softmax(-1), dropout_p) @ value

    def drop_in_kernels(inputs, probability, _):
        return drop_in_reference(inputs, probability), draw_mask(inputs.shape[-1]).expand(inputs.shape)

    packed_mask = attention_mask.transpose(1, 2)[batch.attention_mask].reshape(-1, case.head_count, case.length)
    monkeypatch.setattr(F, "dropout", drop_in_reference)
    monkeypatch.setattr(F, "scaled_dot_product_attention", attend_in_reference)
    monkeypatch.setattr(torch, "native_dropout", drop_in_kernels)
    monkeypatch.setattr(torch.Tensor, "bernoulli_", lambda mask, _: mask.copy_(packed_mask))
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
