"""The `bench` command: each block's training throughput on this machine, on random tokens."""

import dataclasses
import json
import logging
import math
import statistics
from dataclasses import dataclass

import torch

from ..config.loading import parse_overrides, resolve_settings
from ..config.resolution import collect_explicit_values
from ..config.schema import Settings
from ..config.units import SECONDS_PER_UNIT, format_count
from ..console import format_text_table
from ..errors import UserError
from ..pretraining.models import build_model
from ..pretraining.objectives import get_objective_class
from ..pretraining.train_module import TrainModule, find_backend_limitation
from ..runtime.device import DTYPES
from ..runtime.profiling import MatmulBenchmark, count_flops, measure_peak_allocation, time_interleaved
from ..runtime.setup import EAGER_MODE, ExecutionMode, Runtime, build_runtime

logger = logging.getLogger(__name__)

BASELINE_BLOCK = "pre_ln"
TIMED_MICRO_BATCHES = 4
MIN_ROUNDS = 3
MIN_SECONDS = 8.0


# The field names of these two classes are the keys of `--format json`.
@dataclass
class BlockSpeed:
    block: str
    tokens_per_second: float
    relative_to_pre_ln: float
    flops_per_token: float
    matmul_flops_per_second: float
    share_of_matmul_rate: float
    peak_memory_bytes: int
    tokens_per_day: float
    micro_batch: int


@dataclass
class BenchResult:
    size: str
    device: str
    precision: str
    backend: str
    compiled: bool
    blocks: list[BlockSpeed]

    def render(self, format: str = "terminal") -> str:
        if format == "json":
            return json.dumps(dataclasses.asdict(self), indent=2)
        table = [["Block", "Tokens/s", "Of matmul rate", "Peak memory", "Against Pre-LN", "Tokens in 24 h"]]
        for b in self.blocks:
            usage = [f"{b.share_of_matmul_rate:.0%}", f"{b.peak_memory_bytes / 1e9:.2f} GB"]
            speed = [f"{b.relative_to_pre_ln:.2f}", format_count(b.tokens_per_day)]
            table.append([b.block, f"{b.tokens_per_second:,.0f}", *usage, *speed])
        rate = statistics.median(b.matmul_flops_per_second for b in self.blocks) / 1e12
        mode = f"{self.precision}, {ExecutionMode(self.backend, self.compiled)}"
        return f"size={self.size} on {self.device}, {mode}; matmul rate {rate:.2f} TFLOP/s\n{format_text_table(table)}"


class StepBenchmark:
    """One block's training step, timed in two parts: a few micro-batches, and the optimizer step."""

    def __init__(self, settings: Settings, runtime: Runtime) -> None:
        logger.info("Warming up %s", settings.block)
        self.module = module = TrainModule(build_model(settings, settings.model.vocab_size), 0, settings, runtime)
        module.warm_up()
        count = min(TIMED_MICRO_BATCHES, math.ceil(settings.train.batch_size / module.micro_batch_size))
        self.sequences = module.draw_random_sequences(count * module.micro_batch_size)

    def accumulate_gradients(self) -> None:
        self.module.accumulate_batch(self.sequences)

    def step_optimizers(self) -> None:
        self.module.reduce_gradients()
        self.module.step_optimizers(learning_rate=1e-6)

    def compute_tokens_per_second(self, accumulation_seconds: float, optimizer_seconds: float) -> float:
        """Amortize one optimizer step over a full batch, which may take too long to time directly."""
        batch_tokens = self.module.settings.train.batch_size * self.sequences.shape[1]
        return 1 / (accumulation_seconds / self.sequences.size + optimizer_seconds / batch_tokens)

    def measure_peak_memory(self) -> int:
        """Return the bytes of the weights, gradients and optimizer state, plus the peak of one micro-batch."""
        module = self.module
        sequences = self.sequences[: module.micro_batch_size]
        module.graphs.is_enabled = False  # a replay allocates nothing
        peak = measure_peak_allocation(lambda: module.accumulate_batch(sequences), module.device)
        module.graphs.is_enabled = module.mode.use_cuda_graphs
        module.zero_grad()
        parameters = list(module.objective.modules.parameters())
        persistent = [*parameters, *parameters, *module.state_dict()["optimizer"].values()]
        cast_bytes = sum(map(torch.numel, parameters)) * DTYPES[module.device.precision].itemsize
        return sum(tensor.nbytes for tensor in persistent) + peak + cast_bytes * (module.mode.backend == "triton")


def count_flops_per_token(module: TrainModule) -> float:
    """Count the matmuls that the torch backend executes, so skipped positions contribute nothing."""
    settings = module.settings
    objective = get_objective_class(settings)(module.model, settings, "torch", module.runtime.with_mode(EAGER_MODE))
    micro_batch = module.build_micro_batch(module.draw_random_sequences(1), 0, module.masking)
    flops = count_flops(lambda: objective.compute_losses(micro_batch).total.sum().backward())
    module.zero_grad()
    return flops / settings.data.row_length


def bench(*arguments: str) -> BenchResult:
    """Time each of `blocks`, interleaved with Pre-LN. It takes `key=value` arguments, as `compare` does."""
    overrides = collect_explicit_values(parse_overrides(arguments), reduce_stored=True)
    common = resolve_settings(overrides)
    runtime = build_runtime(common)
    if runtime.distributed.world_size > 1:
        raise UserError("bench measures one device. Run it without torchrun.")
    blocks = [overrides["block"]] if "block" in overrides else common.blocks
    # Speeds compare only within one backend, so one block that the kernels do not cover puts all on torch.
    for block in blocks if common.backend == "auto" else []:
        if reason := find_backend_limitation(resolve_settings(overrides | {"block": block}), runtime):
            logger.info("Using backend=torch, because %s.", reason)
            overrides["backend"] = "torch"
            break
    matmuls = MatmulBenchmark(runtime.device)
    baseline = StepBenchmark(resolve_settings(overrides | {"block": BASELINE_BLOCK}), runtime)
    backend = overrides["backend"] = baseline.module.mode.backend

    def measure_block(block: str) -> BlockSpeed:
        settings = resolve_settings(overrides | {"block": block})
        step = baseline if block == BASELINE_BLOCK else StepBenchmark(settings, runtime)
        parts = [part for s in dict.fromkeys([baseline, step]) for part in (s.accumulate_gradients, s.step_optimizers)]
        matmul_seconds, *seconds = time_interleaved([matmuls, *parts], runtime.device, MIN_ROUNDS, MIN_SECONDS)
        speed = step.compute_tokens_per_second(*seconds[-2:])
        matmul_rate = matmuls.flops / matmul_seconds
        flops = count_flops_per_token(step.module)
        return BlockSpeed(
            block=block,
            tokens_per_second=speed,
            relative_to_pre_ln=speed / baseline.compute_tokens_per_second(*seconds[:2]),
            flops_per_token=flops,
            matmul_flops_per_second=matmul_rate,
            share_of_matmul_rate=speed * flops / matmul_rate,
            peak_memory_bytes=step.measure_peak_memory(),
            tokens_per_day=speed * SECONDS_PER_UNIT["d"],
            micro_batch=step.module.micro_batch_size,
        )

    device = runtime.device
    speeds = list(map(measure_block, blocks))
    return BenchResult(common.size, device.name, device.precision, backend, baseline.module.is_compiled, speeds)
