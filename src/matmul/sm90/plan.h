// What the Hopper kernel accepts, and the arguments that it gets.
#pragma once

#include <cstdint>

#include "core/device.h"
#include "cuda/sm90/row_map.h"
#include "matmul/problem.h"
#include "matmul/sm90/schedule.h"

namespace treadle::matmul::sm90 {

// A tile's rows of a, and its columns of b, are each loaded in halves, so that each block of a pair
// can load one for both.
inline constexpr int halves = pair_blocks;

// A warp finishes and stores this many rows and columns at a time.
inline constexpr int piece_rows = 16;
inline constexpr int piece_columns = 64;

// Coordinates and the numbers of tiles have 32 bits, with room to round up.
inline constexpr int64_t size_limit = int64_t{1} << 30;

// How results reach out.
enum class Store : uint8_t {
  tma,          // 16-bit rows, aligned and dense
  float_pairs,  // float32 rows, the same
  elements,     // any strides
};

struct Arguments {
  // For tiles of `width` columns of sums.
  Arguments(const Problem& problem, int width);

  cuda::sm90::RowMap a;
  cuda::sm90::RowMap b[halves];  // the gate's weights and the up projection's, or b twice
  cuda::sm90::RowMap out{};      // for `Store::tma`
  Product product;
  Schedule schedule;
  int64_t outer_stride;  // of out
  int64_t inner_stride;
  int steps;
  Store store;
};

// Batch axis 0 or 1, which has size 1 if the problem lacks it.
Axis batch_axis(const Problem& problem, int axis);

// A matrix of each product, whose rows are dense.
cuda::sm90::RowMap::Tensor tensor_of(const Problem& problem, const Matrix& matrix,
                                     int64_t Offsets::*operand, int64_t rows, int64_t columns);
cuda::sm90::RowMap::Tensor a_of(const Problem& problem);

// The up projection's, or b again.
const Matrix& second_weights(const Product& product);

// Why the kernel cannot serve the problem, or null if it can. What follows needs one that it can.
const char* refuse(const Problem& problem, const Device& device);

Extent extent_of(const Problem& problem);

// How many clusters run at once.
int clusters_of(const Device& device);

// Whether the kernel is faster than those that follow it in the tables.
bool pays(const Problem& problem, const Device& device);

// The part of a problem that gives `count` columns of out, from `first` on.
Problem columns_of(const Problem& problem, int first, int count);

}  // namespace treadle::matmul::sm90
