"""The time and memory of `table` against the number of runs.

Each study copies one real run, with a score on each GLUE task, and changes its seed, rate and block. In the layout
`rows` every run has its own row, and in `seeds` all the runs share five.

Usage: python benchmarks/tables.py [RUN_COUNT...]
"""

import json
import resource
import sys
import tempfile
import time
from pathlib import Path

from cramming_sas import table
from cramming_sas.tasks.glue import AVERAGED_TASKS

SAMPLE_RUN = Path(__file__).parent.parent / "tests/stored/v1/finished"
BLOCKS = "pre_ln", "parallel", "v_skipinit", "sas", "sas_p"


def write_study(directory, run_count, layout):
    manifest = json.loads((SAMPLE_RUN / "glue/model.json").read_bytes())
    score = json.loads((SAMPLE_RUN / "glue/stsb/seed0.json").read_bytes())
    summary = manifest["pretraining"]
    for index in range(run_count):
        summary["block"] = summary["settings"]["model"]["block"] = BLOCKS[index % len(BLOCKS)]
        summary["settings"]["seed"] = index if layout == "seeds" else 0
        summary["settings"]["train"]["lr"] = 1e-3 if layout == "seeds" else 1e-6 * (index + 1)
        documents = {"summary.json": summary, "glue/model.json": manifest}
        for task in AVERAGED_TASKS:
            metrics = {split: {task.metrics[0]: index / run_count} for split in task.dev_splits}
            documents[f"glue/{task.name}/seed0.json"] = score | {"task": task.name, "metrics": metrics}
        for name, document in documents.items():
            path = directory / f"run{index}" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(document))


def measure_seconds(directory, table_format):
    start_time = time.process_time()
    table(directory, table_format)
    return time.process_time() - start_time


def main(run_counts):
    print("  runs  layout  terminal    latex  peak memory")
    for run_count in run_counts:
        for layout in "rows", "seeds":
            with tempfile.TemporaryDirectory() as directory:
                write_study(Path(directory), run_count, layout)
                terminal, latex = (measure_seconds(directory, name) for name in ("terminal", "latex"))
            megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            print(f"{run_count:6}  {layout:6}  {terminal:6.2f} s  {latex:5.2f} s  {megabytes:8.0f} MB", flush=True)


if __name__ == "__main__":
    main(list(map(int, sys.argv[1:])) or [200, 1000, 10_000])
