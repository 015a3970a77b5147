// The gradients of attention, for a panel of columns at a time. As in attention_tiled.cpp, a
// column is a (query, head) of one key head.
//
// A panel's softmax is made again whole. The usual shortcut, through the saved output, takes no
// fewer products and brings that output's 16-bit rounding into every gradient.
//
// Where the processor multiplies pairs of bf16, the scores, the weights' gradients and the queries'
// gradients use that. A key's or a value's gradient sums over all the queries, and stays in fp32.
#include <cmath>

#include "kernels/attention.h"
#include "simd/matmul.h"

namespace boostr {
namespace {

// Its `out` is the gradient of the output, and is only read.
class AttentionBackward : public AttentionArguments {
 public:
  explicit AttentionBackward(Arguments& a)
      : AttentionArguments(a),
        d_q_(a.tensors[kCommonTensors]),
        d_k_(a.tensors[kCommonTensors + 1]),
        d_v_(a.tensors[kCommonTensors + 2]),
        d_sinks_(a.tensors[kCommonTensors + 3]),
        qs_(take_matrix(a.local, kColumns, width_)),
        d_outs_(take_matrix(a.local, kColumns, value_width_)),
        qs_turned_(take_matrix(a.local, width_, kColumns)),
        d_outs_turned_(take_matrix(a.local, value_width_, kColumns)),
        block_(take_matrix(a.local, kBlock, std::max(width_, value_width_))),
        weights_(take_matrix(a.local, keys_, kColumns)),
        d_weights_(take_matrix(a.local, keys_, kColumns)) {
    sinks_ = a.tensors[kCommonTensors + 4];
    require(d_k_.width() >= padded(width_) && d_v_.width() >= padded(value_width_),
            "the sums have no room for whole vectors");
  }

  Index cycles() const {
    return capped_product(batch_ * q_.size[1] * queries_ * width_ / 6, keys_ + 64);
  }

  // The columns of a key head are dealt out to parts, each with sums of its own for k and v.
  void run(Team& team) {
    FlushSubnormals flush;
    const Index parts = d_k_.size[0], columns = queries_ * sharing_;
    team.for_each(batch_ * groups_ * parts, [&](Index task) {
      const Index part = task % parts, g = task / parts % groups_, b = task / parts / groups_;
      const Matrix d_k{d_k_.at(part, b, g).as<float>(), d_k_.stride[3]};
      const Matrix d_v{d_v_.at(part, b, g).as<float>(), d_v_.stride[3]};
      for (Index t = 0; t < keys_; ++t) {
        std::fill_n(d_k[t], d_k_.width(), 0.0f);
        std::fill_n(d_v[t], d_v_.width(), 0.0f);
      }
      for (Index first = part * kColumns; first < columns; first += parts * kColumns) {
        const Index count = std::min(kColumns, columns - first);
        if (q_.dtype == kBFloat16 && out_.dtype == kBFloat16) {
          panel<kHasPairProducts>(b, g, first, count, d_k, d_v, team);
        } else {
          panel<false>(b, g, first, count, d_k, d_v, team);
        }
      }
    });
  }

 private:
  static constexpr Index kColumns = 64, kBlock = 48 /* keys */;

  template <bool Pairs>
  void panel(Index b, Index g, Index first, Index count, Matrix d_k, Matrix d_v, Team& team) {
    const auto row = [&](const Tensor& tensor, Index c) {
      return tensor.at(b, g * sharing_ + (first + c) % sharing_, (first + c) / sharing_);
    };
    Softmax initial[kColumns];
    any_ = {keys_, 0}, all_ = {0, keys_};
    for (Index c = 0; c < kColumns; ++c) {
      const Index real = std::min(c, count - 1);  // spare columns repeat the last, and go unused
      if (c + 4 < count) prefetch(row(q_, c + 4), width_), prefetch(row(out_, c + 4), value_width_);
      read(row(q_, real), width_, qs_[c]);
      read(row(out_, real), value_width_, d_outs_[c]);
      const Range keys = span(b, (first + real) / sharing_, team);
      begins_[c] = keys.begin, ends_[c] = keys.end;
      widen_spans(any_, all_, keys);
      initial[c] = initial_softmax(g * sharing_ + (first + real) % sharing_);
      highest_[c] = initial[c].highest;
    }
    transpose(qs_, kColumns, width_, qs_turned_);
    transpose(d_outs_, kColumns, value_width_, d_outs_turned_);
    if (Pairs) {
      pair_rows(qs_turned_, width_, kColumns, qs_turned_);
      pair_rows(d_outs_turned_, value_width_, kColumns, d_outs_turned_);
    }
    const auto words = [](Index terms) { return Pairs ? ceil_div(terms, 2) : terms; };

    each_block<Pairs>(k_, b, g, [&](Index key, Index at, Index length) {
      multiply<Pairs>(Left::plain(block_), qs_turned_, length, kColumns, words(width_),
                      weights_.from(at));
      for (Index t = 0; t < length; ++t) scale_and_hide(key + t, weights_[at + t]);
    });
    std::fill_n(shares_, kColumns, 0.0f);
    std::fill_n(means_, kColumns, 0.0f);
    each_block<Pairs>(v_, b, g, [&](Index, Index at, Index length) {
      multiply<Pairs>(Left::plain(block_), d_outs_turned_, length, kColumns, words(value_width_),
                      d_weights_.from(at));
      for (Index t = at; t < at + length; ++t) exponentiate(weights_[t], d_weights_[t]);
    });
    for (Index c = 0; c < kColumns; ++c) {
      const float sink =
          sinks_ ? initial[c].weight * std::exp(initial[c].highest - highest_[c]) : 0;
      shares_[c] += sink;
      shares_[c] = shares_[c] == 0 ? 0 : 1 / shares_[c];
      means_[c] *= shares_[c];
      if (d_sinks_ && c < count)
        *row(d_sinks_, c).template as<float>() = -sink * shares_[c] * means_[c];
    }

    const Matrix d_qs_turned = qs_turned_;
    std::fill(d_qs_turned[0], d_qs_turned[padded(width_)], 0.0f);
    each_block<false>(k_, b, g, [&](Index key, Index at, Index length) {
      const Matrix weights = weights_.from(at), d_scores = d_weights_.from(at);
      for (Index t = 0; t < length; ++t) normalize(weights[t], d_scores[t]);
      const Keep all{Keep::kAll};
      multiply(Left::plain(weights), d_outs_, length, value_width_, count, d_v.from(key), all);
      multiply(Left::plain(d_scores), qs_, length, width_, count, d_k.from(key), all);
      if (Pairs) {
        pair_rows(block_, length, width_, block_), pair_rows(d_scores, length, kColumns, d_scores);
      }
      multiply<Pairs>(Left::transposed(block_), d_scores, width_, kColumns, words(length),
                      d_qs_turned, all);
    });
    transpose(d_qs_turned, width_, kColumns, qs_);
    for (Index c = 0; c < count; ++c) write(row(d_q_, c), width_, qs_[c]);
  }

  // Calls `action(first key, its row in weights_, count)` with those keys or values in block_,
  // as floats or as pairs of neighbouring channels.
  template <bool Pairs, class Action>
  void each_block(const Tensor& from, Index b, Index g, Action action) const {
    for (Index key = any_.begin; key < any_.end; key += kBlock) {
      const Index length = std::min(kBlock, any_.end - key);
      for (Index t = 0; t < length; ++t) {
        const Row row = from.at(b, g, key + t);
        Pairs ? Operand<BFloat16>::prepare(row, from.width(), block_[t])
              : read(row, from.width(), block_[t]);
      }
      action(key, key - any_.begin, length);
    }
  }

  // Row w of `to` gets rows 2w and 2w + 1.
  static void pair_rows(Matrix from, Index rows, Index width, Matrix to) {
    for (Index r = 0; r + 1 < rows; r += 2) {
      map(to[r / 2], width, [](Vec a, Vec b) { return as_pairs(a, b); }, from[r], from[r + 1]);
    }
    if (rows % 2)
      map(to[rows / 2], width, [](Vec a) { return as_pairs(a, Vec{}); }, from[rows - 1]);
  }

  void scale_and_hide(std::int32_t key, float* scores) {
    const bool all_see = key >= all_.begin && key < all_.end;
    const Vec scale = splat(scale_);
    for (Index c = 0; c < kColumns; c += kLanes) {
      Vec score = load(scores + c) * scale;
      if (!all_see) score = sees(begins_ + c, ends_ + c, key) ? score : splat(-kInfinity);
      store(scores + c, score);
      store(highest_ + c, at_least(load(highest_ + c), score));
    }
  }

  void exponentiate(float* scores, const float* d_weights) {
    map_exp(
        scores, kColumns, [&](Index c) { return load(scores + c) - load(highest_ + c); },
        [&](Vec power, Index c) {
          store(shares_ + c, load(shares_ + c) + power);
          store(means_ + c, madd(power, load(d_weights + c), load(means_ + c)));
          return power;
        });
  }

  // Powers become weights, and the weights' gradients those of the scores.
  void normalize(float* powers, float* gradients) const {
    const Vec scale = splat(scale_);
    for (Index c = 0; c < kColumns; c += kLanes) {
      const Vec weight = load(powers + c) * load(shares_ + c);
      store(powers + c, weight);
      store(gradients + c, weight * scale * (load(gradients + c) - load(means_ + c)));
    }
  }

  const Tensor &d_q_, &d_k_, &d_v_, &d_sinks_;
  const Matrix qs_, d_outs_, qs_turned_, d_outs_turned_, block_, weights_, d_weights_;
  Range any_, all_;  // the keys that any column sees, and that all see
  std::int32_t begins_[kColumns], ends_[kColumns];
  // Over each column: its highest score, 1 over the sum of its powers, and its mean gradient.
  alignas(64) float highest_[kColumns], shares_[kColumns], means_[kColumns];
};

const bool kAttentionBackward = define_kernel<AttentionBackward>(
    "attention_backward",
    AttentionArguments::parameters(0, {{"d_q", "BHSD", kFloats | kWritten},
                                       {"d_k", "PBGTE", kOnlyFloat32 | kWritten | kDense},
                                       {"d_v", "PBGTF", kOnlyFloat32 | kWritten | kDense},
                                       {"d_sinks", "BHS", kOnlyFloat32 | kWritten | kOptional},
                                       {"sinks", "H", kFloats | kOptional}}),
    1);

}  // namespace
}  // namespace boostr
