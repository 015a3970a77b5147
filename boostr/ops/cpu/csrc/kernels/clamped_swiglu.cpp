// The clamped SwiGLU of ops/clamped.py and its gradient. Gates and ups alternate along a row.
#include "runtime/kernel.h"
#include "simd/rows.h"

namespace boostr {
namespace {

class ClampedRows {
 public:
  Index cycles() const { return outputs_.rows() * (outputs_.width() * 3 + 30); }

 protected:
  // `outputs` is the output or its gradient.
  ClampedRows(Arguments& a, const Tensor& gate_up, const Tensor& outputs)
      : gate_up_(gate_up),
        outputs_(outputs),
        alpha_(a.scalars[0]),
        limit_(splat(a.scalars[1])),
        both_(a.local.take(2 * kBlock + kLanes)),
        row_(a.local.take(kBlock)) {
    require(gate_up.width() == 2 * outputs.width(), "not a gate and an up for each output");
  }

  // Calls `action(row, first, count)` for this thread's blocks, once each has been read to `both_`.
  template <class Action>
  void each_block(Team& team, Action action) const {
    const Index width = outputs_.width(), blocks = ceil_div(width, kBlock);
    const Range mine = team.share(outputs_.rows() * blocks);
    for (Index task = mine.begin; task < mine.end; ++task) {
      const Index row = task / blocks, first = task % blocks * kBlock;
      const Index count = std::min(kBlock, width - first);
      read(gate_up_.row(row).from(2 * first), 2 * count, both_);
      store(both_ + padded(2 * count), Vec{});
      action(row, first, count);
    }
  }

  // Sets `row_` to `use(gate, sigmoid, up + 1, i)` of the clamped values.
  template <class Use>
  BOOSTR_INLINE void activate(Index count, Use use) const {
    const auto gate = [&](Index i) { return at_most(part<0>(i), limit_); };
    map_exp(
        row_, count, [&](Index i) { return gate(i) * -alpha_; },
        [&](Vec power, Index i) {
          const Vec up = at_least(at_most(part<1>(i), limit_), -limit_);
          return use(gate(i), 1.0f / (1.0f + power), up + 1.0f, i);
        });
  }

  // The gates (0) or the ups (1) of a vector's worth of outputs.
  template <int Which>
  BOOSTR_INLINE Vec part(Index i) const {
    return shuffle<EveryOther<Which>>(load(both_ + 2 * i), load(both_ + 2 * i + kLanes));
  }

  static constexpr Index kBlock = 1024;

  const Tensor &gate_up_, &outputs_;
  const float alpha_;
  const Vec limit_;
  float *const both_, *const row_;
};

struct ClampedSwiglu : ClampedRows {
  explicit ClampedSwiglu(Arguments& a) : ClampedRows(a, a.tensors[1], a.tensors[0]) {}

  void run(Team& team) {
    each_block(team, [&](Index row, Index first, Index count) {
      activate(count, [](Vec gate, Vec sigmoid, Vec up, Index) { return gate * sigmoid * up; });
      write(outputs_.row(row).from(first), count, row_);
    });
  }
};

class ClampedSwigluBackward : public ClampedRows {
 public:
  explicit ClampedSwigluBackward(Arguments& a)
      : ClampedRows(a, a.tensors[1], a.tensors[2]), d_gate_up_(a.tensors[0]) {}

  void run(Team& team) {
    each_block(team, [&](Index row, Index first, Index count) {
      read(outputs_.row(row).from(first), count, row_);
      activate(count, [&](Vec gate, Vec sigmoid, Vec up, Index i) {
        const Vec d = load(row_ + i), value = gate * sigmoid, given = part<1>(i);
        const Vec slope = madd(value * alpha_, 1.0f - sigmoid, sigmoid);
        // As in torch, a value that is exactly at the limit still has a gradient.
        const Vec d_gate = part<0>(i) <= limit_ ? d * up * slope : Vec{};
        const Vec d_up = at_least(given, -given) <= limit_ ? d * value : Vec{};
        store(both_ + 2 * i, shuffle<Interleaved<0>>(d_gate, d_up));
        store(both_ + 2 * i + kLanes, shuffle<Interleaved<1>>(d_gate, d_up));
        return d;
      });
      write(d_gate_up_.row(row).from(2 * first), 2 * count, both_);
    });
  }

 private:
  const Tensor& d_gate_up_;
};

const bool kClampedSwiglu[] = {
    define_kernel<ClampedSwiglu>(
        "clamped_swiglu", {{"out", "*D", kFloats | kWritten}, {"gate_up", "*W", kFloats}}, 2),
    define_kernel<ClampedSwigluBackward>("clamped_swiglu_backward",
                                         {{"d_gate_up", "*W", kFloats | kWritten},
                                          {"gate_up", "*W", kFloats},
                                          {"d_out", "*D", kFloats}},
                                         2),
};

}  // namespace
}  // namespace boostr
