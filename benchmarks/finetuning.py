"""Our fine-tuning step against that of transformers' Trainer with ModernBERT, on the same batches.

With `task.train_file`, the batches are the first of that task's shuffled epoch. Otherwise they are drawn from the
eight GLUE tasks in proportion to their official sizes, and at least one from each. Each variant runs alone, and is
timed after it has warmed up on the same batches.

Usage: python benchmarks/finetuning.py BATCH_COUNT SETTINGS... -- VARIANT...
Each VARIANT is `trainer`, `compiled_trainer`, or further settings that name a backend. Ratios are against the first.

    python benchmarks/finetuning.py 60 data.source=TEXT glue.source=GLUE -- trainer backend=torch backend=triton
    python benchmarks/finetuning.py 10 data.source=TEXT task.train_file=ner.conll -- trainer backend=torch
"""

import sys
import tempfile
import time
from typing import NamedTuple

import numpy as np
import torch
import transformers
from accelerate.utils.memory import clear_device_cache
from modernbert import build_modernbert_config

from cramming_sas import load_settings, prepare
from cramming_sas.finetuning.batching import TokenizedSplit
from cramming_sas.finetuning.data import load_tasks
from cramming_sas.finetuning.step import TrainingStep
from cramming_sas.finetuning.task_types.base import DEFAULT_MAX_LENGTH, TaskType
from cramming_sas.finetuning.task_types.sequence_classification import Classification
from cramming_sas.finetuning.tokenization import TaskTokenizer
from cramming_sas.pretraining.models import build_model
from cramming_sas.runtime.setup import build_runtime
from cramming_sas.tasks.glue import AVERAGED_TASKS, GLUE_TASKS
from cramming_sas.tasks.readers import read_split
from cramming_sas.tasks.task import Examples


class Epochs(NamedTuple):
    warm_up: int
    timed: int


# On a GPU, a batch's shape runs eagerly in the first epoch and is captured in the second.
GPU_EPOCHS = Epochs(warm_up=2, timed=4)
CPU_EPOCHS = Epochs(warm_up=1, timed=1)


class Workload(NamedTuple):
    task_type: TaskType
    split: TokenizedSplit
    batches: list[np.ndarray]  # of indices
    tokenizer: transformers.PreTrainedTokenizerBase


class StepTimer(transformers.TrainerCallback):
    """Times the steps after the warm-up."""

    def __init__(self, device, batch_count):
        epochs = GPU_EPOCHS if device.is_cuda else CPU_EPOCHS
        self.device = device
        self.epoch_count = sum(epochs)
        self.boundary_steps = epochs.warm_up * batch_count, self.epoch_count * batch_count
        self.step_count = 0
        self.times = []

    def on_step_end(self, *_, **__):
        self.step_count += 1
        if self.step_count in self.boundary_steps:
            self.device.synchronize_device()
            self.times.append(time.perf_counter())

    def get_step_seconds(self):
        return np.diff(self.times).item() / np.diff(self.boundary_steps).item()


def build_glue_workload(batch_count, glue, tokenizer):
    """The labels are random and binary, which costs the same as real ones."""
    total = sum(task.split_sizes["train"] for task in AVERAGED_TASKS)
    generator = np.random.default_rng(0)
    texts = []
    for task in AVERAGED_TASKS:
        train = read_split(glue.source, task, "train")
        example_count = max(round(batch_count * task.split_sizes["train"] / total), 1) * glue.batch_size
        texts += [(*train.texts[index], "")[:2] for index in generator.integers(len(train), size=example_count)]
    examples = Examples(texts, generator.integers(2, size=len(texts)).tolist())
    task_type = Classification(GLUE_TASKS["rte"])
    split = task_type.tokenize_split(examples, TaskTokenizer(tokenizer, glue.max_length))
    return Workload(task_type, split, list(np.arange(len(texts)).reshape(-1, glue.batch_size)), tokenizer)


def build_user_workload(batch_count, settings, tokenizer):
    data = load_tasks(settings)[-1]
    task_tokenizer = TaskTokenizer(tokenizer, data.max_length or DEFAULT_MAX_LENGTH)
    split = data.task_type.tokenize_split(data.splits["train"], task_tokenizer)
    batches = data.task_type.sample_batches(split, settings.glue.batch_size, np.random.default_rng(0))
    full_batches = [indices for indices in batches if len(indices) == settings.glue.batch_size]
    return Workload(data.task_type, split, full_batches[:batch_count], tokenizer)


def build_task_model(config, task_type, runtime):
    config.id2label = dict(enumerate(task_type.task.labels or ["target"]))
    config.label2id = {name: index for index, name in config.id2label.items()}
    config.problem_type = getattr(task_type, "problem_type", None)
    with runtime.device.torch_device:
        return getattr(transformers, task_type.auto_class).from_config(config)


def time_our_step(settings, workload):
    task_type, split, batches, tokenizer = workload
    runtime = build_runtime(settings)
    with torch.device("meta"):
        config = build_model(settings, len(tokenizer)).config
    config.dropout = settings.glue.dropout
    model = build_task_model(config, task_type, runtime)
    timer = StepTimer(runtime.device, len(batches))
    backend = "triton" if settings.backend == "triton" else "torch"
    with (
        task_type.prepare_training(model, split) as split,
        TrainingStep(model, task_type, settings.glue, runtime, backend) as step,
    ):
        for indices in batches * timer.epoch_count:
            loss = step.run(task_type.build_batch(split, indices), settings.glue.lr)
            timer.on_step_end()
        assert loss.isfinite()
    return timer.get_step_seconds()


def list_trainer_examples(model, workload):
    task_type, split, batches, _ = workload
    examples = []
    with task_type.prepare_training(model, split) as split:
        for sequences, targets in (task_type.build_batch(split, indices) for indices in batches):
            input_ids = np.split(sequences.inputs["input_ids"], sequences.starts[1:])
            labels = targets.split(sequences.lengths.tolist()) if task_type.has_token_outputs else targets
            pairs = zip(input_ids, labels, strict=True)
            examples += [{"input_ids": ids.tolist(), "labels": label.tolist()} for ids, label in pairs]
    return examples


def time_trainer_step(settings, workload, is_compiled):
    runtime = build_runtime(settings)
    config = build_modernbert_config(settings, runtime, len(workload.tokenizer), settings.glue.dropout)
    model = build_task_model(config, workload.task_type, runtime)
    if is_compiled:
        runtime.compiler.compile_layers(model.model.layers, dynamic=True)
    timer = StepTimer(runtime.device, len(workload.batches))
    collator_class = transformers.DataCollatorWithPadding
    if workload.task_type.has_token_outputs:
        collator_class = transformers.DataCollatorForTokenClassification
    with tempfile.TemporaryDirectory() as directory:
        arguments = transformers.TrainingArguments(
            directory,
            num_train_epochs=1,
            per_device_train_batch_size=settings.glue.batch_size,
            train_sampling_strategy="sequential",
            learning_rate=settings.glue.lr,
            max_grad_norm=0,
            optim="adamw_torch_fused",
            use_cpu=not runtime.device.is_cuda,
            bf16=runtime.device.precision == "bf16",
            fp16=runtime.device.precision == "fp16",
            save_strategy="no",
            logging_strategy="no",
            disable_tqdm=True,
        )
        examples = list_trainer_examples(model, workload) * timer.epoch_count
        trainer = transformers.Trainer(
            model, arguments, collator_class(workload.tokenizer), examples, callbacks=[timer]
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return timer.get_step_seconds()


def main(batch_count, *arguments):
    separator = arguments.index("--")
    common_arguments = "data.tokens=1Mtok", *arguments[:separator]
    settings = load_settings(*common_arguments)
    tokenizer = transformers.AutoTokenizer.from_pretrained(prepare(settings).tokenizer_directory)
    if settings.task.train_file:
        workload = build_user_workload(int(batch_count), settings, tokenizer)
    else:
        workload = build_glue_workload(int(batch_count), settings.glue, tokenizer)
    device = build_runtime(settings).device
    lengths = workload.split.sequences.lengths[np.stack(workload.batches)]
    print(f"{workload.task_type.name}, size={settings.size} on {device.name}, {device.precision}")
    padding_factor = lengths.max(1).mean() / lengths.mean()
    print(f"{len(lengths)} batches; mean length {lengths.mean():.0f}, or {padding_factor:.2f} times that with padding")
    first_seconds = None
    for variant in arguments[separator + 1 :]:
        if variant in ("trainer", "compiled_trainer"):
            seconds = time_trainer_step(settings, workload, is_compiled=variant != "trainer")
        else:
            seconds = time_our_step(load_settings(*common_arguments, *variant.split()), workload)
        clear_device_cache(garbage_collection=True)
        first_seconds = first_seconds or seconds
        print(f"{1000 * seconds:8.2f} ms per step {first_seconds / seconds:6.2f} ×  {variant}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
