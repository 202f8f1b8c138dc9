"""Writing a table in batches, as CSV, TSV, JSON Lines or Parquet."""

import csv
import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ..errors import UserError, summarize_error
from ..storage.documents import replace_non_finite
from ..storage.spreadsheets import escape_formula

logger = logging.getLogger(__name__)

type Rows = Sequence[Sequence[Any]]

DELIMITED_SUFFIXES = ".csv", ".tsv"
OUTPUT_SUFFIXES = *DELIMITED_SUFFIXES, ".jsonl", ".parquet"


def name_output_columns(columns: list[str], suffix: str) -> list[str]:
    """JSON and Parquet identify a column by its name, so there an unnamed one is named after its position."""
    if suffix in DELIMITED_SUFFIXES or columns.count("") < 2:
        return columns
    logger.info("The %d unnamed columns are written as column_N.", columns.count(""))
    return [name or f"column_{number}" for number, name in enumerate(columns, start=1)]


def infer_schema(columns: list[str], batches: Iterable[Rows]) -> pa.Schema:
    """Return types that hold every value of every batch."""
    fields = [pa.field(name, pa.null()) for name in columns]
    for batch in batches:
        for index, values in enumerate(zip(*batch, strict=True)):
            with _translate_type_errors(f"The column '{columns[index]}'"):
                schemas = [pa.schema([field]) for field in (fields[index], (columns[index], _infer_type(values)))]
                fields[index] = pa.unify_schemas(schemas, promote_options="permissive").field(0)
    return pa.schema(field.with_type(pa.string()) if pa.types.is_null(field.type) else field for field in fields)


def _infer_type(values: Sequence[Any]) -> pa.DataType:
    if {bool, float} <= set(map(type, values)):  # pyarrow would convert true to 1.0
        raise pa.ArrowTypeError("it has both booleans and numbers")
    return pa.array(values).type


def write_table(path: Path, suffix: str, schema: pa.Schema, batches: Iterable[Rows]) -> None:
    """Only Parquet uses the types in `schema`."""
    if suffix == ".parquet":
        with _translate_type_errors("A column"), pq.ParquetWriter(path, schema) as parquet_writer:
            for batch in batches:
                arrays = list(map(pa.array, zip(*batch, strict=True), schema.types))
                parquet_writer.write_table(pa.table(arrays, schema=schema))
        return
    rows = (row for batch in batches for row in batch)
    with path.open("w", encoding="utf-8", newline="") as file:
        if suffix == ".jsonl":
            names = schema.names
            file.writelines(_format_json(dict(zip(names, row, strict=True))) + "\n" for row in rows)
            return
        writer = csv.writer(file, delimiter="\t" if suffix == ".tsv" else ",")
        writer.writerow(map(_format_cell, schema.names))
        escaped_count = 0
        for row in rows:
            writer.writerow(cells := list(map(_format_cell, row)))
            escaped_count += sum(
                isinstance(value, str) and value != cell for value, cell in zip(row, cells, strict=True)
            )
    if escaped_count:
        logger.info(
            "%d cell(s) look like a formula, and got a leading apostrophe. JSON Lines keeps them as they are.",
            escaped_count,
        )


@contextmanager
def _translate_type_errors(subject: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError, OverflowError) as error:
        raise UserError(f"{subject} has no Parquet type ({summarize_error(error)}). Write .jsonl or .csv.") from None


def _format_json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, default=str, allow_nan=False)
    except ValueError:
        return json.dumps(replace_non_finite(value), ensure_ascii=False, default=str)


def _format_cell(value: Any) -> Any:
    return _format_json(value) if isinstance(value, list | dict) else escape_formula(value)
