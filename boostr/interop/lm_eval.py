"""The `boostr` model type of lm-evaluation-harness, which importing this module registers.

Text is encoded, cut and decoded by the rules of the `hf` type, so that the scores compare.
"""

import hashlib
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import lm_eval.models  # noqa: F401  (the harness adds its own types only to an empty registry)
from jinja2 import TemplateError
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import (
    normalize_gen_kwargs,
    postprocess_generated_text,
    resolve_max_length,
)
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm

from boostr.checkpoint import load
from boostr.data.encoding import encode_sequel, special_tokens
from boostr.generation import generate_batch
from boostr.generation.request import ScoreRequest
from boostr.generation.runner import Runner
from boostr.generation.scheduler import Scheduler
from boostr.models import Decoder
from boostr.models.modes import evaluating

_LOADING = ("dtype", "quant", "adapter", "revision", "tokenizer")
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@register_model("boostr")
class BoostrLM(TemplateLM):  # type: ignore[misc]
    """A boostr model for the harness.

    `pretrained` is a model, or a source that `boostr.load` opens with the `loading` arguments. The
    other arguments are those of the `hf` type. Raises ValueError for one that boostr cannot use.
    """

    def __init__(
        self,
        pretrained: str | Decoder,
        *,
        device: str | None = None,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        max_length: int | None = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        chat_template_args: dict[str, Any] | None = None,
        enable_thinking: bool | None = None,
        think_end_token: str | None = None,
        **loading: Any,
    ) -> None:
        super().__init__()
        loading.pop("trust_remote_code", None)  # the harness adds it for a task's sake
        if unknown := loading.keys() - (() if isinstance(pretrained, Decoder) else _LOADING):
            raise ValueError(
                f"the boostr model type cannot use {', '.join(sorted(unknown))}; for loading a "
                f"model by name it takes {', '.join(_LOADING)}"
            )
        if not isinstance(pretrained, Decoder):
            if device in (None, "cuda:0"):  # the harness's default, with a GPU or without
                device = "auto"
            if loading.get("dtype") == "auto":
                del loading["dtype"]
            pretrained = load(pretrained, device=device, **loading)
        if not isinstance(think_end_token, str | None):
            raise ValueError(
                f"think_end_token must be text, such as </think>, not {think_end_token}"
            )
        self.model, self.tokenizer = pretrained, pretrained.tokenizer
        self._device, context = pretrained.device, pretrained.config.context_length
        self.max_length = max_length or resolve_max_length(pretrained.config, self.tokenizer)
        self._answer_limit = min(self.max_length, context or self.max_length)
        # The harness passes 1 when none is given, so only a larger value is the user's choice.
        self._batch_size = int(str(batch_size)) if str(batch_size).isdigit() else 1
        self._add_bos, self._template_args = add_bos_token, dict(chat_template_args or {})
        if enable_thinking is not None:
            self._template_args["enable_thinking"] = enable_thinking
        if enable_thinking and think_end_token is None:
            raise ValueError("enable_thinking needs think_end_token, to find where answers begin")
        self._think_end = think_end_token
        firsts = prefix_token_id, self.tokenizer.bos_token_id, self.tokenizer.eos_token_id
        self._first = next((token for token in firsts if token is not None), None)

    @property
    def eot_token_id(self) -> int:
        return int(self.tokenizer.eos_token_id)

    @property
    def prefix_token_id(self) -> int:
        if self._first is None:
            raise ValueError(
                "the tokenizer has no token to start a text with; give prefix_token_id"
            )
        return self._first

    @property
    def tokenizer_name(self) -> str:
        """Names the harness's cache of requests, which hold rendered chats."""
        parts = self.tokenizer.chat_template, self.tokenizer.special_tokens_map, self._template_args
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        try:
            rendered: str = self.tokenizer.apply_chat_template(
                chat_history,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=not add_generation_prompt,
                **self._template_args,
            )
        except TemplateError as error:
            raise ValueError(f"the chat template refused the conversation: {error}") from error
        return rendered

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **kwargs: Any
    ) -> list[int]:
        if add_special_tokens is None:
            started = self._first is not None and string.startswith(
                self.tokenizer.decode(self._first)
            )
            add_special_tokens = self._add_bos is not False and not started
        ids: list[int] = self.tokenizer.encode(
            string, add_special_tokens=add_special_tokens, verbose=False
        )
        start = self.tokenizer.bos_token_id
        missing = add_special_tokens and self._add_bos and start not in (None, *ids[:1])
        return [start, *ids] if missing else ids

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        before, after = super()._encode_pair(context, continuation)
        # The harness leaves the continuation no token if one spans it and the end of the context.
        spaces = context[len(context.rstrip()) :]
        return before, after or encode_sequel(self.tokenizer, spaces + continuation)

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], **kwargs: Any
    ) -> list[tuple[float, bool]]:
        keys = {}
        for key, context, continuation in requests:
            if not context or not 0 < len(continuation) <= self.max_length:
                raise ValueError(
                    f"a request needs a context, and a continuation of 1 to {self.max_length} "
                    f"tokens; {key!r:.200} has {len(context)} and {len(continuation)}"
                )
            kept = self._tail(context, self.max_length + 1 - len(continuation))
            keys[ScoreRequest(kept, continuation)] = key
        with evaluating(self.model):
            finished = Scheduler(Runner(self.model)).run(keys)
            for done in tqdm(finished, "Scoring", len(keys), disable=kwargs.get("disable_tqdm")):
                if (key := keys[done]) is not None:
                    self.cache_hook.add_partial("loglikelihood", key, (done.logprob, done.greedy))
        return [(request.logprob, request.greedy) for request in keys]

    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        owners, windows = [], []
        for number, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1):
                owners.append(number)
                context, continuation = make_disjoint_window(window)
                windows.append((None, context, continuation))
        totals = [0.0] * len(requests)
        scores = self._loglikelihood_tokens(windows, disable_tqdm=disable_tqdm)
        for number, (logprob, _) in zip(owners, scores, strict=True):
            totals[number] += logprob
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        # Requests are grouped by settings, and sorted so that shared prefixes are neighbours.
        alike = defaultdict(list)
        for number in sorted(range(len(requests)), key=lambda number: requests[number].args[0]):
            alike[repr(requests[number].args[1])].append(number)
        texts = [""] * len(requests)
        with (
            evaluating(self.model),
            tqdm(None, "Generating", len(texts), disable=disable_tqdm) as bar,
        ):
            for numbers in alike.values():
                until, options = self._options(requests[numbers[0]].args[1])
                limit = self._answer_limit - options["max_new_tokens"]
                prompts = [self._tail(self.tok_encode(requests[n].args[0]), limit) for n in numbers]
                answers = generate_batch(self.model, prompts, **options)
                for number, done in zip(numbers, answers, strict=True):
                    text = self.tokenizer.decode(done.tokens, skip_special_tokens=True)
                    texts[number] = text = postprocess_generated_text(text, until, self._think_end)
                    self.cache_hook.add_partial("generate_until", requests[number].args, text)
                    bar.update()
        return texts

    def _options(self, settings: dict[str, Any]) -> tuple[list[str], dict[str, Any]]:
        """Return a task's stop strings, and its settings as options for `generate_batch`."""
        options: dict[str, Any] = dict(normalize_gen_kwargs(settings))
        until, budget = [stop for stop in options.pop("until") if stop], options.pop("max_gen_toks")
        if budget >= self._answer_limit:
            raise ValueError(
                f"max_gen_toks of {budget} leaves no room in a context of {self._answer_limit}"
            )
        if not options.pop("do_sample"):
            options["temperature"] = 0
        else:
            options.setdefault("temperature", 1)
        if options.get("num_beams") == 1:
            del options["num_beams"]
        if unknown := options.keys() - _SAMPLING:
            raise ValueError(
                f"the task sets {', '.join(sorted(unknown))}, and boostr follows only until, "
                f"max_gen_toks, do_sample, {', '.join(_SAMPLING)}"
            )
        # The text is cut afterwards, so these only save time. They do not apply to any thinking,
        # or to a first space, which some tokenizers drop from an answer that is decoded alone.
        stops = [stop for stop in until if not self._think_end and not stop.startswith(" ")]
        specials = special_tokens(self.tokenizer).items()  # which never show in an answer's text
        ends = [n for n, text in specials if text in until or n == self.tokenizer.eos_token_id]
        return until, options | {
            "max_new_tokens": budget,
            "stop": stops,
            "stop_tokens": ends,
            "batch_size": self._batch_size if self._batch_size > 1 else None,
        }

    def _tail(self, ids: list[int], limit: int) -> list[int]:
        if len(ids) > limit:
            warnings.warn("contexts that are too long lose their start", stacklevel=1)
        return ids[-limit:]
