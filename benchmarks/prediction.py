"""Time `predict` against transformers' `pipeline` with batching, and the task readers against one another.

    python benchmarks/prediction.py GLUE_DIRECTORY [CLASSIFIER]

Without CLASSIFIER, it times ours at size=tiny, with random weights. The text is SST-2's and QNLI's dev sets.
Times are CPU seconds, the best of
the interleaved rounds. Each contender loads the model, reads the CSV file and writes its predictions.
"""

import csv
import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
import transformers
from cramming_sas.finetuning.user_task import load_user_task

import cramming_sas as cs
from cramming_sas.config.finetuning_schema import TaskSettings
from cramming_sas.runtime.device import DTYPES, select_precision
from cramming_sas.tasks.glue import GLUE_TASKS
from cramming_sas.tasks.readers import read_split

ROUNDS = 2
PREDICTION_ROW_COUNTS, READER_ROW_COUNTS = (200, 3000), (2000, 200_000)
CLASSIFIER_ROW_COUNTS = 100, 1000
PIPELINE_BATCH_SIZES = 16, 64


def time_interleaved(contenders: dict[str, Callable[[], object]]) -> dict[str, float]:
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, function in contenders.items():
            start_time = time.process_time()
            function()
            seconds[name].append(time.process_time() - start_time)
    return {name: round(min(values), 3) for name, values in seconds.items()}


def write_rows(path: Path, texts: list[str], count: int) -> Path:
    rows = [{"text": texts[index % len(texts)], "label": f"class{index % 2}"} for index in range(count)]
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, ["text", "label"], delimiter="\t" if path.suffix == ".tsv" else ",")
            writer.writeheader()
            writer.writerows(rows)
    return path


def build_classifier(directory: Path, texts: list[str], recipe: str) -> Path:
    run, corpus = directory / recipe, write_rows(directory / "corpus.jsonl", texts, len(texts))
    common = "size=tiny", f"recipe={recipe}", "compile=false", "train.batch_size=8", "data.validation_rows=8"
    cs.pretrain(cs.load_settings(*common, f"data.source={corpus}", "budget=0tok", f"out={run}"))
    transformers.AutoModelForSequenceClassification.from_pretrained(run / "model").save_pretrained(run / "classifier")
    transformers.AutoTokenizer.from_pretrained(run / "model").save_pretrained(run / "classifier")
    return run / "classifier"


def time_prediction(model: Path, path: Path) -> dict[str, float]:
    output_path = path.with_name("output.csv")

    def run_predict() -> None:
        output_path.unlink(missing_ok=True)
        cs.predict(cs.load_settings(f"checkpoint={model}", f"input_file={path}", f"out={output_path}"))

    def run_pipeline(batch_size: int, dtype: torch.dtype) -> None:
        with path.open(newline="", encoding="utf-8") as file:
            rows = list(csv.DictReader(file))
        classify = transformers.pipeline("text-classification", str(model), dtype=dtype)
        outputs = classify([row["text"] for row in rows], batch_size=batch_size, truncation=True, max_length=128)
        with output_path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([*a.values(), *b.values()] for a, b in zip(rows, outputs, strict=True))

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    contenders: dict[str, Callable[[], object]] = {"predict": run_predict}
    for precision in dict.fromkeys(["fp32", select_precision(device)]):
        for size in PIPELINE_BATCH_SIZES:
            contenders[f"pipeline {precision} {size}"] = lambda s=size, p=precision: run_pipeline(s, DTYPES[p])
    return time_interleaved(contenders)


def main(glue_source: str, classifier: str | None = None) -> None:
    splits = (read_split(glue_source, GLUE_TASKS[name], "validation") for name in ("sst2", "qnli"))
    texts = [example[-1] for split in splits for example in split.texts]
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for model in (
            [Path(classifier)] if classifier else [build_classifier(directory, texts, r) for r in ("paper", "fast")]
        ):
            for count in CLASSIFIER_ROW_COUNTS if classifier else PREDICTION_ROW_COUNTS:
                print(model, count, time_prediction(model, write_rows(directory / "input.csv", texts, count)))
        for count in [] if classifier else READER_ROW_COUNTS:
            paths = [write_rows(directory / f"task.{s}", texts, count) for s in ("jsonl", "csv", "tsv", "parquet")]
            readers = {p.suffix: lambda p=p: load_user_task(TaskSettings(train_file=str(p))) for p in paths}
            print("read", count, time_interleaved(readers))


if __name__ == "__main__":
    main(*sys.argv[1:])
