"""Leaving the kernels during a run, when they part from the modules."""

import pytest
import torch

from cramming_sas import Interrupted, UserError, load_settings, pretrain
from cramming_sas.kernels import selection, sublayers
from cramming_sas.pretraining import divergence
from cramming_sas.pretraining.trainer import Trainer
from cramming_sas.runtime.setup import EAGER_MODE, ExecutionMode
from tests.helpers import read_metrics, read_weights

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="injects its faults under the interpreter")

STEP_COUNT = 6
ARGUMENTS = (
    *("model.layers=1", "model.heads=1", "train.eps=1e-4", "data.validation_rows=2"),
    *("train.batch_size=1", "train.batch_step=1", f"budget={16 * STEP_COUNT}tok", "save_every=32tok"),
)


@pytest.fixture
def run_with_fault(small_run_arguments, tmp_path, monkeypatch):
    """From its fourth step on, the kernels multiply the MLP's activations by `get_factor()`."""
    compute_geglu = sublayers.compute_geglu
    train_step = Trainer.train_step
    monkeypatch.setattr(
        selection,
        "list_candidate_modes",
        lambda backend, *_: [EAGER_MODE if backend == "torch" else ExecutionMode("triton")],
    )

    def run_pretraining(get_factor, *arguments, name="run", stop_step=None):
        def take_faulty_step(trainer, _):
            if trainer.state.step == 3:
                monkeypatch.setattr(sublayers, "compute_geglu", lambda inputs: get_factor() * compute_geglu(inputs))
            return train_step(trainer, lambda: trainer.state.step == stop_step)

        monkeypatch.setattr(Trainer, "train_step", take_faulty_step)
        return pretrain(load_settings(*small_run_arguments, *ARGUMENTS, *arguments, f"out={tmp_path / name}"))

    return run_pretraining


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("get_factor", "cause"),
    [
        (lambda: torch.inf, "step 4: their hidden states have a relative error of nan"),
        (lambda: 1e5, "step 4: their hidden states have a relative error of 1"),
    ],
    ids=["overflow", "wrong-value"],
)
def test_run_continues_on_torch_from_the_last_agreeing_checkpoint(get_factor, cause, run_with_fault, tmp_path, caplog):
    summary = run_with_fault(get_factor)
    assert cause in summary["backend_fallback"] and caplog.text.count(cause) == 1
    assert (summary["backend"], summary["skipped_steps"], summary["rollbacks"]) == ("torch + triton", 0, 0)
    assert [line["step"] for line in read_metrics(tmp_path / "run")] == list(range(1, STEP_COUNT + 1))
    run_with_fault(get_factor, "backend=torch", name="reference")
    torch.testing.assert_close(read_weights(tmp_path / "run"), read_weights(tmp_path / "reference"), atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_overflow_on_training_batches_alone_leaves_the_kernels(run_with_fault, monkeypatch):
    monkeypatch.setattr(divergence, "MAX_CONSECUTIVE_SPIKE_STEPS", 2)
    backpropagate = sublayers.backpropagate_geglu
    monkeypatch.setattr(sublayers, "backpropagate_geglu", lambda x, grad, out: backpropagate(x, torch.inf * grad, out))
    summary = run_with_fault(lambda: 1, "save_every=1h")
    assert "gradient is not finite" in summary["backend_fallback"]
    assert (summary["backend"], summary["skipped_steps"]) == ("torch", 0)


def test_resumed_run_stays_on_torch(run_with_fault, caplog):
    with pytest.raises(Interrupted, match="Step 5 is saved"):
        run_with_fault(lambda: 1e5, stop_step=5)
    caplog.clear()
    assert "step 4" in run_with_fault(lambda: 1e5)["backend_fallback"] and "Continuing" not in caplog.text


def test_mismatch_is_an_error_with_backend_triton(run_with_fault):
    with pytest.raises(UserError, match=r"backend=triton, but the kernels failed at step 4.*with backend=torch"):
        run_with_fault(lambda: 1e5, "backend=triton")
    assert run_with_fault(lambda: 1e5, "backend=torch")["status"] == "finished"
