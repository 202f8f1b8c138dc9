"""The GPU tests, each variant's speed, and a short run on both backends with its GLUE scores.

    python benchmarks/gpu_check.py [data.source=TEXT] [glue.source=DIRECTORY]

Without these settings it reads the Pile and GLUE from the Hub. Each command's output is appended to report.txt as it
ends, and a failure does not stop the others. `--dry-run` runs a toy model on a CPU, under Triton's interpreter.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

PARTS = "tests", "speed", "training"
PRETRAINING_VARIANTS = [
    "modernbert",
    "backend=triton",
    "backend=triton block=pre_ln",
    "backend=triton recipe=fast",
    "backend=triton recipe=fast_rtd",
    "backend=torch block=pre_ln",
    "backend=torch",
]
FINETUNING_VARIANTS = ["trainer", "backend=triton", "backend=triton recipe=fast"]
# The default batch of 8,192 would leave a run of this length about 150 steps.
TRAINING = "recipe=fast budget=50Mtok train.batch_size=512 glue.seeds=[0] glue.epochs=3 glue.max_train_rows=4000"
FINETUNING_RATES = 5e-5, 1.5e-4, 4e-4
DRY_RUN = (
    "size=tiny model.layers=1 model.width=32 model.heads=1 model.vocab_size=512 precision=fp32 compile=false "
    "data.row_length=32 data.tokens=100ktok data.sample_bytes=200000 data.validation_rows=2 budget=256tok "
    "train.batch_size=2 train.batch_step=2 glue.tasks=[mrpc] glue.epochs=1 glue.max_train_rows=4 glue.batch_size=2"
)
# The fraction of the time by which each part must have ended, so that none takes the time of the next.
DEADLINES = {"tests": 0.25, "speed": 0.55, "training": 1.0}


class GpuCheck:
    def __init__(self, options):
        self.directory = options.out
        self.settings = [*(DRY_RUN.split() if options.dry_run else ["data.tokens=50Mtok"]), *options.settings]
        self.is_dry_run = options.dry_run
        self.start_time = time.monotonic()
        self.total_seconds = 60 * options.minutes
        self.deadline = self.start_time
        self.failure_count = 0
        self.report_lock = threading.Lock()

    def run_part(self, part, is_last):
        self.deadline = self.start_time + self.total_seconds * (1 if is_last else DEADLINES[part])
        {"tests": self.run_tests, "speed": self.measure_speeds, "training": self.train_models}[part]()

    def run_tests(self):
        """Beside them, prepare the corpus and fill the compilers' caches from shallow models."""
        worker_count = 0 if self.is_dry_run else max(os.cpu_count() // 2, 1)
        selection = ["tests/kernels/test_layout.py"] if self.is_dry_run else ["-m", "gpu"]
        shallow = "model.layers=3", "train.batch_size=256", *self.settings, "--seconds=0"

        def compile_variants():
            self.run_python("-m", "cramming_sas", "prepare", *self.settings)
            variants = PRETRAINING_VARIANTS[:1] if self.is_dry_run else PRETRAINING_VARIANTS
            commands = [["benchmarks/pretraining.py", *shallow, "--variants", each] for each in variants]
            self.map_concurrently(lambda command: self.run_python(*command, is_quiet=True), commands)

        tests = "-m", "pytest", "-q", *selection, f"--numprocesses={worker_count}"
        self.map_concurrently(lambda task: task(), [lambda: self.run_python(*tests), compile_variants])

    def measure_speeds(self):
        duration = ["--seconds=0"] * self.is_dry_run
        self.run_python("benchmarks/pretraining.py", *self.settings, *duration, "--variants", *PRETRAINING_VARIANTS)
        batch_count = "1" if self.is_dry_run else "30"
        self.run_python("benchmarks/finetuning.py", batch_count, *self.settings, "--", *FINETUNING_VARIANTS)

    def train_models(self):
        """The runs share the GPU, so their speeds mean nothing. The second seed shows the noise in the loss."""
        settings = [*TRAINING.split(), *self.settings]
        runs = self.directory / "runs"
        fused = "triton" if self.is_dry_run else "auto"

        def run_pretraining(backend, seed):
            arguments = f"backend={backend}", f"seed={seed}", f"out={runs}/{backend}-seed{seed}"
            return self.run_python("-m", "cramming_sas", "pretrain", *settings, *arguments)

        def run_finetuning(rate):
            arguments = (
                f"backend={fused}",
                f"checkpoint={runs}/{fused}-seed0",
                f"glue.lr={rate}",
                f"out={runs}/lr{rate}",
            )
            self.run_python("-m", "cramming_sas", "finetune", *settings, *arguments)

        def run_pipeline():
            if run_pretraining(fused, 0):
                self.map_concurrently(run_finetuning, FINETUNING_RATES)

        tasks = [run_pipeline, lambda: run_pretraining("torch", 0), lambda: run_pretraining(fused, 1)]
        self.map_concurrently(lambda task: task(), tasks)

    def map_concurrently(self, function, items):
        with ThreadPoolExecutor(1 if self.is_dry_run else len(items)) as pool:
            list(pool.map(function, items))

    def run_python(self, *arguments, is_quiet=False):
        """Return whether the command succeeded. With `is_quiet`, report its output only if it did not."""
        start_time = time.monotonic()
        environment = os.environ | {"PYTHONUNBUFFERED": "1", "TRITON_INTERPRET": str(int(self.is_dry_run))}
        with tempfile.TemporaryFile("w+") as log:
            command = [sys.executable, *arguments]
            process = subprocess.Popen(command, stdout=log, stderr=log, env=environment, start_new_session=True)
            try:
                status = process.wait(max(self.deadline - start_time, 0))
            except subprocess.TimeoutExpired:
                status = "timeout"
                process.send_signal(signal.SIGINT)  # pytest then prints its failures
                with suppress(subprocess.TimeoutExpired):
                    process.wait(5)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
            log.seek(0)
            output = "" if is_quiet and status == 0 else log.read()
        times = f"{time.monotonic() - start_time:.0f} s, at {time.monotonic() - self.start_time:.0f} s"
        text = f"$ python {shlex.join(arguments)}\n{output}Status {status} after {times}\n"
        with self.report_lock, (self.directory / "report.txt").open("a") as report:
            self.failure_count += status != 0
            print(text, flush=True)
            print(text, file=report)
        return status == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", nargs="*", help="for every command")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check", time.strftime("%Y%m%d-%H%M%S")))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--minutes", type=float, default=9, help="the time limit; raise it on a GPU below an H100")
    parser.add_argument("--dry-run", action="store_true")
    options = parser.parse_intermixed_args()
    if not options.dry_run:
        import torch

        if not torch.cuda.is_available():
            return "torch finds no CUDA device. --dry-run runs on a CPU."
    options.out.mkdir(parents=True, exist_ok=True)
    check = GpuCheck(options)
    for part in options.parts:
        check.run_part(part, is_last=part == options.parts[-1])
    return f"{check.failure_count} command(s) failed." if check.failure_count else 0


if __name__ == "__main__":
    sys.exit(main())
