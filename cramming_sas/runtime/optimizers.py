"""Fused AdamW with weight decay on matrices only, and optionally Muon for the blocks' matrices."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from ..config.finetuning_schema import GlueSettings
from ..config.schema import TrainSettings
from .muon import Muon


def build_adamw(
    model: nn.Module, settings: TrainSettings | GlueSettings, exclude: Collection[Tensor] = (), capturable: bool = False
) -> torch.optim.AdamW:
    matrices = set(list_matrices(model))
    excluded = set(exclude)
    parameters = [p for p in model.parameters() if p not in excluded]
    groups = [
        {"params": [p for p in parameters if p in matrices], "weight_decay": settings.weight_decay},
        {"params": [p for p in parameters if p not in matrices], "weight_decay": 0.0},
    ]
    beta1, beta2 = settings.betas
    return torch.optim.AdamW(groups, settings.lr, (beta1, beta2), settings.eps, fused=True, capturable=capturable)


def build_optimizers(
    model: nn.Module, blocks: nn.Module, train: TrainSettings, precision: str, capturable: bool
) -> list[torch.optim.Optimizer]:
    if not train.muon_factor:
        return [build_adamw(model, train, capturable=capturable)]
    # Muon's learning rate is `factor` times AdamW's. Dividing its weight decay keeps the decay per step equal.
    matrices = list_matrices(blocks)
    factor = train.muon_factor
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    muon = Muon(matrices, train.weight_decay / factor, train.muon_iterations, dtype, lr_factor=factor)
    return [build_adamw(model, train, matrices, capturable), muon]


def set_learning_rate(optimizer: torch.optim.Optimizer, learning_rate: float | Tensor) -> None:
    for group in optimizer.param_groups:
        group["lr"] = learning_rate * group.get("lr_factor", 1)


def list_matrices(model: nn.Module) -> list[Tensor]:
    """A tied weight appears once."""
    layers = (module for module in model.modules() if isinstance(module, nn.Linear | nn.Embedding))
    return list(dict.fromkeys(layer.weight for layer in layers))
