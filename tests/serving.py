"""A server on a loopback port, in this process, and ways to ask it."""

import contextlib
import http.client
import json
import socket
import threading
import time
from functools import cached_property

import anthropic
import openai

from boostr.server.listener import Listener
from boostr.server.service import Service

HELLO = [{"role": "user", "content": "Hello"}]
# The shortest request for each route.
BODIES = {
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 3},
    "/v1/completions": {"prompt": "Hello", "max_tokens": 3},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 3},
    "/v1/messages": {"messages": HELLO, "max_tokens": 3},
}


class Served:
    """Its model is called "tiny". `prompts` gains the ids of each prompt that it is given."""

    def __init__(self, listener, service):
        self.listener, self.service, self.model = listener, service, service.model
        self.url, self.port = listener.url, int(listener.url.rpartition(":")[2])
        self.prompts, self.added_options = [], dict
        submit = service.engine.submit

        def spied(prompt, **options):
            handle = submit(prompt, **options | self.added_options())
            self.prompts.append(handle.prompt_tokens)
            return handle

        service.engine.submit = spied

    @cached_property
    def openai(self):
        settings = {"max_retries": 0, "_strict_response_validation": True}
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="key", **settings)

    @cached_property
    def anthropic(self):
        settings = {"max_retries": 0, "_strict_response_validation": True}
        return anthropic.Anthropic(base_url=self.url, api_key="key", **settings)

    @property
    def last_prompt(self):
        return self.model.tokenizer.decode(self.prompts[-1])

    def says(self, form, reply):
        """Make the model write this reply to each of the next requests."""
        self.added_options = lambda: {"logits_processor": form.saying(reply)["logits_processor"]}

    def ask(self, path, body=None, headers=()):
        """Return the status and the body, which is parsed if it is JSON."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, 30)) as link:
            data = json.dumps(body) if isinstance(body, dict) else body
            link.request("GET" if body is None else "POST", path, data, dict(headers))
            response = link.getresponse()
            text = response.read().decode()
            is_json = response.getheader("content-type") == "application/json"
            return response.status, json.loads(text) if is_json else text

    def send(self, path, body, link=None):
        """Send a request, and return its socket without reading."""
        (link := link or socket.socket()).connect(("127.0.0.1", self.port))
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
        link.sendall(
            f"{head}Content-Length: {len(data := json.dumps(body))}\r\n\r\n{data}".encode()
        )
        return link

    def stat(self, name):
        return self.service.engine.stats()[name]


@contextlib.contextmanager
def serving(model, access=(), **settings):
    with Listener("127.0.0.1", 0, **dict(access)) as listener:
        listener.open(service := Service(model, ["tiny"], **settings))
        (thread := threading.Thread(target=listener.run, daemon=True)).start()
        try:
            yield Served(listener, service)
        finally:
            listener.stop()
            service.close()
            thread.join()


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


class Turnstile:
    """A logits processor that holds the engine before each token, until it is let through."""

    def __init__(self):
        self.arrivals, self._passes = 0, threading.Semaphore(0)

    def __call__(self, ids, scores):
        self.arrivals += 1
        assert self._passes.acquire(timeout=60)
        return scores

    def options(self):
        return {"logits_processor": self, "speculate": False}

    def open(self):
        self._passes.release(10**6)
