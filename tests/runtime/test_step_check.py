"""The check behind backend=auto, with injected faults. Without a GPU the kernels run under the interpreter."""

import ctypes
import os
import pickle
import time
from dataclasses import dataclass

import pytest
import torch

from cramming_sas import load_settings
from cramming_sas.kernels import sublayers
from cramming_sas.pretraining import train_module
from cramming_sas.pretraining.models import build_model
from cramming_sas.pretraining.train_module import PretrainingStep, TrainModule
from cramming_sas.runtime import step_check
from cramming_sas.runtime.setup import EAGER_MODE, ExecutionMode, build_runtime
from cramming_sas.runtime.step_check import CheckRequest, check_step
from cramming_sas.runtime.step_comparison import ComparisonResult
from tests.helpers import SMALL_RUN_ARGUMENTS
from tests.kernels.cases import DEVICE
from tests.kernels.finetuning_steps import TRAINABLE_TYPES, build_finetuning_step

KERNELS = ExecutionMode("triton")
ARGUMENTS = *SMALL_RUN_ARGUMENTS, "model.layers=1", "model.heads=1", "data.row_length=8", "precision=fp16"


@dataclass
class FaultyStep(PretrainingStep):
    fault: str = ""
    parent_id: int = 0

    def open_step(self, model, mode, runtime):
        if self.fault == "exclusive_gpu" and os.getpid() != self.parent_id:
            raise RuntimeError("CUDA-capable device(s) is/are busy or unavailable")
        if self.fault == "crash" and mode != EAGER_MODE:
            ctypes.string_at(0)
        if self.fault == "hang":
            time.sleep(600)
        return super().open_step(model, mode, runtime)


def build_step(*arguments, fault="", sequence_count=1):
    settings = load_settings(*ARGUMENTS, *arguments)
    model = build_model(settings, 64)
    step = FaultyStep(type(model), model.config, sequence_count, settings.data.row_length, settings, fault, os.getpid())
    return step, build_runtime(settings).device


def compare_in_process(*arguments):
    step, device = build_step(*arguments)
    request = CheckRequest(step, KERNELS, device.torch_device, device.precision)
    return request.compare_steps(request.build_comparison()).error


@pytest.fixture(autouse=True)
def _clear_cached_results(empty_cache, monkeypatch):
    monkeypatch.setattr(step_check, "_failures", {})


def test_step_with_generator_passes_and_keeps_the_random_state():
    step, device = build_step("train.detection_weight=3")
    request = CheckRequest(step, KERNELS, device.torch_device, device.precision)
    random_state = torch.get_rng_state()
    assert request.compare_steps(request.build_comparison()).error is None
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("type_name", TRAINABLE_TYPES)
def test_finetuning_step_passes(type_name):
    request = pickle.loads(pickle.dumps(CheckRequest(build_finetuning_step(type_name), KERNELS, DEVICE, "fp16")))
    assert request.compare_steps(request.build_comparison()).error is None


def test_wrong_dropout_in_finetuning_is_detected(monkeypatch):
    monkeypatch.setattr(torch, "native_dropout", lambda inputs, *_: (inputs, torch.zeros_like(inputs, dtype=bool)))
    request = CheckRequest(build_finetuning_step("classification"), KERNELS, DEVICE, "fp16")
    assert "relative error" in request.compare_steps(request.build_comparison()).error


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [ExecutionMode("triton", False, True), ExecutionMode("torch", True, True)], ids=str)
def test_finetuning_step_passes_with_graphs_on_a_gpu(mode):
    step = build_finetuning_step("classification", max_length=128)
    assert check_step(step, mode, build_runtime(load_settings()).device).error is None


def test_wrong_gradient_is_detected(monkeypatch):
    backpropagate = sublayers.backpropagate_geglu
    monkeypatch.setattr(sublayers, "backpropagate_geglu", lambda x, grad, out: backpropagate(x, 1.1 * grad, out))
    assert "the gradient of model.encoder.blocks.0.mlp" in compare_in_process()


def test_stale_weights_are_detected(monkeypatch):
    from cramming_sas.kernels.cross_entropy import FusedCrossEntropy

    load_weights = FusedCrossEntropy.load_weights
    monkeypatch.setattr(FusedCrossEntropy, "load_weights", lambda head: head.operand.any() or load_weights(head))
    assert "relative error" in compare_in_process()


def test_frozen_learning_rate_is_detected(monkeypatch):
    apply_gradients = TrainModule._apply_gradients

    def apply_at_fixed_rate(module, learning_rate):
        apply_gradients(module, min(learning_rate, 2e-5) if module.mode == KERNELS else learning_rate)

    monkeypatch.setattr(TrainModule, "_apply_gradients", apply_at_fixed_rate)
    assert "the update has a relative error" in compare_in_process()


def test_exception_is_reported(monkeypatch):
    monkeypatch.setattr(sublayers, "compute_geglu", lambda _: 1 / 0)
    assert compare_in_process() == "division by zero"


def test_crash_is_reported():
    step, device = build_step(fault="crash")
    assert "its process crashed: Segmentation fault" in check_step(step, KERNELS, device).error


def test_hang_times_out(monkeypatch):
    monkeypatch.setattr(step_check, "TIMEOUT_SECONDS", 0.5)
    step, device = build_step(fault="hang")
    assert check_step(step, KERNELS, device).error == "its steps did not finish in 0.5 s"


def test_check_runs_in_this_process_if_no_other_can_use_the_device(caplog):
    step, device = build_step(fault="exclusive_gpu")
    assert check_step(step, KERNELS, device).error is None and "busy or unavailable" in caplog.text


def test_subprocess_passes(caplog):
    step, device = build_step()
    assert check_step(step, KERNELS, device).error is None and "in this process" not in caplog.text


@pytest.mark.parametrize("error", [None, "injected"])
def test_only_a_pass_is_stored_and_only_for_its_shape_and_software(error, monkeypatch):
    requests = []
    monkeypatch.setattr(step_check, "_run_subprocess", lambda r: requests.append(r) or ComparisonResult(error, 3.0))

    def is_checked(*arguments, mode=KERNELS, **options):
        requests.clear()
        step, device = build_step(*arguments, **options)
        assert check_step(step, mode, device) == (error, 3.0)
        return bool(requests)

    assert is_checked() and not is_checked("seed=1", "train.lr=1e-4")
    step_check._failures.clear()  # as in another process
    assert is_checked() == bool(error)
    assert is_checked("model.layers=2") and is_checked("train.detection_weight=1") and is_checked("precision=bf16")
    assert is_checked(sequence_count=2) and is_checked(mode=ExecutionMode("torch", is_compiled=True))
    monkeypatch.setattr(step_check, "_describe_software", lambda: ["other code"])
    assert is_checked()


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["recipe=fast_rtd", "block=pre_ln precision=fp16"])
def test_auto_selects_kernels_with_graphs_on_a_gpu(variant, caplog):
    settings = load_settings("size=small", "micro_batch=32", *variant.split())
    module = train_module.TrainModule(build_model(settings, 1000), 0, settings, build_runtime(settings))
    assert (module.mode, module.fallback_cause) == (ExecutionMode("triton", use_cuda_graphs=True), None)
    assert "in this process" not in caplog.text
