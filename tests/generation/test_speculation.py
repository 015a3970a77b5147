"""Speculation changes no result. Here it is forced, with drafts that are right only in part."""

import copy
import gc
import itertools
import random
import weakref
from collections import Counter
from dataclasses import dataclass

import pytest
import torch

import boostr
import tiny
import zoo
from boostr.generation import speculation
from boostr.generation.api import started
from boostr.generation.conversation import Conversation
from boostr.generation.draft_policy import MODEL, NGRAMS, PLAIN, Plan, Policy
from boostr.generation.model_drafter import ModelDrafter
from boostr.generation.options import resolve
from boostr.generation.request import Request
from boostr.generation.runner import Runner
from boostr.generation.scheduler import Scheduler
from boostr.models import Cache
from boostr.models.layers import Block, Branch
from boostr.models.state import State
from boostr.runtime.backoff import Backoff

PROMPT = [5, 6, 7, 8, 9, 5, 6, 7]
GREEDY = dict(max_new_tokens=40, ignore_eos=True)
SAMPLED = GREEDY | dict(temperature=1.0, top_k=20, seed=1)


class Forced:
    """Replaces the policy and the head. After `answer`, the head knows what is coming."""

    def __init__(self):
        self.lengths, self.sequence, self.errs = [4, 8], None, True
        self.passes, self.seen = 0, []

    def choose(self, policy, match, room, *_):
        length = self.lengths[self.passes % len(self.lengths)]
        if length > room or not policy._plain or not (match or policy.record):
            return PLAIN
        return Plan(length, MODEL if policy.record else NGRAMS)

    def observe(self, start, hidden):
        self.seen += [(start + number, state) for number, state in enumerate(hidden)]

    def draft(self, tokens, count):
        coming = enumerate(self.sequence[len(tokens) :][:count], len(tokens))
        return [token ^ (self.errs and at % 13 in (0, 2, 7)) for at, token in coming]

    def answer(self, model, prompt, **options):
        done = boostr.generate(model, prompt, speculate=False, **options)
        self.sequence = done.prompt_tokens + done.tokens + [3] * 16
        return done


@pytest.fixture
def forced(monkeypatch):
    own, tentative = Forced(), Cache.tentative

    def counted(cache):
        own.passes += 1
        return tentative(cache)

    monkeypatch.setattr(Cache, "tentative", counted)
    monkeypatch.setattr(Policy, "choose", lambda *args: own.choose(*args))
    monkeypatch.setattr(speculation, "own_drafter", lambda _: own if own.sequence else None)
    return own


def finished(model, prompt, **options):
    request, pieces = started(model, prompt, resolve(model, options), trusted=True)
    list(pieces)
    return request


def assert_holds(model, cache, ids):
    assert cache.length() == len(ids) and cache.known_ids() == ids
    with torch.no_grad():
        want = model(torch.tensor([[*ids, 1]])).logits[:, -1]
        tiny.assert_matches(model(torch.tensor([[1]]), cache=cache).logits[:, -1], want)


@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_every_family_gives_the_same_greedy_tokens(family, forced):
    model, forced.lengths = zoo.model(family).eval(), [4]
    options = dict(max_new_tokens=24, ignore_eos=True, logprobs=True, repetition_penalty=1.5)
    want = forced.answer(model, PROMPT, **options)
    request = finished(model, PROMPT, speculate=True, **options)
    assert request.tokens == want.tokens
    assert request.completion().logprobs == pytest.approx(want.logprobs, abs=1e-4)
    assert 0 < request.accepted[MODEL] < request.drafted[MODEL]


@pytest.mark.parametrize("source", ["text", "head", "self"])
def test_a_seed_gives_the_same_tokens(model, source, forced):
    options = SAMPLED | dict(top_k=2, max_new_tokens=80)
    want = forced.answer(model, PROMPT, **options)
    forced.sequence = forced.sequence if source == "head" else None
    request = finished(model, PROMPT, speculate=model if source == "self" else True, **options)
    assert request.tokens == want.tokens
    assert 0 < request.accepted.total() < request.drafted.total()


def test_sampling_keeps_the_distribution_though_the_draft_is_always_the_same(forced):
    model, count = tiny.model("llama", vocab_size=3, pad_token_id=None), 400
    forced.lengths, forced.sequence, forced.errs = [4], [0] * 20, False
    options = dict(max_new_tokens=5, temperature=1, ignore_eos=True, speculate=True)
    seen = Counter(
        tuple(boostr.generate(model, [1], seed=seed, **options).tokens[-3:])
        for seed in range(count)
    )
    assert forced.passes >= count
    texts = torch.tensor([[1, *ids] for ids in itertools.product(range(3), repeat=5)])
    with torch.no_grad():
        logprobs = model(texts).logits[:, :-1].log_softmax(-1).gather(2, texts[:, 1:, None])
    expected = count * logprobs.sum((1, 2)).exp().view(9, 27).sum(0)
    observed = torch.tensor([seen[ids] for ids in itertools.product(range(3), repeat=3)])
    assert ((observed - expected) ** 2 / expected).sum() < 54.1  # chi-squared: 26 degrees, 0.999


@pytest.mark.parametrize("limit", ["max_new_tokens", "stop_tokens", "context", "cache"])
def test_an_answer_ends_at_the_same_token(limit, forced):
    forced.errs = False
    for count in range(9, 14):
        context = len(PROMPT) + count if limit == "context" else 512
        model = tiny.model("llama", max_position_embeddings=context)
        options = SAMPLED | dict(top_k=0, max_new_tokens=count if limit[0] == "m" else 40)
        whole = forced.answer(model, PROMPT, **options).tokens
        if limit == "stop_tokens":
            options["stop_tokens"] = whole[count]
        answers = []
        for speculate in False, True:
            cache = model.new_cache(1, len(PROMPT) + count) if limit == "cache" else None
            answers += [boostr.generate(model, PROMPT, speculate=speculate, cache=cache, **options)]
        assert answers[0] == answers[1] and len(answers[0].tokens) <= count
    assert forced.passes


@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_rope_changes_its_frequencies_at_the_same_token(kind, forced):
    if kind == "longrope":
        model = zoo.model("phi3")
        switch = model.config.rope_switch_length
    else:
        rope = dict(rope_type="dynamic", factor=8.0, rope_theta=100.0)
        model, switch = tiny.model("llama", max_position_embeddings=24, rope_parameters=rope), 24
    options = SAMPLED | dict(max_new_tokens=switch + 8, logprobs=True)
    forced.lengths = [4]
    want = forced.answer(model, [1, 2], **options)
    got = boostr.generate(model, [1, 2], speculate=True, **options)
    assert forced.passes and got.tokens == want.tokens and len(got.tokens) > switch
    assert got.logprobs == pytest.approx(want.logprobs, abs=1e-4)


def test_a_processor_is_called_once_for_each_real_token(model, forced):
    def run(speculate):
        calls = []
        record = lambda ids, scores: calls.append((ids, scores)) or scores.roll(1)  # noqa: E731
        options = SAMPLED | dict(logits_processor=record, repetition_penalty=1.3)
        if speculate:
            return boostr.generate(model, PROMPT, speculate=True, **options), calls
        return forced.answer(model, PROMPT, **options), calls

    model.generation_config["suppress_tokens"] = [*range(40)]
    (want, wanted_calls), (got, calls) = run(False), run(True)
    assert got == want and forced.passes
    tiny.assert_matches(calls, wanted_calls)


@pytest.mark.parametrize("rule", ["stop", "json_schema"])
def test_a_stream_gives_the_same_pieces(rule, forced):
    model = tiny.talker(pieces=["a", "b", "c"])
    model.generation_config["suppress_tokens"] = [*range(132, 260)]  # bytes outside ASCII
    options = SAMPLED | dict(ignore_eos=False, top_k=0, max_new_tokens=60)
    if rule == "stop":
        options["stop"] = forced.answer(model, "Hi", **options).text[20:23]
    else:
        options["json_schema"] = {"type": "array", "items": {"type": "boolean"}, "minItems": 4}
    forced.answer(model, "Hi", **options)
    want = list(boostr.stream(model, "Hi", speculate=False, **options))
    assert list(boostr.stream(model, "Hi", speculate=True, **options)) == want and forced.passes


def test_a_callers_cache_holds_just_the_tokens_given_out(model, forced):
    forced.errs, forced.lengths = False, [8]
    tokens = forced.answer(model, PROMPT, **SAMPLED).tokens
    for count in 4, 7, 10, 40:
        cache = model.new_cache(1, 64)
        options = resolve(model, SAMPLED | dict(cache=cache, speculate=True))
        request, pieces = started(model, PROMPT, options)
        for given, _ in enumerate(itertools.islice(pieces, count), 1):
            assert cache.length() == len(PROMPT) + given
        assert_holds(model, cache, PROMPT + tokens[:count])  # with the stream still open
    assert request.accepted.total() > 30


def test_a_stream_goes_on_after_the_caller_has_copied_its_cache(model, forced):
    forced.errs, cache = False, model.new_cache(1, 64)
    tokens = forced.answer(model, PROMPT, **SAMPLED).tokens
    options = resolve(model, SAMPLED | dict(cache=cache, speculate=True))
    request, pieces = started(model, PROMPT, options)
    for count, _ in enumerate(pieces, 1):
        if count % 5 == 0:
            assert_holds(model, cache.fork(), PROMPT + tokens[:count])
    assert request.tokens == tokens and request.accepted.total()


def test_a_failing_processor_leaves_no_drafted_token_in_the_cache(model, forced):
    forced.errs, cache = False, model.new_cache(1, 64)
    tokens = forced.answer(model, PROMPT, **SAMPLED).tokens
    fail = lambda ids, scores: scores if ids.shape[1] < len(PROMPT) + 7 else 1 / 0  # noqa: E731
    with pytest.raises(ZeroDivisionError):
        finished(model, PROMPT, cache=cache, speculate=True, logits_processor=fail, **SAMPLED)
    assert_holds(model, cache, PROMPT + tokens[:7])


def negate(model, args, out):
    out.logits.neg_()


@pytest.mark.parametrize("has_cache", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model, "logit_scale", -3.0),
        lambda model: model.lm_head.weight.detach().neg_(),
        lambda model: model.norm.register_forward_hook(lambda *args: -args[-1]),
        lambda model: model.register_forward_hook(negate),
    ],
)
def test_a_change_between_pieces_takes_effect_at_the_same_token(change, has_cache, forced):
    def run(speculate):
        model = tiny.model("llama")
        unchanged = forced.answer(model, PROMPT, **SAMPLED).tokens
        cache = model.new_cache(1, 64) if has_cache else None
        options = resolve(model, SAMPLED | dict(cache=cache, speculate=speculate))
        request, pieces = started(model, PROMPT, options)
        for count, _ in enumerate(pieces):
            if count == 5:
                change(model)
        assert request.tokens != unchanged
        return request.tokens

    forced.errs, forced.lengths = False, [8]
    assert run(True) == run(False) and forced.passes


@pytest.mark.parametrize("family", ["llama", "mamba2"])
def test_the_turns_of_a_chat_are_the_same_and_are_drafted_from(family, forced):
    model, options = tiny.talker(family), SAMPLED | dict(top_k=2, max_new_tokens=20)

    def run(speculate):
        cache, chat = model.new_cache(1, 256), Conversation(model, speculate=speculate, **options)
        turns = [
            boostr.generate(model, text, cache=cache, speculate=speculate, **options)
            for text in "ab"
        ]
        return turns, cache.known_ids(), [[*chat.say(text)] for text in "ab"]

    assert run(True) == run(False) and forced.passes


@dataclass
class Total(State):
    total: torch.Tensor


class RunningSum(torch.nn.Module):
    def new_state(self, batch, max_length, dtype):
        return Total(torch.empty(batch, 1, 48, dtype=dtype))

    def forward(self, x, step, state):
        sums = x.cumsum(1) + (0 if state is None else state.total)
        if state is not None:
            state.total.copy_(sums[:, -1:])
        return sums


@pytest.mark.parametrize("has_cache", [False, True])
def test_a_users_own_recurrent_state_is_undone_too(has_cache, forced):
    model = tiny.model("llama")
    model.layers[0] = Block(Branch(mixer=RunningSum()))
    want, cache = forced.answer(model, PROMPT, **SAMPLED), model.new_cache(1, 64)
    options = SAMPLED | dict(speculate=True, cache=cache if has_cache else None)
    assert boostr.generate(model, PROMPT, **options) == want and bool(forced.passes) != has_cache


def test_the_drafter_sees_the_hidden_state_of_each_kept_token_once(model, forced):
    sequence = PROMPT + forced.answer(model, PROMPT, **SAMPLED).tokens
    boostr.generate(model, PROMPT, speculate=True, **SAMPLED)
    positions, states = zip(*forced.seen, strict=True)
    assert positions == tuple(range(len(sequence) - 1))
    with torch.no_grad():
        want = model(torch.tensor([sequence[:-1]])).last_hidden_state[0]
    tiny.assert_matches(torch.stack(states), want)


def test_a_request_speculates_whenever_it_runs_alone(model, forced):
    forced.errs, forced.lengths = False, [8]
    want = forced.answer(model, PROMPT, **SAMPLED).tokens
    long = Request(model, PROMPT, resolve(model, SAMPLED | dict(speculate=True)))
    short = Request(model, [1, 2], resolve(model, SAMPLED | dict(max_new_tokens=5)))
    engine = Scheduler(Runner(model, 4))
    engine.add(long)
    for _ in range(6):
        engine.step()
    before = forced.passes
    assert list(engine.run([short])) == [short, long]
    assert long.tokens == want and 0 < before < forced.passes


def test_a_batch_gives_the_same_answers(model, forced):
    prompts, options = [PROMPT, [1, 2], [3] * 9], SAMPLED | dict(batch_size=1)
    want = list(boostr.generate_batch(model, prompts, speculate=False, **options))
    assert list(boostr.generate_batch(model, prompts, speculate=model, **options)) == want
    assert forced.passes


@pytest.mark.parametrize("family", ["llama", "mamba2", "gemma3_text", "qwen3_next"])
def test_a_draft_model_forgets_its_wrong_guesses(family, no_grad):
    model, tokens, draw = zoo.model(family), [*PROMPT], random.Random(0)
    drafter = ModelDrafter(model, 100, tiny.VOCAB)
    for skipped in 0, 0, 12, 0, 1, 0:
        draft = drafter.draft(tokens, 4)
        assert draft == boostr.generate(model, tokens, max_new_tokens=4, ignore_eos=True).tokens
        tokens += [*draft[: draw.randrange(5)], *range(20, 21 + skipped)]


@pytest.mark.parametrize(
    "make",
    [
        lambda: tiny.model("mamba2"),
        lambda: tiny.model("llama").bfloat16(),
        lambda: tiny.model("llama", max_position_embeddings=10),
        lambda: zoo.model("gpt2", n_positions=10),
        lambda: tiny.model("llama", vocab_size=128),
        lambda: tiny.model("llama", vocab_size=64),
    ],
)
def test_a_draft_model_may_differ_in_all_but_its_tokenizer(make, forced):
    model = tiny.model("llama")
    want = boostr.generate(model, PROMPT, speculate=False, **SAMPLED)
    assert boostr.generate(model, PROMPT, speculate=make(), **SAMPLED) == want and forced.passes


def test_compiled_models_generate_and_draft(forced):
    want = boostr.generate(model := tiny.model("llama"), PROMPT, speculate=False, **SAMPLED)
    model, draft = (torch.compile(own, backend="eager") for own in (model, tiny.model("llama")))
    assert boostr.generate(model, PROMPT, speculate=draft, **SAMPLED) == want
    assert forced.passes


def test_a_draft_model_with_another_tokenizer_is_refused():
    model = tiny.talker(pieces=["a", "b"])
    boostr.generate(model, "Hi", max_new_tokens=2, speculate=tiny.talker(pieces=["a", "b", "c"]))
    with pytest.raises(ValueError, match="another tokenizer: token 261 is 'c' to it, and 'b'"):
        boostr.stream(model, "Hi", speculate=tiny.talker(pieces=["a", "c"]))


@pytest.mark.parametrize("value", ["small-model", 4, torch.nn.Linear(1, 1)])
def test_any_other_value_is_refused(value):
    with pytest.raises(ValueError, match="speculate must be True, False or a model from"):
        boostr.generate(tiny.model("llama"), PROMPT, speculate=value)


def test_a_pass_that_does_not_fit_in_memory_leaves_plain_steps(forced, monkeypatch):
    want = forced.answer(model := tiny.model("llama"), PROMPT, **SAMPLED)

    def refuse(_):
        raise MemoryError

    monkeypatch.setattr(Cache, "tentative", refuse)
    assert boostr.generate(model, PROMPT, speculate=True, **SAMPLED) == want


@pytest.mark.parametrize("quant", [None, "bfloat16", "int8", "int4"])
def test_by_default_it_drafts_and_changes_no_bit(quant, forced):
    model = tiny.model("llama", hidden_size=64, intermediate_size=128)
    model = model.bfloat16() if quant else model
    if quant in tiny.QUANTS:
        boostr.quantize(model, quant)
    forced.lengths, options = [2, 16, 4, 8], SAMPLED | dict(top_k=2, logprobs=True)
    want = boostr.generate(model, [*range(97)], speculate=False, **options)
    assert not forced.passes
    assert boostr.generate(model, [*range(97)], **options) == want and forced.passes


class Observing(torch.nn.Identity):
    replayable = True

    def forward(self, x):
        return x


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.register_forward_hook(lambda *_: None),
        lambda model: model.layers[0].register_forward_hook(lambda *_: None),
        lambda model: setattr(model.layers[0], "mlp", Observing()),
        lambda model: setattr(model, "forward", copy.copy(model).forward.__call__),
        lambda model: setattr(model.train().layers[0].self_attn, "dropout", 0.1),
        lambda model: setattr(model.layers[0], "mlp", torch.nn.Dropout()),
        lambda model: setattr(model.layers[0], "mlp", torch.nn.Softmax(1)),  # over the tokens
    ],
)
def test_by_default_it_stops_when_a_user_could_tell(change, forced):
    model = tiny.model("llama")
    _, pieces = started(model, [*range(97)], resolve(model, GREEDY))
    list(itertools.islice(pieces, 6))
    before = forced.passes
    change(model)
    list(pieces)
    boostr.generate(model, [*range(97)], **GREEDY)
    assert 0 < before == forced.passes


def test_neither_model_is_kept_alive(forced):
    model, draft = tiny.model("llama"), tiny.model("llama")
    boostr.generate(model, PROMPT, speculate=draft, **GREEDY)
    boostr.generate(model, PROMPT, speculate=model, **GREEDY)
    gc.collect()
    draft = weakref.ref(draft)
    assert forced.passes and draft() is None
    model = weakref.ref(model)
    assert model() is None


def test_by_default_a_pass_that_runs_op_by_op_is_not_used(forced, monkeypatch):
    model, options = tiny.model("llama"), SAMPLED | dict(top_k=2, logprobs=True)
    want = boostr.generate(model, [*range(97)], speculate=False, **options)
    monkeypatch.setattr(Backoff, "allows_recording", lambda _: False)  # the plain step is recorded
    assert boostr.generate(model, [*range(97)], **options) == want and forced.passes == 1


def test_new_weights_do_not_reach_back_into_the_tokens_given_out(forced):
    def state(speculate):
        model = tiny.model("mamba2")
        forced.answer(model, PROMPT, **GREEDY)
        cache = model.new_cache(1, 64)
        options = resolve(model, GREEDY | dict(cache=cache, speculate=speculate))
        _, pieces = started(model, PROMPT, options)
        list(itertools.islice(pieces, 5))
        for weight in model.parameters():
            weight.detach().add_(1)
        model.bfloat16()
        return [tensor for layer in cache.fork().layers for tensor in layer.tensors()]

    forced.errs, forced.lengths = False, [8]
    tiny.assert_matches(state(True), state(False))
    assert forced.passes


def test_a_stream_does_not_take_the_callers_tentative_pass_for_its_own(forced, no_grad):
    model, forced.errs, forced.lengths = tiny.model("llama"), False, [8]
    forced.answer(model, PROMPT, **GREEDY)
    cache = model.new_cache(1, 64)
    _, pieces = started(model, PROMPT, resolve(model, GREEDY | dict(cache=cache, speculate=True)))
    list(itertools.islice(pieces, 5))
    ids = [*cache.known_ids(), 1, 2, 3]
    with cache.tentative():
        model(torch.tensor([ids[-3:]]), cache=cache)
    next(pieces)
    assert cache.known_ids()[:-1] == ids


def test_where_the_next_turn_starts_does_not_depend_on_drafts(forced):
    def reach(speculate):
        cache = model.new_cache(1, 64)
        boostr.generate(model, PROMPT, cache=cache, speculate=speculate, **GREEDY)
        return cache.nearest_trim(0, cache.length() - 1)

    model, forced.errs, forced.lengths = tiny.model("mamba2"), False, [8]
    forced.answer(model, PROMPT, **GREEDY)
    assert reach(True) == reach(False) and forced.passes
