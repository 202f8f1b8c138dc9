"""Tagging and multi-label against their references: conlleval, scikit-learn and transformers' `pipeline`.

    python benchmarks/task_references.py tagging UNER_FILE SENTENCE_COUNT [MODEL]
    python benchmarks/task_references.py multi_label GOEMOTIONS_DIRECTORY KEPT_MODEL

It needs the `conlleval` package. KEPT_MODEL is fine-tuned on GoEmotions, with the names in labels.txt as `task.labels`.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import transformers
from sklearn import metrics

import cramming_sas as cs

PIPELINE_ROW_COUNT = 500


def run_predict(model: str, rows: list[dict], path: Path) -> list[dict]:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    output = cs.predict(cs.load_settings(f"checkpoint={model}", f"input_file={path}", "precision=fp32"))
    return [json.loads(line) for line in output.read_text(encoding="utf-8").split("\n") if line]


def run_evaluate(model: str, path: Path, directory: Path, *arguments: str) -> dict:
    task = f"task.validation_file={path}", "task.name=task"
    cs.evaluate(cs.load_settings(f"checkpoint={model}", *task, f"out={directory}", "precision=fp32", *arguments))
    return json.loads((directory / "glue/task/seed0.json").read_text())


def check_tagging(directory: Path, uner_file: str, sentence_count: str, model: str = "dslim/bert-base-NER") -> None:
    import conlleval

    blocks = Path(uner_file).read_text(encoding="utf-8").strip().split("\n\n")[: int(sentence_count)]
    (directory / "sample.iob2").write_text("\n\n".join(blocks) + "\n", encoding="utf-8")
    print("evaluate: ", run_evaluate(model, directory / "sample.iob2", directory)["metrics"]["validation"])
    sentences = [[line.split("\t") for line in block.split("\n") if not line.startswith("#")] for block in blocks]
    tagged = run_predict(model, [{"tokens": [cells[1] for cells in rows]} for rows in sentences], directory / "w.jsonl")
    lines = []
    for rows, output in zip(sentences, tagged, strict=True):
        tags = output["prediction"] or ["O"] * len(rows)
        lines += [*(f"word {cells[2]} {tag}" for cells, tag in zip(rows, tags, strict=True)), ""]
    print("conlleval:", conlleval.evaluate(lines)["overall"]["chunks"]["evals"])

    texts = [block.partition("# text = ")[2].partition("\n")[0] for block in blocks]
    actual = run_predict(model, [{"text": text} for text in texts], directory / "texts.jsonl")
    expected = transformers.pipeline("ner", model)(texts, aggregation_strategy="first")
    ours = {(i, e["label"], e["start"], e["end"]): e for i, row in enumerate(actual) for e in row["entities"] or []}
    theirs = {(i, e["entity_group"], e["start"], e["end"]): e for i, row in enumerate(expected) for e in row}
    shared = ours.keys() & theirs.keys()
    difference = max(abs(ours[key]["probability"] - theirs[key]["score"]) for key in shared)
    print(f"entities: {len(ours)} by predict, {len(theirs)} by pipeline, {len(shared)} equal, within {difference:.1e}")


def check_multi_label(directory: Path, goemotions_directory: str, model: str) -> None:
    path = Path(goemotions_directory, "dev.tsv")
    result = run_evaluate(model, path, directory, "task.column_names=[text,label,id]", "task.label_separator=,")
    print("evaluate:    ", result["metrics"]["validation"])
    rows = [line.split("\t") for line in path.read_text(encoding="utf-8").split("\n") if line]
    label_ids = range(len(result["definition"]["labels"]))
    expected = np.array([[str(index) in row[1].split(",") for index in label_ids] for row in rows])
    predicted = np.array([[index in row for index in label_ids] for row in result["predictions"]["validation"]])
    scores = {f"{mode}_f1": metrics.f1_score(expected, predicted, average=mode) for mode in ("macro", "micro")}
    print("scikit-learn:", scores | {"accuracy": metrics.accuracy_score(expected, predicted)})

    texts = [row[0] for row in rows[:PIPELINE_ROW_COUNT]]
    actual = run_predict(model, [{"text": text} for text in texts], directory / "texts.jsonl")
    outputs = transformers.pipeline("text-classification", model, top_k=None)(texts)
    pairs = [(row["probabilities"], items) for row, items in zip(actual, outputs, strict=True) if row["probabilities"]]
    difference = max(abs(ours[item["label"]] - item["score"]) for ours, items in pairs for item in items)
    print(f"probabilities of {len(pairs)} texts: within {difference:.1e} of pipeline")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        {"tagging": check_tagging, "multi_label": check_multi_label}[sys.argv[1]](Path(name), *sys.argv[2:])
