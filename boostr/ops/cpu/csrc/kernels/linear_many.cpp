// Products with many rows. Cache-sized panels of the weight are converted and transposed in
// scratch, so the one resident copy keeps its checkpoint's layout.
#include <functional>
#include <numeric>

#include "kernels/low_rank_term.h"

namespace boostr {
namespace {

// out = x weight' + bias, or that added to out. Any factor may lie transposed.
//
// With an adapter it also writes narrow = scale * x down', while the rows of x are in cache, and
// adds narrow up' as that much more depth.
class Product {
 public:
  explicit Product(Arguments& a) : Product(a, a.tensors + 4, a.scalars[0], a.scalars[1] != 0) {}

  Index cycles() const { return capped_product(outputs_ * x_.width() / 16, rows_); }

  void run(Team& team) {
    with_float_type(x_.dtype, [&](auto type) { project<decltype(type)>(team); });
  }

 protected:
  Product(Arguments& a, const Tensor* adapter, float scale, bool adds)
      : out_(a.tensors[0]),
        x_(a.tensors[1]),
        weight_(a.tensors[2]),
        bias_(a.tensors[3]),
        adapter_(a.local, x_, adapter, scale),
        adds_(adds),
        rows_(x_.rows()),
        outputs_(out_.width()),
        rank_(adapter_.rank),
        slab_(round_up(ceil_div(rows_, ceil_div(rows_, kMaxSlab)), kTileRows)),
        prepared_{nullptr, spread(max_words(x_.width()) + max_words(rank_))},
        packed_(a.local.take(kPanels * kTileColumns * kMaxWords)),
        sums_{a.local.take(slab_ * kPanels * kTileColumns), kPanels * kTileColumns},
        biases_(a.local.take(kPanels * kTileColumns)),
        earlier_(a.local.take(kPanels * kTileColumns)) {
    require(weight_.dtype == x_.dtype, "the factors differ in dtype");
    prepared_.data = a.shared.take(padded(slab_) * prepared_.pitch);
  }

 private:
  // A task's packed weights, kPanels * kTileColumns * kMaxWords words, take about half of a small
  // L2 cache, and a tile's rows of x stay in L1 while they cross them.
  static constexpr Index kPanels = std::max(96 / kTileColumns, 2);
  static constexpr Index kMaxWords = 800;
  static constexpr Index kMaxSlab = 1026;  // rows of x prepared at a time
  // With so many rows each, the threads keep to their own, as they do in the kernels before and
  // after. Each then packs the whole weight, but no row moves between the cores' caches.
  static constexpr Index kOwnRows = 256;

  template <class T>
  void project(Team& team) {
    const Index panels = ceil_div(outputs_, kTileColumns);
    // Narrower tasks read x more often, so with many threads the rows are cut too.
    const Index least = ceil_div(panels, kPanels);
    const Index across = std::min(round_up(least, team.size), std::max(panels / 2, least));
    const Index down = team.size / std::gcd(across, Index{team.size});
    for (Index top = 0; top < rows_; top += slab_) {
      const Index height = std::min(slab_, rows_ - top);
      const Range mine = team.share(height, kLanes), own{top + mine.begin, top + mine.end};
      if (rank_) {
        prepare_and_narrow<T>(own, prepared_.from(mine.begin));
      } else {
        Factor<T>(x_).prepare(own, prepared_.from(mine.begin));
      }
      if (height >= kOwnRows * team.size) {
        const auto columns = [&](Index i) { return cut(outputs_, i, least, kTileColumns); };
        for (Index i = 0; i < least; ++i) block<T>(top, mine, columns(i), columns(i + 1));
        team.barrier();
        continue;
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

  template <class T>
  void prepare_and_narrow(Range rows, Matrix to) const {
    adapter_.pack_down<T>();
    for (Index first = rows.begin; first < rows.end; first += kTileRows, to = to.from(kTileRows)) {
      adapter_.narrow_rows<T>({first, std::min(first + kTileRows, rows.end)}, to,
                              to.from(0, Operand<T>::words(x_.width())));
    }
  }

  // Meanwhile it fetches the weights of `next`, the columns that this thread will likely get next.
  template <class T>
  void block(Index top, Range rows, Range columns, Range next) {
    using Op = Operand<T>;
    const Index width = columns.end - columns.begin;
    const Index first_term = Op::words(x_.width());
    const Index total = first_term + Op::words(rank_);
    const Index used = first_term + adapter_.depth<T>(), stages = ceil_div(total, kMaxWords);
    if (bias_) read(bias_.at().from(columns.begin), width, biases_);
    const Index turns =
        stages * ceil_div(rows.end - rows.begin, kTileRows) * ceil_div(width, kTileColumns);
    const Index row_bytes = weight_.stride[1] == 1 ? weight_.stride[0] * sizeof(T) : 0;
    const Index lines =
        std::min<Index>(ceil_div((next.end - next.begin) * row_bytes, 64 * turns), 64);
    auto ahead = reinterpret_cast<std::uintptr_t>(weight_.data) + next.begin * row_bytes;
    for (Index stage = 0; stage < stages; ++stage) {
      const Range depth = cut(total, stage, stages, Factor<T>::kStepWords);
      const Index words = depth.end - depth.begin, pitch = words * kTileColumns;
      const Index seam = std::clamp(first_term, depth.begin, depth.end);
      Factor<T>(weight_).pack(columns, {depth.begin, seam}, packed_, pitch);
      if (seam < depth.end) {
        Factor<T>(adapter_.up)
            .pack(columns, {seam - first_term, depth.end - first_term},
                  packed_ + (seam - depth.begin) * kTileColumns, pitch);
      }
      for (Index m = rows.begin; m < rows.end; m += kTileRows) {
        const Index height = std::min<Index>(kTileRows, rows.end - m);
        const Left x = Left::plain(prepared_.from(m, depth.begin));
        const Matrix sums = sums_.from(stages > 1 ? m : 0);
        Row targets[kTileRows];
        const Index finished = stage == stages - 1 ? height : 0;
        for (Index r = 0; r < finished; ++r) {
          prefetch(targets[r] = out_.row(top + m + r).from(columns.begin), width);
        }
        for (Index n = 0; n < width; n += kTileColumns) {
          for (Index line = 0; line < lines; ++line, ahead += 64) prefetch(ahead);
          multiply<Op::kPairs>(x, {packed_ + n * words, kTileColumns}, height,
                               std::min<Index>(kTileColumns, width - n),
                               std::min(depth.end, used) - depth.begin, sums.from(0, n),
                               {stage ? Keep::kAll : Keep::kNothing});
        }
        for (Index r = 0; r < finished; ++r) finish(targets[r], width, sums[r]);
      }
    }
  }

  void finish(Row target, Index width, float* sums) const {
    if (bias_) map(sums, width, std::plus<>(), sums, biases_);
    if (adds_) {
      read(target, width, earlier_);
      map(sums, width, std::plus<>(), sums, earlier_);
    }
    write(target, width, sums);
  }

  const Tensor &out_, &x_, &weight_, &bias_;
  const LowRankTerm adapter_;
  const bool adds_;
  const Index rows_, outputs_, rank_, slab_;
  Matrix prepared_;
  float* packed_;
  Matrix sums_;
  float *biases_, *earlier_;
};

// Called as linear_few is.
struct LinearMany : Product {
  explicit LinearMany(Arguments& a) : Product(a, kNoAdapter, 1, false) {}
};

const bool kLinearMany =
    define_kernel<LinearMany>("linear_many", {{"out", "*N", kFloats | kWritten},
                                              {"x", "*K", kFloats},
                                              {"weight", "NK", kFloats | kDense},
                                              {"bias", "N", kFloats | kOptional}});

const bool kProduct = define_kernel<Product>("product",
                                             {{"out", "*N", kFloats | kWritten},
                                              {"x", "*K", kFloats},
                                              {"weight", "NK", kFloats},
                                              {"bias", "N", kFloats | kOptional},
                                              kNarrow,
                                              {"down", "RK", kFloats | kOptional},
                                              {"up", "NR", kFloats | kOptional}},
                                             2);

}  // namespace
}  // namespace boostr
