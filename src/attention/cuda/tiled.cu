// Attention on any GPU, for any dtype, head size, strides and options. A block takes a tile of one
// head's queries and walks their keys a tile at a time, with an online softmax. Both products are
// float32 multiply-adds in registers, fed from two square tiles of shared memory. It never
// splits keys, and its tiles follow from a sequence's own lengths, so it is always batch-invariant.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numbers>

#include "attention/cuda/faults.cuh"
#include "attention/cuda/slots.h"
#include "attention/cuda/tiled_loads.cuh"
#include "attention/cuda/tiled_products.cuh"
#include "attention/kernels.h"
#include "cuda/element.cuh"
#include "cuda/lane_sum.cuh"
#include "cuda/launch.cuh"

namespace treadle::attention {
namespace {

using namespace tiled;

// A block sums this many tiles of the output's channels, which is what its registers hold. Wider
// values are cut into slabs, and each slab's block computes the scores again.
constexpr int slab_tiles = 2;
constexpr int slab_channels = slab_tiles * side;

// More jobs than this take several launches.
constexpr int64_t max_blocks = 1 << 20;

struct Params {
  Problem problem;
  int slabs;
  int64_t slots;
  int64_t first_job;  // a job is one slot, slab and head, and a block does one

  // scale = sign * magnitude. The magnitude is positive, and is applied after the row's maximum has
  // been subtracted, so no scale overflows a score and huge scores leave no rounding residue.
  // Score options need scaled scores, so with them `sign` is all of the scale.
  float sign;
  float magnitude;

  Fault* fault;
};

// One row's softmax over the keys so far.
struct Softmax {
  float maximum = -INFINITY;
  float own_sum = 0;  // of this thread's weights

  // Turns scores into weights, and returns the factor that brings earlier weights to their scale.
  __device__ float update(float (&scores)[patch], float magnitude) {
    const float previous = maximum;
#pragma unroll
    for (const float score : scores) maximum = fmaxf(maximum, score);
    maximum = cuda::reduce_lanes<team>(maximum, [](float x, float y) { return fmaxf(x, y); });

    const float base = maximum == -INFINITY ? 0 : maximum;
    const float to_exponent = magnitude * std::numbers::log2e_v<float>;
    const float correction = exp2f((previous - base) * to_exponent);
    own_sum *= correction;
#pragma unroll
    for (float& score : scores) {
      score = exp2f((score - base) * to_exponent);
      own_sum += score;
    }
    return correction;
  }

  __device__ float sum() const { return cuda::lane_sum<team>(own_sum); }
};

// Calls `change(value, query, key)` for this thread's scores or weights that `band` shows. They lie
// in shared memory, so that this loop need not be unrolled and costs plain calls no registers.
template <class Change>
__device__ void change_visible(Tile& values, const QueryTile& tile, int first_key,
                               const Change& change) {
#pragma unroll 1
  for (int at = 0; at < patch * patch; ++at) {
    const int row = own_row(at / patch);
    const int key = first_key + own_key(at % patch);
    if (row < tile.live && key >= tile.band.key_begin(row) && key < tile.band.key_end(row)) {
      change(element(values, row, key - first_key), tile.first_query + row, key);
    }
  }
}

// `is_cached` if k and v are paged, or either is quantized.
template <class Element, bool is_cached>
__device__ void attend(const Params& params, const QueryTile& tile, int head, int first_channel) {
  __shared__ Tile left;   // queries, then weights
  __shared__ Tile right;  // keys, then values
  __shared__ KeyPlaces places;

  const Problem& problem = params.problem;
  const int kv_head = head / problem.group_size();
  const ScoreOptions& options = problem.scores;
  const int queries = tile.live;
  const int keys = queries > 0 ? tile.band.key_end(queries - 1) : 0;
  const auto source = [&](const View& view, int first_row, int at_head, int rows, int channels) {
    return Source<Element>{view, view.at<Element>(tile.batch, first_row, at_head), rows, channels};
  };
  const auto q = source(problem.q, tile.queries.first, head, queries, problem.head_dim);
  const auto keyed = [&](const View& view, const Quantization& storage, int channels) {
    if constexpr (is_cached) {
      return CacheSource<Element>{view, storage, places, kv_head, channels};
    } else {
      return source(view, tile.keys.first, kv_head, keys, channels);
    }
  };
  const auto k = keyed(problem.k, problem.k_storage, problem.head_dim);
  const auto v = keyed(problem.v, problem.v_storage, problem.value_dim);
  const bool has_rows = own_row(0) < queries;

  Softmax softmax[patch];
  Patch sums[slab_tiles]{};
  for (int first_key = tile.band.key_begin(0); first_key < keys; first_key += side) {
    if (options.block_mask && !shows_any(options.block_mask, tile, head, first_key, keys)) continue;
    if (is_cached) find_keys(places, problem.page_table, tile, first_key, keys, params.fault);

    // scores = q k^T
    Patch scores{};
    for (int channel = 0; channel < q.channels; channel += side) {
      __syncthreads();
      q.copy(left, 0, channel);
      k.copy(right, first_key, channel);
      __syncthreads();
      if (has_rows) add_scores(scores, left, right, min(q.channels - channel, side));
    }

    // scores = options(mask(scores))
    __syncthreads();
#pragma unroll
    for (int i = 0; i < patch; ++i) {
      const int begin = tile.band.key_begin(own_row(i)) - first_key;
      const int end = own_row(i) < queries ? tile.band.key_end(own_row(i)) - first_key : 0;
#pragma unroll
      for (int j = 0; j < patch; ++j) {
        const bool visible = own_key(j) >= begin && own_key(j) < end;
        element(left, own_row(i), own_key(j)) = visible ? params.sign * scores[i][j] : -INFINITY;
      }
    }
    if (options.any()) {
      change_visible(left, tile, first_key, [&](float& score, int query, int key) {
        score = options.apply(score, tile.batch, head, query, key, tile.diagonal);
      });
    }

    // weights = dropout(softmax(scores))
#pragma unroll
    for (int i = 0; i < patch; ++i) {
#pragma unroll
      for (int j = 0; j < patch; ++j) scores[i][j] = element(left, own_row(i), own_key(j));
      const float correction = softmax[i].update(scores[i], params.magnitude);
#pragma unroll
      for (int j = 0; j < patch; ++j) {
        element(left, own_row(i), own_key(j)) = scores[i][j];
#pragma unroll
        for (Patch& part : sums) part[i][j] *= correction;
      }
    }
    if (const Dropout& dropout = options.dropout) {
      change_visible(left, tile, first_key, [&](float& weight, int query, int key) {
        if (!dropout.keeps(dropout.seed(), tile.batch, head, query + dropout.q_offset,
                           key + dropout.k_offset)) {
          weight = 0;
        }
      });
    }

    // sums += weights v
#pragma unroll
    for (int part = 0; part < slab_tiles; ++part) {
      const int channel = first_channel + part * side;
      if (channel >= v.channels) break;
      if (part > 0) __syncthreads();
      v.copy(right, first_key, channel);
      __syncthreads();
      if (has_rows) add_values(sums[part], left, right, min(keys - first_key, side));
    }
  }

  // out = sums / sum
#pragma unroll
  for (int i = 0; i < patch; ++i) {
    const float sum = softmax[i].sum();
    if (own_row(i) >= tile.queries.count) continue;
    const RowTotal total(softmax[i].maximum * params.magnitude, sum,
                         own_row(i) < queries ? problem.sink(tile.batch, head) : -INFINITY);
    const float factor = total.factor * options.dropout.factor;
    const int row = tile.queries.first + own_row(i);
    const int64_t out = problem.out.index(tile.batch, row, head);
#pragma unroll
    for (int at = 0; at < slab_tiles * patch; ++at) {
      const int channel = first_channel + at / patch * side + own_channel(at % patch);
      if (channel >= v.channels) break;
      store(problem.out, problem.out_dtype, out + channel * problem.out.channel_stride,
            sum == 0 ? 0 : sums[at / patch][i][at % patch] * factor);
    }
    if (problem.lse.data != nullptr && first_channel == 0 && member() == 0) {
      *problem.lse.at<float>(tile.batch, row, head) = total.lse;
    }
  }
}

// Two resident blocks let one multiply while the other waits for memory. Decoding a cache
// takes more registers than two would have.
template <class Element, bool is_cached>
__global__ void __launch_bounds__(threads, is_cached ? 1 : 2)
    attend_tiles(const __grid_constant__ Params params) {
  const Problem& problem = params.problem;
  check_sequences(problem, params.fault);

  // Neighbouring blocks share their keys, and under a causal mask the longest start first.
  const int64_t job = params.first_job + blockIdx.x;
  const QueryTile tile = Slots<side>(problem)[params.slots - 1 - job % params.slots];
  if (tile.queries.count == 0) return;
  const auto head_and_slab = static_cast<uint32_t>(job / params.slots);
  attend<Element, is_cached>(params, tile, static_cast<int>(head_and_slab / params.slabs),
                             static_cast<int>(head_and_slab % params.slabs) * slab_channels);
}

void prepare() {
  for (const DType dtype : {DType::float16, DType::bfloat16, DType::float32}) {
    cuda::with_element(dtype, [&]<class Element>() {
      cuda::load_kernel(attend_tiles<Element, false>);
      cuda::load_kernel(attend_tiles<Element, true>);
    });
  }
}

void run(const Problem& problem, const Launch& launch) {
  const bool is_flat = problem.scale == 0;
  Params params{.problem = problem,
                .slabs = ceil_div(problem.value_dim, slab_channels),
                .slots = Slots<side>(problem).count(),
                .sign = is_flat ? 0 : std::copysign(1.0F, problem.scale),
                .magnitude = is_flat ? 1 : std::abs(problem.scale),
                .fault = cuda::fault_flag_of(launch)};
  if (problem.scores.any()) {
    params.sign = problem.scale;
    params.magnitude = 1;
  }
  const bool is_cached = problem.page_table || problem.k_storage || problem.v_storage;
  const int64_t jobs = params.slots * params.slabs * problem.heads;
  for (; params.first_job < jobs; params.first_job += max_blocks) {
    const int64_t blocks = std::min(jobs - params.first_job, max_blocks);
    const cuda::Grid grid{.blocks = static_cast<unsigned>(blocks), .threads = threads};
    cuda::with_element(problem.dtype, [&]<class Element>() {
      cuda::launch_kernel(is_cached ? attend_tiles<Element, true> : attend_tiles<Element, false>,
                          grid, launch, params);
    });
  }
}

}  // namespace

constinit const Kernel<Problem> cuda_tiled{
    .name = "cuda_tiled", .target = Target::cuda, .prepare = prepare, .run = run};

}  // namespace treadle::attention
