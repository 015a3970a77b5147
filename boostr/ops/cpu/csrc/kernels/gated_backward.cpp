// The gradients of silu(gate) * up, and of gelu(gate) * up.
#include "runtime/kernel.h"
#include "simd/rows.h"

namespace boostr {
namespace {

template <bool Gelu>
class GatedBackward {
 public:
  explicit GatedBackward(Arguments& a)
      : d_gate_(a.tensors[0]),
        d_up_(a.tensors[1]),
        gate_(a.tensors[2]),
        up_(a.tensors[3]),
        d_out_(a.tensors[4]),
        work_(take_matrix(a.local, 3, kBlock)) {}

  Index cycles() const { return gate_.rows() * gate_.width() * 3; }

  void run(Team& team) {
    float *gates = work_[0], *ups = work_[1], *ds = work_[2];
    const Range mine = team.share(gate_.rows());
    for (Index row = mine.begin; row < mine.end; ++row) {
      for (Index first = 0; first < gate_.width(); first += kBlock) {
        const Index count = std::min(kBlock, gate_.width() - first);
        read(gate_.row(row).from(first), count, gates);
        read(up_.row(row).from(first), count, ups);
        read(d_out_.row(row).from(first), count, ds);
        const auto use = [=](Vec value, Vec slope, Index i) {
          const Vec d = load(ds + i), up = load(ups + i);
          store(ups + i, d * value);
          return d * up * slope;
        };
        Gelu ? map_gelu(gates, count, use) : map_silu(gates, count, use);
        write(d_gate_.row(row).from(first), count, gates);
        write(d_up_.row(row).from(first), count, ups);
      }
    }
  }

 private:
  static constexpr Index kBlock = 1024;

  const Tensor &d_gate_, &d_up_, &gate_, &up_, &d_out_;
  const Matrix work_;
};

template <bool Gelu>
bool define_gated_backward(const char* name) {
  return define_kernel<GatedBackward<Gelu>>(name, {{"d_gate", "*D", kFloats | kWritten},
                                                   {"d_up", "*D", kFloats | kWritten},
                                                   {"gate", "*D", kFloats},
                                                   {"up", "*D", kFloats},
                                                   {"d_out", "*D", kFloats}});
}

const bool kGatedBackward[] = {define_gated_backward<false>("swiglu_backward"),
                               define_gated_backward<true>("geglu_backward")};

}  // namespace
}  // namespace boostr
