"""Which models, devices and shapes the kernels cover."""

import importlib.util
import os
from typing import Any

import torch

from ..model import SasConfig, blocks
from ..runtime.device import DeviceContext

FUSED_BLOCKS = (
    blocks.PreLn,
    blocks.PostLn,
    blocks.Parallel,
    blocks.VSkipInit,
    blocks.Sas,
    blocks.SasP,
    blocks.SasPNoNorm,
)
# The only values of these config.json keys that the kernels compute.
REQUIRED_CONFIG = {
    "causal": (False,),
    "mlp": ("gated_gelu",),
    "qk_norm": (False,),
    "norm": ("layer",),
    "mixing": (None,),
    "values": (None,),
    "first_values": (None,),
    "projection": (None,),
    "train_matrix_gains": (True,),
    "train_betas": (None,),
    "alpha_sa": (None, 0, 1),
    "alpha_ff": (None, 1),
}
# In a block with skip connections these gains are constants.
REQUIRED_CONFIG_WITH_SKIP = {"beta_sa": (None, 1), "beta_ff": (None, 1)}
MIN_COMPUTE_CAPABILITY = 8, 0
MIN_HEAD_SIZE = 32
MAX_HEAD_SIZE = 128
MAX_SEQUENCE_LENGTH = 512
MAX_CONVOLUTION_RADIUS = 8
MAX_TENSOR_ELEMENTS = 2**30  # the kernels index with int32


def find_unsupported_reason(config: Any, device: DeviceContext, sequence_count: int, max_length: int) -> str | None:
    """Return why the kernels cannot run micro-batches of this shape, or None if they can."""
    if not isinstance(config, SasConfig):
        return "the kernels cover only models from cramming-sas"
    reason = _check_device(device.torch_device, device.precision)
    return reason or _check_model(config) or _check_shape(config, sequence_count, max_length)


def _check_device(device: torch.device, precision: str) -> str | None:
    if device.type != "cuda":
        if os.environ.get("TRITON_INTERPRET") != "1":
            return "the kernels need a CUDA device"
        if precision == "bf16":
            return "Triton's interpreter does not support precision=bf16"
    elif torch.version.hip or torch.cuda.get_device_capability(device) < MIN_COMPUTE_CAPABILITY:
        return f"the kernels need an NVIDIA GPU from Ampere on, got {torch.cuda.get_device_name(device)}"
    elif precision == "fp32":
        return "the kernels need precision=bf16 or precision=fp16"
    return None if importlib.util.find_spec("triton") else "the triton package is not installed"


def _check_model(config: SasConfig) -> str | None:
    block = None if config.block_code else blocks.Block.registry[config.block]
    if block is None or block not in FUSED_BLOCKS:  # a subclass may compute anything
        return f"the kernels do not cover block={config.block}"
    for key, values in (REQUIRED_CONFIG | (REQUIRED_CONFIG_WITH_SKIP if block.has_skip else {})).items():
        if (value := getattr(config, key)) not in values:
            return f"the kernels do not cover model.{key}={str(value).lower()}"
    return None


def _check_shape(config: SasConfig, sequence_count: int, max_length: int) -> str | None:
    if not MIN_HEAD_SIZE <= (head_size := config.hidden_size // config.num_attention_heads) <= MAX_HEAD_SIZE:
        return f"the kernels need model.width / model.heads from {MIN_HEAD_SIZE} to {MAX_HEAD_SIZE}, got {head_size}"
    if max_length > MAX_SEQUENCE_LENGTH:
        return f"the kernels take sequences of at most {MAX_SEQUENCE_LENGTH} tokens, got {max_length}"
    if config.neighbours > MAX_CONVOLUTION_RADIUS:
        return f"the kernels need model.neighbours of at most {MAX_CONVOLUTION_RADIUS}, got {config.neighbours}"
    max_count = MAX_TENSOR_ELEMENTS // (max_length * (2 * config.intermediate_size + 3 * config.hidden_size))
    if sequence_count > max_count:
        return f"the kernels take at most {max_count} of these sequences per forward pass, got {sequence_count}"
    return None
