"""Multi-token prediction heads against transformers, and the drafter that runs them."""

import gc

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import boostr
import mtp_zoo
import tiny
from boostr.generation import head_drafter
from boostr.generation.draft_policy import MODEL, PLAIN, Plan, Policy
from boostr.generation.head_drafter import HeadDrafter, own_drafter

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture(scope="module", params=mtp_zoo.BLOCKS)
def pair(request, tmp_path_factory):
    """Our model, and its head as transformers runs it."""
    torch.manual_seed(0)
    theirs = mtp_zoo.saved(folder := tmp_path_factory.mktemp("mtp"), request.param)
    return boostr.load(folder), theirs


@pytest.fixture
def qwen(tmp_path):
    theirs = mtp_zoo.saved(tmp_path, "qwen3_5_text", tie_word_embeddings=False)
    return boostr.load(tmp_path), theirs


def chained(theirs, ids, hidden, count):
    """Guess without a cache, from ids [S] and the hidden states [S, D] before them."""
    ids, hidden = torch.tensor([ids]), hidden[None]
    for _ in range(count):
        out, logits = theirs(ids, hidden)
        ids = torch.cat([ids, logits[:, -1:].argmax(-1)], 1)
        hidden = torch.cat([hidden, out[:, -1:]], 1)
    return ids[0, -count:].tolist()


def test_the_head_gives_transformers_logits(pair, backend):
    model, theirs = pair
    ids, hidden = tiny.ids(1, 19), torch.randn(1, 19, model.config.hidden_size)
    tiny.assert_matches(mtp_zoo.logits(model, ids, hidden), theirs(ids, hidden)[1])


def test_drafts_are_transformers_and_run_as_replayed_steps(pair):
    model, theirs = pair
    tokens, hidden = tiny.ids(22).tolist(), torch.randn(21, model.config.hidden_size)
    drafter, start = own_drafter(model), 0
    for end in 11, 13, 15, 17, 19, 20:
        drafter.observe(start, hidden[start:end])
        want = chained(theirs, tokens[1 : end + 1], hidden[:end], 3)
        assert drafter.draft(tokens[: end + 1], 3) == want
        start = end
    for replay in drafter._cache.replay, drafter._cache._tentative.shapes[2, 0].replay:
        assert replay.steps and len(replay.recorded.segments) == 1


def test_drafts_stay_right_through_gaps_long_waits_and_growth(qwen, monkeypatch):
    model, theirs = qwen
    monkeypatch.setattr(head_drafter, "_LEAST_CAPACITY", 4)
    monkeypatch.setattr(head_drafter, "chunk_size", lambda device: 5)
    tokens, hidden = tiny.ids(99).tolist(), torch.randn(99, model.config.hidden_size)
    passes = st.tuples(st.sampled_from([0, 0, 3]), st.integers(1, 9), st.integers(0, 3))

    @settings(max_examples=10)
    @given(st.lists(passes, min_size=3, max_size=6))
    def check(passes):
        drafter, seen, end = own_drafter(model), [], 0
        for gap, kept, count in passes:
            start, end = end + gap, end + gap + kept
            drafter.observe(start, hidden[start:end])
            seen += range(start, end)
            if count:
                want = chained(theirs, [tokens[at + 1] for at in seen], hidden[seen], count)
                assert drafter.draft(tokens[: end + 1], count) == want

    check()


def test_only_the_end_of_a_long_prompt_is_kept_and_read(qwen, monkeypatch):
    model, theirs = qwen
    monkeypatch.setattr(head_drafter, "_MOST_UNREAD", 8)
    tokens, hidden, drafter = tiny.ids(21).tolist(), torch.randn(20, 32), own_drafter(model)
    for start in range(0, 20, 4):
        drafter.observe(start, hidden[start : start + 4])
    assert drafter.draft(tokens, 4) == chained(theirs, tokens[13:], hidden[12:], 4)
    assert drafter._settled == 8


def test_there_is_no_draft_without_the_latest_hidden_state(qwen):
    drafter = own_drafter(qwen[0])
    assert drafter.draft([4, 5], 2) == []
    drafter.observe(0, torch.randn(2, 32))
    assert drafter.draft([4, 5, 6, 7], 2) == []


def test_a_later_request_gets_the_recorded_step_and_an_empty_cache(qwen):
    tokens, hidden = tiny.ids(10).tolist(), torch.randn(9, 32)

    def request():
        (drafter := own_drafter(qwen[0])).observe(0, hidden)
        return drafter.draft(tokens, 3), drafter._cache.replay.steps

    guesses, steps = request()
    gc.collect()
    assert request() == (guesses, steps + 2)


@pytest.fixture
def drafts(monkeypatch):
    """Has the head draft whenever it can. The list gains each draft, after its position."""
    made, draft = [], HeadDrafter.draft

    def noted(self, tokens, count):
        made.append((len(tokens), guesses := draft(self, tokens, count)))
        return guesses

    def choose(policy, match, room, *_):
        return Plan(4, MODEL) if policy._plain and policy.record and room >= 4 else PLAIN

    monkeypatch.setattr(HeadDrafter, "draft", noted)
    monkeypatch.setattr(Policy, "choose", choose)
    return made


@pytest.fixture
def cycler(tmp_path):
    """A model that goes round all 32 tokens in a random order, so no n-gram repeats.

    Its head is right only if each token comes with the hidden state of the token before it.
    """
    changes = dict(vocab_size=32, tie_word_embeddings=False, rms_norm_eps=1e-6, eos_token_id=None)
    mtp_zoo.saved(tmp_path, "qwen3_5_text", **changes)
    order, same, noise = torch.randperm(32), torch.eye(32), 3 * torch.randn(32, 32)
    following = same[order.roll(-1)].T @ same[order]  # from a one-hot token to the next
    tensors = {name: 0 * tensor for name, tensor in mtp_zoo.stored(tmp_path).items()}
    tensors |= {"model.embed_tokens.weight": same, "lm_head.weight": following}
    tensors["mtp.fc.weight"] = torch.cat([same - noise, noise @ following], 1)
    mtp_zoo.store(tmp_path, tensors)
    return boostr.load(tmp_path), order.tolist()


def test_generation_gives_the_head_the_right_states_and_keeps_its_tokens(pair, drafts):
    model, options = pair[0], dict(max_new_tokens=24, temperature=0, ignore_eos=True)
    want = boostr.generate(model, prompt := [*range(4, 16)], **options, speculate=False).tokens
    assert boostr.generate(model, prompt, **options, speculate=True).tokens == want
    assert len(drafts) > 10
    sequence = prompt + want
    hidden = model(torch.tensor([sequence])).last_hidden_state[0]
    for at, guesses in drafts[0], drafts[-1]:
        assert guesses == chained(pair[1], sequence[1:at], hidden[: at - 1], 3)


@pytest.mark.parametrize("cached", [0, 3])
def test_a_good_heads_drafts_are_accepted(cycler, drafts, cached):
    (model, order), options = cycler, dict(temperature=0, speculate=True)
    if cached:
        options["cache"] = model.new_cache(1, 64)
        model(torch.tensor([order[:cached]]), cache=options["cache"])
    assert boostr.generate(model, order[cached:5], max_new_tokens=27, **options).tokens == order[5:]
    assert [guesses for _, guesses in drafts] == [(2 * order)[at : at + 3] for at, _ in drafts]
    starts = [at for at, _ in drafts]
    assert len(starts) >= 5 and starts == [*range(starts[0], starts[-1] + 1, 4)]


def test_a_damaged_head_fails_only_the_calls_that_ask_for_it(tmp_path):
    mtp_zoo.saved(tmp_path, "qwen3_5_text")
    mtp_zoo.store(tmp_path, mtp_zoo.stored(tmp_path) | {"mtp.fc.weight": torch.ones(3)})
    model, options = boostr.load(tmp_path), dict(max_new_tokens=3, ignore_eos=True)
    with pytest.raises(boostr.CheckpointError, match=r"prediction head: .*mtp\.fc\.weight"):
        boostr.generate(model, [4, 5, 6], speculate=True, **options)
    assert len(boostr.generate(model, [4, 5, 6], **options).tokens) == 3
