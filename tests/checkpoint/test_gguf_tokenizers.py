import json

import gguf
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers
from tokenizers import pre_tokenizers as cuts
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN2
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN35

import boostr
import ggufs
import tiny
from boostr import CheckpointError
from boostr.checkpoint.gguf import tokenizer_reading as reading
from boostr.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS
from boostr.checkpoint.gguf.tokenizer_writing import end_token_metadata, tokenizer_metadata
from boostr.checkpoint.light_tokenizer import LightTokenizer

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
LLAMA3 = QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
WORDS = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]%s[\p{Ll}\p{Lm}\p{Lo}\p{M}]%s"
O200K = "".join(WORDS % tuple(n) + "(?i:'s|'t|'re|'ve|'m|'ll|'d)?|" for n in ("*+", "+*"))
O200K += r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# DeepSeek's files spell line ends as themselves, and not as escapes.
DEEPSEEK = [p.replace(r"\r\n", "\r\n") for p in PRE_TOKENIZERS["deepseek-v3"].patterns]
PRE = "tokenizer.ggml.pre"
TAGS = "<|stop|> a<think>b</s>c <s> "
SHUFFLED = "".join(ggufs.TEXT[start * 37 % len(ggufs.TEXT) :][:5] for start in range(150))
TEXT = f" {ggufs.TEXT}{TAGS}{SHUFFLED}\u00df"
ORIGINALS = {
    "gpt-2": ggufs.byte_level,
    "olmo": lambda: ggufs.byte_level(nfc=True),
    "qwen2": lambda: ggufs.byte_level(QWEN2, nfc=True),
    "llama-bpe": lambda: ggufs.byte_level(LLAMA3, whole_words=True, bos=True),
    "dbrx": lambda: ggufs.byte_level(cuts.Split(Regex(LLAMA3), "removed", invert=True)),
    "smollm": lambda: ggufs.byte_level(cuts.Digits(individual_digits=True), gpt2=True),
    "qwen35": lambda: ggufs.byte_level(QWEN35, nfc=True),
    "gpt-4o": lambda: ggufs.byte_level(O200K),
    "deepseek-v3": lambda: ggufs.byte_level(*DEEPSEEK),
    "default": ggufs.sentencepiece,
}


def saved_with(tokenizer, folder, **generation):
    model = ggufs.model(num_hidden_layers=1)
    model.tokenizer, model.generation_config = tokenizer, generation
    return ggufs.saved(model, folder)


@pytest.fixture(scope="module", params=ORIGINALS)
def case(request, tmp_path_factory):
    original = ORIGINALS[request.param]()
    path = saved_with(original, tmp_path_factory.mktemp("tokenizer"))
    assert gguf.GGUFReader(path).fields[PRE].contents() == request.param
    return original, path, boostr.load(path).tokenizer


def test_llama_cpp_gives_the_originals_tokens(case):
    original, path, _ = case
    assert ggufs.their_tokens(path, TEXT) == original.encode(TEXT)


@given(st.lists(st.sampled_from([*TEXT.split(" "), " ", "  ", "e\u0301"]) | st.text(max_size=3)))
def test_a_loaded_tokenizer_is_the_original(case, parts):
    (original, _, loaded), text = case, "".join(parts)
    ids = original.encode(text)
    assert loaded.encode(text) == ids
    for skip in True, False:
        assert loaded.decode(ids, skip) == original.decode(ids, skip)


def test_the_light_tokenizer_does_as_the_whole_one(case):
    _, path, whole = case
    (lazy := boostr.load(path).metadata.load_tokenizer).lighten()
    light, ids = lazy(), whole.encode(TEXT)
    assert isinstance(light, LightTokenizer)
    assert light.encode(TEXT) == ids and light.encode("a", False) == whole.encode("a", None, False)
    assert all(light.decode(ids, skip) == whole.decode(ids, skip) for skip in (True, False))
    assert light.init_kwargs.items() <= whole.init_kwargs.items()
    for name in vars(light).keys() - {"backend_tokenizer", "init_kwargs"}:
        assert getattr(light, name) == getattr(whole, name), name


@pytest.mark.parametrize(
    "own", ["A", {"default": "A", "tool_use": "B"}, {"default": "A", "x": "C"}]
)
def test_the_light_tokenizer_picks_templates_as_transformers_does(own):
    (whole := ggufs.byte_level()).chat_template = own
    light = LightTokenizer(whole.backend_tokenizer, {}, own)
    for asked in (None, None), (None, [{}]), ("x", None), ("D", [{}]):
        assert light.get_chat_template(*asked) == whole.get_chat_template(*asked)


def test_each_known_pre_tokenizer_cuts_as_llama_cpp_does(tmp_path):
    path, found = saved_with(ggufs.byte_level(), tmp_path), set()
    # The first name of each is the oldest. The llama.cpp that CI installs predates minicpm5.
    oldest = {way: name for name, way in reversed(PRE_TOKENIZERS.items())}
    for name in sorted({*oldest.values()} - {"minicpm5"}):
        named = ggufs.edited(path, {PRE: name, "tokenizer.ggml.add_bos_token": None})
        ids = boostr.load(named).tokenizer.encode(TEXT)
        assert ids == ggufs.their_tokens(named, TEXT), name
        found.add(tuple(ids))
    assert len(found) >= 10  # the text tells them apart


@pytest.mark.parametrize("keys", [{PRE: "newest"}, {PRE: None}, {"tokenizer.ggml.model": "t5"}])
def test_an_unknown_tokenizer_is_not_guessed(tmp_path, keys):
    model = boostr.load(ggufs.edited(saved_with(ggufs.byte_level(), tmp_path), keys))
    assert len(boostr.generate(model, [5, 6], max_new_tokens=2, ignore_eos=True).tokens) == 2
    with pytest.raises(CheckpointError, match=f"model.gguf.*{next(iter(keys))}.*tokenizer="):
        boostr.generate(model, "a")


def lowercasing():
    (tokenizer := ggufs.byte_level()).backend_tokenizer.normalizer = normalizers.Lowercase()
    return tokenizer


def word_level():
    core = Tokenizer(models.WordLevel({"a": 0}, "a"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: ggufs.byte_level(r"\d\d"), "no name in llama.cpp for its pre-tokenizer"),
        (lambda: ggufs.byte_level(cuts.Punctuation()), "Punctuation"),
        (lambda: ggufs.byte_level(cuts.ByteLevel(add_prefix_space=False)), "no name in llama.cpp"),
        (lowercasing, "Lowercase"),
        (word_level, "WordLevel"),
    ],
)
def test_a_tokenizer_that_llama_cpp_lacks_is_refused(tmp_path, make, words):
    with pytest.raises(CheckpointError, match=words):
        saved_with(make(), tmp_path)


def test_what_gguf_cannot_say_of_a_tokenizer_is_told(tmp_path):
    original = ggufs.sentencepiece(as_in_transformers=True)
    with pytest.warns(UserWarning, match="for text that starts with a space and text after a spec"):
        path = saved_with(original, tmp_path)
    assert boostr.load(path).tokenizer.encode(ggufs.TEXT) == original.encode(ggufs.TEXT)
    with pytest.warns(UserWarning, match="one score"):
        flat = ggufs.edited(path, {"tokenizer.ggml.scores": [-1000.0] * ggufs.VOCAB})
        assert boostr.load(flat).tokenizer.encode(ggufs.TEXT) == original.encode(ggufs.TEXT)
    (stripping := ggufs.byte_level()).add_tokens([AddedToken("<end>", rstrip=True)])
    with pytest.warns(UserWarning, match="strips spaces"):
        saved_with(stripping, tmp_path)
    with pytest.warns(UserWarning, match="NFC"):
        saved_with(ggufs.byte_level(LLAMA3, nfc=True), tmp_path)


def test_templates_ends_and_sampling_come_back(tmp_path):
    original, messages = ggufs.byte_level(), [{"role": "user", "content": "the fox"}]
    original.chat_template = {"default": tiny.TEMPLATE, "tool_use": "tools"}
    sampling = dict(do_sample=True, temperature=0.7, top_k=20, top_p=0.8, repetition_penalty=1.1)
    with pytest.raises(boostr.CheckpointError, match=r"three end tokens, so \[9\]"):
        saved_with(original, tmp_path, eos_token_id=[2, 7, 1, 8, 9], **sampling)
    model = boostr.load(saved_with(original, tmp_path, eos_token_id=[2, 7, 1, 8], **sampling))
    assert model.generation_config == dict(bos_token_id=0, eos_token_id=[1, 7, 8, 2], **sampling)
    assert model.tokenizer.chat_template == original.chat_template
    want = original.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert boostr.generate(model, messages, max_new_tokens=1).prompt_tokens == want
    greedy = boostr.load(saved_with(original, tmp_path, temperature=0.7))
    assert greedy.generation_config.keys() == {"bos_token_id", "eos_token_id"}


def test_an_ordinary_token_in_a_special_role_stays_ordinary(tmp_path):
    original = ggufs.byte_level()
    keys = {"tokenizer.ggml.padding_token_id": original.convert_tokens_to_ids("e")}
    model = boostr.load(ggufs.edited(saved_with(original, tmp_path), keys))
    assert model.tokenizer.encode(TEXT) == original.encode(TEXT)


def test_the_tokenizer_is_the_same_after_a_save_as_safetensors(case, tmp_path):
    original, path, _ = case
    boostr.save(boostr.load(path), tmp_path)
    assert boostr.load(tmp_path).tokenizer.encode(TEXT) == original.encode(TEXT)


def described(original, family="", size=ggufs.VOCAB):
    """Return a tokenizer's metadata, the notes on it, and the tokenizer that it loads as."""
    metadata = tokenizer_metadata(original, size, notes := [], family)
    return metadata, " ".join(notes), reading.read_tokenizer(metadata, "a file")


def test_other_rules_are_written_under_a_name_that_gives_the_same_tokens():
    original = ggufs.byte_level(QWEN2.replace(r"|\p{N}|", r"|\p{N}{1}|"))
    _, notes, loaded = described(original)
    assert "the same tokens on sample text" in notes
    assert loaded.encode(TEXT) == original.encode(TEXT)
    metadata, notes, _ = described(ggufs.byte_level(cuts.Punctuation()), "falcon_h1")
    assert metadata[PRE] == "falcon-h1" and "splits some text unlike" in notes


def test_ignore_merges_matters_only_for_words_that_the_merges_miss():
    original = ggufs.byte_level(O200K, whole_words=True)
    metadata, notes, _ = described(original)
    assert (metadata[PRE], notes) == ("gpt-4o", "")
    whole = json.loads(original.backend_tokenizer.to_str())
    whole["model"]["merges"] = whole["model"]["merges"][:10]
    core = Tokenizer.from_str(json.dumps(whole))
    assert "ignore_merges" in described(transformers.TokenizersBackend(tokenizer_object=core))[1]


def gemma():
    """Like Gemma 3's, it has added tokens for a run of spaces, and past the model's embedding."""
    model = json.loads(ggufs.sentencepiece().backend_tokenizer.to_str())["model"]
    merges = [*map(tuple, model["merges"])]
    original = transformers.GemmaTokenizer(model["vocab"], merges, add_bos_token=True)
    original.add_tokens([AddedToken("\u2581\u2581", normalized=False)])
    size = len(original)
    original.add_special_tokens({"extra_special_tokens": ["<image>"]})
    return original, size


@pytest.mark.parametrize(("family", "kind"), [("gemma3_text", "llama"), ("gemma4_text", "gemma4")])
def test_gemmas_tokenizer_comes_back(family, kind):
    original, size = gemma()
    metadata, notes, loaded = described(original, family, size)
    assert metadata["tokenizer.ggml.model"] == kind
    assert notes == "the model has no embedding for '<image>', so that token is left out"
    assert gguf.TokenType.USER_DEFINED not in metadata["tokenizer.ggml.token_type"]
    assert loaded.encode(TEXT) == (ids := original.encode(TEXT))
    assert loaded.decode(ids) == original.decode(ids)


def test_phi3s_tokens_strip_the_spaces_after_them(tmp_path):
    original = ggufs.sentencepiece()
    stripping = [AddedToken(t, rstrip=True, normalized=False) for t in ("</s>", "<|user|>")]
    original.add_tokens([*stripping, AddedToken("<|endoftext|>", normalized=False)], True)
    model = ggufs.model(num_hidden_layers=1, vocab_size=len(original))
    model.tokenizer, text = original, "<|user|>\n the</s> fox<|endoftext|>\nthe"
    path = ggufs.saved(model, tmp_path)
    assert boostr.load(path).tokenizer.encode(text) == original.encode(text)
    assert ggufs.their_tokens(path, text) == original.encode(text)


@pytest.mark.parametrize(
    ("tokens", "ends"),
    [
        ("<|endoftext|> <|return|> <|end|> <|call|> <|start|>", [0, 1, 3]),
        ("<|endoftext|> <|end|> <|user|>", [0, 1]),
        ("<eos> </s> <end_of_turn> <turn|> <|turn> <|tool_response>", [0, 2, 3, 5]),
        ("<|im_end|> <|im_start|> </s> <|file_sep|>", [0, 2, 3]),
    ],
)
def test_answers_end_where_llama_cpp_ends_them(tokens, ends):
    keys = {"model": "gpt2", "tokens": tokens.split(), "token_type": [3] * len(tokens.split())}
    metadata = {reading.PREFIX + key: value for key, value in keys.items()}
    assert reading.Vocabulary(metadata).config_ids()["eos_token_id"] == ends
    metadata |= end_token_metadata({"eos_token_id": ends}, metadata)
    assert reading.Vocabulary(metadata).config_ids()["eos_token_id"] == ends
