// Products of int8, int4 and MXFP4 weights, in the layout that ops/integer.py describes, with
// rounded rows.
//
// A lane holds one output's codes, so a product needs no sum across lanes, and the rows of x are
// broadcast a word at a time. Sums are exact integers over a chunk of 32 terms, and fp32 from
// there.
#pragma once

#include "simd/integers.h"
#include "simd/rows.h"

namespace boostr {

constexpr int kTileOutputs = 16, kChunk = 32;
constexpr int kVectorsPerTile = kTileOutputs / kLanes;

using Word = std::uint32_t;

// A scale of 2^(bits - 127).
struct Exponent {
  std::uint8_t bits;
};

BOOSTR_INLINE Vec load(const Exponent* from) {
  const Ints bits = (Ints)(load_bytes(from) << 23), least = Ints{} + (1 << 22);  // a subnormal
  return (Vec)(bits > least ? bits : least);
}

// A format's levels say what its codes stand for: (level - kOffset) * kUnit * scale. A level is the
// code itself, or its entry in kTable. Levels are unsigned, as the byte products need.
template <int CodeBits>
struct EvenLevels {
  static constexpr int kBits = CodeBits, kOffset = 1 << (CodeBits - 1);
  static constexpr float kUnit = 1;
  static constexpr bool kHasTable = false, kHasExponents = false;
};

// E2M1 floats, with exponents for scales. Doubled, they are whole numbers from -12 to 12.
struct Mxfp4Levels {
  static constexpr int kBits = 4, kOffset = 12;
  static constexpr float kUnit = 0.5f;
  static constexpr bool kHasTable = true, kHasExponents = true;
  static constexpr std::uint8_t kTable[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                              12, 11, 10, 9,  8,  6,  4,  0};
};

// The code in the low bits of each lane, as a float that still lacks kUnit and its scale.
template <class Levels>
BOOSTR_INLINE Vec lowest_code(Bits words) {
  Bits levels = words & ((1u << Levels::kBits) - 1);
  if constexpr (Levels::kHasTable) levels = look_up_bytes(Levels::kTable, levels) & 0xffu;
  return __builtin_convertvector((Ints)levels - Levels::kOffset, Vec);
}

// Codes that are multiplied as bytes or as shorts. Shorts round x 256 times more finely.
template <class Levels, bool AsBytes = kByteProducts != ByteProducts::kNone>
struct Codes : Levels {
  static constexpr int kBits = Levels::kBits;
  static constexpr bool kAsBytes = AsBytes;
  static constexpr bool kByPairs = kAsBytes && kByteProducts == ByteProducts::kPairs;
  // 16 bits hold a half chunk's sum for 4 bits. For int8 they hold one pair's, and that only if two
  // values of x of the same sign add up to 128 at most.
  static constexpr bool kShortSums = kByPairs && kBits == 4, kBoundsPairs = kByPairs && kBits == 8;
  // Larger levels than int4's fit only if each of the two short sums takes off its own offsets.
  static constexpr bool kSplitsStart = kShortSums && Levels::kOffset > 8;
  static_assert(!kShortSums || kChunk / 2 * Levels::kOffset * 127 < 1 << 15);
  static constexpr bool kSigned =
      kAsBytes && kBits == 8 && kByteProducts == ByteProducts::kSignedQuads;
  static constexpr int kSlotBits = kAsBytes ? 8 : 16, kSlots = 32 / kSlotBits;
  static constexpr int kParts = kSlotBits / kBits;  // vectors that one stored vector makes
  static constexpr float kLargest = kAsBytes ? 127 : 127 * 256;

  // A chunk of a row of x.
  struct Rounded {
    Word words[kBits][kParts];
    Word start;  // of the sum, which takes off what the codes' offset adds
    float scale;
  };

  // The levels of codes p, p + kParts, ... of each word, one to a slot.
  static BOOSTR_INLINE Bits part(Bits words, int p) {
    if constexpr (kParts == 1) return kSigned ? words ^ 0x80808080u : words;
    constexpr Word kMask = ((1u << kBits) - 1) * (kAsBytes ? 0x01010101u : 0x00010001u);
    const Bits shifted = (Bits)((ShortBits)words >> p * kBits);
    const Bits codes = !kAsBytes && p == kParts - 1 ? shifted : shifted & kMask;
    if constexpr (Levels::kHasTable) {
      return look_up_bytes(Levels::kTable, codes) & (kAsBytes ? ~0u : 0x00ff00ffu);
    }
    return codes;
  }

  static BOOSTR_INLINE Bits madd(Bits codes, Bits x, Bits sums) {
    if constexpr (kBoundsPairs)
      return settled(madd_shorts(madd_bytes(codes, x, Bits{}), ones(), sums));
    return settled(kAsBytes ? madd_bytes(codes, x, sums) : madd_shorts(codes, x, sums));
  }

  static BOOSTR_INLINE Vec total(Bits sums) {
    if constexpr (kShortSums) sums = madd_shorts(sums, ones(), Bits{});
    return __builtin_convertvector((Ints)sums, Vec);
  }

  // Puts values in the order in which `part` gives their codes.
  template <int Half>
  struct Order {
    static constexpr int lane(int i) {
      const int at = Half * kLanes + i, within = at % (kParts * kSlots);
      return at - within + within / kSlots + within % kSlots * kParts;
    }
  };

  // To integers of up to kLargest. An infinity or a NaN makes the scale one too.
  static BOOSTR_INLINE void round(const float* from, Rounded& to) {
    constexpr int kVectors = kChunk / kLanes;
    Vec x[kVectors];
    Ints sizes{};
    each<kVectors>([&](int v) {
      x[v] = load(from + v * kLanes);
      sizes = larger(sizes, (Ints)x[v] & 0x7fffffff);
      if constexpr (kBoundsPairs) {
        const Vec pairs = x[v] + shuffle<Neighbours>(x[v], x[v]);
        sizes = larger(sizes, (Ints)pairs & 0x7fffffff);
      }
    });
    const float step = std::max(((Vec)spread_largest(sizes))[0], 1e-30f) * (1 / kLargest);
    to.scale = step * Levels::kUnit;
    const Vec inverse = splat(1 / step), magic = splat(0x1.8p23f);  // leaves it in the low bits
    Vec sum{}, high{};  // `high` is of the values that go to the high one of two short sums
    each<kVectors>([&](int v) {
      x[v] = x[v] * inverse + magic;
      sum += x[v] - magic;
      const Ints place = __builtin_convertvector(lane_numbers(), Ints) + v * kLanes;
      if constexpr (kSplitsStart) high += (place & 4) != 0 ? x[v] - magic : Vec{};
    });
    const auto start = [&](Vec values) -> Word {
      return ((Bits)magic - (Bits)(lane_sum(values) + magic))[0] * Levels::kOffset;
    };
    to.start = kSigned ? 0 : kShortSums ? start(sum - high) & 0xffffu : start(sum);
    if constexpr (kSplitsStart) to.start |= start(high) << 16;
    each<kVectors / 2>([&](int pair) {
      const Bits a = (Bits)shuffle<Order<0>>(x[2 * pair], x[2 * pair + 1]);
      const Bits b = (Bits)shuffle<Order<1>>(x[2 * pair], x[2 * pair + 1]);
      char* place = reinterpret_cast<char*>(to.words) + pair * kLanes * kSlotBits / 4;
      kAsBytes ? store_bytes(place, a, b) : store_narrowed(place, a & 0xffffu, b & 0xffffu);
    });
  }

 private:
  struct Neighbours {
    static constexpr int lane(int i) { return i ^ 1; }
  };

  static BOOSTR_INLINE Bits ones() { return Bits{} + 0x00010001u; }

  static BOOSTR_INLINE Ints larger(Ints a, Ints b) { return a > b ? a : b; }

  template <int Size = 1>
  static BOOSTR_INLINE Ints spread_largest(Ints v) {
    if constexpr (Size == kLanes) {
      return v;
    } else {
      return spread_largest<Size * 2>(larger(v, (Ints)shuffle<Blocks<Size, 1>>((Vec)v, (Vec)v)));
    }
  }
};

using PreciseInt8 = Codes<EvenLevels<8>, false>;

// Tiles of one weight. Each has scales [chunks, kTileOutputs], in fp16 or fp32, or as exponents.
struct Tiles {
  const Word* codes;
  Index pitch;  // words from one tile to the next
  Row scales;
  Index scale_pitch;
  Index chunks;
  Index lead;  // how many bytes of codes ahead to prefetch
};

// out [Rows, Count * kTileOutputs], from x [chunks, Rows].
template <class Format, int Rows, int Count>
__attribute__((noinline)) void multiply_codes(const Tiles& tiles, const typename Format::Rounded* x,
                                              Matrix out) {
  constexpr int kVectors = Count * kVectorsPerTile;
  const Word* lines[Count];
  each<Count>([&](int t) { lines[t] = tiles.codes + t * tiles.pitch; });
  const Index scale_pitch = tiles.scale_pitch, lead = tiles.lead, chunks = tiles.chunks;
  const Row scales = tiles.scales;
  // The totals stay in memory, which leaves the registers to the sums.
  for (int r = 0; r < Rows; ++r) each<kVectors>([&](int v) { store(out[r] + v * kLanes, Vec{}); });
  for (Index chunk = 0; chunk < chunks; ++chunk, x += Rows) {
    Bits sums[Rows * kVectors];
    BOOSTR_UNROLL
    for (int i = 0; i < Rows * kVectors; ++i) sums[i] = Bits{} + x[i / kVectors].start;
    BOOSTR_UNROLL
    for (int w = 0; w < Format::kBits; ++w) {
      BOOSTR_UNROLL
      for (int p = 0; p < Format::kParts; ++p) {
        BOOSTR_UNROLL
        for (int i = 0; i < Rows * kVectors; ++i) {  // the smaller side stays in registers
          const int r = Rows < kVectors ? i % Rows : i / kVectors;
          const int v = Rows < kVectors ? i / Rows : i % kVectors;
          const Bits codes = Format::part(
              load_raw<Bits>(lines[v / kVectorsPerTile] + v % kVectorsPerTile * kLanes), p);
          Bits& sum = sums[r * kVectors + v];
          sum = Format::madd(codes, Bits{} + x[r].words[w][p], sum);
        }
        asm volatile("" ::: "memory");  // loading the codes again is cheaper than keeping them
      }
      BOOSTR_UNROLL
      for (int t = 0; t < Count; ++t) {
        const Word* line = lines[t];
        prefetch_stream(reinterpret_cast<std::uintptr_t>(line) + lead);
        asm("" : "+r"(line));  // else all come from one pointer, by offsets that live in memory
        lines[t] = line + kTileOutputs;
      }
    }
    BOOSTR_UNROLL
    for (int t = 0; t < Count; ++t) {
      const Index at = t * scale_pitch + chunk * kTileOutputs;
      Vec scale[kVectorsPerTile];
      if (Format::kHasExponents || __builtin_expect(scales.dtype == kFloat16, true)) {
        using Scale = std::conditional_t<Format::kHasExponents, Exponent, Float16>;
        const Scale* from = scales.as<Scale>() + at;
        prefetch_stream(reinterpret_cast<std::uintptr_t>(from) + 256);
        BOOSTR_UNROLL
        for (int v = 0; v < kVectorsPerTile; ++v) scale[v] = load(from + v * kLanes);
      } else {
        BOOSTR_UNROLL
        for (int v = 0; v < kVectorsPerTile; ++v)
          scale[v] = load(scales.as<float>() + at + v * kLanes);
      }
      BOOSTR_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const float step = x[r].scale;
        BOOSTR_UNROLL
        for (int v = t * kVectorsPerTile; v < (t + 1) * kVectorsPerTile; ++v) {
          const Vec sum = Format::total(sums[r * kVectors + v]);
          float* total = out[r] + v * kLanes;
          store(total, madd(sum, scale[v % kVectorsPerTile] * step, load(total)));
        }
      }
    }
  }
}

}  // namespace boostr
