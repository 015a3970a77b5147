// Projections by stacks of weights. S tokens, J choices, E experts, K inputs, N outputs.
//
// A task is an expert, or a band of its outputs. One thread gathers that expert's rows and runs the
// kernel for a single weight on them, so an expert that no token chose is never read.
#include <cstring>
#include <numeric>

#include "kernels/experts.h"
#include "kernels/int_weight.h"

namespace boostr {
namespace {

const Kernel& kernel_named(const char* name) {
  return *std::find_if(kernels().begin(), kernels().end(),
                       [=](const Kernel& kernel) { return !std::strcmp(kernel.name, name); });
}

// Each format says where a band may start, how many rows a call may have, and which kernel takes
// them. It fills in that kernel's tensors after out and x, but for the bias, which is number kBias
// of them all. It shares that kernel's scalars.

struct FloatStack {
  static constexpr Index kMostRows = 256, kBias = 3;

  explicit FloatStack(Arguments& a) : weight(a.tensors[4]) {}

  const Kernel& call(Index expert, Range outputs, Index rows, Tensor* tensors) const {
    static const Kernel &few = kernel_named("linear_few"), &many = kernel_named("linear_many");
    tensors[0] = band_of(weight, expert, outputs);
    // With products of pairs, reading bf16 in place beats packing it for as long as x stays in L2.
    const bool has_pairs = kHasPairProducts && weight.dtype == kBFloat16 && weight.width() >= 512;
    return rows <= 32 || (has_pairs && rows <= 128 && rows * weight.width() <= 5 << 16) ? few
                                                                                        : many;
  }

  const Tensor& weight;
  const Index unit = 96;  // whole tiles for both kernels
};

struct IntStack {
  static constexpr Index kMostRows = 256, kBias = 4;

  explicit IntStack(Arguments& a) : codes(a.tensors[4]), scales(a.tensors[5]) {
    require(codes.size[1] == ceil_div(a.tensors[0].width(), kTileOutputs),
            "the codes do not cover out");
  }

  const Kernel& call(Index expert, Range outputs, Index, Tensor* tensors) const {
    static const Kernel& kernel = kernel_named("int_linear");
    tensors[0] = band_of(codes, expert, outputs, kTileOutputs);
    tensors[1] = band_of(scales, expert, outputs, kTileOutputs);
    return kernel;
  }

  const Tensor &codes, &scales;
  const Index unit = 3 * kTileOutputs;  // whole panels
};

struct Fp8Stack {
  static constexpr Index kMostRows = 32, kBias = 3;

  explicit Fp8Stack(Arguments& a)
      : q(a.tensors[4]),
        scales(a.tensors[5]),
        height(a.scalars[0] >= 1 && a.scalars[0] < q.size[1] ? a.scalars[0] : q.size[1]),
        unit(round_up(12, height)) {
    require(scales.size[1] == ceil_div(q.size[1], height), "the scales do not cover the weight");
  }

  const Kernel& call(Index expert, Range outputs, Index, Tensor* tensors) const {
    static const Kernel& kernel = kernel_named("fp8_linear_few");
    tensors[0] = band_of(q, expert, outputs);
    tensors[2] = band_of(scales, expert, outputs, height);
    return kernel;
  }

  const Tensor &q, &scales;
  const Index height, unit;
};

template <class Stack>
class ExpertLinear {
 public:
  explicit ExpertLinear(Arguments& a)
      : out_(a.tensors[0]),
        x_(a.tensors[1]),
        experts_(a.tensors[2]),
        bias_(a.tensors[3]),
        scalars_(a.scalars),
        stack_(a),
        most_rows_(std::min(experts_.rows(), Stack::kMostRows)),
        sorted_(a.local, experts_, a.tensors[4].size[0]),
        inputs_(a.local.take(most_rows_ * x_.width())),
        results_(a.local.take(most_rows_ * out_.width())),
        staged_(a.local.take(padded(std::max(x_.width(), out_.width())))) {
    Index local = 0, shared = 0;
    for (Index rows = 1; rows <= most_rows_; ++rows) {
      Tensor tensors[5] = {};
      Arguments inner{tensors, scalars_, Scratch(), Scratch()};
      call(0, {0, out_.width()}, rows, tensors).measure(inner);
      local = std::max(local, inner.local.used), shared = std::max(shared, inner.shared.used);
    }
    inner_local_ = a.local.take<char>(local), inner_shared_ = a.local.take<char>(shared);
  }

  Index cycles() const { return capped_product(x_.rows() * out_.width() / 4, x_.width()); }

  void run(Team& team) {
    const Index active = sorted_.sort(team);
    // A few tasks for each thread, and as many for one as for another.
    const Index even = team.size / std::gcd(active, Index{team.size});
    const Index bands = active && active < 4 * team.size && team.size > 1
                            ? round_up(ceil_div(4 * team.size, active), even)
                            : 1;
    Team alone = team.alone();
    team.for_each(active * bands, [&](Index task) {
      const Range outputs = cut(out_.width(), task % bands, bands, stack_.unit);
      if (outputs.begin == outputs.end) return;
      sorted_.in_parts(task / bands, most_rows_, [&](Index expert, const Index* pairs, Index rows) {
        project(expert, outputs, pairs, rows, alone);
      });
    });
  }

 private:
  const Kernel& call(Index expert, Range outputs, Index rows, Tensor* tensors) const {
    const auto matrix = [=](float* data, DType dtype, Index width) {
      return Tensor{reinterpret_cast<char*>(data), dtype, 2, {rows, width}, {width, 1}};
    };
    tensors[0] = matrix(results_, out_.dtype, outputs.end - outputs.begin);
    tensors[1] = matrix(inputs_, x_.dtype, x_.width());
    if (bias_) {
      const Row own = bias_.at(expert).from(outputs.begin);
      tensors[Stack::kBias] = {own.data, own.dtype, 1, {tensors[0].width()}, {own.stride}};
    }
    return stack_.call(expert, outputs, rows, tensors + 2);
  }

  void project(Index expert, Range outputs, const Index* pairs, Index rows, Team& alone) const {
    Tensor tensors[5] = {};
    const Kernel& kernel = call(expert, outputs, rows, tensors);
    for (Index r = 0; r < rows; ++r) {
      move_row(x_.row(pairs[r]), tensors[1].at(r), x_.width(), staged_);
    }
    Arguments inner{tensors, scalars_, Scratch(inner_local_), Scratch(inner_shared_)};
    kernel.run(inner, alone);
    for (Index r = 0; r < rows; ++r) {
      move_row(tensors[0].at(r), out_.row(pairs[r]).from(outputs.begin), tensors[0].width(),
               staged_);
    }
  }

  const Tensor &out_, &x_, &experts_, &bias_;
  const double* scalars_;
  const Stack stack_;
  const Index most_rows_;
  SortedPairs sorted_;
  float *inputs_, *results_, *staged_;
  char *inner_local_, *inner_shared_;
};

template <class Stack>
bool define_expert_linear(const char* name, std::vector<Parameter> stack, int scalars) {
  stack.insert(stack.begin(), {{"out", "SJN", kFloats | kWritten},
                               {"x", "SJK", kFloats},
                               {"experts", "SJ", kIntegers},
                               {"bias", "EN", kFloats | kOptional}});
  return define_kernel<ExpertLinear<Stack>>(name, std::move(stack), scalars);
}

const bool kExpertLinear[] = {
    define_expert_linear<FloatStack>("expert_linear", {kFloatStack}, 0),
    define_expert_linear<IntStack>("int_expert_linear", {kCodeStack, kScaleStack}, 3),
    define_expert_linear<Fp8Stack>("fp8_expert_linear", {kFp8Stack, kFp8Scales}, 2),
};

}  // namespace
}  // namespace boostr
