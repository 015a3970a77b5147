// One token of the state-space recurrence, bound by reading and writing the state. With several
// tokens, a head's state stays in the processor's cache for all of them.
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

  Index cycles() const { return capped_product(x_.rows() * width_, size_) / 4; }

  void run(Team& team) {
    FlushSubnormals flush;
    const Range mine = team.share(batch_ * heads_);
    for (Index i = mine.begin; i < mine.end; ++i) {
      const Index b = i / heads_, h = i % heads_;
      if (x_.dims == 3) {
        if (i == mine.begin || h % sharing_ == 0) read_group(b, h / sharing_);
        const bool real = !mask_ || mask_.at().integer(b);
        advance_head(b, h, x_.at(b, h), dt_.at(b), real);
        write(y_.at(b, h), width_, ys_);
        continue;
      }
      for (Index s = 0; s < x_.size[1]; ++s) {
        if (is_real(mask_, b, s)) {
          read_group(b, s, h / sharing_);
          advance_head(b, h, x_.at(b, s, h), dt_.at(b, s), true);
        } else {
          std::fill_n(ys_, padded(width_), 0.0f);
        }
        write(y_.at(b, s, h), width_, ys_);
      }
    }
  }

 private:
  template <class... Indices>
  void read_group(Indices... group) {
    read(b_.at(group...), size_, bs_);
    read(c_.at(group...), size_, cs_);
  }

  // Leaves y in ys_. Both kernels call this one copy, so that the compiler rounds them alike.
  __attribute__((noinline)) void advance_head(Index b, Index h, Row x, Row dts, bool real) {
    const Head own = head(h);
    const float dt = real ? step_size(read_one(dts, h), own) : 0;
    const Vec decay = splat(std::exp(dt * own.a));
    read(x, width_, xs_);
    for (Index p = 0; p < width_; p += kLanes) {
      Vec sums[kLanes] = {};
      for (Index r = 0; r < std::min<Index>(kLanes, width_ - p); ++r) {
        sums[r] = advance(state_.at(b, h, p + r).as<float>(), decay, splat(dt * xs_[p + r]));
      }
      store(ys_ + p, madd(load(xs_ + p), splat(own.d), lane_sums<kLanes>(sums)));
    }
  }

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

const bool kSsdSteps = define_kernel<SsdStep>("ssd_steps",
                                              {{"y", "BSHP", kFloats | kWritten},
                                               {"x", "BSHP", kFloats},
                                               {"dt", "BSH", kFloats},
                                               {"a", "H", kFloats},
                                               {"b", "BSGN", kFloats},
                                               {"c", "BSGN", kFloats},
                                               {"d", "H", kFloats | kOptional},
                                               {"dt_bias", "H", kFloats | kOptional},
                                               {"mask", "BS", kBools | kOptional},
                                               {"state", "BHPN", kOnlyFloat32 | kWritten | kDense}},
                                              3);

}  // namespace
}  // namespace boostr
