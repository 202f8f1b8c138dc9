import json
from random import Random

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from cramming_sas import UserError, evaluate, finetune, load_settings, predict, pretrain, table
from cramming_sas.config.finetuning_schema import TaskSettings
from cramming_sas.finetuning.sources import TaskSource
from cramming_sas.finetuning.task_types import select_task_type
from cramming_sas.finetuning.tokenization import TaskTokenizer
from cramming_sas.finetuning.windows import tokenize_in_windows
from cramming_sas.tasks.spans import Span, decode_spans, encode_span
from cramming_sas.tasks.task import Examples
from tests.helpers import make_small_bert_config, perturb_weights, read_json

TEXT = "Ann met Bo Li in Oslo"
WORDS = TEXT.split()
SPANS = [[0, 3, "PER"], [8, 13, "PER"], [17, 21, "LOC"]]
TAGS = ["B-PER", "O", "B-PER", "I-PER", "O", "B-LOC"]
STUDIO_SPANS = [{"start": start, "end": end, "text": TEXT[start:end], "labels": [label]} for start, end, label in SPANS]


def format_conll(tags, template="{word} {tag}"):
    pairs = enumerate(zip(WORDS, tags, strict=True), start=1)
    return "".join(template.format(number=number, word=word, tag=tag) + "\n" for number, (word, tag) in pairs)


def read_task(tmp_path, name, content, **values):
    (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
    source = TaskSource(TaskSettings(train_file=str(tmp_path / name), **values))
    return select_task_type(source).read_task(source)


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


SAVED_AS = {
    "iob2.conll": format_conll(TAGS),
    "iob1.conll": "-DOCSTART- -X- O\n\n" + format_conll([t.replace("B-", "I-") for t in TAGS], "{word} NN {tag}"),
    "iobes.conll": format_conll(["S-PER", "O", "B-PER", "E-PER", "O", "S-LOC"]),
    "io.conll": format_conll([tag[-3:] for tag in TAGS]),
    "numbered.iob2": f"# text = {TEXT}\n" + format_conll(TAGS, "{number}\t{word}\t{tag}\t-"),
    "tokens.jsonl": {"text": TEXT, "tokens": WORDS, "ner_tags": TAGS},
    "printed.csv": f'tokens,tags\n"{WORDS}","{TAGS}"\n',
    "doccano.jsonl": {"text": TEXT, "label": [[7, 14, "PER"], SPANS[2], SPANS[0]]},
    "relations.jsonl": {
        "text": TEXT,
        "entities": [{"start_offset": s, "end_offset": e, "label": n} for s, e, n in SPANS],
    },
    "studio-min.json": [{"text": TEXT, "label": STUDIO_SPANS}],
    "studio.json": [
        {"data": {"text": TEXT}, "annotations": [{"result": [{"type": "labels", "value": v} for v in STUDIO_SPANS]}]},
        {"data": {"text": "Not annotated yet"}, "annotations": []},
    ],
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_formats_give_the_same_spans(tmp_path, name):
    task, splits = read_task(tmp_path, name, SAVED_AS[name])
    assert task.labels == ("O", "B-LOC", "I-LOC", "B-PER", "I-PER")
    assert splits["train"].texts == [(TEXT,)] and list(map(list, splits["train"].labels[0].spans)) == SPANS


def test_integer_tags_index_task_labels(tmp_path):
    names = ["O", "B-PER", "I-PER", "B-LOC"]
    _, splits = read_task(tmp_path, "t.jsonl", {"tokens": WORDS, "tags": list(map(names.index, TAGS))}, labels=names)
    assert list(map(list, splits["train"].labels[0].spans)) == SPANS


def test_tags_without_o_label_each_word(tmp_path):
    task, splits = read_task(tmp_path, "t.conll", format_conll(["N", "V", "N", "N", "P", "N"]))
    assert task.labels == ("N", "P", "V") and len(splits["train"].labels[0].spans) == 6


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"tokens": WORDS, "tags": TAGS[1:]}, r"5 tag\(s\) for 6 word"),
        ({"tokens": WORDS, "tags": [0] * 6}, "is a number. Set task.labels"),
        ({"tokens": WORDS, "tags": ["BPER", *TAGS[1:]]}, "'BPER' is neither O nor"),
        ({"text": TEXT, "label": [[0, 7, "A"], [4, 9, "B"]]}, "overlap"),
        ({"text": TEXT, "label": [[17, 22, "A"]]}, "covers no word of the text of 21"),
        ({"text": TEXT, "label": [[0, "A"]]}, "is not a span"),
        ({"text": "🙂 Ann met", "label": [{"start": 3, "end": 6, "text": "Ann", "labels": ["A"]}]}, "covers 'nn '"),
    ],
)
def test_errors_name_the_line_and_the_cause(tmp_path, row, message):
    with pytest.raises(UserError, match=f"t.jsonl, line 2: .*{message}"):
        read_task(tmp_path, "t.jsonl", "\n" + json.dumps(row))


def test_table_with_a_word_in_each_row_is_rejected(tmp_path):
    with pytest.raises(UserError, match=r"task\.format=conll"):
        read_task(tmp_path, "t.csv", "tokens,tags\n" + format_conll(TAGS, "{word},{tag}"), type="token_classification")


@given(st.lists(st.tuples(st.sampled_from("OAB"), st.integers(1, 4))), st.sampled_from(["BI", "BIES", "BILU"]))
def test_encoded_spans_decode_to_themselves(runs, prefixes):
    known_tags = {f"{prefix}-{label}" for prefix in prefixes for label in "AB"}
    tags = []
    spans = []
    for label, length in runs:
        spans += [] if label == "O" else [Span(len(tags), len(tags) + length, label)]
        tags += encode_span(label, length, known_tags)
    assert decode_spans(tags) == spans


@given(st.lists(st.lists(st.sampled_from(["Goat", "heN", "goathen", "é", "!", "\r\n", " "]), max_size=60), min_size=1))
def test_windows_read_each_word_at_its_first_token(tokenizer, word_lists):
    texts = [" ".join(words) for words in word_lists]
    split = tokenize_in_windows(Examples([(text,) for text in texts], texts), TaskTokenizer(tokenizer, 10))
    assert split.sequences.lengths.max() <= 10
    for text, words in zip(texts, split.list_word_slices(), strict=True):
        assert [text[start:end] for start, end in split.word_offsets[words]] == text.split()
        expected = [tokenizer.encode(word, add_special_tokens=False)[0] for word in text.split()]
        assert split.sequences.inputs["input_ids"][split.word_rows[words]].tolist() == expected


@pytest.mark.parametrize("vocabulary", ["wordpiece", "bpe"])
def test_trained_tagger_reads_long_texts_and_lists_of_words(small_run_arguments, vocabulary, tmp_path):
    vocabulary_arguments = f"data.vocabulary={vocabulary}", "data.lowercase=true"
    run = tmp_path / "run"
    pretrain(load_settings(*small_run_arguments, *vocabulary_arguments, f"out={run}"))
    random = Random(0)
    tags = {"goat": "B-ANIMAL", "hen": "B-BIRD"}
    sentences = [random.choices(["the", "a", "weary", "goat", "hen"], k=random.randint(6, 30)) for _ in range(120)]
    lines = ("".join(f"{word} {tags.get(word, 'O')}\n" for word in words) for words in sentences)
    (tmp_path / "pets.conll").write_text("\n".join(lines))
    arguments = "glue.seeds=[0]", "glue.keep=true", "glue.lr=1e-2", "glue.batch_size=8", "task.max_length=16"
    task = f"task.train_file={tmp_path / 'pets.conll'}"
    out = finetune(load_settings(f"checkpoint={run}", task, "compile=false", *arguments))
    assert json.loads(table(out, "json"))[0]["pets"] == 100
    model = f"checkpoint={out / 'glue/pets/seed0'}"

    text = "  The\u00a0GOAT\r\n" + "a weary " * 200 + "Hen "
    (tmp_path / "text.jsonl").write_text(json.dumps({"text": text}))
    (row,) = read_jsonl(predict(load_settings(model, f"input_file={tmp_path / 'text.jsonl'}")))
    entities = [(each["label"], each["text"], text[each["start"] : each["end"]]) for each in row["entities"]]
    assert entities == [("ANIMAL", "GOAT", "GOAT"), ("BIRD", "Hen", "Hen")]
    (tmp_path / "words.jsonl").write_text(json.dumps({"tokens": ["the", "\u200b", "a", "goat"] * 20}))
    (row,) = read_jsonl(predict(load_settings(model, f"input_file={tmp_path / 'words.jsonl'}")))
    assert row["prediction"][2::4] == ["O"] * 20 and row["prediction"][3::4] == ["B-ANIMAL"] * 20

    scored = evaluate(load_settings(model, task.replace("train", "validation", 1), f"out={tmp_path / 'scored'}"))
    assert read_json(scored / "glue/pets/seed0.json")["metrics"]["validation"]["span_f1"] > 0.99


def test_third_party_tagger_matches_the_pipeline(tokenizer, texts, tmp_path):
    torch.manual_seed(0)
    config = make_small_bert_config(tokenizer, id2label=dict(enumerate(["B-A", "O", "I-A", "B-B", "I-B"])))
    for part in perturb_weights(transformers.BertForTokenClassification(config)), tokenizer:
        part.save_pretrained(tmp_path / "tagger")
    inputs = [" ".join(text.split()[:5]) + " Goathen, hen" for text in texts[:12]]
    (tmp_path / "new.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in inputs))
    arguments = f"checkpoint={tmp_path / 'tagger'}", f"input_file={tmp_path / 'new.jsonl'}", "precision=fp32"
    actual = [entity for row in read_jsonl(predict(load_settings(*arguments))) for entity in row["entities"]]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "tagger", model_max_length=512)
    tagger = transformers.pipeline("ner", str(tmp_path / "tagger"), tokenizer=tokenizer, device="cpu")
    expected = [entity for row in tagger(inputs, aggregation_strategy="first") for entity in row]
    assert len(expected) > 12
    assert [(e["label"], e["start"], e["end"], pytest.approx(e["probability"], abs=1e-4)) for e in actual] == [
        (e["entity_group"], e["start"], e["end"], e["score"]) for e in expected
    ]
