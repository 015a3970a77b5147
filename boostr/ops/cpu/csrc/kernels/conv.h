// What the convolution and its backward pass share. A thread walks a block of channels along the
// sequence, with the latest inputs in a ring.
#pragma once

#include "runtime/kernel.h"
#include "simd/rows.h"

namespace boostr {

class ConvArguments {
 public:
  Index cycles() const { return capped_product(x_.width() * (x_.rows() + 2), taps_) / 2; }

 protected:
  static constexpr Index kBlock = 512, kPitch = kBlock + 16;

  // Tensors out, x, weight, bias, one of the kernel's own, mask and seq_idx; the scalar activate.
  explicit ConvArguments(Arguments& a)
      : out_(a.tensors[0]),
        x_(a.tensors[1]),
        weight_(a.tensors[2]),
        bias_(a.tensors[3]),
        mask_(a.tensors[5]),
        seq_idx_(a.tensors[6]),
        activate_(a.scalars[0] != 0),
        taps_(weight_.width()),
        weights_{a.local.take(taps_ * kPitch), kPitch},
        ring_{a.local.take(taps_ * kPitch), kPitch},
        biases_(a.local.take(kBlock)),
        sums_(a.local.take(4 * kBlock)) {}  // also stages the weights

  // Calls `action(first, count)` for this thread's blocks of channels, with their weights read.
  template <class Action>
  void each_block(Team& team, Action action) {
    const Range mine = team.share(x_.width(), 32);
    for (Index first = mine.begin; first < mine.end; first += kBlock) {
      const Index count = std::min(kBlock, mine.end - first);
      read_weights(first, count);
      action(first, count);
    }
  }

  Index slot(Index tap) const { return oldest_ + tap - (oldest_ + tap < taps_ ? 0 : taps_); }
  float* input(Index tap) const { return ring_[slot(tap)]; }
  void clear() const { std::fill_n(ring_.data, taps_ * kPitch, 0.0f); }

  // From the ring into sums_, before any activation.
  void convolve(Index count) const {
    for (Index tap = 0; tap < taps_; tap += 4) {
      with_constant<4>(taps_ - tap, [&](auto taps) {
        const float *inputs[taps()], *start = tap ? sums_ : biases_;
        each<taps()>([&](int j) { inputs[j] = input(tap + j); });
        add_taps<taps()>(sums_, count, start, inputs, weights_[tap]);
      });
    }
  }

  // As `convolve`, but stores `finish(sum, exp(-sum), i)`. With four taps that is one loop, in
  // which the convolution's loads hide behind the exponential's arithmetic.
  template <class Finish>
  void convolve_and_activate(Index count, Finish finish) const {
    float* const sums = sums_;
    const auto finished = [=](Vec power, Index i) { return finish(load(sums + i), power, i); };
    if (taps_ != 4) {
      convolve(count);
      return map_exp(sums, count, [=](Index i) { return -load(sums + i); }, finished);
    }
    const float *inputs[] = {input(0), input(1), input(2), input(3)}, *weights = weights_[0];
    const auto negated_sum = [&, biases = biases_](Index i) __attribute__((always_inline)) {
      const Vec sum = sum_taps<4>(load(biases + i), inputs, weights, i);
      store(sums + i, sum);
      return -sum;
    };
    map_exp(sums, count, negated_sum, finished);
  }

  // One tap of the channels from `first` on, in a tensor [C, K].
  static Row tap_of(const Tensor& weight, Index first, Index tap) {
    return {weight.at(first).from(tap).data, weight.dtype, weight.stride[0]};
  }

  const Tensor &out_, &x_, &weight_, &bias_, &mask_, &seq_idx_;
  const bool activate_;
  const Index taps_;
  const Matrix weights_, ring_;
  float *const biases_, *const sums_;
  Index oldest_ = 0;  // its slot in the ring

 private:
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
      read(tap_of(weight_, first + done, tap), count - done, weights_[tap] + done);
    }
  }

  struct Unzipped {
    Vec even, odd;
  };

  static Unzipped unzip(Vec a, Vec b) {
    return {shuffle<EveryOther<0>>(a, b), shuffle<EveryOther<1>>(a, b)};
  }

  template <int Taps>
  static BOOSTR_INLINE Vec sum_taps(Vec sum, const float* (&inputs)[Taps], const float* weights,
                                    Index i) {
    each<Taps>(
        [&](int j) { sum = madd(load(inputs[j] + i), load(weights + j * kPitch + i), sum); });
    return sum;
  }

  template <int Taps>
  static void add_taps(float* sums, Index count, const float* start, const float* (&inputs)[Taps],
                       const float* weights) {
    for (Index i = 0; i < count; i += kLanes) {
      store(sums + i, sum_taps<Taps>(load(start + i), inputs, weights, i));
    }
  }
};

}  // namespace boostr
