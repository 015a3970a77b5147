// Functions of one or two tensors of the output's shape, computed in fp32. A stride of 0
// broadcasts.
#include <cmath>

#include "runtime/kernel.h"
#include "simd/rows.h"

namespace boostr {
namespace {

// a = function(a, b), over scratch.
using Apply = void (*)(float* a, const float* b, Index count);

template <Vec Function(Vec, Vec)>
void by_vector(float* a, const float* b, Index count) {
  map(a, count, Function, a, b);
}

// For functions that a step applies to a few values, where libm's accuracy is worth more.
template <float Function(float, float)>
void by_element(float* a, const float* b, Index count) {
  for (Index i = 0; i < count; ++i) a[i] = Function(a[i], b[i]);
}

template <Apply Function, Index CyclesPerVector>
class Elementwise {
 public:
  explicit Elementwise(Arguments& a)
      : out_(a.tensors[0]),
        a_(a.tensors[1]),
        b_(a.tensors[2]),
        as_(a.local.take(kBlock)),
        bs_(a.local.take(kBlock)) {}

  Index cycles() const { return out_.rows() * (out_.width() * CyclesPerVector / 8 + 30); }

  void run(Team& team) {
    const Index width = out_.width();
    const Range mine = team.share(out_.rows() * width, 32);
    for (Index done = mine.begin; done < mine.end;) {
      const Index row = done / width, first = done % width;
      const Index count = std::min({kBlock, width - first, mine.end - done});
      fetch(a_.row(row).from(first), count, as_);
      if (b_) fetch(b_.row(row).from(first), count, bs_);
      Function(as_, b_ ? bs_ : as_, count);
      write(out_.row(row).from(first), count, as_);
      done += count;
    }
  }

 private:
  static constexpr Index kBlock = 1024;

  static void fetch(Row row, Index count, float* to) {
    if (row.stride != 0) return read(row, count, to);
    map(to, count, [value = read_one(row, 0)] { return splat(value); });
  }

  const Tensor &out_, &a_, &b_;
  float *as_, *bs_;
};

template <Apply Function, Index CyclesPerVector = 4>
bool define_elementwise(const char* name) {
  return define_kernel<Elementwise<Function, CyclesPerVector>>(name,
                                                               {{"out", "*D", kFloats | kWritten},
                                                                {"a", "*D", kAnyType},
                                                                {"b", "*D", kAnyType | kOptional}});
}

void same(float*, const float*, Index) {}
Vec add(Vec a, Vec b) { return a + b; }
Vec subtract(Vec a, Vec b) { return a - b; }
Vec times(Vec a, Vec b) { return a * b; }
Vec divide(Vec a, Vec b) { return a / b; }
Vec sigmoid_of(Vec a, Vec) { return 1.0f / (1.0f + exp(-a)); }
Vec maximum(Vec a, Vec b) { return at_least(a, b); }
Vec minimum(Vec a, Vec b) { return at_most(a, b); }
float power(float a, float b) { return std::pow(a, b); }
float exp_of(float a, float) { return std::exp(a); }
float log_of(float a, float) { return std::log(a); }
float floor_of(float a, float) { return std::floor(a); }
float cos_of(float a, float) { return std::cos(a); }
float sin_of(float a, float) { return std::sin(a); }

void silu_of(float* a, const float*, Index count) { silu(a, count); }

void swiglu(float* gate, const float* up, Index count) {
  silu(gate, count);
  by_vector<times>(gate, up, count);
}

void geglu(float* gate, const float* up, Index count) {
  map_gelu(gate, count, [=](Vec value, Vec, Index i) { return value * load(up + i); });
}

// Exact to 1e-7, though not in proportion near 0, so there the series takes over.
Vec tanh_of(Vec a, Vec) {
  const Vec square = a * a;
  const Vec series = a + a * square * (square * (2.0f / 15 - square * (17.0f / 315)) - 1.0f / 3);
  return square < 0.04f ? series : 1.0f - 2.0f / (exp(a + a) + 1.0f);
}

const bool kElementwise[] = {
    define_elementwise<same>("cast"),
    define_elementwise<by_vector<add>>("add"),
    define_elementwise<by_vector<subtract>>("sub"),
    define_elementwise<by_vector<times>>("mul"),
    define_elementwise<by_vector<divide>>("div"),
    define_elementwise<by_vector<maximum>>("max"),
    define_elementwise<by_vector<minimum>>("min"),
    define_elementwise<silu_of, 16>("silu"),
    define_elementwise<swiglu, 16>("swiglu"),
    define_elementwise<geglu, 20>("geglu"),
    define_elementwise<by_vector<sigmoid_of>, 20>("sigmoid"),
    define_elementwise<by_vector<tanh_of>, 24>("tanh"),
    define_elementwise<by_element<power>, 300>("pow"),
    define_elementwise<by_element<exp_of>, 150>("exp"),
    define_elementwise<by_element<log_of>, 150>("log"),
    define_elementwise<by_element<floor_of>, 50>("floor"),
    define_elementwise<by_element<cos_of>, 200>("cos"),
    define_elementwise<by_element<sin_of>, 200>("sin"),
};

}  // namespace
}  // namespace boostr
