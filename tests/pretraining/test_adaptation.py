"""`pretrain init=` with third-party masked LMs, which are generated here with random weights."""

import json

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForMaskedLM, AutoTokenizer, PreTrainedTokenizerFast

from cramming_sas import Interrupted, UserError, export, finetune, load_settings, pretrain, table
from cramming_sas.pretraining import third_party
from cramming_sas.pretraining.masking import mask_tokens
from cramming_sas.pretraining.models import validate_model
from cramming_sas.pretraining.train_module import TrainModule
from cramming_sas.pretraining.trainer import Trainer
from cramming_sas.runtime.setup import build_runtime
from tests.helpers import read_weights

SPECIAL_TOKENS = {"cls_token": "<s>", "pad_token": "<pad>", "sep_token": "</s>", "mask_token": "<mask>"}
SHAPE = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 34}
TOKEN_IDS = {"bos_token_id": 0, "cls_token_id": 0, "pad_token_id": 1, "eos_token_id": 2, "sep_token_id": 2}


@pytest.fixture
def save_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=[*SPECIAL_TOKENS.values()], initial_alphabet=alphabet)
    tokenizer.train_from_iterator(["the goat and the river"], trainer)
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=False)

    def save(model_type, auto_class=AutoModelForMaskedLM, **changes):
        fields = SHAPE | TOKEN_IDS | {"vocab_size": 288, "intermediate_size": 32, "initializer_range": 0.3} | changes
        torch.manual_seed(0)
        auto_class.from_config(AutoConfig.for_model(model_type, **fields)).save_pretrained("original")
        PreTrainedTokenizerFast(tokenizer_object=tokenizer, **SPECIAL_TOKENS).save_pretrained("original")

    return save


@pytest.fixture
def arguments(small_run_arguments):
    kept = "data.source", "glue.source", "compile", "precision"
    return *(each for each in small_run_arguments if each.startswith(kept)), "init=original", "train.batch_size=32"


@pytest.mark.parametrize("model_type", ["bert", "distilbert", "roberta", "modernbert", "albert", "electra", "bart"])
def test_loss_is_the_models_own_with_its_special_tokens(save_model, arguments, model_type):
    save_model(model_type)
    settings = load_settings(*arguments, "micro_batch=3")
    assert (settings.block, settings.model.width, settings.data.row_length) == (model_type, 16, 32)
    model = third_party.load_model("original", "init", False).train()
    module = TrainModule(model, 3, settings, build_runtime(settings))
    sequences = module.draw_random_sequences(3).clip(4)
    module.accumulate_batch(sequences)
    assert module.objective.has_sparse_head

    tokens = torch.from_numpy(sequences[:, : 30 if model_type == "roberta" else 32])  # its limit is 32 tokens
    batch = mask_tokens(tokens, 0, *module.masking)
    input_ids = torch.nn.functional.pad(torch.nn.functional.pad(batch.input_ids, (1, 0), value=0), (0, 1), value=2)
    reference = AutoModelForMaskedLM.from_pretrained("original")
    logits = reference(input_ids).logits.take_along_dim(batch.output_positions[..., None] + 1, dim=1)
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch.targets.flatten()).backward()
    for (name, actual), expected in zip(model.named_parameters(), reference.parameters(), strict=True):
        expected_gradient = torch.zeros_like(expected) if expected.grad is None else expected.grad
        torch.testing.assert_close(actual.grad, expected_gradient, atol=1e-5, rtol=1e-3, msg=name)


def test_run_resumes_and_gives_the_original_class_to_every_command(save_model, arguments, tmp_path, monkeypatch):
    save_model("roberta")
    run_arguments = *arguments, "budget=6ktok", "train.lr=3e-3"
    untrained = pretrain(load_settings(*arguments, "budget=0tok", "out=untrained"))
    assert pretrain(load_settings(*run_arguments, "out=whole"))["val_loss"] < untrained["val_loss"] - 0.1

    train_step = Trainer.train_step
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(
            Trainer, "train_step", lambda self, *args: train_step(self, *args) if self.state.step < 3 else None
        )
        pretrain(load_settings(*run_arguments, "out=run"))
    export(load_settings("checkpoint=run", "out=partial"))
    pretrain(load_settings("config=run/config.yaml"))
    torch.testing.assert_close(read_weights(tmp_path / "run"), read_weights(tmp_path / "whole"), atol=0, rtol=0)

    text = "The goat <mask> é"
    for directory in "run/model", "partial":
        model, loading_info = AutoModelForMaskedLM.from_pretrained(directory, output_loading_info=True)
        assert type(model) is transformers.RobertaForMaskedLM and not any(loading_info.values())
        assert model.config.hidden_dropout_prob == 0.1
        assert AutoTokenizer.from_pretrained(directory)(text) == AutoTokenizer.from_pretrained("original")(text)
    glue_arguments = "glue.tasks=rte", "glue.seeds=0", "glue.epochs=1", "glue.max_length=32"
    finetune(load_settings(*arguments[:-2], "checkpoint=run", *glue_arguments))
    (row,) = json.loads(table(["run"], "json"))
    assert "original" in row["model"] and row["rte"] > 0 and row["parameters"] == model.num_parameters()
    assert load_settings("init=run").model == load_settings("init=original").model


def test_default_rate_suits_a_trained_model_in_every_recipe(save_model):
    save_model("bert")
    for settings in load_settings("init=original"), load_settings("init=original", "size=tiny", "recipe=fast"):
        assert (settings.train.lr, settings.train.muon_factor, settings.model.neighbours) == (1e-4, 0, 0)


@pytest.mark.parametrize(
    ("model_type", "changes", "argument", "message"),
    [
        ("gpt2", {}, "seed=0", "is a gpt2 model, not a masked LM"),
        ("bert", {}, "seed=0", r"lacks \d weight\(s\) of BertForMaskedLM"),
        ("bert", {"vocab_size": 200}, "seed=0", "but embeddings for 200"),
        ("bert", {}, "model.layers=3", "Remove model.layers=3"),
        ("bert", {}, "data.tokenizer=other", "Remove data.tokenizer=other"),
        ("bert", {}, "recipe=fast_rtd", "train.detection_weight must be 0"),
        ("roberta", {}, "data.row_length=33", "Set data.row_length=32 or less"),
    ],
)
def test_invalid_adaptation_names_its_cause(save_model, arguments, model_type, changes, argument, message):
    save_model(model_type, transformers.AutoModel, **changes)
    with pytest.raises(UserError, match=message):
        validate_model(load_settings(*arguments, argument), is_new_run=True)
