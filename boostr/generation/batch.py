"""`generate_batch`: rows decode together, and a finished row's place goes to the next prompt."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

from boostr.errors import DataError
from boostr.generation import branches, passes, sampler
from boostr.generation.branches import Branch
from boostr.generation.completion import Completion, Draft
from boostr.generation.options import Options, resolve
from boostr.generation.prefixes import Prefixes
from boostr.generation.prompts import Prompt, encode
from boostr.generation.rows import Rows
from boostr.models import Cache, Decoder

_READ_AHEAD = 32  # batches of prompts that may be taken while the oldest is unanswered

Started = tuple[Draft, Cache, int]  # with the row that holds its prompt


def generate_batch(
    model: Decoder, prompts: Iterable[Prompt], **options: Any
) -> Iterator[Completion]:
    """Answer each prompt as `generate` would, lazily and in order, `batch_size` at a time.

    Prompt i uses `seed + i`. A bad prompt raises when its turn comes, after the answers before it.
    With `keep_going`, its result has an `error` instead.
    """
    if isinstance(prompts, str | Mapping):
        raise TypeError("generate_batch takes an iterable of prompts; for one, use generate")
    return answers(model, iter(prompts), resolve(model, options, batch=True))


def answers(
    model: Decoder, prompts: Iterator[Prompt | DataError], options: Options, first: int = 0
) -> Iterator[Completion]:
    """`first` is the first prompt's number. A prompt that could not be read comes as its error."""
    drafts = (_draft(model, prompt, options, row) for row, prompt in enumerate(prompts, first))
    waiting: deque[Draft] = deque()  # all that are taken and not yet given, in the prompts' order
    unread: deque[Draft] = deque()
    started: deque[Started] = deque()
    rows, prefixes, size = Rows(model, options), Prefixes(model), options.batch_size
    failure: Exception | None = None
    exhausted = disturbed = False
    while waiting or not exhausted:
        # Two batches lie unread, so that a prompt is always compared with a batch of later ones.
        takes = not exhausted and len(unread) < 2 * size and len(waiting) < _READ_AHEAD * size
        if waiting and waiting[0].finish_reason is not None:
            if waiting[0].error is not None and not options.keep_going:
                raise waiting[0].error
            yield waiting.popleft().completion()
            disturbed = True
        elif rows.vacant and started:
            if rows.place(*started[0], chain((s[0] for s in [*started][1:]), unread)):
                started.popleft()
        elif rows.vacant and takes:
            try:
                waiting.append(draft := next(drafts))
            except Exception as error:
                exhausted, failure = True, None if isinstance(error, StopIteration) else error
            else:
                unread += [draft] * (draft.finish_reason is None)
                exhausted = draft.error is not None and not options.keep_going
            disturbed = True
        elif rows.vacant and unread:
            started += _start(model, unread, prefixes, options)
        else:
            last = exhausted and not unread and not started
            rows.step(shrink=last, undisturbed=not (disturbed or options.logits_processor))
            disturbed = False
    if failure is not None:
        raise failure


def _draft(model: Decoder, prompt: Prompt | DataError, options: Options, row: int) -> Draft:
    try:
        if isinstance(prompt, DataError):
            raise prompt
        return Draft(model, encode(model, prompt, options), options, row=row)
    except (DataError, ValueError, TypeError) as error:
        (draft := Draft(model, [], options)).fail(error)
        return draft


def _start(
    model: Decoder, unread: deque[Draft], prefixes: Prefixes, options: Options
) -> list[Started]:
    """Read as many of the next prompts as fill a pass, and draw their first tokens."""
    drafts: dict[Branch, Draft] = {}
    room = passes.slice_size(model.device)
    while unread and room > 0 and len(drafts) < options.batch_size:
        draft = unread.popleft()
        try:
            rest = prefixes.rest(draft.prompt, (later.prompt for later in unread))
        except MemoryError as error:
            draft.fail(error)
        else:
            drafts[rest], room = draft, room - rest.count
    places: dict[Branch, tuple[Cache, int]] = {}
    for group in branches.grouped(model, [*drafts]):
        try:
            cache, outputs = branches.read(model, group)
        except MemoryError as error:
            for branch in group:
                drafts[branch].fail(error)
        else:
            sampler.extend([drafts[b] for b in group], passes.last_logits(outputs), options)
            places |= {branch: (cache, row) for row, branch in enumerate(group)}
    return [(draft, *places[b]) for b, draft in drafts.items() if draft.finish_reason is None]
