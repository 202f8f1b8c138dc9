"""Copy the files that `table` and `report` read from a study's finished runs, in a form that is small enough to commit.

It leaves out the weights and the predictions, thins each log, and reduces each absolute path to its last component.

Usage: python benchmarks/collect_results.py STUDY_DIRECTORY OUTPUT_DIRECTORY
"""

import itertools
import json
import math
import statistics
import sys
from pathlib import Path

import yaml

from cramming_sas.report.results import read_results
from cramming_sas.storage.files import write_text_atomically

MAX_LOG_LINES = 400
MAX_GAIN_LINES = 30
SIGNIFICANT_DIGITS = 5


def map_values(document, function):
    if isinstance(document, dict):
        return {key: map_values(value, function) for key, value in document.items()}
    return [map_values(item, function) for item in document] if isinstance(document, list) else function(document)


def shorten_path(value):
    return Path(value).name if isinstance(value, str) and value.startswith("/") else value


def round_float(value):
    return float(f"{value:.{SIGNIFICANT_DIGITS}g}") if isinstance(value, float) else value


def thin_log(steps):
    """Keep the last step of each interval and every validation, each with the interval's mean loss."""
    all_gains = [(step["step"], step.pop("gains")) for step in steps if "gains" in step]
    gains = dict(all_gains[:: -math.ceil(len(all_gains) / MAX_GAIN_LINES) or 1])
    for interval in itertools.batched(steps, math.ceil(len(steps) / MAX_LOG_LINES) or 1):
        losses = [step["loss"] for step in interval]
        loss = None if None in losses else statistics.fmean(losses)
        for step in interval:
            if step is interval[-1] or "val_loss" in step or step["step"] in gains:
                yield step | {"loss": loss} | ({"gains": gains[step["step"]]} if step["step"] in gains else {})


def list_files(run):
    """Yield the path and the new contents of each of a directory's result files."""
    for path in filter(Path.exists, [run.summary_path, run.finetuning_manifest_path, *run.list_task_result_paths()]):
        document = json.loads(path.read_bytes())
        document |= {"predictions": {}} if "predictions" in document else {}
        yield path, json.dumps(map_values(document, shorten_path)) + "\n"
    if run.config_path.exists():
        config = map_values(yaml.safe_load(run.config_path.read_bytes()), shorten_path)
        yield run.config_path, yaml.safe_dump(config, sort_keys=False, default_flow_style=None)
    if run.metrics_path.exists():
        steps = thin_log(list(map(json.loads, run.metrics_path.read_text().splitlines())))
        yield run.metrics_path, "".join(json.dumps(map_values(step, round_float)) + "\n" for step in steps)


def collect_results(study_directory, output_directory):
    for result in read_results(study_directory):
        if not result.summary or result.summary["status"] != "unfinished":
            for path, text in list_files(result.directory):
                write_text_atomically(output_directory / path.relative_to(study_directory), text)


if __name__ == "__main__":
    collect_results(*map(Path, sys.argv[1:]))
