"""The triton backend in pretraining and fine-tuning, against the torch backend."""

import dataclasses

import numpy as np
import pytest
import torch
from torch.nn.utils import parameters_to_vector

from cramming_sas import Interrupted, finetune, load_settings, pretrain, table
from cramming_sas.finetuning.task_types import Regression
from cramming_sas.finetuning.trainer import train_model
from cramming_sas.model import SasForSequenceClassification
from cramming_sas.pretraining.models import build_model
from cramming_sas.pretraining.train_module import TrainModule
from cramming_sas.pretraining.trainer import Trainer
from cramming_sas.runtime.setup import ExecutionMode, build_runtime
from cramming_sas.tasks.glue import GLUE_TASKS
from tests.helpers import SMALL_RUN_ARGUMENTS, perturb_weights, read_json, read_metrics
from tests.kernels.cases import DEVICE, FAST_RECIPE, Case

ON_GPU = DEVICE.type == "cuda"
PRECISIONS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("bf16", "fp16")] if ON_GPU else ["fp32"]
TOLERANCE = 0.15 if ON_GPU else 1e-3
# Adam's default epsilon would amplify the rounding errors of tiny gradients.
ARGUMENTS = ["model.heads=1", "train.eps=1e-4", "glue.eps=1e-4"]


def get_backend_arguments(backend, precision):
    """The kernels run with CUDA graphs, and the reference in float32 without them."""
    return ["backend=triton", f"precision={precision}", "compile=auto"] if backend == "triton" else ["backend=torch"]


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(
    "variant", ["block=sas_p", "block=v_skipinit recipe=paper", "block=pre_ln recipe=paper", "train.detection_weight=3"]
)
def test_accumulated_updates_match_the_torch_backend(variant, precision, monkeypatch):
    # A rounding error in the generator's logits could change a sample.
    monkeypatch.setattr("cramming_sas.pretraining.detection.sample_tokens", lambda _, draws: (200 * draws).long())

    def train_steps(backend):
        arguments = *SMALL_RUN_ARGUMENTS, *ARGUMENTS, *variant.split(), *get_backend_arguments(backend, precision)
        settings = load_settings(*arguments, "micro_batch=3")
        mode = ExecutionMode(backend, use_cuda_graphs=ON_GPU and backend == "triton")
        module = TrainModule(perturb_weights(build_model(settings, 200)), 4, settings, build_runtime(settings), mode)
        module.grad_scaler.load_state_dict(module.grad_scaler.state_dict() | {"scale": 256.0})
        before = parameters_to_vector(module.objective.modules.parameters()).detach()
        generator = np.random.default_rng(0)
        losses = []
        for step, batch_size in enumerate([4, 7, 2, 7, 8] if ON_GPU else [4, 2]):
            sequences = generator.integers(5, 200, size=(batch_size, 16))
            for start in range(0, batch_size, 3):
                module.accumulate_gradients(sequences[start : start + 3], 10 * step + start, batch_size)
            losses.append(module.reduce_gradients().loss)
            module.step_optimizers(0.002 * (step + 1))
            losses.append(module.compute_validation_loss(sequences[:2]))
        assert bool(module.graphs.graphs) == (ON_GPU and backend == "triton")
        return losses, parameters_to_vector(module.objective.modules.parameters()).detach() - before

    (expected_losses, expected) = train_steps("torch")
    (losses, actual) = train_steps("triton")
    assert losses == pytest.approx(expected_losses, rel=TOLERANCE / 10)
    assert (actual - expected).norm() < (2 * TOLERANCE if ON_GPU else TOLERANCE) * expected.norm()


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("block", "config"), [("sas_p", FAST_RECIPE | {"pooling": "mean"}), ("pre_ln", {})])
def test_fine_tuning_matches_the_torch_backend(block, config, precision, tokenizer, variable_length_split):
    split = variable_length_split
    if not ON_GPU:  # the interpreter is slow
        split = dataclasses.replace(split, sequences=split.sequences.select(np.arange(5)))
    schedule = (
        ["glue.epochs=4", "glue.batch_size=5"]
        if ON_GPU
        else ["glue.epochs=1", f"glue.batch_size={len(split.sequences) // 2 + 1}"]
    )

    def compute_update(backend):
        arguments = "compile=false", "precision=fp32", *get_backend_arguments(backend, precision)
        settings = load_settings(*ARGUMENTS, *arguments, *schedule, "glue.warmup=0")
        torch.manual_seed(0)
        case = Case(block, head_count=1, config=config | {"vocab_size": len(tokenizer), "num_labels": 1})
        model = perturb_weights(SasForSequenceClassification(case.build_config())).to(DEVICE)
        before = parameters_to_vector(model.parameters()).detach()
        runtime = build_runtime(settings)
        runtime.device.initial_loss_scale = 16.0
        assert train_model(
            model, Regression(GLUE_TASKS["stsb"]), split, settings.glue, 0, runtime, backend, lambda *_: None
        )
        return parameters_to_vector(model.parameters()).detach() - before

    expected = compute_update("torch")
    assert (compute_update("triton") - expected).norm() < TOLERANCE * expected.norm()


@pytest.mark.parametrize("precision", PRECISIONS[:1])
def test_a_run_moves_between_backends_and_the_table_says_so(precision, small_run_arguments, tmp_path, monkeypatch):
    budget = "budget=192tok", "train.batch_size=4", "train.batch_step=4", "data.validation_rows=2", "save_every=64tok"
    glue = "glue.tasks=[cola]", "glue.seeds=[0]", "glue.epochs=1", "glue.max_train_rows=4"

    def load_run_settings(name, backend):
        arguments = *small_run_arguments, *ARGUMENTS, *budget, *glue, *get_backend_arguments(backend, precision)
        return load_settings(*arguments, f"out={tmp_path / name}")

    expected = pretrain(load_run_settings("torch", "torch"))
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        step = Trainer.train_step
        patch.setattr(Trainer, "train_step", lambda self, _: step(self, lambda: self.state.step == 1))
        pretrain(load_run_settings("mixed", "torch"))
    settings = load_run_settings("mixed", "triton")
    summary = pretrain(settings)
    assert (expected["backend"], summary["backend"]) == ("torch", "torch + triton")
    assert summary["val_loss"] == pytest.approx(expected["val_loss"], rel=TOLERANCE / 10)
    assert len(read_metrics(tmp_path / "mixed")) == 3
    settings.checkpoint = settings.out
    assert read_json(finetune(settings) / "glue/cola/seed0.json")["backend"] == "triton"
    assert "torch + triton" in table(tmp_path / "mixed")
