// Each row's cross-entropy. If asked, the logits are replaced by the gradient of their sum.
#include <cmath>

#include "runtime/kernel.h"
#include "simd/rows.h"

namespace boostr {
namespace {

class CrossEntropy {
 public:
  explicit CrossEntropy(Arguments& a)
      : losses_(a.tensors[0]),
        logits_(a.tensors[1]),
        labels_(a.tensors[2]),
        differentiate_(a.scalars[0] != 0),
        width_(logits_.width()),
        row_(a.local.take(padded(width_))) {}

  Index cycles() const { return logits_.rows() * width_ * 2; }

  void run(Team& team) {
    const Range mine = team.share(logits_.rows());
    for (Index m = mine.begin; m < mine.end; ++m) {
      const Index label = labels_.at().integer(m);
      if (label < 0 || label >= width_) {
        team.fail("cross_entropy: a label lies outside the logits");
      } else {
        *losses_.at().from(m).as<float>() = loss(logits_.at(m), label);
      }
    }
  }

 private:
  static constexpr Index kBlock = 1024;  // summed apart, so that rounding does not pile up

  float loss(Row logits, Index label) const {
    float* const row = row_;
    read(logits, width_, row);
    std::fill(row + width_, row + padded(width_), -kInfinity);
    Vec most = splat(-kInfinity);
    for (Index i = 0; i < width_; i += kLanes) most = at_least(most, load(row + i));
    const float highest = lane_max(most), chosen = row[label];
    double total = 0;
    for (float* block = row; block < row + width_; block += kBlock) {
      Vec sum{};
      map_exp(
          block, std::min<Index>(kBlock, row + width_ - block),
          [=](Index i) { return load(block + i) - highest; },
          [&](Vec power, Index) { return sum += power, power; });
      total += lane_sum(sum);
    }
    if (differentiate_) {
      map(row, width_, [share = float(1 / total)](Vec power) { return power * share; }, row);
      row[label] -= 1;
      write(logits, width_, row);
    }
    return std::log(total) + (highest - chosen);
  }

  const Tensor &losses_, &logits_, &labels_;
  const bool differentiate_;
  const Index width_;
  float* const row_;
};

const bool kCrossEntropy = define_kernel<CrossEntropy>("cross_entropy",
                                                       {{"losses", "M", kOnlyFloat32 | kWritten},
                                                        {"logits", "MV", kFloats | kWritten},
                                                        {"labels", "M", kIntegers}},
                                                       1);

}  // namespace
}  // namespace boostr
