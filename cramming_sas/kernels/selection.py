"""Resolving the `backend` and `compile` settings to an execution mode that works on this device."""

import logging
from typing import NamedTuple

from ..errors import UserError
from ..runtime.setup import EAGER_MODE, ExecutionMode, Runtime
from ..runtime.step_check import check_step
from ..runtime.step_comparison import CheckedStep, ComparisonResult
from .support import find_unsupported_reason

logger = logging.getLogger(__name__)

# Compiling is slow, so compiled torch is timed only if the kernels beat eager torch by less than this.
MAX_COMPILER_SPEEDUP = 2.0


class Execution(NamedTuple):
    mode: ExecutionMode
    fallback_cause: str | None = None  # how a preferred mode failed


def select_execution(backend: str, step: CheckedStep, runtime: Runtime) -> Execution:
    """Return the first mode whose steps agree with eager torch. Every rank must call it, and all get one result."""
    candidates = list_candidate_modes(backend, step, runtime)
    if not needs_check(runtime):
        return Execution(candidates[0])
    errors: dict[ExecutionMode, str] = {}
    speedups: dict[ExecutionMode, float] = {}
    for mode in candidates:
        if mode.backend in (passed.backend for passed in speedups):
            continue
        result = ComparisonResult(None, 1.0) if mode == EAGER_MODE else check_step(step, mode, runtime.device)
        results = runtime.distributed.all_gather_object(result)
        if error := next((each.error for each in results if each.error), None):
            errors[mode] = f"{mode}: {error}"
            continue
        speedups[mode] = min(each.speedup for each in results)
        if speedups[mode] >= MAX_COMPILER_SPEEDUP:
            break
    cause = "; ".join(errors.values()) or None
    if not speedups:
        raise UserError(f"The check on {runtime.device.name} failed for {cause}. Set backend=auto and compile=auto.")
    fastest = max(speedups, key=speedups.__getitem__)
    if cause:
        logger.warning("Using %s, because the check on %s failed for %s.", fastest, runtime.device.name, cause)
    elif fastest != candidates[0]:
        logger.info("Using %s, which is faster than the kernels for this model on %s.", fastest, runtime.device.name)
    return Execution(fastest, cause)


def needs_check(runtime: Runtime) -> bool:
    """A CPU has no CUDA graphs, and runs the kernels only on request, for debugging."""
    return runtime.device.is_cuda


def list_candidate_modes(backend: str, step: CheckedStep, runtime: Runtime) -> list[ExecutionMode]:
    """Return the modes that the settings allow, fastest first."""
    compile_setting = runtime.compiler.mode
    graph_options = [True] if runtime.compiler.use_cuda_graphs else [False]
    if runtime.compiler.use_cuda_graphs and compile_setting == "auto":
        graph_options.append(False)
    kernel_modes = [ExecutionMode("triton", use_cuda_graphs=option) for option in graph_options]
    torch_modes = [ExecutionMode("torch", True, option) for option in graph_options if compile_setting != "false"]
    if not step.is_compilable:
        torch_modes = [EAGER_MODE]
    elif compile_setting != "true":
        torch_modes.append(EAGER_MODE)
    if backend == "torch" or (backend == "auto" and compile_setting == "false"):
        return torch_modes
    reason = find_unsupported_reason(step.config, runtime.device, step.sequence_count, step.max_length)
    reason = next(filter(None, runtime.distributed.all_gather_object(reason)), None)
    if backend == "triton":
        reject_triton_backend(reason)
        return kernel_modes
    if not reason and not needs_check(runtime):
        reason = "the kernels are slower under Triton's interpreter"
    if reason:
        logger.info("Using backend=torch, because %s.", reason)
    return torch_modes if reason else kernel_modes + torch_modes


def reject_triton_backend(reason: str | None) -> None:
    """Raise if there is a `reason` why the kernels cannot run."""
    if reason:
        raise UserError(f"backend=triton, but {reason}. Use backend=auto or backend=torch.")
