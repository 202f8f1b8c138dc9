"""The transformer blocks. Each `forward` is the block's equation; `context.select_outputs(x)` reads as `x`."""

from typing import ClassVar

from torch import Tensor, nn

from .attention import Attention, AttentionSpec
from .configuration import SasConfig
from .context import AttentionContext
from .layers import Mlp, make_gain, make_norm

# Code under this prefix belongs to one saved model or one version of a file, and its blocks are not registered.
PRIVATE_PACKAGE_PREFIX = "_cramming_sas_block_"


class Block(nn.Module):
    """The base class. `class MyBlock(Block, name="my_block")` registers a block, built from `(config, layer)`."""

    registry: ClassVar[dict[str, type["Block"]]] = {}
    name: ClassVar[str]
    attention_spec: ClassVar = AttentionSpec(values="dense", mixing="plain", projection="dense")
    has_skip: ClassVar = True

    def __init_subclass__(cls, name: str | None = None) -> None:
        super().__init_subclass__()
        if name is None:
            return
        is_private = cls.__module__.startswith(PRIVATE_PACKAGE_PREFIX)
        registered = Block.registry.get(name)
        # A notebook cell or a reloaded module defines the same class again.
        is_redefinition = registered and (registered.__module__, registered.__qualname__) == (
            cls.__module__,
            cls.__qualname__,
        )
        if registered and not is_redefinition and (registered.is_built_in() or not is_private):
            raise ValueError(f"The block name '{name}' is taken by {registered.__name__}. Choose another name.")
        cls.name = name
        if not is_private:
            Block.registry[name] = cls

    @classmethod
    def is_built_in(cls) -> bool:
        return cls.__module__ == __name__

    def __init__(self, config: SasConfig, layer: int) -> None:
        super().__init__()
        self.norm1 = make_norm(config)
        self.attention = Attention(config, layer, self.attention_spec)
        self.mlp = Mlp(config)
        self.drop = nn.Dropout(config.dropout)
        # With a skip connection the gains are fixed at 1. Without, they are trained, from β_FF = 0.05 at 16 layers.
        beta_ff = 1.0 if self.has_skip else 0.2 / config.num_hidden_layers**0.5
        trainable = not self.has_skip if config.train_betas is None else config.train_betas
        self.beta_sa = make_gain(config.beta_sa, trainable)
        self.beta_ff = make_gain(beta_ff if config.beta_ff is None else config.beta_ff, trainable)


class PreLn(Block, name="pre_ln"):
    def __init__(self, config: SasConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.norm2 = make_norm(config)
        self.alpha_sa = make_gain(config.alpha_sa)
        self.alpha_ff = make_gain(config.alpha_ff)

    def forward(self, x: Tensor, context: AttentionContext) -> Tensor:
        y = self.alpha_sa(context.select_outputs(x)) + self.beta_sa(self.drop(self.attention(self.norm1(x), context)))
        return self.alpha_ff(y) + self.beta_ff(self.drop(self.mlp(self.norm2(y))))


class PostLn(PreLn, name="post_ln"):
    def forward(self, x: Tensor, context: AttentionContext) -> Tensor:
        y = self.norm1(self.alpha_sa(context.select_outputs(x)) + self.beta_sa(self.drop(self.attention(x, context))))
        return self.norm2(self.alpha_ff(y) + self.beta_ff(self.drop(self.mlp(y))))


class Parallel(Block, name="parallel"):
    def __init__(self, config: SasConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.alpha_sa = make_gain(config.alpha_sa)

    def forward(self, x: Tensor, context: AttentionContext) -> Tensor:
        n = self.norm1(x)
        attention = self.drop(self.attention(n, context))
        mlp = self.drop(self.mlp(context.select_outputs(n)))
        return self.alpha_sa(context.select_outputs(x)) + self.beta_sa(attention) + self.beta_ff(mlp)


class Sas(Block, name="sas"):
    attention_spec = AttentionSpec(
        values="identity", mixing="shaped", projection="identity", first_values="near_identity"
    )
    has_skip = False

    def __init__(self, config: SasConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.norm2 = make_norm(config)
        self.alpha_ff = make_gain(config.alpha_ff)

    def forward(self, x: Tensor, context: AttentionContext) -> Tensor:
        y = self.beta_sa(self.attention(self.norm1(x), context))
        return self.alpha_ff(y) + self.beta_ff(self.drop(self.mlp(self.norm2(y))))


class VSkipInit(Sas, name="v_skipinit"):
    attention_spec = AttentionSpec(values="orthogonal", mixing="shaped", projection="orthogonal")


class SasP(Block, name="sas_p"):
    attention_spec = Sas.attention_spec
    has_skip = False

    def forward(self, x: Tensor, context: AttentionContext) -> Tensor:
        n = self.norm1(x)
        return self.beta_sa(self.attention(n, context)) + self.beta_ff(self.drop(self.mlp(context.select_outputs(n))))


class SasPNoNorm(SasP, name="sas_p_no_norm"):
    def __init__(self, config: SasConfig, layer: int) -> None:
        super().__init__(config, layer)
        if layer > 0:
            self.norm1 = nn.Identity()
