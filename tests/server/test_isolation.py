"""One client's leaving, stalling or failing does no harm to the others."""

import itertools
import logging
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import boostr
import tiny
from boostr.server import limits, listener
from serving import BODIES, Turnstile, serving, until

CHAT, TEXT, *_ = BODIES
LONG = {"prompt": "Hello", "max_tokens": 400, "ignore_eos": True}


def counted(served, status):
    return f'route="{TEXT}",status="{status}"' in served.ask("/metrics")[1]


def test_many_clients_get_their_own_answers(served):
    def answer(prompt):
        return served.ask(TEXT, {"prompt": prompt, "max_tokens": 8})[1]["choices"][0]["text"]

    prompts = [f"Number {number}" * (number % 5 + 1) for number in range(24)]
    want = boostr.generate_batch(served.model, prompts, chat=False, max_new_tokens=8)
    with ThreadPoolExecutor(24) as pool:
        assert [*pool.map(answer, prompts)] == [done.text for done in want]


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_is_a_429_and_clients_that_leave_free_their_places(stream):
    with serving(tiny.talker(), max_rows=1, max_queue=1) as served:
        served.added_options = (turnstile := Turnstile()).options
        running = served.send(TEXT, LONG | {"stream": stream})
        until(lambda: turnstile.arrivals)
        queued = served.send(TEXT, LONG | {"stream": stream})
        until(lambda: len(served.prompts) == 2)
        status, body = served.ask(CHAT, BODIES[CHAT])
        assert (status, body["error"]["type"]) == (429, "rate_limit_error")
        running.close()
        queued.close()
        until(lambda: f'route="{TEXT}",status="499"}} 2.0' in served.ask("/metrics")[1])
        turnstile.open()
        until(lambda: served.stat("cancelled") == 2)
        assert turnstile.arrivals == 1 and served.service.load == 0
        assert served.ask(CHAT, BODIES[CHAT])[0] == 200


def test_large_requests_are_prepared_apart_from_the_others(served):
    arrived, may_go_on = threading.Event(), threading.Event()

    def stall_large_ones():
        if "large" in threading.current_thread().name:
            arrived.set()
            assert may_go_on.wait(60)
        return {}

    served.added_options = stall_large_ones
    links = [served.send(TEXT, LONG | {"user": "a" * 100_000}) for _ in range(6)]
    assert arrived.wait(60)
    assert served.ask(CHAT, BODIES[CHAT] | {"stream": True})[1].endswith("[DONE]\n\n")
    before = served.stat("completed")
    for link in links:
        link.close()
    until(lambda: served.service.load == 1)
    may_go_on.set()
    until(lambda: served.service.load == 0)
    assert served.stat("completed") == before


def test_a_reader_that_stalls_holds_neither_a_row_nor_the_exit(monkeypatch):
    monkeypatch.setattr(listener, "_LAST_READ_SECONDS", 0.1)
    with socket.socket() as link, serving(tiny.talker(), max_rows=1) as served:
        for small in link, served.listener._socket:
            small.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            small.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1024)
        served.send(TEXT, LONG | {"stream": True, "logprobs": 20, "max_tokens": 200}, link)
        until(lambda: served.stat("completed"))
        assert served.ask(CHAT, BODIES[CHAT])[0] == 200
        assert not counted(served, 200)  # the stream is still unsent


def test_a_stream_that_waits_says_that_it_is_alive(served, monkeypatch):
    monkeypatch.setattr(limits, "QUIET_SECONDS", 0.01)
    served.added_options = (turnstile := Turnstile()).options
    with served.send(CHAT, BODIES[CHAT] | {"stream": True}) as link, link.makefile("rb") as lines:
        assert b":\n" in lines
        turnstile.open()
        assert b"data: [DONE]\n" in lines


def test_a_stream_whose_tokens_are_held_back_says_that_it_is_alive(served, monkeypatch):
    """A tool call is held back like this stop string's start, and can take minutes to write."""
    clock = itertools.count(step=limits.QUIET_SECONDS)
    monkeypatch.setattr("boostr.server.exchange.monotonic", lambda: next(clock))
    token = served.model.tokenizer.encode("a", add_special_tokens=False)[-1]
    body = LONG | {"max_tokens": 5, "stop": "a" * 9, "logit_bias": {token: 100}, "stream": True}
    assert served.ask(TEXT, body)[1].startswith(":\n\n")


@pytest.mark.parametrize(
    ("path", "event"),
    [(CHAT, 'data: {"error"'), ("/v1/responses", "response.failed"), ("/v1/messages", "api_error")],
)
def test_a_failure_is_reported_without_the_prompt_in_any_log(served, path, event, caplog):
    def fail(ids, scores):
        raise KeyError(served.model.tokenizer.decode(ids[0]))

    caplog.set_level(logging.DEBUG)
    served.added_options = lambda: {"logits_processor": fail}
    assert served.ask(path, BODIES[path])[0] == 500
    status, stream = served.ask(path, BODIES[path] | {"stream": True})
    assert status == 200 and event in stream.split("\n\n")[-2]
    served.added_options = dict
    assert served.ask(path, BODIES[path])[0] == 200
    assert served.ask(path, BODIES[path] | {"model": "Hello"})[0] == 404
    assert served.ask("/Hello")[0] == 404
    metrics = served.ask("/metrics")[1]
    assert "KeyError" in caplog.text and "Hello" not in caplog.text + metrics
    assert f"boostr_failed_total {served.stat('failed')}.0" in metrics
