// The C interface that library.py loads. A function that can fail returns its error, or null.
#include <cstring>
#include <new>
#include <string>

#include "runtime/plan.h"
#include "runtime/threads.h"

#define BOOSTR_API extern "C" __attribute__((visibility("default")))

namespace boostr {
namespace {

template <class Action>
const char* guarded(Action action) {
  thread_local std::string message;
  try {
    action();
    return nullptr;
  } catch (const std::bad_alloc&) {
    return "out of memory";
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

}  // namespace

BOOSTR_API void boostr_use_openmp(decltype(OpenMp::parallel) parallel, int (*thread_number)(),
                                  int (*thread_count)()) {
  use_openmp({parallel, thread_number, thread_count});
}

// Null past the last kernel.
BOOSTR_API const char* boostr_kernel_name(Index number) {
  const bool known = number >= 0 && number < static_cast<Index>(kernels().size());
  return known ? kernels()[number].name : nullptr;
}

BOOSTR_API const char* boostr_run(const Index* words, Index count, Index threads) {
  return guarded([&] { Plan(words, count).run(threads, nullptr); });
}

// `temporaries` holds the start and end of each buffer that only the plan uses.
BOOSTR_API const char* boostr_new_plan(const Index* words, Index count, const Bytes* temporaries,
                                       Index temporary_count, Plan** result) {
  return guarded([&] {
    auto plan = std::make_unique<Plan>(words, count);
    plan->pack({temporaries, temporaries + temporary_count});
    *result = plan.release();
  });
}

BOOSTR_API const char* boostr_run_plan(const Plan* plan, Index threads, double* seconds) {
  return guarded([&] { plan->run(threads, seconds); });
}

BOOSTR_API Index boostr_plan_barriers(const Plan* plan) { return plan->barriers(); }

BOOSTR_API void boostr_free_plan(Plan* plan) { delete plan; }

}  // namespace boostr
