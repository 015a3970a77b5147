// How rows stored as T enter a dot product.
//
// One side is read in place, a step of kStep elements at a time, each step giving kParts vectors.
// The other side is prepared once, as 32-bit words in the order that those vectors have.
#pragma once

#include "simd/rows.h"

namespace boostr {

template <class T>
struct Operand {
  static constexpr bool kBFloat = std::is_same_v<T, BFloat16>;
  static constexpr bool kPairs = kBFloat && kHasPairProducts;  // a word holds two elements
  static constexpr int kStep = kBFloat ? 2 * kLanes : kLanes;
  // Without pair products, bf16 splits into even and odd elements at one instruction a vector,
  // where widening it in order would take two.
  static constexpr int kParts = kBFloat && !kPairs ? 2 : 1;

  static constexpr Index words(Index count) { return ceil_div(count, kStep) * kParts * kLanes; }

  // A lane for each element or, of bf16, for each pair.
  static BOOSTR_INLINE Vec lanes(const T* step) {
    return kBFloat ? load_raw<Vec>(step) : load(step);
  }

  static BOOSTR_INLINE Vec part(Vec lanes, int which) {
    return kParts == 1 ? lanes : which == 0 ? first_of_pairs(lanes) : second_of_pairs(lanes);
  }

  static BOOSTR_INLINE Vec part(const T* step, int which) { return part(lanes(step), which); }

  // Word w of a step, for a vector's worth of rows at once. `element(j)` gives their j-th elements.
  template <class Element>
  static BOOSTR_INLINE Vec across(int w, Element element) {
    if constexpr (kPairs) return (Vec)((Bits)element(2 * w) >> 16 | (Bits)element(2 * w + 1));
    return element(kParts == 2 ? w % kLanes * 2 + w / kLanes : w);
  }

  // A last or strided step, copied out and filled up with zeros.
  struct Staged {
    T values[kStep] = {};

    void fill(const T* from, Index count, Index stride = 1) {
      for (Index i = 0; i < std::min<Index>(count, kStep); ++i) values[i] = from[i * stride];
    }
  };

  // Fills words(count) words from a row of T.
  static void prepare(Row row, Index count, float* to) {
    const T* from = row.as<T>();
    const auto put = [&](const T* step) {
      BOOSTR_UNROLL
      for (int p = 0; p < kParts; ++p, to += kLanes) store(to, part(step, p));
    };
    Index i = 0;
    if (row.stride == 1) {
      for (; i + kStep <= count; i += kStep) put(from + i);
    }
    for (; i < count; i += kStep) {
      Staged staged;
      staged.fill(from + i * row.stride, count - i, row.stride);
      put(staged.values);
    }
  }
};

template <bool Pairs>
BOOSTR_INLINE Vec madd_words(Vec a, Vec b, Vec c) {
  return Pairs ? madd_pairs(a, b, c) : madd(a, b, c);
}

// The most words that `count` elements of any type can take.
constexpr Index max_words(Index count) { return round_up(count, 4 * kLanes); }

}  // namespace boostr
