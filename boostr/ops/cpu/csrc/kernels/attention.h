// What the attention kernels share. B batch, H heads, G key heads, S queries, T keys,
// D width of a key, V width of a value.
#pragma once

#include "kernels/attention_int8.h"
#include "runtime/kernel.h"
#include "simd/rows.h"

namespace boostr {

// 2^x in place for x <= 0, in half the instructions of `exp`: within 3e-7 of it, or 1e-4 if Rough,
// which bf16 cannot tell apart. Exactly 0 from -127 down, and NaN for NaN.
template <bool Rough, int N>
BOOSTR_INLINE void powers_of_two(Vec (&x)[N]) {
  constexpr float kRough[] = {0.0550089309f, 0.242210969f, 0.693282928f, 1};
  constexpr float kFine[] = {0.00132647272f, 0.00967151281f, 0.0555073374f,
                             0.240222421f,   0.693146978f,   1};
  const float* terms = Rough ? kRough : kFine;
  const Vec rounder = splat(kRounder + 127);  // with the exponent's bias
  Vec rounded[N], series[N];
  each<N>([&](int i) { x[i] = at_least(x[i], splat(-127.0f)); });
  each<N>([&](int i) { rounded[i] = x[i] + rounder; });
  each<N>([&](int i) { x[i] -= rounded[i] - rounder, series[i] = splat(terms[0]); });
  BOOSTR_UNROLL
  for (int term = 1; term < (Rough ? 4 : 6); ++term) {
    each<N>([&](int i) { series[i] = madd(series[i], x[i], splat(terms[term])); });
  }
  each<N>([&](int i) { x[i] = series[i] * (Vec)((Bits)rounded[i] << 23); });
}

BOOSTR_INLINE Vec power_of_two(Vec x) {
  Vec one[] = {x};
  powers_of_two<false>(one);
  return one[0];
}

// Where the processor multiplies pairs of bf16, a word holds the weights or values of two keys.
// The weights are then rounded to bf16, as in other fast kernels, which halves their products.
class AttentionArguments {
 public:
  static std::vector<Parameter> parameters(unsigned out = kWritten, std::vector<Parameter> own = {},
                                           unsigned stored = kFloats) {
    own.insert(own.begin(), {{"out", "BHSV", kFloats | out},
                             {"q", "BHSD", kFloats},
                             {"k", "BGTD", stored | kDense},
                             {"v", "BGTV", stored | kDense},
                             {"spans", "BS2", kIntegers | kOptional}});
    return own;
  }

 protected:
  static constexpr int kCommonTensors = 5;
  static constexpr double kLog2E = 1.4426950408889634;

  explicit AttentionArguments(Arguments& a)
      : out_(a.tensors[0]),
        q_(a.tensors[1]),
        k_(a.tensors[2]),
        v_(a.tensors[3]),
        spans_(a.tensors[4]),
        scale_(a.scalars[0]),
        log2_scale_(a.scalars[0] * kLog2E),
        batch_(q_.size[0]),
        groups_(k_.size[1]),
        sharing_(q_.size[1] / groups_),
        queries_(q_.size[2]),
        keys_(k_.size[2]),
        width_(q_.size[3]),
        value_width_(v_.size[3]) {
    require(k_.dtype == v_.dtype && (k_.dtype == q_.dtype || k_.dtype == kByte),
            "q, k and v differ in dtype");
    require(sharing_ * groups_ == q_.size[1], "key heads do not divide the heads");
    require(spans_ ? spans_.width() == 2 : keys_ >= queries_, "no span for each query");
    require(keys_ < Index{1} << 31, "too many keys");
  }

  // The keys that a query sees. An empty span comes back as {0, 0}.
  Range span(Index b, Index s, Team& team) const {
    if (!spans_) return {0, keys_ - queries_ + s + 1};
    const Range keys{spans_.at(b, s).integer(0), spans_.at(b, s).integer(1)};
    if (keys.begin < 0 || keys.end > keys_) {
      team.fail("attention: a span reaches outside the keys");
      return {0, 0};
    }
    return keys.begin < keys.end ? keys : Range{0, 0};
  }

  // Of q or out, for one of the (query, head) pairs that share key head g.
  Row column(const Tensor& tensor, Index b, Index g, Index number) const {
    return tensor.at(b, g * sharing_ + number % sharing_, number / sharing_);
  }

  // Over the eight-bit cache, the queries and the output go through its transform.
  void read_query(Row query, float* to) const {
    read(query, width_, to);
    if (k_scales_) hadamard(to, width_);
  }

  // Writes sums * share, which a share of 0 makes zeros whatever the sums hold.
  void write_output(Row out, float* sums, float share) const {
    map(sums, value_width_, [=](Vec sum) { return share == 0 ? Vec{} : sum * share; }, sums);
    if (v_scales_) hadamard(sums, value_width_);
    write(out, value_width_, sums);
  }

  // A softmax before its first key: the highest score so far, and the sum of the powers.
  struct Softmax {
    float highest, weight;
  };

  // The score is finite, so that a query which sees no key subtracts no infinity from another.
  // `unit` multiplies the sink, for kernels whose scores are to base 2.
  Softmax initial_softmax(Index head, double unit = 1) const {
    const float sink = sinks_ ? read_one(sinks_.at(), head) * unit : -kInfinity;
    return sink == -kInfinity ? Softmax{std::numeric_limits<float>::lowest(), 0} : Softmax{sink, 1};
  }

  // Takes one more span into the keys that any query sees, and those that all see.
  static void widen_spans(Range& any, Range& all, Range keys) {
    all = {std::max(all.begin, keys.begin), std::min(all.end, keys.end)};
    if (keys.begin < keys.end) any = {std::min(any.begin, keys.begin), std::max(any.end, keys.end)};
  }

  // Which of a vector's worth of spans hold the key.
  static BOOSTR_INLINE Ints sees(const std::int32_t* begins, const std::int32_t* ends,
                                 std::int32_t key) {
    return (load_raw<Ints>(begins) <= key) & (load_raw<Ints>(ends) > key);
  }

  const Tensor &out_, &q_, &k_, &v_, &spans_;
  Tensor sinks_{};                  // [H], if the kernel takes them
  Tensor k_scales_{}, v_scales_{};  // [B, G, T], if k and v are int8
  const float scale_, log2_scale_;
  const Index batch_, groups_, sharing_ /* heads to a key head */, queries_, keys_;
  const Index width_, value_width_;
};

// A forward kernel that takes the sinks as one more tensor.
template <class Body>
struct WithSinks : Body {
  explicit WithSinks(Arguments& a) : Body(a) { this->sinks_ = a.tensors[Body::kCommonTensors]; }

  static std::vector<Parameter> parameters() {
    return Body::parameters(kWritten, {{"sinks", "H", kFloats}});
  }
};

// A forward kernel over the eight-bit cache.
template <class Body>
struct WithScales : Body {
  explicit WithScales(Arguments& a) : Body(a) {
    const Tensor* own = a.tensors + Body::kCommonTensors;
    this->sinks_ = own[0], this->k_scales_ = own[1], this->v_scales_ = own[2];
  }

  static std::vector<Parameter> parameters() {
    const Parameter sinks{"sinks", "H", kFloats | kOptional};
    return Body::parameters(
        kWritten, {sinks, {"k_scales", "BGT", kOnlyFloat32}, {"v_scales", "BGT", kOnlyFloat32}},
        kBytes);
  }
};

}  // namespace boostr
