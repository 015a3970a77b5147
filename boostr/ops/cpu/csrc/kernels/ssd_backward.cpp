// The gradients of the scan. A first walk makes the state that enters each chunk again, and a
// second goes back through the chunks with the state's gradient.
//
// Within a chunk, decay(t, s) is the product of the decays after token s up to t. A decay's
// gradient sums just the terms that hold it as a factor. The usual differences of running sums
// would leave only rounding under strong decay.
#include <functional>

#include "kernels/ssd.h"
#include "simd/matmul.h"

namespace boostr {
namespace {

class SsdBackward : SsdArguments {
 public:
  explicit SsdBackward(Arguments& a) : SsdBackward(a, a.tensors + kCommonTensors) {}

  Index cycles() const {
    return capped_product(batch_ * heads_ * width_ * (length_ + 4), size_) / 3;
  }

  // The heads of a group are dealt out to parts, each with sums of its own for b and c.
  void run(Team& team) {
    FlushSubnormals flush;
    team.for_each(batch_ * groups_ * parts_, [&](Index task) {
      part_ = task % parts_, group_ = task / parts_ % groups_, row_ = task / parts_ / groups_;
      const Range mine = cut(sharing_, part_, parts_);
      first_head_ = group_ * sharing_ + mine.begin, own_heads_ = mine.end - mine.begin;
      walk_forward();
      walk_back();
    });
  }

 private:
  SsdBackward(Arguments& a, const Tensor* own)
      : SsdArguments(a),
        initial_(own[0]),
        seq_idx_(own[1]),
        d_y_(own[2]),
        d_final_(own[3]),
        d_dt_(own[4]),
        d_b_(own[5]),
        d_c_(own[6]),
        d_a_and_d_(own[7]),
        d_initial_(own[8]),
        entering_(own[9]),
        length_(x_.size[1]),
        parts_(d_b_.size[0]),
        most_heads_(ceil_div(sharing_, parts_)),
        xs_(take_matrix(a.local, kChunk, most_heads_ * padded(width_))),
        d_ys_(take_matrix(a.local, kChunk, most_heads_ * padded(width_))),
        dts_(take_matrix(a.local, kChunk, most_heads_)),
        d_states_(take_matrix(a.local, most_heads_ * padded(size_), width_)),
        staged_(take_matrix(a.local, width_, size_)),
        d_inputs_(take_matrix(a.local, kChunk, width_)),
        turned_(take_matrix(a.local, width_, kChunk)),
        factors_(a.local.take(size_)),
        totals_(a.local.take<double>(2 * most_heads_)) {
    for (Matrix* m : {&bs_, &cs_}) *m = take_matrix(a.local, kChunk, size_);
    for (Matrix* m : {&bs_turned_, &cs_turned_, &d_bs_turned_, &d_cs_turned_, &own_d_cs_}) {
      *m = take_matrix(a.local, size_, kChunk);
    }
    for (Matrix* m : {&scores_, &d_scores_, &weights_, &products_}) {
      *m = take_matrix(a.local, kChunk, kChunk);
    }
    require(parts_ <= sharing_, "more parts than heads");
    require(d_a_and_d_.width() == 2, "no pair for each head");
    require(entering_.size[2] == ceil_div(length_, kChunk) && entering_.width() >= padded(width_) &&
                entering_.size[3] >= padded(size_),
            "no room for each chunk's state");
  }

  Matrix entering(Index i, Index first) const {
    return {entering_.at(row_, first_head_ + i, first / kChunk).as<float>(), entering_.stride[3]};
  }
  Matrix d_state(Index i) const { return d_states_.from(i * padded(size_)); }
  Matrix of_head(Matrix all, Index i) const { return all.from(0, i * padded(width_)); }

  static void scale(float* row, Index count, float factor) {
    map(row, count, [=](Vec x) { return x * factor; }, row);
  }

  // Rows past the end of the sequence are zeros, so that every chunk is whole.
  void read_group(const Tensor& from, Index first, Matrix to) const {
    for (Index t = 0; t < count_; ++t) read(from.at(row_, first + t, group_), size_, to[t]);
    std::fill(to[count_], to[kChunk], 0.0f);
  }

  void read_heads(const Tensor& from, Index first, Matrix to) const {
    for (Index t = 0; t < count_; ++t) {
      for (Index i = 0; i < own_heads_; ++i) {
        if (t + 2 < count_) prefetch(from.at(row_, first + t + 2, first_head_ + i), width_);
        read(from.at(row_, first + t, first_head_ + i), width_, of_head(to, i)[t]);
      }
    }
    std::fill(to[count_], to[kChunk], 0.0f);
  }

  void read_inputs(Index first) {
    count_ = std::min(kChunk, length_ - first);
    read_group(b_, first, bs_);
    read_heads(x_, first, xs_);
    for (Index t = 0; t < count_; ++t) {
      read(dt_.at(row_, first + t).from(first_head_), own_heads_, dts_[t]);
    }
  }

  // Sets the steps and decays of a head's chunk, and their products to either end of it.
  void find_decays(const Head& own, Index i, Index first) {
    float kept = 1, reach = 1;
    for (Index t = 0; t < kChunk; ++t) {
      const bool inside = t < count_;
      steps_[t] = inside && is_real(mask_, row_, first + t) ? step_size(dts_[t][i], own) : 0;
      const bool opens = inside && opens_document(seq_idx_, row_, first + t);
      decays_[t] = opens ? 0 : std::exp(steps_[t] * own.a);
      kept_[t] = kept *= decays_[t];
    }
    for (Index t = kChunk - 1; t >= 0; reach *= decays_[t--]) reaches_[t] = reach;
    std::fill_n(factors_, size_, kept);
  }

  void walk_forward() {
    for (Index i = 0; i < own_heads_; ++i) {
      read_state(initial_, row_, first_head_ + i, staged_, d_state(i));
    }
    for (Index first = 0; first < length_; first += kChunk) {
      const bool last = first + kChunk >= length_;
      if (!last) read_inputs(first);
      for (Index i = 0; i < own_heads_; ++i) {
        const Matrix state = d_state(i), xs = of_head(xs_, i), saved = entering(i, first);
        for (Index n = 0; n < size_; ++n) map(saved[n], width_, [](Vec x) { return x; }, state[n]);
        if (last) continue;
        find_decays(head(first_head_ + i), i, first);
        for (Index t = 0; t < kChunk; ++t) scale(xs[t], width_, reaches_[t] * steps_[t]);
        multiply(Left::transposed(bs_), xs, size_, width_, kChunk, state, {Keep::kByRow, factors_});
      }
    }
  }

  void walk_back() {
    std::fill_n(totals_, 2 * own_heads_, 0.0);
    for (Index i = 0; i < own_heads_; ++i) {
      read_state(d_final_, row_, first_head_ + i, staged_, d_state(i));
    }
    for (Index first = (length_ - 1) / kChunk * kChunk; first >= 0; first -= kChunk) {
      read_inputs(first);
      read_group(c_, first, cs_);
      read_heads(d_y_, first, d_ys_);
      transpose(bs_, kChunk, size_, bs_turned_);
      transpose(cs_, kChunk, size_, cs_turned_);
      multiply(Left::plain(cs_), bs_turned_, kChunk, kChunk, size_, scores_);
      std::fill(d_scores_[0], d_scores_[kChunk], 0.0f);
      for (const Matrix& m : {d_bs_turned_, d_cs_turned_}) std::fill(m[0], m[padded(size_)], 0.0f);
      for (Index i = 0; i < own_heads_; ++i) chunk(i, first);

      // The scores are c times b, so each one's gradient needs the other.
      multiply(Left::transposed(cs_), d_scores_, size_, kChunk, count_, d_bs_turned_, {Keep::kAll});
      transpose(d_cs_turned_, size_, kChunk, cs_);
      multiply(Left::plain(d_scores_), bs_, count_, size_, count_, cs_, {Keep::kAll});
      transpose(d_bs_turned_, size_, kChunk, bs_);
      for (Index t = 0; t < count_; ++t) {
        write(d_b_.at(part_, row_, first + t, group_), size_, bs_[t]);
        write(d_c_.at(part_, row_, first + t, group_), size_, cs_[t]);
        write(d_dt_.at(row_, first + t).from(first_head_), own_heads_, dts_[t]);
        for (Index i = 0; i < own_heads_; ++i) {
          write(y_.at(row_, first + t, first_head_ + i), width_, of_head(xs_, i)[t]);
        }
      }
    }
    for (Index i = 0; i < own_heads_; ++i) {
      if (d_initial_) write_state(d_initial_, row_, first_head_ + i, staged_, d_state(i));
      std::copy_n(totals_ + 2 * i, 2, d_a_and_d_.at(row_, first_head_ + i).as<float>());
    }
  }

  // Leaves the gradients of x and dt in their places, and moves the state's gradient back.
  void chunk(Index i, Index first) {
    const Head own = head(first_head_ + i);
    const Matrix xs = of_head(xs_, i), d_ys = of_head(d_ys_, i);
    find_decays(own, i, first);
    transpose(xs, kChunk, width_, turned_);
    for (Index t = 0; t < kChunk; t += kTileRows) {
      multiply(Left::plain(d_ys.from(t)), turned_, kTileRows, t + kTileRows, width_,
               products_.from(t));
    }
    for (Index t = 0; t < count_; ++t) totals_[2 * i + 1] += products_[t][t];
    float d_logs[kChunk];  // of the decays' logarithms
    within_chunk(d_logs);

    // A token's input, step * x, reaches the state that leaves, and the outputs from its own on.
    multiply(Left::plain(bs_), d_state(i), count_, width_, size_, d_inputs_);
    float shares[kChunk], earlier = 0;
    for (Index t = 0; t < kChunk; ++t) shares[t] = reaches_[t] * steps_[t];
    for (Index t = 0; t < count_; ++t) {
      d_logs[t] += earlier;
      earlier += shares[t] * dot(d_inputs_[t], xs[t], width_);
    }
    for (Index t = 0; t < count_; t += kTileRows) {
      multiply(Left::transposed(weights_.from(t, t)), d_ys.from(t),
               std::min<Index>(kTileRows, count_ - t), width_, count_ - t, d_inputs_.from(t),
               {Keep::kByRow, reaches_ + t});
    }
    for (Index p = 0; p < width_; ++p)
      map(turned_[p], kChunk, std::multiplies<>(), turned_[p], shares);
    multiply(Left::plain(d_state(i)), turned_, size_, kChunk, width_, d_bs_turned_, {Keep::kAll});

    float d_steps[kChunk];
    for (Index t = 0; t < count_; ++t) {
      d_steps[t] = dot(d_inputs_[t], xs[t], width_);
      const auto d_x = [step = steps_[t], d = own.d](Vec u, Vec d_y) { return u * step + d_y * d; };
      map(xs[t], width_, d_x, d_inputs_[t], d_ys[t]);
      scale(d_ys[t], width_, kept_[t]);
    }
    through_entering_state(entering(i, first), d_state(i), d_ys, d_logs);
    for (Index t = 0; t < count_; ++t) {
      totals_[2 * i] += d_logs[t] * steps_[t];
      const bool real = is_real(mask_, row_, first + t);
      dts_[t][i] = real ? (d_steps[t] + d_logs[t] * own.a) * step_slope(dts_[t][i], own) : 0;
    }
  }

  // The terms from token s to token t of one chunk. `products_` holds d_y(t) . x(s).
  void within_chunk(float* d_logs) const {
    const Vec lane = lane_numbers();
    for (Index s = 0; s < kChunk; s += kLanes) {
      const Vec steps = load(steps_ + s);
      Vec decay{};
      for (Index t = 0; t < kChunk; ++t) {
        const float now = t - s;
        decay = lane == now ? splat(1) : decay * decays_[t];
        const Vec score = load(scores_[t] + s);
        const Vec d_score = lane <= now ? decay * steps * load(products_[t] + s) : Vec{};
        store(weights_[t] + s, lane <= now ? decay * score : Vec{});
        store(d_scores_[t] + s, load(d_scores_[t] + s) + d_score);
        store(products_[t] + s, d_score * score);
      }
    }
    Vec later[kChunk / kLanes] = {};
    for (Index t = kChunk - 1; t >= 0; --t) {
      Vec crossing{};
      each<kChunk / kLanes>([&](int v) {
        later[v] += load(products_[t] + v * kLanes);
        crossing += lane < static_cast<float>(t - v * kLanes) ? later[v] : Vec{};
      });
      d_logs[t] = lane_sum(crossing);
    }
  }

  // `d_ys` are already scaled by what is kept of the entering state.
  void through_entering_state(Matrix state, Matrix d_state, Matrix d_ys, float* d_logs) const {
    transpose(d_ys, kChunk, width_, turned_);
    multiply(Left::plain(state), turned_, size_, kChunk, width_, own_d_cs_);
    Vec by_token[kChunk / kLanes] = {}, passed{};
    for (Index n = 0; n < size_; ++n) {
      each<kChunk / kLanes>([&](int v) {
        const Vec d_c = load(own_d_cs_[n] + v * kLanes);
        by_token[v] = madd(d_c, load(cs_turned_[n] + v * kLanes), by_token[v]);
        store(d_cs_turned_[n] + v * kLanes, load(d_cs_turned_[n] + v * kLanes) + d_c);
      });
      Vec row{};
      for (Index p = 0; p < width_; p += kLanes)
        row = madd(load(state[n] + p), load(d_state[n] + p), row);
      passed += row;
    }
    float later = lane_sum(passed) * kept_[kChunk - 1];
    for (Index t = count_ - 1; t >= 0; --t) d_logs[t] += later += by_token[t / kLanes][t % kLanes];
    multiply(Left::transposed(cs_), d_ys, size_, width_, count_, d_state, {Keep::kByRow, factors_});
  }

  const Tensor &initial_, &seq_idx_, &d_y_, &d_final_;
  const Tensor &d_dt_, &d_b_, &d_c_, &d_a_and_d_, &d_initial_, &entering_;
  const Index length_, parts_, most_heads_;
  const Matrix xs_, d_ys_, dts_, d_states_, staged_, d_inputs_, turned_;
  Matrix bs_, cs_;                                                       // [L, N]
  Matrix bs_turned_, cs_turned_, d_bs_turned_, d_cs_turned_, own_d_cs_;  // [N, L]
  Matrix scores_, d_scores_, weights_, products_;                        // [t, s]
  float* const factors_;  // N times what a whole chunk keeps of a state
  double* const totals_;  // for each head, the gradients of a and d
  Index row_, group_, part_, first_head_, own_heads_, count_ /* tokens in the chunk */;
  float steps_[kChunk], decays_[kChunk], kept_[kChunk] /* up to t */,
      reaches_[kChunk] /* after t */;
};

const bool kSsdBackward =
    define_kernel<SsdBackward>("ssd_scan_backward",
                               {{"d_x", "BSHP", kFloats | kWritten},
                                {"x", "BSHP", kFloats},
                                {"dt", "BSH", kFloats},
                                {"a", "H", kFloats},
                                {"b", "BSGN", kFloats},
                                {"c", "BSGN", kFloats},
                                {"d", "H", kFloats | kOptional},
                                {"dt_bias", "H", kFloats | kOptional},
                                {"mask", "BS", kBools | kOptional},
                                {"initial_state", "BHPN", kFloats | kOptional},
                                {"seq_idx", "BS", kIntegers | kOptional},
                                {"d_y", "BSHP", kFloats},
                                {"d_final", "BHPN", kFloats | kOptional},
                                {"d_dt", "BSH", kFloats | kWritten},
                                {"d_b", "QBSGN", kFloats | kWritten},
                                {"d_c", "QBSGN", kFloats | kWritten},
                                {"d_a_and_d", "BH2", kOnlyFloat32 | kWritten | kDense},
                                {"d_initial", "BHPN", kFloats | kWritten | kOptional},
                                {"entering", "BHKMW", kOnlyFloat32 | kWritten | kDense}},
                               3);

}  // namespace
}  // namespace boostr
