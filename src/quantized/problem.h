// What kernels see of a valid `linear`, `gated_linear` or `dequantize` call on quantized weights.
#pragma once

#include <cstdint>

#include "matmul/problem.h"
#include "quantized/exl3.h"
#include "quantized/gguf.h"

namespace treadle::quantized {

using matmul::Epilogue;
using matmul::Matrix;
using matmul::Precision;

enum class Format : uint8_t { gguf, exl3 };

// A layer's [columns, depth] weight, as its file holds it.
struct Weight {
  Format format = Format::gguf;
  int64_t columns = 0;  // outputs
  int64_t depth = 0;    // inputs; for GGUF a multiple of the block

  // GGUF: a dense run of blocks for each output. Neither address nor stride need be even.
  // EXL3: a dense run of tiles for each 16 inputs. Both are even.
  const uint8_t* data = nullptr;
  int64_t row_bytes = 0;  // from one run to the next, of any sign; 0 if there is only one

  // GGUF
  gguf::Type type = gguf::Type::q8_0;

  // EXL3
  int half_bits = 0;  // twice the bits per weight
  exl3::Codebook codebook;
  const uint16_t* suh = nullptr;  // dense float16 [padded_depth()]
  const uint16_t* svh = nullptr;  // dense float16 [padded_columns()]

  TREADLE_HOST_DEVICE constexpr const uint8_t* row(int64_t index) const {
    return data + index * row_bytes;
  }

  // The sizes of EXL3's Z.
  TREADLE_HOST_DEVICE constexpr int64_t padded_depth() const {
    return round_up(depth, exl3::rotation);
  }
  TREADLE_HOST_DEVICE constexpr int64_t padded_columns() const {
    return round_up(columns, exl3::rotation);
  }

  // The tile of Z whose first input is 16 * tile_row, and whose first output 16 * tile_column.
  TREADLE_HOST_DEVICE const uint16_t* tile(int64_t tile_row, int64_t tile_column) const {
    return reinterpret_cast<const uint16_t*>(row(tile_row) +
                                             tile_column * exl3::tile_bytes(half_bits));
  }
};

// out = x @ weight^T + bias, or if it is gated, out = activation(x @ weight^T) * (x @ up^T).
struct Problem {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;  // never 0
  Matrix x;           // [rows, depth], of any float dtype and strides
  Weight weight;
  Weight up;   // of weight's format and sizes, but with a type, rate and codebook of its own
  Matrix out;  // [rows, columns], of x's dtype or float32, and any strides
  bool is_gated = false;
  Precision precision = Precision::exact;  // or, for a float32 x, tf32
  Epilogue epilogue;                       // a bias, or if it is gated an activation, or nothing

  // Leading axes of x and out that no one stride walks. Kernels ignore it: they are run once for
  // each of its indices, and when asked whether they serve it see its least aligned x and out.
  matmul::Batch batch;
  matmul::Offsets shown;  // where those lie in the batch

  bool empty() const { return rows == 0 || columns == 0; }

  TREADLE_HOST_DEVICE constexpr Format format() const { return weight.format; }
  TREADLE_HOST_DEVICE constexpr int projections() const { return is_gated ? 2 : 1; }
  TREADLE_HOST_DEVICE constexpr const Weight& projection(int index) const {
    return index == 0 ? weight : up;
  }
};

namespace dequantize {

// out = the dense weight that gives the same layer: for EXL3, diag(svh) B Z^T B diag(suh) without
// its padding. Each element is rounded once, from float32.
struct Problem {
  Weight weight;
  Matrix out;  // [columns, depth], of any float dtype and strides

  // EXL3 only: out is Z^T itself, [padded_columns(), padded_depth()].
  bool is_rotated = false;

  bool empty() const { return weight.columns == 0; }
};

}  // namespace dequantize
}  // namespace treadle::quantized
