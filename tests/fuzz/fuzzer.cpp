// The libFuzzer target. At its end it prints how far each operation's calls got.
#include <array>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>

#include "trial.h"

namespace treadle::fuzz {
namespace {

// For each recipe, a count of each outcome.
std::vector<std::array<int64_t, 3>>& counts() {
  static std::vector<std::array<int64_t, 3>> all(recipes().size());
  return all;
}

void print_counts() {
  std::printf("%-26s %9s %9s %9s\n", "operation", "refused", "planned", "written");
  for (size_t index = 0; index < recipes().size(); ++index) {
    const auto [refused, planned, written] = counts()[index];
    std::printf("%-26s %9" PRId64 " %9" PRId64 " %9" PRId64 "\n", recipes()[index].name, refused,
                planned, written);
  }
}

}  // namespace
}  // namespace treadle::fuzz

extern "C" int LLVMFuzzerInitialize(int* /*count*/, char*** /*arguments*/) {
  treadle::fuzz::counts();  // so that it outlives the printing
  return std::atexit(treadle::fuzz::print_counts);
}

// The first byte chooses the operation and the threads.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace treadle::fuzz;
  if (size == 0) return 0;
  const size_t index = data[0] % recipes().size();
  const Outcome outcome = try_call(recipes()[index], {data + 1, size - 1},
                                   cpu_context(data[0] >= 192), {TREADLE_CPU, 0});
  ++counts()[index].at(static_cast<size_t>(outcome));
  return 0;
}
