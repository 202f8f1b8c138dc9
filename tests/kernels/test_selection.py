import pytest
import torch

from cramming_sas import UserError, load_settings, pretrain
from cramming_sas.kernels import selection
from cramming_sas.model import SasConfig, SasForMaskedLM
from cramming_sas.model.blocks import Block, SasP
from cramming_sas.pretraining.models import build_model
from cramming_sas.pretraining.train_module import PretrainingStep
from cramming_sas.runtime.setup import EAGER_MODE, ExecutionMode, build_runtime
from cramming_sas.runtime.step_comparison import ComparisonResult

MODES = [
    ExecutionMode("triton", use_cuda_graphs=True),
    ExecutionMode("triton"),
    ExecutionMode("torch", is_compiled=True, use_cuda_graphs=True),
    ExecutionMode("torch", is_compiled=True),
    EAGER_MODE,
]


@pytest.fixture
def check_results(monkeypatch):
    """The result of each mode's check, as on a GPU. Those that a test does not set pass, and are fast."""
    results = {}
    monkeypatch.setattr(selection, "needs_check", lambda runtime: True)
    monkeypatch.setattr(
        selection, "check_step", lambda _, mode, __: results.setdefault(mode, ComparisonResult(None, 3))
    )
    return results


def select_for_settings(*arguments, sequence_count=8, config=None):
    settings = load_settings("size=tiny", "precision=fp16", *arguments)  # supported under the interpreter too
    with torch.device("meta"):
        config = config or build_model(settings, 256).config
    runtime = build_runtime(settings)
    runtime.compiler.use_cuda_graphs = settings.compile != "false"
    step = PretrainingStep(SasForMaskedLM, config, sequence_count, settings.data.row_length, settings)
    return selection.select_execution(settings.backend, step, runtime)


@pytest.mark.parametrize("failure_count", range(len(MODES)))
def test_auto_takes_the_first_mode_that_passes_with_one_warning(failure_count, check_results, caplog):
    check_results.update(dict.fromkeys(MODES[:failure_count], ComparisonResult("injected")))
    mode, cause = select_for_settings()
    assert mode == MODES[failure_count] and list(check_results) == MODES[: min(failure_count + 1, 4)]
    assert (cause or "").count("injected") == caplog.text.count("injected") == failure_count
    assert [record.levelname for record in caplog.records] == ["WARNING"] * bool(failure_count)


@pytest.mark.parametrize(("compiled_speedup", "index"), [(1.2, 0), (1.8, 2)])
def test_slow_kernels_are_compared_with_compiled_torch(compiled_speedup, index, check_results):
    check_results.update({MODES[0]: ComparisonResult(None, 1.5), MODES[2]: ComparisonResult(None, compiled_speedup)})
    assert select_for_settings() == (MODES[index], None)


@pytest.mark.parametrize("argument", ["backend=triton", "compile=true"])
def test_explicit_setting_is_an_error_if_its_modes_fail(argument, check_results):
    check_results.update(dict.fromkeys(MODES, ComparisonResult("injected")))
    with pytest.raises(UserError, match="failed for backend=triton, with CUDA graphs: injected"):
        select_for_settings(argument)


def test_compile_false_runs_no_check(check_results):
    assert select_for_settings("compile=false").mode == EAGER_MODE and not check_results


@pytest.mark.parametrize(
    ("argument", "reason"),
    [
        ("recipe=decoder", "model.causal=true"),
        ("model.values=dense", "model.values=dense"),
        ("model.train_betas=false", "model.train_betas=false"),
        ("block=pre_ln model.beta_ff=0.5", "model.beta_ff=0.5"),
        ("model.heads=16", "model.width / model.heads from 32 to 128, got 16"),
        ("data.row_length=1024", "at most 512 tokens, got 1024"),
        ("model.neighbours=9", "model.neighbours of at most 8"),
    ],
)
def test_uncovered_model_uses_torch_or_is_an_error(argument, reason, caplog, check_results):
    assert select_for_settings(*argument.split()) == (MODES[2], None)
    assert len(caplog.messages) == 1 and reason in caplog.text
    with pytest.raises(UserError, match=f"backend=triton, but .*{reason}"):
        select_for_settings(*argument.split(), "backend=triton")


def test_micro_batch_that_would_overflow_the_indices_is_rejected():
    with pytest.raises(UserError, match="per forward pass, got 100000"):
        select_for_settings("backend=triton", sequence_count=100_000)


def test_subclass_of_a_covered_block_is_not_covered(monkeypatch):
    monkeypatch.setattr(Block, "registry", dict(Block.registry))

    class Modified(SasP, name="modified"):
        pass

    with pytest.raises(UserError, match="do not cover block=modified"):
        select_for_settings("backend=triton", config=SasConfig(block="modified"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_triton_on_a_cpu_is_an_error_before_the_corpus_is_prepared(
    small_run_arguments, empty_cache, tmp_path, monkeypatch
):
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(UserError, match="need a CUDA device"):
        pretrain(load_settings(*small_run_arguments, "backend=triton", f"out={tmp_path / 'run'}"))
    assert not list(empty_cache.glob("corpus-*"))
