// The gradient of int_linear's input, in eight bits. A row has the same bits however many other
// rows and threads there are.
#include "kernels/byte_gradients.h"
#include "kernels/low_rank_term.h"

namespace boostr {
namespace {

class IntBackward {
 public:
  explicit IntBackward(Arguments& a)
      : d_x_(a.tensors[0]),
        grad_(a.tensors[1]),
        weight_(a.tensors[2], a.tensors[3], a.scalars, grad_.width(), d_x_.width()),
        rows_(grad_.rows()),
        slabs_(ceil_div(rows_, kSlabRows)),
        pitch_(ceil_div(rows_, slabs_)),
        start_(a, grad_, a.tensors + 4, a.scalars[2]),
        panel_(a.local),
        totals_(take_matrix(a.local, pitch_, kPanelColumns)),
        rounded_(a.shared.take<GradientStage>(pitch_ * ceil_div(grad_.width(), kStageTerms))) {}

  Index cycles() const { return capped_product(d_x_.width(), grad_.width() * (rows_ + 48)) / 32; }

  // Threads divide the columns, so that no part of the weight is rounded twice. Only when there
  // are more threads than chunks do they divide the rows too.
  void run(Team& team) {
    const FlushSubnormals flushing;
    const Index panels = ceil_div(d_x_.width(), kPanelColumns);
    const Index across = std::min(round_up(panels, team.size), weight_.chunks);
    const Index down = ceil_div(team.size, across);
    for (Index s = 0; s < slabs_; ++s) {
      const Range slab = cut(rows_, s, slabs_), mine = team.share(slab.end - slab.begin);
      start_.prepare({slab.begin + mine.begin, slab.begin + mine.end}, [&](Index m) {
        round_gradient(grad_.row(m), grad_.width(), rounded_ + m - slab.begin, pitch_);
      });
      team.barrier();
      team.for_each(across * down, [&](Index task) {
        cross(slab.begin, cut(slab.end - slab.begin, task % down, down),
              cut(d_x_.width(), task / down, across, kChunk));
      });
    }
  }

 private:
  static constexpr Index kSlabRows = 2048;  // whose totals take half of L2

  void cross(Index top, Range rows, Range columns) const {
    const Index height = rows.end - rows.begin, first = top + rows.begin;
    start_.fill({first, first + height}, columns, totals_);
    panel_.multiply(weight_, grad_.width(), columns, rounded_ + rows.begin, pitch_, height,
                    totals_);
    for (Index r = 0; r < height; ++r) {
      const Index width = columns.end - columns.begin;
      prefetch(d_x_.row(first + std::min(r + 12, height - 1)).from(columns.begin), width);
      write(d_x_.row(first + r).from(columns.begin), width, totals_[r]);
    }
  }

  const Tensor &d_x_, &grad_;
  const IntWeight weight_;
  const Index rows_, slabs_, pitch_;
  const StartingTotals start_;
  const BytePanel panel_;
  const Matrix totals_;
  GradientStage* const rounded_;
};

// The adapter's factors come transposed and swapped. The scalars: the group size, the format, and
// the adapter's scale.
const bool kIntBackward = define_kernel<IntBackward>("int_backward",
                                                     {{"d_x", "*K", kFloats | kWritten},
                                                      {"grad", "*N", kFloats},
                                                      kIntCodes,
                                                      kIntScales,
                                                      kNarrow,
                                                      {"down", "RN", kFloats | kOptional},
                                                      {"up", "KR", kFloats | kOptional}},
                                                     3);

}  // namespace
}  // namespace boostr
