// Rotary position embeddings, by halves or by neighbours.
#include "runtime/kernel.h"
#include "simd/rows.h"

namespace boostr {
namespace {

class Rope {
 public:
  explicit Rope(Arguments& a)
      : out_(a.tensors[0]),
        x_(a.tensors[1]),
        cos_(a.tensors[2]),
        sin_(a.tensors[3]),
        positions_(a.tensors[4]),
        interleaved_(a.scalars[0] != 0),
        scale_(a.scalars[1]),
        half_(cos_.width()),
        work_{a.local.take(4 * padded(half_)), padded(half_)} {
    require(x_.width() == 2 * half_, "the caches are not half as wide as x");
  }

  Index cycles() const { return (x_.size[0] * x_.size[2] - 1) * x_.size[1] * x_.width(); }

  void run(Team& team) {
    const Index length = x_.size[2];
    float *cos = work_[0], *sin = work_[1], *us = work_[2], *vs = work_[3];
    const Range mine = team.share(x_.size[0] * length);
    for (Index token = mine.begin; token < mine.end; ++token) {
      const Index b = token / length, s = token % length;
      const Index position = positions_ ? positions_.at(b).integer(s) : s;
      if (position < 0 || position >= std::min(cos_.size[0], sin_.size[0])) {
        team.fail("rope: a position lies outside the caches");
        continue;
      }
      read(cos_.at(position), half_, cos);
      read(sin_.at(position), half_, sin);
      for (Index h = 0; h < x_.size[1]; ++h) {
        read(side(x_.at(b, h, s), 0), half_, us);
        read(side(x_.at(b, h, s), 1), half_, vs);
        for (Index i = 0; i < half_; i += kLanes) {
          const Vec u = load(us + i), v = load(vs + i);
          store(us + i, (u * load(cos + i) - v * load(sin + i)) * scale_);
          store(vs + i, (v * load(cos + i) + u * load(sin + i)) * scale_);
        }
        write(side(out_.at(b, h, s), 0), half_, us);
        write(side(out_.at(b, h, s), 1), half_, vs);
      }
    }
  }

 private:
  // The first or the second coordinates of a head's points.
  Row side(Row head, Index which) const {
    if (!interleaved_) return head.from(which * half_);
    return {head.from(which).data, head.dtype, 2 * head.stride};
  }

  const Tensor &out_, &x_, &cos_, &sin_, &positions_;
  const bool interleaved_;
  const float scale_;
  const Index half_;
  Matrix work_;
};

const bool kRope = define_kernel<Rope>("rope",
                                       {{"out", "BHSD", kFloats | kWritten},
                                        {"x", "BHSD", kFloats},
                                        {"cos_cache", "TF", kFloats},
                                        {"sin_cache", "UF", kFloats},
                                        {"positions", "BS", kIntegers | kOptional}},
                                       2);

}  // namespace
}  // namespace boostr
