// TMA's description of a [batch, row, head, channel] tensor of 16-bit elements.
#pragma once

#include <cuda.h>

#include <array>
#include <cstdint>

#include "core/integer.h"

namespace treadle::cuda::sm90 {

// Rows [first, first + count) of one head, which are no more than a map's box holds.
struct Box {
  int batch;
  int head;
  int first;
  int count;
};

// TMA clips a box only at the end of an axis: what lies beyond reads as zeros and is not written.
// That suits a dense batch. A ragged map clips after any `count` rows, so that a sequence never
// sees its neighbour or its padding. It counts rows through the whole batch, and splits that axis
// in three:
//
//   axis     stride   size         coordinate
//   clip     +row     span         span - count     the box leaves it after `count` rows
//   end      +row     rows + 1     first + count
//   rewind   -row     span + 1     span             takes back what `clip` added
//
// Strides are unsigned, so -row is taken modulo 2^64 / span. Moving the base back by `span` rows
// instead would fault, since the base must be mapped.
struct RowMap {
  struct Axis {
    int64_t size;
    int64_t stride;  // in elements
  };

  struct Tensor {
    void* data;
    Axis batch, row, head;
    int channels;
    bool ragged;
  };

  static constexpr int rank = 5;
  static constexpr int span = 1 << 30;

  // How much the L2 fetches from memory when a load misses it.
  enum class Fetch : uint8_t { one_line, two_lines };

  // Why TMA cannot address the tensor, as a literal, or null if it can.
  static const char* refuse(const Tensor& tensor);

  // Finds the driver's encoder. Once, before `of`.
  static void prepare();

  // For a box of `box_rows` by one panel of a `SwizzledTile`. Channels past the last are zeros too.
  static RowMap of(const Tensor& tensor, int box_rows, int panel_columns,
                   Fetch fetch = Fetch::one_line);

  TREADLE_HOST_DEVICE constexpr std::array<int32_t, rank> coordinates(Box box, int column) const {
    if (ragged)
      return {column, span - box.count, box.batch * batch_rows + box.first + box.count, box.head,
              span};
    return {column, box.first, 0, box.head, box.batch};
  }

  CUtensorMap map;
  bool ragged;
  int batch_rows;  // of a ragged map: the batch stride in rows
};

}  // namespace treadle::cuda::sm90
