// Reading a model's folder as Transformers writes it: config.json, and safetensors files.
#pragma once

#include <treadle/treadle.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "device.h"

namespace decoder {

struct Config {
  int64_t vocabulary, hidden, intermediate, layers, heads, kv_heads, head_dim;
  int64_t context;  // the longest sequence
  int64_t window;   // the most tokens that one sees, itself included
  double norm_eps;
  bool tied_embeddings;
  std::vector<double> frequencies;  // of each pair of a head's channels, in radians a token
};

using Shape = std::vector<int64_t>;

struct Weights {
  treadle_dtype dtype;

  // Puts the named tensor, which must have this shape, in the device's memory.
  std::function<void(const std::string& name, const Shape& shape, std::byte* to)> read;
};

// Both throw on a file that is damaged, or that describes a model which the decoder cannot run.
Config read_config(const std::filesystem::path& file);
Weights open_weights(const std::filesystem::path& folder, Device& device);

}  // namespace decoder
