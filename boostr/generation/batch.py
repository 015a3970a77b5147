"""`generate_batch`: feeds prompts to a scheduler, and yields the answers in the prompts' order."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sized
from itertools import islice
from typing import Any

from boostr.data.frames import is_frame
from boostr.data.rendering import at_time
from boostr.errors import DataError
from boostr.generation.lockstep import preparing, shared_time
from boostr.generation.options import Options, resolve
from boostr.generation.prompts import Prompt, encode
from boostr.generation.request import Completion, Request
from boostr.generation.runner import Runner
from boostr.generation.scheduler import Scheduler
from boostr.models import Decoder
from boostr.runtime.team import described

# How many batches of prompts may be taken while the oldest is still unanswered.
_READ_AHEAD, _READY_READ_AHEAD = 4, 32


def generate_batch(model: Decoder, prompts: Iterable[Prompt], **options: Any) -> Iterator[Any]:
    """Answer many prompts with continuous batching, and yield the answers lazily and in order.

    Args:
        model: A model from `load` or `from_config`.
        prompts: Any iterable of prompts, each as in `generate`.
        **options: Those of `generate` but `cache`. Prompt i uses `seed + i`. `batch_size` prompts
            decode together. With `keep_going`, a prompt that fails gets a result with an `error`.
            With `n`, each result is a list, and its answer j uses `seed + i * n + j`.

    Raises:
        What `generate` raises: at once for an option, and for a prompt when its turn comes.
        A single prompt or a table given as `prompts` raises TypeError.
    """
    with preparing(model):
        if isinstance(prompts, str | Mapping):
            raise TypeError("generate_batch takes an iterable of prompts; for one, use generate")
        if is_frame(prompts):
            raise TypeError(
                "generate_batch takes prompts, not a table; give it one, as in data['prompt']"
            )
        settings, each = resolve(model, options, batch=True), iter(prompts)
    done = answers(model, each, settings, ready=isinstance(prompts, Sized))
    if options.get("n") is None:
        return done
    return ([first, *islice(done, settings.n - 1)] for first in done)


def answers(
    model: Decoder,
    prompts: Iterator[Prompt | DataError],
    options: Options,
    *,
    ready: bool,
    first: int = 0,
) -> Iterator[Completion]:
    """Yield `n` answers a prompt, numbered from `first`. An unreadable prompt is a DataError.

    `ready` says that no prompt depends on an earlier answer. Prompts are then taken before a row is
    free, so that shared prefixes are found, and several are prefilled in one pass.
    """
    repeated = (prompt for prompt in prompts for _ in range(options.n))
    requests = (_request(model, prompt, options, n) for n, prompt in enumerate(repeated, first))
    scheduler = Scheduler(Runner(model, options.batch_size))
    if (lockstep := scheduler.lockstep) is not None:
        lockstep.note("whether the prompts have a length", ready)
    when = shared_time(model)
    pending: deque[Request] = deque()  # taken and not yet yielded, in the prompts' order
    max_pending = options.batch_size * (_READY_READ_AHEAD if ready else _READ_AHEAD)
    failure: Exception | None = None
    exhausted = trusted = False
    while pending or not exhausted:
        wanted = 2 * options.batch_size if ready else scheduler.free_rows
        takes = not exhausted and len(scheduler.waiting) < wanted and len(pending) < max_pending
        if pending and pending[0].finish_reason is not None:
            if lockstep is not None:
                lockstep.check()
            if pending[0].error is not None and not options.keep_going:
                raise pending[0].error
            if exhausted and not scheduler.busy:
                scheduler.close()  # now, since the caller need not ask again after the last answer
            yield pending.popleft().completion()
            trusted = False
        elif takes and scheduler.free_rows and not scheduler.prefilled:
            try:
                with at_time(when):
                    pending.append(request := next(requests))
            except Exception as error:
                exhausted, failure = True, None if isinstance(error, StopIteration) else error
                if lockstep is not None:
                    lockstep.note("the end of the prompts", failure and described(failure))
            else:
                scheduler.add(request)
                exhausted = request.error is not None and not options.keep_going
            trusted = False
        else:
            scheduler.step(trusted=trusted)
            trusted = True
    scheduler.close()
    if failure is not None:
        raise failure


def _request(model: Decoder, prompt: Prompt | DataError, options: Options, index: int) -> Request:
    try:
        if isinstance(prompt, DataError):
            raise prompt
        return Request(model, encode(model, prompt, options), options, index=index)
    except (DataError, ValueError, TypeError) as error:
        (request := Request(model, [], options)).fail(error)
        return request
