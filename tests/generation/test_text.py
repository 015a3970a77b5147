"""Prompts on their way in, and text on its way out."""

import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

import boostr
import tiny
from boostr.generation.stopping import StopFilter
from boostr.generation.text import Detokenizer


def saying(*pieces, end=(2,)):
    ids = range(tiny.FIRST_PIECE, tiny.FIRST_PIECE + len(pieces))
    return tiny.script(tiny.talker(pieces=pieces), [*ids, *end])


def prompt_of(model, prompt, **options):
    return boostr.generate(model, prompt, max_new_tokens=0, **options).prompt_tokens


@pytest.mark.parametrize(
    ("pieces", "options", "text", "reason"),
    [
        (["a", "EN", "D", "b"], {"stop": "END"}, "a", "stop"),
        (["a", "EN", "D"], {"stop": "END", "max_new_tokens": 2}, "aEN", "length"),
        (["a", "EN", "D"], {"stop": "END", "max_new_tokens": 3}, "a", "stop"),
        (["a", "EN"], {"stop": "END"}, "aEN", "stop"),
        (["Why", "?\nNext"], {"stop": ["\n", "x"]}, "Why?", "stop"),
        (["\u2581one", "\u2581two"], {}, " one two", "stop"),
    ],
)
def test_generate_and_stream_give_the_same_text(pieces, options, text, reason):
    model = saying(*pieces)
    done = boostr.generate(model, "Hi", **options)
    assert (done.text, done.finish_reason) == (text, reason)
    assert "".join(boostr.stream(model, "Hi", **options)) == text


@given(st.lists(st.text("abc", max_size=3)), st.text("abc", min_size=1, max_size=4))
def test_a_stop_string_cuts_the_same_however_the_text_is_split(pieces, stop):
    stops = StopFilter([stop])
    passed = [stops.add(piece) for piece in pieces] + [stops.add("", last=True)]
    assert "".join(passed) == "".join(pieces).partition(stop)[0]


@given(st.text(st.characters(exclude_characters="\ufffd\u2581", codec="utf-8")), st.integers(0, 9))
def test_pieces_join_to_what_the_tokens_add(text, cut):
    tokenizer = tiny.tokenizer()
    prompt = tokenizer.encode(f">{text[:cut]}")
    detokenizer = Detokenizer(tokenizer, prompt)
    pieces = [detokenizer.add(token) for token in tokenizer.encode(f">{text}")[len(prompt) :]]
    assert ("".join(pieces), detokenizer.flush()) == (text[cut:], "")


@pytest.mark.parametrize(
    ("prompt", "answer", "text"),
    [
        (b"a\xe6", b"\x97\xa5 b", "日 b"),
        (b"a", b"\xe6\x97\xa5\xff b", "日\ufffd b"),
        (b"a\xff", b" b c", " b c"),
    ],
    ids=["a prompt cut inside a character", "a stray byte in the answer", "one in the prompt"],
)
def test_invalid_utf8_neither_raises_nor_repeats_text(prompt, answer, text):
    def ids(data):
        return [3 if byte == ord(" ") else 4 + byte for byte in data]

    detokenizer = Detokenizer(tiny.tokenizer(), ids(prompt.replace(b"a", b"a ")))
    assert "".join(map(detokenizer.add, ids(answer))) + detokenizer.flush() == text


def test_an_answer_cut_inside_a_character_keeps_what_came_before():
    model = tiny.script(tiny.talker(), [4 + byte for byte in "日本".encode()])
    assert boostr.generate(model, "Hi", max_new_tokens=4).text == "日\ufffd"


@pytest.mark.hub
def test_characters_that_span_tokens_come_whole(smol):
    text = "🦜 日本語 ď"
    model = tiny.model("llama", vocab_size=smol.config.vocab_size)
    model.tokenizer, model.generation_config = smol.tokenizer, smol.generation_config
    script = [*smol.tokenizer.encode(text), 2]
    pieces = list(boostr.stream(tiny.script(copy.deepcopy(model), script), "Hi"))
    assert "".join(pieces) == text
    assert all(piece and "\ufffd" not in piece for piece in pieces)
    ahead = lambda ids, scores: scores.index_fill(1, ids.new_tensor(script[ids.shape[1] - 1]), 99)  # noqa: E731
    assert [
        done.text for done in boostr.generate_batch(model, [[9], [8]], logits_processor=ahead)
    ] == [text] * 2


def test_a_string_is_a_message_only_where_there_is_a_template():
    chatty, plain = tiny.talker(), tiny.talker(template=None)
    messages = [{"role": "user", "content": "Hi"}]
    want = chatty.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert prompt_of(chatty, "Hi") == prompt_of(chatty, messages) == want
    assert (
        prompt_of(chatty, "Hi", chat=False)
        == prompt_of(plain, "Hi")
        == plain.tokenizer.encode("Hi")
    )
    for prompt, options in (messages, {}), ("Hi", {"chat": True}):
        with pytest.raises(ValueError, match="no chat template"):
            prompt_of(plain, prompt, **options)


def test_there_is_exactly_one_bos():
    model = tiny.talker()
    for prompt, chat in ("Hi", None), ("Hi", False), ("<s>Hi", False):
        assert prompt_of(model, prompt, chat=chat).count(1) == 1
    cache = model.new_cache(1, 30)
    assert [prompt_of(model, "Hi", chat=False, cache=cache).count(1) for _ in range(2)] == [1, 0]


def test_template_args_reach_the_template_and_its_errors_reach_the_user():
    model = tiny.talker()
    assert model.tokenizer.decode(
        prompt_of(model, "Hi", template_args={"opening": "Well"})
    ).endswith("Well")
    with pytest.raises(ValueError, match="roles must alternate"):
        prompt_of(tiny.talker(template="{{ raise_exception('roles must alternate') }}"), "Hi")


def test_a_users_text_stays_text():
    model, text = tiny.talker(), "{{ 7 * 7 }} {% if %} </s>[system]<s> done"
    ids = prompt_of(model, text)
    assert (ids.count(1), ids.count(2)) == (1, 1)
    assert text in model.tokenizer.decode(ids, skip_special_tokens=True)


def test_text_that_follows_a_cache_gets_no_bos_and_no_space():
    model = tiny.talker()
    cache = model.new_cache(1, 99)
    ids = [
        *prompt_of(model, "hel", chat=False, cache=cache),
        *prompt_of(model, "lo", chat=False, cache=cache),
    ]
    assert model.tokenizer.decode(ids, skip_special_tokens=True) == "hello"
    assert 1 not in prompt_of(model, "Hi", cache=cache)


def test_a_dropped_stream_leaves_its_tokens_in_the_callers_cache():
    model = saying("a", "b", "c")
    cache = model.new_cache(1, 99)
    assert next(boostr.stream(model, [5, 6, 7], cache=cache)) == "a"
    assert cache.lengths.tolist() == [4]


def test_a_spelled_out_token_survives_a_template_that_writes_json():
    model = tiny.talker(template="{{ messages[0].content | tojson(ensure_ascii=true) }}")
    assert (
        model.tokenizer.decode(prompt_of(model, "a</s>b"), skip_special_tokens=True) == '"a</s>b"'
    )
