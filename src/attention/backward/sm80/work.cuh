// What the parts of a block share: the kernel's arguments, the block's work and shared memory.
#pragma once

#include "attention/backward/sm80/plan.h"
#include "attention/scoring.cuh"
#include "cuda/swizzle.h"

namespace treadle::attention::backward::sm80 {

struct Arguments {
  Problem problem;
  Scratch scratch;
  Jobs jobs;
  Scales scales;
  InChunks in_chunks;
  cuda::Divisor group_size;
};

struct Work {
  KeyTile tile;
  Steps steps;
  int kv_head;
  int first_head;  // of its group
  unsigned place;  // of its job
};

template <Shape shape>
struct Shared {
  using ByKey = cuda::SwizzledTile<shape.key_rows, shape.head_dim>;
  using ByQuery = cuda::SwizzledTile<shape.query_rows, shape.head_dim>;
  using ByScore = cuda::SwizzledTile<shape.query_rows, shape.key_rows>;

  ByKey k, v;
  ByQuery q, d_out;
  ByScore weights;  // after dropout, but without its factor
  ByScore d_products;
  alignas(8) RowTerms terms[shape.query_rows];
  Work work;  // here it holds no registers between its uses
};

}  // namespace treadle::attention::backward::sm80
