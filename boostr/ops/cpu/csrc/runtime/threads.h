// Starts a parallel region.
#pragma once

namespace boostr {

// The entry points of the OpenMP runtime that torch loaded. A second pool would fight its threads.
struct OpenMp {
  void (*parallel)(void (*)(void*), void*, unsigned, unsigned);
  int (*thread_number)();
  int (*thread_count)();
};

// With null entry points, regions run on a private pool.
void use_openmp(OpenMp runtime);

using RegionBody = void (*)(void* data, int rank, int size);

// Runs `body` on up to `threads` threads, the caller's among them, and waits for all.
void run_region(int threads, RegionBody body, void* data);

}  // namespace boostr
