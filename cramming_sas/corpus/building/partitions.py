"""The order in which a source is tokenized, which is independent of the number of processes.

The source's files are cut into segments, which are assigned to partitions. In each round, every partition supplies
its next chunk of documents. Partitions are independent, so any process can tokenize any of them.
"""

import itertools
import math
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from tokenizers import Tokenizer

from ...config.data_schema import DataSettings
from ...formats.reader import SPLITTABLE_FORMATS
from ...formats.streams import SourceFile
from ..documents import Document, DocumentReader
from ..sources import spread_evenly
from .tokenization import DocumentTokenizer, TokenizedDocuments

# These constants determine the contents of the shards.
PARTITION_COUNT = 32
MIN_SEGMENT_COUNT = 128
MAX_SEGMENT_BYTES = 2**28
# Chunks double in each round, so that even a small corpus draws on every partition.
MIN_CHUNK_BYTES = 2**9
MAX_CHUNK_BYTES = 2**23
DOCUMENT_OVERHEAD_BYTES = 64  # so that empty documents count too


class Segment(NamedTuple):
    file: SourceFile
    part: int
    part_count: int


class Partition(NamedTuple):
    index_in_source: int
    segments: list[Segment]
    cursor: list[int]  # the index of the next segment, and of the next document in it

    @property
    def is_exhausted(self) -> bool:
        return self.cursor[0] == len(self.segments)


class Chunk(NamedTuple):
    partition_index: int
    next_cursor: list[int]
    documents: TokenizedDocuments


class TokenizationJob(NamedTuple):
    partitions: list[Partition]
    first_round: int
    data: DataSettings
    tokenizer_json: str
    special_ids: dict[str, int]
    held_out: frozenset[str]


def assign_segments(files: list[SourceFile], data: DataSettings, is_interleaved: bool) -> list[list[Segment]]:
    """Return each partition's segments."""
    if not is_interleaved:
        return [[Segment(file, 0, 1) for file in files]]
    segment_bytes = min(sum(file.size for file in files) / MIN_SEGMENT_COUNT, MAX_SEGMENT_BYTES)
    segments = []
    # `files` is in the order of `spread_evenly`. Undo that, to spread the segments over the source's own order.
    for _, file in sorted(zip(spread_evenly(range(len(files))), files, strict=True)):
        reader = DocumentReader(file, data)
        is_splittable = not reader.codec and reader.format in SPLITTABLE_FORMATS
        part_count = max(math.ceil(file.size / segment_bytes), 1) if is_splittable else 1
        segments += [Segment(file, part, part_count) for part in range(part_count)]
    segments = spread_evenly(segments)
    return [segments[index::PARTITION_COUNT] for index in range(min(PARTITION_COUNT, len(segments)))]


def tokenize_partitions(job: TokenizationJob, thread_count: int) -> Generator[Chunk]:
    """Yield the chunks by round and then by partition, reading only one chunk per thread ahead."""
    tokenize = DocumentTokenizer(Tokenizer.from_str(job.tokenizer_json), job.special_ids, job.data)

    def tokenize_chunk(index: int, cursor: list[int], documents: list[Document]) -> Chunk:
        return Chunk(index, cursor, tokenize(documents, job.held_out))

    readers = [
        _read_chunks(partition, job.first_round, job.data) for partition in job.partitions if not partition.is_exhausted
    ]
    pending: deque[Future[Chunk]] = deque()
    pool = ThreadPoolExecutor(thread_count)
    try:
        while readers:
            for reader in list(readers):
                if (chunk := next(reader, None)) is None:
                    readers.remove(reader)
                    continue
                pending.append(pool.submit(tokenize_chunk, *chunk))
                if len(pending) > thread_count:
                    yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _read_chunks(
    partition: Partition, first_round: int, data: DataSettings
) -> Iterator[tuple[int, list[int], list[Document]]]:
    max_bytes = min(MIN_CHUNK_BYTES << min(first_round, 32), MAX_CHUNK_BYTES)
    chunk: list[Document] = []
    byte_count = 0
    (first_segment, skip_count) = partition.cursor
    for index in range(first_segment, len(partition.segments)):
        file, part, part_count = partition.segments[index]
        documents = enumerate(DocumentReader(file, data).read_documents(part, part_count), start=1)
        for count, document in itertools.islice(documents, skip_count if index == first_segment else 0, None):
            chunk.append(document)
            byte_count += len(document) + DOCUMENT_OVERHEAD_BYTES
            if byte_count >= max_bytes:
                yield partition.index_in_source, [index, count], _drain_documents(chunk)
                byte_count = 0
                max_bytes = min(2 * max_bytes, MAX_CHUNK_BYTES)
    yield partition.index_in_source, [len(partition.segments), 0], _drain_documents(chunk)


def _drain_documents(chunk: list[Document]) -> list[Document]:
    """Move the documents out of `chunk`, so that a suspended partition does not keep them in memory."""
    documents = chunk.copy()
    chunk.clear()
    return documents
