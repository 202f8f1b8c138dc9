import gzip
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, TokenizersBackend

from cramming_sas import UserError, load_settings, prepare
from cramming_sas.corpus.building import packing, partitions, workers
from cramming_sas.corpus.cache import get_target_token_count
from cramming_sas.corpus.loading.sampler import CurriculumSampler
from cramming_sas.formats import reader, streams
from cramming_sas.storage.files import lock_directory
from tests.helpers import (
    SMALL_RUN_ARGUMENTS,
    compress_zstd,
    read_shard,
    start_command,
    wait_for_exit,
    wait_until,
    write_jsonl,
)

pytestmark = pytest.mark.usefixtures("empty_cache")


@pytest.fixture(autouse=True)
def _use_small_shards(monkeypatch):
    monkeypatch.setattr(packing, "MIN_SHARD_TOKENS", 4000)
    monkeypatch.setattr(partitions, "MAX_CHUNK_BYTES", 20_000)
    monkeypatch.setattr(streams, "RETRY_DELAYS_SECONDS", (0, 0))


def prepare_corpus(*arguments):
    return prepare(load_settings(*SMALL_RUN_ARGUMENTS, *arguments))


def read_all_sequences(corpus):
    return np.concatenate([read_shard(corpus, index) for index, shard in enumerate(corpus.shards) if shard["rows"]])


@pytest.fixture
def text_directory(tmp_path, texts):
    for part in range(3):
        write_jsonl(tmp_path / "text" / f"{part}.jsonl", texts[part::3])
    (tmp_path / "text" / "README.md").write_text("Not part of the corpus.")
    return tmp_path / "text"


def test_raising_data_tokens_adds_shards_and_changes_none(text_directory, corpus, empty_cache):
    arguments = f"data.source={text_directory}", f"data.tokenizer={corpus.tokenizer_directory}"
    partial = prepare_corpus(*arguments, "data.tokens=10ktok")
    assert 10_000 <= partial.tokens < 15_000 and len(partial.manifest["shards"]) == len(partial.shards)
    prepare_corpus(*arguments, "data.tokens=60ktok")
    in_stages = prepare_corpus(*arguments)
    assert prepare_corpus(*arguments, "data.tokens=10ktok").fingerprint == partial.fingerprint
    shutil.rmtree(empty_cache)
    at_once = prepare_corpus(*arguments)
    assert (at_once.fingerprint, at_once.shards) == (in_stages.fingerprint, in_stages.shards)


@pytest.mark.parametrize("vocabulary", ["wordpiece", "bpe"])
def test_preparing_again_gives_the_same_corpus(text_directory, empty_cache, vocabulary):
    arguments = f"data.source={text_directory}", f"data.vocabulary={vocabulary}", "model.vocab_size=400"
    first = prepare_corpus(*arguments).fingerprint
    shutil.rmtree(empty_cache)
    assert prepare_corpus(*arguments).fingerprint == first


def test_validation_documents_and_their_copies_stay_out_of_training(tmp_path, caplog):
    texts = [f"{chr(0x4E00 + number)} " * 40 for number in range(60)] * 2
    corpus = prepare_corpus(
        f"data.source={write_jsonl(tmp_path / 'a.jsonl', [*texts, '', None, '  '])}", "model.vocab_size=300"
    )
    assert set(corpus.load_validation_sequences().flat) & set(read_all_sequences(corpus).flat) == {
        corpus.special_ids["sep"]
    }
    assert corpus.shards[-1]["documents"] == {"kept": 108, "empty": 3, "filtered": 0, "held_out": 12}
    assert "3 empty" in caplog.text and "too small for model.vocab_size=300" in caplog.text


def test_cache_follows_contents_and_settings_not_paths(text_directory, tmp_path):
    first = prepare_corpus(f"data.source={text_directory}")
    copy = shutil.copytree(text_directory, tmp_path / "copy")
    assert prepare_corpus(f"data.source={copy}/*.jsonl").directory == first.directory
    assert (
        prepare_corpus(f"data.source={shutil.copytree(first.directory, tmp_path / 'carried')}").fingerprint
        == first.fingerprint
    )
    assert prepare_corpus(f"data.source={copy}", "model.vocab_size=150").directory != first.directory
    (copy / "0.jsonl").write_text((copy / "0.jsonl").read_text().replace("goat", "boat"))
    assert prepare_corpus(f"data.source={copy}").directory != first.directory


def test_changed_tokenizer_is_not_served_from_the_cache(text_directory, corpus, tmp_path):
    file = shutil.copytree(corpus.tokenizer_directory, tmp_path / "given") / "tokenizer.json"
    first = prepare_corpus(f"data.source={text_directory}", f"data.tokenizer={file.parent}")
    file.write_text(file.read_text().replace('"goat"', '"boat"'))
    assert (
        prepare_corpus(f"data.source={text_directory}", f"data.tokenizer={file.parent}").fingerprint
        != first.fingerprint
    )


@pytest.mark.parametrize(
    ("texts", "message"), [([], "0 distinct"), (["same"] * 9, "1 distinct"), (["a b", "c d", "e f"], "is too small")]
)
def test_too_little_text(tmp_path, texts, message):
    with pytest.raises(UserError, match=message):
        prepare_corpus(f"data.source={write_jsonl(tmp_path / 'a.jsonl', texts)}")


def test_missing_and_unreadable_sources(tmp_path, hub):
    (tmp_path / "a.docx").write_bytes(b"PK\x03\x04\x00")
    for source, message in [
        (tmp_path / "*.jsonl", "matches no"),
        (tmp_path / "a.docx", "this is a binary file"),
        (tmp_path, "no file of a known format, only such as a.docx"),
        ("nobody/nothing", "To use local files"),
    ]:
        with pytest.raises(UserError, match=message):
            prepare_corpus(f"data.source={source}")


def test_disk_is_checked_first(text_directory, monkeypatch, empty_cache):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100_000))
    with pytest.raises(UserError, match=r"Lower data.tokens"):
        prepare_corpus(f"data.source={text_directory}")
    assert not list(empty_cache.glob("*/shard-*"))


def test_corrupt_copy_and_mistyped_pattern_are_rejected(small_run_arguments, corpus, generated_directory, tmp_path):
    shard = shutil.copytree(corpus.directory, tmp_path / "copy") / corpus.shards[0]["file"]
    shard.write_bytes(shard.read_bytes()[:-2] + b"\xff\xff")
    with pytest.raises(UserError, match="Checksum mismatch in"):
        prepare(load_settings(*small_run_arguments, f"data.source={shard.parent}"))
    with pytest.raises(UserError, match="matches nothing"):
        prepare(load_settings(*small_run_arguments, f"data.source={generated_directory}", "data.files=trian/*.jsonl"))


def test_shard_truncated_is_noticed(text_directory):
    (prepare_corpus(f"data.source={text_directory}").directory / "shard-00001.npy").write_bytes(b"")
    with pytest.raises(UserError, match="missing or truncated"):
        prepare_corpus(f"data.source={text_directory}")


def test_second_process_waits_for_the_cache_entry(text_directory, tmp_path):
    entry = prepare_corpus(f"data.source={text_directory}", "data.tokens=1ktok").directory
    output = tmp_path / "output"
    with lock_directory(entry):
        process = start_command("prepare", *SMALL_RUN_ARGUMENTS, f"data.source={text_directory}", output=output)
        wait_until(lambda: output.exists() and "Waiting for another process" in output.read_text())
    assert wait_for_exit(process) == 0
    assert json.loads((entry / "manifest.json").read_text())["exhausted"]


def test_how_much_is_prepared_by_default():
    expected = [
        get_target_token_count(load_settings(argument))
        for argument in ("budget=24h", "budget=50Btok", "data.source=a.txt")
    ]
    assert expected == [11 * 10**9, 50 * 10**9, None]


def write_zstd_pile(root, texts, files=20):
    (root / "train").mkdir(parents=True)
    for part in range(files):
        lines = (json.dumps({"text": text, "meta": {"pile_set_name": "generated"}}) for text in texts[part::files])
        (root / "train" / f"{part:02}.jsonl.zst").write_bytes(compress_zstd("\n".join(lines).encode()))
    (root / "val.jsonl.zst").write_bytes(b"never read")


def write_parquet_pile(root, texts):
    (root / "data").mkdir(parents=True)
    for part in range(2):
        pq.write_table(pa.table({"text": texts[part::2]}), root / "data" / f"train-0000{part}-of-00002.parquet")


def write_tokenized_pile(root, texts):
    words = sorted({word for text in texts for word in text.replace(".", " .").split()})
    special = {f"{role}_token": f"<{role}>" for role in ("pad", "unk", "cls", "sep", "mask")}
    tokenizer = Tokenizer(
        models.WordPiece({w: n for n, w in enumerate([*special.values(), *words])}, unk_token="<unk>")
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    TokenizersBackend(tokenizer_object=tokenizer, **special).save_pretrained(root / "tokenizer")
    (root / "data").mkdir()
    rows = [encoding.ids[:16] for encoding in tokenizer.encode_batch(texts)]
    pq.write_table(pa.table({"input_ids": rows}), root / "data" / "train-00000-of-00001.parquet")


@pytest.mark.parametrize("on_hub", [False, True], ids=["local-copy", "hub"])
@pytest.mark.parametrize(
    ("preset", "write"),
    [("pile", write_zstd_pile), ("pile_deduplicated", write_parquet_pile), ("pile_cramming", write_tokenized_pile)],
)
def test_each_copy_of_the_pile(preset, write, on_hub, hub, tmp_path, texts):
    write(tmp_path / "pile", texts)
    hub.repositories[load_settings(f"data={preset}").data.source] = tmp_path / "pile"
    corpus = prepare_corpus(
        f"data={preset}", "data.tokens=1Btok", *[] if on_hub else [f"data.source={tmp_path / 'pile'}"]
    )
    documents = corpus.shards[-1]["documents"]
    assert documents["kept"] + documents["held_out"] == len(texts)
    tokenizer = AutoTokenizer.from_pretrained(corpus.tokenizer_directory)
    assert tokenizer("a").tokens() == [tokenizer.cls_token, "a", tokenizer.sep_token]
    period_counts = (read_shard(corpus, 0) == tokenizer.convert_tokens_to_ids(".")).sum(1)
    assert period_counts.max() > 0 and (np.diff(period_counts) <= 0).all()


def test_hub_is_read_only_as_far_as_needed_and_then_not_at_all(hub, tmp_path, texts):
    write_zstd_pile(tmp_path / "pile", texts, files=30)
    hub.repositories["generated/large"] = tmp_path / "pile"
    arguments = "data=pile", "data.source=generated/large", "data.sample_bytes=100000"
    first = prepare_corpus(*arguments)
    assert 8000 <= first.tokens < 20_000 and not first.manifest["exhausted"]
    del hub.repositories["generated/large"]
    assert prepare_corpus(*arguments).fingerprint == first.fingerprint


def test_failed_download_is_retried_in_place_and_can_be_resumed(
    hub, tmp_path, texts, corpus, monkeypatch, empty_cache, caplog
):
    monkeypatch.setattr(streams, "MIN_REQUEST_BYTES", 2**12)
    monkeypatch.setattr(streams, "MAX_REQUEST_BYTES", 2**14)
    monkeypatch.setattr(reader, "HEAD_BYTES", 100)
    content = gzip.compress(write_jsonl(tmp_path / "text.jsonl", texts).read_bytes(), compresslevel=0)
    (tmp_path / "flaky").mkdir()
    (tmp_path / "flaky" / "train.jsonl.gz").write_bytes(content)
    hub.repositories["generated/flaky"] = tmp_path / "flaky"
    common = f"data.tokenizer={corpus.tokenizer_directory}", "data.sample_bytes=50000", "data.tokens=1Btok"
    expected = prepare_corpus("data.source=generated/flaky", *common).fingerprint
    shutil.rmtree(empty_cache)
    hub.should_fail = lambda path, start: start > 400_000
    with pytest.raises(UserError, match="resume from the last shard"):
        prepare_corpus("data.source=generated/flaky", *common)
    assert list(empty_cache.glob("*/shard-*"))
    starts = []
    # Every request fails once, so the file has many more errors than one request may have retries.
    hub.should_fail = lambda path, start: starts.append(start) or (start > 200_000 and starts.count(start) == 1)
    caplog.clear()
    assert prepare_corpus("data.source=generated/flaky", *common).fingerprint == expected
    first_failure = next(index for index, start in enumerate(starts) if start > 200_000)
    assert caplog.text.count("Retrying") > 20 and starts[first_failure:] == sorted(starts[first_failure:])


FINEWEB_CARD = """---
configs:
- {config_name: default, data_files: [{split: train, path: data/*/*}]}
- {config_name: sample-350BT, data_files: [{split: train, path: sample/350BT/*}]}
---
"""


@pytest.mark.parametrize("on_hub", [False, True], ids=["local-copy", "hub"])
def test_fineweb_edu(on_hub, hub, tmp_path, texts):
    for directory, part in ("sample/350BT", texts), ("sample/10BT", texts[:9]), ("data/CC-MAIN-2024-10", texts[:9]):
        (tmp_path / "fineweb" / directory).mkdir(parents=True)
        table = pa.table({"text": part, "id": range(len(part)), "score": [3.0] * len(part)})
        pq.write_table(table, tmp_path / "fineweb" / directory / "000_00000.parquet")
    (tmp_path / "fineweb" / "README.md").write_text(FINEWEB_CARD)
    hub.repositories["HuggingFaceFW/fineweb-edu"] = tmp_path / "fineweb"
    source = [] if on_hub else [f"data.source={tmp_path / 'fineweb'}"]
    assert (
        sum(prepare_corpus("data=fineweb_edu", "data.tokens=1Btok", *source).shards[-1]["documents"].values()) == 1500
    )


@pytest.mark.parametrize("file_count", [1, 5])
def test_small_part_of_a_sorted_source_spans_all_of_it(tmp_path, corpus, file_count):
    rows = np.random.default_rng(0).integers(10, 110, size=(4000, 16))
    rows[:, 0].sort()
    (tmp_path / "sorted").mkdir()
    for number, part in enumerate(np.split(rows, file_count)):
        pq.write_table(pa.table({"input_ids": part.tolist()}), tmp_path / "sorted" / f"{number}.parquet")
    arguments = "data.column=input_ids", f"data.tokenizer={corpus.tokenizer_directory}", "data.tokens=4ktok"
    values = read_all_sequences(prepare_corpus(f"data.source={tmp_path / 'sorted'}", *arguments))[:, 0]
    assert np.histogram(values, bins=5, range=(10, 110))[0].min() > 0.1 * len(values)


def convert_to_cyrillic(texts):
    return [text.lower().translate({code: code + 975 for code in range(97, 123)}) for text in texts]


@pytest.mark.parametrize("name", ["late.jsonl", "late.csv", "late.parquet", "many"])
def test_script_at_the_end_of_the_source_is_in_the_vocabulary(tmp_path, texts, name):
    texts = [*texts[:1250], *convert_to_cyrillic(texts[1250:])]
    path = tmp_path / name
    if name == "late.jsonl":
        write_jsonl(path, texts)
    elif name == "late.csv":
        path.write_text("text\n" + "".join(f'"{text}"\n' for text in texts))
    elif name == "late.parquet":
        pq.write_table(pa.table({"text": texts}), path)
    else:
        for start in range(0, 1500, 30):
            write_jsonl(path / f"{start:04}.jsonl", texts[start : start + 30])
    corpus = prepare_corpus(f"data.source={path}", "data.sample_bytes=60000")
    assert corpus.shards[-1]["unknown_tokens"] == (read_all_sequences(corpus) == corpus.special_ids["unk"]).sum() < 100


@pytest.mark.parametrize("is_deleted", [False, True], ids=["unknown", "deleted-by-an-ascii-tokenizer"])
def test_script_that_the_vocabulary_lacks_stops_preparation(tmp_path, texts, text_directory, is_deleted):
    content = "\n".join([*texts[:1250], *convert_to_cyrillic(texts[1250:])]).encode()
    (tmp_path / "late.txt.zst").write_bytes(compress_zstd(content))
    arguments = [f"data.source={tmp_path / 'late.txt.zst'}", "data.sample_bytes=60000"]
    if is_deleted:
        ascii_corpus = prepare_corpus(f"data.source={text_directory}", "data.ascii=true")
        arguments.append(f"data.tokenizer={ascii_corpus.tokenizer_directory}")
    for _ in range(2):
        with pytest.raises(UserError, match=r"% of its first .* are \[UNK\].*data.vocabulary=bpe"):
            prepare_corpus(*arguments)


def test_copies_with_other_line_ends_stay_out_of_training(tmp_path):
    texts = [f"{chr(0x4E00 + number)}{end}" * 40 for end in ("\n", "\r\n", "\r") for number in range(60)]
    corpus = prepare_corpus(f"data.source={write_jsonl(tmp_path / 'a.jsonl', texts)}")
    shared = set(corpus.load_validation_sequences().flat) & set(read_all_sequences(corpus).flat)
    assert shared == {corpus.special_ids["sep"]}


def test_zeroed_shard_in_the_cache_is_noticed(text_directory):
    shard = prepare_corpus(f"data.source={text_directory}").directory / "shard-00001.npy"
    shard.write_bytes(bytes(shard.stat().st_size))
    with pytest.raises(UserError, match=r"Checksum mismatch in .*shard-00001"):
        prepare_corpus(f"data.source={text_directory}")


def test_interleaved_shards_do_not_depend_on_workers_or_stages(text_directory, empty_cache, monkeypatch):
    monkeypatch.setattr(partitions, "MAX_CHUNK_BYTES", 2**23)  # as in the workers
    arguments = f"data.source={text_directory}", "data.sample_bytes=50000"
    expected = prepare_corpus(*arguments)
    assert len(expected.manifest["sources"][0]["cursors"]) == partitions.PARTITION_COUNT
    assert sum(expected.shards[-1]["documents"].values()) == 1500
    assert expected.manifest["sources"][0]["estimated_tokens"] == pytest.approx(expected.tokens, rel=0.05)
    shutil.rmtree(empty_cache)
    for tokens in 1, 9000, 50_000:
        prepare_corpus(*arguments, f"data.tokens={tokens}")
    monkeypatch.setattr(workers, "count_cores", lambda: 4)
    monkeypatch.setattr(workers, "MIN_TOKENS_PER_WORKER", 1)
    monkeypatch.setattr(workers, "tokenize_partitions", None)  # only the workers can tokenize
    assert prepare_corpus(*arguments).shards == expected.shards


def test_error_in_a_worker_names_the_line(tmp_path, texts, monkeypatch):
    path = write_jsonl(tmp_path / "a.jsonl", [*texts[:1150], 5, *texts[1150:]])
    monkeypatch.setattr(workers, "count_cores", lambda: 4)
    monkeypatch.setattr(workers, "MIN_TOKENS_PER_WORKER", 1)
    with pytest.raises(UserError, match=r"a.jsonl, line 1151: 'text' has type int"):
        prepare_corpus(f"data.source={path}", "data.sample_bytes=20000")


def test_sources_mix_by_weight_and_lose_nothing(tmp_path, texts, caplog):
    write_jsonl(tmp_path / "my papers" / "a.jsonl", texts[:1000])
    (tmp_path / "notes.csv").write_text("text\n" + "".join(f'"{text}"\n' for text in convert_to_cyrillic(texts[1000:])))
    source = f"data.source=[{tmp_path / 'my papers'}/, {tmp_path / 'notes.csv'}]"
    assert sum(prepare_corpus(source).shards[-1]["documents"].values()) == 1500
    partial = prepare_corpus(source, "data.weights=[3,7]", "data.tokens=20ktok")
    corpus = prepare_corpus(source, "data.weights=[0.3,0.7]")
    assert corpus.directory == partial.directory and 20_000 <= partial.tokens < 30_000
    assert list({s["source"]: sum(s["documents"].values()) for s in corpus.shards}.values()) == [1000, 500]
    assert corpus.tokens_per_pass == pytest.approx(corpus.source_tokens[1] / 0.7)
    sampler = CurriculumSampler(corpus, 0)
    tokenizer = AutoTokenizer.from_pretrained(corpus.tokenizer_directory)
    batch = sampler.read_sequences(sampler.sample_batch_indices(sampler.get_initial_cursors(), 100, 0, 1), slice(None))
    for sequences in batch, corpus.load_validation_sequences():
        assert np.mean([text.isascii() for text in tokenizer.batch_decode(sequences)]) == pytest.approx(0.3, abs=0.03)
    with pytest.raises(UserError, match=r"data.weights has 1 value\(s\) for 2 source"):
        prepare_corpus(source, "data.weights=[1]")


def test_line_file_gives_the_shards_of_format_version_1(tmp_path, texts, monkeypatch):
    monkeypatch.setattr(packing, "MIN_SHARD_TOKENS", 2**17)
    for part in range(3):
        (tmp_path / f"{part}.txt").write_text("\n".join(texts[part::3]))
    assert prepare_corpus(f"data.source={tmp_path}/*.txt").fingerprint == "45220a2231cd36b8"
