import functools

import pytest
import torch

from cramming_sas import UserError, load_settings, pretrain
from cramming_sas.runtime import compilation
from cramming_sas.runtime.compilation import Compiler
from tests.helpers import read_weights


@pytest.fixture
def failing_backend(monkeypatch):
    """The probe passes, and then every real compilation fails."""

    def fail_to_compile(graph, inputs):
        raise ValueError("unsupported operator")

    torch.compiler.reset()
    monkeypatch.setattr(compilation, "_probe_compiler", lambda device: None)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=fail_to_compile))


def test_failed_compilation_is_recorded_as_uncompiled(
    failing_backend, small_run_arguments, finished_run, tmp_path, caplog
):
    summary = pretrain(load_settings(*small_run_arguments, "compile=auto", f"out={tmp_path}"))
    assert summary["compiled"] is False and caplog.text.count("Running uncompiled") == 1
    torch.testing.assert_close(read_weights(tmp_path), read_weights(finished_run), atol=0, rtol=0)


def test_failed_compilation_is_an_error_with_compile_true(failing_backend):
    with pytest.raises(UserError, match=r"torch.compile failed"):
        Compiler("true", torch.device("cpu")).compile(lambda x: x + 1)(torch.ones(2))


def test_error_in_the_function_propagates_and_keeps_the_compiler_enabled(failing_backend):
    compiler = Compiler("auto", torch.device("cpu"))
    with pytest.raises(RuntimeError, match="size of tensor"):
        compiler.compile(lambda x, y: x + y)(torch.ones(2), torch.ones(3))
    assert compiler.is_enabled
