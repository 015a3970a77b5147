"""Multimodal checkpoints, of which boostr runs the language model. Saving copies the rest."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from boostr.models.reader import Reader

TOWERS = (
    *("visual", "vision_tower", "vision_embedder", "embed_vision", "multi_modal_projector"),
    *("audio_tower", "embed_audio"),
)
# For a language model's family: its tensors' names inside any wrapper, and the other parts.
SPELLINGS = {
    rf"^(model\.)?({'|'.join(TOWERS)})\.": None,
    r"^(model\.)?language_model\.(?=lm_head\.)": "",
    r"^(model\.)?language_model\.(model\.)?": "model.",
}
# The keys of a multimodal config that also apply to its language model.
_OUTER = "dtype", "torch_dtype", "tie_word_embeddings", "quantization_config", "eos_token_id"


@dataclass(frozen=True)
class Wrapper:
    """How a multimodal model holds its language model."""

    text_types: tuple[str, ...]  # the families that it may hold, the default first
    body: str = "model.language_model"  # the stored name of what Llama calls "model"
    head: str = "lm_head"
    overrides: Mapping[str, Any] = field(default_factory=dict)  # of keys that the wrapper ignores
    # Whether AutoModelForCausalLM opens the language model alone. An adapter has that one's names.
    opens_as_text: bool = False

    def text_config(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the language model's config, from the whole config.json."""
        text, key = Reader(values).inside("text_config"), "model_type"
        kind = text.get(key, str, self.text_types[0]) if self.text_types[1:] else self.text_types[0]
        text.require(kind in self.text_types, key, " or ".join(self.text_types))
        outer = {name: values[name] for name in _OUTER if values.get(name) is not None}
        return {**text.values, **outer, **self.overrides, key: kind}

    def stored_name(self, name: str) -> str:
        """Convert the name that a child of the decoder has in a checkpoint with no wrapper."""
        return self.head if name == "lm_head" else self.body + name.removeprefix("model")


WRAPPERS: dict[str, Wrapper] = {}  # by model_type; each family's file adds its own
