#include "cpu/threads.h"

#ifdef _OPENMP
#include <omp.h>

#include <exception>
#ifndef _WIN32
#include <pthread.h>
#endif
#endif

namespace treadle::cpu {

int threads_for(const Device& device, double nanoseconds) {
  // Several times what it costs to start and join a team of spinning OpenMP threads.
  constexpr double least_worth_sharing = 20'000;
  return nanoseconds < least_worth_sharing ? 1 : thread_count(device);
}

#ifdef _OPENMP

namespace {

// A forked child inherits libgomp's record of its threads but not the threads, and waits forever.
std::atomic<bool> is_forked_child = false;
#ifndef _WIN32
[[maybe_unused]] const int fork_watch =
    pthread_atfork(nullptr, nullptr, [] { is_forked_child = true; });
#endif

}  // namespace

int thread_count(const Device& device) {
  if (is_forked_child || omp_in_parallel() != 0) return 1;
  return device.threads > 0 ? device.threads : omp_get_max_threads();
}

void run_team(int threads, TeamTask task, const void* closure) {
  if (is_forked_child) return task(closure, 0, 1);
  std::exception_ptr failure;
  std::atomic<bool> has_failed = false;
#pragma omp parallel num_threads(threads)
  {
    try {
      task(closure, omp_get_thread_num(), omp_get_num_threads());
    } catch (...) {
      if (!has_failed.exchange(true)) failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

#else

int thread_count(const Device& /*device*/) { return 1; }

void run_team(int /*threads*/, TeamTask task, const void* closure) { task(closure, 0, 1); }

#endif

}  // namespace treadle::cpu
