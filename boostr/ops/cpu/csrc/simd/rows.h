// Moves rows of any dtype and stride to and from fp32 scratch, so that most kernels see only that.
#pragma once

#include <algorithm>
#include <type_traits>

#include "runtime/kernel.h"
#include "simd/math.h"

namespace boostr {

// Scratch rows are whole vectors long, so that loops over them have no tail.
constexpr Index padded(Index count) { return round_up(count, kLanes); }

BOOSTR_INLINE Vec load(const float* from) { return load_raw<Vec>(from); }
BOOSTR_INLINE Vec load(const Float16* from) { return from_float16(load_raw<Halves>(from)); }
BOOSTR_INLINE Vec load(const BFloat16* from) { return (Vec)(widen(load_raw<Halves>(from)) << 16); }

BOOSTR_INLINE void store(float* to, Vec x) { std::memcpy(to, &x, sizeof x); }

BOOSTR_INLINE void store(Float16* to, Vec x) {
  const Halves halves = to_float16(x);
  std::memcpy(to, &halves, sizeof halves);
}

// Rounds to nearest, ties to even. A NaN gets all its bits set.
BOOSTR_INLINE Bits to_bfloat16(Vec x) {
  const Bits bits = (Bits)x;
  return ((bits + 0x7fffu + (bits >> 16 & 1u)) | (Bits)(x != x)) >> 16;
}

BOOSTR_INLINE void store(BFloat16* to, Vec x) {
  const Halves halves = narrow(to_bfloat16(x));
  std::memcpy(to, &halves, sizeof halves);
}

template <class T>
BOOSTR_INLINE void store_two(T* to, Vec a, Vec b) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    store_narrowed(to, to_bfloat16(a), to_bfloat16(b));
  } else {
    store(to, a), store(to + kLanes, b);
  }
}

// Up to a vector's worth of elements, touching no others. The remaining lanes are zero.
template <class T>
Vec load_some(const T* from, Index count, Index stride = 1) {
  T staged[kLanes] = {};
  for (Index i = 0; i < std::min<Index>(count, kLanes); ++i) staged[i] = from[i * stride];
  return load(staged);
}

template <class T>
void store_some(T* to, Vec x, Index count, Index stride = 1) {
  T staged[kLanes];
  store(staged, x);
  for (Index i = 0; i < std::min<Index>(count, kLanes); ++i) to[i * stride] = staged[i];
}

// Calls `action` with a value of the type that a float dtype names.
template <class Action>
BOOSTR_INLINE auto with_float_type(DType dtype, Action action) {
  if (dtype == kBFloat16) return action(BFloat16{});
  if (dtype == kFloat16) return action(Float16{});
  return action(float{});
}

// Calls `action` with `value`, from 1 to Max, as a compile-time constant.
template <int Max, class Action>
BOOSTR_INLINE void with_constant(Index value, Action action) {
  if constexpr (Max > 1) {
    if (value < Max) return with_constant<Max - 1>(value, action);
  }
  action(std::integral_constant<int, Max>());
}

// Converts the whole vectors of a dense row, and leaves `i` after them. The next rows usually
// follow in memory, and the processor's prefetcher stops at every page.
template <class To, class From>
BOOSTR_INLINE void copy_vectors(To* to, const From* from, Index count, Index& i) {
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
    prefetch(reinterpret_cast<std::uintptr_t>(from + i) + 2048);
    store_two(to + i, load(from + i), load(from + i + kLanes));
    store_two(to + i + 2 * kLanes, load(from + i + 2 * kLanes), load(from + i + 3 * kLanes));
  }
  for (; i + kLanes <= count; i += kLanes) store(to + i, load(from + i));
}

// Fills padded(count) floats, with zeros past `count`.
inline void read(Row row, Index count, float* to) {
  if (row.dtype > kFloat16) {
    for (Index i = 0; i < padded(count); ++i) to[i] = i < count ? row.integer(i) : 0;
    return;
  }
  with_float_type(row.dtype, [=](auto type) {
    const auto* from = row.as<decltype(type)>();
    Index i = 0;
    if (row.stride == 1) copy_vectors(to, from, count, i);
    for (; i < count; i += kLanes) {
      store(to + i, load_some(from + i * row.stride, count - i, row.stride));
    }
  });
}

inline void write(Row row, Index count, const float* from) {
  with_float_type(row.dtype, [=](auto type) {
    auto* to = row.as<decltype(type)>();
    Index i = 0;
    if (row.stride == 1) copy_vectors(to, from, count, i);
    for (; i < count; i += kLanes) {
      store_some(to + i * row.stride, load(from + i), count - i, row.stride);
    }
  });
}

// `staged` is a padded scratch row.
inline void move_row(Row from, Row to, Index count, float* staged) {
  if (from.dtype == to.dtype && from.stride == 1 && to.stride == 1) {
    std::memmove(to.data, from.data, count * size_of(from.dtype));
  } else {
    read(from, count, staged);
    write(to, count, staged);
  }
}

// For a row that is needed soon, in a walk whose strides the processor's prefetcher cannot follow.
inline void prefetch(Row row, Index count) {
  const auto start = reinterpret_cast<std::uintptr_t>(row.data);
  const Index bytes = row.stride == 1 ? count * size_of(row.dtype) : 0;
  for (std::uintptr_t line = start & ~std::uintptr_t{63}; line < start + bytes; line += 64)
    prefetch(line);
  asm volatile("");  // or GCC finds that the function has no effect, and drops every call
}

inline float read_one(Row row, Index i) {
  float values[kLanes];
  read(row.from(i), 1, values);
  return values[0];
}

// to[i] = function(from[i]...) over padded scratch rows.
template <class Function, class... Floats>
BOOSTR_INLINE void map(float* to, Index count, Function function, const Floats*... from) {
  for (Index i = 0; i < count; i += kLanes) store(to + i, function(load(from + i)...));
}

// to[i] = finish(exp(argument(i)), i) for the vectors of a padded scratch row.
template <class Argument, class Finish>
BOOSTR_INLINE void map_exp(float* to, Index count, Argument argument, Finish finish) {
  constexpr int kWide = 4;
  Index i = 0;
  for (; i + kWide * kLanes <= count; i += kWide * kLanes) {
    Vec x[kWide];
    each<kWide>([&](int v) { x[v] = argument(i + v * kLanes); });
    exp(x);
    each<kWide>([&](int v) { store(to + i + v * kLanes, finish(x[v], i + v * kLanes)); });
  }
  for (; i < count; i += kLanes) store(to + i, finish(exp(argument(i)), i));
}

inline void silu(float* x, Index count) {
  map_exp(
      x, count, [=](Index i) { return -load(x + i); },
      [=](Vec power, Index i) { return load(x + i) / (1.0f + power); });
}

// Calls `use(silu, its slope, i)` for the vectors of a padded scratch row, and stores the result.
template <class Use>
BOOSTR_INLINE void map_silu(float* x, Index count, Use use) {
  map_exp(
      x, count, [=](Index i) { return -load(x + i); },
      [=](Vec power, Index i) {
        const Vec sigmoid = 1.0f / (1.0f + power), value = load(x + i) * sigmoid;
        return use(value, madd(value, 1.0f - sigmoid, sigmoid), i);
      });
}

// GELU in its tanh form is x * sigmoid(kGeluLinear * x + kGeluCubic * x^3).
constexpr float kGeluLinear = 1.5957691f, kGeluCubic = 0.044715f * kGeluLinear;

// As `map_silu`.
template <class Use>
BOOSTR_INLINE void map_gelu(float* x, Index count, Use use) {
  const auto cubic = [=](Index i) { return load(x + i) * load(x + i) * kGeluCubic; };
  map_exp(
      x, count, [=](Index i) { return -load(x + i) * (cubic(i) + kGeluLinear); },
      [=](Vec power, Index i) {
        const Vec sigmoid = 1.0f / (1.0f + power), value = load(x + i) * sigmoid;
        return use(value, value * (1.0f - sigmoid) * (cubic(i) * 3.0f + kGeluLinear) + sigmoid, i);
      });
}

// Of two padded scratch rows.
inline float dot(const float* x, const float* y, Index count) {
  Vec sums[4] = {};
  const auto add = [&](int v, Index i) { sums[v] = madd(load(x + i), load(y + i), sums[v]); };
  Index i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) each<4>([&](int v) { add(v, i + v * kLanes); });
  for (; i < count; i += kLanes) add(0, i);
  return lane_sum(sums[0] + sums[1] + sums[2] + sums[3]);
}

// A matrix of floats in scratch.
struct Matrix {
  float* data;
  Index pitch;  // floats from one row to the next

  float* operator[](Index row) const { return data + row * pitch; }
  Matrix from(Index row, Index column = 0) const { return {(*this)[row] + column, pitch}; }
};

// An odd number of cache lines to a row, so that a column spreads over all of the cache's sets.
constexpr Index spread(Index columns) { return (ceil_div(columns, 16) | 1) * 16; }

// With room for whole vectors, in rows and in columns.
inline Matrix take_matrix(Scratch& scratch, Index rows, Index columns) {
  return {scratch.take(padded(rows) * spread(columns)), spread(columns)};
}

// Both matrices must have room for whole vectors, in rows and in columns.
inline void transpose(Matrix from, Index rows, Index columns, Matrix to) {
  for (Index row = 0; row < rows; row += kLanes) {
    for (Index column = 0; column < columns; column += kLanes) {
      Vec block[kLanes];
      BOOSTR_UNROLL
      for (int i = 0; i < kLanes; ++i) block[i] = load(from[row + i] + column);
      transpose(block);
      BOOSTR_UNROLL
      for (int i = 0; i < kLanes; ++i) store(to[column + i] + row, block[i]);
    }
  }
}

}  // namespace boostr
