"""Mamba2: a stack of state-space mixers, with no MLP."""

import math
from dataclasses import dataclass
from typing import Any

from boostr.models.config import Config, Reader
from boostr.models.decoder import Decoder
from boostr.models.families import family
from boostr.models.layers import Block, Mamba2Mixer, RMSNorm


@dataclass(frozen=True, kw_only=True)
class Mamba2Config(Config):
    num_heads: int
    head_dim: int
    n_groups: int
    state_size: int
    conv_kernel: int
    chunk_size: int
    use_bias: bool
    use_conv_bias: bool
    layer_norm_epsilon: float
    residual_in_fp32: bool
    time_step_limit: tuple[float, float]
    time_step_min: float  # this and the next three shape fresh weights only
    time_step_max: float
    time_step_floor: float
    rescale_prenorm_residual: bool

    @classmethod
    def read(cls, keys: Reader) -> dict[str, Any]:
        hidden, groups = keys.size("hidden_size", 4096), keys.size("n_groups", 8)
        heads, head_dim = keys.size("num_heads", 128), keys.size("head_dim", 64)
        inner = int(keys.number("expand", 2) * hidden)
        limit = keys.numbers("time_step_limit", 2, (0.0, math.inf))
        keys.choice("hidden_act", "silu", ("silu", "swish"))
        if heads * head_dim != inner:
            raise keys.refuse(
                "num_heads", f"expand * hidden_size / head_dim = {inner / head_dim:g}"
            )
        if heads % groups:
            raise keys.refuse("n_groups", f"a divisor of the {heads} heads (absent, it is 8)")
        if limit[0] > limit[1]:
            raise keys.refuse("time_step_limit", "[low, high]")
        return dict(
            vocab_size=keys.size("vocab_size", 32768),
            hidden_size=hidden,
            num_hidden_layers=keys.size("num_hidden_layers", 64),
            tie_word_embeddings=keys.flag("tie_word_embeddings", False),
            initializer_range=keys.number("initializer_range", 0.1),
            num_heads=heads,
            head_dim=head_dim,
            n_groups=groups,
            state_size=keys.size("state_size", 128),
            conv_kernel=keys.size("conv_kernel", 4),
            chunk_size=keys.size("chunk_size", 256),
            use_bias=keys.flag("use_bias", False),
            use_conv_bias=keys.flag("use_conv_bias", True),
            layer_norm_epsilon=keys.number("layer_norm_epsilon", 1e-5),
            residual_in_fp32=keys.flag("residual_in_fp32", True),
            time_step_limit=limit,
            time_step_min=keys.number("time_step_min", 0.001, positive=True),
            time_step_max=keys.number("time_step_max", 0.1, positive=True),
            time_step_floor=keys.number("time_step_floor", 1e-4),
            rescale_prenorm_residual=keys.flag("rescale_prenorm_residual", False),
        )


@family(
    "mamba2",
    config=Mamba2Config,
    architecture="Mamba2ForCausalLM",
    prefixes={
        "embed_tokens": "backbone.embeddings",
        "layers": "backbone.layers",
        "norm": "backbone.norm_f",
    },
)
def mamba2(config: Mamba2Config) -> Decoder:
    dim, eps, depth = config.hidden_size, config.layer_norm_epsilon, config.num_hidden_layers

    def block() -> Block:
        mixer = Mamba2Mixer(
            dim,
            config.num_heads,
            config.head_dim,
            groups=config.n_groups,
            state_size=config.state_size,
            taps=config.conv_kernel,
            chunk_size=config.chunk_size,
            bias=config.use_bias,
            conv_bias=config.use_conv_bias,
            eps=eps,
            dt_limit=config.time_step_limit,
            dt_init=(config.time_step_min, config.time_step_max, config.time_step_floor),
            out_init_scale=depth**-0.5 if config.rescale_prenorm_residual else 1.0,
        )
        return Block(norm=RMSNorm(dim, eps), mixer=mixer)

    return Decoder(
        config,
        [block() for _ in range(depth)],
        RMSNorm(dim, eps),
        fp32_residual=config.residual_in_fp32,
        fp32_logits=True,
    )
