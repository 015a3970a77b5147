// Attention for one query a row, bound by reading the cache. The keys are cut into stretches that
// threads share, and the partial softmaxes are merged. The cuts do not depend on the thread count,
// so neither does the result.
#include <cmath>

#include "kernels/attention.h"
#include "simd/dots.h"

namespace boostr {
namespace {

class AttentionDecode : public AttentionArguments {
 public:
  explicit AttentionDecode(Arguments& a)
      : AttentionArguments(a),
        prepared_{a.local.take(sharing_ * max_words(width_)), max_words(width_)},
        scores_{a.local.take(sharing_ * kBlock), kBlock},
        merged_(a.local.take(padded(value_width_))),
        partials_{nullptr, padded(value_width_) + kLanes} {
    require(queries_ == 1, "more than one query");
    partials_.data = a.shared.take(batch_ * groups_ * kMaxStretches * sharing_ * partials_.pitch);
  }

  // Always shared: a replay meets longer spans than its recording did.
  Index cycles() const {
    return capped_product(batch_ * q_.size[1] * width_, std::max<Index>(keys_, 256));
  }

  void run(Team& team) {
    FlushSubnormals flush;
    Index total = 0;
    for (Index b = 0; b < batch_; ++b) total += groups_ * length(span(b, 0, team));
    // A stretch goes to the thread whose share of all the keys holds its middle.
    const Range mine = team.share(total);
    Index passed = 0;
    for (Index b = 0; b < batch_; ++b) {
      const Range keys = span(b, 0, team);
      const Index count = stretches(keys);
      for (Index g = 0; g < groups_; ++g, passed += length(keys)) {
        if (passed >= mine.end || passed + length(keys) <= mine.begin) continue;
        for (Index i = 0; i < count; ++i) {
          const Range part = cut(length(keys), i, count, 16);
          const Index middle = passed + (part.begin + part.end) / 2;
          if (middle < mine.begin || middle >= mine.end) continue;
          with_float_type(q_.dtype, [&](auto type) {
            attend<decltype(type)>(b, g, {keys.begin + part.begin, keys.begin + part.end},
                                   partial(b, g, i));
          });
        }
      }
    }
    team.barrier();
    const Index heads = q_.size[1];
    const Range rows = team.share(batch_ * heads);
    for (Index i = rows.begin; i < rows.end; ++i) {
      merge(i / heads, i % heads, stretches(span(i / heads, 0, team)));
    }
  }

 private:
  static constexpr Index kBlock = 64;  // keys between two rescalings
  static constexpr Index kMaxStretches = 16;

  static Index length(Range keys) { return keys.end - keys.begin; }
  static Index stretches(Range keys) {
    const Index count = length(keys);
    return count < 32 ? count > 0 : std::min(2 * ceil_div(count, 256), kMaxStretches);
  }

  // A row for each head: its weighted values, then its highest score and its sum of weights.
  Matrix partial(Index b, Index g, Index stretch) const {
    return partials_.from(((b * groups_ + g) * kMaxStretches + stretch) * sharing_);
  }
  float& highest(float* row) const { return row[padded(value_width_)]; }
  float& weight(float* row) const { return row[padded(value_width_) + 1]; }

  template <class T>
  void attend(Index b, Index g, Range keys, Matrix sums) {
    for (Index h = 0; h < sharing_; ++h) {
      Operand<T>::prepare(q_.at(b, g * sharing_ + h), width_, prepared_[h]);
      std::fill_n(sums[h], sums.pitch, 0.0f);
      highest(sums[h]) = -kInfinity;
    }
    for (Index first = keys.begin; first < keys.end; first += kBlock) {
      const Index count = std::min(kBlock, keys.end - first);
      const T *k = k_.at(b, g, first).as<T>(), *v = v_.at(b, g, first).as<T>();
      const Index pitch = k_.stride[2];
      const auto address = [](const T* data) { return reinterpret_cast<std::uintptr_t>(data); };
      // The next block's keys and values.
      Lookahead<2> ahead{address(k) + count * pitch * sizeof(T),
                         static_cast<Index>(address(v) - address(k)), dot_passes(sharing_)};
      with_tile_rows(sharing_, [&](auto rows) {
        const Index whole = count / rows() * rows();
        dots<rows()>(k, {rows() * pitch, pitch}, whole / rows(), width_, prepared_, sharing_,
                     scores_, {rows(), 1}, ahead);
        dots<1>(k + whole * pitch, {pitch, 0}, count - whole, width_, prepared_, sharing_,
                scores_.from(0, whole), {1, 1}, ahead);
      });
      for (Index h = 0; h < sharing_; ++h) soften(scores_[h], count, sums[h]);
      ahead.passes = ceil_div(sharing_, kMixHeads);
      for (Index left = ahead.passes, h = 0; left > 0; --left) {
        const Index size = (sharing_ - h) / left;
        with_constant<kMixHeads>(size, [&](auto heads) {
          mix<heads()>(v, count, scores_.from(h), sums.from(h), ahead);
        });
        h += size;
      }
    }
  }

  // Turns scores into weights, and rescales what was summed under a lower maximum.
  void soften(float* scores, Index count, float* sums) const {
    map(scores, count, [&](Vec score) { return score * scale_; }, scores);
    std::fill(scores + count, scores + padded(count), -kInfinity);
    Vec most = splat(highest(sums));
    for (Index i = 0; i < count; i += kLanes) most = at_least(most, load(scores + i));
    const float top = lane_max(most);
    Vec total{};
    map_exp(
        scores, count, [=](Index i) { return load(scores + i) - top; },
        [&](Vec weights, Index) { return total += weights, weights; });
    if (top != highest(sums)) {
      const Vec kept = exp(splat(highest(sums) - top));
      map(sums, value_width_, [&](Vec sum) { return sum * kept; }, sums);
      weight(sums) *= kept[0];
      highest(sums) = top;
    }
    weight(sums) += lane_sum(total);
  }

  static constexpr int kMixVectors = 4, kMixHeads = kRegisters == 32 ? 6 : 3;

  // sums[h] += weights[h] * values.
  template <int Heads, class T>
  __attribute__((noinline)) void mix(const T* values, Index count, Matrix weights, Matrix sums,
                                     Lookahead<2>& shared_ahead) const {
    const Index pitch = v_.stride[2];
    Index d = 0;
    // With fewer heads to a key head, memory is the limit, and pairs gain nothing.
    if constexpr (Operand<T>::kPairs && Heads >= 4) {
      if (sharing_ >= 8) d = mix_pairs<Heads>(values, count, weights, sums, shared_ahead);
    }
    Lookahead<2> ahead = shared_ahead;
    const auto columns = [&](auto vectors, auto fetch) __attribute__((always_inline)) {
      constexpr int kVectors = vectors(), kBytes = kVectors * kLanes * sizeof(T);
      Vec acc[Heads][kVectors] = {};
      const Index pace = ahead.pace<kBytes>();
      for (Index t = 0; t < count; ++t) {
        ahead.turn<kBytes>(pace);
        BOOSTR_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const Vec value = fetch(values + t * pitch + d + v * kLanes);
          BOOSTR_UNROLL
          for (int h = 0; h < Heads; ++h) acc[h][v] = madd(splat(weights[h][t]), value, acc[h][v]);
        }
      }
      BOOSTR_UNROLL
      for (int i = 0; i < Heads * kVectors; ++i) {
        float* to = sums[i / kVectors] + d + i % kVectors * kLanes;
        store(to, load(to) + acc[i / kVectors][i % kVectors]);
      }
      d += kVectors * kLanes;
    };
    const auto whole = [](const T* from) { return load(from); };
    const std::integral_constant<int, 1> one;
    while (d + kMixVectors * kLanes <= value_width_) {
      columns(std::integral_constant<int, kMixVectors>(), whole);
    }
    while (d + kLanes <= value_width_) columns(one, whole);
    if (d < value_width_)
      columns(one, [&](const T* from) { return load_some(from, value_width_ - d); });
    shared_ahead = ahead;
  }

  // As `mix`, for two keys at a time. It takes whole tiles of columns, and returns how far it got.
  template <int Heads>
  __attribute__((noinline)) Index mix_pairs(const BFloat16* values, Index count, Matrix weights,
                                            Matrix sums, Lookahead<2>& shared_ahead) const {
    constexpr int kColumns = kMixVectors * kLanes, kBytes = 2 * kColumns * sizeof(BFloat16);
    std::uint32_t paired[Heads][kBlock / 2];
    for (int h = 0; h < Heads; ++h) {
      for (Index t = 0; t < count; t += 2 * kLanes) {
        const Vec a = load(weights[h] + t), b = load(weights[h] + t + kLanes);
        const Vec words = as_pairs(shuffle<EveryOther<0>>(a, b), shuffle<EveryOther<1>>(a, b));
        std::memcpy(paired[h] + t / 2, &words, sizeof words);
      }
    }
    Lookahead<2> ahead = shared_ahead;
    const Index pitch = v_.stride[2], pace = ahead.pace<kBytes>();
    Index d = 0;
    for (; d + kColumns <= value_width_; d += kColumns) {
      Vec acc[Heads][kMixVectors] = {};  // of even columns and of odd ones, in turn
      for (Index t = 0; t < count; t += 2) {
        ahead.turn<kBytes>(pace);
        // A last key alone is paired with itself, and the weight past the end is 0.
        const BFloat16 *first = values + t * pitch + d, *second = first + (t + 1 < count) * pitch;
        BOOSTR_UNROLL
        for (int v = 0; v < kMixVectors; v += 2) {
          const Bits a = load_raw<Bits>(first + v * kLanes),
                     b = load_raw<Bits>(second + v * kLanes);
          const Vec even = (Vec)((a & 0xffffu) | b << 16), odd = (Vec)(a >> 16 | (b & 0xffff0000u));
          BOOSTR_UNROLL
          for (int h = 0; h < Heads; ++h) {
            const Vec weight = (Vec)(Bits{} + paired[h][t / 2]);
            acc[h][v] = madd_pairs(even, weight, acc[h][v]);
            acc[h][v + 1] = madd_pairs(odd, weight, acc[h][v + 1]);
          }
        }
      }
      BOOSTR_UNROLL
      for (int i = 0; i < Heads * kMixVectors; i += 2) {
        const int h = i / kMixVectors, v = i % kMixVectors;
        float* to = sums[h] + d + v * kLanes;
        store(to, load(to) + shuffle<Interleaved<0>>(acc[h][v], acc[h][v + 1]));
        store(to + kLanes, load(to + kLanes) + shuffle<Interleaved<1>>(acc[h][v], acc[h][v + 1]));
      }
    }
    shared_ahead = ahead;
    return d;
  }

  void merge(Index b, Index head, Index count) {
    const auto row = [&](Index i) { return partial(b, head / sharing_, i)[head % sharing_]; };
    const Softmax initial = initial_softmax(head);
    float top = initial.highest;
    for (Index i = 0; i < count; ++i) top = std::max(top, highest(row(i)));
    float total = sinks_ ? initial.weight * std::exp(initial.highest - top) : 0;
    std::fill_n(merged_, padded(value_width_), 0.0f);
    for (Index i = 0; i < count; ++i) {
      const Vec kept = exp(splat(highest(row(i)) - top));
      total += kept[0] * weight(row(i));
      map(
          merged_, value_width_, [&](Vec sum, Vec part) { return madd(part, kept, sum); }, merged_,
          row(i));
    }
    if (count > 0) map(merged_, value_width_, [&](Vec sum) { return sum * (1 / total); }, merged_);
    write(out_.at(b, head), value_width_, merged_);
  }

  Matrix prepared_, scores_;
  float* merged_;
  Matrix partials_;
};

const bool kAttentionDecode =
    define_kernel<AttentionDecode>("attention_decode", AttentionArguments::parameters(), 1);
const bool kAttentionDecodeSinks = define_kernel<WithSinks<AttentionDecode>>(
    "attention_decode_sinks", WithSinks<AttentionDecode>::parameters(), 1);

}  // namespace
}  // namespace boostr
