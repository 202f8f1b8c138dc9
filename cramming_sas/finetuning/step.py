"""One optimizer step of fine-tuning."""

from contextlib import ExitStack
from typing import Any, Self

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..config.finetuning_schema import GlueSettings
from ..model.encoder import SasPreTrainedModel
from ..runtime.cuda_graphs import CudaGraphRunner
from ..runtime.optimizers import build_adamw, set_learning_rate
from ..runtime.setup import Runtime
from .backends import BACKENDS
from .batching import Batch
from .task_types.base import TaskType


class TrainingStep:
    """Owns the backend, the optimizer, the loss scaler and the CUDA graphs. Steps run inside its `with` block."""

    def __init__(
        self, model: PreTrainedModel, task_type: TaskType, glue: GlueSettings, runtime: Runtime, backend_name: str
    ) -> None:
        self.model = model
        self.device = runtime.device
        self.backend = BACKENDS[backend_name](model, task_type, runtime)
        # Other models may synchronize in `forward`.
        use_cuda_graphs = isinstance(model, SasPreTrainedModel) and runtime.compiler.use_cuda_graphs
        self.optimizer = build_adamw(model, glue, capturable=use_cuda_graphs)
        self.grad_scaler = self.device.build_grad_scaler()
        self.graphs = CudaGraphRunner(self.device.torch_device, use_cuda_graphs)
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        self.model.train()
        self._exit_stack.enter_context(self.backend.compile_model())
        self._exit_stack.enter_context(self.graphs)
        return self

    def __exit__(self, *error: Any) -> None:
        self._exit_stack.__exit__(*error)

    def run(self, batch: Batch, learning_rate: float) -> Tensor:
        """Update the model, and return the loss on the device, without synchronizing."""
        rate = self.device.copy_to_device(torch.tensor(learning_rate))
        return self.graphs.run(self._update_weights, rate, self.backend.build_inputs(batch))

    def _update_weights(self, learning_rate: Tensor, inputs: Any) -> Tensor:
        loss = self.backend.compute_gradients(self.grad_scaler, inputs)
        set_learning_rate(self.optimizer, learning_rate)
        self.grad_scaler.step(self.optimizer)
        self.grad_scaler.update()
        return loss
