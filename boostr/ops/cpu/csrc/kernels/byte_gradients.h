// The product of a gradient [rows, N] and an integer weight [N, K], in eight bits.
//
// It sums over the weight's rows, so the weight's own scales, which each belong to part of a row,
// cannot be taken out of the sum. A panel is therefore dequantised and rounded again, with a step
// for every kRun rows of a column. The gradient gets a step for the same runs.
#pragma once

#include "kernels/int_weight.h"
#include "simd/codes.h"
#include "simd/matmul.h"

namespace boostr {

constexpr int kRun = 128, kRunWords = kRun / 4;
// A stage of a panel, 16 KiB, stays in L1 while all the rows cross it.
constexpr int kStageRuns = 2, kStageTerms = kStageRuns * kRun, kPanelColumns = 64;

using ByteRun = Products<Method::kBytes, true, kChunk, false>;
// The gradient is the unsigned factor, where the instructions need one.
constexpr Word kGradientZero = kByteProducts == ByteProducts::kSignedQuads ? 0 : 128;

BOOSTR_INLINE Vec magnitude(Vec x) { return (Vec)((Bits)x & 0x7fffffffu); }

// The nearest integer plus `zero`, in the low bits of each lane.
BOOSTR_INLINE Bits low_integer(Vec x, Vec inverse, Word zero = 0) {
  return (Bits)madd(x, inverse, splat(0x1.8p23f + zero));
}

// A stage of one row of the gradient.
struct GradientStage {
  Word words[kStageRuns][kRunWords];
  float steps[kStageRuns];
};

// Rounds a row of `count` values to stages that lie `pitch` apart. A value that is not finite makes
// a step NaN, and with it the whole row of the product.
inline void round_gradient(Row row, Index count, GradientStage* stages, Index pitch) {
  Vec poison{};
  for (Index first = 0; first < count; first += kRun) {
    float values[kRun];
    const Index size = std::min<Index>(kRun, count - first);
    read(row.from(first), size, values);
    std::fill(values + padded(size), values + kRun, 0.0f);
    Ints sizes{};  // as integers, so that a NaN is the largest
    each<kRun / kLanes>([&](int v) {
      const Ints own = (Ints)magnitude(load(values + v * kLanes));
      sizes = own > sizes ? own : sizes;
    });
    poison = madd((Vec)sizes, Vec{}, poison);
    const float step = std::max(lane_max((Vec)sizes), 1e-30f) * (1.0f / 127);
    const Vec inverse = splat(1 / step);
    GradientStage& to = stages[first / kStageTerms * pitch];
    const Index run = first / kRun % kStageRuns;
    to.steps[run] = step;
    each<kRun / 64>([&](int line) {  // the next row's place
      prefetch(reinterpret_cast<std::uintptr_t>(to.words[run]) + sizeof to + 64 * (line + 1));
    });
    each<kRun / kLanes / 2>([&](int v) {
      const float* from = values + 2 * v * kLanes;
      store_bytes(to.words[run] + v * kLanes / 2, low_integer(load(from), inverse, kGradientZero),
                  low_integer(load(from + kLanes), inverse, kGradientZero));
    });
  }
  stages->steps[0] += lane_sum(poison);
}

// A stage of up to kPanelColumns of the weight's columns, as signed bytes.
class BytePanel {
 public:
  explicit BytePanel(Scratch& local)
      : runs_(local.take<Run>(kStageRuns * kPanelVectors)),
        by_column_(take_matrix(local, kChunk, kRun)),
        by_row_{local.take(kRun * kLanes), kLanes} {}

  // Adds the gradient [rows, outputs] times these `columns` of the weight to totals. The columns
  // start at a whole chunk, and the gradient's stages lie `pitch` apart.
  void multiply(const IntWeight& weight, Index outputs, Range columns, const GradientStage* stages,
                Index pitch, Index rows, Matrix totals) const {
    const Index vectors = ceil_div(columns.end - columns.begin, kLanes);
    for (Index n = 0; n < outputs; n += kStageTerms, stages += pitch) {
      const Index runs = ceil_div(std::min<Index>(kStageTerms, outputs - n), kRun);
      for (Index run = 0; run < runs; ++run) {
        const Index first = n + run * kRun;
        round(weight, {first, std::min(first + kRun, outputs)}, columns,
              runs_ + run * kPanelVectors);
      }
      Index ahead = (n + kStageTerms) / kTileOutputs;
      const Index last = std::min(ahead + kStageTerms / kTileOutputs, weight.tiles);
      for (Index m = 0; m < rows; m += kRows) {
        if (ahead < last) weight.prefetch_columns(ahead++, columns);
        for (Index v = 0; v < vectors; v += kTileVectors) {
          with_constant<kTileVectors>(vectors - v, [&](auto width) {
            with_constant<kRows>(rows - m, [&](auto height) {
              tile<height(), decltype(width)::value>(runs_ + v, runs, stages + m,
                                                     totals.from(m, v * kLanes));
            });
          });
        }
      }
    }
  }

 private:
  static constexpr int kPanelVectors = kPanelColumns / kLanes;
  static constexpr int kRows = kRegisters == 16 ? 5 : kTileRows;  // pairs need spare registers

  // A run of a vector's worth of columns. A word holds four of the weight's rows.
  struct Run {
    Bits words[kRunWords];
    Bits start;  // of the sums, which takes off what the gradient's zero adds
    Vec step;
  };

  void round(const IntWeight& weight, Range rows, Range columns, Run* to) const {
    const Index count = rows.end - rows.begin;
    for (Index k = columns.begin; k < columns.end; k += kLanes) {
      if (k % kChunk == 0) weight.dequantize(rows, k / kChunk, by_column_);
      transpose(by_column_.from(k % kChunk), kLanes, count, by_row_);
      std::fill(by_row_[count], by_row_[kRun], 0.0f);
      round(*to++);
    }
  }

  void round(Run& to) const {
    Vec sizes[4] = {};
    for (int n = 0; n < kRun; n += 4) {
      each<4>([&](int i) {
        const Vec value = load(by_row_[n + i]);
        sizes[i] = at_least(sizes[i], magnitude(value));
        if (ByteRun::kBoundsPairs && i % 2) {
          sizes[i] = at_least(sizes[i], magnitude(value + load(by_row_[n + i - 1])));
        }
      });
    }
    const Vec size = at_least(at_least(sizes[0], sizes[1]), at_least(sizes[2], sizes[3]));
    to.step = at_least(size, splat(1e-30f)) * (1.0f / 127);
    const Vec inverse = 1 / to.step;
    Bits sums[2] = {};
    for (int w = 0; w < kRunWords; w += 2) {
      each<2>([&](int i) {
        Bits word{};
        each<4>([&](int b) {
          word |= (low_integer(load(by_row_[4 * (w + i) + b]), inverse) & 255u) << 8 * b;
        });
        to.words[w + i] = word;
        sums[i] = ByteRun::madd(Bits{} + kGradientZero * kFourBytes, word, sums[i]);
      });
    }
    to.start = -(sums[0] + sums[1]);
  }

  template <int Rows, int Vectors>
  __attribute__((noinline)) static void tile(const Run* panel, Index runs, const GradientStage* x,
                                             Matrix totals) {
    for (Index run = 0; run < runs; ++run, panel += kPanelVectors) {
      Bits sums[Rows][Vectors];
      BOOSTR_UNROLL
      for (int i = 0; i < Rows * Vectors; ++i) {
        sums[i / Vectors][i % Vectors] = panel[i % Vectors].start;
      }
      // The next rows may be as far away as memory.
      const auto next = reinterpret_cast<std::uintptr_t>(x + Rows) + run * Rows * sizeof *x / 2;
#pragma GCC unroll 2
      for (int w = 0; w < kRunWords; ++w) {
        prefetch(next + w * ceil_div(Rows * sizeof *x, kStageRuns * kRunWords));
        Bits across[Vectors];
        BOOSTR_UNROLL
        for (int v = 0; v < Vectors; ++v) across[v] = panel[v].words[w];
        BOOSTR_UNROLL
        for (int r = 0; r < Rows; ++r) {
          const Bits down = Bits{} + x[r].words[run][w];
          BOOSTR_UNROLL
          for (int v = 0; v < Vectors; ++v) sums[r][v] = ByteRun::madd(down, across[v], sums[r][v]);
        }
      }
      BOOSTR_UNROLL
      for (int i = 0; i < Rows * Vectors; ++i) {
        const int r = i / Vectors, v = i % Vectors;
        float* to = totals[r] + v * kLanes;
        store(to, madd(as_floats(sums[r][v]) * panel[v].step, splat(x[r].steps[run]), load(to)));
      }
    }
  }

  Run* const runs_;
  const Matrix by_column_, by_row_;
};

}  // namespace boostr
