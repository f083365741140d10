// Holds the table of docs/support.md, which is the working directory's, to the kernels that the
// library chooses for devices that need not be here.
#include <gtest/gtest.h>

#include <algorithm>
#include <fstream>
#include <sstream>
#include <vector>

#include "calls.h"
#include "core/context.h"

namespace treadle::testing {
namespace {

enum Column : uint8_t { operations, kind, dtypes, x86, arm, turing, ampere_on, hopper, columns };

using Row = std::vector<std::string>;

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);) {
    part.erase(0, part.find_first_not_of(" `"));
    part.erase(part.find_last_not_of(" `") + 1);
    parts.push_back(part);
  }
  return parts;
}

// The row that speaks of each call in this dtype.
std::multimap<std::string, Row> rows_for(const std::string& dtype) {
  std::multimap<std::string, Row> rows;
  std::ifstream page("support.md");
  for (std::string line; std::getline(page, line);) {
    const Row row = split(line.starts_with("| `") ? line.substr(1) : "", '|');
    if (row.size() != columns) continue;
    const bool is_16_bit = row[dtypes] == "16-bit" && dtype != "float32";
    if (row[dtypes] != "all" && row[dtypes] != dtype && !is_16_bit) continue;
    for (const std::string& operation : split(row[operations], ',')) {
      rows.emplace(row[kind].empty() ? operation : operation + ", " + row[kind], row);
    }
  }
  return rows;
}

[[maybe_unused]] Device gpu(int capability, int code_version, int multiprocessors, int shared_kib) {
  return {.id = {TREADLE_CUDA, 0},
          .name = "sm_" + std::to_string(capability),
          .compute_capability = capability,
          .code_version = code_version,
          .multiprocessors = multiprocessors,
          .shared_bytes_per_sm = shared_kib << 10,
          .l2_bytes = 32 << 20,
          .has_cublaslt = true};
}

std::vector<std::pair<Column, Device>> devices() {
  return {
      {x86, {.name = "x86-64", .has_avx2 = true, .has_avx512 = true}},
      {arm, {.name = "AArch64", .has_neon = true}},
#ifdef TREADLE_WITH_CUDA
      {turing, gpu(75, 75, 40, 64)},
      {ampere_on, gpu(80, 80, 108, 164)},
      {ampere_on, gpu(89, 80, 128, 100)},
      {ampere_on, gpu(100, 80, 148, 228)},
      {hopper, gpu(90, 90, 132, 228)},
#endif
  };
}

// A GPU's cell has the first word of the kernel's name, and a CPU's only whether there is one.
std::string cell_for(const char* kernel, const Device& device) {
  if (kernel == nullptr) return "no";
  return device.is_gpu() ? split(kernel, '_').front() : "yes";
}

TEST(SupportTable, SaysWhatTheLibraryDoes) {
  const std::map<std::string, treadle_dtype> types{{"float16", {TREADLE_FLOAT, 16, 1}},
                                                   {"bfloat16", {TREADLE_BFLOAT, 16, 1}},
                                                   {"float32", {TREADLE_FLOAT, 32, 1}}};
  for (const auto& [name, dtype] : types) {
    const auto rows = rows_for(name);
    for (const auto& [column, device] : devices()) {
      treadle_context context(device);
      const auto calls = typical_calls(dtype, device.id);
      EXPECT_EQ(rows.size(), calls.size()) << name;
      for (const auto& [call, plan] : calls) {
        SCOPED_TRACE(::testing::Message() << call << " in " << name << " on " << device.name);
        ASSERT_EQ(rows.count(call), 1);
        EXPECT_EQ(rows.find(call)->second[column], cell_for(plan(&context), device));
      }
    }
  }
}

}  // namespace
}  // namespace treadle::testing
