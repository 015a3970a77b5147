// What the scan, its backward pass and its single step share. The letters are those of ops/ssd.py.
#pragma once

#include <cmath>

#include "runtime/kernel.h"
#include "simd/rows.h"

namespace boostr {

class SsdArguments {
 protected:
  // Tensors y, x, dt, a, b, c, d, dt_bias and mask; scalars softplus, low and high.
  static constexpr int kCommonTensors = 9;
  static constexpr Index kChunk = 48;  // whole tiles, in rows and in vectors

  explicit SsdArguments(Arguments& args)
      : y_(args.tensors[0]),
        x_(args.tensors[1]),
        dt_(args.tensors[2]),
        a_(args.tensors[3]),
        b_(args.tensors[4]),
        c_(args.tensors[5]),
        d_(args.tensors[6]),
        dt_bias_(args.tensors[7]),
        mask_(args.tensors[8]),
        batch_(x_.size[0]),
        heads_(a_.width()),
        width_(x_.width()),
        groups_(b_.size[b_.dims - 2]),
        sharing_(heads_ / groups_),
        size_(b_.width()),
        softplus_(args.scalars[0] != 0),
        low_(args.scalars[1]),
        high_(args.scalars[2]) {
    require(sharing_ * groups_ == heads_, "groups do not divide the heads");
  }

  struct Head {
    float a, d, dt_bias;
  };

  Head head(Index h) const {
    return {read_one(a_.at(), h), d_ ? read_one(d_.at(), h) : 0,
            dt_bias_ ? read_one(dt_bias_.at(), h) : 0};
  }

  float step_size(float dt, const Head& head) const {
    dt += head.dt_bias;
    if (softplus_ && dt <= 20) dt = std::log1p(std::exp(dt));
    return std::min(std::max(std::max(dt, 0.0f), low_), high_);  // a NaN stays one
  }

  // The derivative of step_size.
  float step_slope(float dt, const Head& head) const {
    dt += head.dt_bias;
    const bool bends = softplus_ && dt <= 20;
    const float power = bends ? std::exp(dt) : 0, step = bends ? std::log1p(power) : dt;
    if (step < 0 || step < low_ || step > high_) return 0;
    return bends ? power / (1 + power) : 1;
  }

  // Kernels hold a head's state transposed, as [N, P]. An absent tensor gives zeros.
  void read_state(const Tensor& from, Index b, Index h, Matrix staged, Matrix to) const {
    std::fill_n(staged.data, padded(width_) * staged.pitch, 0.0f);
    for (Index p = 0; p < width_ && from; ++p) read(from.at(b, h, p), size_, staged[p]);
    transpose(staged, width_, size_, to);
  }

  void write_state(const Tensor& to, Index b, Index h, Matrix staged, Matrix from) const {
    transpose(from, size_, width_, staged);
    for (Index p = 0; p < width_; ++p) write(to.at(b, h, p), size_, staged[p]);
  }

  const Tensor &y_, &x_, &dt_, &a_, &b_, &c_, &d_, &dt_bias_, &mask_;
  const Index batch_, heads_, width_, groups_, sharing_ /* heads to a group */, size_;

 private:
  const bool softplus_;
  const float low_, high_;
};

}  // namespace boostr
