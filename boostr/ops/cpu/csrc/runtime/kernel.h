// What a kernel declares about itself.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "runtime/team.h"
#include "runtime/tensor.h"

namespace boostr {

enum Accepts : unsigned {
  kFloats = 1 << kFloat32 | 1 << kBFloat16 | 1 << kFloat16,
  kOnlyFloat32 = 1 << kFloat32,
  kOnlyFloat64 = 1 << kFloat64,
  kOnlyInt32 = 1 << kInt32,
  kOnlyInt64 = 1 << kInt64,
  kIntegers = 1 << kInt64 | 1 << kInt32,
  kBools = 1 << kBool,
  kBytes = 1 << kByte,
  kAnyType = kFloats | kIntegers | kBools,
  kWritten = 1 << 8,
  kOptional = 1 << 9,
  kDense = 1 << 10,  // the last dimension has stride 1
};

struct Parameter {
  const char* name;
  // A letter for each dimension; equal letters must have equal sizes. A leading * stands for any
  // number of dimensions, and compares by their product.
  const char* shape;
  unsigned accepts;
};

// Carves working memory. With no memory behind it, it only measures.
class Scratch {
 public:
  explicit Scratch(char* memory = nullptr) : memory_(memory) {}

  template <class T = float>
  T* take(Index count) {
    const Index offset = used;
    used += round_up(count * Index{sizeof(T)}, 128);
    return memory_ ? reinterpret_cast<T*>(memory_ + offset) : nullptr;
  }

  Index used = 0;

 private:
  char* memory_;
};

struct Arguments {
  const Tensor* tensors;
  const double* scalars;
  Scratch local;   // this thread's own
  Scratch shared;  // the same for the whole team
};

// Refuses a call. Only for kernels' constructors, which are tried before any thread starts.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// For costs. Sizes that belong to one tensor can be multiplied; those of two could overflow.
inline Index capped_product(Index a, Index b) {
  return static_cast<Index>(std::min(static_cast<double>(a) * b, 0x1p60));
}

struct Kernel {
  const char* name;
  std::vector<Parameter> parameters;
  int scalars;
  Index (*measure)(Arguments&);  // checks the call, and gives its rough cost in cycles
  void (*run)(Arguments&, Team&);
};

inline std::vector<Kernel>& kernels() {
  static std::vector<Kernel> all;
  return all;
}

// Registers a class with a constructor from Arguments, `Index cycles()` and `void run(Team&)`.
// Every thread of the team constructs its own.
template <class Body>
bool define_kernel(const char* name, std::vector<Parameter> parameters, int scalars = 0) {
  kernels().push_back({name, std::move(parameters), scalars,
                       [](Arguments& arguments) { return Body(arguments).cycles(); },
                       [](Arguments& arguments, Team& team) { Body(arguments).run(team); }});
  return true;
}

}  // namespace boostr
