// Kernels that turn quantised weights, or some of their rows, back into floats.
#include "kernels/int_weight.h"
#include "simd/float8.h"

namespace boostr {
namespace {

// Calls `fill(id)` for each of this thread's rows of `out`, and writes the row that it returns.
// Without `ids`, the rows are the table's own.
template <class Fill>
void look_up(Team& team, const Tensor& out, const Tensor& ids, Index table_rows, Fill fill) {
  const Range mine = team.share(out.rows());
  for (Index i = mine.begin; i < mine.end; ++i) {
    const Index id = ids ? ids.row(i / ids.width()).integer(i % ids.width()) : i;
    if (id < 0 || id >= table_rows) {
      team.fail("embedding: an id lies outside the table");
    } else {
      write(out.row(i), out.width(), fill(id));
    }
  }
}

class Fp8Rows {
 public:
  explicit Fp8Rows(Arguments& a)
      : out_(a.tensors[0]),
        table_(a.tensors[1]),
        ids_(a.tensors[3]),
        scales_(a.tensors[2], a.scalars, table_.size[0], table_.size[1]),
        is_e5m2_(a.scalars[2] != 0),
        row_(a.local.take(max_words(out_.width()))) {
    require(!ids_ || ids_.rows() * ids_.width() == out_.rows(), "not one row for each id");
  }

  Index cycles() const { return out_.rows() * out_.width() / 2; }

  void run(Team& team) {
    look_up(team, out_, ids_, table_.size[0],
            [&](Index id) { return is_e5m2_ ? fill<E5M2>(id) : fill<E4M3>(id); });
  }

 private:
  template <class T>
  const float* fill(Index id) const {
    convert_row(table_.at(id).as<T>(), out_.width(), row_);
    scales_.apply(id, row_);
    return row_;
  }

  const Tensor &out_, &table_, &ids_;
  const BlockScales scales_;
  const bool is_e5m2_;
  float* row_;
};

class IntRows {
 public:
  explicit IntRows(Arguments& a)
      : out_(a.tensors[0]),
        ids_(a.tensors[3]),
        rows_(a.scalars[1] >= 1 && a.scalars[1] < 0x1p44 ? a.scalars[1] : 0),
        table_(a.tensors[1], a.tensors[2], a.scalars[0], rows_, out_.width()),
        row_(a.local.take(padded(out_.width()))) {
    require(ids_.rows() * ids_.width() == out_.rows(), "not one row for each id");
  }

  Index cycles() const { return out_.rows() * out_.width() * 3; }

  void run(Team& team) {
    std::fill(row_, row_ + padded(out_.width()), 0.0f);
    table_.with_levels([&](auto levels) {
      look_up(team, out_, ids_, rows_, [&](Index id) { return fill<decltype(levels)>(id); });
    });
  }

 private:
  template <class Levels>
  const float* fill(Index id) const {
    constexpr int kBits = Levels::kBits;
    for (Index g = 0, k = 0; k < out_.width(); ++g) {
      const float step = table_.steps<Levels>(id - id % kLanes, g)[id % kLanes];
      for (const Index end = std::min(k + table_.group, out_.width()); k < end; ++k) {
        const Word word = table_.words(id / kTileOutputs, k)[id % kTileOutputs];
        int level = word >> (k * kBits % 32) & ((1 << kBits) - 1);
        if constexpr (Levels::kHasTable) level = Levels::kTable[level];
        row_[k] = (level - Levels::kOffset) * step;
      }
    }
    return row_;
  }

  const Tensor &out_, &ids_;
  const Index rows_;
  const IntWeight table_;
  float* row_;
};

// The whole weight, transposed, since that is how the codes lie.
class IntTransposed {
 public:
  explicit IntTransposed(Arguments& a)
      : out_(a.tensors[0]),
        weight_(a.tensors[1], a.tensors[2], a.scalars[0], out_.size[1], out_.size[0]),
        scales_(a.local.take(kBlock * kTileOutputs)),
        row_(a.local.take(kBlock * kTileOutputs)) {}

  Index cycles() const { return out_.size[0] * out_.size[1] / 2; }

  void run(Team& team) {
    const Range mine = team.share(weight_.tiles, 4);
    for (Index first = mine.begin; first < mine.end; first += kBlock) {
      const Index count = std::min(kBlock, mine.end - first);
      weight_.with_levels([&](auto levels) { block<decltype(levels)>(first, count); });
    }
  }

 private:
  static constexpr Index kBlock = 16;  // tiles

  template <class Levels>
  void block(Index first, Index count) const {
    const Index n = first * kTileOutputs, width = std::min(count * kTileOutputs, out_.size[1] - n);
    const Index pitch = weight_.codes.stride[0];
    for (Index k = 0; k < out_.size[0]; ++k) {
      for (Index i = 0; i < count * kTileOutputs && k % weight_.group == 0; i += kLanes) {
        store(scales_ + i, weight_.steps<Levels>(n + i, k / weight_.group));
      }
      const Word* words = weight_.words(first, k);
      const int shift = k * Levels::kBits % 32;
      for (Index i = 0; i < count * kTileOutputs; i += kLanes) {
        const Bits stored = load_raw<Bits>(words + i / kTileOutputs * pitch + i % kTileOutputs);
        store(row_ + i, lowest_code<Levels>(stored >> shift) * load(scales_ + i));
      }
      write(out_.at(k).from(n), width, row_);
    }
  }

  const Tensor& out_;
  const IntWeight weight_;
  float *scales_, *row_;
};

const bool kFp8Rows = define_kernel<Fp8Rows>("fp8_rows",
                                             {{"out", "*K", kFloats | kWritten},
                                              {"table", "NK", kBytes | kDense},
                                              {"scale", "RC", kOnlyFloat32},
                                              {"ids", "BS", kIntegers | kOptional}},
                                             3);

const bool kIntRows = define_kernel<IntRows>(
    "int_rows",
    {{"out", "*K", kFloats | kWritten}, kIntCodes, kIntScales, {"ids", "BS", kIntegers}}, 2);

const bool kIntTransposed = define_kernel<IntTransposed>(
    "int_transposed", {{"out", "KN", kFloats | kWritten}, kIntCodes, kIntScales}, 1);

}  // namespace
}  // namespace boostr
