// Structs that open with `struct_size`, which may come from an older or a newer header than ours.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>

#include "core/error.h"

namespace treadle {

// No struct comes near this, so a larger `struct_size` was never set.
inline constexpr size_t largest_struct_size = 4096;

template <class Struct>
void init_struct(Struct* destination, size_t struct_size, Struct defaults) noexcept {
  if (destination == nullptr) return;
  defaults.struct_size = struct_size;
  std::memset(destination, 0, struct_size);
  std::memcpy(destination, &defaults, std::min(struct_size, sizeof(Struct)));
}

// The caller's fields over the defaults.
template <class Struct>
Struct read_struct(const Struct* source, const char* name, Struct defaults = {}) {
  require(source != nullptr, name, " is null");
  const size_t size = source->struct_size;
  require(size >= sizeof(size_t) && size <= largest_struct_size && size % alignof(Struct) == 0,
          name, ".struct_size is ", size, ", but must be the size of the struct, such as ",
          sizeof(Struct));
  const std::span bytes(reinterpret_cast<const std::byte*>(source), size);
  for (size_t at = sizeof(Struct); at < size; ++at) {
    if (bytes[at] == std::byte{0}) continue;
    fail(TREADLE_UNSUPPORTED, name, " sets a field at byte ", at,
         ", which needs a newer library: this one knows ", sizeof(Struct), " bytes");
  }
  std::memcpy(&defaults, source, std::min(size, sizeof(Struct)));
  return defaults;
}

// Writes back as much of a struct from `read_struct` as the caller has room for.
template <class Struct>
void write_struct(Struct* destination, const Struct& value) {
  std::memcpy(destination, &value, std::min(value.struct_size, sizeof(Struct)));
}

}  // namespace treadle
