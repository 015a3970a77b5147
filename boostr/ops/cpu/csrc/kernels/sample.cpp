// Picks a token without sorting the vocabulary. Top-k and top-p need only the token at which they
// cut: bisection narrows its weight down, and only the few tokens near it are ranked.
#include <cmath>

#include "runtime/kernel.h"
#include "simd/rows.h"

namespace boostr {
namespace {

class SampleToken {
 public:
  explicit SampleToken(Arguments& a)
      : out_(a.tensors[0]),
        logits_(a.tensors[1]),
        uniform_(a.tensors[2]),
        seen_(a.tensors[3]),
        temperature_(std::max<double>(a.scalars[0], std::numeric_limits<float>::min())),
        top_k_(a.scalars[1] < logits_.width() ? a.scalars[1] : 0),
        top_p_(a.scalars[2]),
        min_p_(a.scalars[3]),
        penalty_(a.scalars[4]),
        count_(logits_.width()),
        values_(a.local.take(round_up(count_, kBlock))),
        weights_(a.local.take(uniform_ ? round_up(count_, kBlock) : 0)),
        ids_(a.local.take<std::int32_t>(uniform_ ? count_ : 0)),
        block_sums_(a.local.take(ceil_div(count_, kBlock))) {
    require(count_ < Index{1} << 30, "too many tokens");
  }

  Index cycles() const { return (logits_.size[0] - 1) * count_; }

  void run(Team& team) {
    FlushSubnormals flush;
    const Range mine = team.share(logits_.size[0]);
    for (Index b = mine.begin; b < mine.end; ++b)
      *out_.at().from(b).as<std::int64_t>() = pick(b, team);
  }

 private:
  static constexpr Index kBlock = 64;

  Index pick(Index b, Team& team) {
    read(logits_.at(b), count_, values_);
    std::fill(values_ + count_, values_ + round_up(count_, kBlock), -kInfinity);
    if (seen_) penalize(b, team);
    float best = -kInfinity;
    Index best_block = 0;
    Ints unordered{};
    for (Index first = 0; first < count_; first += kBlock) {
      Vec most = splat(-kInfinity);
      BOOSTR_UNROLL
      for (Index i = 0; i < kBlock; i += kLanes) {
        const Vec value = load(values_ + first + i);
        unordered |= value != value;
        most = at_least(most, value);
      }
      if (const float top = lane_max(most); top > best) best = top, best_block = first;
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      if (unordered[lane]) return -1;
    }
    if (best == -kInfinity) return -1;
    const Index likeliest = std::find(values_ + best_block, values_ + count_, best) - values_;
    if (!uniform_) return likeliest;

    const auto exponent = [best, values = values_, inverse = 1 / temperature_](Index i) {
      return load(values + i) == best ? Vec{} : (load(values + i) - best) * inverse;
    };
    map_exp(weights_, round_up(count_, kBlock), exponent, [](Vec weight, Index) { return weight; });
    if (top_k_ > 0) keep_until(top_k_, [](Vec) { return splat(1.0f); });
    if (top_p_ < 1) keep_until(top_p_ * sum_blocks(), [](Vec weight) { return weight; });
    if (min_p_ > 0) {
      map(weights_, count_, [&](Vec w) { return w >= min_p_ ? w : Vec{}; }, weights_);
    }
    return draw(read_one(uniform_.at(), b) * sum_blocks(), likeliest);
  }

  void penalize(Index b, Team& team) {
    for (Index i = 0; i < seen_.width(); ++i) {
      const Index id = seen_.at(b).integer(i);
      if (id < 0 || id >= count_) return team.fail("sample_token: a seen id is outside the logits");
      const float logit = read_one(logits_.at(b), id);  // the original, as an id may repeat
      values_[id] = logit < 0 ? logit * penalty_ : logit / penalty_;
    }
  }

  bool ranks_before(Index i, Index j) const {
    return values_[i] != values_[j] ? values_[i] > values_[j] : i < j;
  }

  template <class Mass>
  double mass_above(float floor, Mass mass) const {
    const float* weights = weights_;
    Vec sums[4] = {};
    for (Index first = 0; first < count_; first += 4 * kLanes) {
      BOOSTR_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Vec weight = load(weights + first + i * kLanes);
        sums[i] += weight > floor ? mass(weight) : Vec{};
      }
    }
    return lane_sum(sums[0] + sums[1] + sums[2] + sums[3]);
  }

  // Keeps tokens, likeliest first, until the masses of their weights reach `goal`. The first always
  // stays.
  template <class Mass>
  void keep_until(double goal, Mass mass) {
    float low = 0, high = 1;  // the last token to stay weighs more than low, and at most high
    double above = 0;
    for (int round = 0; round < 9; ++round) {
      const float middle = std::sqrt(std::max(low, 1e-9f) * high);
      if (const double found = mass_above(middle, mass); found < goal) {
        high = middle, above = found;
      } else {
        low = middle;
      }
    }
    goal -= above;

    std::int32_t *begin = ids_, *end = ids_;
    for (Index i = 0; i < count_; i += kLanes) {
      const Vec all = load(weights_ + i), kept = all > low ? all : Vec{};
      store(weights_ + i, kept);
      if (lane_max(kept <= high ? kept : Vec{}) == 0) continue;
      for (Index j = i; j < std::min(i + kLanes, count_); ++j) {
        if (weights_[j] > 0 && weights_[j] <= high) *end++ = j;
      }
    }
    // Halve those in between around the cut, which takes linear time where a sort would not.
    while (end - begin > 1) {
      std::int32_t* middle = begin + (end - begin) / 2;
      std::nth_element(begin, middle, end, [&](Index i, Index j) { return ranks_before(i, j); });
      double upper = 0;
      for (const std::int32_t* id = begin; id < middle; ++id)
        upper += mass(splat(weights_[*id]))[0];
      if (upper < goal) {
        goal -= upper;
        begin = middle;
      } else {
        while (end > middle) weights_[*--end] = 0;
      }
    }
  }

  // The total weight. Each block's own is kept for the draw.
  double sum_blocks() {
    double total = 0;
    for (Index first = 0; first < count_; first += kBlock) {
      Vec sum{};
      BOOSTR_UNROLL
      for (Index i = 0; i < kBlock; i += kLanes) sum += load(weights_ + first + i);
      total += block_sums_[first / kBlock] = lane_sum(sum);
    }
    return total;
  }

  // Where rounding takes `place` past the end, the last token with any weight is drawn.
  Index draw(double place, Index chosen) const {
    Index block = 0;
    double before = 0, passed = 0;
    for (Index i = 0; i * kBlock < count_ && passed <= place; passed += block_sums_[i++]) {
      if (block_sums_[i] > 0) block = i, before = passed;
    }
    for (Index i = block * kBlock; i < (block + 1) * kBlock && before <= place; ++i) {
      if (weights_[i] > 0 && i < count_) chosen = i;
      before += weights_[i];
    }
    return chosen;
  }

  const Tensor &out_, &logits_, &uniform_, &seen_;
  const float temperature_;
  const double top_k_, top_p_;
  const float min_p_, penalty_;
  const Index count_;
  float *values_, *weights_;
  std::int32_t* ids_;
  float* block_sums_;
};

const bool kSampleToken = define_kernel<SampleToken>("sample_token",
                                                     {{"out", "B", kOnlyInt64 | kWritten},
                                                      {"logits", "BV", kFloats},
                                                      {"uniform", "B", kFloats | kOptional},
                                                      {"seen", "BL", kIntegers | kOptional}},
                                                     5);

}  // namespace
}  // namespace boostr
