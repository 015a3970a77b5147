// RMSNorm and its gradients, over groups of channels and after a gate if there is one.
#include <cmath>
#include <functional>

#include "runtime/kernel.h"
#include "simd/rows.h"

namespace boostr {
namespace {

class NormArguments {
 public:
  // Threads share rows, so a single row is best left to one of them, however wide.
  Index cycles() const { return (x_.rows() - 1) * x_.width() * (gate_ ? 2 : 1); }

 protected:
  explicit NormArguments(Arguments& a)
      : out_(a.tensors[0]), x_(a.tensors[1]), weight_(a.tensors[2]), gate_(a.tensors[3]) {
    require(a.scalars[1] >= 1 && a.scalars[1] <= x_.width(), "groups out of range");
    eps_ = a.scalars[0], offset_ = a.scalars[2];
    const Index groups = a.scalars[1];
    width_ = x_.width() / groups;
    require(width_ * groups == x_.width(), "groups do not divide the channels");
    for (float** row : {&xs_, &gates_, &weights_}) *row = a.local.take(padded(width_));
  }

  float inverse_rms() const { return 1 / std::sqrt(dot(xs_, xs_, width_) / width_ + eps_); }

  void read_weights(Index first) const {
    read(weight_.at().from(first), width_, weights_);
    if (offset_ != 0) map(weights_, width_, [this](Vec w) { return w + offset_; }, weights_);
  }

  const Tensor &out_, &x_, &weight_, &gate_;
  float eps_, offset_;
  Index width_;  // of a group
  float *xs_, *gates_, *weights_;
};

class RmsNorm : public NormArguments {
 public:
  explicit RmsNorm(Arguments& a) : NormArguments(a) {}

  void run(Team& team) {
    const Range mine = team.share(x_.rows());
    for (Index first = 0; first < x_.width() && mine.begin < mine.end; first += width_) {
      read_weights(first);
      for (Index row = mine.begin; row < mine.end; ++row) normalize(row, first);
    }
  }

 private:
  void normalize(Index row, Index first) const {
    read(x_.row(row).from(first), width_, xs_);
    if (gate_) {
      read(gate_.row(row).from(first), width_, gates_);
      silu(gates_, width_);
      map(xs_, width_, std::multiplies<>(), xs_, gates_);
    }
    const float scale = inverse_rms();
    map(xs_, width_, [=](Vec x, Vec weight) { return x * scale * weight; }, xs_, weights_);
    write(out_.row(row).from(first), width_, xs_);
  }
};

// Each row of d_weight sums the gradient over one part of the rows.
class RmsNormBackward : public NormArguments {
 public:
  explicit RmsNormBackward(Arguments& a)
      : NormArguments(a), d_out_(a.tensors[4]), d_gate_(a.tensors[5]), d_weight_(a.tensors[6]) {
    require(!gate_ == !d_gate_, "a gate and its gradient come together");
    for (float** row : {&ds_, &slopes_, &sums_}) *row = a.local.take(padded(width_));
  }

  void run(Team& team) {
    const Index parts = d_weight_.size[0];
    team.for_each(parts, [&](Index part) {
      const Range rows = cut(x_.rows(), part, parts);
      for (Index first = 0; first < x_.width(); first += width_) {
        read_weights(first);
        std::fill_n(sums_, padded(width_), 0.0f);
        for (Index row = rows.begin; row < rows.end; ++row) differentiate(row, first);
        write(d_weight_.at(part).from(first), width_, sums_);
      }
    });
  }

 private:
  void differentiate(Index row, Index first) const {
    read(x_.row(row).from(first), width_, xs_);
    read(d_out_.row(row).from(first), width_, ds_);
    if (gate_) {
      read(gate_.row(row).from(first), width_, gates_);
      map_silu(gates_, width_, [xs = xs_, slopes = slopes_](Vec value, Vec slope, Index i) {
        store(slopes + i, slope * load(xs + i));
        store(xs + i, value * load(xs + i));
        return value;
      });
    }
    const float scale = inverse_rms();
    for (Index i = 0; i < width_; i += kLanes) {
      const Vec unit = load(xs_ + i) * scale, d = load(ds_ + i);
      store(sums_ + i, madd(d, unit, load(sums_ + i)));
      store(xs_ + i, unit);
      store(ds_ + i, d * load(weights_ + i));
    }
    const float along = dot(ds_, xs_, width_) / width_;
    map(ds_, width_, [=](Vec d, Vec unit) { return (d - unit * along) * scale; }, ds_, xs_);
    if (gate_) {
      map(slopes_, width_, std::multiplies<>(), slopes_, ds_);
      write(d_gate_.row(row).from(first), width_, slopes_);
      map(ds_, width_, std::multiplies<>(), ds_, gates_);
    }
    write(out_.row(row).from(first), width_, ds_);
  }

  const Tensor &d_out_, &d_gate_, &d_weight_;
  float *ds_, *slopes_, *sums_;
};

const bool kRmsNorm = define_kernel<RmsNorm>("rms_norm",
                                             {{"out", "*D", kFloats | kWritten},
                                              {"x", "*D", kFloats},
                                              {"weight", "D", kFloats},
                                              {"gate", "*D", kFloats | kOptional}},
                                             3);

const bool kRmsNormBackward =
    define_kernel<RmsNormBackward>("rms_norm_backward",
                                   {{"d_x", "*D", kFloats | kWritten},
                                    {"x", "*D", kFloats},
                                    {"weight", "D", kFloats},
                                    {"gate", "*D", kFloats | kOptional},
                                    {"d_out", "*D", kFloats},
                                    {"d_gate", "*D", kFloats | kWritten | kOptional},
                                    {"d_weight", "PD", kFloats | kWritten}},
                                   3);

}  // namespace
}  // namespace boostr
