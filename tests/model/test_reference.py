"""Against float64 outputs of the papers' own programs."""

import pytest
import torch

from cramming_sas.model import SasConfig, SasForMaskedLM
from cramming_sas.model.blocks import Block
from cramming_sas.model.context import AttentionContext
from tests.helpers import read_json

MODULES = {
    "W_Q": "attention.mixing.query",
    "W_K": "attention.mixing.key",
    "W_V": "attention.values",
    "W_P": "attention.projection",
    "delta_W_V": "attention.values.delta",
    "alpha_V": "attention.values.alpha",
    "beta_V": "attention.values.beta",
    "alpha": "attention.mixing.alpha",
    "beta": "attention.mixing.beta",
    "gamma": "attention.mixing.gamma",
    "beta_SA": "beta_sa",
    "beta_FF": "beta_ff",
    "W_in": "mlp.up",
    "W_gate": "mlp.gate",
    "W_out": "mlp.down",
}


def to_float64(values):
    return torch.tensor(values, dtype=torch.float64)


def build_state_dict(weights, prefix=""):
    state = {}
    for name, value in weights.items():
        if isinstance(value, dict):
            state |= {f"{prefix}{name}.{part}": to_float64(value[part]) for part in ("weight", "bias") if part in value}
        else:
            tensor = to_float64(value)
            state[f"{prefix}{MODULES.get(name, name)}.weight"] = tensor.T if tensor.dim() == 2 else tensor[..., None]
    return state


@pytest.mark.parametrize("number", range(18))
def test_block(test_data_directory, number):
    case = read_json(test_data_directory / "reference" / "blocks.json")[number]
    norm = case["weights"].get("norm1", {"kind": "layer"})["kind"]
    config = SasConfig(hidden_size=8, intermediate_size=16, num_attention_heads=case["heads"], mlp="relu", norm=norm)
    block = Block.registry[case["block"]](config, case["layer"]).double()
    block.load_state_dict(build_state_dict(case["weights"]))
    output = block(to_float64([case["input"]]), AttentionContext(causal=case["causal"]))
    torch.testing.assert_close(output, to_float64([case["output"]]), atol=1e-6, rtol=0)


def test_full_encoder(test_data_directory):
    case = read_json(test_data_directory / "reference" / "crammed_encoder.json")
    weights = case["weights"]
    embedding = to_float64(weights.pop("embedding"))
    layers = weights.pop("layers")
    state = build_state_dict(weights, "encoder.") | {
        "encoder.embed_tokens.weight": embedding,
        "lm_head.weight": embedding,
    }
    for number, layer in enumerate(layers):
        state |= build_state_dict(layer, f"encoder.blocks.{number}.")
    shape = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 2}
    model = SasForMaskedLM(SasConfig(block="pre_ln", num_attention_heads=case["heads"], **shape)).double()
    model.load_state_dict(state)
    inputs = {name: torch.tensor(case[name]) for name in ("input_ids", "attention_mask", "labels")}
    output = model(**inputs)
    mask = inputs["attention_mask"].bool()
    torch.testing.assert_close(output.logits[mask], to_float64(case["logits"])[mask], atol=1e-6, rtol=0)
    assert output.loss.item() == pytest.approx(case["loss"], abs=1e-6)
