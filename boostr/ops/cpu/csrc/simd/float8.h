// FP8 values, and the scales of their blocks.
#pragma once

#include "simd/integers.h"
#include "simd/operand.h"

namespace boostr {

template <int ExponentBits>
struct Float8 {
  std::uint8_t bits;
};

using E4M3 = Float8<4>;
using E5M2 = Float8<5>;

// Two vectors' worth, in order and exactly, by way of fp16.
template <int ExponentBits>
BOOSTR_INLINE void convert_two(const Float8<ExponentBits>* from, float* to) {
  ShortBits bits = (ShortBits)load_widened(from) << (3 + ExponentBits);
  // In e4m3 the sign now also stands in the exponent's top bit. Adding 1 to the mantissa leaves
  // that bit as it is but for NaN, so this clears it for numbers and sets it for NaN.
  if constexpr (ExponentBits == 4) bits ^= (bits + 0x80) & 0x4000;
  const float bias = ExponentBits == 4 ? 256 : 1;
  each<2>([&](int v) { store(to + v * kLanes, from_float16(half_of(bits, v)) * bias); });
}

// Fills `count` floats, rounded up to two vectors with zeros. It prefetches `lead` bytes ahead.
template <class T>
void convert_row(const T* from, Index count, float* to, Index lead = 1024) {
  constexpr int kStep = 2 * kLanes;
  Index k = 0;
  for (; k + kStep <= count; k += kStep) {
    prefetch(reinterpret_cast<std::uintptr_t>(from + k) + lead);
    convert_two(from + k, to + k);
  }
  if (k < count) {
    T tail[kStep] = {};
    std::copy(from + k, from + count, tail);
    convert_two(tail, to + k);
  }
}

// For products, the bits go straight into an fp32, which is half again as fast. Its exponent keeps
// its own bias, which the two gains make up for. The code of NaN reads as 480. A subnormal
// code stays subnormal, which some processors are slow at, but only one weight in 10,000 is.
template <>
struct Operand<E4M3> {
  using T = E4M3;
  static constexpr bool kPairs = false;
  static constexpr int kStep = 4 * kLanes, kParts = 4;
  static constexpr float kInputGain = 0x1p64f, kSumGain = 0x1p56f;

  static constexpr Index words(Index count) { return round_up(count, kStep); }

  // Byte `which` / 2 + `which` % 2 * 2 of each lane.
  static BOOSTR_INLINE Vec part(const T* step, int which) {
    const ShortBits bytes = load_raw<ShortBits>(step);
    const Shorts high = (Shorts)(which < 2 ? bytes << 8 : bytes);
    const Vec pairs = (Vec)((ShortBits)(high >> 4) & 0x87f0);
    return which % 2 ? second_of_pairs(pairs) : first_of_pairs(pairs);
  }

  // Puts words(count) floats in the order of the parts, in place, and applies their gain.
  static void arrange(float* x, Index count) {
    for (float* step = x; step < x + count; step += kStep) {
      Vec v[4];
      each<4>([&](int i) { v[i] = load(step + i * kLanes) * kInputGain; });
      const auto split = [&](Vec a, Vec b, int part) {
        store(step + part * kLanes, shuffle<EveryOther<0>>(a, b));
        store(step + (part + 1) * kLanes, shuffle<EveryOther<1>>(a, b));
      };
      split(shuffle<EveryOther<0>>(v[0], v[1]), shuffle<EveryOther<0>>(v[2], v[3]), 0);
      split(shuffle<EveryOther<1>>(v[0], v[1]), shuffle<EveryOther<1>>(v[2], v[3]), 2);
    }
  }
};

// The scales of an FP8 weight [outputs, depth], one for each block.
struct BlockScales {
  // The scalars are a block's height and width.
  BlockScales(const Tensor& scales, const double* scalars, Index outputs, Index depth)
      : scales(scales),
        height(scalars[0] >= 1 && scalars[0] < outputs ? scalars[0] : outputs),
        width(scalars[1] >= 1 && scalars[1] < depth ? scalars[1] : depth),
        depth(depth) {
    require(scales.size[0] == ceil_div(outputs, height) && scales.size[1] == ceil_div(depth, width),
            "the scales do not cover the weight");
  }

  // Multiplies a row in scratch by the scales of weight row n.
  void apply(Index n, float* row) const {
    const Row own = scales.at(n / height);
    for (Index block = 0, k = 0; k < depth; ++block) {
      const float scale = own.as<float>()[block * own.stride];
      const Index end = std::min(k + width, depth);
      for (; k + kLanes <= end; k += kLanes) store(row + k, load(row + k) * scale);
      for (; k < end; ++k) row[k] *= scale;
    }
  }

  const Tensor& scales;
  const Index height, width, depth;
};

}  // namespace boostr
