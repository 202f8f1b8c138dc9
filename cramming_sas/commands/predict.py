"""The `predict` command: label a file with a fine-tuned model, in constant memory."""

from collections import Counter
from pathlib import Path

import pyarrow as pa

from ..config.schema import Settings
from ..config.validation import validate_settings
from ..errors import UserError
from ..finetuning.inference import InferenceRunner
from ..finetuning.prediction import RecordPredictor, open_input, read_chunks
from ..finetuning.trained_models import load_trained_model
from ..runtime.setup import build_runtime
from ..storage.files import write_atomically
from ..tasks.writers import OUTPUT_SUFFIXES, infer_schema, name_output_columns, write_table


def predict(settings: Settings) -> Path:
    """Write the columns of `settings.input_file`, then those that the model's task type adds. Return the path."""
    settings = validate_settings(settings)
    if not settings.input_file:
        raise UserError("predict requires checkpoint=FINE_TUNED_MODEL and input_file=FILE.")
    input_path = Path(settings.input_file).expanduser()
    output_path = _get_output_path(input_path, settings.out)
    suffix = output_path.suffix.lower()
    trained = load_trained_model(settings)

    # A first pass finds an invalid row before any prediction, and gives the total for the progress bar.
    table, columns = open_input(input_path, settings.task, trained)
    new_schema = trained.task_type.get_output_schema(columns)
    names = name_output_columns(table.columns, suffix)
    if duplicates := [name for name, count in Counter(names + new_schema.names).items() if name and count > 1]:
        raise UserError(f"The output would have two columns named '{duplicates[0]}'. Rename it in {input_path}.")
    if not (row_count := sum(1 for _ in map(columns.read_example, table.records))):
        raise UserError(f"{input_path} has no rows to label.")
    schema = table.schema
    if schema is None:
        records = open_input(input_path, settings.task, trained)[0].records if suffix == ".parquet" else ()
        schema = infer_schema(names, ([record.values for record in chunk] for chunk in read_chunks(records)))

    runtime = build_runtime(settings)
    if runtime.distributed.world_size > 1:
        raise UserError("predict uses one device. Run it without torchrun.")
    trained.model.to(runtime.device.torch_device)
    runner = InferenceRunner(trained.model, trained.task_type, trained.tokenizer, runtime.device)
    predictor = RecordPredictor(runner, columns, len(new_schema))
    batches = predictor.predict_records(open_input(input_path, settings.task, trained)[0].records, row_count)
    with write_atomically(output_path, overwrite=False) as temporary_path:
        write_table(temporary_path, suffix, pa.schema([*zip(names, schema.types, strict=True), *new_schema]), batches)
    predictor.log_counts(row_count)
    return output_path


def _get_output_path(input_path: Path, out: str | None) -> Path:
    suffix = input_path.suffix if input_path.suffix.lower() in OUTPUT_SUFFIXES else ".jsonl"
    path = Path(out).expanduser() if out else input_path.with_name(f"{input_path.stem}-predicted{suffix}")
    if path.suffix.lower() not in OUTPUT_SUFFIXES:
        raise UserError(f"out={out} must be a file name that ends in one of {', '.join(OUTPUT_SUFFIXES)}.")
    if path.exists():
        raise UserError(f"{path} exists, and nothing is overwritten. Remove it, or choose another out=.")
    return path
