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

// The scalars: the group size, the format, and the table's number of rows.
class IntRows {
 public:
  explicit IntRows(Arguments& a)
      : out_(a.tensors[0]),
        ids_(a.tensors[3]),
        rows_(a.scalars[2] >= 1 && a.scalars[2] < 0x1p44 ? a.scalars[2] : 0),
        table_(a.tensors[1], a.tensors[2], a.scalars, rows_, out_.width()),
        row_(a.local.take(table_.chunks * kChunk)),
        chunk_{a.local.take(kChunk * kLanes), kLanes} {
    require(ids_.rows() * ids_.width() == out_.rows(), "not one row for each id");
  }

  Index cycles() const { return out_.rows() * out_.width() * 3; }

  void run(Team& team) {
    look_up(team, out_, ids_, rows_, [&](Index id) {
      const Index lane = id % kLanes;
      for (Index c = 0; c < table_.chunks; ++c) {
        table_.dequantize({id - lane, id + 1}, c, chunk_);
        for (Index k = 0; k < kChunk; ++k) row_[c * kChunk + k] = chunk_[k][lane];
      }
      return row_;
    });
  }

 private:
  const Tensor &out_, &ids_;
  const Index rows_;
  const IntWeight table_;
  float* row_;
  const Matrix chunk_;
};

// The whole weight, transposed, since that is how the codes lie.
class IntTransposed {
 public:
  explicit IntTransposed(Arguments& a)
      : out_(a.tensors[0]),
        weight_(a.tensors[1], a.tensors[2], a.scalars, out_.size[1], out_.size[0]),
        chunk_(take_matrix(a.local, kChunk, kOutputs)) {}

  Index cycles() const { return out_.size[0] * out_.size[1] / 2; }

  void run(Team& team) {
    const Range mine = team.share(out_.size[1], 4 * kTileOutputs);
    for (Index n = mine.begin; n < mine.end; n += kOutputs) {
      const Index width = std::min(kOutputs, mine.end - n);
      for (Index k = 0; k < out_.size[0]; ++k) {
        if (k % kChunk == 0) weight_.dequantize({n, n + width}, k / kChunk, chunk_);
        write(out_.at(k).from(n), width, chunk_[k % kChunk]);
      }
    }
  }

 private:
  static constexpr Index kOutputs = 128;  // whose chunk stays in L1

  const Tensor& out_;
  const IntWeight weight_;
  const Matrix chunk_;
};

const bool kFp8Rows = define_kernel<Fp8Rows>("fp8_rows",
                                             {{"out", "*K", kFloats | kWritten},
                                              {"table", "NK", kBytes | kDense},
                                              {"scale", "RC", kOnlyFloat32},
                                              {"ids", "BS", kIntegers | kOptional}},
                                             3);

const bool kIntRows = define_kernel<IntRows>(
    "int_rows",
    {{"out", "*K", kFloats | kWritten}, kIntCodes, kIntScales, {"ids", "BS", kIntegers}}, 3);

const bool kIntTransposed = define_kernel<IntTransposed>(
    "int_transposed", {{"out", "KN", kFloats | kWritten}, kIntCodes, kIntScales}, 2);

}  // namespace
}  // namespace boostr
