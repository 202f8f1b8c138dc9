import pytest
import torch
import transformers
from torch.nn.utils import parameters_to_vector

from cramming_sas import load_settings
from cramming_sas.finetuning.backends import BACKENDS
from cramming_sas.finetuning.batching import IGNORED_TARGET, Batch, pad_tokens
from cramming_sas.finetuning.task_types import MultiLabel, TokenClassification
from cramming_sas.finetuning.tokenization import TaskTokenizer
from cramming_sas.runtime.setup import build_runtime
from tests.helpers import make_small_bert_config, perturb_weights
from tests.kernels.cases import Case


@pytest.mark.parametrize("type_class", [MultiLabel, TokenClassification])
@pytest.mark.parametrize(("architecture", "backend_name"), [("sas", "torch"), ("sas", "triton"), ("bert", "torch")])
def test_loss_and_gradients_are_those_of_the_transformers_head(type_class, architecture, backend_name, tokenizer):
    runtime = build_runtime(load_settings("precision=fp32", "compile=false"))
    device = runtime.device.torch_device
    if backend_name == "triton" and runtime.device.is_cuda:
        pytest.skip("the kernels run in float32 only under the interpreter")
    torch.manual_seed(0)
    head = {"num_labels": 3, "problem_type": MultiLabel.problem_type}
    config = Case("sas_p", head_count=1, config=head | {"vocab_size": len(tokenizer)}).build_config()
    config = make_small_bert_config(tokenizer, **head) if architecture == "bert" else config
    model = perturb_weights(getattr(transformers, type_class.auto_class).from_config(config)).to(device)
    # For BERT, these lengths split the batch in two.
    sequences = TaskTokenizer(tokenizer, 64).tokenize_texts([("goat " * count,) for count in (2, 60, 1, 3)])
    if type_class.has_token_outputs:
        targets = torch.randint(3, (sequences.lengths.sum(),)).index_fill(0, torch.arange(0, 70, 4), IGNORED_TARGET)
        labels = pad_tokens(targets, sequences.build_mask(64), IGNORED_TARGET)
    else:
        targets = labels = torch.randint(2, (4, 3)).float()
    inputs = {name: values.to(device) for name, values in (sequences.pad_inputs(64) | {"labels": labels}).items()}
    expected_loss = model(**inputs).loss
    expected = parameters_to_vector(
        torch.autograd.grad(expected_loss, list(model.parameters()), materialize_grads=True)
    )

    backend = BACKENDS[backend_name](model, type_class(None), runtime)
    loss = backend.compute_gradients(
        runtime.device.build_grad_scaler(), backend.build_inputs(Batch(sequences, targets))
    )
    actual = parameters_to_vector(parameter.grad for parameter in model.parameters())
    assert loss.item() == pytest.approx(expected_loss.item(), rel=1e-4)
    assert (actual - expected).norm() < 1e-3 * expected.norm()
