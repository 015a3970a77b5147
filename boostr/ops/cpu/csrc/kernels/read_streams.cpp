// Reads memory as fast as the cores can, for measuring the bandwidth.
#include "runtime/kernel.h"
#include "simd/vec.h"

namespace boostr {
namespace {

// Each part of x has several streams, which are read side by side. out is the XOR of the first
// word of every cache line in the part, since one word brings in its whole line.
class ReadStreams {
 public:
  explicit ReadStreams(Arguments& a) : out_(a.tensors[0]), x_(a.tensors[1]) {
    require(a.scalars[0] >= 0 && a.scalars[0] <= 1024, "the prefetch distance is out of range");
    ahead_ = static_cast<Index>(a.scalars[0]) * kLineWords * sizeof(Index);
    into_l2_ = a.scalars[1] != 0;
  }

  Index cycles() const { return x_.rows() * x_.width(); }

  void run(Team& team) {
    const Range mine = team.share(x_.size[0]);
    for (Index part = mine.begin; part < mine.end; ++part) {
      out_.at().as<Index>()[part] = !ahead_    ? read(part, [](std::uintptr_t) {})
                                    : into_l2_ ? read(part, [](auto at) { prefetch_stream(at); })
                                               : read(part, [](auto at) { prefetch(at); });
    }
  }

 private:
  static constexpr Index kLineWords = 8;

  template <class Prefetch>
  Index read(Index part, Prefetch ask_for) const {
    const Index* const first = x_.at(part).as<Index>();
    Index seen = 0;
    for (Index i = 0; i < x_.width(); i += kLineWords) {
      for (Index stream = 0; stream < x_.size[1]; ++stream) {
        const Index* const line = first + stream * x_.stride[1] + i;
        ask_for(reinterpret_cast<std::uintptr_t>(line) + ahead_);
        seen ^= *line;
      }
    }
    return seen;
  }

  const Tensor &out_, &x_;
  Index ahead_;  // bytes
  bool into_l2_;
};

// The scalars are how many lines ahead to prefetch, and whether only into L2.
const bool kReadStreams = define_kernel<ReadStreams>(
    "read_streams",
    {{"out", "P", kOnlyInt64 | kWritten | kDense}, {"x", "PSN", kOnlyInt64 | kDense}}, 2);

}  // namespace
}  // namespace boostr
