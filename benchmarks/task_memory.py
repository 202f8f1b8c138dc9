"""The peak memory of reading and tokenizing a task for fine-tuning, and of `predict`, as the input grows.

Usage: python benchmarks/task_memory.py GLUE_DIRECTORY [CASE...]

A CASE is `finetune` or `predict`, a row count and a text length, such as `finetune,1000,20000`. The texts join random
sentences of SST-2 and QNLI. Each case runs in a new process. The model is minimal, so that the data dominates.
"""

import csv
import logging
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from prediction import build_random_model, read_sentences

import cramming_sas as cs
from cramming_sas.finetuning.data import load_tasks
from cramming_sas.finetuning.models import ModelFactory

DEFAULT_CASES = (
    *("finetune,100,200", "finetune,1000,20000", "finetune,10000,20000", "finetune,400000,200", "finetune,4000000,200"),
    *("predict,100,200", "predict,20000,200", "predict,200000,200"),
)


def write_task(path, sentences, row_count, text_length):
    generator = random.Random(0)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label"])
        for index in range(row_count):
            text = " ".join(generator.choices(sentences, k=2 + text_length // 100))
            writer.writerow([text[:text_length], ("negative", "positive")[index % 2]])


def measure_case(command, model, path):
    """Return the process's peak RSS in bytes, and the CPU seconds of the work."""
    logging.getLogger("cramming_sas").setLevel(logging.ERROR)
    start_time = time.process_time()
    if command == "predict":
        cs.predict(cs.load_settings(f"checkpoint={model}", f"input_file={path}"))
    else:
        settings = cs.load_settings(f"checkpoint={model}", f"task.train_file={path}")
        ModelFactory(settings).tokenize_task(load_tasks(settings)[0])
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return peak_bytes, time.process_time() - start_time


def main(glue_source, *cases):
    sentences = read_sentences(glue_source)
    with tempfile.TemporaryDirectory() as model_directory:
        shape = "model.layers=1", "model.width=16", "model.heads=1"
        model = build_random_model(Path(model_directory), sentences, "classification", *shape)
        for case in cases or DEFAULT_CASES:
            command, row_count, text_length = case.split(",")
            context = multiprocessing.get_context("forkserver")  # a forked or spawned child inherits the peak RSS
            with tempfile.TemporaryDirectory() as directory, ProcessPoolExecutor(1, context) as pool:
                write_task(path := Path(directory, "task.csv"), sentences, int(row_count), int(text_length))
                peak_bytes, seconds = pool.submit(measure_case, command, model, path).result()
                print(
                    f"{command:8} {int(row_count):9,} rows, {path.stat().st_size / 1e6:5.0f} MB: "
                    f"peak {peak_bytes / 1e9:.2f} GB, {seconds:.0f} CPU seconds",
                    flush=True,
                )


if __name__ == "__main__":
    main(*sys.argv[1:])
