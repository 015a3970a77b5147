// Attention for a few queries over keys and values in floats.
#include "kernels/attention_decode.h"

namespace boostr {
namespace {

class FloatDecode : public AttentionDecode {
 public:
  explicit FloatDecode(Arguments& a)
      : AttentionDecode(a),
        prepared_{a.local.take(columns_ * max_words(width_)), max_words(width_)} {}

 private:
  void prepare(Index column, Row query) override {
    with_float_type(q_.dtype, [&](auto type) {
      Operand<decltype(type)>::prepare(query, width_, prepared_[column]);
    });
  }

  void score(const Block& block, Lookahead<2>& ahead) override {
    const Index pitch = k_.stride[2];
    ahead.passes = dot_passes(columns_);
    with_float_type(q_.dtype, [&](auto type) {
      const auto* k = k_.at(block.b, block.g, block.first).as<const decltype(type)>();
      with_tile_rows(columns_, [&](auto rows) {
        const Index whole = block.count / rows() * rows();
        dots<rows()>(k, {rows() * pitch, pitch}, whole / rows(), width_, prepared_, columns_,
                     scores_, {rows(), 1}, ahead);
        dots<1>(k + whole * pitch, {pitch, 0}, block.count - whole, width_, prepared_, columns_,
                scores_.from(0, whole), {1, 1}, ahead);
      });
    });
  }

  void mix(const Block& block, Matrix sums, Lookahead<2>& ahead) override {
    ahead.passes = ceil_div(columns_, kMixHeads);
    with_float_type(q_.dtype, [&](auto type) {
      const auto* v = v_.at(block.b, block.g, block.first).as<const decltype(type)>();
      for (Index left = ahead.passes, c = 0; left > 0; --left) {
        const Index size = (columns_ - c) / left;
        with_constant<kMixHeads>(size, [&](auto heads) {
          mix_tile<heads()>(v, block.count, scores_.from(c), sums.from(c), ahead);
        });
        c += size;
      }
    });
  }

  static constexpr int kMixVectors = 4, kMixHeads = kRegisters == 32 ? 6 : 3;

  // sums[h] += weights[h] * values.
  template <int Heads, class T>
  __attribute__((noinline)) void mix_tile(const T* values, Index count, Matrix weights, Matrix sums,
                                          Lookahead<2>& shared_ahead) const {
    const Index pitch = v_.stride[2];
    Index d = 0;
    // With fewer heads, memory limits a decode step, and pairs gain nothing. They round the
    // weights, so the number of queries must not decide.
    if constexpr (Operand<T>::kPairs && Heads >= 4) {
      if (sharing_ >= 8) d = mix_pairs<Heads>(values, count, weights, sums, shared_ahead);
    }
    Lookahead<2> ahead = shared_ahead;
    const auto channels = [&](auto vectors, auto fetch) __attribute__((always_inline)) {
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
      channels(std::integral_constant<int, kMixVectors>(), whole);
    }
    while (d + kLanes <= value_width_) channels(one, whole);
    if (d < value_width_)
      channels(one, [&](const T* from) { return load_some(from, value_width_ - d); });
    shared_ahead = ahead;
  }

  // As `mix_tile`, for two keys at a time. It takes whole tiles of channels, and returns how far it
  // got.
  template <int Heads>
  __attribute__((noinline)) Index mix_pairs(const BFloat16* values, Index count, Matrix weights,
                                            Matrix sums, Lookahead<2>& shared_ahead) const {
    constexpr int kChannels = kMixVectors * kLanes, kBytes = 2 * kChannels * sizeof(BFloat16);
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
    for (; d + kChannels <= value_width_; d += kChannels) {
      Vec acc[Heads][kMixVectors] = {};  // of even channels and of odd ones, in turn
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

  const Matrix prepared_;
};

const bool kAttentionDecode =
    define_kernel<FloatDecode>("attention_decode", AttentionArguments::parameters(), 1);
const bool kAttentionDecodeSinks = define_kernel<WithSinks<FloatDecode>>(
    "attention_decode_sinks", WithSinks<FloatDecode>::parameters(), 1);

}  // namespace
}  // namespace boostr
