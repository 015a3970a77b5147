// Dot products of stored rows with a few prepared ones: the core of work that memory bounds.
#pragma once

#include "simd/operand.h"

namespace boostr {

// Prefetches several streams of memory, `gap` bytes apart, at the pace at which the caller's loops
// use them up. A core gets a third more bandwidth from a few long streams than from one.
template <int Streams>
struct Lookahead {
  std::uintptr_t next;
  Index gap;
  Index passes;  // how often the caller reads each byte

  template <int Bytes>
  Index pace() const {
    return ceil_div(Bytes, Streams * passes);
  }

  // For one turn of a loop that reads `Bytes` in all.
  template <int Bytes>
  BOOSTR_INLINE void turn(Index pace) {
    BOOSTR_UNROLL
    for (int stream = 0; stream < Streams; ++stream) {
      BOOSTR_UNROLL
      for (int offset = 0; offset * Streams < Bytes; offset += 64)
        prefetch_stream(next + stream * gap + offset);
    }
    next += pace;
  }
};

constexpr int kDotGroup = kRegisters == 32 ? 8 : 4;  // prepared rows that one pass serves

constexpr Index dot_passes(Index count) { return ceil_div(count, kDotGroup); }

// The most prepared rows that leave registers for a tile of this many stored rows. With 16, twelve
// sums would fit but for the mask that splits bf16, and one spilled sum halves the speed.
constexpr int most_prepared(int rows) {
  return std::min((kRegisters == 32 ? 24 : 9) / rows, kDotGroup);
}

// Calls `action` with the best number of stored rows to a tile, as a compile-time constant.
template <class Action>
BOOSTR_INLINE void with_tile_rows(Index count, Action action) {
  const Index group = ceil_div(count, dot_passes(count));
  if (group <= most_prepared(4)) return action(std::integral_constant<int, 4>());
  if (group <= most_prepared(3)) return action(std::integral_constant<int, 3>());
  if constexpr (most_prepared(3) < kDotGroup) action(std::integral_constant<int, 2>());
}

// Where row r of tile t lies: t * tile + r * row elements on.
struct Spacing {
  Index tile, row;
};

// out[m][r * out_pitch] = dot(stored row r, x[m]) for r < Rows and m < Group.
template <int Rows, int Group, class T, class Ahead>
BOOSTR_INLINE void dot_tile(const T* stored, Index pitch, Index depth, Matrix x, Matrix out,
                            Index out_pitch, Ahead& ahead, Index pace) {
  using Op = Operand<T>;
  Vec sums[Group * Rows] = {};
  const auto step = [&](const T* from, Index from_pitch,
                        const float* words) __attribute__((always_inline)) {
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
  // The tail goes first: a call to copy it would push sums that were already in use to memory.
  const Index whole = depth / Op::kStep * Op::kStep;
  if (whole < depth) {
    T tails[Rows][Op::kStep] = {};
    for (int r = 0; r < Rows; ++r) std::copy_n(stored + r * pitch + whole, depth - whole, tails[r]);
    step(tails[0], Op::kStep, x.data + Op::words(whole));
  }
  const float* words = x.data;
  for (const T* from = stored; from < stored + whole; from += Op::kStep) {
    ahead.template turn<Rows * Op::kStep * sizeof(T)>(pace);
    step(from, pitch, words);
    words += Op::words(Op::kStep);
  }

  constexpr int kWhole = Group * Rows / kLanes * kLanes, kRest = Group * Rows - kWhole;
  float totals[padded(Group * Rows)];
  BOOSTR_UNROLL
  for (int i = 0; i < kWhole; i += kLanes) store(totals + i, lane_sums<kLanes>(sums + i));
  if constexpr (kRest > 0) store(totals + kWhole, lane_sums<kRest>(sums + kWhole));
  BOOSTR_UNROLL
  for (int m = 0; m < Group; ++m) {
    if (out_pitch == 1) {
      std::memcpy(out[m], totals + m * Rows, Rows * sizeof(float));
    } else {
      BOOSTR_UNROLL
      for (int r = 0; r < Rows; ++r) out[m][r * out_pitch] = totals[m * Rows + r];
    }
  }
}

template <int Rows, int Group, class T, class Ahead>
__attribute__((noinline)) void dot_pass(const T* stored, Spacing in, Index tiles, Index depth,
                                        Matrix x, Matrix out, Spacing to, Ahead& shared_ahead) {
  Ahead ahead = shared_ahead;  // a copy can stay in registers
  const Index pace = ahead.template pace<Rows * Operand<T>::kStep * sizeof(T)>();
  for (Index t = 0; t < tiles; ++t) {
    dot_tile<Rows, Group>(stored + t * in.tile, in.row, depth, x, out.from(0, t * to.tile), to.row,
                          ahead, pace);
  }
  shared_ahead = ahead;
}

// The dot product of each stored row, spaced as `in`, with `count` prepared rows x. That with x[m]
// goes to out[m], spaced as `to`. A sum depends neither on `count` nor on the tiling.
template <int Rows, class T, class Ahead>
void dots(const T* stored, Spacing in, Index tiles, Index depth, Matrix x, Index count, Matrix out,
          Spacing to, Ahead& ahead) {
  for (Index left = dot_passes(count), m = 0; left > 0 && tiles > 0; --left) {
    const Index size = (count - m) / left;
    with_constant<most_prepared(Rows)>(size, [&](auto group) {
      dot_pass<Rows, group()>(stored, in, tiles, depth, x.from(m), out.from(m), to, ahead);
    });
    m += size;
  }
}

}  // namespace boostr
