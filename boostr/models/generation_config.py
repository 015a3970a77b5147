"""The keys of a generation_config.json that affect which tokens are generated."""

from collections.abc import Mapping
from typing import Any

from boostr.models.reader import Reader

_TOKEN_IDS = "bos_token_id", "eos_token_id", "pad_token_id", "suppress_tokens"

# The keys that boostr implements, each with the option of `generate` that it sets.
_SAME_NAME = "max_new_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"
FOLLOWED = {key: key for key in _SAME_NAME} | {"stop_strings": "stop"}

# boostr's own key: the answers that a classifier is held to. `finetune` writes it.
LABELS = "classifier_labels"

# The keys that boostr does not implement, each with the value at which it has no effect.
UNIMPLEMENTED: dict[str, object] = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale"), 1),
    **dict.fromkeys(("penalty_alpha", "epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size"), 0),
    **dict.fromkeys(("top_h", "exponential_decay_length_penalty"), None),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id"), None),
    **{key: [] for key in ("bad_words_ids", "sequence_bias", "begin_suppress_tokens")},
}

GENERATION_KEYS = ("do_sample", *_TOKEN_IDS, *FOLLOWED, *UNIMPLEMENTED)


def check_types(values: Mapping[str, Any]) -> None:
    """Raise CheckpointError for a value of the wrong type. Generation checks ranges later."""
    keys = Reader(values)
    keys.get("do_sample", bool, False)
    if keys.has(LABELS):
        labels = values[LABELS]
        are_texts = isinstance(labels, list) and all(isinstance(x, str) and x for x in labels)
        keys.require(are_texts, LABELS, "a list of strings")
    for key in filter(keys.has, (*_TOKEN_IDS, *FOLLOWED)):
        items = value if isinstance(value := values[key], list | tuple) else [value]
        if key in _TOKEN_IDS:
            are_ids = all(type(item) is int and abs(item) < 2**31 for item in items)
            keys.require(are_ids, key, "a token id, or a list of them")
        elif key == "stop_strings":
            keys.require(all(isinstance(item, str) for item in items), key, "one or more strings")
        else:
            is_number = isinstance(value, int | float) and abs(value) < 2**31
            keys.require(is_number, key, "a number below 2**31")
