"""The regexes by which byte-level BPE splits text into words. A GGUF file only gives their name."""

from dataclasses import dataclass
from typing import Any

from tokenizers import Regex
from tokenizers.pre_tokenizers import ByteLevel, Sequence, Split

_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _MARKS = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_ENDINGS = "'s|'t|'re|'ve|'m|'ll|'d"

DIGIT, DIGITS, _THREE_DIGITS = r"\p{N}", r"\p{N}+", r"\p{N}{1,3}"
GPT2 = rf"{_ENDINGS}| ?\p{{L}}+| ?\p{{N}}+|{_MARKS}|\s+(?!\S)|\s+"
_QWEN2, _LLAMA3, _MINICPM5 = (
    rf"(?i:{_ENDINGS})|{_LEAD}\p{{L}}+|{digits}|{_MARKS}[\r\n]*|{_SPACES}"
    for digits in (DIGIT, _THREE_DIGITS, DIGITS)
)
_QWEN35 = (  # combining marks count as letters
    rf"(?i:{_ENDINGS})|{_LEAD}[\p{{L}}\p{{M}}]+|{DIGIT}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*"
    f"|{_SPACES}"
)
_SEED = rf"(?i:{_ENDINGS})|{_LEAD}\p{{L}}+|{DIGIT}| ?[^\s\p{{L}}\p{{N}}\r\n]+|{_SPACES}"
_TEKKEN, _O200K = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}|{digits}"
    rf"|{_MARKS}[\r\n/]*|{_SPACES}"
    for ending, digits in (("", DIGIT), (f"(?i:{_ENDINGS})?", _THREE_DIGITS))
)

_NEWLINE, _CJK = r"[\r\n]", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
# Most of Unicode's letters that have a case.
_CASED = (
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373"
    "\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5"
    "\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba"
    "\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45"
    "\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe"
    "\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134"
    "\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee"
    "\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf"
    "\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f"
    "\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_PUNCTUATION = "!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002"
_DEEPSEEK_CODER = _NEWLINE, r"\s?\p{L}+", r"\s?\p{P}+", _CJK, DIGIT
_DEEPSEEK_LLM = _NEWLINE, rf"\s?[{_CASED}]+", rf"\s?[{_PUNCTUATION}]+", r"\s+$", _CJK, DIGITS
_DEEPSEEK_V3 = (
    _THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
)


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # each splits the pieces that the one before has made
    whole_words: bool = False  # a word in the vocabulary is one token, whatever the merges say
    nfc: bool = False  # the original normalises to NFC first, though llama.cpp does not
    adds_bos: bool = False  # the default, where the file does not say

    def build(self) -> Any:
        splits = [Split(Regex(pattern), "isolated") for pattern in self.patterns]
        return Sequence([*splits, ByteLevel(add_prefix_space=False, use_regex=False)])


# Where several names mean the same, the first is the one that is written.
PRE_TOKENIZERS = {
    name: splitter
    for names, splitter in {
        "gpt-2 phi-2 gigachat a.x-4.0 mellum trillion granite-docling": PreTokenizer((GPT2,)),
        "olmo mpt": PreTokenizer((GPT2,), nfc=True),
        "smollm starcoder refact minerva-7b mellum2": PreTokenizer((DIGIT, GPT2)),
        "command-r": PreTokenizer((DIGIT, GPT2), nfc=True),
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2 pixtral midm-2.0": PreTokenizer(
            (_LLAMA3,), whole_words=True, adds_bos=True
        ),
        "glm4 glm5": PreTokenizer((_LLAMA3,), whole_words=True),
        "dbrx smaug-bpe chatglm-bpe": PreTokenizer((_LLAMA3,)),
        "qwen2 deepseek-r1-qwen": PreTokenizer((_QWEN2,), nfc=True),
        "stablelm2 megrez kormo": PreTokenizer((_QWEN2,)),
        "qwen35": PreTokenizer((_QWEN35,), nfc=True),
        "seed-coder": PreTokenizer((_SEED,)),
        "minicpm5": PreTokenizer((_THREE_DIGITS, _MINICPM5), whole_words=True),
        "tekken": PreTokenizer((_TEKKEN,), whole_words=True, adds_bos=True),
        "gpt-4o llama4 kanana2": PreTokenizer((_O200K,)),
        "deepseek-coder": PreTokenizer(_DEEPSEEK_CODER),
        "deepseek-llm": PreTokenizer(_DEEPSEEK_LLM),
        "deepseek-v3 joyai-llm": PreTokenizer(_DEEPSEEK_V3),
    }.items()
    for name in names.split()
}
