"""The n-gram index, and the choice of a draft's length, on a scripted clock."""

import random
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import boostr
import tiny
from boostr.generation import speculation
from boostr.generation.ngrams import LONGEST_MATCH, NGrams
from boostr.runtime.tape import Tape


@given(st.lists(st.integers(0, 3), min_size=1, max_size=60), st.integers(1, 60))
def test_a_guess_is_what_followed_an_earlier_occurrence_of_the_last_tokens(tokens, split):
    index = NGrams(tokens[:split])
    for token in tokens[split:]:
        guess = index.guess(1)
        assert index.add(token) == (guess == [token])
    matches = {
        (length, tokens[end])
        for end in range(len(tokens))
        for length in range(1, min(end, LONGEST_MATCH) + 1)
        if tokens[end - length : end] == tokens[-length:]
    }
    longest = max((length for length, _ in matches), default=0)
    assert index.match >= min(longest, 4) - (longest == 3)
    assert (index.match, *index.guess(1)) in (matches or {(0,)})


def test_a_guess_follows_a_loop_and_keeps_to_the_passage_that_it_is_copying():
    assert NGrams([9, 1, 2, 3, 1, 2]).guess(7) == [3, 1, 2, 3, 1, 2, 3]
    index = NGrams([7, 8, 1, 2, 3, 4, 5, 0, 1, 2, 3, 4, 6, 7])
    assert all(map(index.add, [8, 1, 2, 3, 4])) and index.guess(2) == [5, 0]


def test_a_token_takes_no_more_work_after_a_long_run_of_itself():
    def lines_run(length):
        index, events = NGrams([1] * length), []
        sys.settrace(trace := lambda frame, *_: events.append(frame.f_code.co_name) or trace)
        try:
            index.add(1), index.add(2), index.add(1), index.add(1)
        finally:
            sys.settrace(None)
        return events.count("add") + events.count("_search"), len(index._ends)

    assert lines_run(100_000) == lines_run(100)


class World:
    """A clock that only passes and drafts move. A plain step takes a second."""

    def __init__(self, monkeypatch):
        self.now, self.lengths, self.text, self._recorded = 0.0, [], [], set()
        self.token_cost, self.recording_cost, self.draft_cost, self.accuracy = 0.05, 1, None, 1
        self._random = random.Random(0)
        self.model = tiny.model("llama", num_hidden_layers=1, max_position_embeddings=4096)
        self.model.register_forward_hook(self._charge, with_kwargs=True)
        monkeypatch.setattr(speculation, "perf_counter", lambda: self.now)
        monkeypatch.setattr(speculation, "own_drafter", lambda _: self.draft_cost and self)

    def _charge(self, _, args, kwargs, out):
        length, end = args[0].shape[1], kwargs["cache"].length()
        if end > length:
            self.lengths.append(length)
            self.now += 1 + self.token_cost * (length - 1)
            if (shape := (length, kwargs["cache"].max_length)) not in self._recorded:
                self._recorded.add(shape)
                self.now += self.recording_cost
                self._plain_recording += self.recording_cost * (length == 1)
        following = (self.text + [0] * 16)[end - out.logits.shape[1] + 1 : end + 1]
        out.logits.copy_(torch.nn.functional.one_hot(torch.tensor([following]), tiny.VOCAB))

    def observe(self, *_):
        pass

    def draft(self, tokens, count):
        self.now += self.draft_cost * count
        coming = self.text[len(tokens) :][:count]
        return [t if self._random.random() < self.accuracy else t ^ 1 for t in coming]

    def speed_up(self, prompt, answer):
        self.text, self.lengths, before = prompt + answer, [], self.now
        self._plain_recording = 0
        options = dict(max_new_tokens=len(answer), ignore_eos=True, speculate=True)
        assert boostr.generate(self.model, prompt, **options).tokens == answer
        return (len(answer) - 1 + self._plain_recording) / (self.now - before)


@pytest.fixture
def world(monkeypatch):
    return World(monkeypatch)


def noise(length, kinds=90):
    return random.Random(length).choices(range(kinds), k=length)


def test_a_copy_is_drafted_in_the_longest_passes(world):
    assert world.speed_up(noise(300), noise(300)) > 6
    assert world.lengths.count(16) > len(world.lengths) / 2


@pytest.mark.parametrize("kinds", [4, 90])
def test_text_that_never_repeats_for_long_loses_nothing(world, kinds):
    world.token_cost = 0.3
    assert world.speed_up(noise(100, kinds), noise(400, kinds)) > 0.97


def test_it_stops_drafting_where_a_pass_costs_more_than_its_tokens_would_alone(world):
    world.token_cost = 1.2
    assert world.speed_up(noise(400), noise(400)) > 0.96  # the trials are all that it loses
    assert set(world.lengths[-100:]) == {1}


def test_a_length_that_was_timed_at_a_busy_moment_is_tried_again(world):
    world.token_cost = 3
    world.speed_up(noise(200), noise(200))
    world.token_cost = 0.05
    world.speed_up(noise(700), noise(700))
    assert world.speed_up(noise(200), noise(200)) > 4


def test_a_dear_recording_waits_until_it_would_have_paid_for_itself(world):
    world.recording_cost = 40
    assert world.speed_up(noise(40), noise(40)) == 1
    assert world.speed_up(noise(400), noise(400)) > 2 and len(set(world.lengths)) == 2


@pytest.mark.parametrize(
    ("cost", "accuracy", "least"),
    [(0.1, 0.9, 2.5), (0.1, 0.6, 1.4), (0.3, 0.1, 0.96), (1.5, 1, 0.96)],
)
def test_a_drafter_is_used_as_far_as_it_pays(world, cost, accuracy, least):
    world.draft_cost, world.accuracy = cost, accuracy
    assert world.speed_up([1, 2], noise(500)) > least


def test_a_resting_drafter_is_tried_again(world):
    world.draft_cost, world.accuracy = 0.2, 0
    world.speed_up([1, 2], noise(200))
    assert world.lengths[-100:].count(1) > 90
    world.accuracy = 1
    world.speed_up([1, 2], noise(900))
    assert world.speed_up([1, 2], noise(100)) > 2


def test_a_device_that_runs_ahead_pauses_only_for_drafts(world, monkeypatch):
    """The CPU stands in for a GPU, whose recorded step is asynchronous."""
    ahead, ran_ahead = [], speculation.Speculation.ran_ahead
    monkeypatch.setattr("boostr.generation.runner.Runner._unobserved", lambda _: True)
    monkeypatch.setattr(
        speculation.Speculation, "ran_ahead", lambda *args: ahead.append(ran_ahead(*args))
    )
    world.token_cost = 0.2
    monkeypatch.setattr(Tape, "asynchronous", True)
    assert world.speed_up(noise(200), [*range(90), *noise(200)]) > 1.7
    assert len(ahead) >= 80 and max(world.lengths) > 4
