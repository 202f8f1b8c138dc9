"""The encoder with a task head. Each `forward` passes its other keyword args to `SasModel`."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import GenerationMixin
from transformers.modeling_outputs import (
    BaseModelOutputWithPast,
    CausalLMOutputWithPast,
    MaskedLMOutput,
    MultipleChoiceModelOutput,
    QuestionAnsweringModelOutput,
    SequenceClassifierOutput,
    TokenClassifierOutput,
)
from transformers.utils import can_return_tuple

from .configuration import SasConfig
from .context import AttentionContext
from .encoder import CACHE_FIELD, SasModel, SasPreTrainedModel
from .layers import Dense


class SasModelWithHead(SasPreTrainedModel):
    def __init__(self, config: SasConfig, **head: nn.Module) -> None:
        super().__init__(config)
        self.encoder = SasModel(config)
        for name, module in head.items():
            self.add_module(name, module)
        self.post_init()

    def encode(self, *args: Any, **kwargs: Any) -> tuple[BaseModelOutputWithPast, dict[str, Any]]:
        """Return the encoder's output, and the fields of it that every head's output includes."""
        output = self.encoder(*args, **kwargs, return_dict=True)
        return output, {"hidden_states": output.hidden_states, "attentions": output.attentions}

    def compute_token_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the mean cross-entropy over the labels other than -100, or 0 if there is none."""
        labels = labels.flatten().to(logits.device)
        return F.cross_entropy(logits.flatten(0, -2).float(), labels, reduction="sum") / (labels != -100).sum().clamp(1)


class LanguageModel(SasModelWithHead):
    _tied_weights_keys: ClassVar = {"lm_head.weight": "encoder.embed_tokens.weight"}

    def __init__(self, config: SasConfig) -> None:
        super().__init__(config, lm_head=Dense(config.hidden_size, config.vocab_size))


class SasForMaskedLM(LanguageModel):
    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        **kwargs: Any,
    ) -> MaskedLMOutput:
        """`labels` are -100 at positions that the loss ignores."""
        output, extras = self.encode(input_ids, attention_mask, inputs_embeds, **kwargs)
        logits = self.lm_head(output.last_hidden_state)
        loss = None if labels is None else self.compute_token_loss(logits, labels)
        return MaskedLMOutput(loss=loss, logits=logits, **extras)


class SasForCausalLM(LanguageModel, GenerationMixin):
    def __init__(self, config: SasConfig) -> None:
        if not config.causal:
            raise ValueError("config.causal is False. Load the model as a masked LM, or pretrain with recipe=decoder.")
        super().__init__(config)

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        logits_to_keep: int = 0,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """`labels` are unshifted: each position is scored against the next position's label."""
        output, extras = self.encode(input_ids, attention_mask, inputs_embeds, **kwargs)
        logits = self.lm_head(output.last_hidden_state[:, -logits_to_keep:])
        loss = None if labels is None else self.compute_token_loss(logits, F.pad(labels[:, 1:], (0, 1), value=-100))
        return CausalLMOutputWithPast(loss=loss, logits=logits, **{CACHE_FIELD: output.get(CACHE_FIELD)}, **extras)


class PooledClassifier(SasModelWithHead):
    def __init__(self, config: SasConfig, output_count: int) -> None:
        # One module named `classifier`, which is what PEFT trains and saves beside an adapter.
        size = config.classifier_size
        layers = nn.Linear(config.hidden_size, size), nn.Tanh(), nn.Dropout(config.dropout)
        super().__init__(config, classifier=nn.Sequential(*layers, nn.Linear(size, output_count)))

    def classify(
        self, input_ids: Tensor | None, attention_mask: Tensor | None, inputs_embeds: Any, **kwargs: Any
    ) -> tuple[Tensor, dict[str, Any]]:
        """Pool the mean of the tokens, or the first token (a decoder's last), and apply the head."""
        tokens = input_ids if inputs_embeds is None else inputs_embeds[..., 0]
        if tokens is None:
            raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
        mask = torch.ones_like(tokens, dtype=torch.long) if attention_mask is None else attention_mask.long()
        position = (mask.cumsum(1) if self.config.causal else mask).argmax(1, keepdim=True)
        output_positions = position if self.config.pooling == "first" else None
        kwargs |= {"output_positions": output_positions, "skip_padding": True}
        output, extras = self.encode(input_ids, attention_mask, inputs_embeds, **kwargs)
        pooled = output.last_hidden_state
        if output_positions is None:
            pooled = AttentionContext(mask.bool()).compute_visible_mean(pooled)
        # The head is small, and bf16 would round a regression to two digits.
        with torch.autocast(tokens.device.type, enabled=False):
            return self.classifier(pooled[:, 0].to(self.dtype)), extras


class SasForSequenceClassification(PooledClassifier):
    def __init__(self, config: SasConfig) -> None:
        super().__init__(config, config.num_labels)

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        **kwargs: Any,
    ) -> SequenceClassifierOutput:
        """With num_labels=1, regress."""
        logits, extras = self.classify(input_ids, attention_mask, inputs_embeds, **kwargs)
        loss = None if labels is None else self.loss_function(labels, logits, self.config)
        return SequenceClassifierOutput(loss=loss, logits=logits, **extras)


class SasForMultipleChoice(PooledClassifier):
    def __init__(self, config: SasConfig) -> None:
        super().__init__(config, 1)

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        position_ids: Tensor | None = None,
        labels: Tensor | None = None,
        **kwargs: Any,
    ) -> MultipleChoiceModelOutput:
        """The inputs are [B, choices, T], and `labels` has the index of each correct choice."""
        inputs = input_ids, attention_mask, inputs_embeds, position_ids
        ids, mask, embeddings, positions = (None if x is None else x.flatten(0, 1) for x in inputs)
        logits, extras = self.classify(ids, mask, embeddings, position_ids=positions, **kwargs)
        logits = logits.view(-1, next(x for x in inputs if x is not None).shape[1])
        loss = None if labels is None else F.cross_entropy(logits.float(), labels)
        return MultipleChoiceModelOutput(loss=loss, logits=logits, **extras)


class SasForTokenClassification(SasModelWithHead):
    def __init__(self, config: SasConfig) -> None:
        classifier = nn.Linear(config.hidden_size, config.num_labels)
        super().__init__(config, drop=nn.Dropout(config.dropout), classifier=classifier)

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        **kwargs: Any,
    ) -> TokenClassifierOutput:
        output, extras = self.encode(input_ids, attention_mask, inputs_embeds, **kwargs)
        logits = self.classifier(self.drop(output.last_hidden_state))
        loss = None if labels is None else self.compute_token_loss(logits, labels)
        return TokenClassifierOutput(loss=loss, logits=logits, **extras)


class SasForQuestionAnswering(SasModelWithHead):
    def __init__(self, config: SasConfig) -> None:
        super().__init__(config, qa_outputs=nn.Linear(config.hidden_size, 2))

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        start_positions: Tensor | None = None,
        end_positions: Tensor | None = None,
        **kwargs: Any,
    ) -> QuestionAnsweringModelOutput:
        output, extras = self.encode(input_ids, attention_mask, inputs_embeds, **kwargs)
        starts, ends = (logits.contiguous() for logits in self.qa_outputs(output.last_hidden_state).unbind(-1))
        loss = self.loss_function(starts, ends, start_positions, end_positions)
        return QuestionAnsweringModelOutput(loss=loss, start_logits=starts, end_logits=ends, **extras)
