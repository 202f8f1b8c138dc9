"""Choosing how fine-tuning steps run, by checking each task type's real step."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from transformers import PreTrainedModel

from ..config.finetuning_schema import GlueSettings
from ..kernels.selection import Execution, select_execution
from ..model import SasConfig
from ..runtime.setup import ExecutionMode, Runtime
from ..runtime.step_check import SingleProcessContext
from ..runtime.step_comparison import CheckedStep, RunningStep
from .backends import FUSED_LENGTH_MULTIPLE
from .batching import Batch, TokenSequences
from .step import TrainingStep
from .task_types.base import TaskType


@dataclasses.dataclass
class FinetuningStep(CheckedStep):
    """`TrainingStep`, on random tokens with the targets of a real batch."""

    task_type: TaskType
    glue: GlueSettings
    batch: Batch

    @property
    def is_compilable(self) -> bool:
        return isinstance(self.config, SasConfig)

    def describe_variant(self) -> object:
        return self.task_type.name

    @contextmanager
    def open_step(self, model: PreTrainedModel, mode: ExecutionMode, runtime: Runtime) -> Iterator[RunningStep]:
        # The kernels have one variant for short batches, and others for long ones.
        max_lengths = sorted({min(FUSED_LENGTH_MULTIPLE, self.max_length), self.max_length})

        def run_step(index: int, learning_rate: float) -> float:
            losses = [step.run(self.draw_batch(length, index), learning_rate) for length in max_lengths]
            return torch.stack(losses).mean().item()

        with TrainingStep(model, self.task_type, self.glue, runtime.with_mode(mode), mode.backend) as step:
            yield RunningStep(model, [step.optimizer], run_step)

    def draw_batch(self, max_length: int, seed: int) -> Batch:
        """Its shapes depend only on `max_length`, so that a CUDA graph is replayed."""
        generator = np.random.default_rng(seed)
        lengths = generator.permutation(np.geomspace(max_length, 2, len(self.batch.sequences)).round().astype(int))
        input_ids = [generator.integers(self.config.vocab_size, size=length).tolist() for length in lengths]
        sequences = TokenSequences.from_lists({"input_ids": input_ids}, self.batch.sequences.pad_values)
        targets = self.batch.targets
        if self.task_type.has_token_outputs:
            targets = targets[generator.integers(len(targets), size=lengths.sum())]
        return Batch(sequences, targets)


class ExecutionSelector:
    """Selects once for each task type and length. Each rank selects alone, since it has its own jobs."""

    def __init__(self, backend: str, runtime: Runtime) -> None:
        self.backend = backend
        self.runtime = runtime._replace(distributed=SingleProcessContext(runtime.device.torch_device))
        self.executions: dict[tuple[str, int], Execution] = {}

    def select_execution(
        self, model: PreTrainedModel, task_type: TaskType, glue: GlueSettings, batch: Batch, max_length: int
    ) -> Execution:
        """`batch` is one of the task's training batches, and no sequence of the task is longer than `max_length`."""
        if (key := (task_type.name, max_length)) not in self.executions:
            sequence_count = task_type.count_batch_sequences(glue.batch_size)
            step = FinetuningStep(type(model), model.config, sequence_count, max_length, task_type, glue, batch)
            self.executions[key] = select_execution(self.backend, step, self.runtime)
        return self.executions[key]
