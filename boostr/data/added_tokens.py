"""Adds tokens to a transformers tokenizer, once it is known that they will work."""

import copy
from collections.abc import Iterable
from typing import Any

from boostr.data.encoding import encode_sequel, special_tokens

# A key of the tokenizer's config. It lists the tokens that `add_tokens` made, which users' messages
# may hold even though they are special or look so.
OWN_TOKENS = "boostr_added_tokens"


def own_tokens(tokenizer: Any) -> list[str]:
    listed = getattr(tokenizer, "init_kwargs", {}).get(OWN_TOKENS)
    return [token for token in listed if isinstance(token, str)] if isinstance(listed, list) else []


def listed_tokens(tokens: Iterable[str] | str) -> list[str]:
    """Return the argument as a list without repeats, in an order that every process agrees on."""
    items = [*tokens] if isinstance(tokens, Iterable) and not isinstance(tokens, str) else [tokens]
    for token in items:
        if not isinstance(token, str) or not token:
            raise ValueError(f"a token must be a string that is not empty, not {token!r:.100}")
    return sorted(items) if isinstance(tokens, set | frozenset) else [*dict.fromkeys(items)]


class Extension:
    """A checked plan to add tokens, given whether each is special. Only `apply` changes anything.

    Raises ValueError for a token that the tokenizer cannot take.
    """

    def __init__(self, tokenizer: Any, tokens: dict[str, bool]) -> None:
        from tokenizers import AddedToken

        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ValueError(f"cannot add tokens to a {type(tokenizer).__name__}")
        self._tokenizer, vocabulary = tokenizer, tokenizer.get_vocab()
        self.first: int = max(vocabulary.values()) + 1  # the lowest id that is still free
        self.pieces = {token: encode_sequel(tokenizer, token) for token in tokens}  # as split now
        trial, specials = copy.deepcopy(tokenizer.backend_tokenizer), special_tokens(tokenizer)
        trial.no_padding()
        trial.no_truncation()
        self.ids = {
            token: ids[0]
            for token, ids in self.pieces.items()
            if len(ids) == 1 and _decodes_to(trial, ids[0], token)
        }
        for token in tokens:
            number = self.ids.get(token, vocabulary.get(token))
            if tokens[token] and number is not None and number not in specials:
                raise ValueError(
                    f"{token!r} is an ordinary token already, and making it special would hide it "
                    "in text. Spell it in another way, or add it with special=False"
                )
        # Unnormalised, a token is found in the raw text, which is how llama.cpp finds it.
        self._added = [
            AddedToken(token, special=special, normalized=False)
            for token, special in tokens.items()
            if token not in self.ids
        ]
        trial.add_tokens(self._added)
        for token in (added.content for added in self._added):
            self.ids[token] = number = trial.token_to_id(token)
            if not _decodes_to(trial, number, token):
                raise ValueError(
                    f"this tokenizer would decode the token {token!r} as "
                    f"{trial.decode([number], False)!r}, since it uses some of those characters "
                    "to stand for others. Spell the token without them"
                )

    def apply(self, end_token: str | None) -> None:
        tokenizer = self._tokenizer
        tokenizer.add_tokens(self._added)
        if end_token is not None:
            tokenizer.eos_token = end_token
        own = [added.content for added in self._added if added.content != end_token]
        if own := own_tokens(tokenizer) + own:
            tokenizer.init_kwargs[OWN_TOKENS] = own


def _decodes_to(core: Any, number: int, text: str) -> bool:
    """Decode the token twice over, since a decoder may drop the space at the start of a text."""
    decoded: str = core.decode([number, number], skip_special_tokens=False)
    return decoded.removesuffix(text) in (text, text.removeprefix(" "), f"{text} ")
