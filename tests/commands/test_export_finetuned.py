import json
import re
from random import Random

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import ModelCard

from cramming_sas import UserError, export, finetune, load_settings, predict
from cramming_sas.demo.generator import generate_sentence
from cramming_sas.deployment.onnx_model import OnnxModel
from cramming_sas.deployment.tracing import GraphSignature, SingleOutputModel, trace_model, verify_graph
from tests.helpers import make_small_bert_config, perturb_weights, read_json, write_jsonl

LABELS = ["sea | <b>", "farm", "stage"]
TEXTS = [" ".join([generate_sentence(Random(index), index % 3, 0)] * (1 + index % 4)) for index in range(12)]


@pytest.fixture(scope="module")
def kept_model(finished_run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("classifier")
    random = Random(0)
    rows = [{"text": generate_sentence(random, index % 3, 0), "label": LABELS[index % 3]} for index in range(200)]
    (directory / "topics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    arguments = ["glue.seeds=[0]", "glue.lr=1e-2", "glue.epochs=3", "glue.keep=true", "compile=false"]
    train_file = f"task.train_file={directory / 'topics.jsonl'}"
    finetune(load_settings(f"checkpoint={finished_run}", train_file, f"out={directory / 'out'}", *arguments))
    return directory / "out/glue/topics/seed0"


@pytest.fixture(scope="module")
def onnx():
    pytest.importorskip("onnxruntime")
    return pytest.importorskip("onnx")


@pytest.fixture(scope="module")
def int8_model(onnx, kept_model, tmp_path_factory):
    return export_to(tmp_path_factory.mktemp("int8") / "model", kept_model, "format=onnx", "quantize=int8")


def export_to(out, checkpoint, *arguments):
    return export(load_settings(f"checkpoint={checkpoint}", f"out={out}", *arguments))


def predict_rows(checkpoint, directory, texts=TEXTS):
    input_file = write_jsonl(directory / "new.jsonl", texts)
    path = predict(load_settings(f"checkpoint={checkpoint}", f"input_file={input_file}", "precision=fp32"))
    return [json.loads(line) for line in path.read_text().splitlines()]


def run_card_code(directory):
    variables = {}
    code = re.search(r"```python\n(.*?)```", (directory / "README.md").read_text(), re.DOTALL)[1]
    exec(code.replace("DIRECTORY_OR_HUB_NAME", str(directory)), variables)
    return variables


def test_card_states_task_labels_and_scores_and_pushed_model_predicts(kept_model, tmp_path, hub):
    hub.upload_root = tmp_path / "hub"
    hub.upload_root.mkdir()
    out = export_to(tmp_path / "out", kept_model, "push=generated/topics")
    card = ModelCard.load(out / "README.md")
    accuracy = read_json(kept_model.with_suffix(".json"))["metrics"]["validation"]["accuracy"]
    assert card.data.pipeline_tag == "text-classification" and "# topics," in card.text
    assert r"| farm, sea \| \<b\>, stage |" in card.text and "| glue.lr | 0.01 |" in card.text
    assert f"| validation | accuracy | {100 * accuracy:.1f} |" in card.text and "| Budget | 8000tok |" in card.text
    expected = predict_rows(kept_model, tmp_path / "kept")
    assert predict_rows("generated/topics", tmp_path / "pushed") == expected
    assert run_card_code(out)["model"](TEXTS[0])[0]["label"] == expected[0]["prediction"]


def test_int8_model_agrees_and_has_no_local_path(int8_model, kept_model, onnx, tmp_path):
    expected = predict_rows(kept_model, tmp_path / "kept")
    actual = predict_rows(int8_model, tmp_path / "int8")
    assert actual == [row | {"probability": pytest.approx(row["probability"], abs=0.02)} for row in expected]
    assert re.search(r"at 100.00% \(equal labels\), on \d+ validation examples", (int8_model / "README.md").read_text())
    assert onnx.TensorProto.INT8 in {each.data_type for each in onnx.load(int8_model / "model.onnx").graph.initializer}
    for path in int8_model.iterdir():
        assert str(tmp_path.parent).encode() not in path.read_bytes() and b"site-packages" not in path.read_bytes()


def test_int8_prediction_does_not_depend_on_its_batch(int8_model, tmp_path):
    (alone,) = predict_rows(int8_model, tmp_path / "alone", TEXTS[:1])
    assert alone == pytest.approx(predict_rows(int8_model, tmp_path / "batch")[0], abs=2e-6)


def test_card_runs_the_graph_and_export_is_repeatable(int8_model, kept_model, monkeypatch, tmp_path):
    monkeypatch.chdir(int8_model)
    assert run_card_code(int8_model)["logits"].shape == (1, 3)
    assert export_to(int8_model, kept_model, "format=onnx", "quantize=int8") == int8_model
    with pytest.raises(UserError, match="nothing is overwritten"):
        export_to(int8_model, kept_model, "format=onnx")
    with pytest.raises(UserError, match="is an ONNX graph"):
        export_to(tmp_path / "again", int8_model)
    with pytest.raises(UserError, match="requires format=onnx"):
        export_to(tmp_path / "safetensors", kept_model, "quantize=int8")


def test_another_encoder_exports_int8_embeddings(onnx, tokenizer, tmp_path):
    """BERT has biases, which onnxruntime fuses with the quantized product."""
    perturb_weights(transformers.BertModel(make_small_bert_config(tokenizer))).save_pretrained(tmp_path / "bert")
    tokenizer.save_pretrained(tmp_path / "bert")
    input_file = write_jsonl(tmp_path / "sample.jsonl", TEXTS)
    original = export_to(tmp_path / "original", tmp_path / "bert", "task.type=embedding")
    graph = export_to(tmp_path / "graph", original, "format=onnx", "quantize=int8", f"input_file={input_file}")
    expected, actual = (
        [row["embedding"] for row in predict_rows(m, tmp_path / "rows" / m.name)] for m in (original, graph)
    )
    np.testing.assert_allclose(actual, expected, atol=0.06)
    assert "(mean cosine), on 12 rows" in (graph / "README.md").read_text()


def test_graph_predicts_embeddings_from_the_hub(onnx, finished_run, tmp_path, hub):
    original = export_to(tmp_path / "original", finished_run, "task.type=embedding")
    export_to(tmp_path / "graph", original, "format=onnx")
    hub.repositories["generated/graph"] = tmp_path / "graph"
    actual = [row["embedding"] for row in predict_rows("generated/graph", tmp_path / "actual")]
    expected = [row["embedding"] for row in predict_rows(original, tmp_path / "expected")]
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_run_without_a_head_exports_its_token_states(onnx, finished_run, tmp_path, monkeypatch):
    monkeypatch.chdir(export_to(tmp_path / "graph", finished_run, "format=onnx", "quantize=int8"))
    assert run_card_code(tmp_path / "graph")["last_hidden_state"].shape[::2] == (1, 32)
    assert "(mean cosine), on 256 random texts" in (tmp_path / "graph/README.md").read_text()


def test_graph_that_fits_only_the_traced_shape_is_rejected(onnx, tmp_path):
    def compute_outputs(model, inputs):
        states = model(inputs["input_ids"]) * inputs["attention_mask"][..., None]
        return states if states.shape[1] < 20 else -states

    model = SingleOutputModel(torch.nn.Embedding(10, 4), compute_outputs)
    signature = GraphSignature(["input_ids", "attention_mask"], "states", 10, 32)
    onnx.save(trace_model(model, signature), tmp_path / "model.onnx")
    with pytest.raises(UserError, match=r"differs from the model for 2 sequence\(s\) of 32 tokens"):
        verify_graph(OnnxModel(tmp_path / "model.onnx", None), model, signature)


@pytest.mark.parametrize(
    ("labels", "column"), [([["sea"], ["sea", "farm"], []], "probabilities"), ([0.5, 12.25, 30.1], "prediction")]
)
def test_graph_predicts_multi_label_and_regression(labels, column, onnx, finished_run, tmp_path):
    rows = [{"text": generate_sentence(Random(index), index % 3, 0), "label": labels[index % 3]} for index in range(30)]
    (tmp_path / "task.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    task = (
        f"task.train_file={tmp_path / 'task.jsonl'}",
        f"task.type={'regression' if column == 'prediction' else 'auto'}",
    )
    arguments = "glue.seeds=[0]", "glue.epochs=1", "glue.keep=true", "compile=false"
    finetune(load_settings(f"checkpoint={finished_run}", f"out={tmp_path / 'out'}", *task, *arguments))
    model = tmp_path / "out/glue/task/seed0"
    graph = export_to(tmp_path / "graph", model, "format=onnx")
    expected = [pytest.approx(row[column], abs=1e-3) for row in predict_rows(model, tmp_path / "torch")]
    assert [row[column] for row in predict_rows(graph, tmp_path / "onnx")] == expected
