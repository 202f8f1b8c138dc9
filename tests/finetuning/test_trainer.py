import dataclasses

import numpy as np
import pytest
import torch
import transformers

from cramming_sas import load_settings
from cramming_sas.config.finetuning_schema import GlueSettings
from cramming_sas.finetuning import batching, inference
from cramming_sas.finetuning.inference import InferenceRunner
from cramming_sas.finetuning.task_types import Regression
from cramming_sas.finetuning.tokenization import TaskTokenizer
from cramming_sas.finetuning.trainer import compute_learning_rate, train_model
from cramming_sas.model import SasForSequenceClassification
from cramming_sas.runtime.setup import build_runtime
from cramming_sas.tasks.glue import GLUE_TASKS
from tests.helpers import make_small_bert_config, make_small_config, perturb_weights

STSB = Regression(GLUE_TASKS["stsb"])


def test_schedule_is_transformers_cosine_with_warm_up():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.5e-4)
    reference = transformers.get_cosine_schedule_with_warmup(optimizer, 10, 95).lr_lambdas[0]
    assert [compute_learning_rate(s, 95, GlueSettings()) for s in range(95)] == pytest.approx(
        [1.5e-4 * reference(s) for s in range(95)]
    )


def test_pairs_are_joined_with_special_tokens_and_truncated(tokenizer):
    sequences = TaskTokenizer(tokenizer, 30).tokenize_texts([("goat", "hen [SEP] hen"), ("goat " * 99, "hen " * 99)])
    short, long = (tokenizer.convert_ids_to_tokens(ids) for ids in sequences.pad_inputs(30)["input_ids"].tolist())
    assert short[:4] == ["[CLS]", "goat", "[SEP]", "hen"] and short.count("[SEP]") == 2
    assert len(long) == 30 and long[-2:] == ["hen", "[SEP]"]


def train_and_predict(model, split, *arguments):
    settings = load_settings("precision=fp32", "compile=false", *arguments)
    glue = dataclasses.replace(settings.glue, epochs=2, batch_size=12, lr=1e-3)
    runtime = build_runtime(settings)
    assert train_model(model.to(runtime.device.torch_device), STSB, split, glue, 0, runtime, "torch", lambda *_: None)
    return InferenceRunner(model, STSB, None, runtime.device).compute_outputs(split.sequences)[:, 0].tolist()


def test_splitting_a_batch_by_length_preserves_the_updates(tokenizer, variable_length_split, monkeypatch):
    def compute_predictions():
        torch.manual_seed(0)
        config = make_small_bert_config(tokenizer, num_labels=1, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
        return train_and_predict(
            perturb_weights(transformers.BertForSequenceClassification(config)), variable_length_split
        )

    assert (
        len(variable_length_split.sequences.select(np.random.default_rng(0).permutation(24)[:12]).split_by_length())
        == 2
    )
    cut = compute_predictions()
    monkeypatch.setattr(batching, "MIN_PADDING_SAVED_BY_SPLIT", 10**9)
    assert cut == pytest.approx(compute_predictions(), abs=1e-4)


def test_compiled_fine_tuning_is_equal_to_eager(tokenizer, variable_length_split):
    if not build_runtime(load_settings()).compiler.is_enabled:
        pytest.skip("torch.compile does not work here")

    def compute_predictions(argument):
        torch.manual_seed(0)
        config = make_small_config(vocab_size=len(tokenizer), num_labels=1, num_hidden_layers=2, positions="rotary")
        return train_and_predict(perturb_weights(SasForSequenceClassification(config)), variable_length_split, argument)

    assert compute_predictions("compile=true") == pytest.approx(compute_predictions("compile=false"), abs=1e-3)


@pytest.mark.parametrize("pooling", ["first", "mean"])
def test_rounding_a_batch_up_changes_no_update(tokenizer, variable_length_split, monkeypatch, pooling):
    def compute_predictions(multiples):
        for name in "CPU_SHAPE_MULTIPLES", "GPU_SHAPE_MULTIPLES":
            monkeypatch.setattr(inference, name, multiples)
        torch.manual_seed(0)
        config = make_small_config(vocab_size=len(tokenizer), num_labels=1, neighbours=2, pooling=pooling)
        return train_and_predict(perturb_weights(SasForSequenceClassification(config)), variable_length_split)

    assert compute_predictions((50, 700)) == pytest.approx(compute_predictions((1, 1)), abs=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "pooling"), [("fp32", "first"), ("fp16", "mean"), ("auto", "mean")])
def test_cuda_graph_fine_tuning_matches_eager_launches(
    tokenizer, variable_length_split, monkeypatch, precision, pooling
):
    replays = []
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph) or id(graph)))
    settings = load_settings(f"precision={precision}", "glue.epochs=12", "glue.batch_size=5", "glue.lr=1e-3")

    def compute_weight_change(replayed):
        torch.manual_seed(0)
        shape = {"vocab_size": len(tokenizer), "num_labels": 1, "num_hidden_layers": 2, "neighbours": 2}
        model = perturb_weights(SasForSequenceClassification(make_small_config(**shape, pooling=pooling))).cuda()
        runtime = build_runtime(settings)
        before = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
        runtime.compiler.use_cuda_graphs = replayed
        assert train_model(model, STSB, variable_length_split, settings.glue, 0, runtime, "torch", lambda *_: None)
        return torch.nn.utils.parameters_to_vector(model.parameters()).detach() - before

    eager = compute_weight_change(False)
    replayed = compute_weight_change(True)
    assert len(replays) > 40 and len(set(replays)) > 1
    assert (replayed - eager).norm() < (1e-3 if precision == "fp32" else 0.03) * eager.norm()
