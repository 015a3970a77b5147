// A projection of a few rows. Each weight is read once, straight from where it lies.
#include <functional>

#include "runtime/kernel.h"
#include "simd/dots.h"

namespace boostr {
namespace {

class LinearFew {
 public:
  explicit LinearFew(Arguments& a)
      : out_(a.tensors[0]),
        x_(a.tensors[1]),
        weight_(a.tensors[2]),
        bias_(a.tensors[3]),
        rows_(x_.rows()),
        depth_(x_.width()),
        prepared_{nullptr, max_words(depth_) + kLanes},  // a pitch that spreads over cache sets
        sums_{a.local.take(rows_ * 4 * kBlock), 4 * kBlock},
        biases_(a.local.take(kBlock)) {
    require(x_.dtype == weight_.dtype, "x and weight differ in dtype");
    prepared_.data = a.local.take(rows_ * prepared_.pitch);
  }

  Index cycles() const { return out_.width() * depth_ * (rows_ + 4) / 16; }

  void run(Team& team) {
    with_float_type(x_.dtype, [&](auto type) { project<decltype(type)>(team); });
  }

 private:
  static constexpr Index kBlock = 32;  // outputs of each stream between two writes

  // The rows of a tile lie far apart, so that each is part of a long stream through the weight.
  template <class T>
  void project(Team& team) {
    const Range mine = team.share(out_.width(), 12);
    if (mine.begin == mine.end) return;
    with_tile_rows(rows_, [&](auto streams) {
      const Index each = (mine.end - mine.begin) / streams(), rest = mine.begin + each * streams();
      for (Index stream = 0; stream < streams(); ++stream) {
        const auto start =
            reinterpret_cast<std::uintptr_t>(weight_.at(mine.begin + stream * each).data);
        for (Index offset = 0; offset < 256; offset += 64) prefetch(start + offset);
      }
      for (Index m = 0; m < rows_; ++m) Operand<T>::prepare(x_.row(m), depth_, prepared_[m]);
      walk<streams(), T>(mine.begin, each);
      walk<1, T>(rest, mine.end - rest);
    });
  }

  template <int Streams, class T>
  void walk(Index start, Index each) {
    const Index pitch = weight_.stride[0], passes = dot_passes(rows_);
    // Several passes take a few tiles at a time, which the first pass must find in cache.
    const Index group = passes > 1 ? 8 : kBlock;
    const Index lead = (passes > 1 ? group * pitch * sizeof(T) : 0) + 512;  // bytes
    for (Index done = 0; done < each; done += kBlock) {
      const Index count = std::min(kBlock, each - done);
      for (Index n = 0; n < count; n += group) {
        const T* stored = weight_.at(start + done + n).as<T>();
        Lookahead<Streams> ahead{reinterpret_cast<std::uintptr_t>(stored) + lead,
                                 each * pitch * Index{sizeof(T)}, passes};
        dots<Streams>(stored, {pitch, each * pitch}, std::min(group, count - n), depth_, prepared_,
                      rows_, sums_.from(0, n), {1, kBlock}, ahead);
      }
      for (Index stream = 0; stream < Streams; ++stream) {
        finish(start + stream * each + done, count, sums_.from(0, stream * kBlock));
      }
    }
  }

  void finish(Index first, Index count, Matrix sums) {
    if (bias_) read(bias_.at().from(first), count, biases_);
    for (Index m = 0; m < rows_; ++m) {
      if (bias_) map(sums[m], count, std::plus<>(), sums[m], biases_);
      write(out_.row(m).from(first), count, sums[m]);
    }
  }

  const Tensor &out_, &x_, &weight_, &bias_;
  const Index rows_, depth_;
  Matrix prepared_, sums_;
  float* biases_;
};

const bool kLinearFew =
    define_kernel<LinearFew>("linear_few", {{"out", "*N", kFloats | kWritten},
                                            {"x", "*K", kFloats},
                                            {"weight", "NK", kFloats | kDense},
                                            {"bias", "N", kFloats | kOptional}});

}  // namespace
}  // namespace boostr
