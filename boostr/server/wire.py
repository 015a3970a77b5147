"""JSON and server-sent events, as both APIs write them."""

import json
import secrets
import string
from typing import Any

Json = dict[str, Any]
KEEP_ALIVE = ":\n\n"  # a comment, which clients skip

# ASCII only: some clients split lines at Unicode's other line breaks.
as_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def event(data: Json) -> str:
    return f"data: {as_json(data)}\n\n"


def named_event(kind: str, **fields: Any) -> str:
    return f"event: {kind}\n{event({'type': kind, **fields})}"


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def new_call_id() -> str:
    """The engine's ids repeat with the prompt. Mistral's templates need nine letters or digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


def arguments_text(arguments: Json) -> str:
    return json.dumps(arguments, ensure_ascii=False)
