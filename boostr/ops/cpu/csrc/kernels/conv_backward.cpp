// The gradients of the convolution, in one walk. Each input in the ring gathers its gradient, and
// writes it on leaving.
#include <functional>

#include "kernels/conv.h"

namespace boostr {
namespace {

class ConvBackward : public ConvArguments {
 public:
  explicit ConvBackward(Arguments& a)
      : ConvArguments(a),
        d_out_(a.tensors[4]),
        d_weight_(a.tensors[7]),
        gathered_{a.local.take(taps_ * kPitch), kPitch},
        d_weights_{a.local.take((taps_ + 1) * kPitch), kPitch},
        d_sums_(a.local.take(kBlock)),
        tokens_(a.local.take<Index>(taps_)) {
    require(!d_weight_ || d_weight_.width() == taps_ + 1, "no column for each tap and the bias");
  }

  void run(Team& team) {
    each_block(team, [&](Index first, Index count) {
      std::fill(d_weights_[0], d_weights_[taps_ + 1], 0.0f);
      for (Index b = 0; b < x_.size[0]; ++b) walk(b, first, count);
      for (Index tap = 0; tap <= taps_ && d_weight_; ++tap) {
        write(tap_of(d_weight_, first, tap), count, d_weights_[tap]);
      }
    });
  }

 private:
  void walk(Index b, Index first, Index count) {
    const auto leave = [&](Index place) {
      const Index s = std::exchange(tokens_[place], -1);
      if (s >= 0) write(out_.at(b, s).from(first), count, gathered_[place]);
    };
    std::fill_n(tokens_, taps_, -1);
    std::fill(gathered_[0], gathered_[taps_], 0.0f);
    bool opens = true;
    for (Index s = 0; s < x_.size[1]; ++s) {
      if (s + 2 < x_.size[1]) {
        prefetch(x_.at(b, s + 2).from(first), count);
        prefetch(d_out_.at(b, s + 2).from(first), count);
        prefetch(out_.at(b, s).from(first), count);  // written when it leaves the ring
      }
      opens |= opens_document(seq_idx_, b, s);
      if (!is_real(mask_, b, s)) {
        std::fill_n(sums_, padded(count), 0.0f);
        write(out_.at(b, s).from(first), count, sums_);
        continue;
      }
      if (std::exchange(opens, false)) {
        for (Index place = 0; place < taps_; ++place) leave(place);
        clear();
      }
      tokens_[slot(taps_ - 1)] = s;
      read(x_.at(b, s).from(first), count, input(taps_ - 1));
      read(d_out_.at(b, s).from(first), count, d_sums_);
      spread_gradient(count);
      leave(oldest_);
      oldest_ = slot(1);
    }
    for (Index place = 0; place < taps_; ++place) leave(place);
  }

  void spread_gradient(Index count) const {
    const float* d_sums = d_sums_;
    if (activate_) {
      convolve_and_activate(count, [=](Vec sum, Vec power, Index i) {
        const Vec sigmoid = 1.0f / (1.0f + power);
        return madd(sum * sigmoid, 1.0f - sigmoid, sigmoid) * load(d_sums + i);
      });
      d_sums = sums_;
    }
    const auto add_product = [](Vec a, Vec b, Vec c) { return madd(a, b, c); };
    map(gathered_[slot(taps_ - 1)], count, std::multiplies<>(), d_sums, weights_[taps_ - 1]);
    for (Index tap = 0; tap < taps_ - 1; ++tap) {
      map(gathered_[slot(tap)], count, add_product, d_sums, weights_[tap], gathered_[slot(tap)]);
    }
    if (!d_weight_) return;
    for (Index tap = 0; tap < taps_; ++tap) {
      map(d_weights_[tap], count, add_product, d_sums, input(tap), d_weights_[tap]);
    }
    map(d_weights_[taps_], count, std::plus<>(), d_sums, d_weights_[taps_]);
  }

  const Tensor &d_out_, &d_weight_;  // the latter's last column is the bias's
  const Matrix gathered_, d_weights_;
  float* const d_sums_;
  Index* const tokens_;  // whose input each place in the ring holds, or -1
};

const bool kConvBackward =
    define_kernel<ConvBackward>("causal_conv1d_backward",
                                {{"d_x", "BSC", kFloats | kWritten},
                                 {"x", "BSC", kFloats},
                                 {"weight", "CK", kFloats},
                                 {"bias", "C", kFloats | kOptional},
                                 {"d_out", "BSC", kFloats},
                                 {"mask", "BS", kBools | kOptional},
                                 {"seq_idx", "BS", kIntegers | kOptional},
                                 {"d_weight", "CJ", kFloats | kWritten | kOptional}},
                                1);

}  // namespace
}  // namespace boostr
