// A few tokens of the state-space recurrence. Each part of the state stays in registers for all of
// them. Every sum has the order that it has in ssd_step.cpp, so that both round alike.
#include "kernels/ssd.h"

namespace boostr {
namespace {

class SsdSteps : SsdArguments {
 public:
  explicit SsdSteps(Arguments& a)
      : SsdArguments(a),
        length_(x_.size[1]),
        most_(std::min(length_, kMostTokens)),
        state_(a.tensors[kCommonTensors]),
        initial_(a.tensors[kCommonTensors + 1] ? a.tensors[kCommonTensors + 1] : state_),
        old_(a.tensors[kCommonTensors + 2]),
        xs_{a.local.take(most_ * padded(width_)), padded(width_)},
        ys_{a.local.take(most_ * padded(width_)), padded(width_)},
        bs_{a.local.take(most_ * padded(size_)), padded(size_)},
        cs_{a.local.take(most_ * padded(size_)), padded(size_)},
        sums_(a.local.take<Vec>(most_ * kLanes)) {}

  Index cycles() const { return capped_product(x_.rows() * width_, size_) / 4; }

  void run(Team& team) {
    FlushSubnormals flush;
    const Range mine = team.share(batch_ * heads_);
    for (Index i = mine.begin; i < mine.end; ++i) {
      const Index b = i / heads_, h = i % heads_;
      const bool has_group = i > mine.begin && h % sharing_ && length_ <= kMostTokens;
      for (Index first = 0; first < length_; first += kMostTokens) {
        advance_head(b, h, {first, std::min(first + kMostTokens, length_)}, has_group);
      }
    }
  }

 private:
  static constexpr Index kMostTokens = 16;  // between two visits to the state
  static constexpr int kMostVectors = 8;    // of the state, in registers

  // Where a head's state is read, where it goes, and where a copy of the old values may go.
  struct Places {
    Matrix from, to, old;
  };

  // `has_group` says that bs_ and cs_ are those of the previous head.
  void advance_head(Index b, Index h, Range tokens, bool has_group) {
    const Head own = head(h);
    count_ = 0;
    for (Index s = tokens.begin; s < tokens.end; ++s) {
      if (!is_real(mask_, b, s)) continue;
      if (!has_group) {
        read(b_.at(b, s, h / sharing_), size_, bs_[count_]);
        read(c_.at(b, s, h / sharing_), size_, cs_[count_]);
      }
      read(x_.at(b, s, h), width_, xs_[count_]);
      steps_[count_] = step_size(read_one(dt_.at(b, s), h), own);
      decays_[count_] = std::exp(steps_[count_] * own.a);
      ++count_;
    }
    const auto of_head = [&](const Tensor& state) {
      return Matrix{state.at(b, h).as<float>(), state.stride[2]};
    };
    const Places places{of_head(tokens.begin ? state_ : initial_), of_head(state_),
                        old_ && !tokens.begin ? of_head(old_) : Matrix{}};
    for (Index p = 0; p < width_; p += kLanes) {
      std::fill_n(sums_, count_ * kLanes, Vec{});
      advance_rows(places, {p, std::min(p + kLanes, width_)});
      for (Index t = 0; t < count_; ++t) {
        const Vec sums = lane_sums<kLanes>(sums_ + t * kLanes);
        store(ys_[t] + p, madd(load(xs_[t] + p), splat(own.d), sums));
      }
    }
    std::fill_n(xs_[0], padded(width_), 0.0f);
    for (Index s = tokens.begin, t = 0; s < tokens.end; ++s) {
      write(y_.at(b, s, h), width_, is_real(mask_, b, s) ? ys_[t++] : xs_[0]);
    }
  }

  void advance_rows(const Places& places, Range rows) const {
    const auto get = [](const float* at) { return load(at); };
    const auto put = [](float* at, Vec x) { store(at, x); };
    Index n = 0;
    for (; n + kMostVectors * kLanes <= size_; n += kMostVectors * kLanes) {
      advance<kMostVectors>(places, rows, n, get, put);
    }
    for (; n + 4 * kLanes <= size_; n += 4 * kLanes) advance<4>(places, rows, n, get, put);
    for (; n + kLanes <= size_; n += kLanes) advance<1>(places, rows, n, get, put);
    if (const Index rest = size_ - n) {
      advance<1>(
          places, rows, n, [=](const float* at) { return load_some(at, rest); },
          [=](float* at, Vec x) { store_some(at, x, rest); });
    }
  }

  // Moves some vectors of each row on by every token, and adds their products with c to sums_.
  template <int Vectors, class Load, class Store>
  void advance(const Places places, Range rows, Index n, Load get, Store put) const {
    const Matrix xs = xs_, bs = bs_.from(0, n), cs = cs_.from(0, n);
    const Index count = count_;
    const auto fetch = [](const float* at) {
      each<Vectors>(
          [&](int v) { prefetch(reinterpret_cast<std::uintptr_t>(at + v * kLanes) + 4096); });
    };
    Vec* sums = sums_;
    for (Index r = rows.begin; r < rows.end; ++r, ++sums) {
      float *const from = places.from[r] + n, *const to = places.to[r] + n;
      Vec state[Vectors];
      each<Vectors>([&](int v) { state[v] = get(from + v * kLanes); });
      fetch(from);
      if (to != from) fetch(to);
      if (places.old.data) {
        fetch(places.old[r] + n);
        each<Vectors>([&](int v) { put(places.old[r] + n + v * kLanes, state[v]); });
      }
      for (Index t = 0; t < count; ++t) {
        const Vec decay = splat(decays_[t]), input = splat(steps_[t] * xs[t][r]);
        Vec sum = sums[t * kLanes];
        each<Vectors>([&](int v) {
          state[v] = madd(state[v], decay, input * load(bs[t] + v * kLanes));
          sum = madd(state[v], load(cs[t] + v * kLanes), sum);
        });
        sums[t * kLanes] = sum;
      }
      each<Vectors>([&](int v) { put(to + v * kLanes, state[v]); });
    }
  }

  const Index length_, most_;
  const Tensor &state_, &initial_, &old_;
  const Matrix xs_, ys_, bs_, cs_;  // a row for each of the count_ real tokens
  Vec* const sums_;                 // for each token, the lanes of kLanes rows' products with c
  float steps_[kMostTokens], decays_[kMostTokens];
  Index count_ = 0;
};

const bool kSsdSteps =
    define_kernel<SsdSteps>("ssd_steps",
                            {{"y", "BSHP", kFloats | kWritten},
                             {"x", "BSHP", kFloats},
                             {"dt", "BSH", kFloats},
                             {"a", "H", kFloats},
                             {"b", "BSGN", kFloats},
                             {"c", "BSGN", kFloats},
                             {"d", "H", kFloats | kOptional},
                             {"dt_bias", "H", kFloats | kOptional},
                             {"mask", "BS", kBools | kOptional},
                             {"state", "BHPN", kOnlyFloat32 | kWritten | kDense},
                             {"initial_state", "BHPN", kOnlyFloat32 | kOptional | kDense},
                             {"old_state", "BHPN", kOnlyFloat32 | kOptional | kWritten | kDense}},
                            3);

}  // namespace
}  // namespace boostr
