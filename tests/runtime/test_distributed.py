"""Two gloo ranks on the loopback address."""

import os
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from cramming_sas import cli, load_settings, prepare
from cramming_sas.corpus.building import partitions, workers
from cramming_sas.runtime import distributed, launcher
from tests.helpers import PROCESSES, read_json, read_metrics, read_weights, start_command, wait_for_exit, wait_for_step

needs_device_per_rank = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="it needs a device for each rank")
LOOPBACK_ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
# With the paper's 1e-12, Adam turns the rounding noise in a gradient that should be zero into a full step.
LARGE_EPSILON = "train.eps=1e-6"


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def make_rank_environments():
    common = LOOPBACK_ENVIRONMENT | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": find_free_port(), "WORLD_SIZE": "2"}
    return [common | {"RANK": rank, "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": "2"} for rank in "01"]


def start_ranks(*arguments):
    return [start_command(*arguments, **environment) for environment in make_rank_environments()]


def wait_for_exits(processes):
    return [wait_for_exit(process) for process in processes]


@pytest.fixture(scope="module")
def single_rank_run(small_run_arguments, tmp_path_factory):
    out = tmp_path_factory.mktemp("single_rank")
    assert (
        wait_for_exit(start_command("pretrain", *small_run_arguments, LARGE_EPSILON, "budget=20ktok", f"out={out}"))
        == 0
    )
    return out


def assert_same_training(out, single_rank_run):
    torch.testing.assert_close(read_weights(out), read_weights(single_rank_run), atol=1e-3, rtol=0)
    assert [line["loss"] for line in read_metrics(out)] == pytest.approx(
        [line["loss"] for line in read_metrics(single_rank_run)], abs=1e-3
    )
    assert read_json(out / "summary.json")["val_loss"] == pytest.approx(
        read_metrics(single_rank_run)[-1]["val_loss"], abs=1e-3
    )


@needs_device_per_rank
def test_two_ranks_make_the_same_updates_as_one(small_run_arguments, single_rank_run, tmp_path, monkeypatch):
    for name, value in LOOPBACK_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    torchrun = f"torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {find_free_port()}"
    command = [
        sys.executable,
        "-m",
        *torchrun.split(),
        "-m",
        "cramming_sas",
        "pretrain",
        *small_run_arguments,
        LARGE_EPSILON,
    ]
    subprocess.run([*command, "budget=20ktok", "micro_batch=3", f"out={tmp_path}"], check=True, timeout=300)
    assert_same_training(tmp_path, single_rank_run)
    assert read_json(tmp_path / "summary.json")["device_count"] == 2


@needs_device_per_rank
@pytest.mark.parametrize(
    ("launcher", "expected_status"),
    [("cramming_sas.runtime.launcher", cli.EXIT_INTERRUPTED), ("torch.distributed.run", -signal.SIGUSR1)],
)
def test_sigusr1_to_the_launcher_saves_and_ends_the_ranks(small_run_arguments, tmp_path, launcher, expected_status):
    command = f"-m {launcher} --master-addr 127.0.0.1 --master-port {find_free_port()} -m cramming_sas pretrain".split()
    arguments = *small_run_arguments, "budget=1h", f"out={tmp_path}"
    with subprocess.Popen(
        [sys.executable, *command, *arguments], env=os.environ | LOOPBACK_ENVIRONMENT, stderr=subprocess.PIPE
    ) as process:
        wait_for_step(tmp_path, 3)
        process.send_signal(signal.SIGUSR1)
        output = process.communicate(timeout=60)[1].decode()  # the pipe closes once the rank has exited
    assert process.returncode == expected_status and "Run the same command to resume" in output
    assert read_json(tmp_path / "summary.json")["steps"] == len(read_metrics(tmp_path))


@pytest.mark.parametrize(
    ("script", "expected"), [("kill -TERM $PPID; sleep 9", 75), ("exit 75", 75), ("exit 2", 2), ("true", 0)]
)
def test_launcher_returns_the_exit_status_of_its_ranks(script, expected):
    arguments = ["--master-addr", "127.0.0.1", "--master-port", find_free_port(), "--no-python", "sh", "-c", script]
    process = PROCESSES.Process(target=run_launcher, args=[arguments])
    process.start()
    assert wait_for_exit(process) == expected


def run_launcher(arguments):
    sys.exit(launcher.main(arguments))


def test_ranks_prepare_the_same_shards_as_one_process(small_run_arguments, tmp_path, monkeypatch):
    arguments = *small_run_arguments, "data.sample_bytes=50000"
    monkeypatch.setenv("CRAMMING_SAS_CACHE", str(tmp_path / "one"))
    expected = prepare(load_settings(*arguments))
    monkeypatch.setenv("CRAMMING_SAS_CACHE", str(tmp_path / "two"))
    ranks = [
        start_command("prepare", *arguments, setup=expect_half_of_the_partitions, **e) for e in make_rank_environments()
    ]
    assert wait_for_exits(ranks) == [0, 0]
    assert read_json(tmp_path / "two" / expected.directory.name / "manifest.json") == expected.manifest


def expect_half_of_the_partitions():
    def tokenize_partitions(job, thread_count):
        assert len(job.partitions) == partitions.PARTITION_COUNT // 2
        return partitions.tokenize_partitions(job, thread_count)

    workers.tokenize_partitions = tokenize_partitions


def simulate_gpu_and_check_backend():
    """Mock accelerate on a GPU machine, where it starts NCCL unless a process group exists."""

    def build_state(cpu):
        assert not cpu and torch.distributed.get_backend() == "gloo"
        return SimpleNamespace(device=torch.device("cpu"))

    distributed.check_cuda_availability = lambda: True
    distributed.PartialState = build_state
    distributed.DistributedContext().barrier()


def test_ranks_start_without_nccl():
    ranks = [start_command("--version", setup=simulate_gpu_and_check_backend, **e) for e in make_rank_environments()]
    assert wait_for_exits(ranks) == [0, 0]


@pytest.mark.gpu
def test_pretraining_ranks_reduce_on_their_gpus_shared_or_not(small_run_arguments, single_rank_run, tmp_path):
    ranks = start_ranks("pretrain", *small_run_arguments, LARGE_EPSILON, "budget=20ktok", f"out={tmp_path}")
    assert wait_for_exits(ranks) == [0, 0]
    assert_same_training(tmp_path, single_rank_run)


COUNT_THREADS_AT_EXIT = """
import atexit, time
import accelerate, psutil
from cramming_sas import load_settings
from cramming_sas.runtime.setup import build_runtime

accelerate.PartialState(cpu=True)
threads = psutil.Process().num_threads
before = threads()
atexit.register(lambda: (time.sleep(0.5), print(threads() - before)))  # registered first, so it runs last
build_runtime(load_settings()).distributed.barrier()
"""


def test_gloo_threads_exit_before_interpreter_shutdown():
    """A surviving gloo thread can abort the process after the run has finished."""
    command = [sys.executable, "-c", COUNT_THREADS_AT_EXIT]
    no_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    ranks = [
        subprocess.Popen(command, env=no_gpu | environment, stdout=subprocess.PIPE)
        for environment in make_rank_environments()
    ]
    assert [int(rank.communicate(timeout=120)[0]) for rank in ranks] == [0, 0]


@needs_device_per_rank
def test_signal_to_one_rank_stops_both_and_one_process_resumes(small_run_arguments, single_rank_run, tmp_path):
    command = "pretrain", *small_run_arguments, LARGE_EPSILON, "budget=20ktok", f"out={tmp_path}"
    ranks = start_ranks(*command)
    wait_for_step(tmp_path, 20)
    ranks[1].terminate()
    assert wait_for_exits(ranks) == [cli.EXIT_INTERRUPTED] * 2
    assert wait_for_exit(start_command(*command)) == 0
    assert_same_training(tmp_path, single_rank_run)
    assert read_json(tmp_path / "summary.json")["device_count"] == 2


@needs_device_per_rank
def test_timed_run_ends_on_both_ranks(small_run_arguments, tmp_path):
    assert wait_for_exits(
        start_ranks("pretrain", *small_run_arguments, "budget=2s", "save_every=0.5s", f"out={tmp_path}")
    ) == [0, 0]
    assert read_metrics(tmp_path)[-1]["progress"] == 1 and read_json(tmp_path / "summary.json")["status"] == "finished"


@needs_device_per_rank
def test_error_on_the_first_rank_ends_both(small_run_arguments, tmp_path):
    (tmp_path / "bad.jsonl").write_text("not json")
    ranks = start_ranks(
        "pretrain", *small_run_arguments, f"data.source={tmp_path / 'bad.jsonl'}", f"out={tmp_path / 'run'}"
    )
    assert wait_for_exits(ranks) == [cli.EXIT_USER_ERROR] * 2


@needs_device_per_rank
def test_fine_tuning_spreads_over_ranks_with_the_same_scores(small_run_arguments, finished_run, tmp_path):
    pytest.importorskip("evaluate")
    command = "finetune", *small_run_arguments, f"checkpoint={finished_run}", "glue.tasks=[stsb,mnli]", "glue.epochs=1"
    assert wait_for_exits(start_ranks(*command, "glue.keep=true", f"out={tmp_path / 'two'}")) == [0, 0]
    assert len(list(tmp_path.glob("two/glue/*/seed*/model.safetensors"))) == 6
    assert wait_for_exit(start_command(*command, f"out={tmp_path / 'one'}")) == 0
    two, one = (
        [read_json(p)["predictions"] for p in sorted(tmp_path.glob(f"{n}/glue/*/*.json"))] for n in ("two", "one")
    )
    assert len(two) == 6 and two == one


@pytest.mark.gpu
def test_fine_tuning_ranks_can_share_a_gpu(small_run_arguments, finished_run, tmp_path):
    pytest.importorskip("evaluate")
    command = (
        "finetune",
        *small_run_arguments,
        f"checkpoint={finished_run}",
        "glue.tasks=[stsb]",
        "precision=auto",
        f"out={tmp_path}",
    )
    assert wait_for_exits(start_ranks(*command)) == [0, 0]
    assert [read_json(path)["status"] for path in tmp_path.glob("glue/stsb/*.json")] == ["finished"] * 3
