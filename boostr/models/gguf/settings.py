"""Rules that convert between a config and GGUF metadata, and those that several families share.

Keys are given without the architecture's name in front.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from boostr.errors import CheckpointError
from boostr.models.config import LIMITS
from boostr.models.reader import Count, Reader

Values = dict[str, Any]


class File(Reader):
    """A file's metadata and the names of its tensors. It notes which of them were read."""

    def __init__(
        self,
        values: Mapping[str, Any],
        prefix: str,
        tensors: Collection[str],
        read_tensor: Callable[[str], Tensor],
    ) -> None:
        super().__init__(values, prefix)
        self.tensors, self._read_tensor = tensors, read_tensor
        self.used: set[str] = set()
        self.implied: dict[str, Any] = {}  # a value for each key, or a function of the config
        self.blocks, most = self.get("block_count", int), LIMITS["num_hidden_layers"]
        self.require(self.blocks <= most, "block_count", f"at most {most:,}")
        # The last blocks may be a multi-token prediction head, which is no part of the model.
        self.layers = self.blocks - self.get("nextn_predict_layers", Count, 0)
        self.require(self.layers > 0, "nextn_predict_layers", "less than the number of blocks")

    def get(self, key: str, kind: Any, default: Any = None) -> Any:
        """A list with the same value for every layer counts as that value."""
        self.used.add(key)
        value = self.values.get(key)
        if isinstance(value, list) and value and value.count(value[0]) == len(value):
            return Reader({key: value[0]}, self.prefix).get(key, kind, default)
        return super().get(key, kind, default)

    def each_layer(self, key: str, kind: Any = Count) -> list[Any]:
        """Return a value for each layer, from a list or from one value for all."""
        if not isinstance(self.values.get(key), list):
            return [self.get(key, kind)] * self.layers
        self.used.add(key)
        listed = super().get(key, tuple[kind, ...])
        self.require(len(listed) >= self.layers, key, f"a list for all {self.layers} layers")
        return list(listed[: self.layers])

    def has_tensor(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self.tensors)

    def tensor(self, name: str) -> Tensor | None:
        """Read a tensor that holds settings, and not weights."""
        self.used.add(name)
        return self._read_tensor(name) if name in self.tensors else None


class Setting(NamedTuple):
    """`read` returns keys of a config.json, given the file and the keys that were read so far.

    `write` returns metadata, given the config. A value of None is left out, and a Tensor is written
    as a tensor. It raises CheckpointError if llama.cpp would run the model differently.
    """

    read: Callable[[File, Values], Values] = lambda file, values: {}
    write: Callable[[Any], Values] = lambda config: {}


def key(name: str, field: str, kind: Any = int, default: Any = None) -> Setting:
    """A key that holds a field. Its `default` may be a function of the values read so far."""

    def read(file: File, values: Values) -> Values:
        return {field: file.get(name, kind, default(values) if callable(default) else default)}

    return Setting(read, lambda config: {name: getattr(config, field)})


def optional(name: str, field: str, kind: type = int) -> Setting:
    """A key that is 0 or absent where the field is None."""
    return Setting(
        lambda file, values: {field: file.get(name, kind, 0) or None},
        lambda config: {name: getattr(config, field) or kind()},
    )


def implied(name: str, value: Any) -> Setting:
    """A key whose value is a constant or a function of the config. A file may leave it out."""

    def read(file: File, values: Values) -> Values:
        file.implied[name] = value
        return {}

    return Setting(read, lambda config: {name: value(config) if callable(value) else value})


def ignored(*names: str) -> Setting:
    """Keys that converters write, but that do not affect the logits."""

    def read(file: File, values: Values) -> Values:
        file.used.update(names)
        return {}

    return Setting(read)


def if_tensor(ending: str, field: str) -> Setting:
    """A flag that a file shows only by having a tensor."""
    return Setting(lambda file, values: {field: file.has_tensor(ending)})


def only(**fields: Any) -> Setting:
    """Fields of which llama.cpp implements only one value."""

    def write(config: Any) -> Values:
        for field, value in fields.items():
            if (own := getattr(config, field)) != value:
                raise CheckpointError(f"its {field} is {own}, and not {value}")
        return {}

    return Setting(lambda file, values: fields, write)


def needs(test: Callable[[Any], object], what: str) -> Setting:
    """Any other condition that a config must meet to be written."""

    def write(config: Any) -> Values:
        if not test(config):
            raise CheckpointError(f"it needs {what}")
        return {}

    return Setting(write=write)


def each_layer(config: Any, value: Callable[[int], Any]) -> list[Any]:
    return [value(layer) for layer in range(config.num_hidden_layers)]


def in_some_layers(name: str, field: str, has: Callable[[Any, int], bool]) -> Setting:
    """A list that holds a size for the layers that have a part, and 0 for the others."""

    def read(file: File, values: Values) -> Values:
        sizes = set(file.each_layer(name)) - {0}
        file.require(len(sizes) < 2, name, "the same in all the layers where it is not 0")
        return {field: max(sizes, default=1)}

    def write(config: Any) -> Values:
        return {name: each_layer(config, lambda i: getattr(config, field) * has(config, i))}

    return Setting(read, write)


def layer_types(flags: list[Any], if_set: str, otherwise: str = "full_attention") -> Values:
    return {"layer_types": [if_set if flag else otherwise for flag in flags]}


def periodic(file: File, name: str, period: int) -> list[bool]:
    """Read a flag for each layer. A number n stands for a flag in all but every nth layer."""
    if isinstance(file.values.get(name), list):
        return file.each_layer(name, bool)
    period = file.get(name, Count, period)
    return [not period or (layer + 1) % period > 0 for layer in range(file.layers)]


def windows(period: int) -> Setting:
    """Sliding windows, by default in all but the last layer of each `period`."""

    def read(file: File, values: Values) -> Values:
        window, flags = file.get(WINDOW, Count, 0), periodic(file, PATTERN, period)
        flags = [flag and window for flag in flags]
        return {"sliding_window": window or None} | layer_types(flags, "sliding_attention")

    def write(config: Any) -> Values:
        window = config.sliding_window or config.context_length
        return {WINDOW: window, PATTERN: each_layer(config, config.is_sliding)}

    return Setting(read, write)


def _read_no_window(file: File, values: Values) -> Values:
    is_short = 0 < file.get(WINDOW, Count, 0) < values["max_position_embeddings"]
    file.require(not is_short, WINDOW, "absent, since llama.cpp does not apply it")
    return {}


def refuse_window(config: Any) -> Values:
    if hasattr(config, "layer_window"):
        sizes = each_layer(config, config.layer_window)
    else:
        is_used = getattr(config, "use_sliding_window", True)
        sizes = [getattr(config, "sliding_window", None) if is_used else None]
    if short := [size for size in sizes if size and size < config.context_length]:
        raise CheckpointError(f"its sliding_window of {short[0]} is shorter than its context")
    return {}


def _write_context(config: Any) -> Values:
    """On loading, the context is multiplied by a linear scaling factor, but by no other kind."""
    is_linear = getattr(getattr(config, "rope_parameters", None), "rope_type", "") == "linear"
    length = config.max_position_embeddings if is_linear else config.context_length
    return {"context_length": length}


def usual_head_dim(values: Mapping[str, Any]) -> int:
    return int(values["hidden_size"] // values["num_attention_heads"])


def state_space(taps: str, state: str, heads: str, groups: str) -> tuple[Setting, ...]:
    """The sizes of Mamba2 or of a DeltaNet, given the config's fields for them."""
    names = "conv_kernel", "state_size", "time_step_rank", "group_count"
    fields = zip(names, (taps, state, heads, groups), strict=True)
    return tuple(key(f"ssm.{name}", field) for name, field in fields)


def inner_size(heads: str, head_dim: str) -> Setting:
    """The width of such a layer, for a config that has the width of one head."""

    def read(file: File, values: Values) -> Values:
        inner = file.get("ssm.inner_size", int)
        file.require(inner % values[heads] == 0, "ssm.time_step_rank", f"a divisor of {inner}")
        return {head_dim: inner // values[heads]}

    return Setting(read, lambda c: {"ssm.inner_size": getattr(c, heads) * getattr(c, head_dim)})


def _write_groups(config: Any) -> Values:
    """llama.cpp refuses to choose all of several groups, which is the same as having none."""
    groups = config.n_group, config.topk_group
    return dict(zip(_GROUPS, groups if groups[1] < groups[0] else (1, 1), strict=True))


WINDOW, PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
KV_COUNT, RMS_EPS = "attention.head_count_kv", "attention.layer_norm_rms_epsilon"
_GROUPS = {"expert_group_count": "n_group", "expert_group_used_count": "topk_group"}

CONTEXT = key("context_length", "max_position_embeddings")._replace(write=_write_context)
HEADS = key("attention.head_count", "num_attention_heads")
KV_HEADS = key(KV_COUNT, "num_key_value_heads", int, lambda values: values["num_attention_heads"])
MLP = key("feed_forward_length", "intermediate_size")
EPS = key(RMS_EPS, "rms_norm_eps", float)
ATTENTION = (
    CONTEXT,
    HEADS,
    key("attention.key_length", "head_dim", int, usual_head_dim),
    implied("attention.value_length", lambda config: config.head_dim),
)
TRANSFORMER = *ATTENTION, KV_HEADS, MLP, EPS
NO_WINDOW = Setting(_read_no_window, refuse_window)
BIASES = if_tensor("attn_output.bias", "attention_bias"), if_tensor("ffn_up.bias", "mlp_bias")
USUAL_HEAD_DIM = needs(
    lambda config: config.num_attention_heads * config.head_dim == config.hidden_size,
    "a head_dim of hidden_size over the heads",
)
# For layers with norms inside that have an eps of 1e-6, where llama.cpp uses the model's.
SMALL_EPS = needs(lambda config: config.rms_norm_eps <= 1e-5, "an rms_norm_eps of at most 1e-5")

EXPERTS = key("expert_count", "num_local_experts"), key("expert_used_count", "num_experts_per_tok")
EXPERT_WIDTH = key("expert_feed_forward_length", "moe_intermediate_size")
EXPERT_SCALE = key("expert_weights_scale", "routed_scaling_factor", float, 1.0)
EXPERT_NORM = key("expert_weights_norm", "norm_topk_prob", bool, False)
EXPERT_GROUPS = Setting(
    lambda file, values: {field: file.get(name, Count, 0) or 1 for name, field in _GROUPS.items()},
    _write_groups,
)
SOFTMAX, SIGMOID = implied("expert_gating_func", 1), implied("expert_gating_func", 2)


def has_experts(file: File) -> bool:
    return bool(file.values.get("expert_count"))
