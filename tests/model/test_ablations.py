import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel

from cramming_sas import UserError, load_settings, pretrain
from cramming_sas.model import SasModel, SasP, check_block
from cramming_sas.model.context import AttentionContext
from cramming_sas.pretraining.models import build_model
from tests.helpers import make_small_config, perturb_weights, read_metrics, read_weights

X = torch.randn(2, 7, 16, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
GAINS = {"alpha_sa": 0.5, "beta_sa": 2.0, "beta_ff": 3.0}


def make_block(name, layer=1, **changes):
    return perturb_weights(SasModel(make_small_config(name, **changes)).double()).blocks[layer]


def test_gains_of_the_equations():
    b = make_block("pre_ln", alpha_ff=0.25, **GAINS)
    y = 0.5 * X + 2 * b.attention(b.norm1(X), AttentionContext())
    torch.testing.assert_close(b(X, AttentionContext()), 0.25 * y + 3 * b.mlp(b.norm2(y)))
    b = make_block("parallel", **GAINS)
    torch.testing.assert_close(
        b(X, AttentionContext()), 0.5 * X + 2 * b.attention(b.norm1(X), AttentionContext()) + 3 * b.mlp(b.norm1(X))
    )
    b = make_block("post_ln")
    y = b.norm1(X + b.attention(X, AttentionContext()))
    torch.testing.assert_close(b(X, AttentionContext()), b.norm2(y + b.mlp(y)))


def test_ablated_pre_ln_equals_sas():
    sas = perturb_weights(SasModel(make_small_config("sas", beta_ff=0.1)).double())
    parts = {"mixing": "shaped", "values": "identity", "projection": "identity", "first_values": "near_identity"}
    ablated = SasModel(make_small_config("pre_ln", alpha_sa=0.0, train_betas=True, **parts)).double()
    ablated.load_state_dict(sas.state_dict())
    torch.testing.assert_close(ablated(inputs_embeds=X), sas(inputs_embeds=X))


def test_uncentred_mixing_is_initially_the_identity_and_adds_plain_attention():
    mixing = SasModel(make_small_config("sas", mixing="uncentred")).double().blocks[1].attention.mixing
    assert torch.equal(mixing(X, X, AttentionContext()), X) and mixing.query.weight.any()
    plain = make_block("pre_ln").attention.mixing
    mixing.load_state_dict(plain.state_dict() | {"beta.weight": torch.full((2, 1), 3.0)}, strict=False)
    torch.testing.assert_close(mixing(X, X, AttentionContext()), X + 3 * plain(X, X, AttentionContext()))


@pytest.mark.parametrize("kind", ["near_identity", "near_orthogonal"])
@pytest.mark.parametrize("trainable", [True, False])
def test_reparameterised_matrices(kind, trainable, tmp_path):
    gains = {"matrix_alpha": 0.5, "matrix_beta": 0.25, "train_matrix_gains": trainable}
    model = SasModel(make_small_config("v_skipinit", values=kind, projection=kind, **gains)).double()
    values = model.blocks[1].attention.values
    start = values(torch.eye(16).double()) / 0.5
    torch.testing.assert_close(start @ start.T, torch.eye(16).double(), atol=1e-5, rtol=0)
    assert torch.equal(start, torch.eye(16).double()) == (kind == "near_identity")
    assert len(list(values.parameters())) == (3 if trainable else 1)
    torch.nn.init.eye_(values.delta.weight)
    torch.testing.assert_close(values(X), X @ (0.5 * start + 0.25 * torch.eye(16)))
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(AutoModel.from_pretrained(tmp_path)(inputs_embeds=X), model(inputs_embeds=X))


def test_first_value_matrix_can_be_removed():
    count_with_values, count_without_values = (
        SasModel(make_small_config(first_values=kind)).num_parameters() for kind in (None, "identity")
    )
    assert count_with_values - count_without_values == 16 * 16 + 2


def test_fixed_matrix_is_not_trained_and_gains_are_logged(small_run_arguments, tmp_path):
    ablation = "block=v_skipinit", "model.values=near_orthogonal", "model.matrix_beta=0.2"
    pretrain(load_settings(*small_run_arguments, *ablation, f"out={tmp_path}"))
    first = load_file(tmp_path / "checkpoints/step-00000000/model.safetensors")
    name = "encoder.blocks.1.attention.values"
    assert torch.equal(first[f"{name}.initial.weight"], read_weights(tmp_path)[f"{name}.initial.weight"])
    start = read_metrics(tmp_path)[0]["gains"]
    end = read_metrics(tmp_path)[-1]["gains"]
    assert start["values.beta"] == pytest.approx([0.2, 0.2], abs=1e-3) and start != end
    assert end["values.beta"][1] == pytest.approx(read_weights(tmp_path)[f"{name}.beta.weight"].item(), abs=1e-5)


def test_gain_of_missing_skip_connection_is_rejected():
    with pytest.raises(UserError, match="block=sas has no skip"):
        build_model(load_settings("size=tiny", "block=sas", "model.alpha_sa=1"), 128)


def test_swiglu_with_its_own_width():
    settings = load_settings("size=tiny", "model.width=16", "model.layers=1", "model.mlp=swiglu", "model.mlp_width=24")
    mlp = build_model(settings, 50).encoder.blocks[0].mlp
    x = torch.randn(3, 16)
    assert mlp.up.weight.shape == (24, 16)
    torch.testing.assert_close(mlp(x), mlp.down(mlp.up(x) * mlp.gate(x) * mlp.gate(x).sigmoid()))


def test_qk_norm_cancels_the_scale_of_queries_and_keys_and_keeps_the_initial_identity():
    x = torch.randn(2, 5, 16).double()
    context = AttentionContext()
    attention = SasModel(make_small_config(qk_norm=True)).double().blocks[1].attention
    torch.testing.assert_close(attention(x, context), x)
    expected = perturb_weights(attention)(x, context)
    attention.mixing.query.weight.data *= 30
    attention.mixing.key.weight.data *= 7
    torch.testing.assert_close(attention(x, context), expected, atol=1e-4, rtol=0)
    check_block(SasP, qk_norm=True, mlp="swiglu")
