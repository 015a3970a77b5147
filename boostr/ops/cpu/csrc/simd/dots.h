// Dot products of stored rows with a few prepared ones: the core of work that memory bounds.
#pragma once

#include "simd/operand.h"

namespace boostr {

// Prefetches memory in address order, at the pace at which the caller's loop uses it up. Several
// short rows read side by side look like no stream to the processor's own prefetcher.
struct Lookahead {
  std::uintptr_t next;
  Index pace;  // bytes a turn

  template <int MostBytes>
  BOOSTR_INLINE void turn() {
    BOOSTR_UNROLL
    for (int offset = 0; offset < MostBytes; offset += 64) prefetch(next + offset);
    next += pace;
  }
};

constexpr int kDotGroup = kRegisters == 32 ? 8 : 4;  // prepared rows that one pass serves

constexpr int dot_tile_rows(int group) { return 4 * group <= kRegisters * 3 / 4 ? 4 : 3; }

// out[m][r] = dot(stored row r, x[m]) for r < Rows and m < Group.
template <int Rows, int Group, class T>
BOOSTR_INLINE void dot_tile(const T* stored, Index pitch, Index depth, Matrix x, Matrix out,
                            Lookahead& ahead) {
  using Op = Operand<T>;
  Vec sums[Group * Rows] = {};
  const float* words = x.data;
  const auto step = [&](const T* from, Index from_pitch) __attribute__((always_inline)) {
    BOOSTR_UNROLL
    for (int p = 0; p < Op::kParts; ++p, words += kLanes) {
      if constexpr (Group < Rows) {  // hold the smaller side in registers
        Vec held[Group];
        BOOSTR_UNROLL
        for (int m = 0; m < Group; ++m) held[m] = load(words + m * x.pitch);
        BOOSTR_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const Vec passing = Op::part(from + r * from_pitch, p);
          BOOSTR_UNROLL
          for (int m = 0; m < Group; ++m) {
            sums[m * Rows + r] = madd_words<Op::kPairs>(held[m], passing, sums[m * Rows + r]);
          }
        }
      } else {
        Vec held[Rows];
        BOOSTR_UNROLL
        for (int r = 0; r < Rows; ++r) held[r] = Op::part(from + r * from_pitch, p);
        BOOSTR_UNROLL
        for (int m = 0; m < Group; ++m) {
          const Vec passing = load(words + m * x.pitch);
          BOOSTR_UNROLL
          for (int r = 0; r < Rows; ++r) {
            sums[m * Rows + r] = madd_words<Op::kPairs>(passing, held[r], sums[m * Rows + r]);
          }
        }
      }
    }
  };
  Index k = 0;
  for (; k + Op::kStep <= depth; k += Op::kStep) {
    ahead.turn<Rows * Op::kStep * sizeof(T)>();
    step(stored + k, pitch);
  }
  if (k < depth) {
    T tails[Rows][Op::kStep] = {};
    for (int r = 0; r < Rows; ++r) std::copy_n(stored + r * pitch + k, depth - k, tails[r]);
    step(tails[0], Op::kStep);
  }

  constexpr int kWhole = Group * Rows / kLanes * kLanes, kRest = Group * Rows - kWhole;
  float totals[padded(Group * Rows)];
  BOOSTR_UNROLL
  for (int i = 0; i < kWhole; i += kLanes) store(totals + i, lane_sums<kLanes>(sums + i));
  if constexpr (kRest > 0) store(totals + kWhole, lane_sums<kRest>(sums + kWhole));
  BOOSTR_UNROLL
  for (int m = 0; m < Group; ++m) std::memcpy(out[m], totals + m * Rows, Rows * sizeof(float));
}

template <int Group, class T>
__attribute__((noinline)) std::uintptr_t dot_group(const T* stored, Index pitch, Index rows,
                                                   Index depth, Matrix x, Matrix out,
                                                   std::uintptr_t next, Index passes) {
  constexpr int kRows = dot_tile_rows(Group);
  Lookahead ahead{next, ceil_div(kRows * Operand<T>::kStep * sizeof(T), passes)};
  Index r = 0;
  for (; r + kRows <= rows; r += kRows) {
    dot_tile<kRows, Group>(stored + r * pitch, pitch, depth, x, out.from(0, r), ahead);
  }
  ahead.pace /= kRows;
  for (; r < rows; ++r)
    dot_tile<1, Group>(stored + r * pitch, pitch, depth, x, out.from(0, r), ahead);
  return ahead.next;
}

// out[m][r] = dot(stored row r, x[m]) for r < rows and m < count, where x is prepared. Meanwhile
// it prefetches as many bytes as it reads, from `next` on. A sum does not depend on `count`.
template <class T>
void dots(const T* stored, Index pitch, Index rows, Index depth, Matrix x, Index count, Matrix out,
          std::uintptr_t next) {
  const Index passes = ceil_div(count, kDotGroup);
  for (Index pass = 0, m = 0; pass < passes; ++pass) {
    const Index size = passes == 1 ? count : (count - m) / (passes - pass);
    with_constant<kDotGroup>(size, [&](auto group) {
      next = dot_group<group()>(stored, pitch, rows, depth, x.from(m), out.from(m), next, passes);
    });
    m += size;
  }
}

}  // namespace boostr
