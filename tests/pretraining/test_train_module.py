import copy

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from cramming_sas import UserError, load_settings
from cramming_sas.pretraining.masking import mask_tokens
from cramming_sas.pretraining.models import build_model
from cramming_sas.runtime import compilation
from cramming_sas.runtime.device import DTYPES
from cramming_sas.runtime.setup import build_runtime
from tests.helpers import BLOCKS, MASK_ID, make_train_module, perturb_weights

SEQUENCES = np.random.default_rng(0).integers(5, 200, size=(11, 16))


class Float32MuonMode(TorchFunctionMode):
    """Keeps torch's Muon, the reference for ours, in float32. Its releases spell the cast in two ways."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_cast = func is torch.Tensor.bfloat16 or (func is torch.Tensor.to and kwargs.get("dtype") is torch.bfloat16)
        return args[0].clone() if is_cast else func(*args, **kwargs)


def accumulate_batch(module):
    module.accumulate_batch(SEQUENCES)
    return module.reduce_gradients().loss / len(SEQUENCES)


def compute_reference_loss(model):
    """The full batch in one pass, with logits at every position."""
    masked = mask_tokens(torch.from_numpy(SEQUENCES), 0, 0, 0.25, MASK_ID, 200)
    labels = torch.full_like(masked.input_ids, -100).scatter(1, masked.output_positions, masked.targets)
    return model(masked.input_ids.to(model.device), labels=labels.to(model.device)).loss


def assert_gradients_match_reference(tolerance, *arguments):
    module = make_train_module("micro_batch=4", *arguments)
    module.warm_up()
    loss = accumulate_batch(module)
    reference = perturb_weights(build_model(module.settings, 200)).double()
    expected = compute_reference_loss(reference)
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=tolerance)
    total = torch.nn.utils.get_total_norm([parameter.grad for parameter in reference.parameters()])
    for (name, actual), expected_parameter in zip(module.model.named_parameters(), reference.parameters(), strict=True):
        error = (actual.grad.cpu() / module.grad_scaler.get_scale() - expected_parameter.grad).norm()
        assert error <= tolerance * max(expected_parameter.grad.norm(), 0.1 * total), name


@pytest.mark.parametrize("block", BLOCKS)
def test_accumulated_gradients_are_the_reference_gradients(block):
    assert_gradients_match_reference(1e-4, f"block={block}")


@pytest.mark.parametrize(("block", "precision", "tolerance"), [("pre_ln", "fp32", 1e-4), ("sas_p", "bf16", 0.1)])
def test_compiled_gradients_are_the_reference_gradients(block, precision, tolerance):
    if not build_runtime(load_settings()).compiler.is_enabled:
        pytest.skip("torch.compile does not work here")
    assert_gradients_match_reference(tolerance, f"block={block}", f"precision={precision}", "compile=true")


@pytest.mark.gpu
@pytest.mark.parametrize(("block", "precision"), [("sas_p", "auto"), ("pre_ln", "fp32")])
def test_compiled_gradients_on_a_gpu(block, precision):
    tolerance = 1e-3 if precision == "fp32" else 0.1
    assert_gradients_match_reference(tolerance, f"block={block}", f"precision={precision}", "compile=true")


@pytest.mark.gpu
def test_gradient_accumulation_does_not_synchronize():
    module = make_train_module("precision=auto")
    module.warm_up()
    torch.cuda.set_sync_debug_mode("error")
    try:
        module.accumulate_gradients(SEQUENCES, 0, len(SEQUENCES))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert module.reduce_gradients().sequence_count == len(SEQUENCES)


@pytest.mark.parametrize("micro_batch", [3, 16])
def test_step_matches_clipped_adamw_with_decay_on_matrices_only(micro_batch):
    module = make_train_module(f"micro_batch={micro_batch}", "train.eps=1e-6", "recipe=paper")
    reference = copy.deepcopy(module.model)
    module.warm_up()
    is_matrix = {parameter: parameter.dim() == 2 and parameter.shape[1] > 1 for parameter in reference.parameters()}
    groups = [{"params": [p], "weight_decay": 0.1 * matrix} for p, matrix in is_matrix.items()]
    optimizer = torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.98), eps=1e-6)
    for _ in range(3):
        accumulate_batch(module)
        optimizer.zero_grad()
        compute_reference_loss(reference).backward()
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        optimizer.step()
        assert module.step_optimizers(0.01) == pytest.approx(norm.item(), rel=1e-3) and norm > 0.5
    torch.testing.assert_close(module.model.state_dict(), reference.state_dict(), atol=2e-4, rtol=0)


@pytest.mark.parametrize(("block", "iteration_count"), [("pre_ln", 5), ("sas_p", 5), ("sas_p", 3)])
def test_muon_takes_the_matrices_of_blocks_and_adamw_the_rest(block, iteration_count):
    muon = "train.muon_factor=3", f"train.muon_iterations={iteration_count}"
    module = make_train_module(f"block={block}", "train.eps=1e-6", "train.weight_decay=3", *muon)
    reference = copy.deepcopy(module.model)
    named = dict(reference.named_parameters())
    matrices = [
        named.pop(name) for name, p in [*named.items()] if ".blocks." in name and p.dim() == 2 and p.shape[1] > 1
    ]
    groups = [{"params": [p], "weight_decay": 3 * ("embed_tokens" in name)} for name, p in named.items()]
    optimizers = [
        torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.98), eps=1e-6),
        torch.optim.Muon(matrices, lr=0.03, weight_decay=1, ns_steps=iteration_count),
    ]
    for _ in range(2):
        accumulate_batch(module)
        module.step_optimizers(0.01)
        reference.zero_grad()
        compute_reference_loss(reference).backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        with Float32MuonMode():
            for optimizer in optimizers:
                optimizer.step()
    torch.testing.assert_close(module.model.state_dict(), reference.state_dict(), atol=2e-4, rtol=0)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_muon_multiplies_in_bf16_only_where_the_run_does(precision):
    class MatmulRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.baddbmm.default:
                dtypes.add(args[0].dtype)
            return func(*args, **kwargs or {})

    module = make_train_module(f"precision={precision}")
    dtypes = set()
    accumulate_batch(module)
    with MatmulRecorder():
        module.step_optimizers(0.01)
    assert dtypes == {DTYPES[precision]}


def test_fp16_overflow_skips_the_step_and_lowers_the_scale():
    module = make_train_module("precision=fp16")
    module.grad_scaler.load_state_dict(module.grad_scaler.state_dict() | {"scale": 2.0**30})
    before = copy.deepcopy(module.model.state_dict())
    accumulate_batch(module)
    assert not np.isfinite(module.step_optimizers(0.01)) and module.grad_scaler.get_scale() == 2**29
    torch.testing.assert_close(module.model.state_dict(), before, atol=0, rtol=0)
    module.grad_scaler.update(new_scale=256.0)
    exact = make_train_module()
    accumulate_batch(module), accumulate_batch(exact)
    assert module.step_optimizers(0.01) == pytest.approx(exact.step_optimizers(0.01), rel=0.02)


@pytest.mark.parametrize("fitting", [2, 0])
def test_out_of_memory_shrinks_the_micro_batch(fitting):
    def run_out_of_memory(module, inputs):
        if len(inputs[0]) > fitting:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    module = make_train_module("micro_batch=16")
    module.model.encoder.register_forward_pre_hook(run_out_of_memory)
    if not fitting:
        with pytest.raises(UserError, match=r"Out of memory on .* with micro_batch=1"):
            module.warm_up()
        return
    module.warm_up()
    assert module.micro_batch_size == 2
    assert accumulate_batch(module) == pytest.approx(accumulate_batch(make_train_module()))


def test_validation_loss_ignores_seed_recipe_and_micro_batch():
    first = make_train_module("micro_batch=3")
    second = make_train_module("micro_batch=8", "seed=5", "train.mask_rate=0.5")
    second.model.load_state_dict(first.model.state_dict())
    assert first.compute_validation_loss(SEQUENCES) == pytest.approx(second.compute_validation_loss(SEQUENCES))


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU's subprocess check would not see the patch")
def test_missing_compiler_gives_a_warning_or_an_error(monkeypatch, caplog):
    monkeypatch.setattr(compilation, "_probe_compiler", lambda device: "No working C++ compiler found")
    assert np.isfinite(accumulate_batch(make_train_module("compile=auto", "backend=torch")))
    assert len(caplog.messages) == 1 and "uncompiled" in caplog.text
    with pytest.raises(UserError, match="compile failed: No working"):
        make_train_module("compile=true")
