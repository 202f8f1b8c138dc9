"""Running a model on the kernels and on the reference."""

from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
from torch.nn import functional as F

from cramming_sas.kernels.cross_entropy import FusedCrossEntropy
from cramming_sas.kernels.encoder import FusedEncoder
from cramming_sas.kernels.layout import SequenceLayout
from cramming_sas.model import SasConfig, SasModel
from cramming_sas.runtime.device import DTYPES, DeviceContext
from cramming_sas.runtime.gradients import allocate_gradients
from cramming_sas.runtime.step_comparison import LOSS_SCALE, describe_gradients, find_mismatch, perturb_weights

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
FAST_RECIPE = {"positions": "rotary", "neighbours": 2}


class RandomBatch:
    """Random sequences with a quarter of their tokens predicted, in the layouts of both backends."""

    def __init__(self, lengths, length, vocab_size):
        sequence_count = len(lengths)
        has_padding = min(lengths) < length
        output_count = max(length // 4, 1)
        self.input_ids = torch.randint(vocab_size, (sequence_count, length), device=DEVICE)
        self.targets = torch.randint(vocab_size, (sequence_count * output_count,), device=DEVICE)
        self.weights = LOSS_SCALE * torch.rand(len(self.targets), device=DEVICE) / len(self.targets)
        self.output_positions = torch.arange(output_count, device=DEVICE).expand(sequence_count, -1)
        lengths = torch.tensor(lengths)
        self.attention_mask = (torch.arange(length) < lengths[:, None]).to(DEVICE) if has_padding else None
        layout = SequenceLayout.from_lengths(lengths, length).map_tensors(lambda tensor: tensor.to(DEVICE))
        self.layout = layout if has_padding else layout._replace(offsets=None)
        self.packed_ids = self.input_ids[self.attention_mask].flatten()
        self.output_indices = (layout.offsets[:-1, None] + self.output_positions).flatten()


class ModelPair:
    """A model with random weights, and a backward pass through it on each backend. Both return the token losses."""

    def __init__(self, config, precision):
        self.device = DeviceContext(DEVICE, precision)
        with DEVICE:
            self.model = SasModel(config).eval()
        perturb_weights(self.model, seed=0)
        self.fused_encoder = FusedEncoder(self.model, DTYPES[precision])
        self.fused_head = FusedCrossEntropy(self.model.embed_tokens.weight, DTYPES[precision])
        self.gradients = allocate_gradients(self.model.parameters(), self.fused_encoder.parameter_groups)
        self.fused_encoder.load_weights()
        self.fused_head.load_weights()

    def backpropagate_reference(self, batch, use_autocast=False):
        with self.device.autocast() if use_autocast else nullcontext():
            output = self.model(batch.input_ids, batch.attention_mask, output_positions=batch.output_positions)
            logits = F.linear(output.last_hidden_state.flatten(0, 1), self.model.embed_tokens.weight)
        losses = F.cross_entropy(logits.float(), batch.targets, reduction="none")
        losses.backward(batch.weights)
        return losses.detach()

    def backpropagate_fused(self, batch):
        losses, _ = self.fused_head(
            self.fused_encoder(batch.packed_ids, batch.layout, batch.output_indices), batch.targets
        )
        losses.backward(batch.weights)
        return losses.detach()

    def pop_gradients(self):
        gradients = {name: parameter.grad.clone() for name, parameter in self.model.named_parameters()}
        self.gradients.zero_()
        return gradients

    def find_mismatch(self, batch):
        """Compare in 16 bits, with the tolerance of the check behind backend=auto."""

        def collect_results(losses):
            return {"the loss": losses} | describe_gradients(self.pop_gradients())

        expected = collect_results(self.backpropagate_reference(batch))
        autocast = collect_results(self.backpropagate_reference(batch, use_autocast=True))
        losses = self.backpropagate_fused(batch)
        self.fused_encoder.finish_gradients()
        return find_mismatch(collect_results(losses), expected, autocast)


@dataclass
class Case:
    block: str = "sas_p"
    length: int = 32
    head_size: int = 32
    head_count: int = 2
    has_padding: bool = False
    config: dict = field(default_factory=dict)

    def __str__(self):
        padding = "-padded" * self.has_padding
        return f"{self.block}-{self.length}x{self.head_count}x{self.head_size}{padding}-{'-'.join(self.config)}"

    def build_config(self):
        width = self.head_size * self.head_count
        shape = {"hidden_size": width, "intermediate_size": 2 * width, "num_attention_heads": self.head_count}
        return SasConfig(block=self.block, **shape | {"vocab_size": 101, "num_hidden_layers": 2} | self.config)

    def build_pair(self, precision, sequence_count=2, lengths=None):
        torch.manual_seed(0)
        pair = ModelPair(config := self.build_config(), precision)
        min_length = self.length // 4 if self.has_padding else self.length
        lengths = lengths or torch.randint(min_length, self.length + 1, (sequence_count,)).tolist()
        return pair, RandomBatch(lengths, self.length, config.vocab_size)


def assert_matches_reference(pair, batches):
    expected_losses = [pair.backpropagate_reference(batch) for batch in batches]
    total_norm = pair.gradients.norm()
    expected = pair.pop_gradients()
    losses = [pair.backpropagate_fused(batch) for batch in batches]
    torch.testing.assert_close(losses, expected_losses, atol=1e-4, rtol=0)
    pair.fused_encoder.finish_gradients()
    for name, gradient in pair.pop_gradients().items():
        assert (gradient - expected[name]).norm() <= 1e-4 * expected[name].norm() + 1e-6 * total_norm, name


def inject_dropout_masks(case, batch, monkeypatch):
    """Give both backends the same masks. Attention's varies along every dimension, the others by feature."""

    def draw_mask(*shape):
        return (torch.rand(shape, generator=torch.Generator().manual_seed(0)) >= case.config.get("dropout", 0)).to(
            DEVICE
        )

    attention_mask = draw_mask(len(batch.input_ids), case.head_count, case.length, case.length)

    def drop_in_reference(inputs, p=0.5, training=True, inplace=False):
        # The last layer has only the first queries.
        mask = attention_mask[:, :, : inputs.shape[2]] if inputs.dim() == 4 else draw_mask(inputs.shape[-1])
        return inputs * mask / (1 - p) if training and p else inputs

    def attend_in_reference(query, key, value, attn_mask=None, dropout_p=0.0, **_):
        scores = query @ key.mT * query.shape[-1] ** -0.5
        scores = scores if attn_mask is None else scores.masked_fill(~attn_mask, -torch.inf)
        return drop_in_reference(scores.softmax(-1), dropout_p) @ value

    def drop_in_kernels(inputs, probability, _):
        return drop_in_reference(inputs, probability), draw_mask(inputs.shape[-1]).expand(inputs.shape)

    packed_mask = attention_mask.transpose(1, 2)[batch.attention_mask].reshape(-1, case.head_count, case.length)
    monkeypatch.setattr(F, "dropout", drop_in_reference)
    monkeypatch.setattr(F, "scaled_dot_product_attention", attend_in_reference)
    monkeypatch.setattr(torch, "native_dropout", drop_in_kernels)
    monkeypatch.setattr(torch.Tensor, "bernoulli_", lambda mask, _: mask.copy_(packed_mask))
