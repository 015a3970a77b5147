"""OLMo 3: OLMo 2 with sliding windows in three layers of four. RoPE is scaled only in the rest."""

from dataclasses import replace
from typing import Any

from boostr.models.config import DERIVED, Config
from boostr.models.decoder import Decoder
from boostr.models.families import olmo2
from boostr.models.families.common import ATTENTION_KINDS, WindowsConfig, read_ropes, with_ropes
from boostr.models.families.olmo2 import Olmo2Config
from boostr.models.gguf import ropes, settings
from boostr.models.layers import Rope, RopeConfig
from boostr.models.reader import Positive, Reader
from boostr.models.registry import family

_THETA = 5e5


class Olmo3Config(Olmo2Config, WindowsConfig):
    sliding_rope: RopeConfig = DERIVED  # `rope_parameters` is for full attention

    @classmethod
    def _read(cls, keys: Reader) -> dict[str, Any]:
        fields = super()._read(keys)
        return fields | {"sliding_rope": cls._read_both(keys, fields)[1]}

    @classmethod
    def _read_rope(cls, keys: Reader, fields: dict[str, Any]) -> RopeConfig:
        return cls._read_both(keys, fields)[0]

    @classmethod
    def _read_both(cls, keys: Reader, fields: dict[str, Any]) -> tuple[RopeConfig, ...]:
        """As in transformers, a top-level `rope_theta` is not for the windows."""
        flat = keys.inside("rope_parameters").values if keys.has("rope_parameters") else {}
        if flat.keys().isdisjoint(ATTENTION_KINDS):  # early releases of transformers 5 saved this
            keys = Reader({**keys.values, "rope_parameters": flat and {"full_attention": flat}})
        defaults = {"rope_theta": keys.get("rope_theta", Positive, _THETA)}, {"rope_theta": _THETA}
        return read_ropes(keys, (fields, fields), defaults)

    def to_dict(self) -> dict[str, Any]:
        values, ropes = Config.to_dict(self), (self.rope_parameters, self.sliding_rope)
        return with_ropes(values, ropes) if values.get("rope_parameters") else values

    def _is_sliding_by_default(self, layer: int) -> bool:
        return (layer + 1) % 4 > 0


GGUF = replace(
    olmo2.GGUF,
    settings=(
        *olmo2.GGUF_SETTINGS,
        settings.windows(4),
        *ropes.two_ropes(lambda config: (config.rope_parameters, config.sliding_rope)),
        settings.needs(
            lambda config: config.sliding_rope.rope_theta == config.rope_parameters.rope_theta,
            "the same rope_theta in all layers",
        ),
    ),
    loads=lambda file: bool(file.values.get(settings.WINDOW)),
)


@family("olmo3", architecture="Olmo3ForCausalLM", gguf=GGUF)
def olmo3(config: Olmo3Config) -> Decoder:
    both = Rope(config.rope_parameters), Rope(config.sliding_rope)
    return config.decoder(
        lambda i: config.post_norm_block(both[config.is_sliding(i)], config.layer_window(i))
    )
