"""Keeping a task's validation texts out of its training examples."""

import hashlib
import unicodedata
from collections import defaultdict

from .task import Examples


def fold_text(text: str) -> str:
    """Return a key that is equal for copies that differ in case, spacing or Unicode form."""
    return "".join(unicodedata.normalize("NFKC", text).casefold().split())


def _compute_copy_key(texts: tuple[str, ...]) -> bytes:
    return hashlib.blake2b("\0".join(map(fold_text, texts)).encode(), digest_size=16).digest()


def remove_shared_texts(train: Examples, validation: Examples) -> Examples:
    """Return the training examples that are not a copy of a validation example's texts."""
    validation_keys = set(map(_compute_copy_key, validation.texts))
    return train.select(i for i, texts in enumerate(train.texts) if _compute_copy_key(texts) not in validation_keys)


def split_examples(examples: Examples, fraction: float, seed: int, is_stratified: bool) -> tuple[Examples, Examples]:
    """Return the training and the validation examples, each in its original order.

    Copies of a text stay on one side. The choice depends on the texts and the seed, not on row order or Unicode form.
    If `is_stratified`, each class gives `fraction` of its texts, and keeps at least one for training.
    """
    copies = defaultdict(list)
    for index, texts in enumerate(examples.texts):
        copies[_compute_copy_key(texts)].append(index)
    strata = defaultdict(list)
    for indices in copies.values():
        strata[min(examples.labels[index] for index in indices) if is_stratified else 0].append(indices)

    def hash_example(index: int) -> bytes:
        """Stored scores depend on this order."""
        return hashlib.sha256(
            unicodedata.normalize("NFC", "\0".join([str(seed), *examples.texts[index]])).encode()
        ).digest()

    held_out: set[int] = set()
    for stratum in strata.values():
        stratum.sort(key=lambda indices: min(map(hash_example, indices)))
        held_out.update(*stratum[: min(max(round(fraction * len(stratum)), 1), len(stratum) - 1)])
    return examples.select(i for i in range(len(examples)) if i not in held_out), examples.select(sorted(held_out))
