// A caller's K or V cache, plain or quantized, after the checks that every operation makes.
#pragma once

#include <cstdint>

#include "core/quantized.h"
#include "core/tensor.h"

namespace treadle {

struct Cache {
  Tensor values;  // if quantized, of bytes
  Tensor scales;  // absent if plain; else float16 for each group, or one float32
  CacheFormat format = CacheFormat::plain;
  bool rotated = false;

  bool is_quantized() const { return format != CacheFormat::plain; }
  bool has_groups() const { return scales && scales.dtype == DType::float16; }

  // In channels, whatever the format. The values have at least one axis.
  int64_t head_dim() const {
    return values.shape[values.rank - 1] * (format == CacheFormat::int4 ? 2 : 1);
  }
};

// Checks a cache's values and scales against each other. The names are those of messages, such as
// "k" and "k.scales".
Cache read_cache(const treadle_tensor* values, const treadle_quantization& quantization,
                 const char* name, const char* scales_name, const TensorReader& reader);

// Requires a plain cache to have the dtype of `partner`, and a quantized one's partner 16 bits.
void require_partner(const Cache& cache, const Tensor& partner);

}  // namespace treadle
