// The register tile of the packed CPU kernels, and the sizes of what it multiplies.
#pragma once

#include <cstdint>

#include "cpu/scratch.h"
#include "cpu/vector.h"
#include "matmul/cpu/blocks.h"
#include "matmul/cpu/prefetcher.h"

namespace treadle::matmul::inline TREADLE_ISA {

// A tile's sums fill three quarters of the registers. At the bottom edge it loses a third at a
// time.
inline constexpr int tile_vectors = 2;
inline constexpr int tile_columns = tile_vectors * cpu::lanes;
inline constexpr int tile_rows = cpu::registers * 3 / 4 / tile_vectors;
inline constexpr int row_step = tile_rows / 3;

inline constexpr int64_t slice_depth = 256;
inline constexpr int64_t max_block_size = 512;

// Pitches are kept off powers of two, at which a tile's rows would share a cache set.
inline constexpr int64_t line_floats = cpu::cache_line_bytes / sizeof(float);
inline constexpr int64_t a_pitch = slice_depth + line_floats;

// How often, along the depth, a tile asks for some of what will be copied next.
inline constexpr int64_t prefetch_depth = 32;

// How often `multiply_panel` steps each of its prefetchers.
constexpr int64_t prefetch_steps(int64_t rows, int64_t depth) {
  return ceil_div(rows, tile_rows) * ceil_div(depth, prefetch_depth);
}

// sums (+)= a [rows, depth] @ panel [depth, tile_columns], where a's rows are `a_pitch` apart and
// their number is a multiple of `row_step`.
void multiply_panel(const float* a, int64_t rows, const float* panel, int64_t depth, Floats sums,
                    bool is_first, Prefetcher& next_slice, Prefetcher& next_panel);

}  // namespace treadle::matmul::inline TREADLE_ISA
