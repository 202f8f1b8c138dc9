"""`cramming-sas prepare` against the usual `datasets.map` route; then its tokenization alone, and many small files.

Each runs in a process of its own, with an empty cache. Times are CPU seconds of the process tree. Linux only.
Usage: python benchmarks/preparation.py DIRECTORY_OF_JSONL_ZST [--no-baseline]
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from cramming_sas import load_settings
from cramming_sas.corpus.dataset import Corpus
from cramming_sas.corpus.documents import DocumentReader
from cramming_sas.corpus.sources import find_source_files


def prepare_with_datasets(source, out):
    """The same vocabulary size, sample size and sequence length, on every core."""
    import datasets
    import transformers
    from tokenizers.implementations import BertWordPieceTokenizer

    settings = load_settings()
    cores = len(os.sched_getaffinity(0))
    files = sorted(map(str, Path(source).iterdir()))
    text = datasets.load_dataset("json", data_files=files, split="train", cache_dir=out).select_columns("text")

    def sample_texts(remaining_bytes=settings.data.sample_bytes):
        for batch in text.shuffle(seed=0).iter(100):
            yield batch["text"]
            if (remaining_bytes := remaining_bytes - sum(map(len, batch["text"]))) <= 0:
                return

    wordpiece = BertWordPieceTokenizer()
    wordpiece.train_from_iterator(sample_texts(), vocab_size=settings.model.vocab_size, show_progress=False)
    wordpiece.save(f"{out}/tokenizer.json")
    tokenizer = transformers.TokenizersBackend(tokenizer_file=f"{out}/tokenizer.json", sep_token="[SEP]")

    def pack_batch(batch, length=settings.data.row_length):
        documents = tokenizer(batch["text"], return_attention_mask=False, add_special_tokens=False)["input_ids"]
        ids = list(itertools.chain.from_iterable([*document, tokenizer.sep_token_id] for document in documents))
        return {"input_ids": [ids[start : start + length] for start in range(0, len(ids) - length + 1, length)]}

    text.map(pack_batch, batched=True, num_proc=cores, remove_columns=["text"]).shuffle(seed=0).save_to_disk(
        f"{out}/rows"
    )


def time_command(name, arguments, cache):
    environment = os.environ | {"CRAMMING_SAS_CACHE": str(cache), "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
    start_time = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *arguments], env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{name} failed: {arguments}")
    seconds = usage.ru_utime + usage.ru_stime
    elapsed = time.perf_counter() - start_time
    print(f"{name:32}{seconds:7.1f} s of CPU{elapsed:7.1f} s elapsed{usage.ru_maxrss / 2**20:6.2f} GiB", flush=True)
    return seconds


def time_prepare(name, cache, *settings):
    return time_command(name, ["-m", "cramming_sas", "prepare", *settings], cache)


def time_tokenization(source, cache):
    """The second process starts with an empty word cache, and reads each document once."""
    settings = "data=pile", f"data.source={source}"
    first = time_prepare("vocabulary and first shard", cache, *settings, "data.tokens=1")
    seconds = time_prepare("the other shards", cache, *settings)
    corpus = Corpus(next(cache.glob("corpus-*")))
    tokens = corpus.tokens - corpus.shards[0]["rows"] * corpus.sequence_length
    print(f"{tokens / 1e6:.1f}M tokens kept: {tokens / seconds / 1e6:.2f}M for each CPU second")
    return first + seconds, corpus


def time_small_files(source, directory, corpus):
    data = load_settings(f"data.source={source}").data
    readers = (DocumentReader(file, data) for file in find_source_files(source, data))
    documents = list(
        itertools.islice((d for reader in readers for d in reader.read_documents() if len(d) > 2000), 4000)
    )
    for count in 400, 4000:
        (files := directory / f"{count}-files").mkdir()
        for number, document in enumerate(documents[:count]):
            (files / f"{number}.jsonl").write_text(json.dumps({"text": document[:8000].decode(errors="ignore")}))
        tokenizer = f"data.tokenizer={corpus.tokenizer_directory / 'tokenizer.json'}"
        time_prepare(f"{count} files", directory / f"{count}-cache", "data=pile", f"data.source={files}", tokenizer)


def main(source):
    with tempfile.TemporaryDirectory() as name:
        seconds, corpus = time_tokenization(source, Path(name, "ours"))
        if "--no-baseline" not in sys.argv:
            baseline = time_command("datasets.map", [__file__, source, "--datasets"], Path(name, "baseline"))
            print(f"{baseline / seconds:.2f} × as fast")
        time_small_files(source, Path(name), corpus)


if __name__ == "__main__":
    if "--datasets" in sys.argv:
        prepare_with_datasets(sys.argv[1], os.environ["CRAMMING_SAS_CACHE"])
    else:
        main(sys.argv[1])
