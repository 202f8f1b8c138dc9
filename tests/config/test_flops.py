import dataclasses

import numpy as np
import pytest
from torch.utils.flop_counter import FlopCounterMode

from cramming_sas.config.flops import compute_flops_per_token
from tests.helpers import BLOCKS, make_train_module

SHAPE = "model.layers=3", "model.width=64", "micro_batch=2", "backend=torch"


def measure_and_compute_flops(*arguments):
    """Return torch's count of the FLOPs per token of a forward and backward pass, and the formula's."""
    module = make_train_module(*SHAPE, *arguments)
    vocab_size = module.model.config.vocab_size
    sequences = np.random.default_rng(0).integers(vocab_size, size=(2, module.settings.data.row_length))
    with FlopCounterMode(display=False) as counter:
        module.accumulate_gradients(sequences, 0, len(sequences))
    settings = dataclasses.asdict(module.settings)
    computed = compute_flops_per_token(settings, vocab_size, module.model.num_parameters())
    return counter.get_total_flops() / sequences.size, computed


@pytest.mark.parametrize(
    "arguments",
    [
        *(f"block={block}" for block in BLOCKS),
        "block=sas recipe=decoder",
        "block=sas_p recipe=fast_rtd",
        "block=pre_ln model.mlp=swiglu model.mlp_width=96 train.mask_rate=0.4 data.row_length=48",
        "block=pre_ln model.values=identity model.first_values=near_orthogonal model.projection=identity",
        "block=sas model.values=near_orthogonal model.projection=near_identity",
    ],
)
def test_formula_equals_torchs_count(arguments):
    measured, computed = measure_and_compute_flops(*arguments.split())
    assert computed == pytest.approx(measured, rel=1e-9)


@pytest.mark.parametrize("parent", ["PreLn", "SasP"])
def test_custom_block_is_estimated_from_its_parameters(tmp_path, parent):
    code = f"from cramming_sas.model.blocks import {parent}\n\nclass Copy({parent}, name='copy'):\n    pass\n"
    (tmp_path / "copy_block.py").write_text(code)
    measured, computed = measure_and_compute_flops(f"block={tmp_path / 'copy_block.py'}:Copy")
    assert computed == pytest.approx(measured, rel=0.04)
