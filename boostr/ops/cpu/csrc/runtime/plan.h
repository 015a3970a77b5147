// Kernel calls that run in order, inside one parallel region.
#pragma once

#include <memory>
#include <vector>

#include "runtime/kernel.h"

namespace boostr {

struct Call {
  const Kernel* kernel;
  Index first_tensor, first_scalar;  // in the plan's lists
  bool solo = false;                 // too small to share: the first thread runs it alone
  bool uses_shared = false;          // scratch
  bool waits = false;                // at a barrier, before it starts
};

struct Bytes {
  char* begin;
  char* end;

  bool overlaps(const Bytes& other) const { return begin < other.end && other.begin < end; }
};

class Memory {
 public:
  // At least this many bytes, aligned to a pair of cache lines. Growing loses the contents.
  char* reserve(Index bytes);

 private:
  std::unique_ptr<char[]> memory_;
  Index size_ = 0;
};

class Plan {
 public:
  // Decodes and checks calls, laid out as `encode` in library.py describes. Throws
  // std::invalid_argument.
  Plan(const Index* words, Index count);

  // Moves buffers that only these calls use into one small block, which then stays in cache.
  void pack(std::vector<Bytes> temporaries);

  // Adds each call's time to `seconds`, unless that is null. Throws if a kernel met bad data.
  // `threads` is exactly so many or, if negative, up to so many: fewer while the machine is busy.
  void run(int threads, double* seconds) const;

  Index barriers() const;

 private:
  void append(const Kernel& kernel);
  void place_barriers();

  std::vector<Call> calls_;
  std::vector<Tensor> tensors_;
  std::vector<double> scalars_;
  Index local_bytes_ = 0, shared_bytes_ = 0;
  Memory temporaries_;
};

}  // namespace boostr
