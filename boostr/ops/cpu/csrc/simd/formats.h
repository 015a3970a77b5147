// The formats of integer weights, as in ops/formats.py:
//
//   value = scale * subscale * (level - zero) - minimum * subminimum
//
// A lane holds one output's words, and a `block` points at the first word of the first lane.
#pragma once

#include <tuple>

#include "simd/integers.h"
#include "simd/rows.h"

namespace boostr {

// A quad is the four values that one lane holds as bytes.
constexpr int kTileOutputs = 16, kChunk = 32, kQuads = kChunk / 4;

#define BOOSTR_LAMBDA __attribute__((always_inline))

using Word = std::uint32_t;

constexpr Word kOneByte = 1, kFourBytes = 0x01010101;

// `Width` bits of each value, from byte `First` on. The lowest bits of `Run` bytes hold the first
// `Run` values, their next bits the next `Run`, and so on until those bytes are full.
template <int First, int Width, int Run>
struct Plane {
  static constexpr int kBits = Width;

  // Value i, or with kFourBytes the quad that starts there, shifted `up`.
  static BOOSTR_INLINE Bits read(const Word* block, unsigned i, Word bytes, unsigned up = 0) {
    const unsigned byte = First + i / (Run * 8 / Width) * Run + i % Run;
    const unsigned shift = byte % 4 * 8 + i / Run % (8 / Width) * Width;
    const Bits word = load_raw<Bits>(block + byte / 4 * kTileOutputs);
    return (shift >= up ? word >> (shift - up) : word << (up - shift)) &
           (((1u << Width) - 1) << up) * bytes;
  }
};

template <class Low, class High>
struct Planes {
  static constexpr int kBits = Low::kBits + High::kBits;

  static BOOSTR_INLINE Bits read(const Word* block, unsigned i, Word bytes) {
    return Low::read(block, i, bytes) | High::read(block, i, bytes, Low::kBits);
  }
};

// The 8 subscales, then the 8 subminimums, of Q4_K and Q5_K.
struct SixBits {
  static constexpr int kBits = 6;

  static BOOSTR_INLINE Bits read(const Word* block, unsigned i, Word) {
    const unsigned byte = i / 8 * 4 + i % 4;
    if (i % 8 < 4) return Plane<0, 8, 1>::read(block, byte, kOneByte) & 63u;
    return Plane<8, 4, 4>::read(block, byte, kOneByte) |
           Plane<0, 2, 8>::read(block, 24 + byte, kOneByte, 4);
  }
};

struct SignedBytes {
  static constexpr int kBits = 8;

  static BOOSTR_INLINE Bits read(const Word* block, unsigned i, Word) {
    const Bits word = load_raw<Bits>(block + i / 4 * kTileOutputs);
    return (Bits)((Ints)(word << (24 - 8 * (i % 4))) >> 24);
  }
};

// The float that follows a group's scale. An addend is a negated minimum.
enum class Second { kNone, kMinimum, kAddend, kZero };

// The codes of a chunk fill `Width` words. A width that is no power of two takes two planes.
template <int Width, int Low = Width == 3                 ? 2
                               : Width == 5 || Width == 6 ? 4
                                                          : Width>
using CodesOf = std::conditional_t<
    Low == Width, Plane<0, Low, 4 * Low>,
    Planes<Plane<0, Low, 4 * Low>, Plane<4 * Low, Width - Low, 4 * (Width - Low)>>>;

// A block is one chunk. Levels are unsigned, as the byte products need, and at most kTop.
template <int Width, int Zero, Second Other = Second::kNone>
struct Format {
  using Codes = CodesOf<Width>;
  using Subscales = void;
  static constexpr int kBits = Width, kSize = kChunk, kSpan = kChunk, kHeader = 0, kWords = Width;
  static constexpr int kZero = Zero, kTop = (1 << Width) - 1;
  static constexpr Second kSecond = Other;
  static constexpr int kFloats = Other == Second::kNone ? 1 : 2;
  static constexpr bool kHasTable = false, kHasExponents = false, kAlternates = false;
};

// The nibbles of a byte are neighbours. Read as a plane, a word gives a quad of its even values,
// and then one of its odd values.
template <int Zero, Second Other = Second::kNone>
struct Nibbles : Format<4, Zero, Other> {
  using Codes = Plane<0, 4, 4>;
  static constexpr bool kAlternates = true;
};

// A block is a header of subscales, then eight chunks.
template <class Base, int Span, class SubPlanes, int Subzero = 0>
struct KQuant : Base {
  using Subscales = SubPlanes;
  static constexpr int kSize = 256, kSpan = Span, kSubzero = Subzero;
  static constexpr int kHeader = ceil_div(kSize / Span * Base::kFloats * SubPlanes::kBits, 32);
  static constexpr int kWords = kHeader + kSize / kChunk * Base::kBits;
};

// E2M1 floats, with exponents for scales. Doubled, they are whole numbers from -12 to 12.
struct Mxfp4 : Nibbles<12> {
  static constexpr int kTop = 24;
  static constexpr bool kHasTable = true, kHasExponents = true;
  static constexpr std::uint8_t kTable[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                              12, 11, 10, 9,  8,  6,  4,  0};
};

struct IQ4_NL : Format<4, 128> {
  static constexpr int kTop = 241;
  static constexpr bool kHasTable = true;
  static constexpr std::uint8_t kTable[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                              129, 141, 153, 166, 181, 197, 217, 241};
};

using Int4 = Nibbles<8>;
using Int8 = Format<8, 128>;
using Uint2 = Format<2, 0, Second::kZero>;
using Uint3 = Format<3, 0, Second::kZero>;
using Uint4 = Nibbles<0, Second::kZero>;
using Uint8 = Format<8, 0, Second::kZero>;
using Q4_1 = Format<4, 0, Second::kAddend>;
using Q5_0 = Format<5, 16>;
using Q5_1 = Format<5, 0, Second::kAddend>;
using IQ4_XS = KQuant<IQ4_NL, 32, Planes<Plane<4, 4, 1>, Plane<2, 2, 1>>, 32>;
using Q2_K = KQuant<Format<2, 0, Second::kMinimum>, 16, Plane<0, 4, 16>>;
using Q3_K = KQuant<Format<3, 4>, 16, Planes<Plane<0, 4, 8>, Plane<8, 2, 4>>, 32>;
using Q4_K = KQuant<Format<4, 0, Second::kMinimum>, 32, SixBits>;
using Q5_K = KQuant<Format<5, 0, Second::kMinimum>, 32, SixBits>;
using Q6_K = KQuant<Format<6, 32>, 16, SignedBytes>;

// In the order of FORMATS in ops/formats.py.
using Formats = std::tuple<Int4, Int8, Mxfp4, Uint2, Uint3, Uint4, Uint8, Q4_1, Q5_0, Q5_1, IQ4_NL,
                           IQ4_XS, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K>;
constexpr int kFormats = std::tuple_size_v<Formats>;

// Calls `action` with a value of the format that has this index.
template <class Action>
BOOSTR_INLINE void with_format(Index index, Action action) {
  with_constant<kFormats>(index + 1,
                          [&](auto n) { action(std::tuple_element_t<n() - 1, Formats>{}); });
}

// The place, in its chunk, of the value that byte `byte` of quad `quad` holds.
constexpr int place_of(int quad, int byte, bool alternates) {
  return alternates ? quad / 2 * 8 + byte * 2 + quad % 2 : quad * 4 + byte;
}

template <class F>
BOOSTR_INLINE Bits levels_of(const Word* block, unsigned quad) {
  const Word* chunk = block + (F::kHeader + quad / kQuads * F::kBits) * kTileOutputs;
  const Bits codes = F::Codes::read(chunk, 4 * (quad % kQuads), kFourBytes);
  if constexpr (F::kHasTable) return look_up_bytes(F::kTable, codes);
  return codes;
}

BOOSTR_INLINE Vec as_floats(Bits integers) { return __builtin_convertvector((Ints)integers, Vec); }

// The floats of a vector's worth of outputs, for one group or sub-block.
struct Factors {
  Vec scale, second;
};

// `group` points at the first lane's scale, in a tile's floats.
template <class F>
BOOSTR_INLINE Factors group_factors(const char* group, DType dtype) {
  if constexpr (F::kHasExponents) {  // half of 2^(byte - 127), since the levels are doubled
    const Ints bits = (Ints)(load_bytes(group) << 23), least = Ints{} + (1 << 22);  // a subnormal
    return {(Vec)(bits > least ? bits : least) * 0.5f, Vec{}};
  }
  const auto both = [&](auto type) BOOSTR_LAMBDA {
    const auto* floats = reinterpret_cast<const decltype(type)*>(group);
    return Factors{load(floats), F::kFloats == 2 ? load(floats + kTileOutputs) : Vec{}};
  };
  if (F::kSize > kChunk || __builtin_expect(dtype == kFloat16, true)) return both(Float16{});
  return dtype == kBFloat16 ? both(BFloat16{}) : both(float{});
}

template <class F>
BOOSTR_INLINE Factors sub_factors(const Word* block, unsigned sub, Factors group) {
  using Subscales = typename F::Subscales;
  if constexpr (!std::is_void_v<Subscales>) {
    group.scale *= as_floats(Subscales::read(block, sub, kOneByte) - Word{F::kSubzero});
    if constexpr (F::kFloats == 2) {
      group.second *= as_floats(Subscales::read(block, F::kSize / F::kSpan + sub, kOneByte));
    }
  }
  return group;
}

// The values of levels that are one to a lane, rounded as ops/formats.py rounds them.
template <class F>
BOOSTR_INLINE Vec values_of(Bits levels, Factors factors) {
  if (F::kSecond == Second::kZero) return (as_floats(levels) - factors.second) * factors.scale;
  const Vec values = as_floats(levels - Word{F::kZero}) * factors.scale;
  if (F::kSecond == Second::kNone) return values;
  return F::kSecond == Second::kMinimum ? values - factors.second : values + factors.second;
}

}  // namespace boostr
