// What the attention kernels share. B batch, H heads, G key heads, S queries, T keys,
// D width of a key, V width of a value.
#pragma once

#include "runtime/kernel.h"
#include "simd/rows.h"

namespace boostr {

// Where the processor multiplies pairs of bf16, a word holds the weights or values of two keys.
// The weights are then rounded to bf16, as in other fast kernels, which halves their products.
class AttentionArguments {
 public:
  static std::vector<Parameter> parameters(unsigned out = kWritten,
                                           std::vector<Parameter> own = {}) {
    own.insert(own.begin(), {{"out", "BHSV", kFloats | out},
                             {"q", "BHSD", kFloats},
                             {"k", "BGTD", kFloats | kDense},
                             {"v", "BGTV", kFloats | kDense},
                             {"spans", "BS2", kIntegers | kOptional}});
    return own;
  }

 protected:
  static constexpr int kCommonTensors = 5;

  explicit AttentionArguments(Arguments& a)
      : out_(a.tensors[0]),
        q_(a.tensors[1]),
        k_(a.tensors[2]),
        v_(a.tensors[3]),
        spans_(a.tensors[4]),
        scale_(a.scalars[0]),
        batch_(q_.size[0]),
        groups_(k_.size[1]),
        sharing_(q_.size[1] / groups_),
        queries_(q_.size[2]),
        keys_(k_.size[2]),
        width_(q_.size[3]),
        value_width_(v_.size[3]) {
    require(q_.dtype == k_.dtype && q_.dtype == v_.dtype, "q, k and v differ in dtype");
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

  // A softmax before its first key: the highest score so far, and the sum of the powers.
  struct Softmax {
    float highest, weight;
  };

  // The score is finite, so that a query which sees no key subtracts no infinity from another.
  Softmax initial_softmax(Index head) const {
    const float sink = sinks_ ? read_one(sinks_.at(), head) : -kInfinity;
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
  Tensor sinks_{};  // [H], if the kernel takes them
  const float scale_;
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

}  // namespace boostr
