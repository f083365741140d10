// Makes one call from a fuzzer's bytes, and checks what the C ABI promises of every call.
#pragma once

#include "recipes.h"

namespace treadle::fuzz {

const std::vector<Recipe>& recipes();

enum class Outcome : uint8_t {
  refused,
  planned,  // too large to run, on a GPU, or with nothing to write
  written,
};

// Throws std::logic_error if the library breaks a promise. On a GPU no kernel is launched.
Outcome try_call(const Recipe& recipe, std::span<const uint8_t> bytes, treadle_context* context,
                 treadle_device device);

// A context on the CPU with one thread, or one with several. Both last for good.
treadle_context* cpu_context(bool has_threads);

}  // namespace treadle::fuzz
