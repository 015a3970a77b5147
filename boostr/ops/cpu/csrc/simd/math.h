// Functions of vectors: exponentials, sums across lanes, and transposition.
#pragma once

#include <initializer_list>
#include <limits>

#include "simd/vec.h"

namespace boostr {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Applies `step` to each index in turn, unrolled.
template <int N, class Step>
BOOSTR_INLINE void each(Step step) {
  BOOSTR_UNROLL
  for (int i = 0; i < N; ++i) step(i);
}

BOOSTR_INLINE Vec lane_numbers() {
  Vec lane;
  each<kLanes>([&](int l) { lane[l] = l; });
  return lane;
}

// In place, within 3e-7 of e^x. Exactly 0 below -88, infinite above 88.4, and NaN for NaN. One
// vector's steps all wait for each other, so several vectors take them side by side.
template <int N>
BOOSTR_INLINE void exp(Vec (&x)[N]) {
  // Adding 1.5 * 2^23 leaves the nearest integer to x / ln 2, with the exponent's bias, in the low
  // bits.
  const Vec magic = splat(0x1.8p23f + 127);
  Vec rounded[N], series[N];
  each<N>([&](int i) { x[i] = at_most(at_least(x[i], splat(-88.0f)), splat(89.0f)); });
  each<N>([&](int i) { rounded[i] = madd(x[i], splat(1.44269504f), magic); });
  // ln 2 in two parts, the first short enough to multiply exactly.
  each<N>([&](int i) { x[i] = madd(rounded[i] - magic, splat(-0x1.62e4p-1f), x[i]); });
  each<N>([&](int i) { x[i] = madd(rounded[i] - magic, splat(-1.42860682e-6f), x[i]); });
  each<N>([&](int i) { series[i] = splat(1.0f / 720); });
  BOOSTR_UNROLL
  for (const float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    each<N>([&](int i) { series[i] = madd(series[i], x[i], splat(term)); });
  }
  each<N>([&](int i) { x[i] = series[i] * (Vec)((Bits)rounded[i] << 23); });
}

BOOSTR_INLINE Vec exp(Vec x) {
  Vec one[] = {x};
  exp(one);
  return one[0];
}

// Seen as blocks of Size lanes: block `Which` of each neighbouring two, from a and from b in turn.
template <int Size, int Which>
struct Blocks {
  static constexpr int lane(int i) { return (i & Size ? kLanes + i - Size : i) + Which * Size; }
};

template <int Which>
struct EveryOther {
  static constexpr int lane(int i) { return 2 * i + Which; }
};

// The first or the second halves of a and of b, a lane of each in turn.
template <int Half>
struct Interleaved {
  static constexpr int lane(int i) { return i % 2 * kLanes + Half * kLanes / 2 + i / 2; }
};

// Lane i of the result is the sum of all the lanes of v[i], always added in the same order.
template <int Count, int Size = 1>
BOOSTR_INLINE Vec lane_sums(const Vec* v) {
  static_assert(Count * Size <= kLanes);
  if constexpr (Size == kLanes) {
    return v[0];
  } else {
    Vec folded[(Count + 1) / 2];
    BOOSTR_UNROLL
    for (int i = 0; i < Count; i += 2) {
      const Vec a = v[i], b = v[i + 1 < Count ? i + 1 : i];
      folded[i / 2] = shuffle<Blocks<Size, 0>>(a, b) + shuffle<Blocks<Size, 1>>(a, b);
    }
    return lane_sums<(Count + 1) / 2, Size * 2>(folded);
  }
}

BOOSTR_INLINE float lane_sum(Vec v) { return lane_sums<1>(&v)[0]; }

template <int Size = 1>
BOOSTR_INLINE float lane_max(Vec v) {
  if constexpr (Size == kLanes) {
    return v[0];
  } else {
    return lane_max<Size * 2>(at_least(v, shuffle<Blocks<Size, 1>>(v, v)));
  }
}

template <int Size = 1>
BOOSTR_INLINE void transpose(Vec (&v)[kLanes]) {
  if constexpr (Size < kLanes) {
    BOOSTR_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (i & Size) continue;
      const Vec a = v[i], b = v[i + Size];
      v[i] = shuffle<Blocks<Size, 0>>(a, b);
      v[i + Size] = shuffle<Blocks<Size, 1>>(a, b);
    }
    transpose<Size * 2>(v);
  }
}

}  // namespace boostr
