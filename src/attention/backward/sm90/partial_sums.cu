#include "attention/backward/cuda/key_slots.h"
#include "attention/backward/sm90/partial_sums.h"
#include "cuda/convert.cuh"
#include "cuda/launch.cuh"

namespace treadle::attention::backward::sm90 {
namespace {

constexpr int threads = 256;
constexpr int tile_rows = 8;
constexpr int pack = 4;

// A block has a tile of one head's keys, and a warp one key.
__global__ void __launch_bounds__(threads)
    join_rows(const __grid_constant__ Problem problem, const PartialSums partial) {
  static_assert(threads == tile_rows * cuda::warp_size);
  const attention::Problem& forward = problem.forward;
  cuda::allow_next_kernel();
  cuda::wait_for_previous_kernel();

  const KeyTile tile = KeySlots<tile_rows>(forward)[blockIdx.x / forward.kv_heads];
  const auto head = static_cast<int>(blockIdx.x % forward.kv_heads);
  const auto key = static_cast<int>(tile.key_begin + threadIdx.x / cuda::warp_size);
  const auto channel = static_cast<int>(threadIdx.x % cuda::warp_size * pack);
  if (key >= tile.key_end || channel >= partial.width) return;

  using Pack = cuda::Pack<float, pack>;
  const int row = tile.keys.first + key - tile.first_key;
  float dk[pack]{};
  float dv[pack]{};
#pragma unroll 4
  for (int part = 0; part < partial.parts; ++part) {
    const float* const own = partial.at(tile.batch, row, head * partial.parts + part) + channel;
    const Pack dk_part = *reinterpret_cast<const Pack*>(own);
    const Pack dv_part = *reinterpret_cast<const Pack*>(own + partial.width);
#pragma unroll
    for (int i = 0; i < pack; ++i) {
      dk[i] += dk_part[i];
      dv[i] += dv_part[i];
    }
  }

  const auto write = [&](float(&sums)[pack], float factor, const View& view, int channels) {
    if (channel >= channels) return;
#pragma unroll
    for (float& sum : sums) sum *= factor;
    cuda::write_floats<pack>(forward.dtype, static_cast<std::byte*>(view.data),
                             view.index(tile.batch, row, head) + channel, sums);
  };
  write(dk, forward.scale, problem.dk, forward.head_dim);
  write(dv, forward.scores.dropout.factor, problem.dv, forward.value_dim);
}

}  // namespace

void load_joining_pass() { cuda::load_kernel(join_rows); }

void join_parts(const Problem& problem, const PartialSums& partial, const Launch& launch) {
  const int64_t blocks = KeySlots<tile_rows>(problem.forward).count() * problem.forward.kv_heads;
  cuda::launch_kernel(
      join_rows,
      {.blocks = static_cast<unsigned>(blocks), .threads = threads, .starts_early = true}, launch,
      problem, partial);
}

}  // namespace treadle::attention::backward::sm90
