import json
import multiprocessing
import os
import sys
import time

import numpy as np
import pyarrow as pa
import torch
import transformers
from safetensors.torch import load_file

from cramming_sas import cli, load_settings
from cramming_sas.model import SasConfig
from cramming_sas.model.blocks import Block
from cramming_sas.pretraining.models import build_model
from cramming_sas.pretraining.train_module import TrainModule
from cramming_sas.runtime.setup import build_runtime
from cramming_sas.storage.documents import TASK_RESULT

BLOCKS = list(Block.registry)
MASK_ID = 4
SMALL_RUN_ARGUMENTS = [
    *("size=tiny", "model.layers=2", "model.width=32", "model.heads=2", "model.vocab_size=400"),
    *("recipe=fast", "train.batch_size=16", "train.batch_step=8", "budget=8ktok"),
    *("train.lr=3e-3", "train.batch_full_at=0.6", "train.mask_rate=0.25"),
    *("data.row_length=16", "data.validation_rows=32", "compile=false", "precision=fp32"),
]

# A fork server, so that each subprocess does not spend seconds importing torch.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    ["cramming_sas.commands.pretrain", "cramming_sas.commands.finetune", "cramming_sas.tasks.metrics", "torch._dynamo"]
)


def make_small_config(block="sas_p", **changes):
    shape = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 3}
    return SasConfig(block=block, num_attention_heads=2, **shape | changes)


def perturb_weights(model, seed=0):
    """Move every weight off its initial value, at which many terms are zero and would hide a bug."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn(parameter.shape, generator=generator).to(parameter)
    return model.eval()


def make_train_module(*arguments):
    settings = load_settings(*SMALL_RUN_ARGUMENTS, *arguments)
    return TrainModule(perturb_weights(build_model(settings, 200)), MASK_ID, settings, build_runtime(settings))


def make_small_bert_config(tokenizer, **changes):
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    return transformers.BertConfig(vocab_size=len(tokenizer), **shape, **changes)


def compress_zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def read_shard(corpus, index):
    return np.load(corpus.directory / corpus.shards[index]["file"])


def read_json(path):
    return json.loads(path.read_text())


def read_metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def read_weights(run):
    return load_file(run / "model" / "model.safetensors")


def write_jsonl(path, texts, column="text"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({column: text}) + "\n" for text in texts))
    return path


def write_score(directory, task, seed, value, status="finished", rows=None, fingerprint="same"):
    metrics = {split: {task.metrics[0]: value} for split in task.dev_splits if status != "diverged"}
    data = {"rows": task.split_sizes | (rows or {}), "fingerprint": fingerprint, "generated": False}
    record = {"task": task.name, "seed": seed, "status": status, "metrics": metrics, "predictions": {}, "data": data}
    TASK_RESULT.write(directory / "glue" / task.name / f"seed{seed}.json", record | {"settings": {}})


def _run_command(arguments, environment, output, setup):
    os.environ.update(environment)
    torch.set_num_threads(1)
    if output:
        file = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(file, 1), os.dup2(file, 2)
    if setup:
        setup()
    sys.exit(cli.main(arguments))


def start_command(*arguments, output=None, setup=None, **environment):
    """Run a command in a subprocess, after calling `setup` there."""
    process = PROCESSES.Process(
        target=_run_command, args=(list(arguments), os.environ | environment, output, setup), daemon=True
    )
    process.start()
    return process


def wait_for_exit(process):
    process.join(120)
    return process.exitcode


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def wait_for_step(run, step):
    log = run / "metrics.jsonl"
    wait_until(lambda: log.exists() and log.read_bytes().count(b"\n") >= step)
