// Permutes each row's columns, by one order or by that of the row's expert.
#include "runtime/kernel.h"
#include "simd/rows.h"

namespace boostr {
namespace {

class PermuteColumns {
 public:
  explicit PermuteColumns(Arguments& a)
      : out_(a.tensors[0]),
        x_(a.tensors[1]),
        orders_(a.tensors[2]),
        experts_(a.tensors[3]),
        inverse_(a.scalars[0]),
        from_(a.local.take(padded(x_.width()))),
        to_(a.local.take(padded(x_.width()))) {
    require(!experts_ || experts_.rows() * experts_.width() == x_.rows(),
            "not one row for each choice");
  }

  // Threads share rows, so a single row is best left to one of them, however wide.
  Index cycles() const { return (x_.rows() - 1) * x_.width() * 2; }

  void run(Team& team) {
    const Range mine = team.share(x_.rows());
    for (Index i = mine.begin; i < mine.end; ++i) {
      const Index expert =
          experts_ ? experts_.row(i / experts_.width()).integer(i % experts_.width()) : 0;
      if (expert < 0 || expert >= orders_.size[0]) {
        team.fail("permute_columns: an expert lies outside the stack");
        continue;
      }
      read(x_.row(i), x_.width(), from_);
      if (!permute(orders_.at(expert))) team.fail("permute_columns: a column lies outside the row");
      write(out_.row(i), x_.width(), to_);
    }
  }

 private:
  // Returns false at the first index that is out of range.
  bool permute(Row order) const {
    const std::uint32_t* const columns = order.as<std::uint32_t>();
    const Index width = x_.width();
    if (inverse_) std::fill_n(to_, width, 0.0f);
    for (Index k = 0; k < width; ++k) {
      const Index column = columns[k];
      if (column >= width) return false;
      inverse_ ? to_[column] += from_[k] : to_[k] = from_[column];
    }
    return true;
  }

  const Tensor &out_, &x_, &orders_, &experts_;
  const bool inverse_;
  float *from_, *to_;
};

const bool kPermuteColumns =
    define_kernel<PermuteColumns>("permute_columns",
                                  {{"out", "*K", kFloats | kWritten},
                                   {"x", "*K", kFloats},
                                   {"orders", "EK", kOnlyInt32 | kDense},
                                   {"experts", "TJ", kIntegers | kOptional}},
                                  1);

}  // namespace
}  // namespace boostr
