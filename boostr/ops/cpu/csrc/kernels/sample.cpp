// Picks a token without sorting the vocabulary. Top-k and top-p need only the token at which they
// cut: a histogram of the logits finds its bin, and only that bin is put in order.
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
        temperature_(std::max<double>(a.scalars[0], std::numeric_limits<float>::min())),
        top_k_(a.scalars[1] < logits_.width() ? a.scalars[1] : 0),
        top_p_(a.scalars[2]),
        min_p_(a.scalars[3]),
        count_(logits_.width()),
        values_(a.local.take(round_up(count_, kBlock))),
        weights_(a.local.take(uniform_ ? round_up(count_, kBlock) : 0)),
        bins_(a.local.take<std::uint16_t>(uniform_ ? padded(count_) : 0)),
        ids_(a.local.take<std::int32_t>(uniform_ ? count_ : 0)),
        masses_(a.local.take<double>(kBins + ceil_div(count_, kBlock))) {
    require(count_ < Index{1} << 30, "too many tokens");
  }

  Index cycles() const { return (logits_.size[0] - 1) * count_; }

  void run(Team& team) {
    FlushSubnormals flush;
    const Range mine = team.share(logits_.size[0]);
    for (Index b = mine.begin; b < mine.end; ++b) *out_.at().from(b).as<std::int64_t>() = pick(b);
  }

 private:
  static constexpr Index kBins = 1024, kBlock = 64;

  Index pick(Index b) {
    read(logits_.at(b), count_, values_);
    std::fill(values_ + count_, values_ + round_up(count_, kBlock), -kInfinity);
    float best = -kInfinity;
    Index best_block = 0;
    Ints unordered{};
    Vec least = splat(kInfinity);
    for (Index first = 0; first < count_; first += kBlock) {
      Vec most = splat(-kInfinity), fewest = splat(kInfinity);
      BOOSTR_UNROLL
      for (Index i = 0; i < kBlock; i += kLanes) {
        const Vec value = load(values_ + first + i);
        unordered |= value != value;
        most = at_least(most, value);
        fewest = at_most(fewest, value == -kInfinity ? splat(kInfinity) : value);
      }
      least = at_most(least, fewest);
      if (const float top = lane_max(most); top > best) best = top, best_block = first;
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      if (unordered[lane]) return -1;
    }
    if (best == -kInfinity) return -1;
    const Index likeliest = std::find(values_ + best_block, values_ + count_, best) - values_;
    if (!uniform_) return likeliest;

    const auto weigh = [best, inverse = 1 / temperature_](Vec value) {
      return value == best ? splat(1.0f) : exp((value - best) * inverse);
    };
    map(weights_, round_up(count_, kBlock), weigh, values_);
    if (top_k_ > 0 || top_p_ < 1) place_in_bins(best, best + lane_max(-least));
    if (top_k_ > 0) keep_until(top_k_, [](Index) { return 1.0f; });
    if (top_p_ < 1) keep_until(top_p_ * sum_blocks(), [&](Index i) { return weights_[i]; });
    if (min_p_ > 0) {
      map(weights_, count_, [&](Vec w) { return w >= min_p_ ? w : Vec{}; }, weights_);
    }
    return draw(read_one(uniform_.at(), b) * sum_blocks(), likeliest);
  }

  // Bin 0 holds the highest logits, and the last all those that weigh next to nothing.
  void place_in_bins(float best, float spread) {
    const Vec scale = splat(kBins / std::min(spread, 24 * temperature_)), last = splat(kBins - 1);
    for (Index i = 0; i < count_; i += kLanes) {
      const Vec value = load(values_ + i), place = (best - value) * scale;
      const Vec bin = value == best ? Vec{} : place < last ? place : last;
      const Halves bins = narrow((Bits) __builtin_convertvector(bin, Ints));
      std::memcpy(bins_ + i, &bins, sizeof bins);
    }
  }

  bool ranks_before(Index i, Index j) const {
    return values_[i] != values_[j] ? values_[i] > values_[j] : i < j;
  }

  // Keeps tokens, likeliest first, until their masses reach `goal`. The first always stays.
  template <class Mass>
  void keep_until(double goal, Mass mass) {
    const std::uint16_t* bins = bins_;
    double* masses = masses_;
    const Index count = count_;
    std::fill_n(masses, kBins, 0.0);
    for (Index i = 0; i < count; ++i) {
      if (bins[i] < kBins - 1) masses[bins[i]] += mass(i);  // the last bin's sum is never needed
    }
    Index bin = 0;
    for (; bin < kBins - 1 && masses[bin] < goal; ++bin) goal -= masses[bin];

    std::int32_t *begin = ids_, *end = ids_;
    for (Index i = 0; i < count; i += kLanes) {
      const Ints own = (Ints)widen(load_raw<Halves>(bins + i));
      store(weights_ + i, own > std::int32_t(bin) ? Vec{} : load(weights_ + i));
      if (lane_max(own == std::int32_t(bin) ? splat(1.0f) : Vec{}) == 0) continue;
      for (Index j = i; j < std::min(i + kLanes, count); ++j) {
        if (bins[j] == bin) *end++ = j;
      }
    }
    // Halve the bin around the cut, which takes linear time where a sort would not.
    while (end - begin > 1) {
      std::int32_t* middle = begin + (end - begin) / 2;
      std::nth_element(begin, middle, end, [&](Index i, Index j) { return ranks_before(i, j); });
      double upper = 0;
      for (const std::int32_t* id = begin; id < middle; ++id) upper += mass(*id);
      if (upper < goal) {
        goal -= upper;
        begin = middle;
      } else {
        while (end > middle) weights_[*--end] = 0;
      }
    }
  }

  // The total weight. Each block's own is left after the bins' masses.
  double sum_blocks() {
    double total = 0;
    for (Index first = 0; first < count_; first += kBlock) {
      Vec sum{};
      BOOSTR_UNROLL
      for (Index i = 0; i < kBlock; i += kLanes) sum += load(weights_ + first + i);
      total += masses_[kBins + first / kBlock] = lane_sum(sum);
    }
    return total;
  }

  // Where rounding takes `place` past the end, the last token with any weight is drawn.
  Index draw(double place, Index chosen) const {
    Index block = 0;
    double before = 0, passed = 0;
    for (Index i = 0; i * kBlock < count_ && passed <= place; passed += masses_[kBins + i++]) {
      if (masses_[kBins + i] > 0) block = i, before = passed;
    }
    for (Index i = block * kBlock; i < (block + 1) * kBlock && before <= place; ++i) {
      if (weights_[i] > 0 && i < count_) chosen = i;
      before += weights_[i];
    }
    return chosen;
  }

  const Tensor &out_, &logits_, &uniform_;
  const float temperature_;
  const double top_k_, top_p_;
  const float min_p_;
  const Index count_;
  float *values_, *weights_;
  std::uint16_t* bins_;
  std::int32_t* ids_;
  double* masses_;
};

const bool kSampleToken = define_kernel<SampleToken>("sample_token",
                                                     {{"out", "B", kOnlyInt64 | kWritten},
                                                      {"logits", "BV", kFloats},
                                                      {"uniform", "B", kFloats | kOptional}},
                                                     4);

}  // namespace
}  // namespace boostr
