// The few instructions of Intel's AMX that integer products need. Its eight registers are tiles of
// up to 16 rows of 64 bytes. The emulated build follows Intel's pseudocode for each instruction,
// and aborts where the processor would fault.
#pragma once

#include <cstdlib>

#include "simd/vec.h"

namespace boostr::amx {

constexpr int kTiles = 8, kRows = 16, kRowBytes = 64;

struct alignas(64) Shapes {
  std::uint8_t palette = 1, start_row = 0, reserved[14] = {};
  std::uint16_t row_bytes[16] = {};
  std::uint8_t rows[16] = {};
};
static_assert(sizeof(Shapes) == 64);

#if defined(BOOSTR_AMX)

// These are assembly because GCC's intrinsics do not say which memory they read, so that it may
// drop or delay the stores before them. Assembly also needs no compiler flag.
BOOSTR_INLINE void configure(const Shapes& shapes) { asm volatile("ldtilecfg %0" ::"m"(shapes)); }

BOOSTR_INLINE void release() { asm volatile("tilerelease"); }

template <int Tile>
BOOSTR_INLINE void zero() {
  asm volatile("tilezero %%tmm%c0" ::"n"(Tile));
}

// `pitch` is in bytes.
template <int Tile>
BOOSTR_INLINE void load(const void* from, Index pitch) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(pitch), "n"(Tile) : "memory");
}

template <int Tile>
BOOSTR_INLINE void store(void* to, Index pitch) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(pitch), "n"(Tile) : "memory");
}

// Sums [m, n] += A [m, k, 4] times B [k, n, 4]. The factors are signed bytes.
template <int Sums, int A, int B>
BOOSTR_INLINE void multiply() {
  asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"n"(Sums), "n"(A), "n"(B));
}

#else

struct Tile {
  int rows, row_bytes;
  std::int8_t bytes[kRows][kRowBytes];
};
inline thread_local Tile tiles[kTiles];

inline void fault_unless(bool valid) {
  if (!valid) std::abort();
}

inline Tile& configured(int tile) {
  fault_unless(tile < kTiles && tiles[tile].rows && tiles[tile].row_bytes % 4 == 0);
  return tiles[tile];
}

// It reads bytes at the documented offsets, so that it checks the layout of Shapes too.
inline void configure(const Shapes& shapes) {
  const auto* bytes = reinterpret_cast<const std::uint8_t*>(&shapes);
  for (int i = 0; i < 16; ++i) {
    const int row_bytes = bytes[16 + 2 * i] | bytes[17 + 2 * i] << 8, rows = bytes[48 + i];
    fault_unless(bytes[i] == (i == 0) && !rows == !row_bytes);
    fault_unless(rows <= (i < kTiles ? kRows : 0) && row_bytes <= kRowBytes);
    if (i < kTiles) tiles[i] = {rows, row_bytes, {}};
  }
}

inline void release() { std::memset(tiles, 0, sizeof tiles); }

template <int T>
void zero() {
  std::memset(configured(T).bytes, 0, sizeof(Tile::bytes));
}

template <int T>
void load(const void* from, Index pitch) {
  zero<T>();
  for (int r = 0; r < tiles[T].rows; ++r) {
    std::memcpy(tiles[T].bytes[r], static_cast<const char*>(from) + r * pitch, tiles[T].row_bytes);
  }
}

template <int T>
void store(void* to, Index pitch) {
  for (int r = 0; r < configured(T).rows; ++r) {
    std::memcpy(static_cast<char*>(to) + r * pitch, tiles[T].bytes[r], tiles[T].row_bytes);
  }
}

template <int Sums, int A, int B>
void multiply() {
  static_assert(Sums != A && Sums != B && A != B);
  Tile &sums = configured(Sums), &a = configured(A), &b = configured(B);
  fault_unless(sums.rows == a.rows && sums.row_bytes == b.row_bytes && a.row_bytes == 4 * b.rows);
  for (int m = 0; m < sums.rows; ++m) {
    for (int n = 0; n < sums.row_bytes; n += 4) {
      auto sum = load_raw<std::uint32_t>(&sums.bytes[m][n]);
      for (int k = 0; k < a.row_bytes; ++k) sum += a.bytes[m][k] * b.bytes[k / 4][n + k % 4];
      std::memcpy(&sums.bytes[m][n], &sum, 4);
    }
  }
}

#endif

}  // namespace boostr::amx
