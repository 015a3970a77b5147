// Attention for one query a row, or a few, which is bound by reading the cache. The keys are cut
// into stretches that threads share, and the partial softmaxes are merged. The cuts do not depend
// on the thread count, so neither does the result. Nor does a query's result depend on the other
// queries: only those whose keys are cut alike go together, and a key that one does not see adds 0.
//
// A column is a (query, head) among those that share a key head. A subclass does the products.
#pragma once

#include "kernels/attention.h"
#include "simd/dots.h"

namespace boostr {

class AttentionDecode : public AttentionArguments {
 public:
  // Always shared: a replay meets longer spans than its recording did.
  Index cycles() const { return capped_product(q_.rows() * width_, std::max<Index>(keys_, 256)); }

  void run(Team& team) {
    FlushSubnormals flush;
    Index total = 0;
    each_run(team, [&](Index, Range keys) { total += groups_ * length(keys); });
    // A stretch goes to the thread whose share of all the keys holds its middle.
    const Range mine = team.share(total);
    Index passed = 0;
    each_run(team, [&](Index b, Range keys) {
      for (Index g = 0; g < groups_; ++g, passed += length(keys)) {
        if (passed >= mine.end || passed + length(keys) <= mine.begin) continue;
        attend_to_head(b, g, keys, {mine.begin - passed, mine.end - passed});
      }
    });
    team.barrier();
    const Range rows = team.share(out_.rows());
    passed = 0;
    each_run(team, [&](Index b, Range keys) {
      const Index end = std::min(rows.end - passed, groups_ * columns_), count = stretches(keys);
      for (Index i = std::max<Index>(rows.begin - passed, 0); i < end; ++i) {
        merge(b, i / columns_, i % columns_, count);
      }
      passed += groups_ * columns_;
    });
  }

 protected:
  static constexpr Index kBlock = 256;         // keys between two rescalings
  static constexpr Index kChunk = 4 * kLanes;  // weights that are computed side by side

  // Up to kBlock keys of one head.
  struct Block {
    Index b, g, first, count;
  };

  explicit AttentionDecode(Arguments& a)
      : AttentionArguments(a),
        columns_(queries_ * sharing_),
        scores_{a.local.take(columns_ * kBlock), kBlock},
        merged_(a.local.take(padded(value_width_))),
        spans_of_run_(a.local.take<Range>(queries_)),
        most_stretches_(stretches({0, keys_})),
        partials_{nullptr, padded(value_width_) + kLanes} {
    require(queries_ <= 64, "too many queries");
    partials_.data = a.shared.take(out_.rows() * most_stretches_ * partials_.pitch);
  }

  virtual void prepare(Index column, Row query) = 0;
  // Fills scores_ with the products of the prepared queries and the keys.
  virtual void score(const Block& block, Lookahead<2>& ahead) = 0;
  // Adds the values to each column's sums, with the weights that scores_ now holds.
  virtual void mix(const Block& block, Matrix sums, Lookahead<2>& ahead) = 0;

  Index columns_;  // of the present run. In a constructor, the most that a run can have
  const Matrix scores_;

 private:
  static Index length(Range keys) { return keys.end - keys.begin; }

  // The length by which keys are cut. It is coarse, so that neighbouring queries share their cuts.
  static Index cut_length(Range keys) { return round_up(length(keys), 32); }

  // A row has an even number in all, so that two threads can share them.
  Index stretches(Range keys) const {
    if (cut_length(keys) <= 64) return length(keys) > 0;
    return std::min<Index>(round_up(ceil_div(length(keys), kBlock), 1 + groups_ % 2), 16);
  }

  // Calls `action(b, keys that any of them sees)` for each run of a row's queries whose keys are
  // cut alike, with first_column_, columns_ and spans_of_run_ set.
  template <class Action>
  void each_run(Team& team, Action action) {
    for (Index b = 0; b < batch_; ++b) {
      for (Index first = 0, count; first < queries_; first += count) {
        Range any = spans_of_run_[0] = span(b, first, team);
        for (count = 1; first + count < queries_; ++count) {
          const Range keys = spans_of_run_[count] = span(b, first + count, team);
          if (keys.begin != any.begin || cut_length(keys) != cut_length(any)) break;
          any.end = std::max(any.end, keys.end);
        }
        first_column_ = first * sharing_, columns_ = count * sharing_;
        action(b, any);
      }
    }
  }

  // Takes the stretches whose middles lie in `mine`, which counts from the first of the keys.
  void attend_to_head(Index b, Index g, Range keys, Range mine) {
    for (Index c = 0; c < columns_; ++c) prepare(c, column(q_, b, g, first_column_ + c));
    for (Index i = 0, count = stretches(keys); i < count; ++i) {
      Range part = cut(cut_length(keys), i, count, 16);  // longer than what the rounding added
      part.end = std::min(part.end, length(keys));
      const Index middle = (part.begin + part.end) / 2;
      if (middle < mine.begin || middle >= mine.end) continue;
      const Block next_head{b + (g + 1) / groups_, (g + 1) % groups_, keys.begin, 0};
      const Block after = i + 1 < count ? Block{b, g, keys.begin + part.end, 0} : next_head;
      attend(b, g, {keys.begin + part.begin, keys.begin + part.end}, after, partial(b, g, i));
    }
  }

  // A row for each column: its weighted values, then its highest score and its sum of weights.
  Matrix partial(Index b, Index g, Index stretch) const {
    const Index place = (b * groups_ + g) * most_stretches_ + stretch;
    return partials_.from(place * queries_ * sharing_ + first_column_);
  }
  float& highest(float* row) const { return row[padded(value_width_)]; }
  float& weight(float* row) const { return row[padded(value_width_) + 1]; }

  // Of a block's keys and values, which need not exist.
  Lookahead<2> lookahead(const Block& block) const {
    const auto address = [&](const Tensor& tensor) {
      const Index* stride = tensor.stride;
      const Index offset = block.b * stride[0] + block.g * stride[1] + block.first * stride[2];
      return reinterpret_cast<std::uintptr_t>(tensor.data) + offset * size_of(tensor.dtype);
    };
    return {address(k_), static_cast<Index>(address(v_) - address(k_)), 1};
  }

  // Each block is fetched while the one before it is used. `after` is a guess at what follows.
  void attend(Index b, Index g, Range keys, const Block& after, Matrix sums) {
    std::fill_n(sums.data, columns_ * sums.pitch, 0.0f);
    for (Index c = 0; c < columns_; ++c) highest(sums[c]) = std::numeric_limits<float>::lowest();
    for (Index first = keys.begin; first < keys.end; first += kBlock) {
      const Block block{b, g, first, std::min(kBlock, keys.end - first)};
      const bool is_last = first + kBlock >= keys.end;
      Lookahead<2> ahead = lookahead(is_last ? after : Block{b, g, first + kBlock, 0});
      score(block, ahead);
      for (Index s = 0, c = 0; c < columns_; ++s) {
        const Range seen{std::clamp<Index>(spans_of_run_[s].begin - first, 0, block.count),
                         std::clamp<Index>(spans_of_run_[s].end - first, 0, block.count)};
        for (Index h = 0; h < sharing_; ++h, ++c) soften(scores_[c], block.count, seen, sums[c]);
      }
      mix(block, sums, ahead);
    }
  }

  // Turns scores into weights, which are 0 outside `seen` up to a multiple of kChunk, and rescales
  // what was summed under a lower maximum.
  void soften(float* scores, Index count, Range seen, float* sums) const {
    const Index end = round_up(seen.end, kChunk);
    std::fill(scores + end, scores + round_up(count, kChunk), 0.0f);
    Vec scale = splat(log2_scale_);
    if (length(seen) < end || !(log2_scale_ > 0)) {
      Vec key = lane_numbers();
      for (Index i = 0; i < end; i += kLanes, key += splat(kLanes)) {
        const Ints is_seen = (key >= splat(seen.begin)) & (key < splat(seen.end));
        store(scores + i, is_seen ? load(scores + i) * scale : splat(-kInfinity));
      }
      scale = splat(1);
    }
    Vec most = splat(-kInfinity), total{};
    for (Index i = 0; i < end; i += kChunk) {
      const auto two = [&](Index at) {
        return at_least(load(scores + at), load(scores + at + kLanes));
      };
      most = at_least(most, at_least(two(i), two(i + 2 * kLanes)));
    }
    const float top = std::max(highest(sums), lane_max(most) * scale[0]);
    for (Index i = 0; i < end; i += kChunk) {
      Vec x[4];
      each<4>([&](int v) { x[v] = load(scores + i + v * kLanes) * scale - top; });
      q_.dtype == kBFloat16 ? powers_of_two<true>(x) : powers_of_two<false>(x);
      each<4>([&](int v) { store(scores + i + v * kLanes, x[v]); });
      total += (x[0] + x[1]) + (x[2] + x[3]);
    }
    if (top != highest(sums)) {
      const Vec kept = power_of_two(splat(highest(sums) - top));
      map(sums, value_width_, [&](Vec sum) { return sum * kept; }, sums);
      weight(sums) *= kept[0];
      highest(sums) = top;
    }
    weight(sums) += lane_sum(total);
  }

  void merge(Index b, Index g, Index c, Index count) {
    const auto row = [&](Index i) { return partial(b, g, i)[c]; };
    const Softmax initial = initial_softmax(g * sharing_ + c % sharing_, kLog2E);
    float top = initial.highest;
    for (Index i = 0; i < count; ++i) top = std::max(top, highest(row(i)));
    float total = sinks_ ? initial.weight * power_of_two(splat(initial.highest - top))[0] : 0;
    std::fill_n(merged_, padded(value_width_), 0.0f);
    for (Index i = 0; i < count; ++i) {
      const Vec kept = power_of_two(splat(highest(row(i)) - top));
      total += kept[0] * weight(row(i));
      map(
          merged_, value_width_, [&](Vec sum, Vec part) { return madd(part, kept, sum); }, merged_,
          row(i));
    }
    write_output(column(out_, b, g, first_column_ + c), merged_, count > 0 ? 1 / total : 0);
  }

  float* const merged_;
  Range* const spans_of_run_;
  Index first_column_ = 0;  // of the present run
  const Index most_stretches_;
  Matrix partials_;
};

}  // namespace boostr
