// The gated delta rule over a sequence. Each thread takes a head at a time through all its chunks,
// so its working memory does not depend on the length.
#include "kernels/delta_chunk.h"

namespace boostr {
namespace {

class DeltaScan : DeltaWalk {
 public:
  explicit DeltaScan(Arguments& a)
      : DeltaWalk(a),
        final_(a.tensors[kCommonTensors + 2]),
        state_(take_matrix(a.local, key_width_, value_width_)),
        chunk_(a.local, key_width_, value_width_) {}

  Index cycles() const { return 4 * state_cycles(); }

  void run(Team& team) {
    FlushSubnormals flush;
    team.for_each(batch_ * heads_, [&](Index task) {
      select(task);
      read_state(initial_, state_);
      for (Index first = 0; first < length_; first += L) {
        read_chunk(chunk_, first, true);
        multiply(Left::plain(chunk_.units), state_, 2 * L, value_width_, key_width_, reads_);
        solve(chunk_);
        write_outputs(first);
        advance(chunk_, state_, state_, [&](Index t) {
          fetch_inputs(first + L + t);
          if (first + L + t < length_) prefetch(y_.at(row_, first + L + t, head_), value_width_);
        });
      }
      write_state(final_, state_);
    });
  }

 private:
  void write_outputs(Index first) const {
    for (Index t = 0; t < std::min(L, length_ - first); ++t) {
      float* y = reads_[L + t];
      if (holds_token(first + t)) {
        weigh_rows(
            chunk_.weights[L + t], 1, chunk_.changes, {0, t + 1}, value_width_,
            [y, kept = chunk_.kept[t]](Index i) { return load(y + i) * kept; },
            [y](Vec sum, Index i) { store(y + i, sum); });
      } else {
        std::fill_n(y, padded(value_width_), 0.0f);
      }
      write(y_.at(row_, first + t, head_), value_width_, y);
    }
  }

  const Tensor& final_;
  const Matrix state_;
  DeltaChunk chunk_;
};

const bool kDeltaScan = define_kernel<DeltaScan>("gated_delta_rule",
                                                 {{"y", "BSHV", kFloats | kWritten},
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
                                                  {"final", "BHKV", kFloats | kWritten}},
                                                 1);

}  // namespace
}  // namespace boostr
