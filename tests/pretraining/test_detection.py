import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.nn import functional as F
from transformers import pipeline

from cramming_sas import Interrupted, UserError, export, load_settings, pretrain
from cramming_sas.commands.bench import count_flops_per_token
from cramming_sas.pretraining.detection import sample_tokens
from cramming_sas.pretraining.masking import draw_uniform, mask_tokens
from cramming_sas.pretraining.trainer import Trainer
from tests.helpers import MASK_ID, make_train_module, read_weights

SEQUENCES = np.random.default_rng(0).integers(5, 200, size=(7, 16))
WEIGHT = 3.0
DETECTION = f"train.detection_weight={WEIGHT}"


@given(st.lists(st.floats(-8, 8) | st.just(-np.inf), min_size=1, max_size=12), st.integers(0, 2**32 - 1))
def test_samples_follow_the_softmax(values, seed):
    logits = torch.tensor([*values, 0.0, -np.inf])
    draws = draw_uniform(torch.empty(100, 100), 0, seed)
    counts = sample_tokens(logits.expand(100, 100, -1), draws).flatten().bincount(minlength=len(logits))
    torch.testing.assert_close(counts / draws.numel(), logits.softmax(0), atol=0.025, rtol=0)
    assert not counts[logits.isinf()].any()


def test_non_finite_logits_give_valid_ids():
    assert 0 <= sample_tokens(torch.full((1, 5), torch.nan), torch.tensor([0.5])).item() < 5


@pytest.mark.parametrize(("block", "micro_batch"), [("sas_p", 3), ("pre_ln", 8)])
def test_accumulated_gradients_are_those_of_the_sum_of_the_three_losses(block, micro_batch):
    module = make_train_module(DETECTION, f"block={block}", f"micro_batch={micro_batch}")
    reference = copy.deepcopy(module.objective.modules)
    reference.zero_grad()
    module.accumulate_batch(SEQUENCES)
    loss = module.reduce_gradients().loss / len(SEQUENCES)

    model, detection = reference.values()
    tokens = torch.from_numpy(SEQUENCES).to(module.model.device)
    masked_ids, positions, targets = mask_tokens(tokens, 0, 0, 0.25, MASK_ID, 200)
    ignored = torch.full_like(tokens, -100)
    generator_labels = ignored.scatter(1, positions[:, ::2], targets[:, ::2])
    generated = detection.generator(masked_ids, labels=generator_labels)
    samples = sample_tokens(generated.logits.detach(), draw_uniform(tokens, 0, 0))
    input_ids = torch.where(generator_labels == -100, masked_ids, samples)
    output = model(input_ids, labels=ignored.scatter(1, positions, targets), output_hidden_states=True)
    detection_losses = [
        F.binary_cross_entropy_with_logits(logits[ids != MASK_ID], (ids != original)[ids != MASK_ID].float())
        for logits, ids, original in zip(
            detection.head(output.hidden_states[-1])[..., 0], input_ids, tokens, strict=True
        )
    ]
    (output.loss + generated.loss + WEIGHT * torch.stack(detection_losses).mean()).backward()

    assert (input_ids == MASK_ID).any() and loss == pytest.approx(output.loss.item(), rel=1e-4)
    actual, expected = (
        {name: p.grad for name, p in m.named_parameters()} for m in (module.objective.modules, reference)
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)


def test_validation_is_unchanged_and_the_flop_count_includes_the_generator():
    with_detection = make_train_module(DETECTION)
    without = make_train_module()
    assert with_detection.compute_validation_loss(SEQUENCES) == without.compute_validation_loss(SEQUENCES)
    assert count_flops_per_token(with_detection) > 2 * count_flops_per_token(without)


def test_run_resumes_exactly_and_exports_a_plain_masked_lm(small_run_arguments, finished_run, tmp_path, monkeypatch):
    def load_run_settings(name):
        return load_settings(*small_run_arguments, DETECTION, f"out={tmp_path / name}")

    pretrain(load_run_settings("reference"))
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        step = Trainer.train_step
        patch.setattr(Trainer, "train_step", lambda self, _: step(self, lambda: self.state.step == 9))
        pretrain(load_run_settings("resumed"))
    export(load_settings(f"checkpoint={tmp_path / 'resumed'}", f"out={tmp_path / 'exported'}"))
    pretrain(load_run_settings("resumed"))

    weights = read_weights(tmp_path / "resumed")
    torch.testing.assert_close(
        weights, read_weights(tmp_path / "reference"), atol=1e-4 * torch.cuda.is_available(), rtol=0
    )
    assert (
        weights.keys() == read_weights(finished_run).keys() == load_file(tmp_path / "exported/model.safetensors").keys()
    )
    assert len(pipeline("fill-mask", str(tmp_path / "resumed/model"), top_k=3)("the [MASK] is")) == 3


def test_causal_model_is_rejected():
    with pytest.raises(UserError, match=r"train.detection_weight must be 0 when model.causal=true, got 3"):
        load_settings("recipe=decoder", DETECTION)
