#include "core/cache.h"

#include "core/error.h"

namespace treadle {
namespace {

CacheFormat format_of(int32_t format, const char* name) {
  if (format == TREADLE_CACHE_INT8) return CacheFormat::int8;
  if (format == TREADLE_CACHE_INT4) return CacheFormat::int4;
  if (format == TREADLE_CACHE_FP8) return CacheFormat::fp8;
  require(format == TREADLE_CACHE_PLAIN, name, " has format ", format,
          ", but must have one of the TREADLE_CACHE_ constants");
  return CacheFormat::plain;
}

void check_values(const Cache& cache) {
  const Tensor& values = cache.values;
  const auto require_type = [&](bool fits, const char* wanted) {
    if (fits) return;
    fail(TREADLE_INVALID_DTYPE, values.name, " is ", values.dtype, ", but in format ", wanted);
  };
  if (cache.format == CacheFormat::int8) {
    require_type(values.dtype == DType::int8, "int8 it must be int8");
  } else if (cache.format == CacheFormat::int4) {
    require_type(values.dtype == DType::uint8, "int4 it must be uint8");
  } else {
    require_type(values.dtype == DType::float8 || values.dtype == DType::uint8,
                 "fp8 it must be float8_e4m3fn or uint8");
  }
  require(values.rank >= 1, values.name, " has no axes, but must have its channels on the last");
  require(cache.head_dim() % cache_group == 0, values.name, " has head size ", cache.head_dim(),
          ", but that of a quantized cache must be a multiple of ", cache_group);
}

void check_scales(const Cache& cache) {
  const Tensor& scales = cache.scales;
  if (cache.format == CacheFormat::fp8 && scales.dtype == DType::float32) {
    require(scales.elements() == 1, scales.name, " has shape ", scales.sizes(),
            ", but a float32 scale must have one element");
    return;
  }
  require_dtype(scales, DType::float16);
  auto shape = cache.values.shape;
  shape[cache.values.rank - 1] = cache.head_dim() / cache_group;
  require_shape(scales, std::span(shape).first(cache.values.rank));
}

}  // namespace

Cache read_cache(const treadle_tensor* values, const treadle_quantization& quantization,
                 const char* name, const char* scales_name, const TensorReader& reader) {
  Cache cache{.values = reader.required(values, name),
              .format = format_of(quantization.format, name),
              .rotated = quantization.rotated != 0};
  if (!cache.is_quantized()) {
    require(quantization.scales == nullptr && !cache.rotated, name,
            " has scales or is rotated, but its format is TREADLE_CACHE_PLAIN");
    return cache;
  }
  cache.scales = reader.required(quantization.scales, scales_name);
  check_values(cache);
  check_scales(cache);
  return cache;
}

void require_partner(const Cache& cache, const Tensor& partner) {
  if (!cache.is_quantized()) return require_same_dtype(cache.values, partner);
  if (partner.dtype == DType::float16 || partner.dtype == DType::bfloat16) return;
  fail(TREADLE_INVALID_DTYPE, partner.name, " is ", partner.dtype,
       ", but must be float16 or bfloat16 since ", cache.values.name, " is quantized");
}

}  // namespace treadle
