"""Taking a few optimizer steps in one execution mode, and comparing them with those of eager `torch`."""

import copy
import functools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .device import DeviceContext
from .optimizers import list_matrices
from .setup import EAGER_MODE, ExecutionMode, Runtime

# A CUDA graph is warmed up, captured and then replayed with other weights, inputs and rates.
LEARNING_RATES = 1e-5, 2e-5, 4e-5, 1.6e-4
LOSS_SCALE = 256.0  # fp16 gradients neither overflow nor underflow at this scale
# The backends draw different dropout masks. At this probability they run the same code, and drop nothing.
NEGLIGIBLE_DROPOUT = 1e-9
# An error may be this multiple of eager torch's own error under autocast, plus a fraction of the expected norm.
AUTOCAST_ERROR_FACTOR = 4
RELATIVE_TOLERANCE = 0.02
UPDATE_TOLERANCE = 0.1  # Adam gives a gradient that is all rounding error an update of full size
UPDATE_NAME = "the update"


class RunningStep(NamedTuple):
    modules: nn.Module
    optimizers: Sequence[torch.optim.Optimizer]
    run: Callable[[int, float], float]  # takes the step's index, which seeds its batch, and a rate; returns the loss


@dataclass
class CheckedStep(ABC):
    """A picklable description of a training step, from which another process can build it."""

    model_class: Any
    config: Any
    sequence_count: int  # per forward pass
    max_length: int

    @property
    def is_compilable(self) -> bool:
        return True

    @abstractmethod
    def describe_variant(self) -> object:
        """Return the other values that select the step's code, as JSON. A pass is cached under them."""

    @abstractmethod
    def open_step(self, model: Any, mode: ExecutionMode, runtime: Runtime) -> AbstractContextManager[RunningStep]:
        """Build the step around `model`."""


class StepRecord(NamedTuple):
    tensors: dict[str, Tensor]  # by description, on the CPU
    seconds: float  # of the last step


class ComparisonResult(NamedTuple):
    error: str | None
    speedup: float = 0.0  # over eager torch


class StepComparison:
    def __init__(self, step: CheckedStep, runtime: Runtime) -> None:
        """Record the reference, in float32 and at the run's precision."""
        self.step = step
        self.runtime = runtime
        record_reference = functools.cache(functools.partial(self._record_steps, EAGER_MODE))
        self.expected = record_reference("fp32")
        self.autocast = record_reference(runtime.device.precision)

    def compare_mode(self, mode: ExecutionMode) -> ComparisonResult:
        actual = self._record_steps(mode, self.runtime.device.precision)
        error = find_mismatch(actual.tensors, self.expected.tensors, self.autocast.tensors)
        return ComparisonResult(error, self.autocast.seconds / actual.seconds)

    def _record_steps(self, mode: ExecutionMode, precision: str) -> StepRecord:
        torch_device = self.runtime.device.torch_device
        device = DeviceContext(torch_device, precision, LOSS_SCALE)
        with torch.random.fork_rng([torch_device] * device.is_cuda):
            torch.manual_seed(0)
            with torch_device:
                model = self.step.model_class(_make_dropout_negligible(self.step.config)).train()
            with self.step.open_step(model, mode, self.runtime._replace(device=device)) as step:
                losses = []
                for index, learning_rate in enumerate(LEARNING_RATES):
                    perturb_weights(step.modules, index, scale=len(LEARNING_RATES) ** -0.5)
                    weights = _flatten_weights(step.modules)
                    start_time = time.perf_counter()
                    losses.append(step.run(index, learning_rate))
                    device.synchronize_device()
                    seconds = time.perf_counter() - start_time
                update = _flatten_weights(step.modules) - weights
                gradients = _get_mean_gradients(step)
        return StepRecord({"the loss": torch.tensor(losses), **gradients, UPDATE_NAME: update}, seconds)


@torch.no_grad()
def perturb_weights(modules: nn.Module, seed: int, scale: float = 1.0) -> None:
    """At initialization many terms are zero, and would hide an error."""
    matrices = set(list_matrices(modules))
    generator = torch.Generator(next(modules.parameters()).device).manual_seed(seed)
    for parameter in modules.parameters():
        std = 0.4 * parameter.shape[1] ** -0.5 if parameter in matrices else 0.07
        parameter.add_(torch.empty_like(parameter).normal_(0, scale * std, generator=generator))


def describe_gradients(gradients: dict[str, Tensor]) -> dict[str, Tensor]:
    """Key them by description, with the gains as one vector. Alone, a gain's gradient can be all rounding error."""
    gain_names = [name for name, gradient in gradients.items() if gradient.shape[-1:] in ((), (1,))]
    described = {f"the gradient of {name}": gradients[name] for name in gradients if name not in gain_names}
    if gain_names:
        described["the gradient of the gains"] = torch.cat([gradients[name].flatten() for name in gain_names])
    return described


def find_mismatch(actual: dict[str, Tensor], expected: dict[str, Tensor], autocast: dict[str, Tensor]) -> str | None:
    """Describe the first tensor of `actual` that is outside the tolerance."""
    for name, expected_tensor in expected.items():
        norm = expected_tensor.norm()
        error = (actual[name] - expected_tensor).norm()
        autocast_error = (autocast[name] - expected_tensor).norm().nan_to_num(0, 0)
        tolerance = UPDATE_TOLERANCE if name == UPDATE_NAME else RELATIVE_TOLERANCE
        # The absolute term is for a gradient that is zero but for rounding, such as that of a key's bias.
        if not error <= AUTOCAST_ERROR_FACTOR * autocast_error + tolerance * norm + 1e-7:
            return f"{name} has a relative error of {error / norm:.2g}"
    return None


def _make_dropout_negligible(config: Any) -> Any:
    config = copy.deepcopy(config)
    for key, value in config.to_dict().items():
        if "dropout" in key and isinstance(value, float):
            setattr(config, key, min(value, NEGLIGIBLE_DROPOUT))
    return config


def _flatten_weights(modules: nn.Module) -> Tensor:
    return torch.cat([parameter.detach().flatten().cpu() for parameter in modules.parameters()])


def _get_mean_gradients(step: RunningStep) -> dict[str, Tensor]:
    """The optimizers' first moments, which are linear in the gradients of all the steps."""
    states = {parameter: state for optimizer in step.optimizers for parameter, state in optimizer.state.items()}
    moments = {
        name: state["exp_avg" if "exp_avg" in state else "momentum_buffer"].cpu()
        for name, parameter in step.modules.named_parameters()
        if (state := states.get(parameter))
    }
    return describe_gradients(moments)
