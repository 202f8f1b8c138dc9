"""Whole pretraining steps on a real corpus, against those of ModernBERT in the same shape.

Each variant is `modernbert`, further settings, or both. Ratios are against the first. On a CPU the variants are
interleaved. On a GPU each is timed alone, profiled, and freed before the next.

    python benchmarks/pretraining.py data.source=TEXT --variants modernbert block=pre_ln 'block=sas_p backend=triton'
"""

import argparse
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch
from modernbert import build_modernbert_config
from transformers import ModernBertForMaskedLM

from cramming_sas import load_settings, prepare
from cramming_sas.commands.bench import count_flops_per_token
from cramming_sas.corpus.loading.sampler import CurriculumSampler
from cramming_sas.pretraining.masking import mask_tokens
from cramming_sas.pretraining.metrics import MetricsLogger
from cramming_sas.pretraining.models import build_model
from cramming_sas.pretraining.train_module import TrainModule, select_micro_batch_size
from cramming_sas.pretraining.trainer import Trainer
from cramming_sas.runtime.optimizers import build_adamw
from cramming_sas.runtime.profiling import MatmulBenchmark, count_flops, time_interleaved
from cramming_sas.runtime.setup import ExecutionMode, build_runtime
from cramming_sas.storage.run_directory import RunDirectory

FULL_BATCH = "train.batch_full_at=0", "budget=1Ttok", "data.tokens=20Mtok"
MIN_ROUNDS = 2
LISTED_KERNEL_COUNT = 30
GPU_SEQUENCES_PER_CALL = 4096


def build_trainer(settings, corpus, runtime):
    """Its mode is not checked, so that a failure cannot silently change what is timed."""
    backend = "triton" if settings.backend == "triton" else "torch"
    mode = ExecutionMode(backend, backend == "torch" and settings.compile != "false", runtime.compiler.use_cuda_graphs)
    with runtime.device.torch_device:
        model = build_model(settings, corpus.vocab_size)
    module = TrainModule(model, corpus.special_ids["mask"], settings, runtime, mode)
    return Trainer(module, corpus, MetricsLogger(RunDirectory(Path(tempfile.gettempdir()))), module.warm_up())


def build_our_step(settings, corpus, runtime):
    """Return the trainer's own step, which loads and masks its batch, and its FLOPs per token."""
    trainer = build_trainer(settings, corpus, runtime)
    return lambda: trainer.train_step(lambda: False), count_flops_per_token(trainer.train_module)


def build_modernbert_step(settings, corpus, runtime):
    """Its batch is loaded and masked in advance, and it computes logits at the masked positions only."""
    device = runtime.device
    sampler = CurriculumSampler(corpus, seed=0)
    config = build_modernbert_config(settings, runtime, corpus.vocab_size)
    with device.torch_device:
        model = ModernBertForMaskedLM(config).train()
    runtime.compiler.compile_layers(model.model.layers)
    optimizer = build_adamw(model, settings.train)
    grad_scaler = device.build_grad_scaler()
    indices = sampler.sample_batch_indices(sampler.get_initial_cursors(), settings.train.batch_size, 0, 0)
    sequences = torch.from_numpy(sampler.read_sequences(indices, slice(None))).long().to(device.torch_device)
    micro_batches = [
        mask_tokens(part, 0, 0, 0.25, corpus.special_ids["mask"], corpus.vocab_size)
        for part in sequences.split(select_micro_batch_size(settings, runtime))
    ]

    @runtime.compiler.compile
    def compute_head_loss(hidden, targets):
        return torch.nn.functional.cross_entropy(model.decoder(model.head(hidden)).float(), targets)

    def compute_loss(input_ids, output_positions, targets):
        with device.autocast():
            hidden = model.model(input_ids).last_hidden_state.take_along_dim(output_positions[..., None], 1)
            return compute_head_loss(hidden.flatten(0, 1), targets.flatten())

    def train_step():
        for micro_batch in micro_batches:
            grad_scaler.scale(compute_loss(*micro_batch) / len(micro_batches)).backward()
        grad_scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), settings.train.clip)
        grad_scaler.step(optimizer)
        grad_scaler.update()
        optimizer.zero_grad()

    flops = count_flops(lambda: compute_loss(*(values[:1] for values in micro_batches[0])).backward())
    return train_step, flops / corpus.sequence_length


class Variant:
    def __init__(self, name, common_arguments, corpus):
        is_peer = name.startswith("modernbert")
        settings = load_settings(*common_arguments, *name.split()[is_peer:])
        runtime = build_runtime(settings)
        start_time = time.monotonic()
        self.name = name
        self.step, self.flops_per_token = (build_modernbert_step if is_peer else build_our_step)(
            settings, corpus, runtime
        )
        # Small batches take several steps per call, so that the host's work overlaps the device's as it does in a run.
        self.step_count = max(GPU_SEQUENCES_PER_CALL // settings.train.batch_size, 1) if runtime.device.is_cuda else 1
        self.token_count = self.step_count * settings.train.batch_size * corpus.sequence_length
        for _ in range(2 if runtime.device.is_cuda else 1):  # the second step captures the remaining CUDA graphs
            self.step()
        print(f"Warmed up {name} in {time.monotonic() - start_time:.0f} s", file=sys.stderr, flush=True)

    def __call__(self):
        for _ in range(self.step_count):
            self.step()


def format_kernel_times(variant):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        variant.step()
        torch.cuda.synchronize()
    events = sorted(profile.key_averages(), key=lambda event: -event.device_time_total)
    total = sum(event.device_time_total for event in events)
    lines = [f"{total / 1e3:12.2f} ms in the kernels of one step"]
    for event in events[:LISTED_KERNEL_COUNT]:
        microseconds = event.device_time_total
        lines.append(f"{microseconds / 1e3:12.2f} ms {microseconds / total:6.1%} {event.count:5} × {event.key[:110]}")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--variants", nargs="+", required=True)
    parser.add_argument("--seconds", type=float, help="of timing; default: 20 on a CPU, and 3 per variant on a GPU")
    options = parser.parse_intermixed_args()
    common_arguments = [*FULL_BATCH, *options.settings]
    settings = load_settings(*common_arguments)
    corpus = prepare(settings)
    device = build_runtime(settings).device
    min_seconds = (3 if device.is_cuda else 20) if options.seconds is None else options.seconds
    speeds = []

    def measure_variants(names):
        variants = [Variant(name, common_arguments, corpus) for name in names]
        seconds = time_interleaved(variants, device, MIN_ROUNDS, min_seconds)
        for variant, call_seconds in zip(variants, seconds, strict=True):
            speeds.append(speed := variant.token_count / call_seconds)
            flops = variant.flops_per_token
            usage = f"{flops / 1e6:6.1f} MFLOP per token, {speed * flops / matmul_rate:4.0%} of the matmul rate"
            memory = f", {device.get_peak_memory_bytes() / 1e9:4.1f} GB" if device.is_cuda else ""
            print(f"{speed:10,.0f} tokens/s {speed / speeds[0]:5.2f} × {usage}{memory}  {variant.name}", flush=True)
            if device.is_cuda:
                print(format_kernel_times(variant), flush=True)

    matmuls = MatmulBenchmark(device)
    matmul_rate = matmuls.flops / time_interleaved([matmuls], device, MIN_ROUNDS, min_seconds / 5)[0]
    del matmuls
    print(f"size={settings.size} on {device.name}, {device.precision}; matmul rate {matmul_rate / 1e12:.3f} TFLOP/s")
    failure_count = 0
    for names in [[name] for name in options.variants] if device.is_cuda else [options.variants]:
        try:
            measure_variants(names)
        except Exception:  # the other variants can still be measured
            traceback.print_exc()
            failure_count += 1
    return failure_count


if __name__ == "__main__":
    sys.exit(main())
