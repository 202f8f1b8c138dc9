"""Running a `StepComparison` in a subprocess, and caching a pass.

An illegal memory access makes its process's CUDA context unusable, and a kernel can hang.
"""

import functools
import hashlib
import json
import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch

from ..errors import summarize_error
from ..storage.files import compute_fingerprint, get_cache_directory, write_text_atomically
from .compilation import Compiler
from .custom_code import load_custom_block
from .device import DeviceContext
from .distributed import DistributedContext
from .setup import ExecutionMode, Runtime
from .step_comparison import CheckedStep, ComparisonResult, StepComparison

logger = logging.getLogger(__name__)

TIMEOUT_SECONDS = 900  # compilation takes minutes on a slow host
REQUEST_FILE = "request.pickle"
STARTED_FILE = "started"  # exists once the subprocess has run the reference
RESULT_FILE = "result.json"
LOG_FILE = "log.txt"

# Failures are remembered only by this process, since their cause may be temporary.
_failures: dict[Path, ComparisonResult] = {}


class SingleProcessContext(DistributedContext):
    """Each rank checks its own GPU, without the others."""

    def __init__(self, device: torch.device) -> None:
        self.torch_device = device
        self.rank = 0
        self.world_size = 1
        self.is_main_process = True


class CheckRequest(NamedTuple):
    step: CheckedStep
    mode: ExecutionMode
    device: torch.device
    precision: str

    def build_comparison(self) -> StepComparison:
        device = DeviceContext(self.device, self.precision)
        # With compile=true a failed compilation is an error, and not a silent fallback.
        runtime = Runtime(device, SingleProcessContext(self.device), Compiler("true", self.device))
        return StepComparison(self.step, runtime)

    def compare_steps(self, comparison: StepComparison) -> ComparisonResult:
        try:
            return comparison.compare_mode(self.mode)
        except Exception as error:  # a missing C compiler, ptxas, the driver and torch each raise their own types
            return ComparisonResult(summarize_error(error))


def check_step(step: CheckedStep, mode: ExecutionMode, device: DeviceContext) -> ComparisonResult:
    request = CheckRequest(step, mode, device.torch_device, device.precision)
    path = get_cache_directory() / "step-checks" / _compute_cache_key(request)
    with suppress(OSError, ValueError):
        return ComparisonResult(None, float(path.read_text()))
    if path in _failures:
        return _failures[path]
    logger.info("Checking %s against eager torch on %s. A pass is cached.", mode, device.name)
    result = _run_subprocess(request) or request.compare_steps(request.build_comparison())
    if result.error:
        _failures[path] = result
    else:
        with suppress(OSError):  # the cache may be read-only
            write_text_atomically(path, str(result.speedup))
    return result


def _compute_cache_key(request: CheckRequest) -> str:
    step = request.step
    gpu = torch.cuda.get_device_name(request.device) if request.device.type == "cuda" else None
    # The labels and token ids select no code.
    config = {key: value for key, value in step.config.to_dict().items() if not key.endswith(("label", "id", "path"))}
    shape = step.model_class.__name__, config, step.sequence_count, step.max_length
    return compute_fingerprint(
        [
            gpu,
            _describe_software(),
            request.mode,
            request.precision,
            type(step).__name__,
            shape,
            step.describe_variant(),
        ]
    )


@functools.cache
def _describe_software() -> list[str | None]:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    versions = [each.version for name in ("triton", "transformers") for each in metadata.distributions(name=name)]
    driver_path = Path("/sys/module/nvidia/version")
    driver = driver_path.read_text() if driver_path.exists() else None
    return [digest.hexdigest(), torch.__version__, torch.version.cuda, *versions, driver]


def _run_subprocess(request: CheckRequest) -> ComparisonResult | None:
    """Return None if it cannot even run the reference, as on a GPU in exclusive-process mode."""
    with tempfile.TemporaryDirectory() as name, Path(name, LOG_FILE).open("w+", errors="replace") as log:
        directory = Path(name)
        (directory / REQUEST_FILE).write_bytes(pickle.dumps(request))
        # Not multiprocessing, which would run the user's script again.
        process = subprocess.Popen(
            [sys.executable, "-m", __name__, name],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            status = process.wait(TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            return ComparisonResult(f"its steps did not finish in {TIMEOUT_SECONDS} s")
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with any compiler processes
            process.wait()
        if (directory / RESULT_FILE).exists():
            return ComparisonResult(*json.loads((directory / RESULT_FILE).read_text()))
        log.seek(0)
        cause = signal.strsignal(-status) if status < 0 else log.read().strip().rpartition("\n")[2]
        if (directory / STARTED_FILE).exists():
            return ComparisonResult(f"its process crashed: {cause or f'exit status {status}'}")
        logger.info("Checking in this process, because a subprocess cannot run the reference: %s", cause)
        return None


def main(directory: Path) -> None:
    request = pickle.loads((directory / REQUEST_FILE).read_bytes())
    if request.device.type == "cuda":
        torch.cuda.set_device(request.device)
    if getattr(request.step.config, "block_code", None):
        load_custom_block(request.step.config, trust_remote_code=True)  # the parent process has already run it
    comparison = request.build_comparison()
    (directory / STARTED_FILE).touch()
    write_text_atomically(directory / RESULT_FILE, json.dumps(request.compare_steps(comparison)))
    os._exit(0)  # shutting down a broken CUDA context can hang


if __name__ == "__main__":
    main(Path(sys.argv[1]))
