"""Saved models in third-party libraries."""

import json
import subprocess
import sys
from random import Random

import pytest
import torch
import transformers
from transformers import AutoModel, AutoModelForMaskedLM, AutoModelForSequenceClassification

from cramming_sas.demo.generator import generate_example

TEXTS = ["the cheerful goat guards a barn.", "a gloomy whale"]
AUTO_CLASSES = ["", "ForMaskedLM", "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering"]
AUTO_CLASSES += ["ForMultipleChoice"]
LOAD_EACH = f"""
import json, sys, torch, transformers
directory, copy, options = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
inputs = transformers.AutoTokenizer.from_pretrained(directory, **options)("a gloomy whale", return_tensors="pt")
transformers.AutoModel.from_pretrained(directory, **options).save_pretrained(copy)
found = []
for name in {AUTO_CLASSES}:
    model = getattr(transformers, "AutoModel" + name).from_pretrained(copy, **options)
    head_inputs = {{key: value[:, None] for key, value in inputs.items()}} if "Choice" in name else inputs
    assert model(**head_inputs)[0].isfinite().all()
    found.append([type(model).__module__.split(".")[0], model.base_model(**inputs)[0][0, -1].tolist()])
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def model_directory(finished_run):
    return str(finished_run / "model")


@pytest.mark.parametrize(
    ("preamble", "options", "package"),
    [
        ("import cramming_sas", {}, "cramming_sas"),
        ("import sys; sys.modules['cramming_sas'] = None", {"trust_remote_code": True}, "transformers_modules"),
    ],
    ids=["installed", "not installed"],
)
def test_every_auto_class_loads_it_and_a_resaved_copy(model_directory, tokenizer, tmp_path, preamble, options, package):
    command = [sys.executable, "-c", preamble + LOAD_EACH, model_directory, tmp_path / "copy", json.dumps(options)]
    result = subprocess.run(
        command, capture_output=True, text=True, cwd=tmp_path, stdin=subprocess.DEVNULL, check=False
    )
    assert result.returncode == 0, result.stderr
    expected = AutoModel.from_pretrained(model_directory)(**tokenizer(TEXTS[1], return_tensors="pt"))[0][0, -1].tolist()
    assert json.loads(result.stdout) == [[package, pytest.approx(expected, abs=1e-5)]] * len(AUTO_CLASSES)


def test_fill_mask_pipeline(model_directory, tokenizer):
    inputs = tokenizer("the [MASK] goat", return_tensors="pt")
    expected = AutoModelForMaskedLM.from_pretrained(model_directory)(**inputs).logits[0, 2].softmax(-1).max(-1)
    best = transformers.pipeline("fill-mask", model_directory, device="cpu")("the [MASK] goat")[0]
    assert (best["token"], best["score"]) == pytest.approx((expected.indices.item(), expected.values.item()))


def train_with_trainer(model, tokenizer, out, **changes):
    """Train on the generated sentiment task."""
    random = Random(0)
    examples = [
        tokenizer(text) | {"label": int(label)}
        for text, label in (generate_example(random, "sst2") for _ in range(400))
    ]
    options = {"per_device_train_batch_size": 16, "learning_rate": 3e-3, "save_strategy": "no", "use_cpu": True}
    arguments = transformers.TrainingArguments(out, disable_tqdm=True, report_to=[], **options | changes)
    trainer = transformers.Trainer(model, arguments, train_dataset=examples, processing_class=tokenizer)
    trainer.train()
    output = trainer.predict(examples)
    return trainer, (output.predictions.argmax(1) == output.label_ids).mean()


def load_classifier(model_directory):
    torch.manual_seed(0)
    return AutoModelForSequenceClassification.from_pretrained(model_directory, id2label={0: "gloomy", 1: "cheerful"})


def test_trainer_then_text_classification_pipeline(model_directory, tokenizer, tmp_path):
    trainer, accuracy = train_with_trainer(load_classifier(model_directory), tokenizer, tmp_path)
    trainer.save_model()
    texts = ["the cheerful goat guards a gentle barn.", "the gloomy whale crosses a bitter reef."]
    answers = transformers.pipeline("text-classification", str(tmp_path))(texts, batch_size=2)
    assert accuracy > 0.9 and [answer["label"] for answer in answers] == ["cheerful", "gloomy"]


def test_trainer_averages_over_accumulated_batches(model_directory, tokenizer, tmp_path):
    full_batch = load_classifier(model_directory)
    accumulated = load_classifier(model_directory)
    plain = {"max_steps": 1, "optim": "sgd", "max_grad_norm": 0, "learning_rate": 1.0}
    train_with_trainer(full_batch, tokenizer, tmp_path, **plain)
    train_with_trainer(
        accumulated, tokenizer, tmp_path, **plain, per_device_train_batch_size=8, gradient_accumulation_steps=2
    )
    torch.testing.assert_close(accumulated.state_dict(), full_batch.state_dict())


def test_lora_learns_and_its_adapter_reloads(model_directory, tokenizer, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["query", "key", "up", "gate", "down"])
    model = peft.get_peft_model(load_classifier(model_directory), config)
    _, accuracy = train_with_trainer(model, tokenizer, tmp_path, num_train_epochs=6, learning_rate=1e-2)
    model.save_pretrained(tmp_path)
    torch.manual_seed(1)
    loaded = peft.PeftModel.from_pretrained(
        AutoModelForSequenceClassification.from_pretrained(model_directory), tmp_path
    )
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt")
    assert accuracy > 0.9
    torch.testing.assert_close(
        loaded.merge_and_unload()(**inputs).logits, model.eval()(**inputs).logits, atol=1e-4, rtol=0
    )


def test_sentence_transformers(model_directory, tokenizer, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    library.SentenceTransformer(model_directory, device="cpu").save(str(tmp_path), create_model_card=False)
    embeddings = library.SentenceTransformer(str(tmp_path), device="cpu").encode(TEXTS, convert_to_tensor=True)
    model = AutoModel.from_pretrained(model_directory)
    expected = [model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0) for text in TEXTS]
    torch.testing.assert_close(embeddings, torch.stack(expected))


@pytest.mark.parametrize("dynamo", [True, False], ids=["dynamo", "torchscript"])
@pytest.mark.parametrize("auto", [AutoModel, AutoModelForSequenceClassification])
def test_onnx_export_matches_on_other_shapes(model_directory, tokenizer, tmp_path, auto, dynamo):
    runtime = pytest.importorskip("onnxruntime")
    runtime.disable_telemetry_events()
    model = auto.from_pretrained(model_directory)
    inputs = dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))
    shapes = {name: {0: "rows", 1: "length"} for name in inputs}
    options = {"dynamic_shapes": shapes} if dynamo else {"dynamic_axes": shapes, "input_names": list(inputs)}
    torch.onnx.export(model, (), tmp_path / "model.onnx", kwargs=inputs, dynamo=dynamo, **options)
    other = tokenizer([*TEXTS, "hen " * 40], padding=True, return_tensors="pt")
    session = runtime.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    exported = session.run(None, {name: values.numpy() for name, values in other.items()})[0]
    torch.testing.assert_close(torch.from_numpy(exported), model(**other)[0], atol=1e-4, rtol=0)
