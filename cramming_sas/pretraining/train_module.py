"""The model with its optimizers and gradients: forward pass, backward pass and optimizer step."""

import logging
import math
import time
from typing import NamedTuple

import numpy as np
import torch
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size
from torch import Tensor, nn

from ..config.schema import Settings
from ..errors import UserError
from ..kernels.selection import select_backend
from ..kernels.support import find_unsupported_reason
from ..model import LanguageModel
from ..runtime.cuda_graphs import CudaGraphRunner
from ..runtime.optimizers import build_optimizers, set_learning_rate
from ..runtime.setup import Runtime
from .backends import Backend, TorchBackend, TritonBackend
from .checkpoints import StateDicts
from .detection import DetectionModules
from .gradient_buffer import GradientBuffer, StepTotals
from .masking import MaskingSpec
from .models import build_model, get_named_tensors
from .objectives import Objective, ReplacedTokenDetection, TokenPrediction

logger = logging.getLogger(__name__)

# Every run uses the same validation masks, so that losses on one corpus are comparable. No training seed is negative.
VALIDATION_SEED, VALIDATION_MASK_RATE = -1, 0.25
# Tokens per micro-batch times the hidden size: just enough to saturate the device's matmul units.
GPU_MICRO_BATCH_ELEMENTS, CPU_MICRO_BATCH_ELEMENTS = 256 * 128 * 768, 16 * 128 * 768


class SecondsPerSequence(NamedTuple):
    training: float
    validation: float


class TrainModule:
    def __init__(self, model: LanguageModel, mask_token_id: int, settings: Settings, runtime: Runtime) -> None:
        self.settings, self.runtime = settings, runtime
        self.device, self.distributed = runtime.device, runtime.distributed
        self.masking = MaskingSpec(settings.seed, settings.train.mask_rate, mask_token_id, model.config.vocab_size)
        self.micro_batch_size = select_micro_batch_size(settings, runtime)
        backend = select_backend(
            settings.backend, model.config, runtime, self.micro_batch_size, settings.data.row_length
        )
        self.model = model.to(self.device.torch_device)
        use_graphs = runtime.compiler.use_cuda_graphs
        self.graphs = CudaGraphRunner(self.device.torch_device, use_graphs, warm_up_each_shape=False)
        self.trained_modules, self.detection = nn.ModuleList([model]), None
        if settings.train.detection_weight:
            self.detection = DetectionModules(model.config, settings.seed).to(self.device.torch_device)
            self.trained_modules.append(self.detection)
        self.objective = self.build_objective(backend, runtime)
        self.backend = self.objective.backend
        self.optimizers = build_optimizers(
            self.trained_modules, model.encoder.blocks, settings.train, self.device.precision, use_graphs
        )
        self.grad_scaler = self.device.build_grad_scaler()
        adjacent_gradients = [group for each in self.objective.backends for group in each.adjacent_gradients]
        self.gradient_buffer = GradientBuffer(self.trained_modules.parameters(), adjacent_gradients)
        self._is_accumulating = False
        self._allocate_optimizer_state()

    @property
    def is_compiled(self) -> bool:
        """Whether torch.compile is in use. The kernels do not need it."""
        return self.backend.name == "torch" and self.runtime.compiler.is_enabled

    def build_objective(self, backend_name: str, runtime: Runtime) -> Objective:
        def build_backend(model: LanguageModel, graphs: CudaGraphRunner) -> Backend:
            return TritonBackend(model, runtime, graphs) if backend_name == "triton" else TorchBackend(model, runtime)

        backend = build_backend(self.model, self.graphs)
        if self.detection is None:
            return TokenPrediction(backend)
        # A runner identifies a graph by its function's name, so two models cannot share one. The generator's forward
        # and backward passes are still captured, as part of the objective.
        generator = build_backend(self.detection.generator, CudaGraphRunner(self.device.torch_device, is_enabled=False))
        return ReplacedTokenDetection(backend, generator, self.detection.head, self.settings.train.detection_weight)

    def accumulate_gradients(self, sequences: np.ndarray, first_index: int, batch_size: int) -> None:
        """Add the gradient of up to one micro-batch, without synchronizing. `first_index` determines its masks."""
        if not self._is_accumulating:
            for backend in self.objective.backends:
                backend.load_weights()
            self._is_accumulating = True
        scale = self.grad_scaler.scale(torch.full((), 1 / batch_size, device=self.device.torch_device))
        loss = self.backend.run_micro_batch(
            self.objective.compute_loss, sequences, first_index, self.masking, self.micro_batch_size, scale
        )
        self.gradient_buffer.add_loss(loss, len(sequences))

    def reduce_gradients(self, stop_requested: bool = False) -> StepTotals:
        if self._is_accumulating:
            for backend in self.objective.backends:
                backend.finish_gradients()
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
        self.backend.load_weights()
        total = torch.zeros((), device=self.device.torch_device, dtype=torch.float64)
        starts = range(0, len(sequences), self.micro_batch_size)
        for start in starts[self.distributed.rank :: self.distributed.world_size]:
            total += self._validate_micro_batch(sequences[start : start + self.micro_batch_size], start)
        return self.distributed.all_reduce_sum(total).item() / len(sequences)

    def warm_up(self) -> SecondsPerSequence:
        """Compile, halve the micro-batch size until it fits in memory, and time it. The weights do not change."""
        while True:
            try:
                for _ in range(3 if self.graphs.is_enabled else 2):  # compile, capture, time
                    timings = self._time_micro_batch()
                break
            except RuntimeError as error:
                if not should_reduce_batch_size(error):
                    raise
            if self.micro_batch_size == 1:
                raise UserError(f"Out of memory on {self.device.name} with micro_batch=1. Choose a smaller size=.")
            self.micro_batch_size //= 2
            logger.warning("Out of memory: trying micro_batch=%d. The batch size is unchanged.", self.micro_batch_size)
            self.graphs.clear_graphs()
            clear_device_cache(garbage_collection=True)
        # The ranks split the validation set by micro-batch, so they need the same size.
        if self.micro_batch_size > (smallest := min(self.distributed.all_gather_object(self.micro_batch_size))):
            self.micro_batch_size = smallest
            self._time_micro_batch()
        self.zero_grad()
        return self.distributed.broadcast_object(timings)

    def state_dict(self) -> StateDicts:
        """Return the live tensors, which a checkpoint saves and restores in place."""
        states = {p: state for optimizer in self.optimizers for p, state in optimizer.state.items()}
        named = [*self.model.named_parameters()]
        weights = {"model": get_named_tensors(self.model)}
        if self.detection is not None:
            named += self.detection.named_parameters(prefix="detection")
            weights["detection"] = get_named_tensors(self.detection)
        optimizer_state = {f"{name}.{key}": value for name, p in named for key, value in states[p].items()}
        return weights | {"optimizer": optimizer_state}

    def _apply_gradients(self, learning_rate: float) -> None:
        # A CUDA graph would freeze a Python number.
        rate = self.gradient_buffer.gradients.new_full((), learning_rate) if self.graphs.is_enabled else learning_rate
        self.graphs.run(self._run_optimizers, rate)

    def _run_optimizers(self, learning_rate: float | Tensor) -> None:
        for optimizer in self.optimizers:
            set_learning_rate(optimizer, learning_rate)
            optimizer.step()

    def _validate_micro_batch(self, sequences: np.ndarray, first_index: int) -> Tensor:
        masking = self.masking._replace(seed=VALIDATION_SEED, mask_rate=VALIDATION_MASK_RATE)
        compute_loss = TokenPrediction(self.backend).compute_loss
        return self.backend.run_micro_batch(compute_loss, sequences, first_index, masking, self.micro_batch_size, None)

    def _time_micro_batch(self) -> SecondsPerSequence:
        size = self.micro_batch_size
        sequences = np.random.default_rng(0).integers(
            self.masking.vocab_size, size=(size, self.settings.data.row_length)
        )
        start_time = time.monotonic()
        self.accumulate_gradients(sequences, 0, size)
        self.device.synchronize_device()
        training_end_time = time.monotonic()
        self._validate_micro_batch(sequences, 0).item()
        return SecondsPerSequence(
            (training_end_time - start_time) / size, (time.monotonic() - training_end_time) / size
        )

    def _allocate_optimizer_state(self) -> None:
        """Take a step with learning rate 0, so that the state is allocated before the micro-batch size is fitted."""
        for _ in range(2 if self.graphs.is_enabled else 1):  # the second is captured, with its temporary memory
            self._apply_gradients(learning_rate=0.0)
        for value in self.state_dict()["optimizer"].values():
            value.zero_()


def select_micro_batch_size(settings: Settings, runtime: Runtime) -> int:
    train, is_cuda = settings.train, runtime.device.is_cuda
    if settings.micro_batch != "auto":
        return int(settings.micro_batch)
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
