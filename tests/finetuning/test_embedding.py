import csv
import json
import shutil
from random import Random

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import ndcg_score

from cramming_sas import UserError, evaluate, finetune, load_settings, predict, table
from cramming_sas.finetuning.distinct_texts import batch_without_duplicates
from cramming_sas.finetuning.nearest_neighbors import find_nearest_documents
from cramming_sas.model import SasConfig, SasModel
from cramming_sas.tasks.retrieval import compute_retrieval_metrics, read_beir_split
from tests.helpers import make_small_bert_config, perturb_weights, read_json, write_jsonl

TEXTS = ["the cheerful goat guards a barn.", "a gloomy whale", "the hen " * 40]


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_rows(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def write_beir_directory(directory, pairs):
    (directory / "qrels").mkdir(parents=True)
    documents = [{"_id": f"d{index}", "title": "", "text": text} for index, (_, text) in enumerate(pairs)]
    write_records(directory / "corpus.jsonl", documents)
    write_records(directory / "queries.jsonl", [{"_id": index, "text": text} for index, (text, _) in enumerate(pairs)])
    lines = [f"{index}\td{index}\t1\n" for index in range(len(pairs))]
    (directory / "qrels/test.tsv").write_text("".join(["query-id\tcorpus-id\tscore\n", *lines]))
    return directory


@pytest.fixture(scope="module")
def pairs(tokenizer):
    """A query's words each map to another word in its document, so an untrained model cannot match them."""
    words = sorted(word for word in tokenizer.get_vocab() if word.isalpha() and len(word) > 3)[:40]
    random = Random(0)
    samples = [random.sample(range(20), 3) for _ in range(460)]
    return [tuple(" ".join(words[index + offset] for index in sample) for offset in (0, 20)) for sample in samples]


@pytest.fixture(scope="module")
def beir_directory(pairs, tmp_path_factory):
    return write_beir_directory(tmp_path_factory.mktemp("beir") / "search", pairs[:60])


@pytest.fixture(scope="module")
def kept_model(finished_run, pairs, beir_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("embedding")
    train_file = write_rows(directory / "pairs.csv", [["Query", "Positive"], *pairs[55:]])
    arguments = f"task.train_file={train_file} task.validation_file={beir_directory} task.max_length=24"
    run_finetune(finished_run, directory / "out", f"{arguments} glue.epochs=6 glue.lr=1e-2 glue.keep=true")
    return directory / "out/glue/pairs/seed0"


@pytest.fixture
def sentence_transformers():
    return pytest.importorskip("sentence_transformers")


@pytest.fixture
def bert_directory(tokenizer, tmp_path):
    perturb_weights(transformers.BertModel(make_small_bert_config(tokenizer))).save_pretrained(tmp_path / "bert")
    tokenizer.save_pretrained(tmp_path / "bert")
    return tmp_path / "bert"


def run_finetune(checkpoint, out, arguments):
    common = "task.type=embedding glue.seeds=[0] compile=false precision=fp32"
    return finetune(load_settings(f"checkpoint={checkpoint}", f"out={out}", *common.split(), *arguments.split()))


def run_evaluate(checkpoint, out, validation_file):
    arguments = "task.type=embedding", "task.name=scored", f"task.validation_file={validation_file}", "precision=fp32"
    evaluate(load_settings(f"checkpoint={checkpoint}", f"out={out}", *arguments))
    return read_json(out / "glue/scored/seed0.json")


def predict_vectors(checkpoint, directory, *arguments):
    input_file = write_jsonl(directory / "new.jsonl", TEXTS)
    path = predict(load_settings(f"checkpoint={checkpoint}", f"input_file={input_file}", "precision=fp32", *arguments))
    return np.array([json.loads(line)["embedding"] for line in path.read_text().splitlines()])


def test_training_learns_retrieval_without_validation_queries(
    kept_model, finished_run, beir_directory, pairs, tmp_path
):
    result = read_json(kept_model.with_suffix(".json"))
    score = result["metrics"]["validation"]["ndcg_at_10"]
    assert run_evaluate(finished_run, tmp_path / "before", beir_directory)["metrics"]["validation"]["ndcg_at_10"] < 0.4
    assert score > 0.8 and "pairs (ndcg_at_10)" in table(kept_model.parents[2])
    assert run_evaluate(kept_model, tmp_path / "after", beir_directory)["metrics"] == result["metrics"]
    queries = {query for query, _ in pairs[:60]}
    assert result["data"]["rows"]["train"] == sum(query not in queries for query, _ in pairs[55:])


def test_kept_model_gives_the_same_vectors_in_sentence_transformers(kept_model, sentence_transformers, tmp_path):
    model = sentence_transformers.SentenceTransformer(str(kept_model), device="cpu")
    assert model.max_seq_length == 24
    np.testing.assert_allclose(predict_vectors(kept_model, tmp_path), model.encode(TEXTS), atol=1e-5)


@pytest.mark.parametrize("pooling", ["cls", "max", "lasttoken", "mean"])
def test_model_keeps_its_pooling_length_and_prompt(bert_directory, sentence_transformers, tmp_path, pooling):
    model = sentence_transformers.SentenceTransformer(
        str(bert_directory), prompts={"note": "a barn "}, default_prompt_name="note"
    )
    model[1].pooling_mode = pooling
    model.max_seq_length = 12
    model.save(str(tmp_path / "saved"), create_model_card=False)
    np.testing.assert_allclose(predict_vectors(tmp_path / "saved", tmp_path), model.encode(TEXTS), atol=1e-5)


def test_unsupported_module_is_rejected(kept_model, tmp_path):
    directory = shutil.copytree(kept_model, tmp_path / "model")
    (directory / "modules.json").write_text((directory / "modules.json").read_text().replace(".Normalize", ".Dense"))
    with pytest.raises(UserError, match="uses the modules Transformer, Pooling, Dense"):
        predict_vectors(directory, tmp_path)


def test_scored_pairs_match_cosines_of_sentence_transformers(kept_model, pairs, sentence_transformers, tmp_path):
    rows = [(first, pairs[index // 2][1], index % 5 + 0.5) for index, (first, _) in enumerate(pairs[:30])]
    result = run_evaluate(
        kept_model, tmp_path / "out", write_rows(tmp_path / "sts.csv", [["sentence1", "sentence2", "score"], *rows])
    )
    first, second, scores = map(list, zip(*rows, strict=True))
    model = sentence_transformers.SentenceTransformer(str(kept_model), device="cpu")
    expected = stats.spearmanr((model.encode(first) * model.encode(second)).sum(1), scores).statistic
    assert result["definition"]["metrics"][0] == "spearmanr"
    assert result["metrics"]["validation"]["spearmanr"] == pytest.approx(expected, abs=1e-3)


def test_triplets_train_another_encoder_under_the_tuned_protocol(bert_directory, pairs, tmp_path):
    rows = [(*pair, pairs[index + 100][1]) for index, pair in enumerate(pairs[:80])]
    train_file = write_rows(tmp_path / "triplets.csv", [["anchor", "positive", "negative"], *rows])
    search = "glue.protocol=tuned glue.search_lrs=[1e-9,1e-2] glue.search_epochs=[2]"
    run_finetune(bert_directory, tmp_path / "out", f"task.train_file={train_file} {search}")
    result = read_json(tmp_path / "out/glue/triplets/seed0.json")
    assert result["data"]["rows"] == {"train": 72, "validation": 8} and len(result["selection"]["trials"]) == 2
    assert [len(ranking) for ranking in result["predictions"]["validation"]] == [10] * 8


def test_backends_train_to_the_same_vectors(tokenizer, pairs, tmp_path):
    pytest.importorskip("triton")
    config = SasConfig(
        vocab_size=len(tokenizer), hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=1
    )
    perturb_weights(SasModel(config)).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    train_file = write_rows(tmp_path / "pairs.csv", [["anchor", "positive"], *pairs[:20]])
    vectors = []
    for backend in "torch", "triton":
        arguments = f"task.train_file={train_file} glue.epochs=1 glue.batch_size=6 glue.dropout=0 glue.lr=1e-2"
        run_finetune(tmp_path / "model", tmp_path / backend, f"{arguments} backend={backend} glue.keep=true")
        vectors.append(predict_vectors(tmp_path / backend / "glue/pairs/seed0", tmp_path / backend))
    np.testing.assert_allclose(*vectors, atol=2e-3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("anchor,positive\na,b\nc,\n", r"line 3: 'positive' is empty"),
        ("anchor,positive,negative\na,b,c\nd,e,e\n", r"line 3: the same text is both"),
        ("sentence1,sentence2,label\na,b,1\nc,d,0\n", r"labels its pairs, as in .*line 3"),
        ("question,answer,query,document\na,b,c,d\n", r"Set task.text_columns"),
        ("anchor,positive\n" + "".join(f"{'a ' * count}goat,barn\n" for count in range(30)), "has a negative"),
    ],
    ids=["empty", "contradictory", "labeled", "ambiguous", "one positive"],
)
def test_invalid_training_file_is_rejected(finished_run, tmp_path, content, message):
    (tmp_path / "pairs.csv").write_text(content)
    with pytest.raises(UserError, match=message):
        run_finetune(finished_run, tmp_path / "out", f"task.train_file={tmp_path / 'pairs.csv'}")


@pytest.mark.parametrize(
    ("file_name", "line", "message"),
    [
        ("qrels/test.tsv", "0\td9\t1", r"test.tsv, line 4: no document in .*corpus.jsonl has the id 'd9'"),
        ("qrels/test.tsv", "9\td0\t1", r"test.tsv, line 4: no query in .*queries.jsonl has the id '9'"),
        ("qrels/test.tsv", "0\td1\thigh", r"line 4: the score must be a number"),
        ("qrels/test.tsv", "0\td0\t2", r"line 4: an earlier line"),
        ("corpus.jsonl", '{"_id": "d0", "text": "e"}', r"corpus.jsonl, line 3: the id 'd0' is repeated"),
    ],
)
def test_invalid_beir_directory_is_rejected(tmp_path, file_name, line, message):
    directory = write_beir_directory(tmp_path / "beir", [("a", "b"), ("c", "d")])
    with (directory / file_name).open("a") as file:
        file.write(line + "\n")
    with pytest.raises(UserError, match=message):
        read_beir_split(directory, "validation")


def test_query_that_is_in_the_corpus_is_not_ranked(kept_model, pairs, tmp_path):
    directory = write_beir_directory(tmp_path / "beir", pairs[:2])
    with (directory / "corpus.jsonl").open("a") as file:
        file.write(json.dumps({"_id": "0", "text": pairs[0][0]}) + "\n")
    first, second = run_evaluate(kept_model, tmp_path / "out", directory / "qrels/test.tsv")["predictions"][
        "validation"
    ]
    assert sorted(first) == ["d0", "d1"] and sorted(second) == ["0", "d0", "d1"]


def test_table_counts_truncated_documents_apart_from_queries(kept_model, tmp_path):
    directory = write_beir_directory(tmp_path / "beir", [("goat", TEXTS[2]), ("hen", TEXTS[1])])
    run_evaluate(kept_model, tmp_path / "out", directory)
    assert "(scored 1 validation documents)" in table(tmp_path / "out")


def test_scifact_has_its_published_size(test_data_directory):
    examples = read_beir_split(test_data_directory / "data/tasks/scifact", "validation")
    assert (len(examples), examples.document_count, sum(map(len, examples.labels))) == (300, 5183, 339)


@given(st.lists(st.lists(st.integers(0, 12), min_size=3, max_size=3), min_size=1, max_size=60), st.integers(1, 8))
def test_batches_cover_each_example_once_and_share_no_text(rows, batch_size):
    batches = batch_without_duplicates(np.array(rows), np.arange(len(rows))[::-1], batch_size)
    assert sorted(np.concatenate(batches)) == list(range(len(rows)))
    for batch in batches:
        texts = [text for index in batch for text in set(rows[index])]
        assert len(batch) <= batch_size and len(texts) == len(set(texts))


@given(st.integers(2, 150), st.integers(1, 200), st.integers(0, 100))
def test_chunked_search_and_ndcg_match_the_full_score_matrix(document_count, chunk_size, seed):
    generator = np.random.default_rng(seed)
    queries, documents = (torch.from_numpy(generator.normal(size=(count, 4))) for count in (5, document_count))
    gains = generator.integers(0, 3, (5, document_count))
    gains[:, 0] = 1
    scores = queries @ documents.T
    rankings = find_nearest_documents(queries, documents.split(chunk_size), 100)
    assert torch.equal(rankings, scores.argsort(descending=True)[:, :100])
    metrics = compute_retrieval_metrics(rankings.tolist(), [{i: g for i, g in enumerate(row) if g} for row in gains])
    assert metrics["ndcg_at_10"] == pytest.approx(ndcg_score(gains, scores, k=10))


def test_recall_and_reciprocal_rank():
    metrics = compute_retrieval_metrics([list(range(100))] * 2, [{3: 1, 50: 1, 200: 1}, {10: 1}])
    assert [metrics[name] for name in ("recall_at_10", "recall_at_100", "mrr_at_10")] == pytest.approx(
        [1 / 6, 5 / 6, 1 / 8]
    )
