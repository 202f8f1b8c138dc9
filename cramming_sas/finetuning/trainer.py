"""Training one classifier on one task with one seed, and predicting with it."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..config.finetuning_schema import GlueSettings
from ..console import ProgressCallback
from ..errors import UserError
from ..model import SasForSequenceClassification
from ..runtime.cuda_graphs import CudaGraphRunner
from ..runtime.device import DeviceContext
from ..runtime.optimizers import build_adamw, set_learning_rate
from ..runtime.setup import Runtime
from ..tasks.glue import GLUE_TASKS
from ..tasks.task import Task
from .backends import BACKENDS, ModelInputs, build_model_inputs
from .batching import TokenizedSplit

LOSS_CHECK_INTERVAL = 20  # in steps; reading the loss synchronizes the device
PREDICTION_BATCH_SIZE = 64


def compute_learning_rate(step: int, total_steps: int, glue: GlueSettings) -> float:
    """Linear warmup, then cosine decay to zero."""
    warmup_steps = math.ceil(glue.warmup * total_steps)
    if step < warmup_steps:
        return glue.lr * step / warmup_steps
    return glue.lr * (1 + math.cos(math.pi * (step - warmup_steps) / (total_steps - warmup_steps))) / 2


def train_classifier(
    model: PreTrainedModel,
    task: Task,
    split: TokenizedSplit,
    glue: GlueSettings,
    seed: int,
    runtime: Runtime,
    backend_name: str,
    report_progress: ProgressCallback,
) -> bool:
    """Train `model` in place. Return False if its loss became non-finite."""
    device, backend = runtime.device, BACKENDS[backend_name](model, runtime)
    # Other models may synchronize in `forward`.
    use_cuda_graphs = isinstance(model, SasForSequenceClassification) and runtime.compiler.use_cuda_graphs
    optimizer, grad_scaler = build_adamw(model, glue, capturable=use_cuda_graphs), device.build_grad_scaler()
    labels = torch.tensor(_get_label_ids(model, task))[split.labels] if task.labels else split.labels

    def train_step(learning_rate: Tensor, *micro_batches: ModelInputs) -> Tensor:
        loss = backend.compute_gradients(grad_scaler, *micro_batches)
        set_learning_rate(optimizer, learning_rate)
        grad_scaler.step(optimizer)
        grad_scaler.update()
        return loss

    total_steps = glue.epochs * math.ceil(len(split) / glue.batch_size)
    losses = []
    model.train()
    with backend.compile_model(), CudaGraphRunner(device.torch_device, use_cuda_graphs) as graphs:
        for step, indices in enumerate(split.sample_batches(glue.batch_size, glue.epochs, seed)):
            learning_rate = device.copy_to_device(torch.tensor(compute_learning_rate(step, total_steps, glue)))
            losses.append(graphs.run(train_step, learning_rate, *backend.build_inputs(split, indices, labels)))
            if len(losses) == LOSS_CHECK_INTERVAL:
                recent_losses, losses = torch.stack(losses), []
                if not recent_losses.isfinite().any():
                    return False
                report_progress((step + 1) / total_steps, f"loss {recent_losses.nanmean():.3f}")
    return True


@contextmanager
def standardize_targets(model: PreTrainedModel, task: Task, split: TokenizedSplit) -> Iterator[TokenizedSplit]:
    """Yield a user's regression targets with zero mean and unit variance, then fold the inverse into the output layer.

    A target in the thousands is otherwise out of the optimizer's reach. GLUE's protocol leaves STS-B unscaled.
    """
    if task.labels or task.name in GLUE_TASKS:
        yield split
        return
    mean, scale = split.labels.double().mean().item(), split.labels.double().std(correction=0).item() or 1.0
    scaled_split = copy.copy(split)
    scaled_split.labels = ((split.labels.double() - mean) / scale).float()
    *_, layer = (module for module in model.modules() if isinstance(module, nn.Linear) and module.out_features == 1)
    if layer.bias is None:
        raise UserError(f"{type(model).__name__} has no output bias, which a regression task requires.")
    yield scaled_split
    with torch.no_grad():
        layer.weight.mul_(scale)
        layer.bias.mul_(scale).add_(mean)


@torch.no_grad()
def compute_logits(
    model: PreTrainedModel,
    split: TokenizedSplit,
    device: DeviceContext,
    report_count: Callable[[int], None] = lambda count: None,
) -> Tensor:
    """Return the logits in file order. `report_count` receives the number of examples done."""
    model.eval()
    batches, outputs, count = split.batch_by_length(PREDICTION_BATCH_SIZE), [], 0
    # Uncompiled, because one pass over a dev set is cheaper than compiling a second variant of each block.
    with device.autocast():
        for indices in batches:
            outputs.append(model(**build_model_inputs(model, split, indices, device)).logits)
            report_count(count := count + len(indices))
    return torch.cat(outputs).float().cpu()[np.concatenate(batches).argsort()]


def predict_labels(
    model: PreTrainedModel, task: Task, split: TokenizedSplit, device: DeviceContext
) -> list[float] | None:
    """Return indices into `task.labels`, or regression values, in file order. Return None if a logit is not finite."""
    logits = compute_logits(model, split, device)
    if not logits.isfinite().all():
        return None
    return (logits[:, _get_label_ids(model, task)].argmax(1) if task.labels else logits[:, 0]).tolist()


def _get_label_ids(model: PreTrainedModel, task: Task) -> list[int]:
    return [model.config.label2id[name] for name in task.labels]
