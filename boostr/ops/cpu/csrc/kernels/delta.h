// What the gated delta rule's kernels share. The letters are those of ops/delta.py.
#pragma once

#include <cmath>

#include "runtime/kernel.h"
#include "simd/rows.h"

namespace boostr {

// What one token does to one head's state. The defaults leave it as it is.
struct DeltaGates {
  float decay = 1, beta = 0;
  // For the backward pass: the derivatives of log(decay) by a and by a_log, and of beta by b.
  float a_slope = 0, a_log_slope = 0, b_slope = 0;
};

struct DeltaArguments {
  // Tensors y (or its gradient), q, k, v, a, b, a_log, dt_bias and mask; the scalar beta_scale.
  static constexpr int kCommonTensors = 9;

  explicit DeltaArguments(Arguments& args)
      : y_(args.tensors[0]),
        q_(args.tensors[1]),
        k_(args.tensors[2]),
        v_(args.tensors[3]),
        a_(args.tensors[4]),
        b_(args.tensors[5]),
        a_log_(args.tensors[6]),
        dt_bias_(args.tensors[7]),
        mask_(args.tensors[8]),
        batch_(v_.size[0]),
        heads_(a_log_.width()),
        sharing_(heads_ / k_.size[k_.dims - 2]),
        key_width_(k_.width()),
        value_width_(v_.width()),
        query_length_(1 / std::sqrt(static_cast<float>(key_width_))),
        beta_scale_(args.scalars[0]) {
    require(sharing_ * k_.size[k_.dims - 2] == heads_, "key heads do not divide the value heads");
    require(key_width_ <= 1 << 20 && value_width_ <= 1 << 20, "the heads are too wide");
  }

  struct Head {
    float rate, dt_bias;
  };

  Head head(Index h) const {
    return {std::exp(read_one(a_log_.at(), h)), read_one(dt_bias_.at(), h)};
  }

  DeltaGates gates(float a, float b, const Head& head) const {
    a += head.dt_bias;
    const float power = std::exp(std::min(a, 20.0f));  // beyond that, softplus is the identity
    const float log_decay = -head.rate * (a > 20 ? a : std::log1p(power));
    const float sigmoid = 1 / (1 + std::exp(-b)), beta = beta_scale_ * sigmoid;
    return {std::exp(log_decay), beta, -head.rate * (power / (1 + power)), log_decay,
            beta * (1 - sigmoid)};
  }

  // Reads a row of q or k, and scales it to `length`. Returns the factor that it applied.
  float read_scaled(Row row, float length, float* to) const {
    read(row, key_width_, to);
    const float factor = length / std::sqrt(dot(to, to, key_width_) + 1e-6f);
    map(to, key_width_, [=](Vec x) { return x * factor; }, to);
    return factor;
  }

  const Tensor &y_, &q_, &k_, &v_, &a_, &b_, &a_log_, &dt_bias_, &mask_;
  const Index batch_, heads_, sharing_ /* value heads to a key head */, key_width_, value_width_;
  const float query_length_, beta_scale_;
};

}  // namespace boostr
