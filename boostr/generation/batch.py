"""`generate_batch`: rows decode together, and a finished row's place goes to the next prompt."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from boostr.data.frames import is_frame
from boostr.errors import DataError
from boostr.generation import branches, passes, sampler
from boostr.generation.branches import Branch
from boostr.generation.completion import Completion, Draft
from boostr.generation.options import Options, resolve
from boostr.generation.prefixes import Prefixes
from boostr.generation.prompts import Prompt, encode
from boostr.generation.rows import Rows
from boostr.models import Cache, Decoder

# Batches of prompts that may be taken while the oldest is unanswered.
_READ_AHEAD, _READY_READ_AHEAD = 4, 32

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
    if is_frame(prompts):
        raise TypeError(
            "generate_batch takes prompts, not a table; give it one, as in data['prompt']"
        )
    settings = resolve(model, options, batch=True)
    return answers(model, iter(prompts), settings, ready=isinstance(prompts, Sized))


def answers(
    model: Decoder,
    prompts: Iterator[Prompt | DataError],
    options: Options,
    *,
    ready: bool,
    first: int = 0,
) -> Iterator[Completion]:
    """`first` is the first prompt's number. A prompt that could not be read comes as its error.

    `ready` says that no prompt waits for an answer. They are then taken before a row is free for
    them, so that each is compared with a batch of later ones, and several are read in one pass.
    """
    drafts = (_draft(model, prompt, options, row) for row, prompt in enumerate(prompts, first))
    waiting: deque[Draft] = deque()  # all that are taken and not yet given, in the prompts' order
    unread: deque[Draft] = deque()
    started: deque[Started] = deque()
    rows, prefixes, size = Rows(model, options), Prefixes(model), options.batch_size
    most_waiting = size * (_READY_READ_AHEAD if ready else _READ_AHEAD)
    failure: Exception | None = None
    exhausted = disturbed = False
    while waiting or not exhausted:
        wanted = 2 * size if ready else rows.vacancies
        takes = not exhausted and len(unread) < wanted and len(waiting) < most_waiting
        if waiting and waiting[0].finish_reason is not None:
            if waiting[0].error is not None and not options.keep_going:
                raise waiting[0].error
            yield waiting.popleft().completion()
            disturbed = True
        elif rows.vacancies and takes and not started:
            try:
                waiting.append(draft := next(drafts))
            except Exception as error:
                exhausted, failure = True, None if isinstance(error, StopIteration) else error
            else:
                unread += [draft] * (draft.finish_reason is None)
                exhausted = draft.error is not None and not options.keep_going
            disturbed = True
        elif rows.vacancies and (started or unread):
            try:
                if started:
                    rows.place(*started[0], [*(s[0] for s in started), *unread][1:])
                    started.popleft()
                else:
                    started += _start(model, unread, prefixes, options)
            except MemoryError as error:
                if not (rows.give_way() or prefixes.give_way()):
                    (started.popleft()[0] if started else unread.popleft()).fail(error)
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
    """Read as many of the next prompts as fill a pass, and draw their first tokens.

    After a MemoryError, all of them are still unread.
    """
    longest = max(len(draft.prompt) for draft in unread)
    most = min(options.batch_size, branches.most_rows(model, longest))
    prompts, room = [draft.prompt for draft in unread], passes.slice_size(model.device)
    drafts: dict[Branch, Draft] = {}
    for number, draft in enumerate(unread, 1):
        drafts[rest := prefixes.rest(draft.prompt, prompts[number:])] = draft
        if (room := room - rest.count) <= 0 or number == most:
            break
    reads = [(g, *branches.read(model, g)) for g in branches.grouped(model, [*drafts])]
    places: dict[Branch, tuple[Cache, int]] = {}
    for group, cache, outputs in reads:
        sampler.extend([drafts[branch] for branch in group], passes.last_logits(outputs), options)
        places |= {branch: (cache, row) for row, branch in enumerate(group)}
    for _ in drafts:
        unread.popleft()
    return [(draft, *places[b]) for b, draft in drafts.items() if draft.finish_reason is None]
