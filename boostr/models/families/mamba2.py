"""Mamba2: a stack of state-space mixers, with no MLP."""

import math
from typing import Any

from boostr.models.config import Config
from boostr.models.decoder import Decoder
from boostr.models.families.common import Silu, check_mamba
from boostr.models.gguf import Architecture, File, Setting, settings, tensors
from boostr.models.layers import Block, Branch, Mamba2Mixer, RMSNorm
from boostr.models.reader import Positive, Reader
from boostr.models.registry import family

NAMES = {
    "embed_tokens": "backbone.embeddings",
    "layers": "backbone.layers",
    "norm": "backbone.norm_f",
}
_SPELLINGS = {
    r"^model\.(?=backbone\.|lm_head\.)": "",  # in some Codestral checkpoints
    r"^backbone\.embedding\.": "backbone.embeddings.",  # in state-spaces' checkpoints
}


class MixerConfig(Config):
    """The Mamba2 settings that mamba2 and nemotron_h share."""

    n_groups: int = 8
    conv_kernel: int = 4
    chunk_size: int = 256
    use_bias: bool = False
    use_conv_bias: bool = True
    layer_norm_epsilon: float = 1e-5
    time_step_limit: tuple[float, float] = (0.0, math.inf)
    time_step_min: Positive = 0.001  # this and the next three only affect initialisation
    time_step_max: Positive = 0.1
    time_step_floor: float = 1e-4
    rescale_prenorm_residual: bool = False

    def norm(self) -> RMSNorm:
        return RMSNorm(self.hidden_size, self.layer_norm_epsilon)

    def mamba(self, heads: int, head_dim: int, state_size: int) -> Mamba2Mixer:
        return Mamba2Mixer(
            self.hidden_size,
            heads,
            head_dim,
            groups=self.n_groups,
            state_size=state_size,
            taps=self.conv_kernel,
            chunk_size=self.chunk_size,
            bias=self.use_bias,
            conv_bias=self.use_conv_bias,
            eps=self.layer_norm_epsilon,
            dt_limit=self.time_step_limit,
            dt_init=(self.time_step_min, self.time_step_max, self.time_step_floor),
            out_init_scale=self.num_hidden_layers**-0.5 if self.rescale_prenorm_residual else 1.0,
        )

    @property
    def _padding_idx(self) -> None:
        return None


class Mamba2Config(MixerConfig):
    vocab_size: int = 32768
    hidden_size: int = 4096
    num_hidden_layers: int = 64
    initializer_range: float = 0.1
    hidden_act: Silu = "silu"
    num_heads: int = 128
    head_dim: int = 64
    state_size: int = 128
    residual_in_fp32: bool = True
    peft_refuses = ("out_proj",)

    def _check(self, keys: Reader) -> None:
        heads = int(keys.get("expand", float, 2) * self.hidden_size) / self.head_dim
        expected = f"expand * hidden_size / head_dim = {heads:g}"
        keys.require(self.num_heads == heads, "num_heads", expected)
        check_mamba(keys, "n_groups", self.n_groups, self.num_heads, self.time_step_limit)


def _read_expand(file: File, values: dict[str, Any]) -> dict[str, Any]:
    inner, hidden = values["num_heads"] * values["head_dim"], values["hidden_size"]
    return {"expand": inner / hidden if inner % hidden else inner // hidden}


GGUF_TENSORS = tensors.ENDS | {".norm": "attn_norm"} | tensors.mamba(".mixer", "n_groups")
GGUF_LIMITS = settings.only(use_bias=False, time_step_limit=(0.0, math.inf))
GGUF = Architecture(
    "mamba2",
    GGUF_TENSORS,
    (
        *settings.state_space("conv_kernel", "state_size", "num_heads", "n_groups"),
        settings.inner_size("num_heads", "head_dim"),
        settings.key(settings.RMS_EPS, "layer_norm_epsilon", float),
        GGUF_LIMITS,
        settings.implied("feed_forward_length", 0),
        settings.implied("attention.head_count", 0),
        settings.ignored("context_length"),
        # Mamba2 has no limit on the length, but llama.cpp needs a number.
        Setting(_read_expand, lambda config: {"context_length": 1 << 20}),
    ),
)


@family("mamba2", architecture="Mamba2ForCausalLM", names=NAMES, spellings=_SPELLINGS, gguf=GGUF)
def mamba2(config: Mamba2Config) -> Decoder:
    sizes = config.num_heads, config.head_dim, config.state_size
    blocks = [
        Block(Branch(norm=config.norm(), mixer=config.mamba(*sizes)))
        for _ in range(config.num_hidden_layers)
    ]
    return Decoder(
        config, blocks, config.norm(), fp32_residual=config.residual_in_fp32, fp32_logits=True
    )
