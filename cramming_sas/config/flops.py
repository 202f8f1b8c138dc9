"""The FLOPs of pretraining, from the settings alone.

As in torch's FLOP counter, only matrix multiplications count: two FLOPs for each multiply-add of the forward pass, and
twice that for the backward pass. Attention is counted in full, also where it is causal. The optimizer is not counted.
"""

import math
from typing import NamedTuple

from ..storage.schemas import JsonObject
from .schema import MLP_EXPANSION_FACTORS

FLOPS_PER_MULTIPLY_ADD = 6
# The cost of each kind of value or projection matrix, in trained matrices. A fixed one needs no weight gradient.
MATRIX_COSTS = {"identity": 0, "dense": 1, "orthogonal": 1, "near_identity": 1, "near_orthogonal": 1 + 2 / 3}
# The default value and projection matrices of the other built-in blocks are dense or orthogonal.
BLOCKS_WITHOUT_VALUES = "sas", "sas_p", "sas_p_no_norm"
# The generator of replaced-token detection has a quarter of the model's width and depth.
GENERATOR_DIVISOR = 4
GENERATOR_HEAD_SIZE = 64
MIN_GENERATOR_LAYERS = 2


class _LayerCost(NamedTuple):
    """The multiply-adds of a layer's weights for one token."""

    keys_and_values: float  # computed at every position
    outputs: float  # in the last layer, computed only at the positions that the loss reads


def get_generator_shape(layers: int, width: int) -> tuple[int, int]:
    """Return the layer count and the width of the generator for a model of this shape."""
    head_count = max(width // (GENERATOR_DIVISOR * GENERATOR_HEAD_SIZE), 1)
    return max(layers // GENERATOR_DIVISOR, MIN_GENERATOR_LAYERS), head_count * GENERATOR_HEAD_SIZE


def compute_flops_per_token(settings: JsonObject, vocab_size: int, parameter_count: int) -> float:
    """`settings` has the `model`, `train` and `data` sections, as in a run's summary.

    Only a custom block's count uses `parameter_count`. It is an estimate, which assumes that the block has standard
    attention and multiplies each token by each of its weights once.
    """
    model = settings["model"]
    width = model["width"]
    length = settings["data"]["row_length"]
    if model["code_hash"]:
        weights_per_layer = max(parameter_count - vocab_size * width, 0) / model["layers"]
        layers = [_LayerCost(width**2, weights_per_layer - width**2)] * model["layers"]
    else:
        layers = _list_layer_costs(model)

    def count_multiply_adds(layers: list[_LayerCost], width: int, length: int, outputs: int, predictions: int) -> float:
        """Count one sequence, with `outputs` positions in the last layer and `predictions` in the head."""
        query_counts = [length] * (len(layers) - 1) + [outputs]
        return predictions * width * vocab_size + sum(
            length * layer.keys_and_values + query_count * (layer.outputs + 2 * length * width)
            for layer, query_count in zip(layers, query_counts, strict=True)
        )

    masked_count = max(round(settings["train"]["mask_rate"] * length), 1)
    if model["causal"]:
        total = count_multiply_adds(layers, width, length - 1, length - 1, length - 1)
    elif settings["train"]["detection_weight"]:
        total = count_multiply_adds(layers, width, length, length, masked_count) + length * width * (width + 1)
        layer_count, generator_width = get_generator_shape(model["layers"], width)
        generator = {"block": "sas_p", "layers": layer_count, "width": generator_width, "mlp": "gated_gelu"}
        sample_count = math.ceil(masked_count / 2)
        total += count_multiply_adds(_list_layer_costs(generator), generator_width, length, sample_count, sample_count)
    else:
        total = count_multiply_adds(layers, width, length, masked_count, masked_count)
    return FLOPS_PER_MULTIPLY_ADD * total / length


def _list_layer_costs(model: JsonObject) -> list[_LayerCost]:
    width = model["width"]
    default_matrix = "identity" if model["block"] in BLOCKS_WITHOUT_VALUES else "dense"
    first_values = model.get("first_values") or model.get("values") or "dense"
    values = [first_values] + [model.get("values") or default_matrix] * (model["layers"] - 1)
    mlp_width = model.get("mlp_width") or MLP_EXPANSION_FACTORS[model["mlp"]] * width
    mlp = (2 if model["mlp"] == "relu" else 3) * width * mlp_width
    query_and_projection = (1 + MATRIX_COSTS[model.get("projection") or default_matrix]) * width**2
    return [_LayerCost((1 + MATRIX_COSTS[kind]) * width**2, query_and_projection + mlp) for kind in values]
