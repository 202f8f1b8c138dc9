"""Find, for each size's vocabulary, the filter cut-off that drops as many documents as 0.25 does under 32,768 tokens.

Usage: python benchmarks/filter_cutoff.py SOURCE
"""

import sys

import numpy as np

from cramming_sas import load_settings
from cramming_sas.corpus.building.source_sample import sample_source
from cramming_sas.corpus.building.tokenization import DocumentTokenizer
from cramming_sas.corpus.sources import group_sources, list_source_files
from cramming_sas.corpus.tokenizer.training import train_vocabulary
from cramming_sas.corpus.tokenizer.words import to_string_array


def main(source: str) -> None:
    data = load_settings(f"data.source={source}").data
    documents = sample_source(group_sources(data, list_source_files(data))[0], data).training
    dropped = None
    for size in "base", "small", "tiny":
        tokenizer, _ = train_vocabulary(documents, load_settings(f"size={size}").model.vocab_size, ascii_only=True)
        tokenize = DocumentTokenizer(tokenizer, {"sep": 0, "unk": 0}, data)
        ratios = tokenize.compute_filter_ratios(
            to_string_array(documents), np.maximum(tokenize(documents).lengths - 1, 0)
        )
        dropped = dropped or (ratios >= 0.25).mean()
        print(f"{size}: {np.quantile(ratios, 1 - dropped):.3f} drops {dropped:.1%} of {len(documents)} documents")


if __name__ == "__main__":
    main(sys.argv[1])
