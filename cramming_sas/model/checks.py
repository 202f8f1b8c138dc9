"""The invariants that training, fine-tuning and generation assume of a block."""

import itertools
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .blocks import Block
from .configuration import SasConfig
from .encoder import SasModel

SMALL_SHAPE = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
LENGTHS = 24, 3, 9, 1, 12
# The largest difference that counts as rounding, as a fraction of the largest value.
TOLERANCES = {torch.float64: 1e-7, torch.float32: 2e-4}

Check = Callable[[SasModel, Tensor, Tensor], None]


def check_block(block: type[Block], causal: bool = True, **config_changes: Any) -> None:
    """Raise AssertionError, naming the invariant, if `block` breaks one in a small float64 model.

    Pass `causal=False` for a block that is meant for encoders only. `config_changes` are `SasConfig` fields.
    """
    if Block.registry.get(vars(block).get("name", "")) is not block:
        raise ValueError(f'{block.__name__} needs a name: class {block.__name__}(..., name="my_block").')
    for is_causal, positions in itertools.product([False, True][: 1 + causal], ["sinusoidal", "rotary"]):
        fields = SMALL_SHAPE | {"num_hidden_layers": 3, "causal": is_causal, "positions": positions} | config_changes
        model = SasModel(SasConfig(block=block.name, **fields)).double()
        checks = [*list_required_checks(is_causal), *list_optional_checks(is_causal), _check_finite_differences]
        for check, error in find_violations(model, checks if is_causal else [*checks, _check_left_padding]):
            setup = f"causal={is_causal}, positions={positions}"
            raise AssertionError(f"{block.__name__} fails with {setup}. {check.__doc__}\n{error}") from error


def list_required_checks(causal: bool) -> list[Check]:
    """A block that fails one of these gives a wrong loss, a wrong score or a model that does not load."""
    checks: list[Check] = [_check_padding, _check_output_positions, _check_reloading]
    return [_check_causality, *checks] if causal else checks


def list_optional_checks(causal: bool) -> list[Check]:
    """A block that fails one of these trains correctly, but has unused weights or generates text incorrectly."""
    return [_check_gradients, _check_left_padding, _check_cache] if causal else [_check_gradients]


def find_violations(model: SasModel, checks: list[Check]) -> Iterator[tuple[Check, Exception]]:
    """Perturb the weights of `model`, then yield each check that fails, with its error."""
    generator = torch.Generator().manual_seed(0)
    input_ids = torch.randint(model.config.vocab_size, (len(LENGTHS), max(LENGTHS)), generator=generator)
    mask = torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]
    with torch.no_grad():  # at their initial values many terms are zero, and would hide a bug
        for parameter in model.parameters():
            scale = 0.8 * max(parameter.shape[-1] if parameter.dim() > 1 else 1, 16) ** -0.5
            parameter += scale * torch.randn(parameter.shape, generator=generator)
    for check in checks:
        try:
            check(model.eval(), input_ids, mask)
        except Exception as error:  # the block's code can raise anything
            yield check, error


def _assert_close(actual: Tensor, expected: Tensor) -> None:
    tolerance = TOLERANCES[expected.dtype] * expected.detach().abs().max().item()
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def _check_padding(model: SasModel, input_ids: Tensor, mask: Tensor) -> None:
    """Padding: a token's output must not depend on padding, or on the other sequences of its batch."""
    batched = model(input_ids, mask).last_hidden_state
    for index, length in enumerate(LENGTHS):
        _assert_close(batched[index, :length], model(input_ids[index : index + 1, :length]).last_hidden_state[0])
    _assert_close(model(input_ids, mask, skip_padding=True).last_hidden_state[mask], batched[mask])


def _check_left_padding(model: SasModel, input_ids: Tensor, mask: Tensor) -> None:
    """Padding: a token's output must not depend on padding before its sequence."""
    reversed_mask = mask.flip(1)
    left_padded = torch.zeros_like(input_ids).masked_scatter(reversed_mask, input_ids[mask])
    expected = model(input_ids, mask).last_hidden_state[mask]
    _assert_close(model(left_padded, reversed_mask).last_hidden_state[reversed_mask], expected)


def _check_output_positions(model: SasModel, input_ids: Tensor, mask: Tensor) -> None:
    """Output positions: each term but attention's must pass through context.select_outputs, exactly once."""
    for batch_mask, positions in (None, torch.tensor([[0, 7, 23]] * len(mask))), (mask, mask.sum(1, keepdim=True) // 2):
        expected = model(input_ids, batch_mask).last_hidden_state[torch.arange(len(mask))[:, None], positions]
        actual = model(input_ids, batch_mask, output_positions=positions).last_hidden_state
        _assert_close(actual, expected)
        gradients = (_compute_gradients(model, output).values() for output in (actual, expected))
        _assert_close(*(torch.cat([each.flatten() for each in values if each is not None]) for values in gradients))


def _check_gradients(model: SasModel, input_ids: Tensor, mask: Tensor) -> None:
    """Gradients: every parameter must get a finite one."""
    gradients = _compute_gradients(model, model(input_ids, mask).last_hidden_state[mask])
    invalid_names = [name for name, gradient in gradients.items() if gradient is None or not gradient.isfinite().all()]
    assert not invalid_names, f"No finite gradient for {', '.join(invalid_names)}. Delete a module that is not used."


def _check_finite_differences(model: SasModel, input_ids: Tensor, mask: Tensor) -> None:
    """Gradients: they must match finite differences."""
    embeddings = model.embed_tokens(input_ids[:1, :3]).detach().requires_grad_()
    torch.autograd.gradcheck(lambda x: model(inputs_embeds=x).last_hidden_state, embeddings, fast_mode=True)


def _check_reloading(model: SasModel, input_ids: Tensor, mask: Tensor) -> None:
    """Reloading: every tensor that the block keeps must be a module's attribute, not an item of a list or dict."""
    with tempfile.TemporaryDirectory() as directory:
        model.save_pretrained(directory)
        reloaded = SasModel.from_pretrained(directory, dtype=model.dtype)
    _assert_close(reloaded(input_ids, mask).last_hidden_state, model(input_ids, mask).last_hidden_state)


def _check_causality(model: SasModel, input_ids: Tensor, mask: Tensor) -> None:
    """Causality: in a decoder, a token's output must not depend on later tokens."""
    _assert_close(model(input_ids[:, :9]).last_hidden_state, model(input_ids).last_hidden_state[:, :9])


def _check_cache(model: SasModel, input_ids: Tensor, mask: Tensor) -> None:
    """Cache: decoding with the KV cache must give the outputs of one forward pass."""
    cache = None
    outputs = []
    for chunk in input_ids.split([5, 1, 18], dim=1):
        output, cache = model(chunk, cache=cache, use_cache=True).to_tuple()
        outputs.append(output)
    _assert_close(torch.cat(outputs, dim=1), model(input_ids).last_hidden_state)


def _compute_gradients(model: SasModel, output: Tensor) -> dict[str, Tensor | None]:
    parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    gradients = torch.autograd.grad(output.sin().sum(), list(parameters.values()), allow_unused=True)
    return dict(zip(parameters, gradients, strict=True))
