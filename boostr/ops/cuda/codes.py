"""Decodes every integer format from its description in `ops/formats.py`.

The unit of work is a chunk: 32 values of one row. `load_chunks` reads chunks as they are stored,
`levels` turns their codes into bytes, and `factors` gives the floats in

    value = scale * (byte - byte_zero - zero) - minimum

Each tensor has one element for each chunk, so a thread decodes its chunks in its own registers. The
functions marked `constexpr_function` read the description while a kernel compiles.
"""

from typing import Any

import triton
import triton.language as tl

from boostr.ops import formats

_NIBBLES = tl.constexpr(0x0F0F0F0F)
_MIDDLES = tl.constexpr(0x80808080 - 2**32)  # 128 in each byte


@triton.constexpr_function
def described(name: str, attribute: str) -> Any:
    """Return an attribute of a `Format`. Triton would not take `held.bits` for a constant."""
    return getattr(formats.FORMATS[name], attribute)


@triton.constexpr_function
def is_integer(name: str) -> bool:
    return name in formats.FORMATS


@triton.constexpr_function
def byte_zero(name: str) -> int:
    """Return the byte in `levels` that stands for a level of 0."""
    return 128 if formats.FORMATS[name].table else formats.FORMATS[name].zero


@triton.constexpr_function
def _table_step(name: str) -> float:
    """Return the step of which each level is a whole multiple, or 0 if there is no table."""
    return float(min((abs(level) for level in formats.FORMATS[name].table if level), default=0))


@triton.constexpr_function
def _table_word(name: str, word: int) -> int:
    """Return the magnitudes of four of the table's levels, in steps, as the bytes of a word."""
    sizes = [abs(level) / _table_step(name) for level in formats.FORMATS[name].table]
    return int.from_bytes(bytes(map(int, sizes[4 * word : 4 * word + 4])), "little")


@triton.constexpr_function
def _starts_negative(name: str) -> bool:
    return formats.FORMATS[name].table[1] < 0


@triton.constexpr_function
def _is_nibble_stream(name: str) -> bool:
    """Return whether neighbouring codes share a byte."""
    return formats.FORMATS[name].code_pieces(1) == [(4, 4)]


@triton.constexpr_function
def _piece_count(name: str, header: bool) -> int:
    held = formats.FORMATS[name]
    return len(held.header_pieces(0) if header else held.code_pieces(0))


@triton.constexpr_function
def _piece_bits(name: str, header: bool, piece: int) -> int:
    held = formats.FORMATS[name]
    return (held.header_pieces(0) if header else held.code_pieces(0))[piece].bits


@triton.constexpr_function
def _code_start(name: str, index: int, piece: int) -> int:
    return formats.FORMATS[name].code_pieces(index)[piece].start


@triton.constexpr_function
def _header_places(name: str, field: int, piece: int, words: bool) -> int:
    """Return a byte for each chunk of a block: which word holds that piece, or which bit of it.

    A chunk's fields are the subscale of each of its sub-blocks, and then any subminimums.
    """
    held = formats.FORMATS[name]
    each = 32 // held.span
    first = field // each * (held.size // held.span) + field % each
    starts = [held.header_pieces(first + c * each)[piece].start for c in range(held.size // 32)]
    return int.from_bytes(bytes(start // 32 if words else start % 32 for start in starts), "little")


@triton.jit
def load_floats(
    scales: tl.tensor, group: tl.tensor, live: tl.tensor, FORMAT: tl.constexpr, EVICT: tl.constexpr
) -> tl.tuple:
    """Load each group's scale and second float, for which the scale stands in if there is none."""
    FLOATS: tl.constexpr = described(FORMAT, "floats")
    scales += group * (FLOATS * 16)
    scale = tl.load(scales, live, other=0, eviction_policy=EVICT)
    second = scale
    if FLOATS == 2:
        second = tl.load(scales + 16, live, other=0, eviction_policy=EVICT)
    return scale, second


@triton.jit
def row_starts(
    values: tl.tensor,
    scales: tl.tensor,
    tile: tl.tensor,
    lane: tl.tensor,
    width: tl.tensor,
    FORMAT: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tuple:
    """Return pointers to the first word and the first float of row 16 * tile + lane."""
    SIZE: tl.constexpr = described(FORMAT, "size")
    blocks, groups = (width + SIZE - 1) // SIZE, (width + SPAN - 1) // SPAN if SPAN else 1
    tile = tile.to(tl.int64)
    values += tile * blocks * (described(FORMAT, "words") * 16) + lane
    return values, scales + (tile * groups * (described(FORMAT, "floats") * 16) + lane)


@triton.jit
def load_chunks(
    rows: tl.tuple,
    chunk: tl.tensor,
    live: tl.tensor,
    FORMAT: tl.constexpr,
    SPAN: tl.constexpr,
    EVICT: tl.constexpr,
) -> tl.tuple:
    """Load the two floats, the words of codes, and the header's word for each piece of each field.

    `rows` is from `row_starts`. Nothing here uses a loaded value, so all loads are in flight at
    once. The compiler merges those of the same word. Where not `live`, only the floats are 0.
    """
    CHUNKS: tl.constexpr = described(FORMAT, "size") // 32
    BITS: tl.constexpr = described(FORMAT, "bits")
    loaded = load_floats(rows[1], chunk * 32 // SPAN if SPAN else chunk * 0, live, FORMAT, EVICT)
    block = rows[0] + chunk // CHUNKS * (described(FORMAT, "words") * 16)
    words = block + (described(FORMAT, "header") // 4 + chunk % CHUNKS * BITS) * 16
    for word in tl.static_range(BITS):
        loaded += (tl.load(words + word * 16, live, eviction_policy=EVICT),)
    for field in tl.static_range(32 // described(FORMAT, "span") * described(FORMAT, "floats")):
        for piece in tl.static_range(_piece_count(FORMAT, True)):
            place = _own_byte(_header_places(FORMAT, field, piece, True), chunk % CHUNKS)
            loaded += (tl.load(block + place * 16, live, eviction_policy=EVICT),)
    return loaded


@triton.jit
def _own_byte(BYTES: tl.constexpr, index: tl.tensor) -> tl.tensor:
    return (tl.full(index.shape, BYTES, tl.int64) >> index * 8).to(tl.int32) & 255


@triton.jit
def levels(loaded: tl.tuple, FORMAT: tl.constexpr, NATIVE: tl.constexpr) -> tl.tuple:
    """Return eight words, whose unsigned bytes are the chunk's 32 levels in order."""
    quads = ()
    if _is_nibble_stream(FORMAT):
        for word in tl.static_range(4):
            codes = loaded[2 + word]
            if _table_step(FORMAT) > 0:
                front, back = _looked_up(codes, FORMAT, NATIVE)
            else:
                even, odd = codes & _NIBBLES, codes >> 4 & _NIBBLES
                front = _permuted(even, odd, 0x5140, NATIVE)
                back = _permuted(even, odd, 0x7362, NATIVE)
            quads += (front, back)  # type: ignore[assignment]
    elif _table_step(FORMAT) > 0:  # the low nibbles are the first 16 codes
        later = ()
        for word in tl.static_range(4):
            front, back = _looked_up(loaded[2 + word], FORMAT, NATIVE)
            quads += (_permuted(front, back, 0x6420, NATIVE),)  # type: ignore[assignment]
            later += (_permuted(front, back, 0x7531, NATIVE),)  # type: ignore[assignment]
        quads += later
    else:
        for quad in tl.static_range(8):
            codes = _plane_bytes(loaded, 4 * quad, 0, FORMAT)
            if _piece_count(FORMAT, False) == 2:
                codes |= _plane_bytes(loaded, 4 * quad, 1, FORMAT) << _piece_bits(FORMAT, False, 0)
            quads += (codes,)  # type: ignore[assignment]
    return quads


@triton.jit
def _plane_bytes(
    loaded: tl.tuple, FIRST: tl.constexpr, PIECE: tl.constexpr, FORMAT: tl.constexpr
) -> tl.tensor:
    """Return a piece of four neighbouring codes, which lie in the four bytes of one word."""
    START: tl.constexpr = _code_start(FORMAT, FIRST, PIECE)
    BITS: tl.constexpr = _piece_bits(FORMAT, False, PIECE)
    word = loaded[2 + START // 32]
    if BITS < 8:
        word = word >> START % 32 & (2**BITS - 1) * 0x01010101
    return word


@triton.jit
def _looked_up(codes: tl.tensor, FORMAT: tl.constexpr, NATIVE: tl.constexpr) -> tl.tuple:
    """Return the levels of a word's first four nibbles, and of its last four.

    Each half of a table has one sign, and magnitudes below 128. So `_permuted` looks a nibble up in
    one half, and gives 0 if the nibble's top bit is set. Flipping that bit serves the other half.
    """
    found = ()
    for half in tl.static_range(2):
        four = codes >> 16 * half
        first = _permuted(_table_word(FORMAT, 0), _table_word(FORMAT, 1), four, NATIVE)
        second = _permuted(_table_word(FORMAT, 2), _table_word(FORMAT, 3), four ^ 0x8888, NATIVE)
        signed = second - first if _starts_negative(FORMAT) else first - second
        found += (signed + _MIDDLES,)  # type: ignore[assignment]
    return found


@triton.jit
def _permuted(low: tl.tensor, high: tl.tensor, picks: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """PTX's `prmt`: each of the four low nibbles of `picks` picks one of the words' eight bytes.

    A nibble with its top bit set gives that byte's sign instead, which is 0 in every use here.
    """
    if NATIVE:
        word = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;",
            "=r,r,r,r", [low, high, picks], dtype=tl.int32, is_pure=True, pack=1,
        )  # fmt: skip
    else:
        eight = tl.cast(high, tl.int64) << 32 | tl.cast(low, tl.int64) & 0xFFFFFFFF
        word = 0
        for byte in tl.static_range(4):
            pick = tl.cast(picks >> 4 * byte & 15, tl.int32)
            word |= tl.where(pick < 8, (eight >> pick % 8 * 8).to(tl.int32) & 255, 0) << 8 * byte
    return word


@triton.jit
def factors(
    loaded: tl.tuple, chunk: tl.tensor, PART: tl.constexpr, FORMAT: tl.constexpr
) -> tl.tuple:
    """Return the scale of a chunk's sub-block PART, and its zero or minimum, in fp32."""
    if FORMAT == "mxfp4":  # 2 ** -127 is subnormal, 255 is NaN, and the same bit makes both
        byte = loaded[0].to(tl.int32)
        bits = byte << 23 | tl.where((byte + 1 & 255) < 2, 1 << 22, 0)
        scale = bits.to(tl.float32, bitcast=True) * _table_step(FORMAT)
    else:
        scale = loaded[0].to(tl.float32)
    second = loaded[1].to(tl.float32)
    if described(FORMAT, "header") > 0:
        scale *= _field(loaded, chunk, PART, FORMAT)
        if described(FORMAT, "floats") == 2:
            second *= _field(loaded, chunk, 32 // described(FORMAT, "span") + PART, FORMAT)
    if described(FORMAT, "second") == "addend":
        second = -second
    return scale, second


@triton.jit
def _field(
    loaded: tl.tuple, chunk: tl.tensor, FIELD: tl.constexpr, FORMAT: tl.constexpr
) -> tl.tensor:
    """Return a subscale or a subminimum, which is a signed byte."""
    CHUNKS: tl.constexpr = described(FORMAT, "size") // 32
    PIECES: tl.constexpr = _piece_count(FORMAT, True)
    stored = 0
    for piece in tl.static_range(PIECES):
        shift = _own_byte(_header_places(FORMAT, FIELD, piece, False), chunk % CHUNKS)
        bits = loaded[2 + described(FORMAT, "bits") + FIELD * PIECES + piece] >> shift
        bits &= 2 ** _piece_bits(FORMAT, True, piece) - 1
        stored |= bits << piece * _piece_bits(FORMAT, True, 0)
    return tl.cast(stored - described(FORMAT, "subzero"), tl.int8).to(tl.float32)


@triton.jit
def scaled(
    numbers: tl.tensor, count: tl.tensor, scale: tl.tensor, second: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    """Apply `factors` to levels with a `count` of 1, or to a weighted sum with its total weight."""
    if described(FORMAT, "second") == "zero":
        values = (numbers - second * count) * scale
    elif described(FORMAT, "floats") == 2:
        values = numbers * scale - second * count
    else:
        values = numbers * scale
    return values


@triton.jit
def integer_tile(
    values: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    width: tl.tensor,
    COLUMNS: tl.constexpr,
    FORMAT: tl.constexpr,
    SPAN: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tl.tensor:
    """The integer case of `weights.dequantized`."""
    R: tl.constexpr = row.shape[0]
    C: tl.constexpr = COLUMNS // 32
    rows = row_starts(values, scales, row // 16, row % 16, width, FORMAT, SPAN)
    chunk = first // 32 + tl.arange(0, C)[None, :]
    loaded = load_chunks(rows, chunk, live & (chunk * 32 < width), FORMAT, SPAN, "")
    quads = levels(loaded, FORMAT, NATIVE)
    even = tl.join(tl.join(quads[0], quads[4]), tl.join(quads[2], quads[6]))
    odd = tl.join(tl.join(quads[1], quads[5]), tl.join(quads[3], quads[7]))
    words = tl.join(even, odd)
    picked = tl.join(tl.join(words, words >> 16), tl.join(words >> 8, words >> 24)) & 255
    # Setting the low bits of the float 2 ** 23 adds the byte, faster than a conversion.
    numbers = (picked | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + byte_zero(FORMAT))
    if SPAN % 32 == 0:
        front = factors(loaded, chunk, 0, FORMAT)
        back = front
        if described(FORMAT, "span") == 16:
            back = factors(loaded, chunk, 1, FORMAT)
        scale, second = tl.join(front[0], back[0]), tl.join(front[1], back[1])
        numbers = tl.reshape(numbers, [R, C, 2, 16])
        numbers = scaled(numbers, 1.0, scale[:, :, :, None], second[:, :, :, None], FORMAT)
        tile = tl.reshape(numbers, [R, COLUMNS])
    else:  # groups that divide a chunk, which formats with a header never have
        column = first + tl.arange(0, COLUMNS)[None, :]
        floats = load_floats(rows[1], column // SPAN, live & (column < width), FORMAT, "")
        scale, second = factors(floats, chunk, 0, FORMAT)
        tile = scaled(tl.reshape(numbers, [R, COLUMNS]), 1.0, scale, second, FORMAT)
    return tile
