// One token of the gated delta rule, bound by reading and writing the state. A head's state comes
// from memory once, to look up the key, and is still in the cache for the update.
#include "kernels/delta.h"

namespace boostr {
namespace {

class DeltaStep : DeltaArguments {
 public:
  explicit DeltaStep(Arguments& a)
      : DeltaArguments(a),
        state_(a.tensors[kCommonTensors]),
        query_(a.local.take(padded(key_width_))),
        key_(a.local.take(padded(key_width_))),
        change_(a.local.take(padded(value_width_))),
        sums_(a.local.take(padded(value_width_))) {}

  Index cycles() const { return batch_ * heads_ * key_width_ * value_width_ / 3; }

  void run(Team& team) {
    FlushSubnormals flush;
    const Range mine = team.share(batch_ * heads_);
    for (Index i = mine.begin; i < mine.end; ++i) {
      const Index b = i / heads_, h = i % heads_;
      if (!mask_ || mask_.at().integer(b)) {
        advance(b, h);
      } else {
        std::fill_n(sums_, padded(value_width_), 0.0f);
      }
      write(y_.at(b, h), value_width_, sums_);
    }
  }

 private:
  static constexpr int kRows = 4;  // of the state, for each load and store of the sums

  // Leaves y in sums_.
  void advance(Index b, Index h) const {
    const DeltaGates token = gates(read_one(a_.at(b), h), read_one(b_.at(b), h), head(h));
    const Vec decay = splat(token.decay), beta = splat(token.beta);
    float* const state = state_.at(b, h).as<float>();
    read_scaled(q_.at(b, h / sharing_), query_length_, query_);
    read_scaled(k_.at(b, h / sharing_), 1, key_);
    read(v_.at(b, h), value_width_, change_);
    pass<false>(state, key_, decay);
    map(
        change_, value_width_, [=](Vec v, Vec held) { return beta * (v - decay * held); }, change_,
        sums_);
    pass<true>(state, query_, decay);
  }

  // sums_ = weights @ state. With Update, each row first decays and takes its part of the change.
  template <bool Update>
  void pass(float* state, const float* weights, Vec decay) const {
    std::fill_n(sums_, padded(value_width_), 0.0f);
    Index n = 0;
    for (; n + kRows <= key_width_; n += kRows) add_rows<Update, kRows>(state, n, weights, decay);
    for (; n < key_width_; ++n) add_rows<Update, 1>(state, n, weights, decay);
  }

  template <bool Update, int Rows>
  BOOSTR_INLINE void add_rows(float* state, Index first, const float* weights, Vec decay) const {
    const Index pitch = state_.stride[2], width = value_width_;
    // The lookup asks for later rows, and the update for the next head's, so memory is never idle.
    const Index ahead = Update ? state_.stride[1] * 4 : 4096;
    float *const sums = sums_, *const rows = state + first * pitch;
    const float* const change = change_;
    Vec weight[Rows], key[Rows];
    each<Rows>([&](int r) { weight[r] = splat(weights[first + r]); });
    each<Rows>([&](int r) { key[r] = splat(key_[first + r]); });
    const auto column = [&](Index i, auto get, auto put) __attribute__((always_inline)) {
      Vec sum = load(sums + i);
      const Vec added = load(change + i);
      each<Rows>([&](int r) {
        float* const at = rows + r * pitch + i;
        prefetch(reinterpret_cast<std::uintptr_t>(at) + ahead);
        Vec value = get(at);
        if constexpr (Update) put(at, value = madd(key[r], added, value * decay));
        sum = madd(weight[r], value, sum);
      });
      store(sums + i, sum);
    };
    Index i = 0;
    for (; i + kLanes <= width; i += kLanes) {
      column(i, [](float* at) { return load(at); }, [](float* at, Vec x) { store(at, x); });
    }
    if (const Index rest = width - i) {
      column(
          i, [=](float* at) { return load_some(at, rest); },
          [=](float* at, Vec x) { store_some(at, x, rest); });
    }
  }

  const Tensor& state_;
  float *const query_, *const key_, *const change_, *const sums_;
};

const bool kDeltaStep =
    define_kernel<DeltaStep>("gated_delta_step",
                             {{"y", "BHV", kFloats | kWritten},
                              {"q", "BGK", kFloats},
                              {"k", "BGK", kFloats},
                              {"v", "BHV", kFloats},
                              {"a", "BH", kFloats},
                              {"b", "BH", kFloats},
                              {"a_log", "H", kFloats},
                              {"dt_bias", "H", kFloats},
                              {"mask", "B", kBools | kOptional},
                              {"state", "BHKV", kOnlyFloat32 | kWritten | kDense}},
                             1);

}  // namespace
}  // namespace boostr
