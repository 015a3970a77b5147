"""`boostr serve`."""

import contextlib
import gc
import importlib.util
import os
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from boostr.cli import flags, split, startup, terminal

_EXTRA = "fastapi", "uvicorn", "prometheus_client", "llguidance", "jsonschema"
_SWITCH_SECONDS = 1e-4


def _access(help: str, **settings: Any) -> Any:
    return Option(help=help, rich_help_panel="Access", **settings)


@flags.shared(flags.ModelFlags, flags.ParallelFlags, flags.CacheFlags, flags.SpeculationFlags)
@split.on_every_rank
def serve(
    name: Annotated[
        list[str] | None, Option(help="The model's name in requests. Default: from --model.")
    ] = None,
    adapter: Annotated[
        list[str] | None, Option(help="NAME=PATH: also serve this LoRA adapter. May be repeated.")
    ] = None,
    chat_template: Annotated[
        str | None, Option(help="A Jinja file to use in place of the model's chat template.")
    ] = None,
    max_rows: Annotated[int, Option(help="How many answers are decoded together.", min=1)] = 16,
    max_queue: Annotated[int, Option(help="How many more answers may wait.", min=0)] = 256,
    cache_bytes: Annotated[
        int | None, Option(help="Memory for kept prefixes. Default: a quarter of what is free.")
    ] = None,
    host: Annotated[str, _access("The address. Any but loopback needs a key.")] = "127.0.0.1",
    port: Annotated[int, _access("The port. 0 takes a free one.", min=0, max=65535)] = 8000,
    api_key: Annotated[
        str | None, _access("A key that clients must send.", envvar="BOOSTR_API_KEY")
    ] = None,
    allow_host: Annotated[
        list[str] | None, _access("Another name for this server, as behind a proxy.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, _access("A web page that may call it, such as http://localhost:3000.")
    ] = None,
    parse_special: Annotated[
        bool, Option("--parse-special", help="Let raw prompts spell control tokens, for editors.")
    ] = False,
    **given: Any,
) -> None:
    """Serve a model to clients of OpenAI's and Anthropic's APIs."""
    adapters = _adapters(adapter or [])
    if given["draft"] is not None and given["speculate"] is False:
        raise ValueError("--draft cannot be used with --no-speculate")
    template = Path(chat_template).expanduser().read_text("utf-8") if chat_template else None
    if missing := [module for module in _EXTRA if importlib.util.find_spec(module) is None]:
        raise ImportError(f"boostr serve needs {missing[0]}, from boostr's serve extra")
    with contextlib.ExitStack() as stack:
        with startup.without_gc():
            from boostr.server.listener import Listener
            from boostr.server.service import Service

            listener = None
            if split.is_follower():
                stack.enter_context(split.passing_on_sigterm())
            else:
                listener = Listener(
                    host, port, api_key=api_key, hosts=allow_host or (), origins=allow_origin or ()
                )
                stack.enter_context(listener)
            model = flags.load_model(given)
            if template is not None:
                model.tokenizer.chat_template = template
            service = Service(
                model,
                name or [_default_name(given["model"])],
                adapters=adapters,
                max_rows=max_rows,
                max_queue=max_queue,
                cache_bytes=cache_bytes,
                parse_special=parse_special,
                **flags.speculation_option(given, model),
            )
            if listener is not None:
                stack.callback(service.close)
                listener.open(service)
                split.on_sigterm_elsewhere(listener.stop)
        # A full collection would otherwise stop every stream to walk through torch's modules.
        gc.freeze()
        stack.callback(gc.unfreeze)
        if listener is None:
            return service.engine.close()  # which waits for the first rank's engine to close
        # The engine gives up the GIL in every op. While another thread parses a large request, it
        # waits this long to get it back, and Python's default is 5 ms.
        stack.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(_SWITCH_SECONDS)
        terminal.note(f"Serving {', '.join(service.names)} at {listener.url}/v1")
        listener.run()


def _default_name(model: str) -> str:
    """Return a Hub name whole, and of a path only the last part, which is all that clients need."""
    return os.path.basename(os.path.abspath(model)) if os.path.exists(model) else model


def _adapters(given: list[str]) -> dict[str, str]:
    adapters: dict[str, str] = {}
    for pair in given:
        name, _, path = pair.partition("=")
        if not name or not path:
            raise ValueError(f"--adapter takes NAME=PATH, not {pair!r}")
        if name in adapters:
            raise ValueError(f"--adapter gives the name {name!r} twice")
        adapters[name] = path
    return adapters
