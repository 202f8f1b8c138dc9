"""Tokenizing partitions in subprocesses, because parsing holds the GIL.

`multiprocessing` would import the user's script again in each worker, or fork a process that has initialized CUDA.
"""

import math
import os
import pickle
import subprocess
import sys
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, suppress

from ...errors import UserError
from .partitions import Chunk, TokenizationJob, tokenize_partitions

THREADS_PER_WORKER = 2  # they share a word cache
MAX_THREADS_PER_WORKER = 8  # beyond that, the worker's one reader is the bottleneck
MIN_TOKENS_PER_WORKER = 5 * 10**6  # less does not repay a worker's start


def count_cores() -> int:
    """Return this rank's share of the cores that the process may use."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(core_count // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)


def tokenize_rounds(job: TokenizationJob, expected_tokens: float) -> Generator[list[Chunk]]:
    """Yield each round's chunks, and then empty lists without end."""
    partitions = [partition for partition in job.partitions if not partition.is_exhausted]
    core_count = count_cores()
    max_workers = min(
        len(partitions), math.ceil(core_count / THREADS_PER_WORKER), expected_tokens // MIN_TOKENS_PER_WORKER
    )
    worker_count = max(int(max_workers), 1)
    thread_count = min(math.ceil(core_count / worker_count), MAX_THREADS_PER_WORKER)
    with ExitStack() as stack:
        streams: dict[int, Iterator[Chunk]] = {}
        for index in range(worker_count):
            part = job._replace(partitions=partitions[index::worker_count])
            if worker_count == 1:
                stream: Iterator[Chunk] = stack.enter_context(closing(tokenize_partitions(part, thread_count)))
            else:
                stream = _start_worker(part, thread_count, stack)
            streams |= {partition.index_in_source: stream for partition in part.partitions}
        while True:
            chunks = [next(streams[partition.index_in_source]) for partition in partitions]
            partitions = [
                partition
                for partition, c in zip(partitions, chunks, strict=True)
                if c.next_cursor[0] < len(partition.segments)
            ]
            yield chunks


def _start_worker(job: TokenizationJob, thread_count: int, stack: ExitStack) -> Iterator[Chunk]:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TOKENIZERS_PARALLELISM": "false"}
    command = [sys.executable, "-P", "-m", __name__]
    # In its own session it gets no Ctrl-C. If this process dies, the worker's next write fails and it exits.
    process = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, start_new_session=True
    )
    stack.enter_context(process)
    stack.callback(process.kill)

    def receive_chunks() -> Iterator[Chunk]:
        assert process.stdin and process.stdout
        try:
            with process.stdin:
                pickle.dump((job, thread_count), process.stdin)
            while not isinstance(result := pickle.load(process.stdout), UserError):
                yield result
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise UserError(
                f"A tokenization worker exited with status {process.wait()}, perhaps for lack of memory. Run the same "
                "command to resume from the last shard."
            ) from None
        raise result

    return receive_chunks()


def _run_worker() -> None:
    output = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # a library's print must not corrupt the results
    with suppress(BrokenPipeError, EOFError), output:
        try:
            for chunk in tokenize_partitions(*pickle.load(sys.stdin.buffer)):
                pickle.dump(chunk, output)
                output.flush()
        except UserError as error:
            pickle.dump(error, output)


if __name__ == "__main__":
    _run_worker()
