// A projection by an integer weight, read where it lies. An output has the same bits however many
// rows and threads there are.
#include <functional>

#include "kernels/int_matrix.h"
#include "kernels/low_rank_term.h"

namespace boostr {
namespace {

class IntLinear {
 public:
  explicit IntLinear(Arguments& a) : IntLinear(a, kNoAdapter, 0) {}

  IntLinear(Arguments& a, const Tensor* adapter, float scale)
      : out_(a.tensors[0]),
        x_(a.tensors[1]),
        bias_(a.tensors[4]),
        weight_(a.tensors[2], a.tensors[3], a.scalars, out_.width(), x_.width()),
        rows_(x_.rows()),
        stages_(ceil_div(weight_.chunks, kStageChunks)),
        products_(choose(a.scalars[2] != 0)),
        start_(a, x_, adapter, scale),
        row_(a.local.take(round_up(weight_.chunks, kLanes) * kChunk)),
        biases_(a.local.take(kBandOutputs)),
        totals_(a.local.take(std::min(rows_, kSlabRows) * kTotalsPitch)),
        panel_(a.local.take<Largest>(few() ? 0 : kStageChunks * kPanelVectors)),
        rounded_((few() ? a.local : a.shared).take<char>(rows_ * stages_ * products_.stage_bytes)) {
    require(weight_.group % kChunk == 0, "a group is not whole chunks");
    require(!start_ || !few(), "an adapter needs more than 16 rows");
  }

  Index cycles() const { return capped_product(out_.width(), x_.width() * (rows_ + 4)) / 32; }

  void run(Team& team) { few() ? stream(team) : sweep(team); }

 private:
  using Largest = Products<Method::kShorts, false, 16, true>::Unpacked;
  // A stage of a slab of x stays in L2 while it crosses a band's panels, and so do their totals.
  static constexpr Index kSlabRows = 256, kBandOutputs = 192;

  bool few() const { return rows_ <= 16; }

  IntProducts choose(bool precise) const {
    IntProducts found{};
    with_format(weight_.format, [&](auto format) {
      using F = decltype(format);
      found = IntProducts::of<F, Method::kBytes>();
      if constexpr (kByteProducts == ByteProducts::kQuads) {
        if (rows_ >= 8 && has_spare_adders()) found = IntProducts::of<F, Method::kFolded>();
      }
      if (!few()) use_matrix_instructions<F>(found, rows_);
      if constexpr (std::is_same_v<F, Int8>) {
        if (precise) found = IntProducts::of<F, Method::kShorts>();
      }
    });
    return found;
  }

  // Memory bounds this. Each thread rounds x for itself, and follows a few long streams of codes.
  void stream(Team& team) {
    const Range mine = team.share(weight_.tiles);
    if (mine.begin == mine.end) return;
    const Index each = (mine.end - mine.begin) / kStreams;
    for (Index s = 0; s < kStreams; ++s) {
      const Index tile = mine.begin + s * each;
      prefetch(weight_.codes.at(tile), 256), prefetch(weight_.scales.at(tile), 128);
    }
    round({0, rows_}, {0, rows_});
    for (Index tile = mine.begin; tile < mine.begin + each; ++tile) stream(tile, kStreams, each);
    if (const Index rest = mine.begin + kStreams * each; rest < mine.end) {
      stream(rest, mine.end - rest, 1);
    }
  }

  // `count` tiles, `gap` apart.
  void stream(Index first, Index count, Index gap) const {
    constexpr Index kStrips = kTileOutputs / kLanes;
    const auto outputs = [&](Index t) {
      const Index n = (first + t * gap) * kTileOutputs;
      return Range{n, std::min(n + kTileOutputs, out_.width())};
    };
    Strip strips[kStreams * kStrips];
    const Index even = round_up(count * kStrips, 2);
    for (Index s = 0; s < even; ++s) {
      strips[s] =
          weight_.strip(outputs(std::min(s / kStrips, count - 1)).begin + s % kStrips * kLanes);
    }
    clear(rows_, {0, even * kLanes});
    (rows_ == 1 ? products_.stream_one : products_.stream)(weight_, strips, even, rounded_, rows_,
                                                           totals_);
    for (Index t = 0; t < count; ++t) finish({0, rows_}, outputs(t), totals_ + t * kTileOutputs);
  }

  // Arithmetic bounds this. Given enough rows, each thread takes its own, as it does in the kernels
  // before and after, so that they need not move between the cores' caches.
  void sweep(Team& team) {
    if (rows_ < kSlabRows / 2 * team.size) return sweep({0, rows_}, team);
    const Range mine = team.share(rows_);
    rounded_ += mine.begin * stages_ * products_.stage_bytes;
    Team alone = team.alone();
    sweep(mine, alone);
  }

  void sweep(Range rows, Team& team) const {
    constexpr Index kUnit = std::max(kPanelOutputs, kTileOutputs);
    const Index bands = std::min(round_up(ceil_div(out_.width(), kBandOutputs), team.size),
                                 ceil_div(out_.width(), kUnit));
    const Index count = rows.end - rows.begin, slabs = ceil_div(count, kSlabRows);
    for (Index s = 0; s < slabs; ++s) {
      const Range part = cut(count, s, slabs), slab{rows.begin + part.begin, rows.begin + part.end};
      const Range mine = team.share(slab.end - slab.begin);
      round(slab, {slab.begin + mine.begin, slab.begin + mine.end});
      team.barrier();
      team.for_each(bands, [&](Index band) { cross(slab, cut(out_.width(), band, bands, kUnit)); });
    }
  }

  void cross(Range slab, Range outputs) const {
    const Index rows = slab.end - slab.begin, width = outputs.end - outputs.begin;
    const Index last = weight_.tiles * kTileOutputs - kLanes;
    const Index stage_words =
        kStageChunks * kChunk / weight_.block_size * weight_.codes.size[2] * kTileOutputs;
    const auto codes_of = [&](Index n, Index stage) {
      const auto at = reinterpret_cast<std::uintptr_t>(weight_.strip(0).words) +
                      4 * (n / kTileOutputs * weight_.codes.stride[0] + stage * stage_words);
      return NextPanel{at, at + 4 * stage_words, std::uintptr_t(4 * weight_.codes.stride[0]), 0};
    };
    start_.fill(slab, outputs, {totals_, kTotalsPitch});
    clear(rows, {padded(width), round_up(width, kPanelOutputs)});
    for (Index stage = 0; stage < stages_; ++stage) {
      const Index chunks = std::min<Index>(weight_.chunks - stage * kStageChunks, kStageChunks);
      for (Index n = outputs.begin; n < outputs.end; n += kPanelOutputs) {
        Strip strips[kPanelVectors];  // past the weight's edge, any outputs will do
        each<kPanelVectors>(
            [&](int v) { strips[v] = weight_.strip(std::min(n + v * kLanes, last)); });
        products_.unpack(weight_, strips, stage, panel_);
        const bool goes_on = n + kPanelOutputs < outputs.end;
        NextPanel next = goes_on               ? codes_of(n + kPanelOutputs, stage)
                         : stage + 1 < stages_ ? codes_of(outputs.begin, stage + 1)
                                               : codes_of(outputs.end, 0);
        if (stage + 1 == stages_) {
          const char* first = out_.row(slab.begin).from(n).data;
          next.out = reinterpret_cast<std::uintptr_t>(first);
          next.out_pitch = out_.row(slab.begin + 1).from(n).data - first;
          next.out_bytes = kPanelOutputs * size_of(out_.dtype);
        }
        products_.multiply(panel_, chunks, rounded_ + stage * rows * products_.stage_bytes, rows,
                           totals_ + n - outputs.begin, next);
      }
    }
    finish(slab, outputs, totals_);
  }

  // Some rows of a slab, which lies as [stages, rows].
  void round(Range slab, Range rows) const {
    std::fill(row_ + x_.width(), row_ + round_up(weight_.chunks, kLanes) * kChunk, 0.0f);
    start_.prepare(rows, [&](Index m) {
      read(x_.row(m), x_.width(), row_);
      products_.round_row(row_, weight_.chunks, products_.rounding,
                          rounded_ + (m - slab.begin) * products_.stage_bytes,
                          slab.end - slab.begin);
    });
  }

  void clear(Index rows, Range columns) const {
    for (Index r = 0; r < rows; ++r) {
      for (Index n = columns.begin; n < columns.end; n += kLanes)
        store(totals_ + r * kTotalsPitch + n, Vec{});
    }
  }

  void finish(Range rows, Range outputs, float* totals) const {
    const Index width = outputs.end - outputs.begin;
    if (bias_) read(bias_.at().from(outputs.begin), width, biases_);
    for (Index m = rows.begin; m < rows.end; ++m, totals += kTotalsPitch) {
      if (bias_) map(totals, width, std::plus<>(), totals, biases_);
      write(out_.row(m).from(outputs.begin), width, totals);
    }
  }

  const Tensor &out_, &x_, &bias_;
  const IntWeight weight_;
  const Index rows_, stages_;
  const IntProducts products_;
  const StartingTotals start_;
  float *row_, *biases_, *totals_;
  void* panel_;
  char* rounded_;
};

// The scalars: the group size, the format, and whether int8 is `precise`.
const bool kIntLinear = define_kernel<IntLinear>("int_linear",
                                                 {{"out", "*N", kFloats | kWritten},
                                                  {"x", "*K", kFloats},
                                                  kIntCodes,
                                                  kIntScales,
                                                  {"bias", "N", kFloats | kOptional}},
                                                 3);

struct IntLoraLinear : IntLinear {
  explicit IntLoraLinear(Arguments& a) : IntLinear(a, a.tensors + 5, a.scalars[3]) {}
};

// The same, with an adapter and its scale.
const bool kIntLoraLinear = define_kernel<IntLoraLinear>("int_lora_linear",
                                                         {{"out", "*N", kFloats | kWritten},
                                                          {"x", "*K", kFloats},
                                                          kIntCodes,
                                                          kIntScales,
                                                          {"bias", "N", kFloats | kOptional},
                                                          kNarrow,
                                                          {"down", "RK", kFloats | kOptional},
                                                          {"up", "NR", kFloats | kOptional}},
                                                         4);

}  // namespace
}  // namespace boostr
