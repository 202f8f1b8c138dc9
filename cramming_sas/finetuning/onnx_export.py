"""Writing a model as an ONNX graph, and measuring what int8 changes in its outputs."""

import copy
import itertools
import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ..config.loading import resolve_settings
from ..config.schema import Settings
from ..console import show_progress
from ..deployment.onnx_model import ONNX_CONFIG_KEY, ONNX_FILE, OnnxModel
from ..deployment.tracing import GraphSignature, SingleOutputModel, Verification, trace_model, verify_graph
from ..errors import UserError
from ..model import SasConfig
from ..runtime.device import DeviceContext
from ..storage.result_schemas import TaskResult
from ..tasks.glue import GLUE_TASKS
from ..tasks.task import Examples
from .batching import TokenSequences
from .data import load_tasks
from .inference import InferenceRunner
from .prediction import open_input, read_examples
from .trained_models import TrainedModel

logger = logging.getLogger(__name__)

MAX_SAMPLE_EXAMPLES = 2000
RANDOM_SAMPLE_SHAPE = 256, 32
MIN_EXPECTED_AGREEMENT = 0.99


class AgreementSample(NamedTuple):
    sequences: TokenSequences
    description: str


def write_onnx_model(trained: TrainedModel, directory: Path, quantize: bool) -> tuple[GraphSignature, Verification]:
    """The graph is verified in float32, and only then quantized."""
    import onnx

    from ..deployment.quantization import quantize_dense_layers

    task_type, model, tokenizer, _ = trained
    input_names = ["input_ids", "attention_mask", *sorted(tokenizer.pad_values.keys() - {"input_ids"})]
    signature = GraphSignature(input_names, task_type.output_name, len(tokenizer.tokenizer), tokenizer.max_length)
    single_output_model = SingleOutputModel(model, task_type.compute_outputs)
    graph_model = trace_model(single_output_model, signature)
    onnx.save(graph_model, directory / ONNX_FILE)
    verification = verify_graph(OnnxModel(directory / ONNX_FILE, model.config), single_output_model, signature)
    if quantize:
        quantize_dense_layers(graph_model)
        onnx.save(graph_model, directory / ONNX_FILE)
    config = copy.deepcopy(model.config)
    setattr(config, ONNX_CONFIG_KEY, task_type.name)
    if isinstance(config, SasConfig):
        config.block_code = None  # the graph runs without it, and so without trust_remote_code
    config.save_pretrained(directory)
    return signature, verification


def describe_int8_agreement(trained: TrainedModel, directory: Path, sample: AgreementSample) -> str:
    """Run the model and the graph in `directory` on `sample`, and log and return how far they agree."""
    task_type, model, tokenizer, _ = trained
    device = DeviceContext(torch.device("cpu"), "fp32")
    outputs = []
    for name, each_model in ("float32", model), ("int8", OnnxModel(directory / ONNX_FILE, model.config)):
        with show_progress(name) as report_progress:
            runner = InferenceRunner(each_model, task_type, tokenizer, device, lambda done: report_progress(done, ""))
            outputs.append(runner.compute_outputs(sample.sequences))
    agreement = task_type.measure_agreement(*outputs)
    description = (
        f"int8 agrees with float32 at {agreement:.2%} ({task_type.agreement_measure}), on {sample.description}."
    )
    if agreement >= MIN_EXPECTED_AGREEMENT:
        logger.info("%s", description)
    else:
        logger.warning(
            "%s That is below %.0f%%. Consider exporting without quantize=.", description, 100 * MIN_EXPECTED_AGREEMENT
        )
    return description


def load_agreement_sample(trained: TrainedModel, settings: Settings, result: TaskResult | None) -> AgreementSample:
    """Take `input_file`, or else the validation examples that the model was scored on, or else random tokens."""
    task_type, _, tokenizer, _ = trained
    if settings.input_file:
        table, columns = open_input(Path(settings.input_file).expanduser(), settings.task, trained)
        if not (records := list(itertools.islice(table.records, MAX_SAMPLE_EXAMPLES))):
            raise UserError(f"input_file={settings.input_file} has no rows.")
        split = task_type.tokenize_split(read_examples(records, columns), tokenizer)
        return AgreementSample(split.sequences, f"{len(records):,} rows of a file")
    generator = np.random.default_rng(0)
    if result and (examples := _load_validation_examples(result)):
        examples = examples.select(generator.permutation(len(examples))[:MAX_SAMPLE_EXAMPLES])
        split = task_type.tokenize_split(examples, tokenizer)
        return AgreementSample(split.sequences, f"{len(examples):,} validation examples")
    logger.warning("Measuring int8 on random tokens. To measure it on your texts, pass input_file=.")
    token_ids = generator.integers(len(tokenizer.tokenizer), size=RANDOM_SAMPLE_SHAPE)
    texts = tokenizer.tokenizer.batch_decode(token_ids, skip_special_tokens=True)
    return AgreementSample(tokenizer.tokenize_texts([(text,) for text in texts]), f"{len(texts)} random texts")


def _load_validation_examples(result: TaskResult) -> Examples | None:
    glue_tasks = [result["task"]] if result["task"] in GLUE_TASKS else []
    try:
        (data,) = load_tasks(resolve_settings({**result.get("arguments", {}), "glue.tasks": glue_tasks}))
    except UserError as error:
        logger.warning("Cannot read the validation examples of %s: %s", result["task"], error)
        return None
    return data.splits[data.task.dev_splits[0]]
