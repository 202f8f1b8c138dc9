"""Reading the rows that a trained model labels, and appending its predictions to them."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..config.finetuning_schema import TaskSettings
from ..console import show_progress
from ..errors import UserError
from ..formats.options import FORMATS, parse_file_name
from ..formats.records import Record
from ..formats.tables import Table, open_table
from ..tasks.columns import InputColumns, peek_table
from ..tasks.task import Examples
from .inference import InferenceRunner, NonFiniteOutputError
from .sources import build_format_options
from .tokenization import split_into_chunks
from .trained_models import TrainedModel

logger = logging.getLogger(__name__)

# Rows are sorted by length within a chunk, so that a batch has little padding.
MAX_CHUNK_CHARACTERS = 2**20


def open_input(path: Path, task: TaskSettings, trained: TrainedModel) -> tuple[Table, InputColumns]:
    task_type = trained.task_type
    if path.is_file() and task.format == "auto" and parse_file_name(str(path)).extension not in FORMATS:
        raise UserError(f"The name {path} gives no format. Set task.format=text for a text on each line, csv or conll.")
    trained_names = trained.text_columns if task_type.has_fixed_text_columns else None
    known_names = task.text_columns or [*(trained.text_columns or []), *task_type.default_input_columns]
    table = open_table(path, build_format_options(task, known_names, "task.text_columns"))
    own_names = None if task.format == "text" else trained_names
    if trained.text_columns and len(trained.text_columns) == 1 and table.has_column(trained.text_columns[0]):
        own_names = trained.text_columns
    head, table = peek_table(table)
    columns = task_type.find_input_columns(table._replace(records=iter(head)), task.text_columns or own_names)
    if trained_names and len(columns.names) != len(trained_names):
        raise UserError(
            f"The model reads {len(trained_names)} text(s), and task.text_columns has {len(columns.names)}."
        )
    return table, columns


def read_chunks(records: Iterable[Record]) -> Iterator[list[Record]]:
    def measure_value(value: Any) -> int:
        return len(value if isinstance(value, str | bytes) else str(value))

    return split_into_chunks(records, lambda record: sum(map(measure_value, record.values)), MAX_CHUNK_CHARACTERS)


def read_examples(records: list[Record], columns: InputColumns) -> Examples:
    texts, labels = zip(*map(columns.read_example, records), strict=True)
    return Examples(list(texts), list(labels), is_labeled=False)


class RecordPredictor:
    """Appends the predictions to records, and counts the texts that the model did not see in full."""

    def __init__(self, runner: InferenceRunner, columns: InputColumns, output_count: int) -> None:
        self.runner = runner
        self.columns = columns
        self.empty_outputs = [None] * output_count
        self.truncated_count = 0
        self.unreadable_count = 0
        self.first_unreadable_location = ""

    def predict_records(self, records: Iterable[Record], row_count: int) -> Iterator[list[list[Any]]]:
        done_count = 0
        with show_progress("predict") as report_progress:
            for chunk in read_chunks(records):

                def report_chunk_progress(fraction: float, start: int = done_count, size: int = len(chunk)) -> None:
                    count = start + round(fraction * size)
                    report_progress(count / row_count, f"{count:,} of {row_count:,} rows")

                self.runner.report_progress = report_chunk_progress
                yield [[*record.values, *row] for record, row in zip(chunk, self._predict_chunk(chunk), strict=True)]
                done_count += len(chunk)

    def _predict_chunk(self, records: list[Record]) -> list[list[Any]]:
        runner = self.runner
        split = runner.task_type.tokenize_split(read_examples(records, self.columns), runner.tokenizer)
        example_indices = split.get_example_indices()
        try:
            rows = runner.task_type.predict_rows(split, runner)
        except NonFiniteOutputError as error:
            location = records[example_indices[error.sequence_index]].location
            raise UserError(f"{location}: the output is not finite. Try precision=fp32.") from None
        readable_indices = example_indices[~runner.tokenizer.find_unreadable_sequences(split.sequences)]
        for index in np.setdiff1d(np.arange(len(records)), readable_indices):
            rows[index] = self.empty_outputs
            self.unreadable_count += 1
            self.first_unreadable_location = self.first_unreadable_location or records[index].location
        self.truncated_count += split.count_truncated_examples()
        return rows

    def log_counts(self, row_count: int) -> None:
        logger.info("Labeled %s rows.", f"{row_count - self.unreadable_count:,}")
        if self.truncated_count:
            max_length = self.runner.tokenizer.max_length
            logger.warning(
                "Truncated %d of %d row(s) to task.max_length=%d.", self.truncated_count, row_count, max_length
            )
        if self.unreadable_count:
            logger.warning(
                "%d row(s) have no prediction, because their text is empty or mostly unknown to the vocabulary. "
                "The first is %s.",
                *(self.unreadable_count, self.first_unreadable_location),
            )
