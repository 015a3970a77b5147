// Products of matrices in scratch: the core of work that arithmetic bounds.
#pragma once

#include "simd/operand.h"

namespace boostr {

// A tile's sums take three quarters of the registers.
constexpr int kTileRows = 6, kTileVectors = kRegisters / 8, kTileColumns = kTileVectors * kLanes;

// The left factor. Its elements are broadcast one by one, so it may as well lie transposed.
struct Left {
  const float* data;
  Index row_pitch, depth_pitch;

  static Left plain(Matrix m) { return {m.data, m.pitch, 1}; }
  static Left transposed(Matrix m) { return {m.data, 1, m.pitch}; }
};

// What stays of the output's earlier contents.
struct Keep {
  enum { kNothing, kAll, kByRow, kByColumn } how;
  const float* factors = nullptr;
  Index offset = 0;  // with kByRow, the earlier contents may lie this many floats from the output
};

template <bool Pairs, int Rows, int Vectors>
__attribute__((noinline)) void multiply_tile(const Left& left, const Matrix& right, Index depth,
                                             const Matrix& out, const Keep& keep, Index row,
                                             Index column) {
  const float* a = left.data + row * left.row_pitch;
  const float* b = right.data + column;
  const Index a_row = left.row_pitch, a_step = left.depth_pitch, b_step = right.pitch;
  Vec sums[Rows][Vectors] = {};
#pragma GCC unroll 2
  for (Index k = 0; k < depth; ++k, a += a_step, b += b_step) {
    Vec across[Vectors];
    BOOSTR_UNROLL
    for (int v = 0; v < Vectors; ++v) across[v] = load(b + v * kLanes);
    BOOSTR_UNROLL
    for (int r = 0; r < Rows; ++r) {
      // As an integer, since the word may be a pair of bf16 that looks like a NaN.
      const Vec down = (Vec)(Bits{} + load_raw<std::uint32_t>(a + r * a_row));
      BOOSTR_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[r][v] = madd_words<Pairs>(down, across[v], sums[r][v]);
    }
  }
  const Matrix tile = out.from(row, column);
  const auto finish = [&](auto combine) __attribute__((always_inline)) {
    BOOSTR_UNROLL
    for (int r = 0; r < Rows; ++r) {
      BOOSTR_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        float* to = tile[r] + v * kLanes;
        store(to, combine(sums[r][v], to, row + r, column + v * kLanes));
      }
    }
  };
  const float* factors = keep.factors;
  const Index offset = keep.offset;
  switch (keep.how) {
    case Keep::kNothing:
      return finish([](Vec sum, float*, Index, Index) { return sum; });
    case Keep::kAll:
      return finish([](Vec sum, float* old, Index, Index) { return sum + load(old); });
    case Keep::kByRow:
      return finish([=](Vec sum, float* old, Index r, Index) {
        return madd(load(old + offset), splat(factors[r]), sum);
      });
    case Keep::kByColumn:
      return finish([=](Vec sum, float* old, Index, Index c) {
        return madd(load(old), load(factors + c), sum);
      });
  }
}

// out [rows, columns] = what is kept of it + left [rows, depth] * right [depth, columns]. Columns
// are rounded up to whole vectors. With Pairs, each word of both factors is two bf16.
template <bool Pairs = false>
void multiply(Left left, Matrix right, Index rows, Index columns, Index depth, Matrix out,
              Keep keep = {Keep::kNothing}) {
  for (Index column = 0; column < columns; column += kTileColumns) {
    with_constant<kTileVectors>(ceil_div(columns - column, kLanes), [&](auto vectors) {
      for (Index row = 0; row < rows; row += kTileRows) {
        with_constant<kTileRows>(rows - row, [&](auto height) {
          multiply_tile<Pairs, height(), decltype(vectors)::value>(left, right, depth, out, keep,
                                                                   row, column);
        });
      }
    });
  }
}

}  // namespace boostr
