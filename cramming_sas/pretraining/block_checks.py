"""Checking a block, with the run's own settings, before the run spends its budget."""

import copy
import functools
import json
import logging
from collections.abc import Iterator
from typing import Any

import torch
from transformers.utils import logging as transformers_logging

from ..config.block_code import describe_code_error
from ..config.schema import BLOCK_OPTION_PREFIX
from ..errors import UserError
from ..model import AttentionContext, SasConfig, SasModel, checks
from ..model.custom_blocks import get_block_class

logger = logging.getLogger(__name__)

MAX_CHECKED_LAYERS = 4


class _RecordingOptions(dict[str, Any]):
    """Records the names that are read."""

    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__(options)
        self.read_names: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.read_names.add(name)
        return super().__getitem__(name)

    def __contains__(self, name: Any) -> bool:
        self.read_names.add(name)
        return super().__contains__(name)

    def __iter__(self) -> Iterator[str]:
        """Overriding this makes `**options`, `dict(options)` and `|` call `__getitem__`."""
        return super().__iter__()

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default

    def pop(self, name: str, *default: Any) -> Any:
        raise TypeError("every layer reads config.block_options, so a block must not remove entries from it.")

    def items(self) -> Any:
        return dict(self).items()

    def values(self) -> Any:
        return dict(self).values()


def check_configured_block(config: SasConfig) -> None:
    """Raise `UserError` if the block ignores an option or, being custom, breaks an invariant that results rely on."""
    if config.block_code or config.block_options:
        _check_once(config.to_json_string(use_diff=False))


@functools.cache  # the runs of a sweep share their checks
def _check_once(config_json: str) -> None:
    config = SasConfig.from_dict(json.loads(config_json))
    config.max_position_embeddings = max(config.max_position_embeddings, *checks.LENGTHS)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        _check_options_are_read(config)
        if config.block_code:
            _check_invariants(config)


def make_block_error(config: SasConfig, error: Exception) -> UserError:
    """Describe an exception from the block's own code."""
    cause = describe_code_error(error, dict(config.block_code or []))
    if isinstance(error, KeyError) and str(name := error.args[0]).isidentifier():
        cause += f" is missing. If it is an option, set {BLOCK_OPTION_PREFIX}{name}="
    return UserError(f"The block '{config.block}' raised {type(error).__name__}: {cause}")


def _check_options_are_read(config: SasConfig) -> None:
    """Build and run one layer after another, until each option has been read."""
    config = copy.copy(config)
    options = config.block_options = _RecordingOptions(config.block_options or {})
    x = torch.zeros(1, max(checks.LENGTHS), config.hidden_size)
    for layer in range(config.num_hidden_layers):
        if options.read_names >= options.keys():
            return
        try:
            get_block_class(config)(config, layer)(x, _build_context(config, x))
        except Exception as error:  # the block's code can raise anything
            raise make_block_error(config, error) from error
    if unread_names := sorted(options.keys() - options.read_names):
        read_names = ", ".join(sorted(options.read_names)) or "none"
        key = BLOCK_OPTION_PREFIX + unread_names[0]
        raise UserError(
            f"The block '{config.block}' never reads {key}. It reads: {read_names}. "
            f"Remove the option or, to give it to one block of several, write per_block.BLOCK.{key}."
        )


def _build_context(config: SasConfig, x: torch.Tensor) -> AttentionContext:
    head_width = config.hidden_size // config.num_attention_heads
    rotary_embedding = x[..., :head_width] if config.positions == "rotary" else None
    return AttentionContext(causal=config.causal, rotary_embedding=rotary_embedding)


def _check_invariants(config: SasConfig) -> None:
    transformers_logging.disable_progress_bar()
    config.vocab_size = checks.SMALL_SHAPE["vocab_size"]
    config.num_hidden_layers = min(config.num_hidden_layers, MAX_CHECKED_LAYERS)
    config.pad_token_id = config.eos_token_id = None
    required_checks = checks.list_required_checks(config.causal)
    all_checks = required_checks + checks.list_optional_checks(config.causal)
    for check, error in checks.find_violations(SasModel(config), all_checks):
        cause = describe_code_error(error, dict(config.block_code or []))
        message = f"The block '{config.block}' fails a check. {check.__doc__} ({cause})"
        if check in required_checks:
            raise UserError(f"{message} See 'Your own block' in docs/blocks.md.") from error
        logger.warning(message)
