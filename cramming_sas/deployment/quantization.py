"""Dynamic int8 quantization of an ONNX graph's dense layers, with a scale for each token and each output channel.

onnxruntime's `quantize_dynamic` has one activation scale for a whole batch. With it, one token's outlier coarsens
every other token, and a text's prediction depends on the texts that share its batch.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper

ONNXRUNTIME_DOMAIN = "com.microsoft"
# x86 CPUs without VNNI add pairs of uint8 × int8 products in int16, which weights beyond ±64 can saturate.
MAX_WEIGHT = 64
MAX_ACTIVATION = 127
CONSTANTS: dict[str, np.ndarray] = {
    "int8.last_axis": np.array([-1]),
    "int8.activation_step": np.array(1 / MAX_ACTIVATION, np.float32),
    "int8.smallest_range": np.array(1e-20, np.float32),
    "int8.zero_point": np.array(MAX_ACTIVATION + 1, np.uint8),
}


def quantize_dense_layers(model: onnx.ModelProto) -> None:
    """Replace each MatMul by a constant matrix, in place. Embeddings, attention and pooled heads stay in float32."""
    graph = model.graph
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    arrays = dict(CONSTANTS)
    nodes = []
    quantized_inputs = set()
    for node in graph.node:
        if node.op_type != "MatMul" or node.input[1] not in initializers or len(initializers[node.input[1]].dims) != 2:
            nodes.append(node)
            continue
        activations, weight = node.input
        if activations not in quantized_inputs:
            quantized_inputs.add(activations)
            nodes += _build_quantization_nodes(activations)
        arrays[f"{weight}.int8"], arrays[f"{weight}.scale"] = _quantize_matrix(
            numpy_helper.to_array(initializers[weight])
        )
        nodes += _build_product_nodes(activations, weight, node.output[0])
    initializers |= {name: numpy_helper.from_array(array, name) for name, array in arrays.items()}
    used_names = {name for node in nodes for name in node.input}
    del graph.node[:], graph.initializer[:], graph.value_info[:]
    graph.node.extend(nodes)
    graph.initializer.extend(tensor for name, tensor in initializers.items() if name in used_names)
    model.opset_import.append(helper.make_opsetid(ONNXRUNTIME_DOMAIN, 1))


def _quantize_matrix(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the int8 matrix [inputs, outputs] and each column's scale."""
    scales = np.maximum(np.abs(matrix).max(0), CONSTANTS["int8.smallest_range"]) / MAX_WEIGHT
    return np.rint(matrix / scales).astype(np.int8), scales


def _build_quantization_nodes(x: str) -> list[onnx.NodeProto]:
    """Compute `x.range`, each token's largest magnitude, and `x.uint8`."""
    return [
        helper.make_node("Abs", [x], [f"{x}.magnitude"]),
        helper.make_node("ReduceMax", [f"{x}.magnitude", "int8.last_axis"], [f"{x}.maximum"]),
        helper.make_node("Max", [f"{x}.maximum", "int8.smallest_range"], [f"{x}.range"]),
        helper.make_node("Reciprocal", [f"{x}.range"], [f"{x}.factor"]),
        helper.make_node("Mul", [x, f"{x}.factor"], [f"{x}.normalized"]),
        helper.make_node(
            "QuantizeLinear", [f"{x}.normalized", "int8.activation_step", "int8.zero_point"], [f"{x}.uint8"]
        ),
    ]


def _build_product_nodes(x: str, weight: str, y: str) -> list[onnx.NodeProto]:
    """The token's scale comes last: as an input of the product, onnxruntime would apply it to a fused bias too."""
    inputs = [f"{x}.uint8", f"{weight}.int8", "int8.activation_step", f"{weight}.scale", "int8.zero_point"]
    return [
        helper.make_node("MatMulIntegerToFloat", inputs, [f"{y}.normalized_product"], domain=ONNXRUNTIME_DOMAIN),
        helper.make_node("Mul", [f"{y}.normalized_product", f"{x}.range"], [y]),
    ]
