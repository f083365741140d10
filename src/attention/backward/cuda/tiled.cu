// Attention's backward pass on any GPU, for any dtype, head size, strides and options. Each
// gradient has blocks of its own, which own a tile of it and compute again every score that adds to
// that. So there are no atomics, and it is always deterministic. The products are those of the
// forward `cuda_tiled`.
#include <algorithm>
#include <cmath>
#include <cstdint>

#include "attention/backward/cuda/key_slots.h"
#include "attention/backward/cuda/passes.h"
#include "attention/backward/cuda/tiled.h"
#include "attention/backward/kernels.h"
#include "attention/cuda/tiled_products.cuh"
#include "cuda/launch.cuh"
#include "cuda/parked.cuh"

namespace treadle::attention::backward {
namespace {

using namespace tiled;

// A block sums this many tiles of channels. Wider gradients are cut into slabs.
constexpr int slab_tiles = 2;
constexpr int slab_channels = slab_tiles * side;
using Slab = Patch[slab_tiles];

// More jobs than this take several launches.
constexpr int64_t max_blocks = 1 << 20;

struct Params {
  Problem problem;
  Scratch scratch;
  int64_t first_job = 0;  // a block does one
};

// Takes a job's number apart, from the index that changes fastest on.
struct Digits {
  int64_t rest;

  __device__ int64_t next(int64_t base) {
    const int64_t digit = rest % base;
    rest /= base;
    return digit;
  }
};

// Fills a tile from element `first` of a tensor on. With the dtype as a run-time value, and this as
// a function of its own, each kernel is compiled once.
__device__ __noinline__ void fill(Tile& tile, const View& view, DType dtype, int64_t first,
                                  int rows, int channels) {
  const auto copy = [&]<class Element>(const Element* data) {
    Source<Element>{view, data + first, rows, channels}.copy(tile, 0, 0);
  };
  if (dtype == DType::float16) return copy(static_cast<const cuda::Float16*>(view.data));
  if (dtype == DType::bfloat16) return copy(static_cast<const cuda::BFloat16*>(view.data));
  copy(static_cast<const float*>(view.data));
}

// Some rows of one head of a tensor.
struct Matrix {
  const View& view;
  DType dtype;
  int64_t first;
  int rows;
  int channels;

  __device__ void copy(Tile& tile, int channel) const {
    fill(tile, view, dtype, first + channel * view.channel_stride, rows, channels - channel);
  }

  // Writes a slab's rows, times `factor`.
  __device__ void write(const Slab& sums, int first_channel, float factor) const {
#pragma unroll
    for (int i = 0; i < patch; ++i) {
      if (own_row(i) >= rows) break;
#pragma unroll
      for (int at = 0; at < slab_tiles * patch; ++at) {
        const int channel = first_channel + at / patch * side + own_channel(at % patch);
        if (channel >= channels) break;
        store(view, dtype, first + own_row(i) * view.row_stride + channel * view.channel_stride,
              sums[at / patch][i][at % patch] * factor);
      }
    }
  }
};

// sums += transpose(weights) x, over the first `rows`.
__device__ void add_transposed(Patch& sums, const Tile& weights, const Tile& x, int rows) {
#pragma unroll 4
  for (int row = 0; row < rows; ++row) {
    const Quad weight = weights[row][own_row(0) / patch];
    const Quad value = x[row][member()];
#pragma unroll
    for (int at = 0; at < patch * patch; ++at) {
      sums[at / patch][at % patch] += weight.at[at / patch] * value.at[at % patch];
    }
  }
}

// The matrices of gradient.h that have an element for each score.
enum class PerScore { kept_weight, d_score, d_product };

// One head's scores of a tile of queries, for the keys from `first_key` on and before `key_end`.
class Scores {
 public:
  __device__ Scores(const Params& params, const QueryTile& tile, int head, int first_key,
                    int key_end)
      : params_(params),
        forward_(params.problem.forward),
        tile_(tile),
        head_(head),
        first_key_(first_key),
        keys_(min(key_end - first_key, side)) {}

  __device__ Matrix q() const { return by_query(forward_.q, forward_.dtype, forward_.head_dim); }
  __device__ Matrix d_out() const {
    return by_query(params_.problem.d_out, forward_.out_dtype, forward_.value_dim);
  }
  __device__ Matrix k() const { return by_key(forward_.k, forward_.head_dim); }
  __device__ Matrix v() const { return by_key(forward_.v, forward_.value_dim); }

  __device__ bool are_shown() const {
    const BlockMask& blocks = forward_.scores.block_mask;
    return !blocks || shows_any(blocks, tile_, head_, first_key_, first_key_ + keys_);
  }

  // Leaves this thread's elements in `left`, with 0 for hidden scores. It overwrites `right`.
  __device__ void find(PerScore wanted, Tile& left, Tile& right) const {
    Patch products{};
    Patch d_weights{};
    multiply(products, q(), k(), left, right);
    if (wanted != PerScore::kept_weight) multiply(d_weights, d_out(), v(), left, right);

    // By way of shared memory, so that the options' code need not be unrolled.
    __syncthreads();
#pragma unroll
    for (int at = 0; at < patch * patch; ++at) {
      element(left, own_row(at / patch), own_key(at % patch)) = products[at / patch][at % patch];
      element(right, own_row(at / patch), own_key(at % patch)) = d_weights[at / patch][at % patch];
    }
#pragma unroll 1
    for (int at = 0; at < patch * patch; ++at) {
      const int row = own_row(at / patch);
      const int column = own_key(at % patch);
      float& value = element(left, row, column);
      value = of_one(wanted, row, first_key_ + column, value, element(right, row, column));
    }
  }

 private:
  __device__ Matrix by_query(const View& view, DType dtype, int channels) const {
    return {view, dtype, view.index(tile_.batch, tile_.queries.first, head_), tile_.live, channels};
  }

  __device__ Matrix by_key(const View& view, int channels) const {
    return {view, forward_.dtype,
            view.index(tile_.batch, tile_.keys.first + first_key_, head_ / forward_.group_size()),
            keys_, channels};
  }

  // sums += a transpose(b)
  __device__ static void multiply(Patch& sums, const Matrix& a, const Matrix& b, Tile& left,
                                  Tile& right) {
    for (int channel = 0; channel < a.channels; channel += side) {
      __syncthreads();
      a.copy(left, channel);
      b.copy(right, channel);
      __syncthreads();
      if (own_row(0) < a.rows) add_scores(sums, left, right, min(a.channels - channel, side));
    }
  }

  __device__ float of_one(PerScore wanted, int row, int key, float product, float d_weight) const {
    if (row >= tile_.live || key < tile_.band.key_begin(row) || key >= tile_.band.key_end(row)) {
      return 0;
    }
    const ScoreOptions& options = forward_.scores;
    const Dropout& dropout = options.dropout;
    const int query = tile_.first_query + row;
    const float scaled = __fmul_rn(forward_.scale, product);
    const float score = options.any()
                            ? options.apply(scaled, tile_.batch, head_, query, key, tile_.diagonal)
                            : scaled;
    if (score == -INFINITY) return 0;

    const Scratch& scratch = params_.scratch;
    const RowTerms terms =
        scratch.terms[scratch.index(tile_.batch, tile_.queries.first + row, head_)];
    const bool keeps = !dropout || dropout.keeps(dropout.seed(), tile_.batch, head_,
                                                 query + dropout.q_offset, key + dropout.k_offset);
    const float kept = keeps ? dropout.factor : 0;
    const float weight = terms.weight(score);
    if (wanted == PerScore::kept_weight) return kept * weight;
    const float gradient = d_score(weight, kept * d_weight, terms.delta);
    if (wanted == PerScore::d_score || options.softcap == 0) return gradient;
    return gradient * softcap_slope(tanhf(scaled / options.softcap));
  }

  const Params& params_;
  const attention::Problem& forward_;
  const QueryTile& tile_;
  int head_;
  int first_key_;
  int keys_;
};

// Up to `side` queries of a sequence, from `query` on and before `end`.
__device__ QueryTile queries_from(int query, int end, int batch, const Sequence& sequence) {
  const int count = min(end - query, side);
  return {.batch = batch,
          .queries = {sequence.queries.first + query, count},
          .keys = sequence.keys,
          .band = sequence.band.from(query),
          .live = count,
          .first_query = query,
          .diagonal = sequence.diagonal};
}

// As much of a tile's sequence as `queries_from` needs.
__device__ Sequence sequence_of(const KeyTile& tile) {
  return {.queries = tile.queries,
          .keys = {.first = tile.keys.first - tile.first_key},
          .band = tile.band,
          .diagonal = tile.diagonal};
}

// sums += weights x, or transpose(weights) x, for a slab of x. It overwrites `right`.
template <bool transposed>
__device__ void add_to_slab(Slab& sums, const Tile& weights, const Matrix& x, int first_channel,
                            Tile& right) {
#pragma unroll
  for (int part = 0; part < slab_tiles; ++part) {
    const int channel = first_channel + part * side;
    if (channel >= x.channels) break;
    __syncthreads();
    x.copy(right, channel);
    __syncthreads();
    if constexpr (transposed) {
      add_transposed(sums[part], weights, right, x.rows);
    } else {
      add_values(sums[part], weights, right, x.rows);
    }
  }
}

__host__ __device__ int slabs_of(int channels) { return ceil_div(channels, slab_channels); }

// A job is a tile of queries, a slab and a head.
__global__ void __launch_bounds__(threads, 2) sum_dq(const __grid_constant__ Params params) {
  __shared__ Tile left;
  __shared__ Tile right;
  const attention::Problem& forward = params.problem.forward;
  const Slots<side> slots(forward);
  Digits job{params.first_job + blockIdx.x};
  const QueryTile tile = slots[slots.count() - 1 - job.next(slots.count())];
  const auto channel = static_cast<int>(job.next(slabs_of(forward.head_dim))) * slab_channels;
  const auto head = static_cast<int>(job.rest);

  Slab sums{};
  const int key_end = tile.live > 0 ? tile.band.key_end(tile.live - 1) : 0;
  for (int key = tile.band.key_begin(0); key < key_end; key += side) {
    const Scores scores(params, tile, head, key, key_end);
    if (!scores.are_shown()) continue;
    scores.find(PerScore::d_product, left, right);
    add_to_slab<false>(sums, left, scores.k(), channel, right);
  }
  const View& dq = params.problem.dq;
  Matrix{dq, forward.dtype, dq.index(tile.batch, tile.queries.first, head), tile.queries.count,
         forward.head_dim}
      .write(sums, channel, forward.scale);
}

struct KeyJob {
  KeyTile keys;
  int channel;  // the first of a slab
  int kv_head;
};

// Sums dk, or else dv.
template <bool is_dk>
__global__ void __launch_bounds__(threads, 2) sum_by_key(const __grid_constant__ Params params) {
  __shared__ Tile left;
  __shared__ Tile right;
  const attention::Problem& forward = params.problem.forward;
  const KeySlots<side> slots(forward);
  Digits digits{params.first_job + blockIdx.x};
  const int channels = is_dk ? forward.head_dim : forward.value_dim;
  const cuda::Parked<KeyJob> parked(
      {.keys = slots[digits.next(slots.count())],
       .channel = static_cast<int>(digits.next(slabs_of(channels))) * slab_channels,
       .kv_head = static_cast<int>(digits.rest)});

  Slab sums{};
  for (int query = parked.get().keys.query_begin; query < parked.get().keys.query_end;
       query += side) {
    for (int member = 0; member < forward.group_size(); ++member) {
      const auto [keys, channel, kv_head] = parked.get();
      const QueryTile tile = queries_from(query, keys.query_end, keys.batch, sequence_of(keys));
      const Scores scores(params, tile, kv_head * forward.group_size() + member, keys.first_key,
                          keys.key_end);
      if (!scores.are_shown()) continue;
      scores.find(is_dk ? PerScore::d_product : PerScore::kept_weight, left, right);
      add_to_slab<true>(sums, left, is_dk ? scores.q() : scores.d_out(), parked.get().channel,
                        right);
    }
  }
  const auto [keys, channel, kv_head] = parked.get();
  const View& view = is_dk ? params.problem.dk : params.problem.dv;
  Matrix{view, forward.dtype, view.index(keys.batch, keys.keys.first, kv_head), keys.keys.count,
         channels}
      .write(sums, channel, is_dk ? forward.scale : 1);
}

// The indices that share elements [first, first + count) of a bias's axis of `size`, out of `all`.
struct Sharers {
  __device__ Sharers(int size, int first, int count, int all)
      : begin(first), end(size == 1 ? all : min(first + count, all)) {}

  int begin;
  int end;
};

// Writes a tile of d_bias from `first` on. An axis of size 1 gets the sum along the tile.
__device__ void write_bias(const ScoreGradient& bias, float* first, int queries, int keys,
                           Tile& sums) {
  const int rows_to_one = bias.queries == 1 ? side : 1;
  const int columns_to_one = bias.keys == 1 ? side : 1;
  for (int at = threadIdx.x; at < queries * keys; at += threads) {
    float sum = 0;
#pragma unroll 1
    for (int i = 0; i < rows_to_one * columns_to_one; ++i) {
      sum += element(sums, at / keys + i / columns_to_one, at % keys + i % columns_to_one);
    }
    first[at / keys * bias.query_stride + at % keys * bias.key_stride] = sum;
  }
}

// A job is a tile of d_bias.
__global__ void __launch_bounds__(threads, 2) sum_d_bias(const __grid_constant__ Params params) {
  __shared__ Tile left;
  __shared__ Tile right;
  const attention::Problem& forward = params.problem.forward;
  const ScoreGradient& bias = params.problem.d_bias;
  Digits job{params.first_job + blockIdx.x};
  const auto first_key = static_cast<int>(job.next(ceil_div(bias.keys, side))) * side;
  const auto first_query = static_cast<int>(job.next(ceil_div(bias.queries, side))) * side;
  const Sharers heads(bias.heads, static_cast<int>(job.next(bias.heads)), 1, forward.heads);
  const Sharers batch(bias.batch, static_cast<int>(job.rest), 1, forward.batch);

  Patch sums{};
  for (int index = batch.begin; index < batch.end; ++index) {
    const Sequence sequence = forward.sequence(index);
    const Sharers queries(bias.queries, first_query, side, sequence.queries.count);
    const Sharers keys(bias.keys, first_key, side, sequence.keys.count);
    for (int query = queries.begin; query < queries.end; query += side) {
      const QueryTile tile = queries_from(query, queries.end, index, sequence);
      const int key_end = min(keys.end, tile.band.key_end(tile.live - 1));
      for (int key = max(keys.begin, tile.band.key_begin(0) & -side); key < key_end; key += side) {
        for (int head = heads.begin; head < heads.end; ++head) {
          const Scores scores(params, tile, head, key, key_end);
          if (!scores.are_shown()) continue;
          scores.find(PerScore::d_score, left, right);
#pragma unroll
          for (int at = 0; at < patch * patch; ++at) {
            sums[at / patch][at % patch] += element(left, own_row(at / patch), own_key(at % patch));
          }
        }
      }
    }
  }

#pragma unroll
  for (int at = 0; at < patch * patch; ++at) {
    element(left, own_row(at / patch), own_key(at % patch)) = sums[at / patch][at % patch];
  }
  __syncthreads();
  write_bias(bias, bias.at(batch.begin, heads.begin, first_query, first_key),
             min(bias.queries - first_query, side), min(bias.keys - first_key, side), left);
}

void do_jobs(void (*kernel)(Params), int64_t jobs, Params params, const Launch& launch) {
  for (; params.first_job < jobs; params.first_job += max_blocks) {
    const auto blocks = static_cast<unsigned>(std::min(jobs - params.first_job, max_blocks));
    cuda::launch_kernel(kernel, {.blocks = blocks, .threads = threads}, launch, params);
  }
}

void prepare() {
  load_passes();
  for (const auto kernel : {sum_dq, sum_by_key<true>, sum_by_key<false>, sum_d_bias})
    cuda::load_kernel(kernel);
}

size_t workspace(const Problem& problem, const Device& /*device*/) {
  return Scratch::bytes(problem, {});
}

void run(const Problem& problem, const Launch& launch) {
  const attention::Problem& forward = problem.forward;
  const Scratch scratch(problem, {}, launch.workspace);
  const Params params{problem, scratch};
  const int64_t query_tiles = Slots<side>(forward).count() * forward.heads;
  const int64_t key_tiles = KeySlots<side>(forward).count() * forward.kv_heads;

  start_pass(problem, scratch, launch);
  do_jobs(sum_dq, query_tiles * slabs_of(forward.head_dim), params, launch);
  do_jobs(sum_by_key<true>, key_tiles * slabs_of(forward.head_dim), params, launch);
  do_jobs(sum_by_key<false>, key_tiles * slabs_of(forward.value_dim), params, launch);
  write_d_bias_in_order(problem, scratch, launch);
  finish_pass(problem, scratch, launch);
}

}  // namespace

void write_d_bias_in_order(const Problem& problem, const Scratch& scratch, const Launch& launch) {
  const ScoreGradient& bias = problem.d_bias;
  const int64_t tiles = int64_t{ceil_div(bias.queries, side)} * ceil_div(bias.keys, side);
  do_jobs(sum_d_bias, tiles * bias.batch * bias.heads, {problem, scratch}, launch);
}

constinit const Kernel<Problem> cuda_tiled{.name = "cuda_tiled",
                                           .target = Target::cuda,
                                           .workspace = workspace,
                                           .prepare = prepare,
                                           .run = run};

}  // namespace treadle::attention::backward
