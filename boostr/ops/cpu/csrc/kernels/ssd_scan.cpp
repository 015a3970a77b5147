// The state-space scan, fused: three small matrix products for each chunk and head.
//
// Decays are running products of the tokens' own, not exponentials of differences between running
// sums. So they lose nothing under strong decay, and a document boundary is simply a decay of 0.
#include "kernels/ssd.h"
#include "simd/matmul.h"

namespace boostr {
namespace {

class SsdScan : SsdArguments {
 public:
  explicit SsdScan(Arguments& a)
      : SsdArguments(a),
        final_(a.tensors[kCommonTensors]),
        initial_(a.tensors[kCommonTensors + 1]),
        seq_idx_(a.tensors[kCommonTensors + 2]),
        length_(x_.size[1]),
        bs_(take_matrix(a.local, kChunk, size_)),
        cs_(take_matrix(a.local, kChunk, size_)),
        bs_transposed_(take_matrix(a.local, size_, kChunk)),
        scores_(take_matrix(a.local, kChunk, kChunk)),
        weights_(take_matrix(a.local, kChunk, kChunk)),
        xs_(take_matrix(a.local, kChunk, kMaxHeads * padded(width_))),
        ys_(take_matrix(a.local, kChunk, kMaxHeads * padded(width_))),
        dts_(take_matrix(a.local, kChunk, kMaxHeads)),
        staged_(take_matrix(a.local, width_, size_)),
        states_(take_matrix(a.local, kMaxHeads * padded(size_), width_)),
        kept_(a.local.take(std::max(kChunk, size_))) {}

  Index cycles() const { return capped_product(batch_ * heads_ * width_ * size_ / 8, length_ + 4); }

  void run(Team& team) {
    FlushSubnormals flush;
    const Index sequences = batch_ * groups_;
    const Index tasks = round_up(sequences * ceil_div(sharing_, kMaxHeads), team.size);
    const Index parts = std::min(ceil_div(tasks, sequences), sharing_);
    team.for_each(sequences * parts, [&](Index task) {
      const Index g = task / parts % groups_;
      const Range part = cut(sharing_, task % parts, parts);
      scan(task / parts / groups_, g, g * sharing_ + part.begin, part.end - part.begin);
    });
  }

 private:
  static constexpr Index kMaxHeads = 6;  // share one product of c and b; their states stay in L2

  // Transposed, [N, P].
  Matrix state(Index i) const { return states_.from(i * padded(size_)); }

  void scan(Index b, Index g, Index first_head, Index heads) {
    for (Index i = 0; i < heads; ++i) read_state(initial_, b, first_head + i, staged_, state(i));
    for (Index first = 0; first < length_; first += kChunk) {
      const Index count = std::min(kChunk, length_ - first);
      for (Index t = 0; t < count; ++t) {
        read(b_.at(b, first + t, g), size_, bs_[t]);
        read(c_.at(b, first + t, g), size_, cs_[t]);
        read(dt_.at(b, first + t).from(first_head), heads, dts_[t]);
        // All the heads at once: each token's lie together, on a page of their own.
        for (Index i = 0; i < heads; ++i) {
          if (t + 2 < count) prefetch(x_.at(b, first + t + 2, first_head + i), width_);
          read(x_.at(b, first + t, first_head + i), width_, xs_[t] + i * padded(width_));
        }
      }
      std::fill(bs_[count], bs_[kChunk], 0.0f);
      transpose(bs_, count, size_, bs_transposed_);
      for (Index t = 0; t < count; t += kTileRows) {
        const Index end = std::min(t + kTileRows, count);
        multiply(Left::plain(cs_.from(t)), bs_transposed_, end - t, end, size_, scores_.from(t));
      }
      for (Index i = 0; i < heads; ++i) chunk(b, first_head + i, i, first, count);
      for (Index t = 0; t < count; ++t) {
        for (Index i = 0; i < heads; ++i) {
          if (t + 2 < count) prefetch(y_.at(b, first + t + 2, first_head + i), width_);
          write(y_.at(b, first + t, first_head + i), width_, ys_[t] + i * padded(width_));
        }
      }
    }
    for (Index i = 0; i < heads; ++i) write_state(final_, b, first_head + i, staged_, state(i));
  }

  void chunk(Index b, Index h, Index i, Index first, Index count) {
    const Head own = head(h);
    const Matrix xs = xs_.from(0, i * padded(width_)), ys = ys_.from(0, i * padded(width_));
    float steps[kChunk], decays[kChunk];
    for (Index t = 0; t < count; ++t) {
      const Index s = first + t;
      steps[t] = is_real(mask_, b, s) ? step_size(dts_[t][i], own) : 0;
      decays[t] = opens_document(seq_idx_, b, s) ? 0 : std::exp(steps[t] * own.a);
    }

    // After token t, shares[s] is how much of token s the state holds, and kept_[t] how much of
    // the entering state.
    float shares[kChunk] = {}, kept = 1;
    const Vec lane = lane_numbers();
    for (Index t = 0; t < count; ++t) {
      kept_[t] = kept *= decays[t];
      for (Index s = 0; s < kChunk; s += kLanes) {
        const float now = t - s;
        const Vec share = lane == now ? splat(steps[t]) : load(shares + s) * decays[t];
        const Vec weight = share * load(scores_[t] + s);
        store(shares + s, share);
        store(weights_[t] + s, lane < now ? weight : lane == now ? weight + own.d : Vec{});
      }
    }

    multiply(Left::plain(cs_), state(i), count, width_, size_, ys);
    for (Index t = 0; t < count; t += kTileRows) {
      const Index end = std::min(t + kTileRows, count);
      multiply(Left::plain(weights_.from(t)), xs, end - t, width_, end, ys.from(t),
               {Keep::kByRow, kept_ + t});
    }
    for (Index t = 0; t < count; ++t) {
      map(xs[t], width_, [share = shares[t]](Vec x) { return x * share; }, xs[t]);
    }
    std::fill_n(kept_, size_, kept);
    multiply(Left::transposed(bs_), xs, size_, width_, count, state(i), {Keep::kByRow, kept_});
  }

  const Tensor &final_, &initial_, &seq_idx_;
  const Index length_;
  Matrix bs_, cs_, bs_transposed_, scores_, weights_, xs_, ys_, dts_, staged_, states_;
  float* kept_;
};

const bool kSsdScan = define_kernel<SsdScan>("ssd_scan",
                                             {{"y", "BSHP", kFloats | kWritten},
                                              {"x", "BSHP", kFloats},
                                              {"dt", "BSH", kFloats},
                                              {"a", "H", kFloats},
                                              {"b", "BSGN", kFloats},
                                              {"c", "BSGN", kFloats},
                                              {"d", "H", kFloats | kOptional},
                                              {"dt_bias", "H", kFloats | kOptional},
                                              {"mask", "BS", kBools | kOptional},
                                              {"final", "BHPN", kFloats | kWritten},
                                              {"initial_state", "BHPN", kFloats | kOptional},
                                              {"seq_idx", "BS", kIntegers | kOptional}},
                                             3);

}  // namespace
}  // namespace boostr
