"""A tokenizer as llguidance sees it."""

from collections.abc import Collection
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from boostr.data.added_tokens import own_tokens
from boostr.data.encoding import special_tokens
from boostr.errors import CheckpointError

# Building one takes up to a second, so each tokenizer's last one is cached.
_vocabularies: "WeakKeyDictionary[Any, tuple[object, Vocabulary]]" = WeakKeyDictionary()


class Vocabulary:
    """The tokens behind `size` logits, of which `ends` may end an answer."""

    def __init__(self, tokenizer: Any, size: int, ends: list[int]) -> None:
        from llguidance import LLTokenizer, TokenizerWrapper

        self.size, self.ends = size, ends
        adapter = _TokenizerAdapter(tokenizer, size)
        wrapper, slices = TokenizerWrapper(adapter), LLTokenizer.json_slices()
        self.tokens = LLTokenizer(wrapper, eos_token=ends or adapter.eos_token_id, slices=slices)
        added, whole = tokenizer.added_tokens_decoder.items(), set(adapter.special_token_ids)
        # The tokens that match no text, which a grammar has to name by id.
        self.markers: dict[str, int] = {token.content: n for n, token in added if n in whole}

    @staticmethod
    def of(tokenizer: Any, size: int, ends: Collection[int]) -> "Vocabulary":
        # An ordinary token cannot be an end, since the answer itself may need it.
        special = sorted({*ends, tokenizer.eos_token_id} & special_tokens(tokenizer).keys())
        purpose = len(tokenizer), size, special
        made_for, vocabulary = _vocabularies.get(tokenizer, (None, None))
        if vocabulary is None or made_for != purpose:
            vocabulary = Vocabulary(tokenizer, size, special)
            _vocabularies[tokenizer] = purpose, vocabulary
        return vocabulary

    @cached_property
    def blanks(self) -> NDArray[np.bool_]:
        """A mask [V] of the tokens that are whitespace."""
        return np.array([self.tokens.decode_bytes([i]).isspace() for i in range(self.size)])


class _TokenizerAdapter:
    """A tokenizer for llguidance: each token's bytes, and tokens for forced text such as keys."""

    bos_token_id = None

    def __init__(self, tokenizer: Any, size: int) -> None:
        from llguidance.hf import from_tokenizer

        try:
            self._plain = plain = from_tokenizer(tokenizer, slices=[])
        except ValueError as error:
            raise CheckpointError(
                f"json_schema and other constraints cannot use this tokenizer: {error}"
            ) from None
        textual = set(tokenizer.get_vocab().values()) - special_tokens(tokenizer).keys()
        # llguidance takes any added token in angle brackets for special, even one that is a label.
        names = {*own_tokens(tokenizer)}
        own = {i for i, token in tokenizer.added_tokens_decoder.items() if token.content in names}
        self._textual = textual = {i for i in textual if i in own or not plain.is_special_token(i)}
        # llguidance needs an end token, so one more id stands in where there is none.
        self.eos_token_id = max(size, plain.vocab_size)
        ids = range(self.eos_token_id + 1)
        self.tokens = [plain.decode_bytes([i]) if i in textual else b"<%d>" % i for i in ids]
        self.special_token_ids = [i for i in ids if i not in textual]

    def __call__(self, text: bytes) -> list[int]:
        """Tokenise as usual, or greedily if that alters the text or gives a special token."""
        ids = self._plain.tokenize_bytes(text)
        if self._plain.decode_bytes(ids) != text or not self._textual.issuperset(ids):
            return self._plain.greedy_tokenize(text.decode())
        return ids
