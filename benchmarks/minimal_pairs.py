"""`evaluate task.type=minimal_pairs` against a loop that puts each sentence's masked copies in one batch.

    python benchmarks/minimal_pairs.py BLIMP_DIRECTORY PAIRS_PER_FILE MODEL...

MODEL is a masked LM: a run's model/ or a Hub name. Both score one sample, and each time includes loading the model.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from timing import print_speedups
from transformers import AutoModelForMaskedLM, AutoTokenizer

import cramming_sas as cs
from cramming_sas.finetuning.data import load_tasks

ARGUMENTS = "task.type=minimal_pairs", "task.name=blimp", "precision=fp32"


@torch.inference_mode()
def score_with_loop(name: str, pairs: list[tuple[str, ...]]) -> list[float]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForMaskedLM.from_pretrained(name).to(device)
    tokenizer = AutoTokenizer.from_pretrained(name)

    def score_sentence(sentence: str) -> float:
        input_ids = torch.tensor(tokenizer(sentence)["input_ids"], device=device)
        positions = torch.arange(1, len(input_ids) - 1, device=device)
        copies = input_ids.repeat(len(positions), 1)
        copies[positions - 1, positions] = tokenizer.mask_token_id
        log_probabilities = model(copies).logits[positions - 1, positions].log_softmax(1)
        return log_probabilities[positions - 1, input_ids[positions]].sum().item()

    return [score_sentence(good) - score_sentence(bad) for good, bad in pairs]


def compare_with_loop(name: str, pairs: list[tuple[str, ...]], sample_path: Path) -> None:
    margins = {}

    def run_evaluate() -> None:
        with tempfile.TemporaryDirectory() as directory:
            cs.evaluate(
                cs.load_settings(
                    *ARGUMENTS, f"task.validation_file={sample_path}", f"checkpoint={name}", f"out={directory}"
                )
            )
            result = json.loads(Path(directory, "glue/blimp/seed0.json").read_text())
        margins["evaluate"] = result["predictions"]["validation"]

    def run_loop() -> None:
        margins["loop"] = score_with_loop(name, pairs)

    print_speedups({"evaluate": run_evaluate, "loop": run_loop})
    accuracies = {key: round(100 * float(np.mean(np.array(values) > 0)), 2) for key, values in margins.items()}
    difference = np.abs(np.subtract(*margins.values())).max()
    print(f"{name}: {len(margins['loop'])} pairs, accuracy {accuracies}, largest difference {difference:.1e}")


def main(blimp_directory: str, pairs_per_file: str, *names: str) -> None:
    sample_arguments = f"task.validation_file={blimp_directory}", f"task.pairs_per_file={pairs_per_file}"
    (data,) = load_tasks(cs.load_settings(*ARGUMENTS, *sample_arguments))
    pairs = data.splits["validation"].texts
    with tempfile.TemporaryDirectory() as directory:
        sample_path = Path(directory, "sample.json")
        sample_path.write_text(json.dumps([{"sentence_good": good, "sentence_bad": bad} for good, bad in pairs]))
        for name in names:
            compare_with_loop(name, pairs, sample_path)


if __name__ == "__main__":
    main(*sys.argv[1:])
