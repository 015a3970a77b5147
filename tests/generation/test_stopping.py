"""Every way of saying that an answer ends here, and of going on from a cache."""

import dataclasses
import json

import pytest
import torch

import boostr
import tiny
from boostr.generation.text import Detokenizer

A, B, TURN, OTHER = 4 + ord("a"), 4 + ord("b"), tiny.FIRST_PIECE, tiny.FIRST_PIECE + 1


def talker(template=tiny.TEMPLATE):
    model = tiny.talker(template=template, pieces=["<|turn|>", "<|other|>"])
    model.tokenizer.add_special_tokens({"extra_special_tokens": ["<|turn|>", "<|other|>"]})
    return model


def answers(model, prompt, script, **options):
    """Alone and in a batch."""

    def follow(ids, scores):
        at = ids.shape[1] - lengths.setdefault("prompt", ids.shape[1])
        return scores.index_fill(1, ids.new_tensor(script[min(at, len(script) - 1)]), 1e4)

    lengths, options = {}, dict(logits_processor=follow, max_new_tokens=8, **options)
    results = (
        boostr.generate(model, prompt, **options),
        *boostr.generate_batch(model, [prompt], **options),
    )
    [(text, reason)] = {(done.text, done.finish_reason) for done in results}
    assert "".join(boostr.stream(model, prompt, **options)) == text
    return text, reason


@pytest.mark.parametrize("prompt", ["Hi", [5, 6]])
@pytest.mark.parametrize("place", ["tokenizer", "template", "config"])
def test_an_end_token_counts_wherever_the_checkpoint_names_it(place, prompt, tmp_path):
    closing = "<|turn|>" if place == "template" else "{{ eos_token }}"
    model = talker(tiny.TEMPLATE.replace("{{ eos_token }}", closing))
    if place == "tokenizer":
        model.tokenizer.eos_token = "<|turn|>"
    if place == "config":
        model.config = dataclasses.replace(model.config, source={"eos_token_id": [2, TURN]})
    boostr.save(model, tmp_path)
    script = [A, OTHER, A, TURN, B]
    assert answers(boostr.load(tmp_path), prompt, script) == ("aa", "stop")
    assert answers(boostr.load(tmp_path), prompt, script, ignore_eos=True) == ("aabbbb", "length")


def test_the_configs_end_token_serves_if_the_generation_config_has_none(tmp_path):
    tiny.saved(tmp_path, "llama", eos_token_id=7)
    (tmp_path / "generation_config.json").write_text("{}")
    done = boostr.generate(tiny.script(boostr.load(tmp_path), [5, 7, 5]), [5])
    assert (done.tokens, done.finish_reason) == ([5], "stop")


def test_the_checkpoints_suppressed_tokens_are_never_chosen(tmp_path):
    model = talker()
    [best] = boostr.generate(model, "Hi", max_new_tokens=1).tokens
    model.generation_config["suppress_tokens"] = [best, 10**6]
    boostr.save(model, tmp_path)
    [done] = boostr.generate_batch(boostr.load(tmp_path), ["Hi"], max_new_tokens=1)
    logits = model(torch.tensor([done.prompt_tokens])).logits[0, -1]
    assert [best, *done.tokens] == logits.topk(2).indices.tolist()


def test_a_stale_id_in_the_config_ends_nothing():
    model = talker()
    model.config = dataclasses.replace(model.config, source={"eos_token_id": A})
    assert answers(model, "Hi", [A, B, 2]) == ("ab", "stop")


@pytest.mark.parametrize(
    ("stop", "text"), [("<|turn|>", "a"), ("a<|turn|>b", ""), ("<|turn|>a", "abb"), ("turn", "abb")]
)
def test_a_stop_string_may_spell_a_special_token(stop, text):
    assert answers(talker(), "Hi", [A, TURN, B, B, 2], stop=stop) == (text, "stop")


def test_the_callers_stop_strings_join_the_checkpoints():
    model = talker()
    model.generation_config["stop_strings"] = ["b"]
    assert answers(model, "Hi", [A, B, A, 2], stop="x") == ("a", "stop")
    assert answers(model, "Hi", [A, B, A, 2], stop=[]) == ("aba", "stop")


def test_options_that_could_have_no_effect_are_refused():
    with pytest.raises(ValueError, match="outside the vocabulary"):
        boostr.generate(talker(), "Hi", stop_tokens=[999])
    with pytest.raises(ValueError, match="for logprobs, use generate"):
        boostr.stream(talker(), "Hi", logprobs=True)


@pytest.mark.parametrize("token", [TURN, 4 + 0xFF], ids=["special", "stray byte"])
def test_a_run_of_tokens_with_no_text_is_decoded_in_linear_time(token, monkeypatch):
    tokenizer, counts = talker().tokenizer, []
    decode = tokenizer.decode
    monkeypatch.setattr(
        tokenizer, "decode", lambda ids, **o: counts.append(len(ids)) or decode(ids, **o)
    )
    detokenizer = Detokenizer(tokenizer, [A])
    text = "".join(map(detokenizer.add, [token] * 1000)) + detokenizer.flush()
    assert text == "\ufffd" * 1000 * (token != TURN) and max(counts) < 200


USER = {"role": "user", "content": "Hi"}


@pytest.mark.parametrize("form", ["messages", "ids", "only what is new"])
@pytest.mark.parametrize("family", tiny.CONFIGS)
def test_a_chat_goes_on_from_its_cache(family, form):
    model = tiny.talker(family)
    cache, letters = model.new_cache(1, 200), torch.arange(tiny.FIRST_PIECE) // 20 == 5
    options = dict(max_new_tokens=4, logits_processor=lambda _, s: s + 100 * letters, logprobs=True)
    first = boostr.generate(model, [USER], cache=cache, **options)
    history = [USER, {"role": "assistant", "content": first.text}, USER]
    want = boostr.generate(model, history, **options)
    prompt = {"messages": history, "ids": want.prompt_tokens}.get(form, "Hi")
    got = boostr.generate(model, prompt, cache=(cache := cache.fork()), **options)
    assert got.tokens == want.tokens and got.logprobs == pytest.approx(want.logprobs, abs=1e-4)
    assert cache.lengths.tolist() == [len(want.prompt_tokens) + 4]


def test_a_history_that_parts_from_the_cache_is_refused(no_grad):
    model = tiny.talker()
    model(torch.arange(5, 35)[None], cache=(cache := model.new_cache(1, 200)))
    for prompt in [*range(5, 30), 1], [USER, {"role": "assistant", "content": "Yo"}, USER]:
        with pytest.raises(ValueError, match="repeats a history"):
            boostr.generate(model, prompt, cache=cache)
    boostr.generate(model, [*range(5, 40)], cache=cache, max_new_tokens=0)
    assert cache.lengths.tolist() == [35]


SYSTEM = {"role": "system", "content": "Be brief."}


def test_a_row_keeps_its_conversation_through_a_larger_cache():
    model = tiny.talker()
    one, two = model.new_cache(1, 200), model.new_cache(2, 200)
    boostr.generate(model, [USER], cache=one, max_new_tokens=3)
    two.copy_row(0, one)
    two.reorder_rows([1, 0])
    got, want = (
        boostr.generate(model, "Hi", cache=c, max_new_tokens=3) for c in (two.select([1]), one)
    )
    assert (got.prompt_tokens, got.tokens) == (want.prompt_tokens, want.tokens)


def test_a_turn_follows_a_prefilled_system_message(no_grad):
    model = tiny.talker()
    model.tokenizer.chat_template = (
        "{% if messages[0].role != 'system' %}Default.{% endif %}" + model.tokenizer.chat_template
    )
    ids = model.tokenizer.apply_chat_template([SYSTEM], return_dict=False)
    model(torch.tensor([ids]), cache=(cache := model.new_cache(1, 200)))
    got = boostr.generate(model, "Hi", cache=cache, max_new_tokens=3)
    want = boostr.generate(model, [SYSTEM, USER], max_new_tokens=3)
    assert cache.known_ids() == want.prompt_tokens + want.tokens and got.tokens == want.tokens


def test_a_chat_cannot_start_again_in_its_cache_but_can_be_regenerated():
    model = tiny.talker()
    options = dict(cache=(cache := model.new_cache(1, 200)), max_new_tokens=3, ignore_eos=True)
    first = boostr.generate(model, [SYSTEM, USER], **options)
    with pytest.raises(ValueError, match="no system message"):
        boostr.generate(model, [SYSTEM, USER | {"content": "Yo"}], **options)
    cache.trim(0, length := len(first.prompt_tokens))
    with pytest.raises(ValueError, match=f"trim the cache to {length - 1} tokens"):
        boostr.generate(model, [SYSTEM, USER], **options)
    cache.trim(0, length - 1)
    assert boostr.generate(model, [SYSTEM, USER], **options).tokens == first.tokens


def test_a_transformers_model_and_its_option_names_get_a_hint():
    theirs = tiny.oracle("llama")
    for call in (
        lambda: boostr.generate(theirs, [1]),
        lambda: boostr.score(theirs, [1], [[2]]),
        lambda: boostr.finetune(theirs, [[1, 2]], None),
        lambda: boostr.add_lora(theirs),
        lambda: boostr.quantize(theirs, "int8"),
        lambda: boostr.perplexity(theirs, [1, 2]),
    ):
        with pytest.raises(TypeError, match=r"boostr\.load"):
            call()
    with pytest.raises(TypeError, match="did you mean 'lr'"):
        boostr.finetune(tiny.model("llama"), [[1, 2]], None, learning_rate=1e-3)


@pytest.mark.parametrize("special", [False, True])
def test_a_schema_holds_from_the_end_of_an_opened_reasoning_block(special):
    model = tiny.talker(pieces=["</think>"])
    if special:
        model.tokenizer.add_special_tokens({"extra_special_tokens": ["</think>"]})
    spell = lambda text: [4 + byte for byte in text.encode()]  # noqa: E731
    script = [*spell("Hm{"), tiny.FIRST_PIECE, *spell("\n\n[1]"), 2]
    options = dict(json_schema={"type": "array"}, template_args={"opening": "<think>\n"})
    done = boostr.generate(tiny.script(model, script), "Hi", **options)
    assert (done.tokens, done.finish_reason) == (script[:-1], "stop")
    assert (json.loads(done.text), done.reasoning) == ([1], "Hm{")
    assert "".join(boostr.stream(model, "Hi", **options)) == done.text
