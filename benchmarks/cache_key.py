"""Seconds to find the corpus of a directory of small generated files: the first time, and each later time.

Usage: python benchmarks/cache_key.py [FILE_COUNT...]
"""

import os
import sys
import tempfile
import time
from pathlib import Path

from cramming_sas import load_settings
from cramming_sas.corpus.cache import compute_cache_key

SETTLING_SECONDS = 3  # the checksums of files that have just changed are not stored


def time_cache_key(source, vocab_size):
    settings = load_settings(f"data.source={source}", f"model.vocab_size={vocab_size}")
    start_time = time.perf_counter()
    compute_cache_key(settings)
    return time.perf_counter() - start_time


def main(file_counts):
    for file_count in file_counts:
        with tempfile.TemporaryDirectory() as name:
            os.environ["CRAMMING_SAS_CACHE"] = f"{name}/cache"
            for index in range(file_count):
                path = Path(name, "text", str(index // 100), f"{index}.txt")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(f"Document {index} has some words.\n" * 60)
            time.sleep(SETTLING_SECONDS)
            first, *later = (time_cache_key(f"{name}/text", size) for size in (1000, 2000, 3000))
            print(f"{file_count:7,} files  first {first:6.2f} s  later {min(later):6.2f} s", flush=True)


if __name__ == "__main__":
    main(list(map(int, sys.argv[1:])) or [20_000, 200_000])
