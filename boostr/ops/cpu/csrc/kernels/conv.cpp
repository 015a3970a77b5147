// The causal depthwise convolution. A thread walks a block of channels along the sequence, with
// the latest inputs in a ring.
#include "runtime/kernel.h"
#include "simd/rows.h"

namespace boostr {
namespace {

class CausalConv {
 public:
  explicit CausalConv(Arguments& a)
      : out_(a.tensors[0]),
        x_(a.tensors[1]),
        weight_(a.tensors[2]),
        bias_(a.tensors[3]),
        state_(a.tensors[4]),
        mask_(a.tensors[5]),
        seq_idx_(a.tensors[6]),
        activate_(a.scalars[0] != 0),
        taps_(weight_.width()),
        weights_{a.local.take(taps_ * kPitch), kPitch},
        ring_{a.local.take(taps_ * kPitch), kPitch},
        biases_(a.local.take(kBlock)),
        sums_(a.local.take(4 * kBlock)) {  // also stages the weights
    require(!state_ || state_.size[1] == taps_ - 1, "the state is not one input short of the taps");
  }

  Index cycles() const { return x_.width() * (x_.rows() + 2) * taps_ / 2; }

  void run(Team& team) {
    const Range mine = team.share(x_.width(), 32);
    for (Index first = mine.begin; first < mine.end; first += kBlock) {
      const Index count = std::min(kBlock, mine.end - first);
      read_weights(first, count);
      for (Index b = 0; b < x_.size[0]; ++b) walk(b, first, count);
    }
  }

 private:
  static constexpr Index kBlock = 512, kPitch = kBlock + 16;

  void read_weights(Index first, Index count) {
    if (bias_) {
      read(bias_.at().from(first), count, biases_);
    } else {
      std::fill_n(biases_, kBlock, 0.0f);
    }
    Index done = 0;
    if (taps_ == 4 && weight_.stride[0] == 4 && weight_.stride[1] == 1) {  // every published model
      done = count / kLanes * kLanes;
      read(weight_.at(first), 4 * done, sums_);
      for (Index c = 0; c < done; c += kLanes) {
        const auto [even_low, odd_low] = unzip(load(sums_ + 4 * c), load(sums_ + 4 * c + kLanes));
        const auto [even_high, odd_high] =
            unzip(load(sums_ + 4 * c + 2 * kLanes), load(sums_ + 4 * c + 3 * kLanes));
        const auto [tap0, tap2] = unzip(even_low, even_high);
        const auto [tap1, tap3] = unzip(odd_low, odd_high);
        const Vec taps[] = {tap0, tap1, tap2, tap3};
        for (int tap = 0; tap < 4; ++tap) store(weights_[tap] + c, taps[tap]);
      }
    }
    for (Index tap = 0; tap < taps_ && done < count; ++tap) {
      const Row down{weight_.at(first + done).from(tap).data, weight_.dtype, weight_.stride[0]};
      read(down, count - done, weights_[tap] + done);
    }
  }

  struct Unzipped {
    Vec even, odd;
  };

  static Unzipped unzip(Vec a, Vec b) {
    return {shuffle<EveryOther<0>>(a, b), shuffle<EveryOther<1>>(a, b)};
  }

  template <int Taps>
  static void add_taps(float* sums, Index count, const float* start, const float* (&inputs)[Taps],
                       const float* weights) {
    for (Index i = 0; i < count; i += kLanes) {
      Vec sum = load(start + i);
      each<Taps>(
          [&](int j) { sum = madd(load(inputs[j] + i), load(weights + j * kPitch + i), sum); });
      store(sums + i, sum);
    }
  }

  void walk(Index b, Index first, Index count) {
    Index oldest = 0;
    const auto input = [&](Index tap) { return ring_[(oldest + tap) % taps_]; };
    const auto clear = [&] { std::fill_n(ring_.data, taps_ * kPitch, 0.0f); };
    if (!state_) clear();
    for (Index j = 0; j < taps_ - 1 && state_; ++j)
      read(state_.at(b, j).from(first), count, ring_[j]);
    bool opens = false;
    for (Index s = 0; s < x_.size[1]; ++s) {
      if (s + 2 < x_.size[1]) {
        prefetch(x_.at(b, s + 2).from(first), count);
        prefetch(out_.at(b, s + 2).from(first), count);
      }
      opens |= seq_idx_ && s && seq_idx_.at(b).integer(s) != seq_idx_.at(b).integer(s - 1);
      if (mask_ && !mask_.at(b).integer(s)) {
        std::fill_n(sums_, padded(count), 0.0f);
      } else {
        if (std::exchange(opens, false)) clear();
        read(x_.at(b, s).from(first), count, input(taps_ - 1));
        for (Index tap = 0; tap < taps_; tap += 4) {
          with_constant<4>(taps_ - tap, [&](auto taps) {
            const float *inputs[taps()], *start = tap ? sums_ : biases_;
            each<taps()>([&](int j) { inputs[j] = input(tap + j); });
            add_taps<taps()>(sums_, count, start, inputs, weights_[tap]);
          });
        }
        if (activate_) silu(sums_, count);
        oldest = (oldest + 1) % taps_;
      }
      write(out_.at(b, s).from(first), count, sums_);
    }
    for (Index j = 0; j < taps_ - 1 && state_; ++j)
      write(state_.at(b, j).from(first), count, input(j));
  }

  const Tensor &out_, &x_, &weight_, &bias_, &state_, &mask_, &seq_idx_;
  const bool activate_;
  const Index taps_;
  Matrix weights_, ring_;
  float *biases_, *sums_;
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
