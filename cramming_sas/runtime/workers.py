"""Independent workers: processes of one launch that each take whole runs, and share only a file system."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from .signals import stop_when_launcher_exits

LOCAL_RANK_VARIABLES = "LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"
# The variables from which torch and accelerate infer a process group.
PROCESS_GROUP_VARIABLES = (
    *("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
    *("PMI_RANK", "PMI_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE"),
)


def detach_from_process_group() -> None:
    """Make this rank a launch of one process, on its own GPU. Call it before the first `build_runtime`."""
    local_rank = next((int(os.environ[name]) for name in LOCAL_RANK_VARIABLES if name in os.environ), None)
    stop_when_launcher_exits()
    for name in PROCESS_GROUP_VARIABLES:
        os.environ.pop(name, None)
    if local_rank is not None and torch.cuda.is_available():
        index = local_rank % torch.cuda.device_count()
        torch.cuda.set_device(index)
        os.environ["ACCELERATE_TORCH_DEVICE"] = f"cuda:{index}"


@contextmanager
def try_lock_run(directory: Path) -> Iterator[bool]:
    """Yield False if another worker holds the run. The OS releases the lock of a worker that dies."""
    directory.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory.with_name(f".{directory.name}.claim"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        yield False
        return
    try:
        yield True
    finally:
        lock.release()
