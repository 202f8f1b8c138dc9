"""Computing a third-party model's output head at only some positions."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor


@contextmanager
def select_encoder_outputs(model: Any, positions: Tensor) -> Iterator[None]:
    """Pass only `positions` [B, K] from the encoder to the head, which must treat each position separately."""

    def select_outputs(module: Any, args: Any, output: Any) -> None:
        if "last_hidden_state" in output:
            output.last_hidden_state = output.last_hidden_state.take_along_dim(positions[..., None], 1)

    with model.base_model.register_forward_hook(select_outputs):
        yield
