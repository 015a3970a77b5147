// One token of the state-space recurrence, bound by reading and writing the state.
#include "kernels/ssd.h"

namespace boostr {
namespace {

class SsdStep : SsdArguments {
 public:
  explicit SsdStep(Arguments& a)
      : SsdArguments(a),
        state_(a.tensors[kCommonTensors]),
        xs_(a.local.take(padded(width_))),
        ys_(a.local.take(padded(width_))),
        bs_(a.local.take(padded(size_))),
        cs_(a.local.take(padded(size_))) {}

  Index cycles() const { return batch_ * heads_ * width_ * size_ / 4; }

  void run(Team& team) {
    FlushSubnormals flush;
    const Range mine = team.share(batch_ * heads_);
    for (Index i = mine.begin; i < mine.end; ++i) {
      const Index b = i / heads_, h = i % heads_;
      if (i == mine.begin || h % sharing_ == 0) {
        read(b_.at(b, h / sharing_), size_, bs_);
        read(c_.at(b, h / sharing_), size_, cs_);
      }
      const Head own = head(h);
      const bool real = !mask_ || mask_.at().integer(b);
      const float dt = real ? step_size(read_one(dt_.at(b), h), own) : 0;
      const Vec decay = splat(std::exp(dt * own.a));
      read(x_.at(b, h), width_, xs_);
      for (Index p = 0; p < width_; p += kLanes) {
        Vec sums[kLanes] = {};
        for (Index r = 0; r < std::min<Index>(kLanes, width_ - p); ++r) {
          sums[r] = advance(state_.at(b, h, p + r).as<float>(), decay, splat(dt * xs_[p + r]));
        }
        store(ys_ + p, madd(load(xs_ + p), splat(own.d), lane_sums<kLanes>(sums)));
      }
      write(y_.at(b, h), width_, ys_);
    }
  }

 private:
  // Moves one row of the state on, and returns the lanes of its product with c.
  BOOSTR_INLINE Vec advance(float* state, Vec decay, Vec input) const {
    const float *b = bs_, *c = cs_;
    const Index size = size_;
    Vec sum{};
    Index n = 0;
    for (; n + kLanes <= size; n += kLanes) {
      prefetch(reinterpret_cast<std::uintptr_t>(state + n) + 4096);
      const Vec moved = madd(load(state + n), decay, input * load(b + n));
      store(state + n, moved);
      sum = madd(moved, load(c + n), sum);
    }
    if (n < size) {
      const Vec moved = madd(load_some(state + n, size - n), decay, input * load(b + n));
      store_some(state + n, moved, size - n);
      sum = madd(moved, load(c + n), sum);
    }
    return sum;
  }

  const Tensor& state_;
  float *xs_, *ys_, *bs_, *cs_;
};

const bool kSsdStep = define_kernel<SsdStep>("ssd_step",
                                             {{"y", "BHP", kFloats | kWritten},
                                              {"x", "BHP", kFloats},
                                              {"dt", "BH", kFloats},
                                              {"a", "H", kFloats},
                                              {"b", "BGN", kFloats},
                                              {"c", "BGN", kFloats},
                                              {"d", "H", kFloats | kOptional},
                                              {"dt_bias", "H", kFloats | kOptional},
                                              {"mask", "B", kBools | kOptional},
                                              {"state", "BHPN", kOnlyFloat32 | kWritten | kDense}},
                                             3);

}  // namespace
}  // namespace boostr
