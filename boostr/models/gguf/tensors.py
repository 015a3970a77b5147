"""How GGUF stores a model's tensors, and the names that several families share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

Selection = Callable[[Any, Tensor], Tensor | Sequence[Tensor]]


class Change(NamedTuple):
    """A function of each value, which llama.cpp wants applied in advance, and its inverse."""

    to_file: Callable[[Tensor], Tensor]
    from_file: Callable[[Tensor], Tensor]


DECAY = Change(lambda log: -log.exp(), lambda rate: (-rate).log())
PLUS_ONE = Change(lambda weight: weight + 1, lambda weight: weight - 1)


@dataclass(frozen=True)
class Stored:
    """A tensor that a file does more than rename. In a stack, rows are those of each expert.

    Args:
        names: Its name in the file, or the names of the tensors that it is cut into.
        rows: Takes the config and the rows' numbers. Returns the rows of each tensor in the file,
            in its order and shape. Quantised rows move as they are.
        columns: The same for the columns, which can only be put in another order.
        change: What is done to the values.
        factor: Takes the config, and returns a multiplier for all rows or for each, which is folded
            into the values on writing. A model that is loaded must have multipliers of 1.
        transposed: Whether the first of two tensors has a transposed matrix for each head.
        needs_bias: Whether llama.cpp needs a bias, so that zeros are written if there is none.
        otherwise: Another form that is read, if a file lacks this one.
    """

    names: str | tuple[str, ...]
    rows: Selection | None = None
    columns: Callable[[Any, Tensor], Tensor] | None = None
    change: Change | None = None
    factor: Callable[[Any], float | Tensor] | None = None
    transposed: bool = False
    needs_bias: bool = False
    otherwise: "str | Stored | None" = None


Table = dict[str, str | Stored]


def halves(config: Any, rows: Tensor) -> Sequence[Tensor]:
    return rows.chunk(2)


def paired(config: Any, rows: Tensor, width: int | None = None) -> Tensor:
    """Put each head's rows j and j + width / 2 side by side, for a RoPE that turns neighbours."""
    heads, half = rows.view(-1, config.head_dim), (width or config.head_dim) // 2
    pairs = torch.stack([heads[:, :half], heads[:, half : 2 * half]], -1)
    return torch.cat([pairs.flatten(1), heads[:, 2 * half :]], 1).flatten()


def attention(path: str = ".self_attn", rows: Selection | None = None) -> Table:
    """`rows` is for the queries and the keys."""
    return {
        **{f"{path}.{x}_proj": Stored(f"attn_{x}", rows) for x in "qk"},
        **{f"{path}.{x}_norm": f"attn_{x}_norm" for x in "qk"},
        f"{path}.v_proj": "attn_v",
        f"{path}.o_proj": "attn_output",
    }


def mlp(
    path: str, suffix: str = "", names: Sequence[str] = ("gate_proj", "up_proj", "down_proj")
) -> Table:
    """The suffix is "_exps" for a stack of experts, and "_shexp" for a shared one."""
    kinds = zip(names, ("gate", "up", "down"), strict=True)
    return {f"{path}.{name}": f"ffn_{kind}{suffix}" for name, kind in kinds}


def experts(path: str, **options: Any) -> Table:
    return {
        f"{path}.gate": "ffn_gate_inp",
        f"{path}.gate.e_score_correction_bias": "exp_probs_b.bias",
        **mlp(f"{path}.experts", "_exps", **options),
        **mlp(f"{path}.shared_experts", "_shexp"),
    }


def mamba(path: str, groups: str) -> Table:
    """`groups` is the config's field for the number of groups."""
    return {
        f"{path}.in_proj": "ssm_in",
        f"{path}.conv1d": Stored("ssm_conv1d", needs_bias=True),
        f"{path}.dt_bias": "ssm_dt.bias",
        f"{path}.A_log": Stored("ssm_a", lambda c, rows: rows[:, None], change=DECAY),
        f"{path}.D": Stored("ssm_d", lambda c, rows: rows[:, None]),
        f"{path}.norm": Stored("ssm_norm", lambda c, rows: rows.view(getattr(c, groups), -1)),
        f"{path}.out_proj": "ssm_out",
    }


def plus_one(table: Table) -> Table:
    """Return the table for a family whose norms multiply by 1 + weight."""
    norms = {own: name for own, name in table.items() if own.endswith("norm")}
    return table | {own: Stored(str(name), change=PLUS_ONE) for own, name in norms.items()}


ENDS: Table = {"embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output"}
TRANSFORMER: Table = {
    **ENDS,
    ".input_layernorm": "attn_norm",
    **attention(),
    ".post_attention_layernorm": "ffn_norm",
    **mlp(".mlp"),
}
PAIRED_TRANSFORMER = TRANSFORMER | attention(rows=paired)
POST_NORMS: Table = {
    ".post_attention_layernorm": "post_attention_norm",
    ".pre_feedforward_layernorm": "ffn_norm",
    ".post_feedforward_layernorm": "post_ffw_norm",
}
