"""`Engine`: a model kept running on a thread of its own, for many callers at once."""

import os
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self

from boostr.checkpoint.adapter_serving import TextSettings, with_adapters
from boostr.checkpoint.teamwork import team_of
from boostr.data.system import without_system
from boostr.generation import api
from boostr.generation.continuing import header_length
from boostr.generation.driver import Driver
from boostr.generation.following import Follower, Leader
from boostr.generation.handle import Handle, Submission
from boostr.generation.lockstep import in_step, preparing
from boostr.generation.options import Options, checked, resolve
from boostr.generation.prompts import Prompt, as_messages, encode
from boostr.generation.request import Request, ScoreRequest
from boostr.generation.shared_runner import SharedRunner
from boostr.generation.worker import Worker
from boostr.keywords import Count, Size, validated
from boostr.models import Decoder
from boostr.models.decoder import unwrapped
from boostr.ops import context
from boostr.runtime.memory import free_memory

_MOST_CACHE_BYTES, _BLIND_CACHE_BYTES = 8 << 30, 1 << 30  # the latter if free memory is unknown


class Engine:
    """Answers prompts from any number of threads in one running batch, and keeps their prefixes.

    Every rank of a split model makes the engine, and closes it. Only the first takes prompts.

    Args:
        model: A model from `load` or `from_config`.
        max_rows: How many answers are decoded together. Others wait for a row.
        cache_bytes: The memory for kept prefixes; 0 keeps none. By default it is a quarter of the
            device's free memory, and at most 8 GiB.
        max_queue: How many answers may wait for a row. By default there is no limit.
        adapters: LoRA adapters by name, each a folder. A request chooses one with `adapter=`.
    """

    def __init__(
        self,
        model: Decoder,
        *,
        max_rows: int = 16,
        cache_bytes: int | None = None,
        max_queue: int | None = None,
        adapters: Mapping[str, str | os.PathLike[str]] | None = None,
    ) -> None:
        self._model = model = unwrapped(model)
        with preparing(model):
            max_rows = validated("max_rows", max_rows, Size)
            cache_bytes = validated("cache_bytes", cache_bytes, Count | None)
            max_queue = validated("max_queue", max_queue, Count | None)
        with in_step(model, lambda: {"max_rows": max_rows, "adapters": [*(adapters or ())]}):
            self._team = team = team_of(model)
        served = with_adapters(model, adapters) if adapters else model
        with team.all_or_none("the adapters' settings"):
            self._adapters = {name: TextSettings.read(at) for name, at in (adapters or {}).items()}
        own_bytes = _default_cache_bytes(model, team.size) if cache_bytes is None else cache_bytes
        cache_bytes = min(team.gather(own_bytes, "cache_bytes"))
        self._backend = context.requested_backend()
        self._capacity = None if max_queue is None else max_rows + max_queue
        new_runner = partial(SharedRunner, served, model, max_rows, cache_bytes)
        driver = (
            Leader(new_runner, team) if team.size > 1 and self.is_leader else Driver(new_runner)
        )
        self._worker = (Worker if self.is_leader else Follower)(driver, self._capacity, team)
        weakref.finalize(self, self._worker.close, cancel=True, wait=False).atexit = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None or self.is_leader:
            self.close(cancel=kind is not None)
        else:  # the error must not wait for the leader, which may serve for ever
            self._worker.close(cancel=True, wait=False)

    @property
    def is_leader(self) -> bool:
        """Whether this rank takes prompts. Only the later ranks of a split model do not."""
        return self._team.rank == 0

    def generate(self, prompt: Prompt, *, adapter: str | None = None, **options: Any) -> Any:
        """As `boostr.generate`, but for `cache`: a `Completion`, or with `n` a list of them."""
        handle = self._submit(prompt, self._resolved(options, adapter), adapter, streams=False)
        try:
            answers = handle.results()
        finally:
            handle.cancel()  # after Ctrl-C, a traceback keeps the handle alive
        return answers[0] if options.get("n") is None else answers

    def stream(
        self, prompt: Prompt, *, adapter: str | None = None, parts: bool = False, **options: Any
    ) -> Iterator[Any]:
        """As `boostr.stream`, but for `cache`. Closing or dropping the stream cancels it."""
        api.check_stream(settings := self._resolved(options, adapter), parts)
        deltas = iter(self._submit(prompt, settings, adapter, streams=True))
        return deltas if parts else (delta.content for delta in deltas if delta.content)

    def submit(
        self, prompt: Prompt, *, adapter: str | None = None, deltas: bool = True, **options: Any
    ) -> Handle:
        """Start answering a prompt, with the options of `generate`, and return at once.

        With `deltas=False` the handle gives only the results, which saves work on every token.

        Raises:
            What `generate` raises for a bad prompt or option.
            QueueFull: `max_queue` answers are waiting already.
            RuntimeError: The engine is closed.
        """
        return self._submit(prompt, self._resolved(options, adapter), adapter, streams=deltas)

    def score(
        self,
        prompt: Prompt,
        choices: Iterable[str | Sequence[int]],
        *,
        adapter: str | None = None,
        chat: bool | None = None,
        template_args: Mapping[str, Any] | None = None,
    ) -> list[float]:
        """As `boostr.score`."""
        arguments = self._template_args({"template_args": template_args}, adapter)
        requests = api.score_requests(self._model, prompt, choices, chat, arguments)
        handle = self._start(requests, adapter, streams=False)
        try:
            handle.wait()
        finally:
            handle.cancel()
        return [request.logprob for request in requests]

    def stats(self) -> dict[str, int]:
        """Return what the engine holds now, and totals over the requests that have ended."""
        return self._worker.stats()

    def forget_prefixes(self) -> None:
        """Drop the kept prefixes, as is needed after a change that the engine cannot see."""
        self._worker.forget_prefixes()

    def close(self, *, cancel: bool = False) -> None:
        """Refuse new requests, wait for the others to end or `cancel` them, and free the memory.

        On a later rank of a split model, it waits until the leader closes its engine. Without
        `cancel`, it raises RankError if the ranks have lost one another.
        """
        try:
            self._worker.close(cancel=cancel, wait=True)
        except KeyboardInterrupt:
            self._worker.close(cancel=True, wait=False)
            raise
        if self._worker.failure is not None and not cancel:
            raise self._worker.failure

    def _resolved(self, options: Mapping[str, Any], adapter: str | None) -> Options:
        if options.get("cache") is not None:
            raise TypeError("an engine keeps its own cache; pass the whole prompt, without cache=")
        if (own := self._adapters.get(adapter or "")) is None:
            return resolve(self._model, options)
        given = {**options, "template_args": self._template_args(options, adapter)}
        return resolve(self._model, given, labels=own.labels)

    def _template_args(self, options: Mapping[str, Any], adapter: str | None) -> Any:
        """Return the caller's `template_args`, with the adapter's default system prompt."""
        given, own = options.get("template_args"), self._adapters.get(adapter or "")
        if own is None or own.system_line is None or not self._model.metadata.load_tokenizer:
            return given
        given = checked("template_args", {} if given is None else given)
        if given.get("chat_template") or not (tokenizer := self._model.tokenizer).chat_template:
            return given
        source = tokenizer.get_chat_template(None, options.get("tools") or given.get("tools"))
        return {**given, "chat_template": own.system_line + without_system(source)}

    def _submit(
        self, prompt: Prompt, options: Options, adapter: str | None, *, streams: bool
    ) -> Handle:
        if self._capacity is not None and options.n > self._capacity:
            raise ValueError(f"n must be at most max_rows + max_queue, which is {self._capacity}")
        model, ids = self._model, encode(self._model, prompt, options)
        header = 0 if as_messages(model, prompt, options) is None else header_length(model, options)
        requests = [
            Request(model, [*ids], options, index=index, streams=streams, header=header)
            for index in range(options.n)
        ]
        return self._start(requests, adapter, streams=streams)

    def _start(
        self, requests: Sequence[Request | ScoreRequest], adapter: str | None, *, streams: bool
    ) -> Handle:
        if adapter is not None and adapter not in self._adapters:
            known = ", ".join(map(repr, self._adapters)) or "none"
            raise ValueError(f"unknown adapter {adapter!r:.80}; this engine has {known}")
        for request in requests:
            request.adapter = adapter
        submission = Submission(requests, context.requested_backend() or self._backend, streams)
        handle = Handle(submission, self._worker.thread, self)
        self._worker.put(submission)
        return handle


def _default_cache_bytes(model: Decoder, ranks: int) -> int:
    if (free := free_memory(model.device)) is None:
        return _BLIND_CACHE_BYTES
    sharers = ranks if model.device.type == "cpu" else 1  # they may be on one machine
    return min(free // sharers // 4, _MOST_CACHE_BYTES)
