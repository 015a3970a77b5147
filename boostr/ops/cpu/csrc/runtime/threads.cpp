#include "runtime/threads.h"

#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "runtime/team.h"

namespace boostr {
namespace {

OpenMp openmp{};

struct Region {
  RegionBody body;
  void* data;
};

// For where torch has no OpenMP. Each calling thread has its own, so callers never queue.
class Pool {
 public:
  const pid_t owner = getpid();

  ~Pool() {
    announce({}, -1);
    for (std::thread& worker : workers_) worker.join();
  }

  void run(int threads, Region region) {
    try {
      while (size() < threads) workers_.emplace_back(&Pool::serve, this, size(), round_.load());
    } catch (const std::system_error&) {
      threads = size();  // the system grants no more
    }
    busy_.store(threads - 1, std::memory_order_relaxed);
    announce(region, threads);
    region.body(region.data, 0, threads);
    wait_until([&] { return busy_.load(std::memory_order_acquire) == 0; });
  }

 private:
  int size() const { return static_cast<int>(workers_.size()) + 1; }

  void announce(Region region, int threads) {
    {
      std::lock_guard lock(mutex_);
      region_ = region;
      threads_ = threads;
      ++round_;
    }
    wake_.notify_all();
  }

  void serve(int rank, Index seen) {
    for (;;) {
      // The next region usually follows within a millisecond, too soon to be worth a sleep.
      int patience = 3000;
      wait_until([&] { return round_.load() != seen || --patience == 0; });
      std::unique_lock lock(mutex_);
      wake_.wait(lock, [&] { return round_.load() != seen; });
      seen = round_.load();
      const Region region = region_;
      const int threads = threads_;
      lock.unlock();
      if (threads < 0) return;
      if (rank >= threads) continue;
      region.body(region.data, rank, threads);
      busy_.fetch_sub(1, std::memory_order_release);
    }
  }

  std::vector<std::thread> workers_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::atomic<Index> round_{0};
  std::atomic<int> busy_{0};
  Region region_{};
  int threads_ = 0;  // -1 ends the workers
};

// A forked child inherits the pool without its threads, and must not wait for them.
struct EndPool {
  void operator()(Pool* pool) const {
    if (pool->owner == getpid()) delete pool;
  }
};

}  // namespace

void use_openmp(OpenMp runtime) { openmp = runtime; }

void run_region(int threads, RegionBody body, void* data) {
  if (threads <= 1) return body(data, 0, 1);
  Region region{body, data};
  if (openmp.parallel) {
    const auto enter = [](void* opaque) {
      const Region& entered = *static_cast<Region*>(opaque);
      entered.body(entered.data, openmp.thread_number(), openmp.thread_count());
    };
    return openmp.parallel(enter, &region, threads, 0);
  }
  thread_local std::unique_ptr<Pool, EndPool> pool;
  if (!pool || pool->owner != getpid()) pool.reset(new Pool);
  pool->run(threads, region);
}

}  // namespace boostr
