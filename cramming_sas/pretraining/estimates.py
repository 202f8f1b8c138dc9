"""A run's speed, steps, memory and disk space, before it starts."""

import copy
import dataclasses
import logging
from typing import NamedTuple

import numpy as np
import torch
from accelerate.utils.memory import clear_device_cache

from ..config.flops import compute_flops_per_token
from ..config.schema import Settings
from ..model import SasConfig
from ..runtime.device import DTYPES
from ..runtime.setup import Runtime, build_runtime
from .detection import DetectionModules
from .models import build_model
from .schedules import compute_batch_size
from .train_module import GPU_MICRO_BATCH_ELEMENTS, TrainModule, select_micro_batch_size

logger = logging.getLogger(__name__)

BYTES_PER_WEIGHT = 4
# The final model, and up to five checkpoints (two latest, two stable, one being written) with Adam's two moments.
RUN_BYTES_PER_WEIGHT = (1 + 5 * 3) * BYTES_PER_WEIGHT
# The weight, its gradient, Adam's two moments, and a 16-bit copy.
STATE_BYTES_PER_WEIGHT = 4 * BYTES_PER_WEIGHT + 2
# Fitted to the peak memory of the torch backend at size=base in bf16 on an H100.
ACTIVATIONS_PER_ELEMENT = 17
SHORT_MEASUREMENT_SECONDS = 0.3
SHORT_MEASUREMENT_REPEATS = 3
CPU_TIMED_LAYERS = 2
CPU_TIMED_TOKENS = 512


class TrainedModel(NamedTuple):
    config: SasConfig
    parameter_count: int


_trained_models: dict[str, list[TrainedModel]] = {}  # a sweep has many runs of each model


def list_trained_models(settings: Settings) -> list[TrainedModel]:
    """Return the model and, with replaced-token detection, the generator. The detection head counts as the latter's."""
    key = repr((settings.model, settings.init, settings.data.row_length, settings.train.detection_weight))
    if key not in _trained_models:
        _trained_models[key] = _build_trained_models(settings)
    return _trained_models[key]


def _build_trained_models(settings: Settings) -> list[TrainedModel]:
    with torch.device("meta"):
        model = build_model(settings, settings.model.vocab_size)
        models = [TrainedModel(model.config, model.num_parameters())]
        if settings.train.detection_weight:
            detection = DetectionModules(model.config, settings.seed)
            parameter_count = sum(parameter.numel() for parameter in detection.parameters())
            models.append(TrainedModel(detection.generator.config, parameter_count))
    return models


def estimate_run_bytes(settings: Settings) -> int:
    return RUN_BYTES_PER_WEIGHT * sum(model.parameter_count for model in list_trained_models(settings))


def estimate_flops_per_token(settings: Settings) -> float:
    parameter_count = list_trained_models(settings)[0].parameter_count
    return compute_flops_per_token(dataclasses.asdict(settings), settings.model.vocab_size, parameter_count)


def measure_tokens_per_second(settings: Settings) -> float:
    """Time the forward and backward passes of all ranks. Optimizer steps and validation only lower the speed."""
    runtime = build_runtime(settings)
    logger.info("Measuring the speed of %s on %s", settings.block, runtime.device.name)
    module = TrainModule(build_model(settings, settings.model.vocab_size), 0, settings, runtime)
    seconds = module.warm_up().training
    # Another process can stall a short measurement, and a speed that is too low would make the run repeat its data.
    if seconds * module.micro_batch_size < SHORT_MEASUREMENT_SECONDS:
        for _ in range(SHORT_MEASUREMENT_REPEATS):
            seconds = min(seconds, module.warm_up().training)
    del module
    clear_device_cache(garbage_collection=True)
    return runtime.distributed.world_size * settings.data.row_length / seconds


def estimate_speeds(runs: list[Settings], max_tokens_per_second: float | None) -> list[float]:
    """Return each run's tokens/s, scaled by its FLOPs from the given speed or from one measured for each size."""
    flops = list(map(estimate_flops_per_token, runs))
    if max_tokens_per_second is not None:
        return [max_tokens_per_second * (min(flops) / each) for each in flops]
    keys = [(s.model.width, s.model.layers, s.data.row_length, s.backend, s.precision) for s in runs]
    flop_rates = {key: _measure_flop_rate(runs[keys.index(key)]) for key in dict.fromkeys(keys)}
    return [flop_rates[key] / each for key, each in zip(keys, flops, strict=True)]


def _measure_flop_rate(settings: Settings) -> float:
    """On a CPU, where compiling the whole model takes minutes, time a few eager layers."""
    timed = copy.copy(settings)
    runtime = build_runtime(settings)
    if not runtime.device.is_cuda:
        timed.compile = "false"
        max_sequences = max(CPU_TIMED_TOKENS // settings.data.row_length, 1)
        timed.micro_batch = str(min(select_micro_batch_size(settings, runtime), max_sequences))
        if not settings.init:
            timed.model.layers = min(settings.model.layers, CPU_TIMED_LAYERS)
    return measure_tokens_per_second(timed) * estimate_flops_per_token(timed)


def estimate_step_count(settings: Settings, tokens: float) -> int:
    batch_sizes = np.array([compute_batch_size(p, settings.train) for p in (np.arange(10_000) + 0.5) / 10_000])
    return round(tokens / settings.data.row_length * (1 / batch_sizes).mean())


def estimate_memory_bytes(settings: Settings, runtime: Runtime | None) -> int:
    """Without a `runtime`, estimate for one GPU that has bf16."""
    if runtime:
        token_count = select_micro_batch_size(settings, runtime) * settings.data.row_length
    else:
        max_tokens = GPU_MICRO_BATCH_ELEMENTS // settings.model.width
        token_count = min(max_tokens, settings.train.batch_size * settings.data.row_length)
    element_bytes = DTYPES[runtime.device.precision if runtime else "bf16"].itemsize
    bytes_per_feature = ACTIVATIONS_PER_ELEMENT * token_count * element_bytes
    return sum(
        parameter_count * STATE_BYTES_PER_WEIGHT + bytes_per_feature * config.num_hidden_layers * config.hidden_size
        for config, parameter_count in list_trained_models(settings)
    )
