"""Turns a fuzzer's bytes into changes that keep most of a file's structure."""

import copy
import json
import math
import struct

import torch

INTEGERS = [0, 1, 2, 3, -1, 7, 32, 255, 4097, 2**16, 2**24, 2**31, 2**32 + 1, 2**52, 2**63, 10**400]
FLOATS = [0.5, 1.0, -0.0, 1e-44, 1e-320, 1e9, 3e38, 1e299, math.inf, -math.inf, math.nan]
TEXTS = ["", "x", "auto", "false", "\0", "~\0", "\ud800", "../x", "/", "{0}", "x" * 20_000]
PATTERNS = ["(", "(.*)*x", "(.|.)*x", "a{999999999}", "(?i)Q", "(" * 999, ")|(", "[[:a:]]", ".*"]
VALUES = [
    *(None, True, False, [], {}, [[]], [None], [1, 2], ["x"], {"x": {}}, {"__float__": "Infinity"}),
    *INTEGERS,
    *FLOATS,
    *TEXTS,
]


class Choices:
    """Once the bytes run out, every choice is the first."""

    def __init__(self, data):
        self._bytes = iter(data)

    def below(self, count):
        number = 0
        for _ in range(-(-(count - 1).bit_length() // 8)):
            number = number << 8 | next(self._bytes, 0)
        return number % count

    def among(self, items):
        items = list(items)
        return items[self.below(len(items))]

    def few(self):
        return range(self.among([1, 1, 1, 2, 2, 3, 5]))


def changed_value(choices, value, known=None):
    """With one part replaced, added or removed. `known` has good values for keys that it lacks."""
    way = choices.below(8)
    if isinstance(value, dict) and known and way < 3:
        key = choices.among(known)
        good = copy.deepcopy(choices.among(known[key] or VALUES))
        return value | {key: changed_value(choices, good) if way == 2 else good}
    if isinstance(value, dict | list) and value and (way < 7 or known is not None):
        value = copy.copy(value)
        place = choices.among(value if isinstance(value, dict) else range(len(value)))
        if way == 6:
            del value[place]
        else:
            value[place] = changed_value(choices, value[place])
        return value
    if type(value) in (int, float) and way < 5:
        near = [value + 1, value - 1, value * 2, value // 2] if abs(value) < 2**64 else []
        return choices.among(
            [*near, *INTEGERS, *(FLOATS if way == 4 or type(value) is float else ())]
        )
    return copy.deepcopy(choices.among(VALUES))


def changed_object(choices, values, known=()):
    for _ in choices.few():
        values = changed_value(choices, values, dict(known)) if values else values
    return values


def changed_json(choices, content, known=()):
    if choices.below(16) == 15:
        return changed_bytes(choices, content)
    return json.dumps(changed_object(choices, json.loads(content), known)).encode()


def changed_bytes(choices, content, within=None):
    """`within` is the length of the part that holds more than weights."""
    content = bytearray(content)
    for _ in choices.few():
        at = choices.below(min(within or len(content), len(content)) or 1)
        match choices.below(8):
            case 0 | 1 | 2:
                content[at : at + 1] = [choices.below(256)]
            case 3 | 4:
                content[at : at + 8] = struct.pack("<Q", choices.among(INTEGERS) % 2**64)
            case 5:
                content[at : at + 4] = struct.pack("<I", choices.among(INTEGERS) % 2**32)
            case 6:
                del content[at : at + choices.below(9)]
            case 7:
                del content[at:]
    return bytes(content)


def changed_tensors(choices, tensors):
    """They still make a valid file."""
    tensors = dict(tensors)
    for _ in choices.few():
        if not tensors:
            break
        tensor = tensors[name := choices.among(tensors)]
        match choices.below(7):
            case 0:
                del tensors[name]
            case 1:
                others = "weight", "weight_zero_point", "weight_scale_inv", "weight_packed", "bias"
                tensors[f"{name.rpartition('.')[0]}.{choices.among(others)}"] = tensor
            case 2:
                tensors[name] = tensors[choices.among(tensors)]
            case 3:
                tensors[name] = tensor.to(choices.among(_DTYPES))
            case 4:
                count, rest = tensor.numel(), tensor.shape[1:]
                shapes = (), (0,), (count,), (1, *tensor.shape), (2**32, 0), (0, *rest), (1, *rest)
                tensors[name] = torch.ones(choices.among(shapes), dtype=tensor.dtype)
            case _:
                filling = choices.among([*FLOATS, *INTEGERS[:-1]])
                filled = torch.full(tensor.shape, float(filling), dtype=torch.float64)
                tensors[name] = filled.to(tensor.dtype)
    return tensors


_DTYPES = [
    *(torch.float64, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu),
    *(torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool),
]
