import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from cramming_sas import load_settings, prepare, pretrain
from cramming_sas.model import SasForCausalLM, SasForSequenceClassification
from cramming_sas.model.encoder import CACHE_FIELD
from tests.helpers import BLOCKS, make_small_config, perturb_weights, read_metrics, read_shard, write_jsonl

IDS = torch.randint(1, 50, (3, 10), generator=torch.Generator().manual_seed(0))
LEFT_PADDED = torch.arange(10) >= torch.tensor([0, 4, 9])[:, None]


def make_decoder(block="sas_p", kind=SasForCausalLM, **changes):
    config = make_small_config(block, causal=True, mlp="relu", norm="rms", pad_token_id=0, **changes)
    return perturb_weights(kind(config).double())


@pytest.mark.parametrize("block", BLOCKS)
def test_attention_is_causal(block):
    model = make_decoder(block)
    embeddings = model.get_input_embeddings()(IDS)
    (gradient,) = torch.autograd.grad(model(inputs_embeds=embeddings).logits[:, 5].sum(), embeddings)
    assert gradient[:, :6].norm(dim=-1).min() > 0 and not gradient[:, 6:].any()


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("positions", ["sinusoidal", "rotary"])
def test_generation_is_the_same_with_the_cache_without_it_and_unpadded(block, positions):
    model = make_decoder(block, positions=positions)

    def generate(ids, mask, use_cache):
        options = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
        output = model.generate(ids, attention_mask=mask.long(), use_cache=use_cache, **options)
        assert (output.get(CACHE_FIELD) is not None) == use_cache
        return output.sequences[:, -6:], torch.stack(output.logits, 1)

    cached = generate(IDS * LEFT_PADDED, LEFT_PADDED, True)
    torch.testing.assert_close(cached, generate(IDS * LEFT_PADDED, LEFT_PADDED, False))
    torch.testing.assert_close([part[1:2] for part in cached], list(generate(IDS[1:2, 4:], LEFT_PADDED[1:2, 4:], True)))


def test_cache_takes_several_tokens_at_once_and_beams():
    model = make_decoder()
    for name in "cache", "past_key_values":
        cache = model(IDS[:, :4], use_cache=True)[CACHE_FIELD]
        torch.testing.assert_close(model(IDS[:, 4:], **{name: cache}).logits, model(IDS).logits[:, 4:])
    assert torch.equal(*(model.generate(IDS, num_beams=3, max_new_tokens=5, use_cache=use) for use in (True, False)))


def test_decoder_is_classified_from_its_last_non_padding_token():
    model = make_decoder(kind=SasForSequenceClassification)
    expected = model.classifier(model.encoder(IDS[1:2, 4:]).last_hidden_state[:, -1])
    torch.testing.assert_close(model(IDS, LEFT_PADDED).logits[1:2], expected)
    torch.testing.assert_close(model(IDS.roll(-4, 1), LEFT_PADDED.roll(-4, 1)).logits[1:2], expected)


def test_encoder_is_rejected_as_a_causal_lm(finished_run):
    with pytest.raises(ValueError, match="recipe=decoder"):
        AutoModelForCausalLM.from_pretrained(finished_run / "model")


def test_recipe_trains_on_the_next_token_and_generates(small_run_arguments, tmp_path):
    settings = load_settings(
        *small_run_arguments,
        *["recipe=decoder", "data.vocabulary=bpe", "train.lr=1e-2", "budget=20ktok"],
        f"out={tmp_path}",
    )
    summary = pretrain(settings)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    sequences = torch.from_numpy(prepare(settings).load_validation_sequences().astype("int64"))
    assert (
        summary["val_loss"] == pytest.approx(model(sequences, labels=sequences).loss.item(), rel=1e-5)
        and summary["val_loss"] < 3
    )
    assert max(read_metrics(tmp_path), key=lambda line: line["lr"])["progress"] == pytest.approx(0.05, abs=0.03)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    assert tokenizer.decode(tokenizer("The goat").input_ids) == "[SEP]The goat"
    (written,) = pipeline("text-generation", tmp_path / "model")("The", max_new_tokens=4, do_sample=False)
    expected = model.generate(tokenizer("The", return_tensors="pt").input_ids, max_new_tokens=4)[0]
    assert len(expected) == 6 and written["generated_text"] == tokenizer.decode(expected, skip_special_tokens=True)


def test_papers_decoder():
    settings = load_settings("size=base18", "recipe=decoder", "data=codeparrot", "block=sas")
    model = settings.model
    train = settings.train
    assert (model.layers, model.width, model.vocab_size, model.beta_ff) == (18, 768, 50000, 0.1)
    assert (train.lr, train.batch_size, train.betas, train.clip) == (1e-3, 128, [0.9, 0.999], 1)


def test_codeparrot_vocabulary_keeps_case_and_white_space(small_run_arguments, hub, tmp_path):
    code = [f"class Häuser{n}:\n\tdef size(self):\n        return {n}  # 大" for n in range(400)]
    write_jsonl(tmp_path / "codeparrot-ds-train.jsonl", code, column="content")
    hub.repositories["huggingface-course/codeparrot-ds-train"] = tmp_path
    corpus = prepare(load_settings(*(a for a in small_run_arguments if "source" not in a), "data=codeparrot"))
    tokenizer = AutoTokenizer.from_pretrained(corpus.tokenizer_directory)
    assert tokenizer.decode(tokenizer(code[7] + " ☃").input_ids, skip_special_tokens=True) == code[7] + " ☃"
    assert "class Häuser" in tokenizer.decode(read_shard(corpus, 0).flatten().tolist())
