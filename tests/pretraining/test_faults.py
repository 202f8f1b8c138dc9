"""Fault injection into real processes: signals, a full disk, corrupt checkpoints and non-finite values."""

import functools
import itertools
import os
import resource
import signal
import time

import pytest
import torch

from cramming_sas import cli, table
from cramming_sas.pretraining import checkpoints
from cramming_sas.pretraining.train_module import TrainModule
from cramming_sas.pretraining.trainer import Trainer
from tests.helpers import read_json, read_metrics, read_weights, start_command, wait_for_exit, wait_for_step

LONG_RUN_ARGUMENTS = "budget=40ktok", "save_every=4ktok"


@pytest.fixture(scope="module")
def reference_run(small_run_arguments, tmp_path_factory):
    out = tmp_path_factory.mktemp("reference")
    assert wait_for_exit(start_command("pretrain", *small_run_arguments, *LONG_RUN_ARGUMENTS, f"out={out}")) == 0
    return out


@pytest.fixture
def run(small_run_arguments, tmp_path):
    class Run:
        out = tmp_path / "run"
        output = tmp_path / "output"

        def start_process(self, *arguments, setup=None):
            return start_command(
                "pretrain",
                *small_run_arguments,
                *LONG_RUN_ARGUMENTS,
                f"out={self.out}",
                *arguments,
                output=self.output,
                setup=setup,
            )

        def run_until_exit(self, *arguments, setup=None):
            return wait_for_exit(self.start_process(*arguments, setup=setup))

        def read_summary(self):
            return read_json(self.out / "summary.json")

        def list_checkpoints(self):
            return sorted((self.out / "checkpoints").iterdir())

        def assert_same_result(self, other):
            torch.testing.assert_close(read_weights(self.out), read_weights(other), atol=0, rtol=0)
            actual, expected = ([line | {"seconds": 0} for line in read_metrics(out)] for out in (self.out, other))
            assert actual == expected

    return Run()


def install_signal_hook(owner, name, call_count, signal_number):
    """Make this process send itself a signal just after call number `call_count` of `owner.name`."""
    owner = {"module": TrainModule, "checkpoints": checkpoints, "trainer": Trainer}[owner]
    original = getattr(owner, name)
    calls = []

    def call_and_signal(*arguments, **keywords):
        result = original(*arguments, **keywords)
        calls.append(None)
        if len(calls) == call_count:
            os.kill(os.getpid(), signal_number)
        return result

    setattr(owner, name, call_and_signal)


def make_signal_hook(owner, name, call_count, signal_number=signal.SIGKILL):
    return functools.partial(install_signal_hook, owner, name, call_count, signal_number)


def test_resume_after_sigkill_at_each_critical_point(run, reference_run):
    hooks = [
        make_signal_hook("checkpoints", "save_file", 1),  # in the very first checkpoint
        make_signal_hook("module", "accumulate_gradients", 50),
        make_signal_hook("checkpoints", "save_file", 3),  # between the weights and the optimizer
        make_signal_hook("checkpoints", "remove_atomically", 1),  # while pruning
        make_signal_hook("trainer", "export_model", 1),  # between the model and the summary
    ]
    for hook in hooks:
        assert run.run_until_exit(setup=hook) == -signal.SIGKILL
        assert run.read_summary()["status"] == "unfinished"
    assert run.run_until_exit() == 0
    run.assert_same_result(reference_run)
    assert len(run.list_checkpoints()) <= 3 and not list(run.out.rglob("*.partial"))


def test_resume_after_two_external_sigkills(run, reference_run):
    for step in 45, 100:
        process = run.start_process()
        wait_for_step(run.out, step)
        process.kill()
        assert wait_for_exit(process) == -signal.SIGKILL
    assert run.run_until_exit() == 0
    run.assert_same_result(reference_run)


def test_signals_save_and_exit_as_unfinished(run, reference_run):
    for signal_number in signal.SIGTERM, signal.SIGUSR1, signal.SIGINT:
        assert (
            run.run_until_exit(setup=make_signal_hook("module", "accumulate_gradients", 40, signal_number))
            == cli.EXIT_INTERRUPTED
        )
        assert run.read_summary()["status"] == "unfinished" and not (run.out / "model").exists()
        assert run.list_checkpoints()[-1].name == f"step-{len(read_metrics(run.out)):08}"
    assert run.run_until_exit() == 0
    run.assert_same_result(reference_run)
    assert "Traceback" not in run.output.read_text()


def test_clock_resumes_from_the_checkpoint(run):
    assert run.run_until_exit("budget=3s", setup=make_signal_hook("module", "step_optimizers", 60)) == -signal.SIGKILL
    saved = read_json(run.list_checkpoints()[-1] / "state.json")
    assert run.run_until_exit("budget=3s") == 0
    lines = read_metrics(run.out)
    assert [line["step"] for line in lines] == list(range(1, len(lines) + 1))
    assert [line["seconds"] for line in lines] == sorted(line["seconds"] for line in lines)
    assert lines[saved["step"]]["seconds"] > saved["seconds"] > 0 and lines[-1]["progress"] == 1


def test_suspension_is_outside_the_budget(run):
    process = run.start_process("budget=2s")
    wait_for_step(run.out, 5)
    os.kill(process.pid, signal.SIGSTOP)
    time.sleep(2.5)
    os.kill(process.pid, signal.SIGCONT)
    assert wait_for_exit(process) == 0
    progress = [line["progress"] for line in read_metrics(run.out)]
    assert max(after - before for before, after in itertools.pairwise(progress)) < 0.4


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[-5] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("file", ["optimizer.safetensors", "state.json", "checkpoint.json"])
def test_corrupt_checkpoint_falls_back_and_is_kept(run, reference_run, file):
    run.run_until_exit(setup=make_signal_hook("module", "step_optimizers", 80))
    newest = run.list_checkpoints()[-1]
    flip_bit(newest / file)
    corrupt_bytes = (newest / file).read_bytes()
    assert run.run_until_exit() == 0
    run.assert_same_result(reference_run)
    assert "is corrupt" in run.output.read_text()
    assert (newest.with_suffix(".damaged-1") / file).read_bytes() == corrupt_bytes


def test_run_does_not_restart_when_every_checkpoint_is_corrupt(run):
    run.run_until_exit(setup=make_signal_hook("module", "step_optimizers", 80))
    before = run.list_checkpoints()
    step_count = len(read_metrics(run.out))
    for checkpoint in before:
        (checkpoint / "model.safetensors").unlink()
    assert run.run_until_exit() == cli.EXIT_USER_ERROR
    assert (run.list_checkpoints(), len(read_metrics(run.out))) == (before, step_count)


def limit_file_size():
    resource.setrlimit(resource.RLIMIT_FSIZE, (90_000, 90_000))  # above the log, below the weights


def test_full_disk_keeps_the_last_valid_checkpoint(run, reference_run):
    run.run_until_exit(setup=make_signal_hook("module", "step_optimizers", 80))
    before = run.list_checkpoints()
    assert run.run_until_exit(setup=limit_file_size) == cli.EXIT_USER_ERROR
    assert run.list_checkpoints() == before and run.read_summary()["status"] == "unfinished"
    assert "Cannot save a checkpoint" in run.output.read_text() and "Free disk space" in run.output.read_text()
    assert run.run_until_exit() == 0
    run.assert_same_result(reference_run)


def test_second_process_on_a_run_is_rejected(run):
    first = run.start_process("budget=1h")
    wait_for_step(run.out, 1)
    assert run.run_until_exit("budget=1h") == cli.EXIT_USER_ERROR
    assert "Another process has locked" in run.output.read_text() and first.is_alive()
    first.terminate()
    assert wait_for_exit(first) == cli.EXIT_INTERRUPTED


def inject_numerical_error(error, steps):
    original = TrainModule.step_optimizers
    calls = []

    def step_with_error(self, *arguments, **keywords):
        calls.append(None)
        embedding = self.model.encoder.embed_tokens.weight
        if len(calls) in steps and error == "gradient":
            embedding.grad[0, 0] = torch.inf
        elif len(calls) in steps:
            embedding.data *= error
        return original(self, *arguments, **keywords)

    TrainModule.step_optimizers = step_with_error


def test_non_finite_gradient_skips_its_step(run):
    assert run.run_until_exit(setup=functools.partial(inject_numerical_error, "gradient", {30, 31})) == 0
    assert (run.read_summary()["skipped_steps"], run.read_summary()["rollbacks"]) == (2, 0)
    assert [line["step"] for line in read_metrics(run.out) if line["grad_norm"] is None] == [30, 31]


@pytest.mark.parametrize("factor", [torch.nan, 1000.0])
def test_divergence_rolls_back_past_newer_checkpoints(run, reference_run, factor):
    assert run.run_until_exit("save_every=500tok", setup=functools.partial(inject_numerical_error, factor, {90})) == 0
    assert run.read_summary()["rollbacks"] == 1 and "rolled back" in table(run.out)
    assert run.read_summary()["val_loss"] < read_json(reference_run / "summary.json")["val_loss"] + 0.5
    assert [line["tokens"] for line in read_metrics(run.out)] == [
        line["tokens"] for line in read_metrics(reference_run)
    ]


@pytest.mark.parametrize("steps", [{40, 100}, {245}], ids=["twice", "just-before-the-end"])
def test_diverged_run_is_never_exported(run, steps):
    for _ in range(2):
        assert (
            run.run_until_exit(setup=functools.partial(inject_numerical_error, torch.nan, steps)) == cli.EXIT_USER_ERROR
        )
        assert run.read_summary()["status"] == "diverged" and not (run.out / "model").exists()
    assert "not finite" in run.output.read_text()


def test_rollback_that_would_lose_most_of_the_run_is_divergence(run):
    assert (
        run.run_until_exit("save_every=1h", setup=functools.partial(inject_numerical_error, torch.nan, {200}))
        == cli.EXIT_USER_ERROR
    )
    assert run.read_summary()["status"] == "diverged"


def install_export_signal_hook():
    export = Trainer.export_model
    Trainer.export_model = lambda *arguments: (signal.raise_signal(signal.SIGTERM), export(*arguments))


def test_signal_during_export_stops_compare(small_run_arguments, tmp_path):
    process = start_command(
        "compare", *small_run_arguments, "blocks=[sas,pre_ln]", f"out={tmp_path}", setup=install_export_signal_hook
    )
    assert wait_for_exit(process) == cli.EXIT_INTERRUPTED and not list(tmp_path.glob("*/glue"))
    assert [read_json(path)["status"] for path in tmp_path.glob("*/summary.json")] == ["finished"]
