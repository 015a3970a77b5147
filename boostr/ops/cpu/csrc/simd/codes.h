// Products of integer weights with rows of x that are rounded to integers.
//
// A lane holds one output's levels, so a product needs no sum across lanes, and the rows of x are
// broadcast a word at a time. Sums are exact integers over a span of 16 or 32 terms, and fp32 from
// there. Every format is first unpacked to the same form, so that the products are written once.
#pragma once

#include "simd/formats.h"

namespace boostr {

constexpr int kStageChunks = 8;  // a stage is the 256 values of the largest block

enum class Method {
  kBytes,
  kShorts,  // half as fast, but x is rounded 256 times more finely
  // Bytes, by Winograd's inner product: (x0 + w1)(x1 + w0) is x0 w0 + x1 w1, plus one term of x
  // alone and one of the weights alone. Two additions replace one of two multiplications, which
  // pays where some units can add but not multiply, as on Zen 4.
  kFolded,
};

// How a format's levels are multiplied. `Wide` levels take all 8 bits.
template <Method How, bool Wide, int Span, bool Minimums>
struct Products {
  static constexpr bool kAsBytes = How != Method::kShorts, kFolds = How == Method::kFolded;
  static constexpr bool kHasMinimums = Minimums;
  static constexpr int kWords = kAsBytes ? kQuads : 2 * kQuads, kParts = kChunk / Span;
  static constexpr int kFoldedQuads = 3;  // of each half chunk; all four would leave units idle
  // Where bytes are multiplied in pairs, 16 bits hold the sum of half a span of narrow levels, once
  // their zero is taken off. Of wide ones they hold one pair's, and that only if two values of x of
  // the same sign add up to 128 at most.
  static constexpr bool kByPairs = kAsBytes && kByteProducts == ByteProducts::kPairs;
  static constexpr bool kShortSums = kByPairs && !Wide, kBoundsPairs = kByPairs && Wide;

  // A stage of a row of x. The last index is the chunk.
  struct Rounded {
    Word words[kWords][kStageChunks];
    Word starts[kParts][kStageChunks];  // of the sums, which take off what the levels' zero adds
    float steps[kStageChunks];
    float sums[kParts][kStageChunks];  // minus those of the rounded values, for the minimums
  };

  // A chunk of a vector's worth of outputs.
  struct Unpacked {
    Bits words[kWords + kFolds];       // when folded, the last is the term of the weights alone
    Vec floats[1 + Minimums][kParts];  // the scales, and any minimums

    BOOSTR_INLINE Factors factors(int part) const {
      return {floats[0][part], floats[Minimums][part]};
    }
  };

  static BOOSTR_INLINE Bits madd(Bits levels, Bits x, Bits sums) {
    if constexpr (kBoundsPairs) {
      return settled(madd_shorts(madd_bytes(levels, x, Bits{}), ones(), sums));
    }
    return settled(kAsBytes ? madd_bytes(levels, x, sums) : madd_shorts(levels, x, sums));
  }

  // `first` and `second` are the levels that go with x0 and x1, shifted as `fold` leaves them.
  static BOOSTR_INLINE Bits madd_folded(Bits first, Bits second, Bits x0, Bits x1, Bits sums) {
    return settled(madd_bytes(add_bytes(x0, second), add_bytes(x1, first), sums));
  }

  static BOOSTR_INLINE Vec total(Bits sums) {
    return as_floats(kShortSums ? madd_shorts(sums, ones(), Bits{}) : sums);
  }

  // Scales a span's sums and adds them to a vector of totals. `step` and `sum` are those of x.
  static BOOSTR_INLINE void add_span(Bits sums, Factors factors, float step, float sum,
                                     float* totals) {
    Vec all = boostr::madd(total(sums), factors.scale * step, load(totals));
    if constexpr (Minimums) all = boostr::madd(factors.second, splat(sum), all);
    store(totals, all);
  }

  static BOOSTR_INLINE Bits negated(Bits sums) {
    return kShortSums ? (Bits)(-(ShortBits)sums) : -sums;
  }

  // Shifts the levels so that, with x up to `largest` added, one of each two fits an unsigned byte
  // and the other a signed one. Returns the term of the weights alone.
  static BOOSTR_INLINE Bits fold(Bits* words, Word largest) {
    Bits term{};
    each<kFoldedQuads>([&](int q) {
      Bits &first = words[q], &second = words[q + kQuads / 2];
      first = add_bytes(first, Bits{} + (largest + 128) * kFourBytes);
      second = add_bytes(second, Bits{} + largest * kFourBytes);
      term = madd_bytes(second, first, term);
    });
    return term;
  }

  // Adds up a span's products to sums [Rows, Columns]. `levels(column, word)` and `x(row, word)`
  // give the factors.
  template <int Rows, int Columns, class Levels, class X>
  static BOOSTR_INLINE void multiply(int part, Levels levels, X x, Bits* sums) {
    constexpr int kCount = kWords / kParts, kHalf = kQuads / 2;
    BOOSTR_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const int w = kFolds ? i / 2 + i % 2 * kHalf : part * kCount + i;
      const bool folded = kFolds && w % kHalf < kFoldedQuads;
      if (folded && w >= kHalf) continue;
      Bits first[Columns], second[Columns];
      each<Columns>([&](int v) {
        first[v] = levels(v, w);
        if (folded) second[v] = levels(v, w + kHalf);
      });
      BOOSTR_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Bits x0 = x(r, w), x1 = folded ? x(r, w + kHalf) : x0;
        BOOSTR_UNROLL
        for (int v = 0; v < Columns; ++v) {
          Bits& sum = sums[r * Columns + v];
          sum = folded ? madd_folded(first[v], second[v], x0, x1, sum) : madd(first[v], x0, sum);
        }
      }
    }
  }

 private:
  static BOOSTR_INLINE Bits ones() { return Bits{} + 0x00010001u; }
};

// What rounding x needs to know of the format.
struct Rounding {
  Word largest;  // integer, where x becomes bytes
  Word zero;     // of the unpacked levels
  bool alternates;
};

// A format's products by a method.
template <class F, Method How>
struct Codes {
  static constexpr bool kWide = F::kTop > 63, kHasMinimums = F::kFloats == 2;
  // Such formats round x so that it fits a byte with a level added, whatever the method.
  static constexpr bool kCanFold = F::kTop < 32 && F::kSpan == kChunk && !F::kHasTable;
  static constexpr Method kMethod = kByteProducts == ByteProducts::kNone  ? Method::kShorts
                                    : How == Method::kFolded && !kCanFold ? Method::kBytes
                                                                          : How;
  using P =
      Products<kMethod, kWide && kByteProducts == ByteProducts::kPairs, F::kSpan, kHasMinimums>;

  // Levels are centred where their sums need it, and the minimums make up for that.
  static constexpr int kZero = kHasMinimums && F::kTop > 15 ? (F::kTop + 1) / 2 : F::kZero;
  static constexpr bool kSigned =
      kWide && P::kAsBytes && kByteProducts == ByteProducts::kSignedQuads;
  static constexpr Rounding kRounding{kCanFold ? (255 - F::kTop) / 2 : 127, kSigned ? 0 : kZero,
                                      F::kAlternates};
  static_assert(kWide ||
                F::kSpan / 2 * std::max(kZero, F::kTop - kZero) * kRounding.largest < 1 << 15);

  static BOOSTR_INLINE Bits word(const Word* block, unsigned chunk, int w) {
    const Bits levels = levels_of<F>(block, chunk * kQuads + (P::kAsBytes ? w : w / 2));
    if (P::kAsBytes) return kSigned ? levels ^ 0x80808080u : levels;
    return w % 2 ? (Bits)((ShortBits)levels >> 8) : levels & 0x00ff00ffu;
  }

  // A span's scale and minimum.
  static BOOSTR_INLINE Factors factors(const Word* block, unsigned chunk, int part, Factors group) {
    const auto [scale, second] = sub_factors<F>(block, chunk * P::kParts + part, group);
    if (F::kSecond == Second::kZero) return {scale, (second - splat(kZero)) * scale};
    const Vec minimum = F::kSecond == Second::kAddend ? -second : second;
    return {scale, kZero ? madd(scale, splat(-kZero), minimum) : minimum};
  }

  static BOOSTR_INLINE void unpack(const Word* block, unsigned chunk, Factors group,
                                   typename P::Unpacked& to) {
    BOOSTR_UNROLL
    for (int w = 0; w < P::kWords; ++w) to.words[w] = word(block, chunk, w);
    BOOSTR_UNROLL
    for (int part = 0; part < P::kParts; ++part) {
      const Factors own = factors(block, chunk, part, group);
      to.floats[0][part] = own.scale;
      if constexpr (kHasMinimums) to.floats[1][part] = own.second;
    }
    if constexpr (P::kFolds) to.words[P::kWords] = -P::fold(to.words, kRounding.largest);
  }
};

// Adds a chunk's products with chunk `c` of x [Rows] to totals [Rows, Columns * kLanes]. They stay
// in memory, which leaves the registers to the sums. `words(column, word)` and
// `factors(column, part)` give the weights.
template <class P, int Rows, int Columns, class Words, class Floats>
BOOSTR_INLINE void add_chunk(Words words, Floats factors, const typename P::Rounded* x, Index c,
                             Matrix totals) {
  BOOSTR_UNROLL
  for (int part = 0; part < P::kParts; ++part) {
    Bits sums[Rows * Columns];
    BOOSTR_UNROLL
    for (int i = 0; i < Rows * Columns; ++i) {
      sums[i] = Bits{} + x[i / Columns].starts[part][c];
      if constexpr (P::kFolds) sums[i] += words(i % Columns, P::kWords);
    }
    const auto inputs = [&](int r, int w) BOOSTR_LAMBDA { return Bits{} + x[r].words[w][c]; };
    P::template multiply<Rows, Columns>(part, words, inputs, sums);
    Factors own[Columns];
    BOOSTR_UNROLL
    for (int v = 0; v < Columns; ++v) own[v] = factors(v, part);
    BOOSTR_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const float step = x[r].steps[c], sum = x[r].sums[part][c];
      BOOSTR_UNROLL
      for (int v = 0; v < Columns; ++v) {
        P::add_span(sums[r * Columns + v], own[v], step, sum, totals[r] + v * kLanes);
      }
    }
    if (Rows > 1) asm volatile("" ::: "memory");  // or the compiler keeps totals in registers too
  }
}

template <class P, int Rows, int Columns>
BOOSTR_INLINE void add_chunk(const typename P::Unpacked* weights, const typename P::Rounded* x,
                             Index c, Matrix totals) {
  const auto words = [&](int v, int w) BOOSTR_LAMBDA { return weights[v].words[w]; };
  const auto factors = [&](int v, int part) BOOSTR_LAMBDA { return weights[v].factors(part); };
  add_chunk<P, Rows, Columns>(words, factors, x, c, totals);
}

}  // namespace boostr
