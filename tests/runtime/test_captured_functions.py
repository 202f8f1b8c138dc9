"""What a CUDA graph captures must not wait for the device or read the host's memory. This checks that on a CPU."""

from contextlib import nullcontext

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from cramming_sas import load_settings
from cramming_sas.pretraining.models import build_model
from cramming_sas.pretraining.train_module import PretrainingStep
from cramming_sas.runtime.cuda_graphs import CudaGraphRunner
from cramming_sas.runtime.setup import ExecutionMode, build_runtime
from tests.helpers import SMALL_RUN_ARGUMENTS
from tests.kernels.finetuning_steps import TRAINABLE_TYPES, build_finetuning_step

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU runs the real captures")

ARGUMENTS = *SMALL_RUN_ARGUMENTS, "model.layers=1", "model.heads=1", "data.row_length=8"


class HostAccessDetector(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_data_dependent = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags)
        if func in (torch.ops.aten.index.Tensor, torch.ops.aten.index_put_.default):
            is_data_dependent = any(index is not None and index.dtype == torch.bool for index in args[1])
        assert not is_data_dependent, f"{func} synchronizes"
        assert func != torch.ops.aten.lift_fresh.default, "a tensor is copied from the host"
        return func(*args, **kwargs or {})


class ConversionDetector(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        assert func not in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu), f"{func.__name__} synchronizes"
        return func(*args, **kwargs or {})


def call_as_captured(function, *args):
    with HostAccessDetector(), ConversionDetector():
        return function(*args)


@pytest.fixture
def captured_names(monkeypatch):
    """The runner warms up as usual, and then calls each function under the detectors."""
    names = set()

    def run(runner, function, *args):
        if not runner.is_enabled or function.__qualname__ not in runner.warmed_up_keys:
            runner.warmed_up_keys.add(function.__qualname__)
            return function(*args)
        names.add(function.__name__)
        return call_as_captured(function, *args)

    monkeypatch.setattr(CudaGraphRunner, "run", run)
    return names


@pytest.mark.parametrize(
    "function",
    [lambda x: x.sum().item(), lambda x: x[x > 0], lambda x: x + torch.tensor([1.0]), torch.Tensor.tolist, bool],
)
def test_detectors_find_host_access(function):
    with pytest.raises(AssertionError):
        call_as_captured(function, torch.ones(1))


@pytest.mark.parametrize("variant", ["train.detection_weight=1", "block=pre_ln recipe=paper"])
def test_pretraining_step_can_be_captured(variant, captured_names):
    settings = load_settings(*ARGUMENTS, *variant.split())
    model = build_model(settings, 64)
    step = PretrainingStep(type(model), model.config, 1, settings.data.row_length, settings)
    with step.open_step(model, ExecutionMode("triton", use_cuda_graphs=True), build_runtime(settings)) as running:
        for index in range(2):
            running.run(index, 1e-3)
    assert captured_names == {
        "load_weights",
        "_backpropagate",
        "compute_token_losses",
        "finish_gradients",
        "_run_optimizers",
    }


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("type_name", TRAINABLE_TYPES)
def test_finetuning_step_can_be_captured(type_name, backend, captured_names, monkeypatch):
    monkeypatch.setattr("cramming_sas.finetuning.backends.CpuDropoutMode", nullcontext)
    step = build_finetuning_step(type_name)
    runtime = build_runtime(load_settings("precision=fp32"))
    with step.open_step(
        step.model_class(step.config), ExecutionMode(backend, use_cuda_graphs=True), runtime
    ) as running:
        for index in range(2):
            running.run(index, 1e-3)
    assert captured_names == {"_update_weights"}
