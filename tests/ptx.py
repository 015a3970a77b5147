"""The inline PTX of the integer kernels, in NumPy, so that the interpreter runs a card's code."""

from types import SimpleNamespace

import numpy as np


def parts(words, dtype):
    """Split each word into its bytes or its halves, lowest first, along a new last axis."""
    return np.ascontiguousarray(words)[..., None].view(dtype)


def prmt(low, high, picks):
    """Each of four nibbles picks a byte of the two words. Its top bit asks for the byte's sign."""
    nibbles = picks[..., None] >> np.arange(0, 16, 4) & 15
    eight = np.concatenate([parts(low, np.int8), parts(high, np.int8)], -1)
    picked = np.take_along_axis(eight, nibbles & 7, -1)
    return np.ascontiguousarray(np.where(nibbles < 8, picked, picked >> 7)).view(np.int32)[..., 0]


def dp2a(half, pair_type, byte_type, pairs, codes, sums):
    """Add the products of two 16-bit numbers with the "lo" or the "hi" two bytes of a word."""
    pairs = parts(pairs, {"s32": np.int16, "u32": np.uint16}[pair_type]).astype(np.int32)
    codes = parts(codes, {"s32": np.int8, "u32": np.uint8}[byte_type])
    first = {"lo": 0, "hi": 2}[half]
    return sums + pairs[..., 0] * codes[..., first] + pairs[..., 1] * codes[..., first + 1]


def lop3(a, b, c, table):
    """Bit 4a + 2b + c of the table is the result for the bits a, b and c."""
    rows = [row for row in range(8) if table >> row & 1]
    return sum((a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c) for i in rows)


def run(text, constraints, values, types, is_pure, pack):
    """Stands in for the interpreter's `create_inline_asm`, for one instruction on int32."""
    from triton.runtime.interpreter import TensorHandle

    def operand(word):
        if word.startswith("$"):
            return values[int(word[1:]) - 1].data
        return np.uint32(int(word, 16)).view(np.int32)

    instruction, target, *words = text.rstrip(";").replace(",", "").split()
    assert (target, constraints, pack) == ("$0", "=r" + ",r" * len(values), 1)
    assert all(value.data.dtype == np.int32 for value in values)
    name, *suffixes = instruction.split(".")
    function = {"prmt": prmt, "dp2a": dp2a, "lop3": lop3}[name]
    result = function(*(s for s in suffixes if s != "b32"), *map(operand, words))
    return SimpleNamespace(get_result=lambda _: TensorHandle(result, types[0].scalar))
