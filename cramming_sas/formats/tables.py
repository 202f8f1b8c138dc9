"""A file of any format as a table, whose records all have the same columns."""

import itertools
import json
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from ..errors import UserError
from .arrow import convert_batches
from .options import FormatOptions
from .reader import FileReader
from .records import FormatError, Record, format_columns, match_columns
from .streams import SourceFile

logger = logging.getLogger(__name__)


class Table(NamedTuple):
    name: str
    columns: list[str]  # as they are written: a name may be empty or repeated
    records: Iterator[Record]
    schema: pa.Schema | None = None  # of a typed source

    def has_column(self, name: str) -> bool:
        return bool(match_columns(self.columns, name))

    def find_column(self, name: str, key: str) -> int:
        """Return the index of the column `name`, which the setting `key` gave."""
        if len(indices := match_columns(self.columns, name)) > 1:
            raise UserError(f"{self.name} has {len(indices)} columns named '{name}'. Rename all but one.")
        if not indices:
            raise UserError(f"No column '{name}' in {self.name}. Set {key} to one of: {format_columns(self.columns)}.")
        return indices[0]

    def get_class_names(self, index: int) -> list[str] | None:
        """Return the names that `datasets` stored for a column of `ClassLabel` ids, or of lists of them."""
        metadata = json.loads(((self.schema and self.schema.metadata) or {}).get(b"huggingface", "{}"))
        feature = metadata.get("info", {}).get("features", {}).get(self.columns[index], {})
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        return feature["names"] if feature.get("_type") == "ClassLabel" else None


def open_table(path: Path, options: FormatOptions) -> Table:
    """The records are streamed. JSON is read once more beforehand, to collect its keys."""
    if not path.is_file():
        raise UserError(f"{path} is not a file. Check the path.")
    reader = FileReader(SourceFile(str(path), path.stat().st_size), options)

    def read_records() -> Iterator[Record]:
        with reader.translate_errors():
            yield from reader.read_records()

    if reader.format in ("json", "wiki"):
        columns = list({name: None for record in read_records() for name in record.columns})
        return Table(str(path), columns, (_align_record(record, columns) for record in read_records()))
    records = read_records()
    first = list(itertools.islice(records, 1))
    if reader.header and reader.header.line > 1:
        logger.info("%s: the header is on line %d. The lines above it are skipped.", path, reader.header.line)
    source = reader.header or reader.schema
    if not (columns := list(source.names if source else first[0].columns if first else [])):
        raise UserError(f"{path} is empty.")
    return Table(str(path), columns, itertools.chain(first, records), reader.schema)


def convert_arrow_batches(name: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> Table:
    return Table(name, schema.names, convert_batches(name, batches), schema)


def _align_record(record: Record, columns: list[str]) -> Record:
    try:
        str.encode("".join(v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in record.values))
    except UnicodeEncodeError:
        raise FormatError(record.file, record.line, "a \\u escape is half of a surrogate pair. Remove it.") from None
    if record.columns == columns:
        return record
    values = dict(zip(record.columns, record.values, strict=True))
    return Record(record.file, record.line, columns, [values.get(name) for name in columns])
