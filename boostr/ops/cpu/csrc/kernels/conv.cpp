// The causal depthwise convolution.
#include "kernels/conv.h"

namespace boostr {
namespace {

class CausalConv : public ConvArguments {
 public:
  explicit CausalConv(Arguments& a) : ConvArguments(a), state_(a.tensors[4]) {
    require(!state_ || state_.size[1] == taps_ - 1, "the state is not one input short of the taps");
  }

  void run(Team& team) {
    each_block(team, [&](Index first, Index count) {
      for (Index b = 0; b < x_.size[0]; ++b) walk(b, first, count);
    });
  }

 private:
  void walk(Index b, Index first, Index count) {
    if (!state_) clear();
    for (Index j = 0; j < taps_ - 1 && state_; ++j)
      read(state_.at(b, j).from(first), count, input(j));
    bool opens = false;
    for (Index s = 0; s < x_.size[1]; ++s) {
      if (s + 2 < x_.size[1]) {
        prefetch(x_.at(b, s + 2).from(first), count);
        prefetch(out_.at(b, s + 2).from(first), count);
      }
      opens |= opens_document(seq_idx_, b, s);
      if (!is_real(mask_, b, s)) {
        std::fill_n(sums_, padded(count), 0.0f);
      } else {
        if (std::exchange(opens, false)) clear();
        read(x_.at(b, s).from(first), count, input(taps_ - 1));
        if (activate_) {
          convolve_and_activate(count,
                                [](Vec sum, Vec power, Index) { return sum / (1.0f + power); });
        } else {
          convolve(count);
        }
        oldest_ = slot(1);
      }
      write(out_.at(b, s).from(first), count, sums_);
    }
    for (Index j = 0; j < taps_ - 1 && state_; ++j)
      write(state_.at(b, j).from(first), count, input(j));
  }

  const Tensor& state_;
};

const bool kCausalConv =
    define_kernel<CausalConv>("causal_conv1d",
                              {{"out", "BSC", kFloats | kWritten},
                               {"x", "BSC", kFloats},
                               {"weight", "CK", kFloats},
                               {"bias", "C", kFloats | kOptional},
                               {"state", "BJC", kFloats | kWritten | kOptional},
                               {"mask", "BS", kBools | kOptional},
                               {"seq_idx", "BS", kIntegers | kOptional}},
                              1);

}  // namespace
}  // namespace boostr
