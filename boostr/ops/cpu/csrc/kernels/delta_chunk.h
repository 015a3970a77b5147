// The gated delta rule over a chunk of L tokens of one head, for the scan and its backward pass.
//
// With S the state that enters the chunk, token t adds outer(k[t], change[t]) to the state:
//
//   error[t] = v[t] - kept[t] * k[t] @ S - sum over s < t of left[t][s] * (k[t] . k[s]) * change[s]
//   change[t] = beta[t] * error[t]
//   y[t] = kept[t] * q[t] @ S + sum over s <= t of left[t][s] * (q[t] . k[s]) * change[s]
//
// kept[t] is the product of the decays up to t, and left[t][s] of those after s. Being products,
// they lose nothing under strong decay, and a document boundary is simply a decay of 0. The changes
// are found one by one, which is as stable as the recurrence even when keys repeat.
#pragma once

#include "kernels/delta.h"
#include "simd/matmul.h"

namespace boostr {

// A token costs 3 * K * V multiplications with the state, and about 3 * L * K within its chunk. So
// chunks are as short as the widest vector.
constexpr Index kDeltaChunk = 16;

// Calls `finish(start(i) + sum over s in `rows` of weights[s * step] * from[s][i], i)` for the
// vectors of a padded scratch row.
template <class Start, class Finish>
BOOSTR_INLINE void weigh_rows(const float* weights, Index step, Matrix from, Range rows,
                              Index width, Start start, Finish finish) {
  Index i = 0;
  const auto blocks = [&](auto vectors) __attribute__((always_inline)) {
    constexpr int kVectors = vectors();
    for (; i + (kVectors - 1) * kLanes < width; i += kVectors * kLanes) {
      Vec sums[kVectors];
      each<kVectors>([&](int v) { sums[v] = start(i + v * kLanes); });
      for (Index s = rows.begin; s < rows.end; ++s) {
        const Vec weight = splat(weights[s * step]);
        const float* row = from[s] + i;
        each<kVectors>([&](int v) { sums[v] = madd(weight, load(row + v * kLanes), sums[v]); });
      }
      each<kVectors>([&](int v) { finish(sums[v], i + v * kLanes); });
    }
  };
  blocks(std::integral_constant<int, 8>());
  blocks(std::integral_constant<int, 4>());
  blocks(std::integral_constant<int, 1>());
}

// A pad, or a place past the end, holds zeros. Matrices of 2L rows have the keys' rows first, and
// then the queries'.
struct DeltaChunk {
  static constexpr Index L = kDeltaChunk;

  DeltaChunk() = default;
  DeltaChunk(Scratch& scratch, Index key_width, Index value_width)
      : units(take_matrix(scratch, 2 * L, key_width)),
        products(take_matrix(scratch, 2 * L, L)),
        weights(take_matrix(scratch, 2 * L, L)),
        left(take_matrix(scratch, L, L)),
        errors(take_matrix(scratch, L, value_width)),
        changes(take_matrix(scratch, L, value_width)) {}

  Matrix units;            // [2L, K]: k and q, normalised
  Matrix products;         // [2L, L]: units @ k.T
  Matrix weights;          // [2L, L]: products * left, negated for the keys
  Matrix left;             // [L, L]: zero above the diagonal
  Matrix errors, changes;  // [L, V]
  float kept[L];
  float factors[2 * L];  // that normalised the units
  DeltaGates gates[L];
};

// Takes one head's state through its chunks. States are [padded(K), padded(V)], with zero edges.
class DeltaWalk : protected DeltaArguments {
 protected:
  static constexpr Index L = kDeltaChunk;

  // After the common tensors come initial_state and seq_idx.
  explicit DeltaWalk(Arguments& a)
      : DeltaArguments(a),
        initial_(a.tensors[kCommonTensors]),
        seq_idx_(a.tensors[kCommonTensors + 1]),
        length_(v_.size[1]),
        state_rows_(padded(key_width_)),
        reads_(take_matrix(a.local, 2 * L, value_width_)),
        keys_transposed_(take_matrix(a.local, key_width_, L)) {}

  Index state_cycles() const {
    return capped_product(batch_ * heads_ * value_width_ * (length_ + L), key_width_) / 16;
  }

  void select(Index task) {
    row_ = task / heads_, head_ = task % heads_, key_head_ = head_ / sharing_;
    own_ = head(head_);
  }

  // An absent tensor gives zeros.
  void read_state(const Tensor& from, Matrix to) const {
    const Index given = from ? key_width_ : 0;
    for (Index n = 0; n < given; ++n) read(from.at(row_, head_, n), value_width_, to[n]);
    std::fill(to[given], to[state_rows_], 0.0f);
  }

  void write_state(const Tensor& to, Matrix from) const {
    for (Index n = 0; n < key_width_; ++n) write(to.at(row_, head_, n), value_width_, from[n]);
  }

  bool holds_token(Index s) const { return s < length_ && is_real(mask_, row_, s); }

  void fetch_inputs(Index s) const {
    if (s >= length_) return;
    prefetch(q_.at(row_, s, key_head_), key_width_);
    prefetch(k_.at(row_, s, key_head_), key_width_);
    prefetch(v_.at(row_, s, head_), value_width_);
    prefetch(a_.at(row_, s).from(head_), 1);
    prefetch(b_.at(row_, s).from(head_), 1);
  }

  // This head's values along the sequence, in a tensor [B, S, H].
  Row along(const Tensor& tensor, Index first) const {
    return {tensor.at(row_, first).from(head_).data, tensor.dtype, tensor.stride[1]};
  }

  // Fills all of `chunk` but the changes, with v in place of the errors. Without `queries`, their
  // rows are left out.
  void read_chunk(DeltaChunk& chunk, Index first, bool queries) const {
    float as[L], bs[L];
    read(along(a_, first), std::min(L, length_ - first), as);
    read(along(b_, first), std::min(L, length_ - first), bs);
    for (Index t = 0, s = first; t < L; ++t, ++s) {
      if (holds_token(s)) {
        read(v_.at(row_, s, head_), value_width_, chunk.errors[t]);
        chunk.factors[t] = read_scaled(k_.at(row_, s, key_head_), 1, chunk.units[t]);
        if (queries) {
          const Row q = q_.at(row_, s, key_head_);
          chunk.factors[L + t] = read_scaled(q, query_length_, chunk.units[L + t]);
        }
        chunk.gates[t] = gates(as[t], bs[t], own_);
        if (follows_boundary(s)) chunk.gates[t].decay = 0;
      } else {
        std::fill_n(chunk.errors[t], padded(value_width_), 0.0f);
        for (Index r : {t, L + t}) std::fill_n(chunk.units[r], state_rows_, 0.0f);
        chunk.factors[t] = chunk.factors[L + t] = 0;
        chunk.gates[t] = {};
      }
    }
    transpose(chunk.units, L, key_width_, keys_transposed_);
    multiply(Left::plain(chunk.units), keys_transposed_, queries ? 2 * L : L, L, key_width_,
             chunk.products);

    float kept = 1;
    for (Index t = 0; t < L; ++t) chunk.kept[t] = kept *= chunk.gates[t].decay;
    for (Index s = 0; s < L; s += kLanes) {
      const Vec lane = lane_numbers() + static_cast<float>(s);
      Vec left{};
      for (Index t = 0; t < L; ++t) {
        left = lane == static_cast<float>(t) ? splat(1) : left * chunk.gates[t].decay;
        store(chunk.left[t] + s, left);
        store(chunk.weights[t] + s, -left * load(chunk.products[t] + s));
        if (queries) store(chunk.weights[L + t] + s, left * load(chunk.products[L + t] + s));
      }
    }
  }

  // Finds the errors and changes, from k @ S in reads_.
  void solve(DeltaChunk& chunk) const {
    for (Index t = 0; t < L; ++t) {
      float *error = chunk.errors[t], *change = chunk.changes[t];
      const float* held = reads_[t];
      const Vec kept = splat(-chunk.kept[t]), beta = splat(chunk.gates[t].beta);
      weigh_rows(
          chunk.weights[t], 1, chunk.changes, {0, t}, value_width_,
          [=](Index i) { return madd(kept, load(held + i), load(error + i)); },
          [=](Vec sum, Index i) { store(error + i, sum), store(change + i, sum * beta); });
    }
  }

  // Gives the state that leaves the chunk, which may replace the one that enters. It uses reads_.
  template <class Fetch>
  void advance(const DeltaChunk& chunk, Matrix entering, Matrix leaving, Fetch fetch) const {
    for (Index t = 0; t < L; ++t) scale(reads_[t], chunk.changes[t], chunk.left[L - 1][t]);
    decay_and_add(leaving, entering, chunk, reads_, L, fetch);
  }

  // to = kept * from + units.T @ rows, over the first `count` units. A head's tokens lie pages
  // apart, so between tiles `fetch(t)` asks for each token of a later chunk in turn.
  template <class Fetch>
  void decay_and_add(Matrix to, Matrix from, const DeltaChunk& chunk, Matrix rows, Index count,
                     Fetch fetch) const {
    float kept[kTileRows];
    std::fill_n(kept, kTileRows, chunk.kept[L - 1]);
    for (Index n = 0, t = 0; n < state_rows_; n += kTileRows) {
      for (; t < L && t * state_rows_ < (n + kTileRows) * L; ++t) fetch(t);
      multiply(Left::transposed(chunk.units.from(0, n)), rows,
               std::min<Index>(kTileRows, state_rows_ - n), value_width_, count, to.from(n),
               {Keep::kByRow, kept, from.data - to.data});
    }
  }

  void scale(float* to, const float* from, float factor) const {
    map(to, value_width_, [=](Vec x) { return x * factor; }, from);
  }

  const Tensor &initial_, &seq_idx_;
  const Index length_, state_rows_;
  const Matrix reads_;  // [2L, V]: units @ S
  Index row_ = 0, head_ = 0, key_head_ = 0;

 private:
  // Whether a document has opened since the real token before s.
  bool follows_boundary(Index s) const {
    for (; seq_idx_ && s > 0; --s) {
      if (opens_document(seq_idx_, row_, s)) return true;
      if (is_real(mask_, row_, s - 1)) break;
    }
    return false;
  }

  const Matrix keys_transposed_;
  Head own_{};
};

}  // namespace boostr
