// A projection of many rows. Cache-sized panels of the weight are converted and transposed in
// scratch, so the one resident copy keeps its checkpoint's layout.
#include <functional>
#include <numeric>

#include "runtime/kernel.h"
#include "simd/matmul.h"

namespace boostr {
namespace {

class LinearMany {
 public:
  explicit LinearMany(Arguments& a)
      : out_(a.tensors[0]),
        x_(a.tensors[1]),
        weight_(a.tensors[2]),
        bias_(a.tensors[3]),
        rows_(x_.rows()),
        depth_(x_.width()),
        outputs_(out_.width()),
        slab_(round_up(ceil_div(rows_, ceil_div(rows_, kMaxSlab)), kTileRows)),
        prepared_{nullptr, max_words(depth_) + 16},  // a pitch that spreads over cache sets
        packed_(a.local.take(kPanels * kTileColumns * kMaxWords)),
        sums_{a.local.take(slab_ * kPanels * kTileColumns), kPanels * kTileColumns},
        biases_(a.local.take(kPanels * kTileColumns)) {
    require(x_.dtype == weight_.dtype, "x and weight differ in dtype");
    prepared_.data = a.shared.take(slab_ * prepared_.pitch);
  }

  Index cycles() const { return outputs_ * depth_ / 16 * rows_; }

  void run(Team& team) {
    with_float_type(x_.dtype, [&](auto type) { project<decltype(type)>(team); });
  }

 private:
  // A task's packed weights, kPanels * kTileColumns * kMaxWords words, take about half of a small
  // L2 cache, and a tile's rows of x stay in L1 while they cross them.
  static constexpr Index kPanels = std::max(96 / kTileColumns, 2);
  static constexpr Index kMaxWords = 768;
  static constexpr Index kMaxSlab = 1020;  // rows of x prepared at a time

  template <class T>
  void project(Team& team) {
    const Index panels = ceil_div(outputs_, kTileColumns);
    // Narrower tasks read x more often, so with many threads the rows are cut too.
    const Index least = ceil_div(panels, kPanels);
    const Index across = std::min(round_up(least, team.size), std::max(panels / 2, least));
    const Index down = team.size / std::gcd(across, Index{team.size});
    for (Index top = 0; top < rows_; top += slab_) {
      const Index height = std::min(slab_, rows_ - top);
      const Range mine = team.share(height);
      for (Index m = mine.begin; m < mine.end; ++m) {
        Operand<T>::prepare(x_.row(top + m), depth_, prepared_[m]);
      }
      team.barrier();
      team.for_each(across * down, [&](Index task) {
        const Range rows = cut(height, task % down, down, kTileRows);
        if (rows.begin == rows.end) return;
        const auto columns = [&](Index i) { return cut(outputs_, i / down, across, kTileColumns); };
        block<T>(top, rows, columns(task), columns(task + team.size));
      });
    }
  }

  // Meanwhile it fetches the weights of `next`, the columns that this thread will likely get next.
  template <class T>
  void block(Index top, Range rows, Range columns, Range next) {
    using Op = Operand<T>;
    const Index width = columns.end - columns.begin;
    const Index stages = ceil_div(Op::words(depth_), kMaxWords);
    if (bias_) read(bias_.at().from(columns.begin), width, biases_);
    const Index turns =
        stages * ceil_div(rows.end - rows.begin, kTileRows) * ceil_div(width, kTileColumns);
    const Index row_bytes = weight_.stride[0] * sizeof(T);
    const Index lines =
        std::min<Index>(ceil_div((next.end - next.begin) * row_bytes, 64 * turns), 64);
    auto ahead = reinterpret_cast<std::uintptr_t>(weight_.data) + next.begin * row_bytes;
    for (Index stage = 0; stage < stages; ++stage) {
      const Range depth = cut(depth_, stage, stages, Op::kStep);
      const Index words = Op::words(depth.end - depth.begin);
      const auto panel = [&](Index n) { return Matrix{packed_ + n * words, kTileColumns}; };
      for (Index n = 0; n < width; n += kLanes) {
        const Index within = n % kTileColumns;
        pack<T>(columns.begin + n, depth, panel(n - within).from(0, within));
      }
      for (Index m = rows.begin; m < rows.end; m += kTileRows) {
        const Index height = std::min<Index>(kTileRows, rows.end - m);
        const Left x = Left::plain(prepared_.from(m, Op::words(depth.begin)));
        const Matrix sums = sums_.from(stages > 1 ? m : 0);
        Row targets[kTileRows];
        const Index finished = stage == stages - 1 ? height : 0;
        for (Index r = 0; r < finished; ++r) {
          prefetch(targets[r] = out_.row(top + m + r).from(columns.begin), width);
        }
        for (Index n = 0; n < width; n += kTileColumns) {
          for (Index line = 0; line < lines; ++line, ahead += 64) prefetch(ahead);
          multiply<Op::kPairs>(x, panel(n), height, std::min<Index>(kTileColumns, width - n), words,
                               sums.from(0, n), {stage ? Keep::kAll : Keep::kNothing});
        }
        for (Index r = 0; r < finished; ++r) {
          if (bias_) map(sums[r], width, std::plus<>(), sums[r], biases_);
          write(targets[r], width, sums[r]);
        }
      }
    }
  }

  // Weight rows from `first` on become a vector's worth of columns.
  template <class T>
  void pack(Index first, Range depth, Matrix to) const {
    using Op = Operand<T>;
    const T* rows[kLanes];
    for (int i = 0; i < kLanes; ++i)
      rows[i] = weight_.at(std::min(first + i, outputs_ - 1)).as<T>();
    const Index next = kLanes * weight_.stride[0] * sizeof(T);  // bytes to the next call's rows
    const auto put = [&](auto step_of) __attribute__((always_inline)) {
      Vec square[kLanes];
      each<kLanes>([&](int i) { square[i] = Op::lanes(step_of(i)); });
      transpose(square);
      each<kLanes>([&](int i) {
        each<Op::kParts>([&](int p) { store(to[p * kLanes + i], Op::part(square[i], p)); });
      });
      to = to.from(Op::kParts * kLanes);
    };
    Index k = depth.begin;
    for (; k + Op::kStep <= depth.end; k += Op::kStep) {
      for (const T* row : rows) prefetch(reinterpret_cast<std::uintptr_t>(row + k) + next);
      put([&](int i) { return rows[i] + k; });
    }
    if (k < depth.end) {
      typename Op::Staged tails[kLanes];
      for (int i = 0; i < kLanes; ++i) tails[i].fill(rows[i] + k, depth.end - k);
      put([&](int i) { return tails[i].values; });
    }
  }

  const Tensor &out_, &x_, &weight_, &bias_;
  const Index rows_, depth_, outputs_, slab_;
  Matrix prepared_;
  float* packed_;
  Matrix sums_;
  float* biases_;
};

const bool kLinearMany =
    define_kernel<LinearMany>("linear_many", {{"out", "*N", kFloats | kWritten},
                                              {"x", "*K", kFloats},
                                              {"weight", "NK", kFloats | kDense},
                                              {"bias", "N", kFloats | kOptional}});

}  // namespace
}  // namespace boostr
