// What the experts' kernels share. A pair is a token and one of its choices.
#pragma once

#include <numeric>

#include "runtime/kernel.h"

namespace boostr {

constexpr Parameter kFloatStack{"weight", "ENK", kFloats | kDense};
constexpr Parameter kCodeStack{"codes", "ETCWL", kOnlyInt32 | kDense};
constexpr Parameter kScaleStack{"scales", "ETGL", kFloats | kBytes | kDense};
constexpr Parameter kFp8Stack{"weight", "ENK", kBytes | kDense};
constexpr Parameter kFp8Scales{"scale", "ERC", kOnlyFloat32};

// The rows of one expert's tensor that cover `outputs`, where each row serves `unit` of them.
inline Tensor band_of(const Tensor& stack, Index expert, Range outputs, Index unit = 1) {
  Tensor band{stack.at(expert, outputs.begin / unit).data, stack.dtype, stack.dims - 1, {}, {}};
  std::copy_n(stack.size + 1, band.dims, band.size);
  std::copy_n(stack.stride + 1, band.dims, band.stride);
  band.size[0] = ceil_div(outputs.end, unit) - outputs.begin / unit;
  return band;
}

// The pairs of `experts` [tokens, choices], grouped by expert. Each thread sorts for itself.
class SortedPairs {
 public:
  SortedPairs(Scratch& local, const Tensor& experts, Index count)
      : experts_(experts),
        count_(count),
        ends_(local.take<Index>(count + 1)),
        active_(local.take<Index>(count)),
        pairs_(local.take<Index>(experts.rows() * experts.width())) {}

  // Returns how many experts have any pairs.
  Index sort(Team& team) {
    const auto each_pair = [&](auto visit) {
      for (Index t = 0; t < experts_.rows(); ++t) {
        for (Index j = 0; j < experts_.width(); ++j) {
          const Index expert = experts_.at(t).integer(j);
          if (expert >= 0 && expert < count_) {
            visit(ends_[expert + 1], t * experts_.width() + j);
          } else {
            team.fail("expert_linear: an expert lies outside the stack");
          }
        }
      }
    };
    std::fill_n(ends_, count_ + 1, 0);
    each_pair([](Index& size, Index) { ++size; });
    Index active = 0;
    for (Index e = 0; e < count_; ++e) {
      if (ends_[e + 1]) active_[active++] = e;
    }
    std::sort(active_, active_ + active,
              [&](Index a, Index b) { return ends_[a + 1] > ends_[b + 1]; });
    std::exclusive_scan(ends_, ends_ + count_ + 1, ends_, Index{0});
    each_pair([&](Index& next, Index pair) { pairs_[next++] = pair; });
    return active;
  }

  Index expert(Index rank) const { return active_[rank]; }
  Index rows_of(Index expert) const { return ends_[expert + 1] - ends_[expert]; }

  // Calls `action(expert, pairs, how many)` for the pairs of one expert, up to `most` at a time.
  // Rank 0 is the busiest, so that no thread is left with a long task at the end.
  template <class Action>
  void in_parts(Index rank, Index most, Action action) const {
    const Index expert = active_[rank], rows = rows_of(expert);
    for (Index part = 0, parts = ceil_div(rows, most); part < parts; ++part) {
      const Range own = cut(rows, part, parts);
      action(expert, pairs_ + ends_[expert] + own.begin, own.end - own.begin);
    }
  }

 private:
  const Tensor& experts_;
  const Index count_;
  Index *ends_, *active_, *pairs_;  // expert e has the pairs from ends_[e] to ends_[e + 1]
};

}  // namespace boostr
