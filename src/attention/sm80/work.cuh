// What the parts of a block share: the kernel's arguments, the block's work and shared memory.
#pragma once

#include "attention/cuda/slots.h"
#include "attention/scoring.cuh"
#include "attention/sm80/plan.h"
#include "cuda/swizzle.h"

namespace treadle::attention::sm80 {

struct Arguments {
  Problem problem;
  Jobs jobs;
  Scales scales;
  InChunks in_chunks;
  unsigned group_size;
  Fault* fault;
};

struct Work {
  QueryTile tile;
  int head = 0;
  int first_channel = 0;  // of its slab of the values
  float sink = 0;
  float slope = 0;

  template <Shape shape>
  __device__ __forceinline__ static Work of(const Problem& problem, Job job) {
    Work work{.tile = Slots<shape.query_rows()>(problem)[job.slot],
              .head = static_cast<int>(job.head),
              .first_channel = shape.general ? static_cast<int>(job.slab) * shape.value_dim : 0};
    if (work.tile.live > 0) {
      work.sink = problem.sink(work.tile.batch, work.head);
      if (shape.general) work.slope = problem.scores.slope(work.tile.batch, work.head);
    }
    return work;
  }
};

template <Shape shape>
struct Shared {
  using Queries = cuda::SwizzledTile<shape.query_rows(), shape.head_dim>;
  using Keys = cuda::SwizzledTile<shape.key_rows, shape.head_dim>;
  using Values = cuda::SwizzledTile<shape.key_rows, shape.value_dim>;

  Queries queries;
  Keys keys[shape.stages];
  Values values[shape.stages];
};

}  // namespace treadle::attention::sm80
