// Chooses each token's experts, and sums their outputs. T tokens, E experts, J choices.
#include <cmath>
#include <functional>

#include "runtime/kernel.h"
#include "simd/rows.h"

namespace boostr {
namespace {

class Route {
 public:
  explicit Route(Arguments& a)
      : weights_(a.tensors[0]),
        experts_(a.tensors[1]),
        logits_(a.tensors[2]),
        bias_(a.tensors[3]),
        count_(logits_.width()),
        sigmoid_(a.scalars[0] != 0),
        normalize_(a.scalars[1] != 0),
        scale_(a.scalars[2]),
        eps_(a.scalars[5]),
        rated_by_two_(a.scalars[6] == 2),
        work_(take_matrix(a.local, 4, count_)),
        free_(a.local.take<bool>(2 * count_)) {
    require(a.scalars[4] >= 1 && a.scalars[4] <= a.scalars[3] && a.scalars[3] <= count_,
            "groups out of range");
    groups_ = a.scalars[3], top_groups_ = a.scalars[4];
    require(count_ % groups_ == 0, "groups do not divide the experts");
    require(experts_.width() <= count_ / groups_ * top_groups_, "too few experts to choose from");
  }

  Index cycles() const {
    return capped_product((logits_.rows() - 1) * count_, experts_.width() + 4);
  }

  void run(Team& team) {
    const Range mine = team.share(logits_.rows());
    for (Index t = mine.begin; t < mine.end; ++t) {
      float *ranks = work_[0], *scores = work_[1];
      read(logits_.at(t), count_, ranks);
      score(ranks, scores);
      if (bias_) {
        read(bias_.at(), count_, ranks);
        map(ranks, count_, std::plus<>(), ranks, scores);
      } else if (groups_ > 1) {
        ranks = scores;
      }
      std::fill_n(free_, count_, groups_ == 1);
      if (groups_ > 1) open_best_groups(ranks);
      float *chosen = work_[2], total = eps_;
      for (Index j = 0; j < experts_.width(); ++j) {
        const Index expert = take_highest(ranks, free_, count_);
        experts_.at(t).as<std::int64_t>()[j] = expert;
        total += chosen[j] = scores[expert];
      }
      for (Index j = 0; j < experts_.width(); ++j) {
        weights_.at(t).as<float>()[j] = (normalize_ ? chosen[j] / total : chosen[j]) * scale_;
      }
    }
  }

 private:
  void score(const float* logits, float* scores) const {
    const float top = sigmoid_ ? 0 : *std::max_element(logits, logits + count_);
    map(
        scores, count_, [&](Vec x) { return sigmoid_ ? 1.0f / (1.0f + exp(-x)) : exp(x - top); },
        logits);
    if (sigmoid_) return;
    float total = 0;
    for (Index e = 0; e < count_; ++e) total += scores[e];
    map(scores, count_, [=](Vec power) { return power / total; }, scores);
  }

  // Always one that was free, whatever NaNs there are.
  static Index take_highest(const float* ranks, bool* free, Index count) {
    Index best = std::find(free, free + count, true) - free;
    float most = ranks[best];
    for (Index i = best + 1; i < count; ++i) {
      if (!(ranks[i] <= most) && free[i] && most == most) best = i, most = ranks[i];
    }
    free[best] = false;
    return best;
  }

  void open_best_groups(const float* ranks) const {
    const Index size = count_ / groups_;
    float* rated = work_[3];
    for (Index g = 0; g < groups_; ++g) {
      float first = -kInfinity, second = -kInfinity;
      for (const float* rank = ranks + g * size; rank < ranks + (g + 1) * size; ++rank) {
        second = std::max(second, std::min(first, *rank)), first = std::max(first, *rank);
      }
      rated[g] = rated_by_two_ ? first + second : first;
    }
    bool* unopened = free_ + count_;
    std::fill_n(unopened, groups_, true);
    for (Index i = 0; i < top_groups_; ++i) {
      std::fill_n(free_ + take_highest(rated, unopened, groups_) * size, size, true);
    }
  }

  const Tensor &weights_, &experts_, &logits_, &bias_;
  const Index count_;
  const bool sigmoid_, normalize_;
  const float scale_, eps_;
  const bool rated_by_two_;
  const Matrix work_;
  bool* free_;  // to be chosen: for each expert, then for each group
  Index groups_, top_groups_;
};

class CombineExperts {
 public:
  explicit CombineExperts(Arguments& a)
      : out_(a.tensors[0]),
        outputs_(a.tensors[1]),
        weights_(a.tensors[2]),
        sums_(a.local.take(padded(out_.width()))),
        terms_(a.local.take(padded(out_.width()))) {}

  Index cycles() const { return (out_.rows() - 1) * weights_.width() * out_.width() / 2; }

  void run(Team& team) {
    const Range mine = team.share(out_.rows());
    const Index width = out_.width();
    for (Index t = mine.begin; t < mine.end; ++t) {
      std::fill_n(sums_, padded(width), 0.0f);
      for (Index j = 0; j < weights_.width(); ++j) {
        const Vec weight = splat(read_one(weights_.at(t), j));
        read(outputs_.at(t, j), width, terms_);
        map(sums_, width, [=](Vec sum, Vec x) { return madd(x, weight, sum); }, sums_, terms_);
      }
      write(out_.at(t), width, sums_);
    }
  }

 private:
  const Tensor &out_, &outputs_, &weights_;
  float *sums_, *terms_;
};

class CombineExpertsBackward {
 public:
  explicit CombineExpertsBackward(Arguments& a)
      : d_outputs_(a.tensors[0]),
        d_weights_(a.tensors[1]),
        d_out_(a.tensors[2]),
        outputs_(a.tensors[3]),
        weights_(a.tensors[4]),
        grad_(a.local.take(padded(d_out_.width()))),
        terms_(a.local.take(padded(d_out_.width()))) {}

  Index cycles() const { return outputs_.rows() * outputs_.width(); }

  void run(Team& team) {
    const Range mine = team.share(d_out_.rows());
    const Index width = d_out_.width();
    for (Index t = mine.begin; t < mine.end; ++t) {
      read(d_out_.at(t), width, grad_);
      for (Index j = 0; j < weights_.width(); ++j) {
        read(outputs_.at(t, j), width, terms_);
        d_weights_.at(t).as<float>()[j] = dot(grad_, terms_, width);
        const float weight = read_one(weights_.at(t), j);
        map(terms_, width, [=](Vec d) { return d * weight; }, grad_);
        write(d_outputs_.at(t, j), width, terms_);
      }
    }
  }

 private:
  const Tensor &d_outputs_, &d_weights_, &d_out_, &outputs_, &weights_;
  float *grad_, *terms_;
};

// The scalars: sigmoid or not, normalize, scale, groups, top groups, eps and rated by.
const bool kRoute = define_kernel<Route>("route",
                                         {{"weights", "TJ", kOnlyFloat32 | kWritten | kDense},
                                          {"experts", "TJ", kOnlyInt64 | kWritten | kDense},
                                          {"logits", "TE", kFloats},
                                          {"bias", "E", kFloats | kOptional}},
                                         7);

const bool kCombineExperts = define_kernel<CombineExperts>(
    "combine_experts",
    {{"out", "TN", kFloats | kWritten}, {"outputs", "TJN", kFloats}, {"weights", "TJ", kFloats}});

const bool kCombineExpertsBackward = define_kernel<CombineExpertsBackward>(
    "combine_experts_backward", {{"d_outputs", "TJN", kFloats | kWritten},
                                 {"d_weights", "TJ", kOnlyFloat32 | kWritten | kDense},
                                 {"d_out", "TN", kFloats},
                                 {"outputs", "TJN", kFloats},
                                 {"weights", "TJ", kFloats}});

}  // namespace
}  // namespace boostr
