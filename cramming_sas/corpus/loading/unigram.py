"""The loss of a model that has learned only the tokens' frequencies."""

import numpy as np

from ..dataset import Corpus
from .sampler import CurriculumSampler

SAMPLE_TOKENS = 2**20


def compute_unigram_loss(corpus: Corpus) -> float:
    """Return the validation set's cross-entropy under the frequencies in a sample of the training sequences."""
    sampler = CurriculumSampler(corpus, seed=0)
    count = min(SAMPLE_TOKENS, corpus.tokens) // corpus.sequence_length
    indices = sampler.sample_batch_indices(sampler.get_initial_cursors(), count, 0, 1)
    counts = np.bincount(sampler.read_sequences(indices, slice(None)).ravel(), minlength=corpus.vocab_size) + 0.5
    return float(-np.log(counts / counts.sum())[corpus.load_validation_sequences()].mean())
