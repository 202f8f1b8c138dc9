import pytest
import torch
from transformers import AutoModel, AutoModelForMaskedLM, AutoModelForSequenceClassification

from cramming_sas import load_settings
from cramming_sas.model import SasForMaskedLM, SasForSequenceClassification, SasModel
from cramming_sas.model.context import AttentionContext
from cramming_sas.model.position_embeddings import apply_rotary_embedding, compute_rotary_embedding
from cramming_sas.pretraining.models import build_model
from tests.helpers import BLOCKS, make_small_config, perturb_weights

every_block = pytest.mark.parametrize("block", BLOCKS)
both_positions = pytest.mark.parametrize("positions", ["sinusoidal", "rotary"])
IDS = torch.randint(50, (5, 24), generator=torch.Generator().manual_seed(0))
MASK = torch.arange(24) < torch.tensor([24, 3, 9, 1, 12])[:, None]


@pytest.mark.parametrize(
    ("block", "count"),
    [
        ("pre_ln", 119_589_889),
        ("parallel", 119_565_313),
        ("v_skipinit", 119_590_497),
        ("sas", 101_305_955),
        ("sas_p", 101_281_379),
        ("sas_p_no_norm", 101_258_339),
    ],
)
def test_parameter_count(block, count):
    with torch.device("meta"):
        assert build_model(load_settings(f"block={block}"), 32768).num_parameters() == count


@pytest.mark.parametrize("block", ["sas", "sas_p", "sas_p_no_norm", "v_skipinit"])
@pytest.mark.parametrize("causal", [False, True])
def test_shaped_attention_is_initially_the_identity(block, causal):
    x = torch.randn(5, 24, 16, dtype=torch.float64)
    for layer in SasForMaskedLM(make_small_config(block)).double().encoder.blocks:
        attention = layer.attention
        expected = attention.projection(attention.values(x)) if block == "v_skipinit" else x
        torch.testing.assert_close(attention(x, AttentionContext(MASK, causal)), expected)
        torch.testing.assert_close(expected.norm(dim=-1), x.norm(dim=-1), rtol=1e-5, atol=0)


def test_initial_values():
    model = SasForMaskedLM(make_small_config(hidden_size=64, intermediate_size=128, num_hidden_layers=16))
    first = model.encoder.blocks[0]
    assert not first.attention.mixing.query.weight.any() and not first.attention.values.delta.weight.any()
    assert first.attention.mixing.key.weight.std().item() == pytest.approx(0.02, rel=0.05)
    assert (first.beta_sa.weight.item(), first.beta_ff.weight.item()) == pytest.approx((1, 0.05))
    assert model.encoder.position_scale.weight.item() == 1 / 8
    assert model.lm_head.weight is model.encoder.embed_tokens.weight


@every_block
@both_positions
@pytest.mark.parametrize("neighbours", [0, 2])
def test_output_is_independent_of_padding_and_other_sequences(block, positions, neighbours):
    model = perturb_weights(SasModel(make_small_config(block, positions=positions, neighbours=neighbours)).double())
    together = model(IDS, MASK).last_hidden_state
    for index, length in enumerate(MASK.sum(1).tolist()):
        alone = model(IDS[index : index + 1, :length]).last_hidden_state[0]
        torch.testing.assert_close(together[index, :length], alone)
        left_padded = model(
            IDS[index : index + 1].roll(-length), MASK[index : index + 1].roll(-length)
        ).last_hidden_state
        torch.testing.assert_close(left_padded[0, -length:], alone)


@every_block
@both_positions
@pytest.mark.parametrize("mask", [None, MASK], ids=["full", "padded"])
@pytest.mark.parametrize("changes", [{}, {"causal": True}, {"neighbours": 2}], ids=str)
def test_sparse_computation_preserves_outputs_and_gradients(block, positions, mask, changes):
    """With output_positions, the last block skips other positions and the dense layers skip padding."""
    model = perturb_weights(SasModel(make_small_config(block, positions=positions, **changes)).double())
    output_positions = torch.tensor([[0, 7, 23]] * 5) if mask is None else MASK.sum(1, keepdim=True) // 2
    reference = model(IDS, mask).last_hidden_state[torch.arange(5)[:, None], output_positions]
    optimized = model(IDS, mask, output_positions=output_positions).last_hidden_state
    torch.testing.assert_close(optimized, reference)
    gradients = [torch.autograd.grad(output.sin().sum(), list(model.parameters())) for output in (optimized, reference)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("radius", [1, 3, 30])
def test_neighbours_are_a_depthwise_convolution_that_is_initially_the_identity(radius):
    layer = SasModel(make_small_config(neighbours=radius)).double().neighbours[0]
    x = torch.randn(5, 24, 16).double()
    assert torch.equal(layer(x, AttentionContext()), x)
    before, after = perturb_weights(layer).gains.weight.chunk(2)
    kernel = torch.cat([before, torch.ones(1, 16), after]).T[:, None]
    expected = torch.nn.functional.conv1d(x.mT, kernel, padding=radius, groups=16).mT
    torch.testing.assert_close(layer(x, AttentionContext()), expected)


@pytest.mark.parametrize("changes", [{"neighbours": 2}, {"causal": True}], ids=str)
def test_mean_pooling_reads_the_non_padding_tokens_alone(changes):
    model = perturb_weights(SasForSequenceClassification(make_small_config(pooling="mean", **changes)).double())
    pooled = [model.encoder(ids[mask][None]).last_hidden_state.mean(1) for ids, mask in zip(IDS, MASK, strict=True)]
    reference = model.classifier(torch.cat(pooled))
    optimized = model(IDS, MASK).logits
    torch.testing.assert_close(optimized, reference)
    torch.testing.assert_close(model(IDS, MASK, output_hidden_states=True).logits, reference)
    torch.testing.assert_close(model(IDS[:1]).logits, reference[:1])
    gradients = [torch.autograd.grad(output.sin().sum(), list(model.parameters())) for output in (optimized, reference)]
    torch.testing.assert_close(*gradients)


def test_rotary_scores_depend_on_distance_alone():
    q, k = torch.randn(2, 8, dtype=torch.float64)
    embedding = compute_rotary_embedding(torch.arange(20), 8, 1000.0, torch.float64)
    scores = apply_rotary_embedding(q, embedding) @ apply_rotary_embedding(k, embedding).T
    torch.testing.assert_close(scores[:-5, :-5], scores[5:, 5:])
    assert scores[0].std() > 0.1


@every_block
@both_positions
def test_saved_model_reloads_to_the_same_logits(block, positions, tmp_path):
    model = perturb_weights(SasForMaskedLM(make_small_config(block, positions=positions)))
    model.save_pretrained(tmp_path)
    loaded = AutoModelForMaskedLM.from_pretrained(tmp_path)
    assert torch.equal(loaded(IDS, MASK).logits, model(IDS, MASK).logits)
    assert loaded.lm_head.weight is loaded.encoder.embed_tokens.weight
    hidden = model.encoder(IDS).last_hidden_state
    assert torch.equal(AutoModel.from_pretrained(tmp_path)(IDS).last_hidden_state, hidden)
    classifier = AutoModelForSequenceClassification.from_pretrained(tmp_path)
    assert torch.equal(classifier.encoder(IDS).last_hidden_state, hidden)
    assert classifier.classifier[0].weight.std().item() == pytest.approx(0.02, rel=0.1)


def test_regression_loss_pairs_each_output_with_its_target():
    model = perturb_weights(SasForSequenceClassification(make_small_config(num_labels=1)))
    targets = torch.arange(5.0)
    output = model(IDS, MASK, labels=targets)
    torch.testing.assert_close(output.loss, (output.logits[:, 0] - targets).square().mean())


@pytest.mark.parametrize("block", ["sas", "sas_p"])
def test_identity_term_bypasses_dropout_and_bf16(block):
    layer = SasModel(make_small_config(block, dropout=0.5)).train().blocks[1]
    mixing = layer.attention.mixing
    x = torch.randn(5, 24, 16)
    for gain in mixing.beta, mixing.gamma, layer.beta_ff:
        torch.nn.init.zeros_(gain.weight)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(layer(x, AttentionContext()), layer.norm1(x))
