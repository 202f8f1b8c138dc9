"""Training one model on one task with one seed."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from ..config.finetuning_schema import GlueSettings
from ..console import ProgressCallback
from ..runtime.setup import Runtime
from .batching import TokenizedSplit
from .step import TrainingStep
from .task_types.base import TaskType

LOSS_CHECK_INTERVAL = 20  # in steps; reading the loss synchronizes the device


def compute_learning_rate(step: int, total_steps: int, glue: GlueSettings) -> float:
    """Linear warmup, then cosine decay to zero."""
    warmup_steps = math.ceil(glue.warmup * total_steps)
    if step < warmup_steps:
        return glue.lr * step / warmup_steps
    return glue.lr * (1 + math.cos(math.pi * (step - warmup_steps) / (total_steps - warmup_steps))) / 2


def train_model(
    model: PreTrainedModel,
    task_type: TaskType,
    split: TokenizedSplit,
    glue: GlueSettings,
    seed: int,
    runtime: Runtime,
    backend_name: str,
    report_progress: ProgressCallback,
) -> bool:
    """Train `model` in place, on a `split` from `prepare_training`. Return False if its loss became non-finite."""

    def sample_batches() -> Iterator[Any]:
        generator = np.random.default_rng(seed)
        for _ in range(glue.epochs):
            yield from task_type.sample_batches(split, glue.batch_size, generator)

    total_steps = sum(1 for _ in sample_batches())
    losses = []
    with TrainingStep(model, task_type, glue, runtime, backend_name) as training_step:
        for step, indices in enumerate(sample_batches()):
            batch = task_type.build_batch(split, indices)
            losses.append(training_step.run(batch, compute_learning_rate(step, total_steps, glue)))
            if len(losses) == LOSS_CHECK_INTERVAL:
                recent_losses = torch.stack(losses)
                losses.clear()
                if not recent_losses.isfinite().any():
                    return False
                report_progress((step + 1) / total_steps, f"loss {recent_losses.nanmean():.3f}")
    return True
