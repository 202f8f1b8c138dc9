"""A sentence's score under a language model: a decoder's log-likelihood, or an encoder's pseudo-log-likelihood."""

import dataclasses
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..model import Parallel, SasP
from ..model.encoder import SasPreTrainedModel
from ..runtime.sparse_head import select_encoder_outputs
from .batching import TokenSequences
from .inference import InferenceRunner, ModelInputs, NonFiniteOutputError

# The tokens of the masked copies in one forward pass. A CPU is fastest while the activations fit in its cache.
GPU_BATCH_TOKENS = 2**16
CPU_BATCH_TOKENS = 2**10


@torch.inference_mode()
def compute_log_likelihoods(sequences: TokenSequences, runner: InferenceRunner) -> Tensor:
    """Return each sequence's sum of log p(token | the tokens before it), after a start token."""
    tokenizer = runner.tokenizer.tokenizer
    if sequences.inputs["input_ids"][0] not in tokenizer.all_special_ids:  # GPT-2's tokenizer adds no start token
        start_id = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        input_ids = np.insert(sequences.inputs["input_ids"], sequences.starts, start_id)
        sequences = dataclasses.replace(sequences, inputs={"input_ids": input_ids}, lengths=sequences.lengths + 1)
    scores = torch.zeros(len(sequences), dtype=torch.float64)
    for indices, inputs in runner.iterate_batches(sequences):
        with runner.device.autocast():
            logits = runner.model(**inputs, use_cache=False).logits[:, :-1]
        log_probabilities = _compute_log_probabilities(logits, inputs["input_ids"][:, 1:])
        scores[indices] = log_probabilities.masked_fill(inputs["attention_mask"][:, 1:] == 0, 0).sum(1).cpu()
    return _check_finite(scores)


@torch.inference_mode()
def compute_pseudo_log_likelihoods(sequences: TokenSequences, runner: InferenceRunner) -> Tensor:
    """Return each sequence's sum of log p(token | all its other tokens), over all but the special tokens.

    Each token needs its own masked copy of the sequence (Salazar et al., 2020). The copies of many sequences share a
    batch, and the output layer is computed only at the masked position.
    """
    tokenizer = runner.tokenizer.tokenizer
    device = runner.device
    input_ids = sequences.inputs["input_ids"]
    special_ids = list(set(tokenizer.all_special_ids) - {tokenizer.unk_token_id})
    token_indices = np.flatnonzero(~np.isin(input_ids, special_ids))
    sequence_indices = sequences.starts.searchsorted(token_indices, "right") - 1
    positions = token_indices - sequences.starts[sequence_indices]
    batches = _batch_equal_lengths(
        sequences.lengths[sequence_indices], GPU_BATCH_TOKENS if device.is_cuda else CPU_BATCH_TOKENS
    )
    log_probabilities = torch.zeros(len(token_indices), dtype=torch.float64, device=device.torch_device)
    runner.model.eval()
    for count, copies in enumerate(batches, start=1):
        batch = sequences.select(sequence_indices[copies])
        inputs = {
            name: device.copy_to_device(torch.from_numpy(values).long().view(len(copies), -1))
            for name, values in batch.inputs.items()
        }
        masked_positions = device.copy_to_device(torch.from_numpy(positions[copies, None]))
        targets = inputs["input_ids"].gather(1, masked_positions)
        inputs["input_ids"].scatter_(1, masked_positions, tokenizer.mask_token_id)
        with (
            device.autocast(),
            _share_first_block(runner, sequence_indices[copies], positions[copies], batch.lengths[0]),
        ):
            logits = _compute_logits_at(runner.model, inputs, masked_positions)
        log_probabilities[copies] = _compute_log_probabilities(logits, targets)[:, 0]
        runner.report_progress(count / len(batches))
    scores = torch.zeros(len(sequences), dtype=torch.float64)
    return _check_finite(scores.index_add_(0, torch.from_numpy(sequence_indices), log_probabilities.cpu()))


def _batch_equal_lengths(lengths: np.ndarray, max_token_count: int) -> list[np.ndarray]:
    """Return batches of indices that need no padding, and so no attention mask."""
    batches = []
    for length in np.unique(lengths):
        indices = np.flatnonzero(lengths == length)
        batch_size = max(max_token_count // length, 1)
        batches += np.split(indices, range(batch_size, len(indices), batch_size))
    return batches


@contextmanager
def _share_first_block(
    runner: InferenceRunner, sequence_indices: np.ndarray, masked_positions: np.ndarray, length: int
) -> Iterator[None]:
    """Apply a built-in first block's dense layers once to each distinct input.

    Before any attention, the copies of a sequence differ only within `config.neighbours` of their masked position.
    """
    blocks = runner.model.base_model.blocks if isinstance(runner.model, SasPreTrainedModel) else []
    if len(blocks) < 2 or not blocks[0].is_built_in():
        yield
        return
    block = blocks[0]
    layers = [block.attention.values, block.attention.mixing.query, block.attention.mixing.key]
    layers += [block.mlp] if isinstance(block, Parallel | SasP) else []
    is_affected = abs(np.arange(length) - masked_positions[:, None]) <= runner.model.config.neighbours
    versions = np.where(is_affected, masked_positions[:, None], length)
    keys = (sequence_indices[:, None] * (length + 1) + versions) * length + np.arange(length)
    _, *index_arrays = np.unique(keys, return_index=True, return_inverse=True)
    distinct_rows, inverse = (runner.device.copy_to_device(torch.from_numpy(array)) for array in index_arrays)
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(
                layer.register_forward_pre_hook(lambda _, args: F.embedding(distinct_rows, args[0].flatten(0, 1)))
            )
            hooks.enter_context(layer.register_forward_hook(lambda _, args, output: F.embedding(inverse, output)))
        yield


def _compute_logits_at(model: Any, inputs: ModelInputs, positions: Tensor) -> Tensor:
    """Return [sequences, 1, vocabulary]. Our models skip the other positions in their last block too."""
    if isinstance(model, SasPreTrainedModel):
        return model(**inputs, output_positions=positions).logits
    with select_encoder_outputs(model, positions):
        logits = model(**inputs).logits
    return logits if logits.shape[1] == 1 else logits.take_along_dim(positions[..., None], 1)


def _compute_log_probabilities(logits: Tensor, targets: Tensor) -> Tensor:
    losses = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
    return -losses.view_as(targets).double()


def _check_finite(scores: Tensor) -> Tensor:
    if not (is_finite := scores.isfinite()).all():
        raise NonFiniteOutputError(int(is_finite.int().argmin()))
    return scores
