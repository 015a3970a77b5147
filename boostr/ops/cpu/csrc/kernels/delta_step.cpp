// One token of the gated delta rule, bound by reading and writing the state. A head's state comes
// from memory once, to look up the key, and is still in the cache for the update and for any
// further tokens.
#include "kernels/delta.h"

namespace boostr {
namespace {

class DeltaStep : DeltaArguments {
 public:
  explicit DeltaStep(Arguments& a)
      : DeltaArguments(a),
        state_(a.tensors[kCommonTensors]),
        initial_(v_.dims == 4 ? a.tensors[kCommonTensors + 1] : Tensor{}),
        old_(v_.dims == 4 ? a.tensors[kCommonTensors + 2] : Tensor{}),
        query_(a.local.take(padded(key_width_))),
        key_(a.local.take(padded(key_width_))),
        change_(a.local.take(padded(value_width_))),
        sums_(a.local.take(padded(value_width_))) {}

  Index cycles() const { return capped_product(v_.rows() * value_width_, key_width_) / 3; }

  void run(Team& team) {
    FlushSubnormals flush;
    const Range mine = team.share(batch_ * heads_);
    for (Index i = mine.begin; i < mine.end; ++i) {
      const Index b = i / heads_, h = i % heads_;
      if (v_.dims == 3) {
        step(h, !mask_ || mask_.at().integer(b), b);
      } else {
        if (initial_) copy_head(initial_, state_, b, h);
        if (old_) copy_head(state_, old_, b, h);
        for (Index s = 0; s < v_.size[1]; ++s) step(h, is_real(mask_, b, s), b, s);
      }
    }
  }

 private:
  static constexpr int kMaxVectors = 12;  // of sums, which stay in registers

  void copy_head(const Tensor& from, const Tensor& to, Index b, Index h) const {
    for (Index n = 0; n < key_width_; ++n) {
      const Row source = from.at(b, h, n), target = to.at(b, h, n);
      for (Index offset = 0; offset < value_width_ * Index{sizeof(float)}; offset += 64) {
        prefetch(reinterpret_cast<std::uintptr_t>(source.data) + offset + 4096);
        prefetch(reinterpret_cast<std::uintptr_t>(target.data) + offset + 4096);
      }
      std::memmove(target.data, source.data, value_width_ * sizeof(float));
    }
  }

  // `s` is the token's place in row b, if the tensors have that dimension.
  template <class... Place>
  void step(Index h, bool real, Index b, Place... s) {
    if (real) {
      const Index g = h / sharing_;
      advance(b, h,
              {q_.at(b, s..., g), k_.at(b, s..., g), v_.at(b, s..., h), a_.at(b, s...),
               b_.at(b, s...)});
    } else {
      std::fill_n(sums_, padded(value_width_), 0.0f);
    }
    write(y_.at(b, s..., h), value_width_, sums_);
  }

  struct Inputs {
    Row q, k, v, a, b;
  };

  // Leaves y in sums_. Both kernels call this one copy, so that the compiler rounds them alike.
  __attribute__((noinline)) void advance(Index b, Index h, const Inputs& in) {
    const DeltaGates token = gates(read_one(in.a, h), read_one(in.b, h), head(h));
    read_scaled(in.q, query_length_, query_);
    read_scaled(in.k, 1, key_);
    read(in.v, value_width_, change_);
    const Matrix state{state_.at(b, h).as<float>(), state_.stride[2]};
    const Index whole = value_width_ / kLanes, blocks = ceil_div(whole, kMaxVectors);
    // While a head is updated, memory would be idle, so the next head is fetched. Half of it is
    // best if the lookup reads whole rows, since the processor's own prefetcher follows those.
    upcoming_ = reinterpret_cast<std::uintptr_t>(state.data) + state_.stride[1] * sizeof(float);
    for (Index block = 0; block < blocks; ++block) {
      const Range part = cut(whole, block, blocks);
      with_constant<kMaxVectors>(part.end - part.begin, [&](auto vectors) {
        const Index lines = ceil_div(vectors() * kLanes, blocks == 1 ? 32 : 16);
        advance_columns<vectors()>(
            state, part.begin * kLanes, token, lines, [](float* at) { return load(at); },
            [](float* at, Vec x) { store(at, x); });
      });
    }
    if (const Index rest = value_width_ % kLanes) {
      advance_columns<1>(
          state, whole * kLanes, token, 0, [=](float* at) { return load_some(at, rest); },
          [=](float* at, Vec x) { store_some(at, x, rest); });
    }
  }

  // Columns of the state do not affect each other. With each row, `lines` cache lines are fetched.
  template <int Vectors, class Load, class Store>
  void advance_columns(Matrix state, Index first, const DeltaGates& token, Index lines, Load get,
                       Store put) {
    const Vec decay = splat(token.decay);
    const Index rows = key_width_;
    const float *const keys = key_, *const queries = query_;
    float* const change = change_ + first;
    Vec sums[Vectors] = {};
    for (Index n = 0; n < rows; ++n) {
      const Vec key = splat(keys[n]);
      float* const row = state[n] + first;
      each<Vectors>([&](int v) { sums[v] = madd(key, get(row + v * kLanes), sums[v]); });
    }
    each<Vectors>([&](int v) {
      store(change + v * kLanes, (load(change + v * kLanes) - decay * sums[v]) * token.beta);
      sums[v] = Vec{};
    });
    std::uintptr_t upcoming = upcoming_;
    for (Index n = 0; n < rows; ++n) {
      const Vec key = splat(keys[n]), query = splat(queries[n]);
      float* const row = state[n] + first;
      for (Index line = 0; line < lines; ++line, upcoming += 64) {
        __builtin_prefetch(reinterpret_cast<const void*>(upcoming), 0, 2);  // not as far as L1
      }
      each<Vectors>([&](int v) {
        const Vec moved = madd(key, load(change + v * kLanes), decay * get(row + v * kLanes));
        put(row + v * kLanes, moved);
        sums[v] = madd(query, moved, sums[v]);
      });
    }
    upcoming_ = upcoming;
    each<Vectors>([&](int v) { store(sums_ + first + v * kLanes, sums[v]); });
  }

  const Tensor& state_;
  const Tensor initial_, old_;
  float *const query_, *const key_, *const change_, *const sums_;
  std::uintptr_t upcoming_ = 0;  // the next address to fetch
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

const bool kDeltaSteps =
    define_kernel<DeltaStep>("gated_delta_steps",
                             {{"y", "BSHV", kFloats | kWritten},
                              {"q", "BSGK", kFloats},
                              {"k", "BSGK", kFloats},
                              {"v", "BSHV", kFloats},
                              {"a", "BSH", kFloats},
                              {"b", "BSH", kFloats},
                              {"a_log", "H", kFloats},
                              {"dt_bias", "H", kFloats},
                              {"mask", "BS", kBools | kOptional},
                              {"state", "BHKV", kOnlyFloat32 | kWritten | kDense},
                              {"initial_state", "BHKV", kOnlyFloat32 | kOptional | kDense},
                              {"old_state", "BHKV", kOnlyFloat32 | kOptional | kWritten | kDense}},
                             1);

}  // namespace
}  // namespace boostr
