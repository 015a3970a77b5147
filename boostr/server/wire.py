"""JSON and server-sent events, as both APIs write them."""

import json
import secrets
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


def arguments_text(arguments: Json) -> str:
    return json.dumps(arguments, ensure_ascii=False)
