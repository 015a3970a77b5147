// The gradients of the gated delta rule, from its inputs alone. The terms are those of
// delta_chunk.h, and d_x is the gradient of x.
//
// A first walk notes the state that enters each segment of 256 tokens. Then, from the last segment
// to the first, its chunks are computed again and the state's gradient goes back through them.
//
// A decay's gradient sums just the terms that hold it as a factor. The usual differences of running
// sums would leave only rounding under strong decay.
#include "kernels/delta_chunk.h"

namespace boostr {
namespace {

class DeltaBackward : DeltaWalk {
 public:
  explicit DeltaBackward(Arguments& a) : DeltaBackward(a, a.tensors + kCommonTensors + 2) {}

  Index cycles() const { return 12 * state_cycles(); }

  void run(Team& team) {
    FlushSubnormals flush;
    team.for_each(batch_ * heads_, [&](Index task) {
      select(task);
      note_segments();
      read_state(d_final_, d_state_);
      d_a_log_ = d_dt_bias_ = 0;
      for (Index segment = segments_ - 1; segment >= 0; --segment) go_back(segment);
      if (d_initial_) write_state(d_initial_, d_state_);
      const float sums[kLanes] = {static_cast<float>(d_a_log_), static_cast<float>(d_dt_bias_)};
      write(d_head_.at(row_, head_), 2, sums);
    });
  }

 private:
  static constexpr Index kChunks = 16, kSegment = kChunks * L;

  DeltaBackward(Arguments& a, const Tensor* own)
      : DeltaWalk(a),
        d_final_(own[0]),
        d_q_(own[1]),
        d_k_(own[2]),
        d_v_(own[3]),
        d_a_(own[4]),
        d_b_(own[5]),
        d_head_(own[6]),
        d_initial_(own[7]),
        segments_(ceil_div(length_, kSegment)),
        d_state_(take_matrix(a.local, key_width_, value_width_)),
        d_reads_(take_matrix(a.local, 2 * L, value_width_)),
        d_units_(take_matrix(a.local, 2 * L, key_width_)),
        d_writes_(take_matrix(a.local, L, key_width_)),
        d_weights_(take_matrix(a.local, 2 * L, L)),
        d_products_(take_matrix(a.local, 2 * L, 2 * L)),
        right_(take_matrix(a.local, value_width_, 2 * L)),
        turned_(take_matrix(a.local, std::max(key_width_, L), 2 * L)) {
    require(d_head_.width() == 2, "no column for each of a_log and dt_bias");
    const Index rows = capped_product(segments_ + kChunks - 1, state_rows_);
    require(capped_product(rows, value_width_) < Index{1} << 44, "too much working memory");
    states_ = take_matrix(a.local, rows, value_width_);
    for (DeltaChunk& chunk : chunks_) chunk = DeltaChunk(a.local, key_width_, value_width_);
  }

  Matrix entering_segment(Index segment) const { return states_.from(segment * state_rows_); }

  Matrix entering_chunk(Index segment, Index c) const {
    return states_.from((c ? segments_ + c - 1 : segment) * state_rows_);
  }

  void recompute(DeltaChunk& chunk, Index first, Matrix state, bool queries) const {
    read_chunk(chunk, first, queries);
    multiply(Left::plain(chunk.units), state, L, value_width_, key_width_, reads_);
    solve(chunk);
  }

  void note_segments() {
    read_state(initial_, entering_segment(0));
    for (Index first = 0; first < (segments_ - 1) * kSegment; first += L) {
      const Matrix leaving = entering_segment(first / kSegment + 1);
      const Matrix entering = first % kSegment ? leaving : entering_segment(first / kSegment);
      recompute(chunks_[0], first, entering, false);
      advance(chunks_[0], entering, leaving, [&](Index t) { fetch_inputs(first + L + t); });
    }
  }

  void go_back(Index segment) {
    const Index first = segment * kSegment;
    const Index count = std::min(kChunks, ceil_div(length_ - first, L));
    for (Index c = 0; c < count; ++c) {
      const Matrix entering = entering_chunk(segment, c);
      recompute(chunks_[c], first + c * L, entering, true);
      if (c + 1 == count) break;
      const auto fetch = [&](Index t) { fetch_inputs(first + (c + 1) * L + t); };
      advance(chunks_[c], entering, entering_chunk(segment, c + 1), fetch);
    }
    for (Index c = count - 1; c >= 0; --c) {
      const DeltaChunk& chunk = chunks_[c];
      value_gradients(chunk, first + c * L);
      unit_gradients(chunk, entering_chunk(segment, c));
      write_gradients(chunk, first + c * L);
      for (Index r = 0; r < 2 * L; ++r) scale(d_reads_[r], d_reads_[r], chunk.kept[r % L]);
      const auto fetch = [&](Index t) { fetch_gradients(first + (c - 1) * L + t); };
      decay_and_add(d_state_, d_state_, chunk, d_reads_, 2 * L, fetch);
    }
  }

  void fetch_gradients(Index s) const {
    if (s < 0) return;
    for (const Tensor* tensor : {&y_, &d_q_, &d_k_, &d_v_}) {
      prefetch(tensor->at(row_, s, head_), tensor->width());
    }
  }

  // Solves the chunk's triangular system in reverse. It writes d_v, which is d_error, and fills
  // d_reads_ and d_betas_.
  void value_gradients(const DeltaChunk& chunk, Index first) {
    const Matrix d_ys = d_reads_.from(L);
    for (Index t = 0; t < L; ++t) {
      if (holds_token(first + t)) {
        read(y_.at(row_, first + t, head_), value_width_, d_ys[t]);
      } else {
        std::fill_n(d_ys[t], padded(value_width_), 0.0f);
      }
    }
    multiply(Left::plain(chunk.units), d_state_, L, value_width_, key_width_, reads_);
    multiply(Left::transposed(chunk.weights.from(L)), d_ys, L, value_width_, L, reads_,
             {Keep::kByRow, chunk.left[L - 1]});
    for (Index t = L - 1; t >= 0; --t) {
      float *d_error = reads_[t], *d_read = d_reads_[t];
      const float* error = chunk.errors[t];
      const Vec beta = splat(chunk.gates[t].beta);
      Vec d_beta{};
      weigh_rows(
          chunk.weights[0] + t, chunk.weights.pitch, reads_, {t + 1, L}, value_width_,
          [=](Index i) { return load(d_error + i); },
          [=, &d_beta](Vec d_change, Index i) {
            d_beta = madd(d_change, load(error + i), d_beta);
            store(d_error + i, d_change * beta), store(d_read + i, -d_change * beta);
          });
      d_betas_[t] = lane_sum(d_beta);
      if (first + t < length_) write(d_v_.at(row_, first + t, head_), value_width_, d_error);
    }
  }

  // to [count, rows] = right_.T @ matrix.T. The product is taken transposed, since turning its few
  // columns costs less than turning a state.
  void times_transposed(Matrix matrix, Index rows, Index count, Matrix to) const {
    multiply(Left::plain(matrix), right_, rows, count, value_width_, turned_);
    transpose(turned_, rows, count, to);
  }

  // Fills d_units_ and d_log_decays_.
  void unit_gradients(const DeltaChunk& chunk, Matrix state) {
    transpose(d_reads_, 2 * L, value_width_, right_);
    times_transposed(state, state_rows_, 2 * L, d_units_);
    times_transposed(chunk.changes, L, 2 * L, d_weights_);
    transpose(chunk.changes, L, value_width_, right_);
    times_transposed(d_state_, state_rows_, L, d_writes_);
    decay_gradients(chunk, state);

    for (Index t = 0; t < L; ++t) {
      const Vec kept = splat(chunk.kept[t]), left = splat(chunk.left[L - 1][t]);
      map(
          d_units_[t], key_width_, [=](Vec read, Vec write) { return read * kept + write * left; },
          d_units_[t], d_writes_[t]);
      // Each product has two units as its factors, so this matrix is symmetric.
      for (Index s = 0; s <= t; ++s) {
        const float share = chunk.left[t][s];
        d_products_[s][L + t] = d_products_[L + t][s] = share * d_weights_[L + t][s];
        d_products_[s][t] = d_products_[t][s] = s < t ? share * d_weights_[t][s] : 0;
        if (s < t) d_products_[t][L + s] = d_products_[L + s][t] = 0;
      }
    }
    multiply(Left::plain(d_products_), chunk.units, L, key_width_, 2 * L, d_units_, {Keep::kAll});
    multiply(Left::plain(d_products_.from(L)), chunk.units, L, key_width_, L, d_units_.from(L),
             {Keep::kByRow, chunk.kept});
  }

  // Token r's decay is a factor of kept[t] for r <= t, and of left[t][s] for s < r <= t.
  void decay_gradients(const DeltaChunk& chunk, Matrix state) {
    Vec overlap[4] = {};
    for (Index n = 0; n < state_rows_; n += 4) {
      for (Index i = 0; i < value_width_; i += kLanes) {
        each<4>([&](int r) {
          overlap[r] = madd(load(state[n + r] + i), load(d_state_[n + r] + i), overlap[r]);
        });
      }
    }
    // First the terms of the state that leaves the chunk, and then those of each token.
    float sum = chunk.kept[L - 1] * lane_sum(overlap[0] + overlap[1] + overlap[2] + overlap[3]);
    for (Index r = 0; r < L; ++r) {
      d_log_decays_[r] = sum;
      sum += chunk.left[L - 1][r] * dot(chunk.units[r], d_writes_[r], key_width_);
    }
    for (Index t = 0; t < L; ++t) {
      sum = chunk.kept[t] * (dot(chunk.units[t], d_units_[t], key_width_) +
                             dot(chunk.units[L + t], d_units_[L + t], key_width_));
      for (Index r = 0; r <= t; ++r) {
        d_log_decays_[r] += sum;
        sum +=
            chunk.weights[L + t][r] * d_weights_[L + t][r] - chunk.weights[t][r] * d_weights_[t][r];
      }
    }
  }

  // Takes the gradients back through the normalisation and the gates.
  void write_gradients(const DeltaChunk& chunk, Index first) {
    const Index count = std::min(L, length_ - first);
    float d_as[L] = {}, d_bs[L] = {};
    for (Index t = 0; t < count; ++t) {
      write_unit(d_k_.at(row_, first + t, head_), chunk, t, 1);
      write_unit(d_q_.at(row_, first + t, head_), chunk, L + t, query_length_);
      const DeltaGates& token = chunk.gates[t];
      d_bs[t] = d_betas_[t] * token.b_slope;
      if (token.decay == 0) continue;  // its slopes may be infinite
      d_dt_bias_ += d_as[t] = d_log_decays_[t] * token.a_slope;
      d_a_log_ += d_log_decays_[t] * token.a_log_slope;
    }
    write(along(d_a_, first), count, d_as);
    write(along(d_b_, first), count, d_bs);
  }

  void write_unit(Row to, const DeltaChunk& chunk, Index r, float length) const {
    const float radial = dot(chunk.units[r], d_units_[r], key_width_) / (length * length);
    const float factor = chunk.factors[r];
    map(
        d_units_[r], key_width_, [=](Vec d, Vec unit) { return (d - unit * radial) * factor; },
        d_units_[r], chunk.units[r]);
    write(to, key_width_, d_units_[r]);
  }

  const Tensor &d_final_, &d_q_, &d_k_, &d_v_, &d_a_, &d_b_, &d_head_, &d_initial_;
  const Index segments_;
  const Matrix d_state_;     // [K, V]: of the state that leaves the chunk
  const Matrix d_reads_;     // [2L, V]: of what the units read from the state, so -d_v and d_y
  const Matrix d_units_;     // [2L, K]
  const Matrix d_writes_;    // [L, K]: of left * k, which writes to the state
  const Matrix d_weights_;   // [2L, L]: of left * products
  const Matrix d_products_;  // [2L, 2L]
  const Matrix right_, turned_;
  Matrix states_;  // one for each segment, then one for each later chunk of the current segment
  DeltaChunk chunks_[kChunks];
  float d_betas_[L], d_log_decays_[L];
  double d_a_log_ = 0, d_dt_bias_ = 0;
};

// d_q and d_k have a row for each value head, which the caller sums.
const bool kDeltaBackward =
    define_kernel<DeltaBackward>("gated_delta_rule_backward",
                                 {{"d_y", "BSHV", kFloats},
                                  {"q", "BSGK", kFloats},
                                  {"k", "BSGK", kFloats},
                                  {"v", "BSHV", kFloats},
                                  {"a", "BSH", kFloats},
                                  {"b", "BSH", kFloats},
                                  {"a_log", "H", kFloats},
                                  {"dt_bias", "H", kFloats},
                                  {"mask", "BS", kBools | kOptional},
                                  {"initial_state", "BHKV", kFloats | kOptional},
                                  {"seq_idx", "BS", kIntegers | kOptional},
                                  {"d_final", "BHKV", kFloats | kOptional},
                                  {"d_q", "BSHK", kFloats | kWritten},
                                  {"d_k", "BSHK", kFloats | kWritten},
                                  {"d_v", "BSHV", kFloats | kWritten},
                                  {"d_a", "BSH", kFloats | kWritten},
                                  {"d_b", "BSH", kFloats | kWritten},
                                  {"d_head", "BHJ", kFloats | kWritten},
                                  {"d_initial", "BHKV", kFloats | kWritten | kOptional}},
                                 1);

}  // namespace
}  // namespace boostr
