// A projection of a few rows. Each weight is read once, straight from where it lies.
#include <cstdlib>
#include <functional>

#include "runtime/kernel.h"
#include "simd/dots.h"
static const long LEAD = getenv("LEAD") ? atol(getenv("LEAD")) : 0;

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
        sums_{a.local.take(rows_ * kBlock), kBlock},
        biases_(a.local.take(kBlock)) {
    require(x_.dtype == weight_.dtype, "x and weight differ in dtype");
    prepared_.data = a.local.take(rows_ * prepared_.pitch);
  }

  Index cycles() const { return out_.width() * depth_ * (rows_ + 4) / 16; }

  void run(Team& team) {
    with_float_type(x_.dtype, [&](auto type) { project<decltype(type)>(team); });
  }

 private:
  static constexpr Index kBlock = 48;  // outputs between two writes

  template <class T>
  void project(Team& team) {
    const Range mine = team.share(out_.width(), 12);
    if (mine.begin == mine.end) return;
    const Index pitch = weight_.stride[0];
    // With several passes over a group of weight rows, the whole group must be there beforehand.
    const Index group = rows_ > kDotGroup ? 12 : kBlock;
    const Index lead = (rows_ > kDotGroup ? group : 4) * depth_ * sizeof(T) + LEAD;
    const auto start = reinterpret_cast<std::uintptr_t>(weight_.at(mine.begin).data);
    for (Index offset = 0; offset < std::min<Index>(lead, 1024); offset += 64)
      prefetch(start + offset);
    for (Index m = 0; m < rows_; ++m) Operand<T>::prepare(x_.row(m), depth_, prepared_[m]);

    for (Index first = mine.begin; first < mine.end; first += kBlock) {
      const Index count = std::min(kBlock, mine.end - first);
      for (Index n = 0; n < count; n += group) {
        const T* stored = weight_.at(first + n).as<T>();
        dots(stored, pitch, std::min(group, count - n), depth_, prepared_, rows_, sums_.from(0, n),
             reinterpret_cast<std::uintptr_t>(stored) + lead);
      }
      if (bias_) read(bias_.at().from(first), count, biases_);
      for (Index m = 0; m < rows_; ++m) {
        if (bias_) map(sums_[m], count, std::plus<>(), sums_[m], biases_);
        write(out_.row(m).from(first), count, sums_[m]);
      }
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
