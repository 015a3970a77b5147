// A projection of a few rows. Each weight is read once, straight from where it lies.
#include <functional>

#include "runtime/kernel.h"
#include "simd/dots.h"
#include "simd/float8.h"

namespace boostr {
namespace {

// What float and FP8 weights share: the walk over the weight, once the rows of x are prepared.
class FewRows {
 public:
  Index cycles() const { return capped_product(out_.width() * depth_, rows_ + 4) / 16; }

 protected:
  explicit FewRows(Arguments& a)
      : out_(a.tensors[0]),
        x_(a.tensors[1]),
        weight_(a.tensors[2]),
        bias_(a.tensors[3]),
        rows_(x_.rows()),
        depth_(x_.width()),
        prepared_{nullptr, max_words(depth_) + kLanes},  // a pitch that spreads over cache sets
        sums_{a.local.take(rows_ * 4 * kBlock), 4 * kBlock},
        terms_(a.local.take(kBlock)) {
    prepared_.data = a.local.take(rows_ * prepared_.pitch);
  }

  static constexpr Index kBlock = 32;  // outputs of each stream between two writes

  // The rows of a tile lie far apart, so that each is part of a long stream through the weight.
  template <class T, class Prepare>
  void project(Range mine, Prepare prepare) {
    if (mine.begin == mine.end) return;
    with_tile_rows(rows_, [&](auto streams) {
      const Index each = (mine.end - mine.begin) / streams(), rest = mine.begin + each * streams();
      for (Index stream = 0; stream < streams(); ++stream) {
        const auto start =
            reinterpret_cast<std::uintptr_t>(weight_.at(mine.begin + stream * each).data);
        for (Index offset = 0; offset < 256; offset += 64) prefetch(start + offset);
      }
      for (Index m = 0; m < rows_; ++m) prepare(x_.row(m), prepared_[m]);
      walk<streams(), T>(mine.begin, each);
      walk<1, T>(rest, mine.end - rest);
    });
  }

  template <int Streams, class T>
  void walk(Index start, Index each) {
    const Index pitch = weight_.stride[0], passes = dot_passes(rows_);
    // Several passes take a few tiles at a time, which the first pass must find in cache.
    const Index group = passes > 1 ? 8 : kBlock;
    const Index lead = (passes > 1 ? group * pitch * sizeof(T) : 0) + 1024;  // bytes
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
    const auto combine = [&](Row terms, auto function) {
      read(terms.from(first), count, terms_);
      for (Index m = 0; m < rows_; ++m) map(sums[m], count, function, sums[m], terms_);
    };
    for (Index m = 0; m < rows_ && gain_ != 1; ++m) {
      map(sums[m], count, [this](Vec sum) { return sum * gain_; }, sums[m]);
    }
    if (factors_.data) combine(factors_, std::multiplies<>());
    if (bias_) combine(bias_.at(), std::plus<>());
    for (Index m = 0; m < rows_; ++m) write(out_.row(m).from(first), count, sums[m]);
  }

  const Tensor &out_, &x_, &weight_, &bias_;
  const Index rows_, depth_;
  Matrix prepared_, sums_;
  float* terms_;
  float gain_ = 1;  // of every sum
  Row factors_{};   // one for each output, if any
};

struct LinearFew : FewRows {
  explicit LinearFew(Arguments& a) : FewRows(a) {
    require(x_.dtype == weight_.dtype, "x and weight differ in dtype");
  }

  void run(Team& team) {
    with_float_type(x_.dtype, [&](auto type) {
      using T = decltype(type);
      project<T>(team.share(out_.width(), 12),
                 [&](Row x, float* to) { Operand<T>::prepare(x, depth_, to); });
    });
  }
};

// For e4m3. A scale for each row of the weight goes on the sums. Blocks' scales go on x, once for
// each band of rows that shares them.
struct Fp8LinearFew : FewRows {
  explicit Fp8LinearFew(Arguments& a)
      : FewRows(a), scales_(a.tensors[4], a.scalars, out_.width(), depth_) {
    gain_ = Operand<E4M3>::kSumGain;
    if (scales_.height == 1 && scales_.width == depth_) {
      factors_ = {scales_.scales.data, kFloat32, scales_.scales.stride[0]};
    }
  }

  void run(Team& team) {
    const Range mine = team.share(out_.width(), 12);
    const KeepSubnormals keep;
    const Index band = factors_.data ? out_.width() : scales_.height;
    for (Index n = mine.begin / band * band; n < mine.end; n += band) {
      const Range part{std::max(n, mine.begin), std::min(n + band, mine.end)};
      project<E4M3>(part, [&](Row x, float* to) {
        std::fill(to + depth_, to + max_words(depth_), 0.0f);
        read(x, depth_, to);
        if (!factors_.data) scales_.apply(n, to);
        Operand<E4M3>::arrange(to, depth_);
      });
    }
  }

  const BlockScales scales_;
};

const bool kLinearFew =
    define_kernel<LinearFew>("linear_few", {{"out", "*N", kFloats | kWritten},
                                            {"x", "*K", kFloats},
                                            {"weight", "NK", kFloats | kDense},
                                            {"bias", "N", kFloats | kOptional}});

const bool kFp8LinearFew = define_kernel<Fp8LinearFew>("fp8_linear_few",
                                                       {{"out", "*N", kFloats | kWritten},
                                                        {"x", "*K", kFloats},
                                                        {"weight", "NK", kBytes | kDense},
                                                        {"bias", "N", kFloats | kOptional},
                                                        {"scale", "RC", kOnlyFloat32}},
                                                       2);

}  // namespace
}  // namespace boostr
