import torch
from hypothesis import given
from hypothesis import strategies as st

from cramming_sas.runtime.muon import orthogonalize


@given(st.integers(1, 12), st.integers(1, 12), st.floats(1e-3, 1e3))
def test_each_matrix_of_a_batch_is_orthogonalized_independently_of_scale(row_count, column_count, scale):
    generator = torch.Generator().manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(3, row_count, column_count, generator=generator), full_matrices=False)
    singular_values = 0.1 + torch.rand(3, 1, right.shape[1], generator=generator)
    matrices = (left * singular_values) @ right * torch.tensor([1, scale, 1 / scale])[:, None, None]
    result = left.mT @ orthogonalize(matrices, 5) @ right.mT
    diagonal = result.diagonal(dim1=1, dim2=2)
    assert diagonal.min() > 0.65 and diagonal.max() < 1.25
    torch.testing.assert_close(result, torch.diag_embed(diagonal), atol=1e-3, rtol=0)
