import pytest
import torch


@pytest.fixture(autouse=True)
def _fill_empty_tensors_with_nan():
    """An element that a kernel fails to write would otherwise often hold the right value from an earlier call."""
    torch.use_deterministic_algorithms(not torch.cuda.is_available())
    yield
    torch.use_deterministic_algorithms(False)
