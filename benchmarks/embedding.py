"""Training an embedding model against sentence-transformers' trainer, and the memory of a large search.

    python benchmarks/embedding.py train RUN PAIRS_FILE [HUB_MODEL]
    python benchmarks/embedding.py search RUN DOCUMENT_COUNT QUERY_COUNT

`train` times one epoch on a JSON Lines file with the columns `anchor` and `positive`, with loading and tokenization,
and with the same loss, sampler, batch size, rate and dropout. The trainer gets ModernBERT in the shape of RUN. With
HUB_MODEL both train that instead, and their scores on held-out pairs are comparable.
`search` scores RUN on a generated BEIR directory, and prints the peak resident memory.
"""

import json
import resource
import sys
import tempfile
import time
from pathlib import Path
from random import Random

import transformers
from modernbert import build_modernbert_config
from timing import print_speedups

import cramming_sas as cs
from cramming_sas.demo.generator import generate_sentence
from cramming_sas.finetuning.data import load_tasks
from cramming_sas.runtime.setup import build_runtime

MAX_LENGTH = 256


def train_with_library(name: str, settings: cs.Settings, directory: Path) -> str:
    from datasets import Dataset
    from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer
    from sentence_transformers import SentenceTransformerTrainingArguments as Arguments
    from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    (data,) = load_tasks(settings)
    device = build_runtime(settings).device
    model = SentenceTransformer(name, model_kwargs={"attn_implementation": "sdpa" if device.is_cuda else "eager"})
    model.max_seq_length = MAX_LENGTH
    arguments = Arguments(
        str(directory),
        num_train_epochs=1,
        per_device_train_batch_size=settings.glue.batch_size,
        batch_sampler="no_duplicates",
        learning_rate=settings.glue.lr,
        lr_scheduler_type="cosine",
        warmup_steps=settings.glue.warmup,
        max_grad_norm=0,
        bf16=device.precision == "bf16",
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
    )
    dataset = Dataset.from_list([{"anchor": a, "positive": b} for a, b in data.splits["train"].texts])
    SentenceTransformerTrainer(model, arguments, dataset, loss=MultipleNegativesRankingLoss(model)).train()
    relevant: dict[str, set[str]] = {}
    for anchor, positive in data.splits["validation"].texts:
        relevant.setdefault(anchor, set()).add(positive)
    corpus = {text: text for texts in relevant.values() for text in texts}
    scores = InformationRetrievalEvaluator({text: text for text in relevant}, corpus, relevant)(model)
    return f"nDCG@10 {100 * scores['cosine_ndcg@10']:.1f}"


def time_training(directory: Path, run: str, pairs_file: str, hub_model: str | None = None) -> None:
    arguments = [f"checkpoint={hub_model or run}", "task.type=embedding", f"task.train_file={pairs_file}"]
    arguments += [
        "task.name=pairs",
        f"task.max_length={MAX_LENGTH}",
        "glue.epochs=1",
        "glue.seeds=[0]",
        "compile=false",
    ]
    settings = cs.load_settings(*arguments)
    if not hub_model:
        tokenizer = transformers.AutoTokenizer.from_pretrained(Path(run, "model"))
        config = build_modernbert_config(settings, build_runtime(settings), len(tokenizer), settings.glue.dropout)
        transformers.ModernBertModel(config).save_pretrained(directory / "modernbert")
        tokenizer.save_pretrained(directory / "modernbert")

    def run_finetune() -> str:
        out = cs.finetune(cs.load_settings(*arguments, f"out={tempfile.mkdtemp(dir=directory)}"))
        result = json.loads((out / "glue/pairs/seed0.json").read_text())
        return f"nDCG@10 {100 * result['metrics']['validation']['ndcg_at_10']:.1f}"

    library_model = hub_model or str(directory / "modernbert")
    print_speedups(
        {"finetune": run_finetune, "trainer": lambda: train_with_library(library_model, settings, directory)}
    )


def measure_search(directory: Path, run: str, document_count: str, query_count: str) -> None:
    random = Random(0)
    (directory / "qrels").mkdir()
    for name, count in ("corpus", int(document_count)), ("queries", int(query_count)):
        with (directory / f"{name}.jsonl").open("w") as file:
            for index in range(count):
                print(json.dumps({"_id": f"{name}{index}", "text": generate_sentence(random, index % 3, 0)}), file=file)
    lines = [f"queries{index}\tcorpus{index}\t1\n" for index in range(int(query_count))]
    (directory / "qrels/test.tsv").write_text("".join(["query-id\tcorpus-id\tscore\n", *lines]))
    start_time = time.process_time()
    cs.evaluate(
        cs.load_settings(
            f"checkpoint={run}", "task.type=embedding", f"task.validation_file={directory}", f"out={directory / 'out'}"
        )
    )
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    matrix_bytes = 4 * int(document_count) * int(query_count)
    print(
        f"{time.process_time() - start_time:.0f} CPU seconds, peak {peak_bytes / 1e9:.2f} GB; "
        f"the score matrix would take {matrix_bytes / 1e9:.2f} GB"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch_directory:
        {"train": time_training, "search": measure_search}[sys.argv[1]](Path(scratch_directory), *sys.argv[2:])
