"""Every kernel, through the blocks that use it. On a CPU they run under Triton's interpreter."""

import pytest
import torch

from tests.helpers import BLOCKS
from tests.kernels.cases import FAST_RECIPE, Case, RandomBatch, assert_matches_reference

interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU the kernels take only bf16 and fp16")

BLOCK_CASES = [
    *(Case(block) for block in BLOCKS),
    *(Case(block, length=41, head_size=40, has_padding=True, config=FAST_RECIPE) for block in BLOCKS),
    Case("pre_ln", config={"alpha_sa": 0.0}),
    Case("parallel", config={"alpha_sa": 0.0, "embedding_norm": False}),
]
SHAPE_CASES = [
    Case(length=128, head_size=64, head_count=1),
    Case(length=100, head_size=33),
    Case(length=136, head_count=1, config=FAST_RECIPE),
    Case("pre_ln", length=70, head_size=128, head_count=1, has_padding=True),
    Case("v_skipinit", length=70, head_size=96, head_count=1, config={"positions": "rotary", "neighbours": 3}),
    Case(length=512, head_count=1, has_padding=True, config={"num_hidden_layers": 1}),
]


@interpreted
@pytest.mark.parametrize("case", BLOCK_CASES + SHAPE_CASES, ids=str)
def test_gradients_match_the_reference(case):
    pair, batch = case.build_pair("fp32", sequence_count=1 if case.length > 128 else 2)
    assert_matches_reference(pair, [batch])


@interpreted
@pytest.mark.parametrize("block", BLOCKS)
def test_outputs_at_all_positions_match_the_reference(block):
    pair, batch = Case(block, length=37, has_padding=True, config=FAST_RECIPE).build_pair("fp32")
    with torch.no_grad():
        expected = pair.model(batch.input_ids, batch.attention_mask).last_hidden_state[batch.attention_mask]
        torch.testing.assert_close(pair.fused_encoder(batch.packed_ids, batch.layout), expected, atol=1e-4, rtol=0)


@interpreted
@pytest.mark.parametrize("block", ["sas_p", "pre_ln"])
def test_gradients_accumulate_over_micro_batches(block):
    pair, batch = Case(block).build_pair("fp32")
    assert_matches_reference(pair, [batch, RandomBatch([13], 20, pair.model.config.vocab_size)])


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("case", BLOCK_CASES + SHAPE_CASES, ids=str)
def test_gradients_match_the_reference_on_a_gpu(case, precision):
    pair, batch = case.build_pair(precision, sequence_count=16)
    assert pair.find_mismatch(batch) is None


@pytest.mark.gpu
@pytest.mark.parametrize(("block", "precision"), [("sas_p", "bf16"), ("pre_ln", "fp16")])
def test_base_size_matches_the_reference_on_a_gpu(block, precision):
    case = Case(block, 128, 64, 12, config={"num_hidden_layers": 16, "vocab_size": 32768})
    pair, batch = case.build_pair(precision, sequence_count=33)
    assert pair.find_mismatch(batch) is None
