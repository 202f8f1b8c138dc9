"""A copy of GLUE whose dev sets are examples held out from the training sets, for choosing a fine-tuning setting.

Usage: python benchmarks/held_out_glue.py GLUE_SOURCE NEW_DIRECTORY
"""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cramming_sas.tasks.glue import AVERAGED_TASKS
from cramming_sas.tasks.readers import read_split

MAX_HELD_OUT_COUNT = 1500
MAX_HELD_OUT_FRACTION = 0.2


def main(source, output_directory):
    for task in AVERAGED_TASKS:
        train = read_split(source, task, "train")
        columns = {names[0]: [texts[number] for texts in train.texts] for number, names in enumerate(task.text_columns)}
        examples = pa.table(columns | {"label": train.labels}).take(np.random.default_rng(0).permutation(len(train)))
        held_out_count = min(MAX_HELD_OUT_COUNT, int(MAX_HELD_OUT_FRACTION * len(examples)))
        directory = Path(output_directory, task.name)
        directory.mkdir(parents=True)
        pq.write_table(examples[held_out_count:], directory / "train.parquet")
        for split in task.dev_splits:
            pq.write_table(examples[:held_out_count], directory / f"{split}.parquet")


if __name__ == "__main__":
    main(*sys.argv[1:])
