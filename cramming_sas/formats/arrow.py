"""Parquet, and the Arrow files of `datasets`."""

import bisect
import itertools
from collections.abc import Iterable, Iterator
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from .records import Record, match_columns

# A part may start inside a row group up to this size. In a larger one, decoding the skipped rows would cost too much.
MAX_SPLIT_GROUP_BYTES = 2**20
BATCH_ROWS = 256


class ArrowReader:
    """With `column`, a record has that column alone if it exists, and a list in it is a numpy array."""

    def __init__(self, name: str, file: IO[bytes], is_parquet: bool, column: str | None = None) -> None:
        self.name = name
        self.file = file
        self.parquet = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False) if is_parquet else None
        if self.parquet:
            metadata = self.parquet.metadata
            self.groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
            self.schema = self.parquet.schema_arrow
        else:
            is_random_access = file.read(6) == b"ARROW1"
            file.seek(0)
            ipc = (pa.ipc.open_file if is_random_access else pa.ipc.open_stream)(file)
            self.batches = map(ipc.get_batch, range(ipc.num_record_batches)) if is_random_access else ipc
            self.schema = ipc.schema
        names = self.schema.names
        self.columns = ([names[index] for index in match_columns(names, column)] if column else None) or None
        self.fraction_read = 0.0  # of a Parquet file's rows

    def count_parts(self) -> int:
        return sum(1 if group.total_byte_size > MAX_SPLIT_GROUP_BYTES else group.num_rows for group in self.groups) or 1

    def read_records(self, part: int = 0, part_count: int = 1) -> Iterator[Record]:
        if self.parquet is None:
            batches = (batch.select(self.columns) if self.columns else batch for batch in self.batches)
            yield from convert_batches(self.name, batches if part == 0 else iter(()), 0, bool(self.columns))
            return
        starts = [0, *itertools.accumulate(group.num_rows for group in self.groups)]

        def find_part_start(number: int) -> int:
            row = starts[-1] * number // part_count
            index = bisect.bisect_right(starts, row) - 1
            if index < len(self.groups) and self.groups[index].total_byte_size > MAX_SPLIT_GROUP_BYTES:
                return min(starts[index : index + 2], key=lambda start: abs(start - row))
            return row

        begin, end = map(find_part_start, (part, part + 1))
        for index, row in enumerate(starts[:-1]):
            if max(begin, row) >= min(end, starts[index + 1]):
                continue
            for batch in self.parquet.iter_batches(BATCH_ROWS, [index], self.columns, use_threads=False):
                rows = batch[max(begin - row, 0) : max(end - row, 0)]
                for record in convert_batches(self.name, [rows], max(begin, row), bool(self.columns)):
                    self.fraction_read = (record.line - begin) / starts[-1]
                    yield record
                row += len(batch)


def convert_batches(
    name: str, batches: Iterable[pa.RecordBatch], row: int = 0, as_numpy: bool = False
) -> Iterator[Record]:
    """`row` is the number of rows that precede `batches`."""
    for batch in batches:
        names = batch.schema.names
        for start in range(0, len(batch), BATCH_ROWS):
            columns = [
                array.to_numpy(zero_copy_only=False)
                if as_numpy and hasattr(array.type, "value_field")
                else array.to_pylist()
                for array in batch[start : start + BATCH_ROWS].columns
            ]
            for values in zip(*columns, strict=True):
                row += 1
                yield Record(name, row, names, values, "row")
