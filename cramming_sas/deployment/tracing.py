"""Tracing a model to an ONNX graph, and verifying the graph on other shapes."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import UserError, summarize_error
from .onnx_model import OnnxModel

if TYPE_CHECKING:
    import onnx

OPSET_VERSION = 20  # the first with Gelu
MAX_GRAPH_BYTES = 2 * 10**9  # protobuf's limit is 2 GiB
# Neither axis is 1, which the tracer would treat as a constant.
TRACED_SHAPE = 3, 7
MAX_VERIFIED_LENGTH = 1024
MAX_RELATIVE_ERROR = 1e-3

type OutputFunction = Callable[[Any, dict[str, Tensor]], Tensor]  # of the model and its inputs


class GraphSignature(NamedTuple):
    input_names: list[str]
    output_name: str
    vocab_size: int
    max_length: int


class Verification(NamedTuple):
    shapes: list[tuple[int, int]]
    relative_error: float  # the largest difference from torch, over the largest magnitude of torch's output


class SingleOutputModel(nn.Module):
    def __init__(self, model: nn.Module, compute_outputs: OutputFunction) -> None:
        super().__init__()
        self.model = model
        self.compute_outputs = compute_outputs

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        return self.compute_outputs(self.model, inputs)


def trace_model(model: SingleOutputModel, signature: GraphSignature) -> "onnx.ModelProto":
    """Return a graph with the dynamic axes `batch` and `sequence`."""
    if (byte_count := sum(parameter.nbytes for parameter in model.parameters())) > MAX_GRAPH_BYTES:
        raise UserError(f"The weights take {byte_count / 1e9:.1f} GB, and format=onnx is limited to 2 GB.")
    inputs = generate_inputs(signature, *TRACED_SHAPE)
    try:
        with _silence_exporter():
            program = torch.onnx.export(
                model.eval(),
                kwargs={"inputs": inputs},
                input_names=list(inputs),
                output_names=[signature.output_name],
                dynamic_shapes={"inputs": {name: {0: "batch", 1: "sequence"} for name in inputs}},
                opset_version=OPSET_VERSION,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = summarize_error(error.__cause__ or error)
        raise UserError(f"torch.onnx cannot trace this model: {cause}\nUse format=safetensors.") from error
    assert program is not None
    graph_model = program.model_proto
    for node in graph_model.graph.node:
        del node.metadata_props[:]  # they hold stack traces, with local paths
    return graph_model


@torch.no_grad()
def verify_graph(graph: OnnxModel, model: SingleOutputModel, signature: GraphSignature) -> Verification:
    """Compare the outputs for random tokens, with and without padding, from the shortest length to the longest."""
    longest = min(signature.max_length, MAX_VERIFIED_LENGTH)
    shapes = [(1, 2), (5, longest // 3 + 2), (2, longest)]
    relative_errors = []
    for shape in shapes:
        inputs = generate_inputs(signature, *shape)
        expected = model(inputs)
        try:
            difference = graph(**inputs)[signature.output_name] - expected
        except Exception as error:  # onnxruntime's error types have no common base
            raise _make_mismatch_error(shape, summarize_error(error)) from error
        if difference.dim() == 3:  # outputs at padded positions are undefined
            difference = difference[inputs["attention_mask"].bool()]
        relative_errors.append(float(difference.abs().max() / expected.abs().max().clamp(min=1)))
        if not relative_errors[-1] <= MAX_RELATIVE_ERROR:
            raise _make_mismatch_error(shape, f"the relative error is {relative_errors[-1]:.2g}")
    return Verification(shapes, max(relative_errors))


def generate_inputs(signature: GraphSignature, batch_size: int, length: int) -> dict[str, Tensor]:
    """Return random tokens. The first sequence has the full length, and the others are progressively shorter."""
    generator = torch.Generator().manual_seed(0)
    lengths = torch.linspace(length, 2, batch_size).long()[:, None]
    inputs = {
        "input_ids": torch.randint(signature.vocab_size, (batch_size, length), generator=generator),
        "attention_mask": (torch.arange(length) < lengths).long(),
        "token_type_ids": torch.zeros(batch_size, length, dtype=torch.long),
    }
    return {name: inputs[name] for name in signature.input_names}


def _make_mismatch_error(shape: tuple[int, int], cause: str) -> UserError:
    return UserError(
        f"The ONNX graph differs from the model for {shape[0]} sequence(s) of {shape[1]} tokens: {cause}. Python code "
        "that depends on a shape or a value does not trace. Use format=safetensors."
    )


@contextmanager
def _silence_exporter() -> Iterator[None]:
    """It warns about optional packages and axis names. `verify_graph` checks its result."""
    exporter_logger = logging.getLogger("torch.onnx")
    level = exporter_logger.level
    exporter_logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        exporter_logger.setLevel(level)
