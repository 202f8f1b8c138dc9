"""Building a corpus up to a target token count. Every rank tokenizes, and rank 0 writes the shards."""

import functools
import itertools
import logging
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Protocol

from ...config.schema import Settings
from ...config.units import format_count, format_duration
from ...console import ProgressCallback, show_progress
from ...errors import UserError
from ...formats.streams import SourceFile
from ...storage.documents import CORPUS_MANIFEST
from ...storage.files import get_free_bytes, lock_directory
from ...storage.hub import is_hub_name
from ...storage.schemas import CorpusManifest
from ..dataset import MANIFEST_FILE, TOKENIZER_DIRECTORY, divide_target
from ..estimates import estimate_corpus, estimate_disk_bytes, estimate_preparation_seconds
from ..sources import find_source_files, get_source_names, group_sources, list_source_files
from .initialization import initialize_corpus
from .packing import ShardWriter
from .partitions import Chunk, Partition, TokenizationJob, assign_segments
from .workers import tokenize_rounds

logger = logging.getLogger(__name__)


class ProcessGroup(Protocol):
    """The part of `DistributedContext` that preparation uses. A single process does not import torch."""

    rank: int
    world_size: int

    def run_on_main_process[T](self, function: Callable[[], T]) -> T: ...

    def gather_object[T](self, value: T) -> list[T]: ...


class SingleProcess:
    rank = 0
    world_size = 1

    def run_on_main_process[T](self, function: Callable[[], T]) -> T:
        return function()

    def gather_object[T](self, value: T) -> list[T]:
        return [value]


class CorpusBuilder:
    def __init__(self, directory: Path, settings: Settings, target_tokens: int | None, group: ProcessGroup) -> None:
        self.directory = directory
        self.settings = settings
        self.target_tokens = target_tokens
        self.group = group
        # Set on rank 0 only.
        self._writers: list[ShardWriter] = []
        self._initial_tokens = 0
        self._start_time = 0.0

    def build_corpus(self, key: str, before_tokenizing: Callable[[], object]) -> None:
        """Create the corpus, or resume it from its last shard. Every rank must call it."""
        with ExitStack() as stack:
            self.group.run_on_main_process(lambda: stack.enter_context(lock_directory(self.directory, blocking=True)))
            jobs = self.group.run_on_main_process(lambda: self._plan_jobs(key))
            self.group.run_on_main_process(before_tokenizing)
            missing_tokens = self.group.run_on_main_process(lambda: self._check_disk_space(key))
            report_progress = stack.enter_context(show_progress("prepare"))
            for index, job in jobs.items():
                local_job = job._replace(partitions=job.partitions[self.group.rank :: self.group.world_size])
                with closing(tokenize_rounds(local_job, missing_tokens / self.group.world_size)) as rounds:
                    is_complete = False
                    while not is_complete:
                        try:
                            result: list[Chunk] | UserError = next(rounds)
                        except UserError as error:
                            result = error
                        arguments = index, self.group.gather_object(result), missing_tokens, report_progress
                        is_complete = self.group.run_on_main_process(functools.partial(self._write_round, *arguments))

    def _plan_jobs(self, key: str) -> dict[int, TokenizationJob]:
        """Return a job for each source that needs more shards."""
        data = self.settings.data
        path = self.directory / MANIFEST_FILE
        # Without a shard nothing depends on the stored vocabulary, which may be why an earlier attempt failed.
        if path.exists() and (manifest := CORPUS_MANIFEST.read(path))["shards"]:
            listings = self._restore_listings(manifest)
        else:
            listings = list_source_files(data, log_skipped=True)
            manifest = initialize_corpus(self.directory, self.settings, key, listings)
        tokenizer_json = (self.directory / TOKENIZER_DIRECTORY / "tokenizer.json").read_text(encoding="utf-8")
        jobs = {}
        for index, source in enumerate(group_sources(data, listings)):
            writer = ShardWriter(self.directory, manifest, index, divide_target(self.target_tokens, source.weight))
            self._writers.append(writer)
            if not writer.is_complete:
                segments = assign_segments(source.files, data, writer.source["interleaved"])
                partitions = list(map(Partition, itertools.count(), segments, writer.cursors))
                held_out = frozenset(manifest["held_out"])
                jobs[index] = TokenizationJob(
                    partitions, writer.round_index, data, tokenizer_json, manifest["special_ids"], held_out
                )
        self._initial_tokens = self._count_tokens()
        self._start_time = time.monotonic()
        if jobs and self._initial_tokens:
            logger.info(
                "Resuming after %s tokens. Compressed files are first read up to that position.",
                format_count(self._initial_tokens),
            )
        return jobs

    def _restore_listings(self, manifest: CorpusManifest) -> list[list[SourceFile]]:
        """Hub URLs in the manifest are pinned to a commit. Local files have the same contents, but may have moved."""
        data = self.settings.data
        files = itertools.starmap(SourceFile, manifest["files"])
        stored = [list(itertools.islice(files, count)) for count in manifest["file_counts"]]
        names = get_source_names(data)
        return [s if is_hub_name(n) else find_source_files(n, data) for n, s in zip(names, stored, strict=True)]

    def _check_disk_space(self, key: str) -> int:
        """Return the estimated number of tokens still to prepare."""
        tokens = estimate_corpus(self.settings, self.target_tokens, key).missing_tokens
        required_gb = estimate_disk_bytes(tokens, self._writers[0].manifest["vocab_size"]) / 1e9
        if required_gb * 1.05 > (free_gb := get_free_bytes(self.directory) / 1e9):
            raise UserError(
                f"The corpus needs about {required_gb:.1f} GB in {self.directory.parent}, which has {free_gb:.1f} GB "
                "free. Lower data.tokens, or set CRAMMING_SAS_CACHE to a larger disk."
            )
        duration = format_duration(estimate_preparation_seconds(tokens, self.group.world_size))
        logger.info(
            "Preparing about %s tokens: %.2f GB of disk, roughly %s", format_count(tokens), required_gb, duration
        )
        return tokens

    def _count_tokens(self) -> int:
        return sum(writer.stored_tokens + writer.buffered_tokens for writer in self._writers)

    def _write_round(
        self, index: int, results: list[list[Chunk] | UserError], missing_tokens: int, report: ProgressCallback
    ) -> bool:
        """Write what the ranks have tokenized, and return whether the source is complete."""
        chunks = []
        for result in results:
            if isinstance(result, UserError):
                raise result
            chunks += result
        self._writers[index].add_round(sorted(chunks, key=lambda chunk: chunk.partition_index))
        fraction = min(max(self._count_tokens() - self._initial_tokens, 1) / max(missing_tokens, 1), 1)
        remaining = (time.monotonic() - self._start_time) * (1 / fraction - 1)
        report(fraction, f"{format_count(self._count_tokens())} tokens, {format_duration(remaining)} left")
        return self._writers[index].is_complete
