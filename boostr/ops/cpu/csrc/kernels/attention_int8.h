// Rows of the eight-bit cache, which ops/int8_cache.py defines.
#pragma once

#include "simd/integers.h"
#include "simd/rows.h"

namespace boostr {

constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits

constexpr Index hadamard_size(Index width) { return width & -width; }

template <int Distance>
struct Partners {
  static constexpr int lane(int i) { return i ^ Distance; }
};

template <int Distance = 1>
BOOSTR_INLINE Vec hadamard_of_lanes(Vec x, Index size) {
  if constexpr (Distance < kLanes) {
    if (Distance < size) {
      const Vec partner = shuffle<Partners<Distance>>(x, x);
      const Ints is_high = (__builtin_convertvector(lane_numbers(), Ints) & Distance) != 0;
      return hadamard_of_lanes<2 * Distance>(partner + (is_high ? -x : x), size);
    }
  }
  return x;
}

// The Walsh-Hadamard transform of each block of a padded scratch row, in place.
inline void hadamard(float* x, Index width) {
  const Index size = hadamard_size(width);
  map(x, width, [=](Vec lanes) { return hadamard_of_lanes(lanes, size); }, x);
  for (Index distance = kLanes; distance < size; distance *= 2) {
    for (Index i = 0; i < width; i += kLanes) {
      if (i & distance) continue;
      const Vec low = load(x + i), high = load(x + i + distance);
      store(x + i, low + high), store(x + i + distance, low - high);
    }
  }
}

// Of a padded scratch row. It is NaN if any element is: as integers, those come above the rest.
inline float largest_magnitude(const float* x, Index count) {
  Ints most{};
  for (Index i = 0; i < count; i += kLanes) {
    const Ints size = load_raw<Ints>(x + i) & 0x7fffffff;
    most = size > most ? size : most;
  }
  const auto fold = [&](auto partners) {
    const Ints other = (Ints)shuffle<decltype(partners)>((Vec)most, (Vec)most);
    most = other > most ? other : most;
  };
  fold(Partners<1>()), fold(Partners<2>());
  fold(Partners<4 % kLanes>()), fold(Partners<8 % kLanes>());
  return ((Vec)most)[0];
}

// Fills padded(count) floats with a dense row of codes times their scale, and zeros past `count`.
inline void read_codes(Row codes, Index count, float scale, float* to) {
  const auto scaled = [=](const void* from) {
    return __builtin_convertvector((Ints)(load_bytes(from) << 24) >> 24, Vec) * scale;
  };
  Index i = 0;
  for (; i + kLanes <= count; i += kLanes) store(to + i, scaled(codes.data + i));
  if (i < count) {
    char tail[kLanes] = {};
    std::memcpy(tail, codes.data + i, count - i);
    store(to + i, scaled(tail));
  }
}

}  // namespace boostr
