"""The tools of a request: which may be called, and in what syntax."""

import hashlib
import json
import re
import weakref
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from boostr.data.dialect import Dialect
from boostr.data.encoding import encode_sequel
from boostr.data.end_tokens import all_ends
from boostr.data.messages import normalized_tools
from boostr.data.template import ChatTemplate, cannot_show
from boostr.generation import schema
from boostr.generation.reply_format import ReplyFormat
from boostr.generation.results import ToolCall
from boostr.generation.splitting import CALL_MARK
from boostr.generation.tools.parsing import CallParser, Parsed
from boostr.generation.tools.reader import CallReader
from boostr.generation.tools.syntax import CallSyntax, learn, message_of, written
from boostr.generation.tools.values import check_plain

MAX_TOOLS = 1000
_NAME = re.compile(r"[\w.:/-]{1,128}")
_ID = re.compile(r"[A-Za-z0-9]{9}")  # the one form that every template takes
_MODES = {"auto": "auto", "none": "none", "required": "required", "any": "required"}
_SAMPLE = {"text": "a b", "number": 1.5, "list": [1, {"flag": True}]}

# Learning a syntax takes dozens of renderings. Each entry also says which tokenizer it is for.
_learnt: "weakref.WeakKeyDictionary[Dialect, tuple[Any, CallSyntax]]" = weakref.WeakKeyDictionary()


class Toolset:
    """Raises ValueError for a bad tool or choice, or if the model's calls cannot be read."""

    def __init__(self, form: ReplyFormat, tools: list[Any], choice: Any, many: bool) -> None:
        """`tools` are as `checked_tools` returns them."""
        self.definitions, functions = tools, [tool["function"] for tool in tools]
        self.schemas = {f["name"]: f.get("parameters") or {"properties": {}} for f in functions}
        self.mode, name, is_serial = read_choice(choice)
        if name is not None:
            if name not in self.schemas:
                raise ValueError(f"tool_choice names {name!r:.80}, which is not one of the tools")
            self.schemas = {name: self.schemas[name]}
        self.form, self.syntax = form, _syntax_of(form)
        self.many = many and not (is_serial or name or self.syntax.separator is None)
        self._parser = CallParser(_as_read(self.syntax, form), self.schemas)
        self.is_unmarked = not self._parser.syntax.opening.strip()  # as Llama's calls are
        is_required = self.mode == "required"
        self._strict = {f["name"] for f in functions if is_required or f.get("strict")}
        if self._strict:
            schema.require_libraries("a required or strict tool")

    @property
    def barred(self) -> tuple[int, ...]:
        """With the choice "none", the token that opens a call, if one token does."""
        tokenizer = self.form.tokenizer
        first = encode_sequel(tokenizer, self.syntax.opening.strip())[:1]
        return tuple(
            t for t in first if self.mode == "none" and t in tokenizer.added_tokens_decoder
        )

    def reader(self) -> CallReader | None:
        return (
            None if self.mode == "none" else CallReader(self._parser, self._allows, many=self.many)
        )

    def _allows(self, call: Parsed) -> bool:
        is_strict = call.name in self._strict
        return not (is_strict and schema.violation(self.schemas[call.name], call.arguments))


def numbered(call: Parsed, prompt: Sequence[int], earlier: Sequence[ToolCall]) -> ToolCall:
    """Give a call its index and its id, which is the model's own if that is usable.

    Other ids are hashes, so that reading a reply again gives the same ones.
    """
    call_id = call.id or ""
    if not _ID.fullmatch(call_id) or any(call_id == other.id for other in earlier):
        before = earlier[-1].id.encode() if earlier else array("q", prompt).tobytes()
        digest = hashlib.sha256(before + json.dumps([call.name, call.arguments]).encode())
        call_id = digest.hexdigest()[:9]
    return ToolCall(len(earlier), call_id, call.name, call.arguments)


def checked_tools(given: Any) -> list[dict[str, Any]]:
    """Return the option `tools` in OpenAI's form, or raise ValueError."""
    try:
        tools, names = normalized_tools(given), set[str]()
        check_plain(tools)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"tools cannot be read: {error}") from None
    if len(tools) > MAX_TOOLS:
        raise ValueError(f"there are {len(tools):,} tools, and the limit is {MAX_TOOLS:,}")
    schema.check_size("tools", json.dumps(tools, ensure_ascii=False))
    for tool in tools:
        function = tool.get("function")
        name = function.get("name") if isinstance(function, dict) else None
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise ValueError(
                "each tool must be a function with a name of up to 128 letters, digits and _.:/-, "
                f"but one is {tool!r:.100}"
            )
        if name in names:
            raise ValueError(f"two tools have the name {name!r}")
        names.add(name)
        parameters = tool["function"].get("parameters", {})
        if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
            raise ValueError(f"the parameters of {name} must be the JSON schema of an object")
    return tools


def read_choice(choice: Any) -> tuple[str, str | None, bool]:
    """Return a `tool_choice`'s mode, the tool that it names, and whether it wants one call."""
    choice = choice.model_dump() if hasattr(choice, "model_dump") else choice
    if isinstance(choice, str):
        is_mode = choice in _MODES.values()
        return (choice, None, False) if is_mode else ("required", choice, True)
    if isinstance(choice, Mapping) and isinstance(kind := choice.get("type"), str):
        named = choice.get("function", choice)
        if kind in _MODES:
            return _MODES[kind], None, bool(choice.get("disable_parallel_tool_use"))
        if kind in ("function", "tool") and isinstance(named, Mapping):
            return "required", str(named.get("name")), True
    raise ValueError(
        f'tool_choice must be "auto", "none", "required" or a tool\'s name, not {choice!r:.100}'
    )


def _syntax_of(form: ReplyFormat) -> CallSyntax:
    if form.template is None:
        raise ValueError("tools need a chat template, and cannot be used with raw text")
    dialect, tokenizer = form.template.dialect, form.tokenizer
    if not dialect.shows_calls:
        raise cannot_show("tools and their calls")
    if (known := _learnt.get(dialect)) is None or known[0]() is not tokenizer:
        try:
            known = weakref.ref(tokenizer), _tested_syntax(form.template.without_tools(), form)
        except (ValueError, IndexError):
            raise ValueError(
                "boostr cannot read tool calls as this model's chat template writes them. Pass the "
                "tools in template_args instead, and the calls stay in the answer's text"
            ) from None
        _learnt[dialect] = known
    return known[1]


def _tested_syntax(template: ChatTemplate, form: ReplyFormat) -> CallSyntax:
    """Learn the syntax, and check that it reads the template's own calls back."""
    syntax = learn(template)
    if form.is_harmony:  # a call ends the turn, and its header is left to `HarmonySplitter`
        return replace(syntax, separator=None)
    ends = all_ends({}, {}, template.tokenizer, {"chat_template": template.source})
    schemas = {"one": {"properties": {"text": {"type": "string"}}}, "two": {}}

    def reads(*calls: tuple[str, Mapping[str, Any]]) -> bool:
        reader = CallReader(CallParser(syntax, schemas), lambda _: True, many=True)
        found = reader.add(written(template, message_of([*calls]), ends), last=True)
        return [part[:2] for part in found] == [*calls]

    if not (syntax.opening.strip() and reads(("one", _SAMPLE))):
        raise ValueError("the syntax is not understood")
    if syntax.separator is None or reads(("one", _SAMPLE), ("two", {}), ("one", _SAMPLE)):
        return syntax
    return replace(syntax, separator=None)


def _as_read(syntax: CallSyntax, form: ReplyFormat) -> CallSyntax:
    """Return the syntax in which calls leave the splitter."""
    if not form.is_harmony:
        return syntax
    return replace(syntax, opening=f"{CALL_MARK}to=functions.", first_key=" ", gap="\n\n")
