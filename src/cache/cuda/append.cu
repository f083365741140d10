// cache_append on the GPU, in one launch whose blocks serve k, then v, then q. A thread stores
// `width` neighbouring channels of k or v, so a group lies in neighbouring lanes, or turns `width`
// pairs of q.
#include <algorithm>
#include <array>
#include <limits>

#include "cache/kernels.h"
#include "cache/quantizer.h"
#include "core/butterfly.h"
#include "cuda/launch.cuh"
#include "cuda/turn.cuh"

namespace treadle::cache {
namespace {

constexpr int threads = 128;
constexpr int dense_width = 8;

template <int width>
using Channels = std::array<float, width>;

// Numbers the threads that serve q, k or v: pack after pack, head after head, token after token.
struct Share {
  uint32_t packs = 0;
  uint32_t blocks = 0;
  cuda::Divisor packs_in_head, heads;

  Share(int64_t tokens, int64_t head_count, int64_t head_packs)
      : packs(static_cast<uint32_t>(tokens * head_count * head_packs)),
        blocks(ceil_div(packs, threads)),
        packs_in_head(packs > 0 ? static_cast<uint32_t>(head_packs) : 1),
        heads(packs > 0 ? static_cast<uint32_t>(head_count) : 1) {}
};

struct Params {
  Problem problem;
  Share q, k, v;
  uint32_t first_token;
  cuda::Divisor length, page_size;
  Fault* fault;
};

// What one thread serves.
struct Task {
  bool exists;
  Place token;
  uint32_t head;
  uint32_t first;  // channel, or for q pair
};

__device__ __forceinline__ Place divide(uint32_t number, const cuda::Divisor& rows) {
  const uint32_t row = rows.divide(number);
  return {number, row};
}

template <int width>
__device__ __forceinline__ Task find_task(const Params& params, const Share& share,
                                          uint32_t block) {
  uint32_t rest = block * threads + threadIdx.x;
  const bool exists = rest < share.packs;
  const uint32_t pack = share.packs_in_head.divide(rest);
  const uint32_t head = share.heads.divide(rest);
  return {exists, divide(params.first_token + rest, params.length), head, pack * width};
}

// Flags a position that the tables lack.
__device__ __forceinline__ bool accept_position(const Params& params, int64_t position) {
  if (position >= 0 && position < params.problem.angles.rows) return true;
  *params.fault = Fault::bad_positions;
  return false;
}

template <int width>
__device__ __forceinline__ void turn_queries(const Params& params, const Task& task) {
  const Problem& problem = params.problem;
  const View& q = problem.q.view;
  const int64_t first = problem.interleaved ? 2 * task.first : task.first;
  const int64_t second = first + (problem.interleaved ? width : problem.q.pairs);
  const int64_t first_offset = q.offset(task.token, task.head, first);
  const int64_t second_offset = q.offset(task.token, task.head, second);

  const int64_t position = problem.position(task.token);
  float channels[2 * width];
  cuda::read_floats<width>(problem.dtype, q.data, first_offset, channels);
  cuda::read_floats<width>(problem.dtype, q.data, second_offset, channels + width);
  if (!accept_position(params, position)) return;
  const cuda::Turns<width> turns(problem.angles, position, task.first);
  if (problem.interleaved) {
    turns.turn_neighbours(channels);
  } else {
    turns.turn_halves(channels, channels + width);
  }
  cuda::write_floats<width>(problem.dtype, q.data, first_offset, channels);
  cuda::write_floats<width>(problem.dtype, q.data, second_offset, channels + width);
}

// Turns a thread's own channels of k. Where their partners are another's, it reads those too.
template <int width>
__device__ __forceinline__ void turn_keys(const Problem& problem, const Task& task,
                                          int64_t position, Channels<width>& own) {
  if constexpr (width > 1) {
    if (problem.interleaved) {
      cuda::Turns<width / 2>(problem.angles, position, task.first / 2).turn_neighbours(own.data());
      return;
    }
  }
  const auto pairs = static_cast<uint32_t>(problem.k.pairs);
  const uint32_t gap = problem.interleaved ? 1 : pairs;
  const bool is_second = problem.interleaved ? task.first % 2 != 0 : task.first >= pairs;
  const uint32_t lower = is_second ? task.first - gap : task.first;
  const View& k = problem.k.view;
  Channels<width> other;
  cuda::read_floats<width>(problem.dtype, k.data,
                           k.offset(task.token, task.head, is_second ? lower : lower + gap),
                           other.data());
  const cuda::Turns<width> turns(problem.angles, position, problem.interleaved ? lower / 2 : lower);
  if (is_second) {
    turns.turn_halves(other.data(), own.data());
  } else {
    turns.turn_halves(own.data(), other.data());
  }
}

// The lanes of a group return together, and a shuffle waits only for lanes that have not returned.
template <int width, int distance = 1>
__device__ __forceinline__ void rotate_group(Channels<width>& channels) {
  if constexpr (distance < width) {
    butterflies<distance>(channels);
  } else {
    const float sign = (threadIdx.x & distance / width) == 0 ? 1 : -1;
#pragma unroll
    for (float& x : channels)
      x = fmaf(sign, x, __shfl_xor_sync(cuda::all_lanes, x, distance / width));
  }
  if constexpr (2 * distance < cache_group) {
    rotate_group<width, 2 * distance>(channels);
  } else {
#pragma unroll
    for (float& x : channels) x *= rotation_norm;
  }
}

template <int width>
__device__ __forceinline__ uint32_t largest_extremity(const Channels<width>& channels) {
  uint32_t largest = 0;
#pragma unroll
  for (const float x : channels) largest = max(largest, extremity(x));
#pragma unroll
  for (int distance = 1; distance < cache_group / width; distance *= 2) {
    largest = max(largest, __shfl_xor_sync(cuda::all_lanes, largest, distance));
  }
  return largest;
}

template <CacheFormat format, int width, class Quantizer>
__device__ __forceinline__ void write_codes(const Quantizer& quantize, const View& values,
                                            Place slot, const Task& task,
                                            const Channels<width>& channels) {
  constexpr int bits = bits_of(format);
  using Word =
      std::conditional_t<width == 1, uint8_t, std::conditional_t<bits == 4, uint32_t, uint64_t>>;
  Word word = 0;
#pragma unroll
  for (int at = 0; at < width; ++at) word |= static_cast<Word>(quantize(channels[at])) << at * bits;
  if constexpr (width * bits < 8) {  // two lanes share a byte
    word |= __shfl_xor_sync(cuda::all_lanes, uint32_t{word}, 1) << bits;
    if (task.first % 2 != 0) return;
  }
  const int64_t offset = values.offset(slot, task.head, task.first / (8 / bits));
  *reinterpret_cast<Word*>(values.data + offset) = word;
}

template <CacheFormat format, int width>
__device__ __forceinline__ void write_group(const Destination& cache, Place slot, const Task& task,
                                            const Channels<width>& channels) {
  const GroupQuantizer<format> quantizer(largest_extremity<width>(channels));
  if (task.first % cache_group == 0) {
    auto* scales = reinterpret_cast<uint16_t*>(cache.scales.data);
    scales[cache.scales.offset(slot, task.head, task.first / cache_group)] = quantizer.scale();
  }
  write_codes<format, width>(quantizer, cache.values, slot, task, channels);
}

template <int width>
__device__ __forceinline__ void store(DType dtype, const Destination& cache, Place slot,
                                      const Task& task, Channels<width>& channels) {
  using enum CacheFormat;
  if (cache.format == plain) {
    const int64_t offset = cache.values.offset(slot, task.head, task.first);
    return cuda::write_floats<width>(dtype, cache.values.data, offset, channels.data());
  }
  if (cache.rotated) rotate_group<width>(channels);
  if (cache.format == int8) return write_group<int8, width>(cache, slot, task, channels);
  if (cache.format == int4) return write_group<int4, width>(cache, slot, task, channels);
  if (cache.has_groups) return write_group<fp8, width>(cache, slot, task, channels);
  write_codes<fp8, width>(TensorQuantizer(*cache.tensor_scale), cache.values, slot, task, channels);
}

template <int width>
__device__ __forceinline__ void append(const Params& params, const Heads& heads,
                                       const Destination& cache, const Task& task) {
  const Problem& problem = params.problem;
  const int64_t slot = problem.slots.of(task.token);
  const int64_t position = heads.pairs > 0 ? problem.position(task.token) : 0;
  Channels<width> channels;
  cuda::read_floats<width>(problem.dtype, heads.view.data,
                           heads.view.offset(task.token, task.head, task.first), channels.data());

  if (heads.pairs > 0 && !accept_position(params, position)) return;
  if (slot >= problem.slots.capacity) *params.fault = Fault::bad_slots;
  if (slot < 0 || slot >= problem.slots.capacity) return;
  if (task.first < 2 * heads.pairs) turn_keys<width>(problem, task, position, channels);
  store<width>(problem.dtype, cache, divide(static_cast<uint32_t>(slot), params.page_size), task,
               channels);
}

template <int width>
__global__ void __launch_bounds__(threads) append_kernel(const __grid_constant__ Params params) {
  cuda::allow_next_kernel();
  const Problem& problem = params.problem;
  const uint32_t first_v_block = params.k.blocks;
  const uint32_t first_q_block = first_v_block + params.v.blocks;
  const bool is_k = blockIdx.x < first_v_block;
  const bool is_q = blockIdx.x >= first_q_block;
  const Task task = is_k   ? find_task<width>(params, params.k, blockIdx.x)
                    : is_q ? find_task<width>(params, params.q, blockIdx.x - first_q_block)
                           : find_task<width>(params, params.v, blockIdx.x - first_v_block);

  cuda::wait_for_previous_kernel();
  if (!task.exists) return;
  if (is_q) return turn_queries<width>(params, task);
  append<width>(params, is_k ? problem.k : problem.v, is_k ? problem.k_cache : problem.v_cache,
                task);
}

// Threads number their work in 32 bits, so a problem of billions of elements takes more launches.
template <int width>
void run(const Problem& problem, const Launch& launch) {
  const int64_t step = cuda::most_walk_elements / problem.token_elements();
  for (int64_t first = 0; first < problem.tokens(); first += step) {
    const int64_t tokens = std::min(step, problem.tokens() - first);
    const auto page_size = std::min(problem.slots.page_size, problem.slots.capacity);
    const Params params{.problem = problem,
                        .q = {tokens, problem.q.count, problem.q.pairs / width},
                        .k = {tokens, problem.k.count, problem.k.channels / width},
                        .v = {tokens, problem.v.count, problem.v.channels / width},
                        .first_token = static_cast<uint32_t>(first),
                        .length = cuda::Divisor(static_cast<uint32_t>(problem.length)),
                        .page_size = cuda::Divisor(std::max(static_cast<uint32_t>(page_size), 1U)),
                        .fault = cuda::fault_flag_of(launch)};
    const cuda::Grid grid{.blocks = params.k.blocks + params.v.blocks + params.q.blocks,
                          .threads = threads,
                          .starts_early = true};
    cuda::launch_kernel(append_kernel<width>, grid, launch, params);
  }
}

template <int width>
void prepare() {
  cuda::load_kernel(append_kernel<width>);
}

const char* refuse_strided(const Problem& problem, const Device& /*device*/) {
  if (std::max(problem.tokens(), problem.slots.capacity) > std::numeric_limits<int32_t>::max()) {
    return "needs fewer than 2^31 tokens and slots";
  }
  return problem.token_elements() > cuda::most_walk_elements
             ? "needs at most 2^30 elements in a token"
             : nullptr;
}

// Whether each pack of channels of `bits` bits, in elements of `element_bytes`, is one access.
bool has_packs(const View& view, int bits, int element_bytes) {
  const int alignment = std::min(dense_width * bits / 8, cuda::widest_access);
  const int step = alignment / element_bytes;
  return view.channel_stride == 1 && reinterpret_cast<uintptr_t>(view.data) % alignment == 0 &&
         view.rows.outer % step == 0 && view.rows.row % step == 0 && view.head_stride % step == 0;
}

const char* refuse_dense(const Problem& problem, const Device& device) {
  if (const char* reason = refuse_strided(problem, device)) return reason;
  if (problem.k.channels % dense_width != 0 || problem.v.channels % dense_width != 0 ||
      problem.k.pairs % dense_width != 0) {
    return "needs head sizes and a number of pairs that are multiples of 8";
  }
  const int bytes = size_of(problem.dtype);
  const auto is_dense = [&](const View& view) { return has_packs(view, 8 * bytes, bytes); };
  const auto is_dense_cache = [&](const Destination& cache) {
    if (cache.format == CacheFormat::plain) return is_dense(cache.values);
    return has_packs(cache.values, bits_of(cache.format), 1);
  };
  const bool in_packs = is_dense(problem.k.view) && is_dense(problem.v.view) &&
                        is_dense_cache(problem.k_cache) && is_dense_cache(problem.v_cache) &&
                        (problem.q.count == 0 || is_dense(problem.q.view)) &&
                        (problem.k.pairs == 0 || cuda::has_packs(problem.angles, dense_width));
  return in_packs ? nullptr : "needs dense rows that are aligned to 16 bytes";
}

}  // namespace

const Kernel<Problem> cuda_dense{.name = "cuda_dense",
                                 .target = Target::cuda,
                                 .refuse = refuse_dense,
                                 .prepare = prepare<dense_width>,
                                 .run = run<dense_width>};

const Kernel<Problem> cuda_strided{.name = "cuda_strided",
                                   .target = Target::cuda,
                                   .refuse = refuse_strided,
                                   .prepare = prepare<1>,
                                   .run = run<1>};

}  // namespace treadle::cache
