// RMSNorm, over groups of channels and after a gate if there is one.
#include <cmath>

#include "runtime/kernel.h"
#include "simd/rows.h"

namespace boostr {
namespace {

class RmsNorm {
 public:
  explicit RmsNorm(Arguments& a)
      : out_(a.tensors[0]), x_(a.tensors[1]), weight_(a.tensors[2]), gate_(a.tensors[3]) {
    require(a.scalars[1] >= 1 && a.scalars[1] <= x_.width(), "groups out of range");
    eps_ = a.scalars[0];
    groups_ = a.scalars[1];
    width_ = x_.width() / groups_;
    require(width_ * groups_ == x_.width(), "groups do not divide the channels");
    xs_ = a.local.take(padded(width_));
    gates_ = a.local.take(padded(width_));
    weights_ = a.local.take(padded(width_));
  }

  // Threads share rows, so a single row is best left to one of them, however wide.
  Index cycles() const { return (x_.rows() - 1) * x_.width() * (gate_ ? 2 : 1); }

  void run(Team& team) {
    const Range mine = team.share(x_.rows());
    for (Index first = 0; first < x_.width() && mine.begin < mine.end; first += width_) {
      read(weight_.at().from(first), width_, weights_);
      for (Index row = mine.begin; row < mine.end; ++row) normalize(row, first);
    }
  }

 private:
  static float sum_of_squares(const float* x, Index count) {
    Vec sums[4] = {};
    const auto add = [&](int v, Index i) { sums[v] = madd(load(x + i), load(x + i), sums[v]); };
    Index i = 0;
    for (; i + 4 * kLanes <= count; i += 4 * kLanes)
      each<4>([&](int v) { add(v, i + v * kLanes); });
    for (; i < count; i += kLanes) add(0, i);
    return lane_sum(sums[0] + sums[1] + sums[2] + sums[3]);
  }

  void normalize(Index row, Index first) const {
    read(x_.row(row).from(first), width_, xs_);
    if (gate_) {
      read(gate_.row(row).from(first), width_, gates_);
      silu(gates_, width_);
      map(xs_, width_, [](Vec x, Vec gate) { return x * gate; }, xs_, gates_);
    }
    const float scale = 1 / std::sqrt(sum_of_squares(xs_, width_) / width_ + eps_);
    map(xs_, width_, [=](Vec x, Vec weight) { return x * scale * weight; }, xs_, weights_);
    write(out_.row(row).from(first), width_, xs_);
  }

  const Tensor &out_, &x_, &weight_, &gate_;
  float eps_;
  Index groups_, width_;
  float *xs_, *gates_, *weights_;
};

const bool kRmsNorm = define_kernel<RmsNorm>("rms_norm",
                                             {{"out", "*D", kFloats | kWritten},
                                              {"x", "*D", kFloats},
                                              {"weight", "D", kFloats},
                                              {"gate", "*D", kFloats | kOptional}},
                                             2);

}  // namespace
}  // namespace boostr
