// The gradient of the experts' projections with respect to x. S tokens, J choices, E experts,
// K inputs, N outputs.
//
// A task is a band of one expert's inputs. It goes through the outputs in stages, and dequantises
// each stage's weights straight into the panels that `multiply` reads, so no floats reach memory.
//
// Where a token's choices share one row of x, d_x is [S, 1, K] and gets their sum. A task is then a
// band of every expert, so that no two threads add to one value and the order is fixed.
#include "kernels/byte_gradients.h"
#include "kernels/experts.h"
#include "kernels/int_weight.h"
#include "simd/float8.h"
#include "simd/matmul.h"

namespace boostr {
namespace {

constexpr Index kBandInputs = 512, kStageWords = 96;  // a panel of 24 KB at most stays in L1

// A stage's weights. A word holds one output's value or, with Pairs, those of two outputs that are
// kLanes apart, which is the pairing that needs no shuffle.
template <bool Pairs>
struct Stage {
  static constexpr Index kStep = Pairs ? 2 * kLanes : kLanes;  // outputs in kLanes words
  static constexpr Index kOutputs = kStageWords / kLanes * kStep;

  // With Pairs, each value is rounded to the nearest bf16.
  static BOOSTR_INLINE Vec words(Vec first, Vec second) {
    return Pairs ? as_pairs(first, second) : first;
  }

  // Where the word of output n and input k goes. n is in the first half of a pair.
  BOOSTR_INLINE float* place(Index n, Index k) const {
    const Index row = n - outputs.begin, column = k - inputs.begin;
    const Index word = row / kStep * kLanes + row % kLanes;
    return panels + (column / kTileColumns * kStageWords + word) * kTileColumns +
           column % kTileColumns;
  }

  // From a weight that lies by rows. `row_of(n, half)` returns the band of row n, in any float
  // type.
  template <class RowOf>
  void pack_rows(RowOf row_of) const {
    const Index width = inputs.end - inputs.begin;
    for (Index step = outputs.begin; step < outputs.end; step += kStep) {
      for (Index n = step; n < step + kLanes; ++n) {
        // Past the last output the gradient is 0, so any row will do.
        const auto* first = row_of(std::min(n, outputs.end - 1), 0);
        const auto* second = Pairs ? row_of(std::min(n + kLanes, outputs.end - 1), 1) : first;
        float* to = place(n, inputs.begin);
        Index k = 0;
        for (; k + kTileColumns <= width; k += kTileColumns, to += kStageWords * kTileColumns) {
          each<kTileVectors>([&](int v) {
            const Index at = k + v * kLanes;
            store(to + v * kLanes, words(load(first + at), load(second + at)));
          });
        }
        for (; k < width; k += kLanes, to += kLanes) {
          store(to, words(load_some(first + k, width - k), load_some(second + k, width - k)));
        }
      }
    }
  }

  Index expert;
  Range outputs, inputs;
  float* panels;
};

// Each format packs a stage, and gives the addresses of its bytes for prefetching.

// `count` runs of `bytes` bytes that start `pitch` bytes apart.
struct Runs {
  const void* first;
  Index count, bytes, pitch;
};

Runs runs_of_rows(const Tensor& stack, Index expert, Range outputs, Range inputs) {
  const Index size = size_of(stack.dtype);
  return {stack.at(expert, outputs.begin).from(inputs.begin).data, outputs.end - outputs.begin,
          (inputs.end - inputs.begin) * size, stack.stride[1] * size};
}

struct FloatPanels {
  explicit FloatPanels(Arguments& a) : weight(a.tensors[3]) {}

  template <bool Pairs>
  void pack(const Stage<Pairs>& s) const {
    with_float_type(weight.dtype, [&](auto type) {
      s.pack_rows([&](Index n, int) {
        return weight.at(s.expert, n).from(s.inputs.begin).template as<decltype(type)>();
      });
    });
  }

  Runs runs(Index expert, Range outputs, Range inputs) const {
    return runs_of_rows(weight, expert, outputs, inputs);
  }

  const Tensor& weight;
};

struct Fp8Panels {
  explicit Fp8Panels(Arguments& a)
      : q(a.tensors[3]),
        scales(a.tensors[4]),
        first_scales(band_of(scales, 0, {0, scales.size[1]})),
        blocks(first_scales, a.scalars, q.size[1], q.size[2]) {}

  template <bool Pairs>
  void pack(const Stage<Pairs>& s) const {
    const Index first = s.inputs.begin, count = s.inputs.end - first;
    float rows[2][kBandInputs];
    s.pack_rows([&](Index n, int half) {
      float* to = rows[half];
      convert_row(q.at(s.expert, n).template as<E4M3>() + first, count, to, 0);
      const Row own = scales.at(s.expert, n / blocks.height);
      for (Index block = first / blocks.width, k = 0; k < count; ++block) {
        const float scale = own.as<float>()[block * own.stride];
        const Index end = std::min((block + 1) * blocks.width - first, count);
        for (; k + kLanes <= end; k += kLanes) store(to + k, load(to + k) * scale);
        for (; k < end; ++k) to[k] *= scale;
      }
      return to;
    });
  }

  Runs runs(Index expert, Range outputs, Range inputs) const {
    return runs_of_rows(q, expert, outputs, inputs);
  }

  const Tensor &q, &scales;
  const Tensor first_scales;
  const BlockScales blocks;
};

struct IntPanels {
  explicit IntPanels(Arguments& a)
      : codes(a.tensors[3]),
        scales(a.tensors[4]),
        layout(a.scalars),
        outputs(a.tensors[1].width()),
        inputs(a.tensors[0].width()) {
    with_expert(0, [&](const IntWeight& weight) { block_size = weight.block_size; });
  }

  template <class Action>
  void with_expert(Index expert, Action action) const {
    const Range tiles{0, codes.size[1]};
    const Tensor own_codes = band_of(codes, expert, tiles), own = band_of(scales, expert, tiles);
    action(IntWeight(own_codes, own, layout, outputs, inputs));
  }

  // A vector of values runs along the outputs, so squares of them are transposed.
  template <bool Pairs>
  void pack(const Stage<Pairs>& s) const {
    alignas(64) float values[kChunk][2 * kLanes] = {};
    with_expert(s.expert, [&](const IntWeight& weight) {
      for (Index n = s.outputs.begin; n < s.outputs.end; n += s.kStep) {
        const Range own{n, std::min(n + s.kStep, outputs)};  // the gradient is 0 past them
        for (Index k = s.inputs.begin; k < s.inputs.end; k += kLanes) {
          if (k == s.inputs.begin || k % kChunk == 0) {
            weight.dequantize(own, k / kChunk, {values[0], 2 * kLanes});
          }
          Vec square[kLanes];
          each<kLanes>([&](int i) {
            const float* line = values[k % kChunk + i];
            square[i] = s.words(load(line), load(line + kLanes));
          });
          transpose(square);
          float* to = s.place(n, k);
          each<kLanes>([&](int i) { store(to + i * kTileColumns, square[i]); });
        }
      }
    });
  }

  Runs runs(Index expert, Range rows, Range columns) const {
    return {codes.at(expert, rows.begin / kTileOutputs, columns.begin / block_size).data,
            ceil_div(rows.end - rows.begin, kTileOutputs),
            ceil_div(columns.end - columns.begin, block_size) * codes.size[3] * kTileOutputs * 4,
            codes.stride[1] * 4};
  }

  const Tensor &codes, &scales;
  const double* layout;
  const Index outputs, inputs;
  Index block_size = 0;
};

// Each kind of product sets sums [rows, inputs] to some rows of d_out times a band of one expert.

template <class Panels>
class FloatProduct {
 public:
  static constexpr Index kMostRows = 192;

  FloatProduct(Arguments& a, Index most_rows)
      : d_out_(a.tensors[1]),
        weights_(a),
        panels_(a.local.take(kBandInputs * kStageWords)),
        left_(take_matrix(a.local, most_rows, kStageWords)) {}

  void operator()(Index expert, Range inputs, const Index* pairs, Index rows, Matrix sums) const {
    d_out_.dtype == kBFloat16 ? band<kHasPairProducts>(expert, inputs, pairs, rows, sums)
                              : band<false>(expert, inputs, pairs, rows, sums);
  }

 private:
  template <bool Pairs>
  void band(Index expert, Range inputs, const Index* pairs, Index rows, Matrix sums) const {
    using S = Stage<Pairs>;
    const Index width = inputs.end - inputs.begin;
    const auto from = [&](Index n) { return Range{n, std::min(n + S::kOutputs, d_out_.width())}; };
    for (Index first = 0; first < d_out_.width(); first += S::kOutputs) {
      const Range outputs = from(first);
      const Index count = outputs.end - first, words = ceil_div(count, S::kStep) * kLanes;
      weights_.pack(S{expert, outputs, inputs, panels_});
      for (Index r = 0; r < rows; ++r) prepare<Pairs>(d_out_.row(pairs[r]).from(first), count, r);
      // The next stage's weights arrive while this one's are multiplied, a few runs for each tile.
      const bool is_last = outputs.end == d_out_.width();
      const Runs next = is_last ? Runs{} : weights_.runs(expert, from(outputs.end), inputs);
      const Index tiles = ceil_div(width, kTileColumns) * ceil_div(rows, kTileRows);
      const Index lines = ceil_div(next.count * ceil_div(next.bytes, 64), tiles);
      Index run = 0, offset = 0;
      for (Index k = 0; k < width; k += kTileColumns) {
        for (Index m = 0; m < rows; m += kTileRows) {
          for (Index line = 0; line < lines && run < next.count; ++line) {
            prefetch(reinterpret_cast<std::uintptr_t>(next.first) + run * next.pitch + offset);
            if ((offset += 64) >= next.bytes) ++run, offset = 0;
          }
          multiply<Pairs>(Left::plain(left_.from(m)), {panels_ + k * kStageWords, kTileColumns},
                          std::min<Index>(kTileRows, rows - m),
                          std::min<Index>(kTileColumns, width - k), words, sums.from(m, k),
                          {first ? Keep::kAll : Keep::kNothing});
        }
      }
    }
  }

  // A stage of one row of the gradient, as words in the order of the panels' rows.
  template <bool Pairs>
  void prepare(Row row, Index count, Index r) const {
    if constexpr (!Pairs) return read(row, count, left_[r]);
    const BFloat16* from = row.as<BFloat16>();
    const auto values = [&](Index n) {
      if (n + kLanes <= count && row.stride == 1) return load(from + n);
      return n < count ? load_some(from + n * row.stride, count - n, row.stride) : Vec{};
    };
    for (Index n = 0; n < count; n += 2 * kLanes) {
      prefetch(reinterpret_cast<std::uintptr_t>(from + n) + 2 * Stage<true>::kOutputs);
      store(left_[r] + n / 2, Stage<true>::words(values(n), values(n + kLanes)));
    }
  }

  const Tensor& d_out_;
  const Panels weights_;
  float* panels_;
  const Matrix left_;
};

// In eight bits, as `int_backward` computes it for a single weight.
class ByteProduct {
 public:
  static constexpr Index kMostRows = 384;  // each part rounds the weight again

  ByteProduct(Arguments& a, Index most_rows)
      : d_out_(a.tensors[1]),
        weights_(a),
        panel_(a.local),
        rounded_(a.local.take<GradientStage>(most_rows * ceil_div(d_out_.width(), kStageTerms))) {}

  void operator()(Index expert, Range inputs, const Index* pairs, Index rows, Matrix sums) const {
    const FlushSubnormals flushing;
    const Index outputs = d_out_.width();
    for (Index r = 0; r < rows; ++r) {
      if (r + 1 < rows) prefetch(d_out_.row(pairs[r + 1]), std::min<Index>(outputs, 1024));
      round_gradient(d_out_.row(pairs[r]), outputs, rounded_ + r, rows);
      map(sums[r], inputs.end - inputs.begin, [] { return Vec{}; });
    }
    weights_.with_expert(expert, [&](const IntWeight& weight) {
      for (Index k = inputs.begin; k < inputs.end; k += kPanelColumns) {
        panel_.multiply(weight, outputs, {k, std::min(k + kPanelColumns, inputs.end)}, rounded_,
                        rows, rows, sums.from(0, k - inputs.begin));
      }
    });
  }

 private:
  const Tensor& d_out_;
  const IntPanels weights_;
  const BytePanel panel_;
  GradientStage* const rounded_;
};

template <class Multiply>
class ExpertBackward {
 public:
  explicit ExpertBackward(Arguments& a)
      : d_x_(a.tensors[0]),
        d_out_(a.tensors[1]),
        most_rows_(std::min(d_out_.rows(), Multiply::kMostRows)),
        multiply_(a, most_rows_),
        sorted_(a.local, a.tensors[2], a.tensors[3].size[0]),
        sums_(take_matrix(a.local, most_rows_, kBandInputs)),
        adds_(d_x_.size[1] != d_out_.size[1]) {
    require(!adds_ || (d_x_.size[1] == 1 && d_x_.dtype == kFloat32), "d_x cannot hold the sums");
  }

  Index cycles() const { return capped_product(d_out_.rows() * d_out_.width() / 4, d_x_.width()); }

  void run(Team& team) {
    const Index active = sorted_.sort(team), least = ceil_div(d_x_.width(), kBandInputs);
    const Index bands = adds_ ? round_up(least, team.size) : least;
    team.for_each(adds_ ? bands : active * bands, [&](Index task) {
      const Range inputs = cut(d_x_.width(), task % bands, bands, 64);
      const Index width = inputs.end - inputs.begin;
      if (!width) return;
      for (Index t = 0; adds_ && t < d_x_.size[0]; ++t) {
        std::fill_n(d_x_.at(t).as<float>() + inputs.begin, width, 0.0f);
      }
      for (Index rank = task / bands; rank < (adds_ ? active : task / bands + 1); ++rank) {
        sorted_.in_parts(rank, most_rows_, [&](Index expert, const Index* pairs, Index rows) {
          multiply_(expert, inputs, pairs, rows, sums_);
          if (adds_) return add_rows(inputs, pairs, rows);
          for (Index r = 0; r < rows; ++r) {
            write(d_x_.row(pairs[r]).from(inputs.begin), width, sums_[r]);
          }
        });
      }
    });
  }

 private:
  void add_rows(Range inputs, const Index* pairs, Index rows) const {
    const Index width = inputs.end - inputs.begin;
    const auto target = [&](Index r) {
      return d_x_.at(pairs[std::min(r, rows - 1)] / d_out_.size[1]).as<float>() + inputs.begin;
    };
    for (Index r = 0; r < rows; ++r) {
      const float *from = sums_[r], *later = target(r + 2);
      float* to = target(r);
      Index k = 0;
      for (; k + kLanes <= width; k += kLanes) {
        prefetch_stream(reinterpret_cast<std::uintptr_t>(later + k));
        store(to + k, load(to + k) + load(from + k));
      }
      for (; k < width; ++k) to[k] += from[k];
    }
  }

  const Tensor &d_x_, &d_out_;
  const Index most_rows_;
  const Multiply multiply_;
  SortedPairs sorted_;
  const Matrix sums_;
  const bool adds_;
};

template <class Multiply>
bool define_expert_backward(const char* name, std::vector<Parameter> stack, int scalars) {
  stack.insert(stack.begin(), {{"d_x", "SVK", kFloats | kWritten | kDense},
                               {"d_out", "SJN", kFloats},
                               {"experts", "SJ", kIntegers}});
  return define_kernel<ExpertBackward<Multiply>>(name, std::move(stack), scalars);
}

// The stacks and the scalars are those of the forward kernels.
const bool kExpertBackward[] = {
    define_expert_backward<FloatProduct<FloatPanels>>("expert_linear_backward", {kFloatStack}, 0),
    define_expert_backward<FloatProduct<IntPanels>>("int_expert_linear_backward",
                                                    {kCodeStack, kScaleStack}, 3),
    define_expert_backward<FloatProduct<Fp8Panels>>("fp8_expert_linear_backward",
                                                    {kFp8Stack, kFp8Scales}, 2),
    define_expert_backward<ByteProduct>("int_expert_linear_byte_backward",
                                        {kCodeStack, kScaleStack}, 3),
};

}  // namespace
}  // namespace boostr
