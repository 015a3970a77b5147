// What the scan and its single step share. The letters are those of ops/ssd.py.
#pragma once

#include <cmath>

#include "runtime/kernel.h"
#include "simd/rows.h"

namespace boostr {

class SsdArguments {
 protected:
  // Tensors y, x, dt, a, b, c, d, dt_bias and mask; scalars softplus, low and high.
  static constexpr int kCommonTensors = 9;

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

  const Tensor &y_, &x_, &dt_, &a_, &b_, &c_, &d_, &dt_bias_, &mask_;
  const Index batch_, heads_, width_, groups_, sharing_ /* heads to a group */, size_;

 private:
  const bool softplus_;
  const float low_, high_;
};

}  // namespace boostr
