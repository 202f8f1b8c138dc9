"""Exact nearest-neighbor search, in memory that does not depend on the number of documents."""

from collections.abc import Iterable

import torch
from torch import Tensor

QUERY_BLOCK_SIZE = 1024


def find_nearest_documents(queries: Tensor, document_chunks: Iterable[Tensor], count: int) -> Tensor:
    """Return [queries, at most `count`]: the indices of the documents with the largest dot products, best first."""
    query_blocks = queries.split(QUERY_BLOCK_SIZE)
    best_scores = [block.new_empty(len(block), 0) for block in query_blocks]
    best_indices = [scores.long() for scores in best_scores]
    offset = 0
    for chunk in document_chunks:
        documents = chunk.to(queries.device)
        for index, block in enumerate(query_blocks):
            scores, indices = (block @ documents.T).topk(min(count, len(documents)))
            scores = torch.cat([best_scores[index], scores], 1)
            best_scores[index], order = scores.topk(min(count, scores.shape[1]))
            best_indices[index] = torch.cat([best_indices[index], indices + offset], 1).gather(1, order)
        offset += len(documents)
    return torch.cat(best_indices).cpu()
