"""`predict` with an int8 export against the same model in torch, in float32 ONNX, and in its own library.

    python benchmarks/int8.py MODEL FILE

MODEL is a classifier, a tagger or an embedding model. FILE is JSON Lines with a `text` column. The library is
transformers' `pipeline`, or sentence-transformers' `encode`, at two batch sizes. Each contender loads the model, reads
the file and writes its outputs. `export` prints the agreement of int8 on FILE.
"""

import functools
import json
import sys
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import transformers
from timing import print_speedups

import cramming_sas as cs
from cramming_sas.finetuning.trained_models import load_trained_model

BATCH_SIZES = 8, 32
COLUMNS = "task.text_columns=[text]"


def main(model: str, input_file: str) -> None:
    task_type, _, tokenizer, _ = load_trained_model(cs.load_settings(f"checkpoint={model}"))
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        output_path = directory / "output.parquet"

        def run_predict(checkpoint: object) -> None:
            output_path.unlink(missing_ok=True)
            cs.predict(
                cs.load_settings(f"checkpoint={checkpoint}", f"input_file={input_file}", f"out={output_path}", COLUMNS)
            )

        def run_library(batch_size: int) -> None:
            texts = [json.loads(line)["text"] for line in Path(input_file).read_text().splitlines()]
            if task_type.name == "embedding":
                from sentence_transformers import SentenceTransformer

                outputs = list(SentenceTransformer(model).encode(texts, batch_size=batch_size))
            else:
                truncation = {"truncation": True, "max_length": tokenizer.max_length}
                options = {"aggregation_strategy": "first"} if task_type.has_token_outputs else truncation
                outputs = transformers.pipeline(task_type.pipeline_tag, model)(texts, batch_size=batch_size, **options)
            pq.write_table(pa.table({"text": texts, "output": outputs}), output_path)

        contenders = {}
        for variant, arguments in {
            "int8": ["quantize=int8", f"input_file={input_file}", COLUMNS],
            "float32": [],
        }.items():
            path = cs.export(
                cs.load_settings(f"checkpoint={model}", f"out={directory / variant}", "format=onnx", *arguments)
            )
            contenders[f"predict, ONNX {variant}"] = functools.partial(run_predict, path)
        contenders["predict, torch"] = functools.partial(run_predict, model)
        contenders |= {f"library, batches of {size}": functools.partial(run_library, size) for size in BATCH_SIZES}
        print_speedups(contenders)


if __name__ == "__main__":
    main(*sys.argv[1:])
