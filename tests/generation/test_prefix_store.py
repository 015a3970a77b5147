"""An engine rereads only what changed, within its budget, and answers as if it had read it all."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import boostr
import tiny
import zoo
from boostr.generation.prefix_store import PrefixStore
from boostr.models.segments import Snapshot, all_layers

ANSWER = dict(max_new_tokens=3, ignore_eos=True, logprobs=True, speculate=False)


def ids(count, seed=0):
    return random.Random(seed).choices(range(5, 90), k=count)


def like_fresh(engine, model, prompt, **options):
    """Return how many tokens were cached, after checking the answer against `generate`."""
    got = engine.generate(prompt, **ANSWER | options)
    want = boostr.generate(model, prompt, **ANSWER | options)
    assert got.tokens == want.tokens
    assert got.logprobs == pytest.approx(want.logprobs, abs=2e-4)
    return got.cached_tokens


@pytest.fixture
def small(monkeypatch):
    """Slices, snapshots and the first rows have 16 tokens, in place of 512."""
    for name in "prefill._CHUNK", "reader.SNAPSHOT_EVERY":
        monkeypatch.setattr(f"boostr.generation.{name}", 16)
    monkeypatch.setattr("boostr.generation.shared_runner.HUGE_PAGE_LENGTH", 16)


@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_every_family_goes_on_from_near_an_edit(family, small):
    model, prompt = zoo.model(family).eval(), ids(28)
    with boostr.Engine(model) as engine:
        engine.generate(prompt, max_new_tokens=1)
        assert 25 - 16 < like_fresh(engine, model, [*prompt[:25], 3, *prompt[26:]]) <= 25


def test_an_edit_at_3900_of_4000_tokens_rereads_at_most_512_before_it():
    model = zoo.model("bamba", max_position_embeddings=4096).eval()
    prompt = ids(4000)
    with boostr.Engine(model) as engine:
        engine.generate(prompt, max_new_tokens=1)
        assert like_fresh(engine, model, [*prompt[:3900], 3, *prompt[3901:]]) == 4000 - 128
        assert 3400 - 512 < like_fresh(engine, model, [*prompt[:3400], 3]) <= 3400


@pytest.mark.parametrize("speculate", [False, True])
@pytest.mark.parametrize("family", ["llama", "mamba2", "gemma3_text"])
def test_an_answer_is_kept_too_with_snapshots_along_it(family, speculate, small):
    model = zoo.model(family).eval()
    with boostr.Engine(model) as engine:
        done = engine.generate(ids(5) * 2, max_new_tokens=60, ignore_eos=True, speculate=speculate)
        whole = done.prompt_tokens + done.tokens
        assert like_fresh(engine, model, [*whole, 3]) == 69
        assert 50 - 16 < like_fresh(engine, model, [*whole[:50], 3]) <= 50


def test_a_hybrid_rereads_only_the_turn_that_was_edited():
    model = tiny.talker("mamba2")
    chat = [{"role": ("user", "assistant")[n % 2], "content": f"{n}" * 40} for n in range(9)]
    before = len(boostr.generate(model, chat[:-1], max_new_tokens=0).prompt_tokens)
    with boostr.Engine(model) as engine:
        assert like_fresh(engine, model, chat) == 0
        cached = like_fresh(engine, model, [*chat[:-1], {"role": "user", "content": "No."}])
    assert cached == before - len(" [assistant]")


def test_recurrent_state_is_kept_where_prompts_part():
    model, opening = zoo.model("mamba2").eval(), ids(100)
    with boostr.Engine(model) as engine:
        cached = [like_fresh(engine, model, opening + [n] * 9) for n in (91, 92, 93)]
    assert cached == [0, 0, 100]


ROPES = {
    "longrope": dict(short_factor=[1.0] * 6, long_factor=[4.0] * 6, factor=4.0),
    "dynamic": dict(factor=4.0),
}


@pytest.mark.parametrize("kind", ROPES)
def test_keys_are_shared_only_between_lengths_that_rope_scales_alike(kind):
    rope = dict(rope_type=kind, rope_theta=1e4, **ROPES[kind])
    rope |= dict(original_max_position_embeddings=32) if kind == "longrope" else {}
    limit = 128 if kind == "longrope" else 32
    model, prompt = (
        tiny.model("llama", rope_parameters=rope, max_position_embeddings=limit),
        ids(60),
    )
    with boostr.Engine(model) as engine:
        assert like_fresh(engine, model, prompt[:20]) == 0
        assert like_fresh(engine, model, prompt[:30], max_new_tokens=8) == 20  # it crosses over
        assert like_fresh(engine, model, prompt[:50]) == 0
        assert like_fresh(engine, model, [*prompt[:45], 3, *prompt[46:50]]) == 45
        assert like_fresh(engine, model, prompt) == (50 if kind == "longrope" else 0)
        assert like_fresh(engine, model, prompt[:25]) == 24
        done = engine.generate(prompt[:30], **ANSWER | dict(max_new_tokens=8))
        like_fresh(engine, model, done.prompt_tokens + done.tokens)


def test_eight_bit_keys_are_kept_with_their_scales():
    model = tiny.model("llama")
    model.kv_dtype = "int8"
    with boostr.Engine(model) as engine:
        assert [like_fresh(engine, model, ids(n)) for n in (20, 30)] == [0, 20]


def test_histories_that_begin_alike_are_held_once():
    with boostr.Engine(tiny.model("llama")) as engine:
        engine.generate(ids(400), max_new_tokens=1)
        first = engine.stats()["prefix_bytes"]
        for seed in range(1, 9):
            engine.generate(ids(395) + ids(5, seed), max_new_tokens=1)
        assert first < engine.stats()["prefix_bytes"] < 1.5 * first


def test_snapshots_are_thinned_before_the_end_of_a_history_is_dropped(small):
    model, prompt = zoo.model("mamba2").eval(), ids(160)
    cache = model.new_cache(1, 1)
    budget = 4 * Snapshot(cache, 0, all_layers(cache)).size + 20_000
    with boostr.Engine(model, cache_bytes=budget) as engine:
        engine.generate(prompt, max_new_tokens=1)
        store = engine._worker._driver.runner.reader.store
        lengths = sorted(length for node in store._nodes for length in node.snapshots)
        assert store.size <= budget and len(lengths) == 4 and lengths[-1] == 160
        assert max(b - a for a, b in zip([0, *lengths], lengths, strict=False)) <= 64
        assert like_fresh(engine, model, [*prompt, 3]) == 160


@pytest.fixture(scope="module", params=["llama", "gemma3_text", "bamba"])
def kept_model(request):
    return zoo.model(request.param).eval()


@settings(max_examples=15)
@given(st.lists(tiny.sentences(), min_size=2, max_size=6), st.sampled_from([30_000, 10**5, 10**7]))
@torch.no_grad()
def test_whatever_is_saved_and_dropped_a_restored_row_is_right(kept_model, sentences, budget):
    model, store = kept_model, PrefixStore(budget)
    for tokens in sentences + sentences[:1]:
        cache = model.new_cache(1, len(tokens))
        store.restore("key", tokens[:-1], cache)
        assert cache.length() == store.find("key", tokens[:-1])[0]
        while (at := cache.length()) < len(tokens):
            piece = torch.tensor([tokens[at : at + 11]])
            logits = model(piece, cache=cache, output_hidden_states=True).logits
            store.save("key", tokens[: cache.length()], cache, 0)
        tiny.assert_matches(logits[0, -1], model(torch.tensor([tokens])).logits[0, -1])
        parts = [part for node in store._nodes for part in (node, *node.snapshots.values())]
        assert sum(part.size for part in parts) == store.size <= budget
        assert store.find("other", tokens) == (0, 0)


def train(model):
    optimizer, tokens = torch.optim.AdamW(model.parameters(), 0.05, fused=True), tiny.ids(1, 9)
    with torch.enable_grad():
        model(tokens, labels=tokens).loss.backward()
    optimizer.step()


CHANGES = {
    "trained": train,
    "one value": lambda m: m.layers[0].self_attn.v_proj.weight.detach()[0, 0].add_(9),
    "through data": lambda m: m.layers[0].self_attn.v_proj.weight.data.mul_(2),
    "layers swapped": lambda m: m.layers.append(m.layers.pop(0)),
    "layer removed": lambda m: m.layers.pop(0),
    "dtype": lambda m: m.double(),
    "keys in int8": lambda m: setattr(m, "kv_dtype", "int8"),
    "adapted": lambda m: boostr.add_lora(m),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_is_not_answered_from_what_it_read_before(change):
    model = tiny.model("llama")
    with boostr.Engine(model) as engine:
        assert [like_fresh(engine, model, ids(20)) for _ in range(2)] == [0, 19]
        CHANGES[change](model)
        assert [like_fresh(engine, model, ids(20)) for _ in range(2)] == [0, 19]
        engine.forget_prefixes()
        assert like_fresh(engine, model, ids(20)) == 0


def test_nothing_is_reused_while_a_layer_has_a_hook():
    model, strength = tiny.model("llama"), [1.0]
    with boostr.Engine(model) as engine:
        like_fresh(engine, model, ids(20))
        with model.layers[0].register_forward_hook(lambda _, __, out: out + strength[0]):
            for strength[0] in 1.0, -1.0:
                assert like_fresh(engine, model, ids(20)) == 0
        assert [like_fresh(engine, model, ids(20)) for _ in range(2)] == [0, 19]


def test_the_attributes_of_a_users_layer_are_watched():
    class Shifted(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner, self.shift = inner, 1.0

        def forward(self, x):
            return self.inner(x) + self.shift

    model = tiny.model("llama")
    model.layers[0].mlp = layer = Shifted(model.layers[0].mlp)
    with boostr.Engine(model) as engine:
        assert [like_fresh(engine, model, ids(20)) for _ in range(2)] == [0, 19]
        layer.shift = -1.0
        assert like_fresh(engine, model, ids(20)) == 0


def test_a_row_that_began_before_a_change_is_not_kept():
    model = tiny.model("llama")

    def edit(tokens, scores):
        if tokens.shape[1] == 21:
            CHANGES["through data"](model)
        return scores

    with boostr.Engine(model) as engine:
        engine.generate(ids(20), logits_processor=edit, **ANSWER)
        assert like_fresh(engine, model, ids(20)) == 0
