// Rounds rows of x to the integers that codes.h multiplies, with a step for every chunk.
#pragma once

#include "simd/codes.h"

namespace boostr {

// Rounds kLanes chunks at once, one to a lane, so that nothing is reduced across lanes. They go to
// stages that lie `pitch` apart, from chunk `first` on, and none goes past chunk `end`. An infinity
// or a NaN makes its chunk's step one too.
template <class P>
__attribute__((noinline)) void round_chunks(const float* from, Rounding rounding, Index first,
                                            Index end, typename P::Rounded* stages, Index pitch) {
  Vec x[kChunk / kLanes][kLanes];
  Ints sizes[2] = {};
  const auto cover = [&](int i, Vec values) BOOSTR_LAMBDA {
    const Ints size = (Ints)values & 0x7fffffff;
    sizes[i % 2] = size > sizes[i % 2] ? size : sizes[i % 2];
  };
  for (int square = 0; square < kChunk / kLanes; ++square) {
    Vec lines[kLanes];
    each<kLanes>([&](int c) { lines[c] = load(from + c * kChunk + square * kLanes); });
    transpose(lines);
    each<kLanes>([&](int i) {
      cover(i, x[square][i] = lines[i]);
      if (P::kBoundsPairs && i % 2) cover(i + 1, lines[i] + lines[i ^ 1]);
    });
  }
  cover(0, (Vec)sizes[1]);
  const float largest = rounding.largest * (P::kAsBytes ? 1 : 256);
  const Vec step = at_least((Vec)sizes[0], splat(1e-30f)) * (1 / largest), inverse = 1 / step;
  const auto integer = [&](int quad, int byte) BOOSTR_LAMBDA {
    const unsigned i = place_of(quad, byte, rounding.alternates);
    return (Bits)(x[i / kLanes][i % kLanes] * inverse + 0x1.8p23f);  // it is in the low bits
  };
  const auto join = [](Bits low, Bits high, int bits) {
    return (low & ((1u << bits) - 1)) | high << bits;
  };
  Bits words[P::kWords];
  each<kQuads>([&](int q) {
    if constexpr (P::kAsBytes) {
      words[q] =
          join(join(integer(q, 0), integer(q, 1), 8), join(integer(q, 2), integer(q, 3), 8), 16);
    } else {
      each<2>([&](int b) { words[2 * q + b] = join(integer(q, b), integer(q, b + 2), 16); });
    }
  });

  // What the products give where all the levels are the same.
  const auto product = [&](int part, Word level) BOOSTR_LAMBDA {
    Bits levels[P::kWords], sum{};
    each<P::kWords>(
        [&](int w) { levels[w] = Bits{} + level * (P::kAsBytes ? kFourBytes : 0x10001); });
    if constexpr (P::kFolds) sum = -P::fold(levels, rounding.largest);
    P::template multiply<1, 1>(
        part, [&](int, int w) { return levels[w]; }, [&](int, int w) { return words[w]; }, &sum);
    return sum;
  };
  Bits starts[P::kParts];
  Vec sums[P::kParts] = {};
  each<P::kParts>([&](int part) {
    starts[part] = P::negated(product(part, rounding.zero));
    if constexpr (P::kHasMinimums) {
      const Vec ones = P::total(product(part, 1));
      sums[part] = (P::kFolds ? ones - P::total(product(part, 0)) : ones) * -step;
    }
  });

  constexpr int kAtOnce = std::min(kLanes, kStageChunks);
  BOOSTR_UNROLL
  for (int lane = 0; lane < kLanes; lane += kAtOnce) {
    if (first + lane >= end) break;
    auto& to = stages[(first + lane) / kStageChunks * pitch];
    const auto put = [&](auto* chunks, const auto& lanes) BOOSTR_LAMBDA {
      const char* own = reinterpret_cast<const char*>(&lanes) + 4 * lane;
      std::memcpy(chunks + (kAtOnce < kStageChunks ? first % kStageChunks : 0), own, 4 * kAtOnce);
    };
    each<P::kWords>([&](int w) { put(to.words[w], words[w]); });
    each<P::kParts>([&](int p) { put(to.starts[p], starts[p]), put(to.sums[p], sums[p]); });
    put(to.steps, step);
  }
}

}  // namespace boostr
