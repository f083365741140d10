// Parallel loops on the host program's OpenMP threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "core/device.h"

namespace treadle::cpu {

// How many threads a call on this device would use now: one without OpenMP, inside another parallel
// region, or in a forked child.
int thread_count(const Device& device);

// How many to use for work that would take one thread about this long: one or all, because libgomp
// ends the threads that a smaller team leaves out, and must then start them again.
int threads_for(const Device& device, double nanoseconds);

using TeamTask = void (*)(const void* closure, int member, int members);

// Runs the task on up to `threads` threads, the caller among them, and then throws the first
// exception that any of them threw.
void run_team(int threads, TeamTask task, const void* closure);

// Calls `body(member, members)` once on each thread of a team, which may be smaller than asked for.
template <class Body>
void parallel(int threads, const Body& body) {
  if (threads <= 1) return body(0, 1);
  const TeamTask task = [](const void* closure, int member, int members) {
    (*static_cast<const Body*>(closure))(member, members);
  };
  run_team(threads, task, &body);
}

// Calls `body(index)` for each index below `count`. Indices go out in order to whichever thread is
// free, so put the longest tasks first.
template <class Body>
void parallel_for(int threads, int64_t count, const Body& body) {
  std::atomic<int64_t> next = 0;
  parallel(count > 1 ? threads : 1, [&](int, int) {
    for (int64_t index = next++; index < count; index = next++) body(index);
  });
}

// Calls `body(begin, end)` once on each thread, with even shares of the indices below `count`.
template <class Body>
void parallel_ranges(int threads, int64_t count, const Body& body) {
  parallel(count > 1 ? threads : 1, [&](int64_t member, int members) {
    const int64_t share = count / members;
    const int64_t extra = count % members;
    const int64_t begin = member * share + std::min(member, extra);
    const int64_t end = begin + share + (member < extra ? 1 : 0);
    if (begin < end) body(begin, end);
  });
}

}  // namespace treadle::cpu
