// Shares the elements of `Loops` among threads, as runs of neighbouring columns.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "core/loops.h"
#include "cpu/threads.h"

namespace treadle::cpu {

template <size_t operands>
struct Run {
  Offsets<operands> offsets{};  // of its first element
  int64_t column = 0;
  int64_t count = 0;
};

// Visits elements `begin` up to `end`, counted row after row, in runs of at most `longest`.
template <size_t operands, class Visitor>
void for_each_run(const Loops<operands>& loops, int64_t begin, int64_t end, int64_t longest,
                  const Visitor& visit) {
  Run<operands> run;
  std::array<int64_t, max_rank> index{};
  const auto move = [&](int level, int64_t steps) {
    index[level] += steps;
    for (size_t operand = 0; operand < operands; ++operand) {
      run.offsets[operand] += steps * loops.loop[level].stride[operand];
    }
  };
  for (int64_t level = 0, rest = begin; rest > 0; rest /= loops.loop[level++].size) {
    move(static_cast<int>(level), rest % loops.loop[level].size);
  }

  for (int64_t at = begin; at < end; at += run.count) {
    run.column = index[0];
    run.count = std::min({longest, loops.columns() - run.column, end - at});
    visit(run);
    move(0, run.count);
    for (int level = 0; level + 1 < loops.depth && index[level] == loops.loop[level].size;
         ++level) {
      move(level, -index[level]);
      move(level + 1, 1);
    }
  }
}

// Calls `body(begin, end)` once on each thread, with even shares of the elements. Shares meet at
// multiples of `granule`.
template <class Body>
void share_elements(const Device& device, int64_t elements, int64_t granule, const Body& body) {
  constexpr double nanoseconds_per_element = 0.5;
  const int threads = threads_for(device, nanoseconds_per_element * static_cast<double>(elements));
  parallel_ranges(threads, ceil_div(elements, granule), [&](int64_t begin, int64_t end) {
    body(begin * granule, std::min(end * granule, elements));
  });
}

// Asks for the memory that a stream will reach soon. The hardware's own prefetcher stops at the end
// of each page.
[[gnu::always_inline]] inline void prefetch_ahead(const void* position) {
  constexpr uintptr_t distance = 2048;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the address may lie outside the tensor
  __builtin_prefetch(
      reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(position) + distance));
}

}  // namespace treadle::cpu
