"""Time `predict` against transformers' `pipeline` at its best batch size, and check that their labels agree.

Usage: python benchmarks/prediction.py GLUE_DIRECTORY MODEL ROW_COUNT...

MODEL is a fine-tuned model, or a task type for one of ours at size=tiny with random weights. The texts are SST-2's
and QNLI's dev sentences, shuffled. Each contender loads the model, reads a CSV file and writes JSON Lines. Times are
the best of the interleaved rounds.

    python benchmarks/prediction.py GLUE multi_label 200 3000
    python benchmarks/prediction.py GLUE dslim/bert-base-NER 100
"""

import csv
import functools
import json
import logging
import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

import cramming_sas as cs
from cramming_sas.finetuning.task_types import TASK_TYPES
from cramming_sas.finetuning.trained_models import load_trained_model
from cramming_sas.runtime.device import DTYPES, select_precision
from cramming_sas.tasks.glue import GLUE_TASKS
from cramming_sas.tasks.readers import read_split

MAX_ROUNDS = 3
MAX_SECONDS = 15  # after which no further round starts
PIPELINE_BATCH_SIZES = 1, 8, 32
# So that a random tagger finds an entity in about one word of ten, as in real text.
OUTSIDE_TAG_BIAS = 0.45


class TypeSpec(NamedTuple):
    pipeline_task: str
    pipeline_options: dict[str, Any]
    labels: list[str]  # of the model with random weights
    read_prediction: Callable[[dict[str, Any]], object]  # from a row of `predict`
    read_pipeline_output: Callable[[Any], object]


TYPE_SPECS = {
    "classification": TypeSpec(
        "text-classification",
        {"truncation": True},
        ["negative", "positive"],
        lambda row: row["prediction"],
        lambda output: output["label"],
    ),
    "multi_label": TypeSpec(
        "text-classification",
        {"truncation": True, "top_k": None},
        [f"label{index}" for index in range(28)],
        lambda row: sorted(row["prediction"]),
        lambda output: sorted(each["label"] for each in output if each["score"] > 0.5),
    ),
    "token_classification": TypeSpec(
        "token-classification",
        {"aggregation_strategy": "first"},
        ["O", "B-PER", "I-PER", "B-ORG", "I-ORG", "B-LOC", "I-LOC"],
        lambda row: [(each["label"], each["start"], each["end"]) for each in row["entities"]],
        lambda output: [(each["entity_group"], each["start"], each["end"]) for each in output],
    ),
}


def read_sentences(glue_source):
    splits = (read_split(glue_source, GLUE_TASKS[name], "validation") for name in ("sst2", "qnli"))
    sentences = [example[-1] for split in splits for example in split.texts]
    random.Random(0).shuffle(sentences)
    return sentences


def write_texts(path, texts):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([text] for text in ["text", *texts])
    return path


def read_json_lines(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def build_random_model(directory, texts, type_name, *arguments):
    corpus = write_texts(directory / "corpus.csv", texts)
    common = "size=tiny", "compile=false", "train.batch_size=8", "data.validation_rows=8", "budget=0tok"
    cs.pretrain(cs.load_settings(*common, f"data.source={corpus}", f"out={directory / 'run'}", *arguments))
    type_class = TASK_TYPES[type_name]
    model = getattr(transformers, type_class.auto_class).from_pretrained(
        directory / "run/model",
        id2label=dict(enumerate(TYPE_SPECS[type_name].labels)),
        problem_type=getattr(type_class, "problem_type", None),
    )
    if type_class.has_token_outputs:
        model.classifier.bias.data[0] = OUTSIDE_TAG_BIAS
    model.save_pretrained(directory / "model")
    transformers.AutoTokenizer.from_pretrained(directory / "run/model").save_pretrained(directory / "model")
    return str(directory / "model")


def run_predict(model, input_path, output_path):
    output_path.unlink(missing_ok=True)
    cs.predict(cs.load_settings(f"checkpoint={model}", f"input_file={input_path}", f"out={output_path}"))


def run_pipeline(model, input_path, output_path, spec, batch_size, precision):
    with input_path.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    pipeline = transformers.pipeline(spec.pipeline_task, model, dtype=DTYPES[precision])
    outputs = pipeline([row["text"] for row in rows], batch_size=batch_size, **spec.pipeline_options)
    with output_path.open("w", encoding="utf-8") as file:
        for row, output in zip(rows, outputs, strict=True):
            file.write(json.dumps(row | {"output": output}, default=lambda scalar: scalar.item()) + "\n")


def time_contenders(contenders):
    seconds = {name: [] for name in contenders}
    deadline = time.perf_counter() + MAX_SECONDS
    for _ in range(MAX_ROUNDS):
        for name, function in contenders.items():
            start_time = time.perf_counter()
            function()
            seconds[name].append(time.perf_counter() - start_time)
        if time.perf_counter() > deadline:
            break
    return {name: min(values) for name, values in seconds.items()}


def build_contenders(model, spec, input_path):
    ours = input_path.with_name("predict.jsonl")
    theirs = input_path.with_name("pipeline.jsonl")
    contenders = {"predict": functools.partial(run_predict, model, input_path, ours)}
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    for precision in dict.fromkeys([select_precision(device), "fp32"]):
        for batch_size in PIPELINE_BATCH_SIZES:
            arguments = model, input_path, theirs, spec, batch_size, precision
            contenders[f"{precision} batch {batch_size}"] = functools.partial(run_pipeline, *arguments)
    return contenders


def compute_agreement(spec, directory):
    ours = map(spec.read_prediction, read_json_lines(directory / "predict.jsonl"))
    theirs = (spec.read_pipeline_output(row["output"]) for row in read_json_lines(directory / "pipeline.jsonl"))
    matches = [first == second for first, second in zip(ours, theirs, strict=True)]
    return sum(matches) / len(matches)


def main(glue_source, model, *row_counts):
    logging.getLogger("cramming_sas").setLevel(logging.ERROR)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    sentences = read_sentences(glue_source)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        print(model)
        if model in TYPE_SPECS:
            model = build_random_model(directory, sentences, model)
        spec = TYPE_SPECS[load_trained_model(cs.load_settings(f"checkpoint={model}")).task_type.name]
        for function in build_contenders(model, spec, write_texts(directory / "input.csv", sentences[:2])).values():
            function()  # imports what it needs
        for row_count in map(int, row_counts):
            texts = [sentences[index % len(sentences)] for index in range(row_count)]
            seconds = time_contenders(build_contenders(model, spec, write_texts(directory / "input.csv", texts)))
            ours = seconds.pop("predict")
            best = min(seconds, key=seconds.get)
            print(
                f"{row_count:7,} rows: predict {ours:.2f} s, pipeline {seconds[best]:.2f} s ({best}), "
                f"{seconds[best] / ours:.2f} ×, {compute_agreement(spec, directory):.1%} of the rows agree",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
