// The two passes of unscaling and clipping a gradient. Both work in float64.
#include <cmath>

#include "runtime/kernel.h"
#include "simd/rows.h"

namespace boostr {
namespace {

constexpr Index kPiece = 1024;

// Calls `action(first, count, values)` for pieces of a dense vector, as floats or as doubles.
// Floats are in scratch.
template <class Action>
void each_piece(const Tensor& x, Range range, float* scratch, Action action) {
  for (Index first = range.begin; first < range.end; first += kPiece) {
    const Index count = std::min(kPiece, range.end - first);
    if (x.dtype == kFloat64) {
      action(first, count, x.at().from(first).as<double>());
    } else {
      read(x.at().from(first), count, scratch);
      action(first, count, scratch);
    }
  }
}

// Half a vector of floats widens to a whole one of doubles.
constexpr int kWideLanes = kLanes / 2;
using Wide = double __attribute__((vector_size(4 * kLanes)));
using Narrow = float __attribute__((vector_size(2 * kLanes)));

BOOSTR_INLINE Wide load_wide(const double* from) { return load_raw<Wide>(from); }
BOOSTR_INLINE Wide load_wide(const float* from) {
  return __builtin_convertvector(load_raw<Narrow>(from), Wide);
}

// For each part of x, the sum of squares and the largest square.
class Squares {
 public:
  explicit Squares(Arguments& a)
      : out_(a.tensors[0]), x_(a.tensors[1]), scratch_(a.local.take(kPiece)) {
    require(out_.width() == 2, "no pair for each part");
  }

  Index cycles() const { return x_.width() / 2; }

  void run(Team& team) {
    const Range mine = team.share(out_.size[0]);
    for (Index part = mine.begin; part < mine.end; ++part) {
      double sum = 0, most = 0;
      const auto add = [&](Index, Index count, const auto* values) {
        Wide sums[4] = {}, mosts[4] = {};
        Index i = 0;
        for (; i + 4 * kWideLanes <= count; i += 4 * kWideLanes) {
          each<4>([&](int v) {
            const Wide x = load_wide(values + i + v * kWideLanes), square = x * x;
            sums[v] += square;
            mosts[v] = mosts[v] > square ? mosts[v] : square;
          });
        }
        for (int v = 0; v < 4; ++v) {
          for (int l = 0; l < kWideLanes; ++l)
            sum += sums[v][l], most = std::max(most, +mosts[v][l]);
        }
        for (; i < count; ++i) {
          const double square = double{values[i]} * values[i];
          sum += square, most = std::max(most, square);
        }
      };
      each_piece(x_, cut(x_.width(), part, out_.size[0], kPiece), scratch_, add);
      double* pair = out_.at(part).as<double>();
      pair[0] = sum, pair[1] = most;
    }
  }

 private:
  const Tensor &out_, &x_;
  float* const scratch_;
};

// out = x * factor. They may be one tensor.
class Rescale {
 public:
  explicit Rescale(Arguments& a)
      : out_(a.tensors[0]),
        x_(a.tensors[1]),
        factor_(a.scalars[0]),
        scratch_(a.local.take(kPiece)) {
    require(out_.dtype == x_.dtype, "out and x differ in dtype");
  }

  Index cycles() const { return x_.width() / 2; }

  void run(Team& team) {
    const double factor = factor_;
    each_piece(x_, team.share(x_.width(), 32), scratch_, [&](Index first, Index count, auto* x) {
      const Row to = out_.at().from(first);
      if constexpr (std::is_same_v<decltype(x), double*>) {
        for (Index i = 0; i < count; ++i) to.as<double>()[i] = x[i] * factor;
      } else {
        for (Index i = 0; i < count; i += kWideLanes) {
          const Narrow product = __builtin_convertvector(load_wide(x + i) * factor, Narrow);
          std::memcpy(x + i, &product, sizeof product);
        }
        write(to, count, x);
      }
    });
  }

 private:
  const Tensor &out_, &x_;
  const double factor_;
  float* const scratch_;
};

const bool kSquares = define_kernel<Squares>(
    "squares",
    {{"out", "P2", kOnlyFloat64 | kWritten | kDense}, {"x", "N", kFloats | kOnlyFloat64 | kDense}});

const bool kRescale =
    define_kernel<Rescale>("rescale",
                           {{"out", "N", kFloats | kOnlyFloat64 | kWritten | kDense},
                            {"x", "N", kFloats | kOnlyFloat64 | kDense}},
                           1);

}  // namespace
}  // namespace boostr
