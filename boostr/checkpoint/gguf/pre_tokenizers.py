"""How byte-level BPE tokenizers cut a text into words. A GGUF file only names the way."""

from dataclasses import dataclass

_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _MARKS = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_ENDINGS = "'s|'t|'re|'ve|'m|'ll|'d"

DIGIT = r"\p{N}"
GPT2 = rf"{_ENDINGS}| ?\p{{L}}+| ?\p{{N}}+|{_MARKS}|\s+(?!\S)|\s+"
_QWEN2, _LLAMA3 = (
    rf"(?i:{_ENDINGS})|{_LEAD}\p{{L}}+|{digits}|{_MARKS}[\r\n]*|{_SPACES}"
    for digits in (DIGIT, DIGIT + "{1,3}")
)
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|{DIGIT}|{_MARKS}[\r\n/]*|{_SPACES}"
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # each cuts the pieces of the one before
    whole_words: bool = False  # a word in the vocabulary is one token, whatever the merges say
    nfc: bool = False  # the original composes accents first, though llama.cpp does not
    adds_bos: bool = False  # unless the file says


# Of several names for one, the first is written.
PRE_TOKENIZERS = {
    name: way
    for names, way in {
        "gpt-2 phi-2": PreTokenizer((GPT2,)),
        "olmo mpt": PreTokenizer((GPT2,), nfc=True),
        "smollm starcoder refact": PreTokenizer((DIGIT, GPT2)),
        "command-r": PreTokenizer((DIGIT, GPT2), nfc=True),
        "llama-bpe llama3 llama-v3": PreTokenizer((_LLAMA3,), whole_words=True, adds_bos=True),
        "dbrx smaug-bpe": PreTokenizer((_LLAMA3,)),
        "qwen2 deepseek-r1-qwen": PreTokenizer((_QWEN2,), nfc=True),
        "stablelm2": PreTokenizer((_QWEN2,)),
        "tekken": PreTokenizer((_TEKKEN,), whole_words=True, adds_bos=True),
        "deepseek-coder": PreTokenizer(("[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, DIGIT)),
    }.items()
    for name in names.split()
}
