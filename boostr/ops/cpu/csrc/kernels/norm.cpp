// RMSNorm, with or without a gate, LayerNorm, and their gradients, over groups of channels.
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

  // Subtracts a scratch row's mean, and leaves its padding at zero.
  void centre(float* row) const {
    std::fill(row + width_, row + padded(width_), 0.0f);
    Vec sum{};
    for (Index i = 0; i < width_; i += kLanes) sum += load(row + i);
    map(row, width_, [mean = lane_sum(sum) / width_](Vec x) { return x - mean; }, row);
    std::fill(row + width_, row + padded(width_), 0.0f);
  }

  void read_weights(Index first) const {
    read(weight_.at().from(first), width_, weights_);
    if (offset_ != 0) map(weights_, width_, [this](Vec w) { return w + offset_; }, weights_);
  }

  const Tensor &out_, &x_, &weight_, &gate_;
  float eps_, offset_;
  Index width_;  // of a group
  float *xs_, *gates_, *weights_;
};

// What is done besides dividing by the RMS and multiplying by the weight.
enum class NormKind {
  kGateFirst,  // x is first multiplied by silu(gate), if there is a gate
  kGateLast,   // the result is multiplied by silu(gate)
  kCentred,    // LayerNorm: x first loses its mean, and the fourth tensor is a bias
};

template <NormKind Kind>
class Norm : public NormArguments {
 public:
  explicit Norm(Arguments& a) : NormArguments(a) {}

  void run(Team& team) {
    const Range mine = team.share(x_.rows());
    for (Index first = 0; first < x_.width() && mine.begin < mine.end; first += width_) {
      read_weights(first);
      if (Kind == NormKind::kCentred) read(gate_.at().from(first), width_, gates_);
      for (Index row = mine.begin; row < mine.end; ++row) normalize(row, first);
    }
  }

 private:
  void normalize(Index row, Index first) const {
    read(x_.row(row).from(first), width_, xs_);
    if (Kind == NormKind::kCentred) {
      centre(xs_);
    } else if (gate_) {
      read(gate_.row(row).from(first), width_, gates_);
      silu(gates_, width_);
      if (Kind == NormKind::kGateFirst) map(xs_, width_, std::multiplies<>(), xs_, gates_);
    }
    const float scale = inverse_rms();
    map(xs_, width_, [=](Vec x, Vec weight) { return x * scale * weight; }, xs_, weights_);
    if (Kind == NormKind::kGateLast) map(xs_, width_, std::multiplies<>(), xs_, gates_);
    if (Kind == NormKind::kCentred) map(xs_, width_, std::plus<>(), xs_, gates_);
    write(out_.row(row).from(first), width_, xs_);
  }
};

// Each row of d_weight sums the gradient over one part of the rows.
template <NormKind Kind>
class NormBackward : public NormArguments {
 public:
  explicit NormBackward(Arguments& a)
      : NormArguments(a), d_out_(a.tensors[4]), d_gate_(a.tensors[5]), d_weight_(a.tensors[6]) {
    require(Kind == NormKind::kCentred || !gate_ == !d_gate_,
            "a gate and its gradient come together");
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
    const bool gated = Kind != NormKind::kCentred && gate_;
    read(x_.row(row).from(first), width_, xs_);
    read(d_out_.row(row).from(first), width_, ds_);
    if (Kind == NormKind::kCentred) centre(xs_);
    if (gated) {
      // The gate multiplies the input, or else the output and so its gradient.
      float* const factor = Kind == NormKind::kGateFirst ? xs_ : ds_;
      read(gate_.row(row).from(first), width_, gates_);
      map_silu(gates_, width_, [factor, slopes = slopes_](Vec value, Vec slope, Index i) {
        store(slopes + i, slope * load(factor + i));
        store(factor + i, value * load(factor + i));
        return value;
      });
    }
    const float scale = inverse_rms();
    for (Index i = 0; i < width_; i += kLanes) {
      const Vec unit = load(xs_ + i) * scale, d = load(ds_ + i), weight = load(weights_ + i);
      store(sums_ + i, madd(d, unit, load(sums_ + i)));
      store(xs_ + i, unit);
      store(ds_ + i, d * weight);
      if (Kind == NormKind::kGateLast) store(slopes_ + i, load(slopes_ + i) * unit * weight);
    }
    const float along = dot(ds_, xs_, width_) / width_;
    map(ds_, width_, [=](Vec d, Vec unit) { return (d - unit * along) * scale; }, ds_, xs_);
    if (Kind == NormKind::kCentred) centre(ds_);
    if (gated && Kind == NormKind::kGateFirst) {
      map(slopes_, width_, std::multiplies<>(), slopes_, ds_);
      map(ds_, width_, std::multiplies<>(), ds_, gates_);
    }
    if (gated) write(d_gate_.row(row).from(first), width_, slopes_);
    write(out_.row(row).from(first), width_, ds_);
  }

  const Tensor &d_out_, &d_gate_, &d_weight_;
  float *ds_, *slopes_, *sums_;
};

template <NormKind Kind>
bool define_norm(const char* name, const char* backward_name, Parameter gate) {
  const Parameter x{"x", "*D", kFloats}, weight{"weight", "D", kFloats};
  define_kernel<Norm<Kind>>(name, {{"out", "*D", kFloats | kWritten}, x, weight, gate}, 3);
  return define_kernel<NormBackward<Kind>>(backward_name,
                                           {{"d_x", "*D", kFloats | kWritten},
                                            x,
                                            weight,
                                            gate,
                                            {"d_out", "*D", kFloats},
                                            {"d_gate", "*D", kFloats | kWritten | kOptional},
                                            {"d_weight", "PD", kFloats | kWritten}},
                                           3);
}

const bool kNorms[] = {
    define_norm<NormKind::kGateFirst>("rms_norm", "rms_norm_backward",
                                      {"gate", "*D", kFloats | kOptional}),
    define_norm<NormKind::kGateLast>("post_gated_rms_norm", "post_gated_rms_norm_backward",
                                     {"gate", "*D", kFloats}),
    define_norm<NormKind::kCentred>("layer_norm", "layer_norm_backward", {"bias", "D", kFloats}),
};

}  // namespace
}  // namespace boostr
