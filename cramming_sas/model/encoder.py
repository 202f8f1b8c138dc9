"""Embeddings, a stack of blocks and a final norm."""

import functools
import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, PreTrainedModel
from transformers import initialization as init
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.utils import can_return_tuple

from .blocks import Block
from .configuration import ENTRY_MODULE, SasConfig
from .context import AttentionContext, find_unpadded_indices
from .convolution import ShortConvolution
from .custom_blocks import get_block_class
from .layers import Dense, Gain, initialize_on_construction, make_norm
from .position_embeddings import compute_rotary_embedding, compute_sinusoidal_embedding

# The name of this output field differs between the supported versions of transformers.
CACHE_FIELD = "cache" if "cache" in BaseModelOutputWithPast.__dataclass_fields__ else "past_key_values"


class SasPreTrainedModel(PreTrainedModel):
    config_class = SasConfig
    base_model_prefix = "encoder"
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = False  # so Trainer itself averages over accumulated batches

    def __init__(self, config: SasConfig) -> None:
        super().__init__(config)
        # save_pretrained copies the instance's module and what it imports. This one imports all the others.
        self.__module__ = f"{__package__}.{ENTRY_MODULE}"

    def initialize_weights(self) -> None:
        """from_pretrained calls this for the weights that the file lacks."""
        super().initialize_weights()
        self.base_model.restore_plain_tensors()

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, Gain):
            init.constant_(module.weight, module.initial_value)
        elif isinstance(module, Dense) and module.init_scheme == "zeros":
            init.zeros_(module.weight)
        elif isinstance(module, Dense) and module.init_scheme == "orthogonal":
            init.orthogonal_(module.weight)
        else:
            super()._init_weights(module)


class SasModel(SasPreTrainedModel):
    def __init__(self, config: SasConfig) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.position_scale = Gain(config.hidden_size**-0.5) if config.positions == "sinusoidal" else None
        self.embedding_norm = make_norm(config) if config.embedding_norm else nn.Identity()
        self.drop = nn.Dropout(config.dropout)
        self._unloaded_tensor_names: list[str] = []
        self.blocks = self._build_blocks(get_block_class(config))
        self.neighbours = nn.ModuleList(ShortConvolution(config) for _ in self.blocks if config.neighbours)
        self.final_norm = make_norm(config)
        self.gradient_checkpointing = False
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        position_ids: Tensor | None = None,
        output_positions: Tensor | None = None,
        unpadded_token_count: int | None = None,  # at least the mask's sum; avoids a device synchronization
        skip_padding: bool = False,
        cache: Cache | None = None,
        past_key_values: Cache | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        **unused_inputs: Any,  # clients pass other models' inputs, such as token_type_ids
    ) -> BaseModelOutputWithPast:
        """Encode sequences [B, T]. With `output_positions` [B, K], distinct per sequence, compute only those outputs.

        With `skip_padding`, dense layers skip the padding, and the outputs at padded positions are undefined.
        """
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
        config = self.config
        use_checkpointing = self.gradient_checkpointing and self.training
        return_states = config.output_hidden_states if output_hidden_states is None else output_hidden_states
        return_attentions = config.output_attentions if output_attentions is None else output_attentions
        cache = past_key_values if cache is None else cache
        if cache is None and use_cache and config.causal and not use_checkpointing:
            cache = DynamicCache(config=config)

        mask = None if attention_mask is None else attention_mask.bool()
        past_length = 0 if cache is None else cache.get_seq_length()
        attentions: list[Tensor] | None = [] if return_attentions else None
        context = AttentionContext(mask, config.causal, past_length=past_length, attentions=attentions)
        x = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        x, context = self._apply_position_embeddings(x, position_ids, context)
        needs_all_positions = return_states or return_attentions or cache is not None
        is_sparse = (skip_padding or output_positions is not None) and not needs_all_positions
        # An exported graph cannot take its shapes from the mask's values.
        if is_sparse and mask is not None and not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
            indices = find_unpadded_indices(mask, unpadded_token_count or int(mask.sum()))
            context = context._replace(unpadded_indices=indices)

        x = self.drop(self.embedding_norm(context.unpad_tokens(x)))
        states = []
        for layer, block in enumerate(self.blocks):
            states += [x] if return_states else []
            if self.neighbours:
                x = self.neighbours[layer](x, context)
            if is_sparse and layer == len(self.blocks) - 1:
                context = context._replace(output_positions=output_positions)
            if cache is not None:
                context = context._replace(update_kv_cache=functools.partial(cache.update, layer_idx=layer))
            call = functools.partial(self._gradient_checkpointing_func, block.__call__) if use_checkpointing else block
            x = call(x, context)
        x = self.final_norm(x)
        dense_context = AttentionContext(output_positions=output_positions)
        return BaseModelOutputWithPast(
            last_hidden_state=context.pad_tokens(x) if is_sparse else dense_context.select_outputs(x),
            **{CACHE_FIELD: cache},
            hidden_states=(*states, x) if return_states else None,
            attentions=None if attentions is None else tuple(attentions),
        )

    def get_repeated_layers(self) -> list[nn.Module]:
        """Return the units of compilation. Layers of one class share their compiled code."""
        return [*self.blocks, *self.neighbours]

    def restore_plain_tensors(self) -> None:
        """Up to 0.3.0, a block's plain tensors were not saved. Build any that are missing, if they are constant."""
        buffers = {name: self.blocks.get_buffer(name) for name in self._unloaded_tensor_names}
        self._unloaded_tensor_names = []
        if missing := {name: each for name, each in buffers.items() if not getattr(each, "_is_hf_initialized", False)}:
            with torch.random.fork_rng(devices=[]):
                first, second = (self._build_custom_blocks()[0] for _ in range(2))
            for name, buffer in missing.items():
                if not torch.equal(first.get_buffer(name), second.get_buffer(name)):
                    raise ValueError(f"The weights lack blocks.{name}, which is random and so cannot be built again.")
                buffer.copy_(first.get_buffer(name))

    def _build_blocks(self, block_class: type[Block]) -> nn.ModuleList:
        if block_class.is_built_in():
            return nn.ModuleList(block_class(self.config, layer) for layer in range(self.config.num_hidden_layers))
        # A custom block keeps the weights that its `__init__` leaves. The embeddings are initialized first, as in
        # `post_init`, so that a subclass that changes nothing draws its parent's weights.
        self._init_weights(self.embed_tokens)
        blocks, plain_tensor_names = self._build_custom_blocks()
        self._tied_weights_keys = _find_tied_tensors(blocks, "blocks")
        if self.embed_tokens.weight.is_meta:  # from_pretrained is about to load the weights
            self._unloaded_tensor_names = plain_tensor_names
            self._keys_to_ignore_on_load_missing = [rf"blocks\.{re.escape(name)}$" for name in plain_tensor_names]
        else:
            for module in self.embed_tokens, *blocks.modules():
                module._is_hf_initialized = True  # type: ignore[assignment]
        return blocks

    def _build_custom_blocks(self) -> tuple[nn.ModuleList, list[str]]:
        """Every tensor becomes a persistent buffer, so that it is saved and moved. Also name those that were plain."""
        block_class = get_block_class(self.config)
        with initialize_on_construction(self._init_weights):
            blocks = nn.ModuleList(block_class(self.config, layer) for layer in range(self.config.num_hidden_layers))
        plain_tensor_names = []
        for prefix, module in blocks.named_modules():
            module._non_persistent_buffers_set.clear()
            for name, value in list(vars(module).items()):
                if isinstance(value, Tensor) and not value.requires_grad:
                    delattr(module, name)
                    module.register_buffer(name, value.clone(memory_format=torch.contiguous_format))
                    plain_tensor_names.append(f"{prefix}.{name}")
        return blocks, plain_tensor_names

    def _apply_position_embeddings(
        self, x: Tensor, positions: Tensor | None, context: AttentionContext
    ) -> tuple[Tensor, AttentionContext]:
        """Add sinusoidal embeddings to `x`, or put rotary embeddings in the context."""
        config = self.config
        if positions is None:
            # Positions count non-padding tokens, so that padding on either side has no effect.
            length = context.past_length + x.shape[1]
            is_token = torch.ones(1, length, device=x.device) if context.mask is None else context.mask
            positions = is_token.long().cumsum(1)[:, context.past_length :] - 1
        if self.position_scale is not None:
            embedding = compute_sinusoidal_embedding(positions, config.hidden_size, x.dtype)
            return x + self.position_scale(embedding), context
        head_width = config.hidden_size // config.num_attention_heads
        embedding = compute_rotary_embedding(positions, head_width, config.rotary_base, x.dtype)
        return x, context._replace(rotary_embedding=embedding)


def _find_tied_tensors(module: nn.Module, prefix: str) -> dict[str, str]:
    """Map each further name of a shared tensor to its first name, as the patterns that transformers expects."""
    first_names: dict[int, str] = {}
    tensors = module.state_dict(prefix=f"{prefix}.", keep_vars=True)
    pairs = [(name, first_names.setdefault(id(tensor), name)) for name, tensor in tensors.items()]
    return {f"{re.escape(name)}$": f"{re.escape(first)}$" for name, first in pairs if name != first}
