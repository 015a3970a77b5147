// Runs a plan.
#include <chrono>

#include "runtime/contention.h"
#include "runtime/plan.h"
#include "runtime/threads.h"

namespace boostr {

char* Memory::reserve(Index bytes) {
  if (!memory_ || bytes > size_) {
    memory_.reset();
    memory_.reset(new char[bytes + 128]);
    size_ = bytes;
  }
  return memory_.get() + -reinterpret_cast<std::uintptr_t>(memory_.get()) % 128;
}

void Plan::run(int threads, double* seconds) const {
  const auto solo = [](const Call& call) { return call.solo; };
  if (threads == 0 || std::all_of(calls_.begin(), calls_.end(), solo)) threads = 1;
  thread_local Contention contention;
  const bool adapts = threads < -1;
  threads = adapts ? contention.team_size(-threads) : std::abs(threads);
  std::atomic<Index> running{0};  // nanoseconds of processor time, over the threads
  int granted = threads;
  thread_local Memory working;  // the caller's, so that concurrent callers share nothing
  char* const scratch = working.reserve(shared_bytes_ + threads * local_bytes_);
  Team::Shared shared;

  auto body = [&](int rank, int size) {
    using Clock = std::chrono::steady_clock;
    Team team(shared, rank, size), alone = team.alone();
    char* const local = scratch + shared_bytes_ + rank * local_bytes_;
    const bool timed = seconds && rank == 0;
    const double start = adapts ? seconds_of(CLOCK_THREAD_CPUTIME_ID) : 0;
    Clock::time_point mark = timed ? Clock::now() : Clock::time_point();
    for (std::size_t i = 0; i < calls_.size(); ++i) {
      const Call& call = calls_[i];
      if (!call.solo || rank == 0) {
        Arguments arguments{tensors_.data() + call.first_tensor,
                            scalars_.data() + call.first_scalar, Scratch(local), Scratch(scratch)};
        call.kernel->run(arguments, call.solo ? alone : team);
      }
      if (i + 1 < calls_.size() && calls_[i + 1].waits) team.barrier();
      if (timed) {
        const Clock::time_point now = Clock::now();
        seconds[i] += std::chrono::duration<double>(now - mark).count();
        mark = now;
      }
    }
    if (adapts) {
      team.barrier();  // so that the wait for a slower thread counts as running
      running += static_cast<Index>(1e9 * (seconds_of(CLOCK_THREAD_CPUTIME_ID) - start));
      if (rank == 0) granted = size;
    }
  };
  const auto enter = [](void* data, int rank, int size) {
    (*static_cast<decltype(body)*>(data))(rank, size);
  };
  const double start = adapts ? seconds_of(CLOCK_MONOTONIC) : 0;
  run_region(threads, enter, &body);
  if (adapts) contention.note(granted, seconds_of(CLOCK_MONOTONIC) - start, 1e-9 * running);
  if (const char* error = shared.error.load()) throw std::invalid_argument(error);
}

}  // namespace boostr
