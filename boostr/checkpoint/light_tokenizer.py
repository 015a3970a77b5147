"""As much of a transformers tokenizer as generation uses, without importing transformers."""

from collections.abc import Mapping, Sequence
from typing import Any


class LightTokenizer:
    """Wraps a `tokenizers.Tokenizer`. `named` has the text of `bos_token` and the like."""

    def __init__(
        self, core: Any, named: Mapping[str, str], chat_template: str | dict[str, str] | None
    ) -> None:
        self.backend_tokenizer, self.chat_template = core, chat_template
        self.special_tokens_map = dict(named)
        self.init_kwargs: dict[str, Any] = {}  # other keys of a tokenizer's config
        self.added_tokens_decoder = core.get_added_tokens_decoder()
        self.bos_token_id, self.eos_token_id, self.unk_token_id = (
            core.token_to_id(named[name]) if name in named else None
            for name in ("bos_token", "eos_token", "unk_token")
        )

    def encode(self, text: str, add_special_tokens: bool = True, **_: Any) -> list[int]:
        return list(self.backend_tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False, **_: Any) -> str:
        return str(self.backend_tokenizer.decode(ids, skip_special_tokens=skip_special_tokens))

    def get_chat_template(self, given: str | None, tools: object) -> str:
        """`given` is a template, or the name of one. By default, the tokenizer's is returned."""
        if not isinstance(own := self.chat_template, dict):
            return given or own or ""
        if given is not None:
            return own.get(given, given)
        if (name := "tool_use" if tools is not None and "tool_use" in own else "default") in own:
            return own[name]
        raise ValueError(f"there is no default chat template; choose one of {sorted(own)}")
