import json

import numpy as np
import pytest
import torch
import transformers
from tokenizers import processors

from cramming_sas import UserError, evaluate, load_settings
from cramming_sas.model import SasForCausalLM, SasForMaskedLM
from tests.helpers import make_small_bert_config, make_small_config, perturb_weights, read_json

PAIRS = {
    "agreement": [
        ("the goat guards a barn.", "the goat guard a barn."),
        ("a whale crosses the reef.", "a whale the reef crosses."),
        ("The hen.", "the hen."),
    ],
    "order": [("the gloomy sailor leaves 字.", "sailor the leaves."), ("the goat guards a barn.", "goat")],
}


@pytest.fixture
def pairs_directory(tmp_path):
    directory = tmp_path / "pairs"
    directory.mkdir()
    records = [{"sentence_good": a, "sentence_bad": b, "linguistics_term": "agreement"} for a, b in PAIRS["agreement"]]
    (directory / "first.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    lines = ["sentence_bad,sentence_good", *(f"{bad},{good}" for good, bad in PAIRS["order"])]
    (directory / "order.csv").write_text("\n".join(lines))
    (directory / "README.md").write_text("Not pairs.")
    return directory


def build_model(kind, tokenizer):
    vocab_size = len(tokenizer)
    if kind == "encoder":
        return SasForMaskedLM(make_small_config(vocab_size=vocab_size, positions="rotary", neighbours=2))
    if kind == "decoder":
        return SasForCausalLM(make_small_config(vocab_size=vocab_size, causal=True))
    if kind == "bert":
        return transformers.BertForMaskedLM(make_small_bert_config(tokenizer))
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=vocab_size, n_embd=16, n_layer=1, n_head=2))


@torch.no_grad()
def score_with_plain_loop(model, tokenizer, sentence):
    word_ids = tokenizer(sentence, add_special_tokens=False)["input_ids"]
    score = 0.0
    for index, token_id in enumerate(word_ids):
        if model.can_generate():
            logits = model(torch.tensor([[tokenizer.sep_token_id, *word_ids[:index]]])).logits[0, -1]
        else:
            masked_ids = [*word_ids[:index], tokenizer.mask_token_id, *word_ids[index + 1 :]]
            input_ids = torch.tensor([[tokenizer.cls_token_id, *masked_ids, tokenizer.sep_token_id]])
            logits = model(input_ids).logits[0, index + 1]
        score += logits.log_softmax(0)[token_id].item()
    return score


def run_evaluate(checkpoint, out, *arguments):
    common = "task.type=minimal_pairs", "task.name=pairs", "precision=fp32"
    evaluate(load_settings(f"checkpoint={checkpoint}", f"out={out}", *common, *arguments))
    return read_json(out / "glue/pairs/seed0.json")


@pytest.mark.parametrize("kind", ["encoder", "decoder", "bert", "gpt2"])
def test_scores_match_a_plain_loop(finished_run, pairs_directory, tmp_path, kind):
    tokenizer = transformers.AutoTokenizer.from_pretrained(finished_run / "model")
    if template := {"decoder": "[SEP] $A", "gpt2": "$A"}.get(kind):
        special_tokens = [("[SEP]", tokenizer.sep_token_id)]
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(template, None, special_tokens)
        tokenizer.bos_token = "[SEP]"
    model = perturb_weights(build_model(kind, tokenizer))
    model.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    result = run_evaluate(tmp_path / "model", tmp_path / "out", f"task.validation_file={pairs_directory}")
    pairs = [*PAIRS["agreement"], *PAIRS["order"]]
    good, bad = np.array([[score_with_plain_loop(model, tokenizer, text) for text in pair] for pair in pairs]).T
    np.testing.assert_allclose(result["predictions"]["validation"], good - bad, atol=2e-4)
    is_correct = good > bad
    assert result["metrics"]["validation"] == {
        "accuracy": is_correct.mean(),
        "accuracy/agreement": is_correct[:3].mean(),
        "accuracy/order": is_correct[3:].mean(),
    }


def test_sample_of_blimp_is_fixed_by_its_seed(finished_run, test_data_directory, tmp_path):
    (tmp_path / "blimp").mkdir()
    for name in "adjunct_island.jsonl", "causative.jsonl":
        (tmp_path / "blimp" / name).symlink_to(test_data_directory / "data/tasks/blimp" / name)
    arguments = f"task.validation_file={tmp_path / 'blimp'}", "task.pairs_per_file=2"
    first, second, other = (
        run_evaluate(finished_run, tmp_path / str(index), *arguments, f"task.split_seed={seed}")
        for index, seed in enumerate([0, 0, 1])
    )
    assert first["data"]["rows"] == {"validation": 4} and "accuracy/island_effects" in first["metrics"]["validation"]
    assert first["data"] == second["data"] != other["data"]


def test_model_without_a_language_model_head_is_rejected(tokenizer, pairs_directory, tmp_path):
    transformers.BertModel(make_small_bert_config(tokenizer)).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    with pytest.raises(UserError, match="no language-model head"):
        run_evaluate(tmp_path / "model", tmp_path / "out", f"task.validation_file={pairs_directory}")


def test_missing_sentence_is_rejected_with_its_line(finished_run, pairs_directory, tmp_path):
    (pairs_directory / "order.csv").write_text("sentence_good,sentence_bad\na,b\nc,\n")
    with pytest.raises(UserError, match=r"order.csv, line 3: 'sentence_bad' is empty"):
        run_evaluate(finished_run, tmp_path / "out", f"task.validation_file={pairs_directory}")
