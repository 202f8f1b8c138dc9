"""What users of transformers expect of any model."""

import pytest
import torch
from torch.nn import functional as F

from cramming_sas import model as sas_models
from tests.helpers import make_small_config, perturb_weights

IDS = torch.randint(50, (3, 12), generator=torch.Generator().manual_seed(0))
MASK = torch.arange(12) < torch.tensor([12, 3, 9])[:, None]
HEADS = [getattr(sas_models, name) for name in sas_models.__all__ if name.startswith("SasFor")]
HEADS.remove(sas_models.SasForMultipleChoice)  # its inputs have another dimension
every_head = pytest.mark.parametrize("head", HEADS, ids=lambda head: head.__name__)


def make_model(head, **changes):
    return perturb_weights(head(make_small_config(causal=head is sas_models.SasForCausalLM, **changes)).double())


@every_head
def test_embeddings_tuples_states_and_attentions(head):
    model = make_model(head)
    reference = model(IDS, MASK, token_type_ids=torch.zeros_like(IDS))[0]
    embeddings = model.get_input_embeddings()(IDS)
    full = model(inputs_embeds=embeddings, attention_mask=MASK, output_hidden_states=True, output_attentions=True)
    torch.testing.assert_close(full[0], reference)
    assert [state.shape for state in full.hidden_states] == [(3, 12, 16)] * 4
    torch.testing.assert_close(full.hidden_states[-1], model.encoder(IDS, MASK).last_hidden_state)
    fractions = torch.stack(full.attentions)
    assert fractions.shape == (3, 3, 2, 12, 12) and not fractions[:, 1, :, :, 3:].any()
    torch.testing.assert_close(fractions.sum(-1), torch.ones(3, 3, 2, 12).double())
    assert type(model(IDS, MASK, return_dict=False)) is tuple


@every_head
def test_gradient_checkpointing_recomputes_the_same_gradients(head):
    model = make_model(head, dropout=0.2).train()
    calls = []
    model.encoder.blocks[0].register_forward_pre_hook(lambda *_: calls.append(1))

    def gradients():
        torch.manual_seed(0)
        model.zero_grad()
        model(IDS, MASK)[0].sin().sum().backward()
        return [parameter.grad.clone() for parameter in model.parameters()]

    reference = gradients()
    model.gradient_checkpointing_enable()
    torch.testing.assert_close(gradients(), reference)
    assert len(calls) == 3


def test_resized_embeddings_stay_tied_and_reload(tmp_path):
    model = make_model(sas_models.SasForMaskedLM)
    before = model(IDS).logits
    model.resize_token_embeddings(60)
    model.save_pretrained(tmp_path)
    for resized in model, sas_models.SasForMaskedLM.from_pretrained(tmp_path):
        assert resized.lm_head.weight is resized.get_input_embeddings().weight
        torch.testing.assert_close(resized(IDS).logits[..., :50], before)
        assert resized(IDS + 10, labels=IDS + 10).loss.isfinite()


@pytest.mark.parametrize("positions", ["sinusoidal", "rotary"])
def test_long_sequences_and_explicit_position_ids(positions):
    model = make_model(sas_models.SasModel, positions=positions, max_position_embeddings=8)
    long = model(IDS.repeat(1, 30)).last_hidden_state
    assert long.isfinite().all() and not torch.allclose(long[:, 300], long[:, 312])
    backwards = model(IDS.flip(1), position_ids=torch.arange(12).flip(0)[None]).last_hidden_state
    torch.testing.assert_close(backwards.flip(1), model(IDS).last_hidden_state)


def test_losses_of_the_token_heads():
    labels = (IDS % 2).masked_fill(~MASK, -100)
    tagged = make_model(sas_models.SasForTokenClassification)(IDS, MASK, labels=labels)
    assert tagged.loss.item() == pytest.approx(F.cross_entropy(tagged.logits[MASK], labels[MASK]).item())
    starts = torch.tensor([0, 1, 2])
    ends = torch.tensor([5, 2, 2])
    answer = make_model(sas_models.SasForQuestionAnswering)(IDS, MASK, start_positions=starts, end_positions=ends)
    expected = (F.cross_entropy(answer.start_logits, starts) + F.cross_entropy(answer.end_logits, ends)) / 2
    torch.testing.assert_close(answer.loss, expected)


@pytest.mark.parametrize("head", ["SasForMaskedLM", "SasForCausalLM", "SasForTokenClassification"])
def test_batch_without_labels_has_zero_loss_and_gradient(head):
    model = make_model(getattr(sas_models, head))
    loss = model(IDS, MASK, labels=torch.full_like(IDS, -100)).loss
    loss.backward()
    assert loss == 0 and not any(parameter.grad.any() for parameter in model.parameters())


def test_multiple_choice_scores_each_choice_alone():
    model = make_model(sas_models.SasForMultipleChoice)
    choices = torch.stack([IDS, IDS.flip(0)], dim=1)
    masks = torch.stack([MASK, MASK.flip(0)], dim=1)
    labels = torch.tensor([0, 1, 1])
    output = model(choices, masks, labels=labels)
    alone = model(IDS[:, None], MASK[:, None]).logits[:, 0]
    torch.testing.assert_close(output.logits, torch.stack([alone, alone.flip(0)], dim=1))
    assert output.loss.item() == pytest.approx(F.cross_entropy(output.logits, labels).item())
