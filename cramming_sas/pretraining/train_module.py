"""The model with its objective, gradients and optimizers: forward pass, backward pass and optimizer step."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size
from torch import Tensor

from ..config.schema import Settings
from ..errors import UserError
from ..kernels.selection import Execution, select_execution
from ..kernels.support import find_unsupported_reason
from ..model import LanguageModel
from ..runtime.cuda_graphs import CudaGraphRunner
from ..runtime.optimizers import build_optimizers, set_learning_rate
from ..runtime.profiling import time_interleaved
from ..runtime.setup import EAGER_MODE, ExecutionMode, Runtime
from ..runtime.step_comparison import CheckedStep, RunningStep
from .checkpoints import StateDicts
from .gradient_buffer import GradientBuffer, StepTotals
from .masking import MaskingSpec
from .models import build_model, get_blocks, get_named_tensors
from .objectives import get_objective_class
from .token_prediction import MicroBatch

logger = logging.getLogger(__name__)

# Every run uses the same validation masks, so that losses on one corpus are comparable. No training seed is negative.
VALIDATION_SEED = -1
VALIDATION_MASK_RATE = 0.25
# Tokens per micro-batch times the hidden size: just enough to saturate the device's matmul units.
GPU_MICRO_BATCH_ELEMENTS = 256 * 128 * 768
CPU_MICRO_BATCH_ELEMENTS = 16 * 128 * 768
GPU_TIMED_MICRO_BATCHES = 4  # launching one overlaps with running the one before
# During a run, the kernels' last hidden states must be this close to the modules', relative to their norm.
MAX_HIDDEN_ERROR = 0.2
COMPARED_TOKEN_COUNT = 4096  # few, because the modules allocate beside the memory pool of the CUDA graphs


class SecondsPerSequence(NamedTuple):
    training: float
    validation: float


class TrainModule:
    def __init__(
        self,
        model: LanguageModel,
        mask_token_id: int,
        settings: Settings,
        runtime: Runtime,
        mode: ExecutionMode | None = None,
    ) -> None:
        """Without `mode`, it takes the fastest that works."""
        self.model = model
        self.settings = settings
        self.runtime = runtime
        self.device = runtime.device
        self.distributed = runtime.distributed
        self.masking = MaskingSpec(settings.seed, settings.train.mask_rate, mask_token_id, model.config.vocab_size)
        self.validation_masking = self.masking._replace(seed=VALIDATION_SEED, mask_rate=VALIDATION_MASK_RATE)
        self.micro_batch_size = select_micro_batch_size(settings, runtime)
        self.mode, self.fallback_cause = Execution(mode) if mode else self._select_execution(settings.backend)
        self._is_accumulating = False
        self._build_step()

    @property
    def is_compiled(self) -> bool:
        """Whether torch.compile is in use. It falls back to eager mode if it fails."""
        return self.compiler.is_enabled

    def switch_to_torch(self, cause: str) -> None:
        """Leave the kernels. This resets the optimizers and the objective's modules, so load a checkpoint next."""
        if self.mode.backend == "triton":
            self.graphs.clear_graphs()
            self.model.zero_grad()
            del self.objective, self.optimizers, self.gradient_buffer
            clear_device_cache(garbage_collection=True)
            self.mode = self._select_execution("torch").mode
            self._build_step()
            self.warm_up()
        self.fallback_cause = cause

    def accumulate_gradients(self, sequences: np.ndarray, first_index: int, batch_size: int) -> None:
        """Add the gradient of up to one micro-batch, without synchronizing. `first_index` determines its masks."""
        if not self._is_accumulating:
            self._run_on_backend(self.objective.load_weights)
            self._is_accumulating = True
        micro_batch = self.build_micro_batch(self._pad_sequences(sequences), first_index, self.masking)
        is_real = torch.arange(len(micro_batch.tokens), device=self.device.torch_device) < len(sequences)
        losses = self._run_on_backend(self._backpropagate, micro_batch, self.grad_scaler.scale(is_real / batch_size))
        self.gradient_buffer.add_loss(losses[: len(sequences)].sum(), len(sequences))

    def accumulate_batch(self, sequences: np.ndarray) -> None:
        """Add the gradient of a whole batch, masked as the first of a run."""
        for start in range(0, len(sequences), self.micro_batch_size):
            self.accumulate_gradients(sequences[start : start + self.micro_batch_size], start, len(sequences))

    def reduce_gradients(self, stop_requested: bool = False) -> StepTotals:
        if self._is_accumulating:
            self._run_on_backend(self.objective.finish_gradients)
            self._is_accumulating = False
        return self.gradient_buffer.all_reduce(self.distributed, stop_requested)

    def step_optimizers(self, learning_rate: float, gradient_scale: float = 1.0) -> float:
        """Scale, clip and apply the gradient, unless its norm is not finite. Return that norm."""
        for optimizer in self.optimizers:
            self.grad_scaler.unscale_(optimizer)
        norm = gradient_scale * self.gradient_buffer.compute_norm()
        if math.isfinite(norm):
            self.gradient_buffer.gradients.mul_(gradient_scale * min(1.0, self.settings.train.clip / (norm + 1e-6)))
            self._apply_gradients(learning_rate)
        self.grad_scaler.update()
        self.zero_grad()
        return norm

    def zero_grad(self) -> None:
        self.gradient_buffer.zero_()
        self._is_accumulating = False

    def compute_validation_loss(self, sequences: np.ndarray) -> float:
        self._run_on_backend(self.objective.load_weights)
        total = torch.zeros((), device=self.device.torch_device, dtype=torch.float64)
        starts = range(0, len(sequences), self.micro_batch_size)
        for start in starts[self.distributed.rank :: self.distributed.world_size]:
            total += self._validate_micro_batch(sequences[start : start + self.micro_batch_size], start).mean(1).sum()
        return self.distributed.all_reduce_sum(total).item() / len(sequences)

    @torch.no_grad()
    def find_kernel_mismatch(self, sequences: np.ndarray) -> str | None:
        """Compare the kernels with the modules in float32, on one micro-batch. All ranks get one result."""
        count = min(self.micro_batch_size, math.ceil(COMPARED_TOKEN_COUNT / sequences.shape[1]))
        tokens = self.build_micro_batch(sequences[:count], 0, self.masking).tokens
        self._run_on_backend(self.objective.load_weights)
        expected = self.model.encoder(tokens).last_hidden_state
        error = ((self.objective.backend.compute_hidden_states(tokens) - expected).norm() / expected.norm()).item()
        mismatch = None if error <= MAX_HIDDEN_ERROR else f"their hidden states have a relative error of {error:.2g}"
        return next(filter(None, self.distributed.all_gather_object(mismatch)), None)

    def warm_up(self) -> SecondsPerSequence:
        """Compile, halve the micro-batch size until it fits in memory, and time it. The weights do not change."""
        self._fit_micro_batch()
        # The ranks split the validation set by micro-batch, so they need the same size.
        if self.micro_batch_size > (smallest := min(self.distributed.all_gather_object(self.micro_batch_size))):
            self.micro_batch_size = smallest
            self._fit_micro_batch()
        batch = self.draw_random_sequences(
            self.micro_batch_size * (GPU_TIMED_MICRO_BATCHES if self.device.is_cuda else 1)
        )
        micro_batch = batch[: self.micro_batch_size]
        parts = [lambda: self.accumulate_batch(batch), lambda: self._validate_micro_batch(micro_batch, 0)]
        training_seconds, validation_seconds = time_interleaved(parts, self.device, min_rounds=1, min_seconds=0)
        self.zero_grad()
        timings = SecondsPerSequence(training_seconds / len(batch), validation_seconds / len(micro_batch))
        return self.distributed.broadcast_object(timings)

    def state_dict(self) -> StateDicts:
        """Return the live tensors, which a checkpoint saves and restores in place."""
        states = {parameter: state for optimizer in self.optimizers for parameter, state in optimizer.state.items()}
        optimizer_state = {
            f"{name.removeprefix('model.')}.{key}": value
            for name, parameter in self.objective.modules.named_parameters()
            for key, value in states[parameter].items()
        }
        weights = {name: get_named_tensors(module) for name, module in self.objective.modules.items()}
        return weights | {"optimizer": optimizer_state}

    def build_micro_batch(self, sequences: np.ndarray, first_index: int, masking: MaskingSpec) -> MicroBatch:
        tokens = self.device.copy_to_device(torch.from_numpy(sequences.astype(np.int64)))
        return MicroBatch(tokens, tokens.new_full((), first_index), masking)

    def draw_random_sequences(self, count: int, seed: int = 0) -> np.ndarray:
        shape = count, self.settings.data.row_length
        return np.random.default_rng(seed).integers(self.masking.vocab_size, size=shape)

    def _select_execution(self, backend: str) -> Execution:
        shape = self.micro_batch_size, self.settings.data.row_length
        step = PretrainingStep(type(self.model), self.model.config, *shape, self.settings)
        return select_execution(backend, step, self.runtime)

    def _build_step(self) -> None:
        settings = self.settings
        runtime = self.runtime.with_mode(self.mode)
        self.compiler = runtime.compiler
        self.model.to(self.device.torch_device)
        self.objective = get_objective_class(settings)(self.model, settings, self.mode.backend, runtime)
        self.graphs = CudaGraphRunner(self.device.torch_device, self.mode.use_cuda_graphs, warm_up_each_shape=False)
        self.optimizers = build_optimizers(
            self.objective.modules,
            get_blocks(self.model),
            settings.train,
            self.device.precision,
            capturable=self.mode.use_cuda_graphs,
        )
        self.grad_scaler = self.device.build_grad_scaler()
        adjacent_gradients = [group for backend in self.objective.backends for group in backend.adjacent_gradients]
        self.gradient_buffer = GradientBuffer(self.objective.modules.parameters(), adjacent_gradients)
        # Steps at a rate of 0 allocate the optimizers' state and graph before the micro-batch size is fitted.
        for _ in range(2 if self.graphs.is_enabled else 1):
            self._apply_gradients(learning_rate=0.0)
        for value in self.state_dict()["optimizer"].values():
            value.zero_()

    def _run_on_backend[T](self, function: Callable[..., T], *args: Any) -> T:
        """The kernels are replayed as one CUDA graph per function and micro-batch size."""
        return self.graphs.run(function, *args) if self.mode.backend == "triton" else function(*args)

    def _pad_sequences(self, sequences: np.ndarray) -> np.ndarray:
        """On backend=torch, repeat sequences up to the micro-batch size, so that each block compiles once."""
        shape = self.micro_batch_size, sequences.shape[1]
        return sequences if self.mode.backend == "triton" else np.resize(sequences, shape)

    def _backpropagate(self, micro_batch: MicroBatch, sequence_weights: Tensor) -> Tensor:
        losses = self.objective.compute_losses(micro_batch)
        losses.total.backward(sequence_weights)
        return losses.token.detach()

    def _validate_micro_batch(self, sequences: np.ndarray, first_index: int) -> Tensor:
        micro_batch = self.build_micro_batch(self._pad_sequences(sequences), first_index, self.validation_masking)
        with torch.set_grad_enabled(self.is_compiled):  # without grad mode, each block would compile again
            return self._run_on_backend(self.objective.compute_token_losses, micro_batch)[: len(sequences)].detach()

    def _apply_gradients(self, learning_rate: float) -> None:
        # A CUDA graph would freeze a Python number.
        rate = self.gradient_buffer.gradients.new_full((), learning_rate) if self.graphs.is_enabled else learning_rate
        self.graphs.run(self._run_optimizers, rate)

    def _run_optimizers(self, learning_rate: float | Tensor) -> None:
        for optimizer in self.optimizers:
            set_learning_rate(optimizer, learning_rate)
            optimizer.step()

    def _fit_micro_batch(self) -> None:
        while True:
            try:
                sequences = self.draw_random_sequences(self.micro_batch_size)
                for _ in range(2 if self.graphs.is_enabled else 1):  # compile, then capture
                    self.accumulate_batch(sequences)
                    self._validate_micro_batch(sequences, 0)
                return
            except RuntimeError as error:
                if not should_reduce_batch_size(error):
                    raise
            if self.micro_batch_size == 1:
                raise UserError(f"Out of memory on {self.device.name} with micro_batch=1. Choose a smaller size=.")
            self.micro_batch_size //= 2
            logger.warning("Out of memory: trying micro_batch=%d. The batch size is unchanged.", self.micro_batch_size)
            self.graphs.clear_graphs()
            clear_device_cache(garbage_collection=True)


@dataclass
class PretrainingStep(CheckedStep):
    """`TrainModule`'s step, on random batches of a full micro-batch and a partial one."""

    settings: Settings

    def describe_variant(self) -> object:
        train = self.settings.train
        return get_objective_class(self.settings).__name__, train.mask_rate, bool(train.muon_factor)

    @contextmanager
    def open_step(self, model: LanguageModel, mode: ExecutionMode, runtime: Runtime) -> Iterator[RunningStep]:
        module = TrainModule(model, 0, self.settings, runtime, mode)
        module.objective.remove_discontinuities()
        module.micro_batch_size = self.sequence_count
        partial_size = math.ceil(self.sequence_count / 4)
        if mode == EAGER_MODE:  # it needs the most memory, and the gradient is the same for any split
            module.micro_batch_size = partial_size

        def run_step(index: int, learning_rate: float) -> float:
            module.accumulate_batch(module.draw_random_sequences(self.sequence_count + partial_size, index))
            totals = module.reduce_gradients()
            module.step_optimizers(learning_rate)
            return totals.loss / totals.sequence_count

        with module.graphs:
            module.warm_up()
            yield RunningStep(module.objective.modules, module.optimizers, run_step)


def select_micro_batch_size(settings: Settings, runtime: Runtime) -> int:
    if settings.micro_batch != "auto":
        return int(settings.micro_batch)
    train = settings.train
    is_cuda = runtime.device.is_cuda
    element_count = GPU_MICRO_BATCH_ELEMENTS if is_cuda else CPU_MICRO_BATCH_ELEMENTS
    size = 2 ** int(math.log2(max(element_count / (settings.data.row_length * settings.model.width), 1)))
    # Padding sequences cost their full time on a CPU, so there the micro-batch also fits train.batch_step.
    batch_size = train.batch_size if is_cuda else min(train.batch_step, train.batch_size)
    return min(size, math.ceil(batch_size / runtime.distributed.world_size))


def find_backend_limitation(settings: Settings, runtime: Runtime) -> str | None:
    """Return why the kernels cannot run this pretraining, or None, without allocating the model."""
    with torch.device("meta"):
        config = build_model(settings, settings.model.vocab_size).config
    sequence_count = select_micro_batch_size(settings, runtime)
    return find_unsupported_reason(config, runtime.device, sequence_count, settings.data.row_length)
