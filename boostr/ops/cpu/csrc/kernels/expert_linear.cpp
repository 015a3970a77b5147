// Projections by stacks of weights. S tokens, J choices, E experts, K inputs, N outputs.
//
// A task is an expert, or a band of its outputs. One thread gathers that expert's rows and runs the
// kernel for a single weight on them, so an expert that no token chose is never read.
#include <cstring>
#include <numeric>

#include "kernels/int_weight.h"

namespace boostr {
namespace {

const Kernel& kernel_named(const char* name) {
  return *std::find_if(kernels().begin(), kernels().end(),
                       [=](const Kernel& kernel) { return !std::strcmp(kernel.name, name); });
}

// The rows of one expert's tensor that cover `outputs`, where each row serves `unit` of them.
Tensor band_of(const Tensor& stack, Index expert, Range outputs, Index unit = 1) {
  Tensor band{stack.at(expert, outputs.begin / unit).data, stack.dtype, stack.dims - 1, {}, {}};
  std::copy_n(stack.size + 1, band.dims, band.size);
  std::copy_n(stack.stride + 1, band.dims, band.stride);
  band.size[0] = ceil_div(outputs.end, unit) - outputs.begin / unit;
  return band;
}

// Each format says where a band may start, how many rows a call may have, and which kernel takes
// them. It fills in that kernel's tensors after out and x, and shares its scalars.

struct FloatStack {
  static constexpr Index kMostRows = 256;

  explicit FloatStack(Arguments& a) : weight(a.tensors[3]) {}

  const Kernel& call(Index expert, Range outputs, Index rows, Tensor* tensors) const {
    static const Kernel &few = kernel_named("linear_few"), &many = kernel_named("linear_many");
    tensors[0] = band_of(weight, expert, outputs);
    return rows <= 32 ? few : many;
  }

  const Tensor& weight;
  const Index unit = 96;  // whole tiles for both kernels
};

struct IntStack {
  static constexpr Index kMostRows = 256;

  explicit IntStack(Arguments& a) : codes(a.tensors[3]), scales(a.tensors[4]) {
    require(codes.size[1] == ceil_div(a.tensors[0].width(), unit), "the codes do not cover out");
  }

  const Kernel& call(Index expert, Range outputs, Index, Tensor* tensors) const {
    static const Kernel& kernel = kernel_named("int_linear");
    tensors[0] = band_of(codes, expert, outputs, unit);
    tensors[1] = band_of(scales, expert, outputs, unit);
    return kernel;
  }

  const Tensor &codes, &scales;
  const Index unit = kTileOutputs;
};

struct Fp8Stack {
  static constexpr Index kMostRows = 32;

  explicit Fp8Stack(Arguments& a)
      : q(a.tensors[3]),
        scales(a.tensors[4]),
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
        scalars_(a.scalars),
        stack_(a),
        count_(a.tensors[3].size[0]),
        choices_(experts_.width()),
        most_rows_(std::min(experts_.rows(), Stack::kMostRows)),
        ends_(a.local.take<Index>(count_ + 1)),
        active_(a.local.take<Index>(count_)),
        pairs_(a.local.take<Index>(x_.rows())),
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
    const Index active = sort(team);
    // A few tasks for each thread, and as many for one as for another.
    const Index even = team.size / std::gcd(active, Index{team.size});
    const Index bands = active && active < 4 * team.size && team.size > 1
                            ? round_up(ceil_div(4 * team.size, active), even)
                            : 1;
    Team alone = team.alone();
    team.for_each(active * bands, [&](Index task) {
      const Index expert = active_[task / bands], rows = ends_[expert + 1] - ends_[expert];
      const Range outputs = cut(out_.width(), task % bands, bands, stack_.unit);
      const Index parts = outputs.begin < outputs.end ? ceil_div(rows, most_rows_) : 0;
      for (Index part = 0; part < parts; ++part) {
        const Range own = cut(rows, part, parts);
        project(expert, outputs, pairs_ + ends_[expert] + own.begin, own.end - own.begin, alone);
      }
    });
  }

 private:
  // Expert e gets the pairs from ends_[e] to ends_[e + 1]. Gives how many experts have any, which
  // `active_` lists with the busiest first, so that no thread is left with a long task at the end.
  Index sort(Team& team) {
    const auto each_pair = [&](auto visit) {
      for (Index t = 0; t < experts_.rows(); ++t) {
        for (Index j = 0; j < choices_; ++j) {
          const Index expert = experts_.at(t).integer(j);
          if (expert >= 0 && expert < count_) {
            visit(ends_[expert + 1], t * choices_ + j);
          } else {
            team.fail("expert_linear: an expert lies outside the stack");
          }
        }
      }
    };
    std::fill_n(ends_, count_ + 1, 0);
    each_pair([](Index& size, Index) { ++size; });
    Index active = 0;
    for (Index e = 0; e < count_; ++e) {
      if (ends_[e + 1]) active_[active++] = e;
    }
    std::sort(active_, active_ + active,
              [&](Index a, Index b) { return ends_[a + 1] > ends_[b + 1]; });
    std::exclusive_scan(ends_, ends_ + count_ + 1, ends_, Index{0});
    each_pair([&](Index& next, Index pair) { pairs_[next++] = pair; });
    return active;
  }

  const Kernel& call(Index expert, Range outputs, Index rows, Tensor* tensors) const {
    const auto matrix = [=](float* data, DType dtype, Index width) {
      return Tensor{reinterpret_cast<char*>(data), dtype, 2, {rows, width}, {width, 1}};
    };
    tensors[0] = matrix(results_, out_.dtype, outputs.end - outputs.begin);
    tensors[1] = matrix(inputs_, x_.dtype, x_.width());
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

  const Tensor &out_, &x_, &experts_;
  const double* scalars_;
  const Stack stack_;
  const Index count_, choices_, most_rows_;
  Index *ends_, *active_, *pairs_;
  float *inputs_, *results_, *staged_;
  char *inner_local_, *inner_shared_;
};

template <class Stack>
bool define_expert_linear(const char* name, std::vector<Parameter> stack, int scalars) {
  stack.insert(
      stack.begin(),
      {{"out", "SJN", kFloats | kWritten}, {"x", "SJK", kFloats}, {"experts", "SJ", kIntegers}});
  return define_kernel<ExpertLinear<Stack>>(name, std::move(stack), scalars);
}

const bool kExpertLinear[] = {
    define_expert_linear<FloatStack>("expert_linear", {{"weight", "ENK", kFloats | kDense}}, 0),
    define_expert_linear<IntStack>(
        "int_expert_linear",
        {{"codes", "ETCWL", kOnlyInt32 | kDense}, {"scales", "ETGL", kFloats | kDense}}, 2),
    define_expert_linear<Fp8Stack>(
        "fp8_expert_linear", {{"weight", "ENK", kBytes | kDense}, {"scale", "ERC", kOnlyFloat32}},
        2),
};

}  // namespace
}  // namespace boostr
