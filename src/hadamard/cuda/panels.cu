// The Hadamard transform of large blocks of 16-bit values, as W X H (see `PanelPlan`). The tensor
// cores apply W to the inputs as they were loaded, with float32 sums. The ten or fewer stages of H
// take place in registers, five before and five after one exchange through shared memory.
#include <array>

#include "core/butterfly.h"
#include "cuda/convert.cuh"
#include "cuda/mma.cuh"
#include "hadamard/cuda/codes.cuh"
#include "hadamard/cuda/params.cuh"
#include "hadamard/cuda/plan.h"
#include "hadamard/kernels.h"

namespace treadle::hadamard {
namespace {

using Plan = PanelPlan;
constexpr int width = Plan::pack_width;
constexpr int packs = Plan::strips_per_lane;

// One band of one panel. A warp loads one, and computes the sums of the same one.
using Inputs = cuda::SwizzledTile<Plan::band_rows, Plan::panel_columns>;

using Values = std::array<float, packs * width>;

// The stages for columns 1, 8, 16, 32 and 64 apart, which a lane's fragment holds.
__device__ __forceinline__ void early_stages(Values& values, int columns) {
  butterflies<1>(values);
  if (columns == 8) return;
  butterflies<4>(values);
  if (columns == 16) return;
  butterflies<8>(values);
  if (columns == 32) return;
  butterflies<16>(values);
  if (columns == 64) return;
  butterflies<32>(values);
}

// Those for columns 2 and 4 apart, within a pack, and 128, 256 and 512 apart, between strips.
__device__ __forceinline__ void late_stages(Values& values, int panels) {
  butterflies<2>(values);
  butterflies<4>(values);
  if (panels == 1) return;
  butterflies<8>(values);
  if (panels == 2) return;
  butterflies<16>(values);
  if (panels == 4) return;
  butterflies<32>(values);
}

// One thread's part in each step.
template <class Element>
class Worker {
 public:
  __device__ __forceinline__ Worker(const Params& params, const Plan& plan, std::byte* shared)
      : params_(params), plan_(plan), shared_(shared) {}

  // Rows past the last, and blocks that do not exist, become zeros.
  __device__ __forceinline__ void start_loads(uint32_t tile) const {
    const BlockView block = block_in(tile);
    const int column = pack_column();
    const int first_row = lane_ / Plan::strip_lanes;
    const int rows_left = block.exists() ? plan_.rows - band() * Plan::band_rows - first_row : 0;
    const Element* source = reinterpret_cast<const Element*>(block.part.x) +
                            block.offset(x_operand) +
                            plan_.place_in_block(strip_of(first_row), column);
    const uint32_t target = cuda::shared_address(inputs() + warp_);
#pragma unroll
    for (int row = 0; row < Plan::band_rows; row += 2) {
      cuda::start_chunk_copy(target + Inputs::offset(first_row + row, column),
                             source + row * plan_.columns(), row >= rows_left);
    }
  }

  // Writes factor * W, padded with zeros, as the fragments that `multiply` reads.
  __device__ __forceinline__ void write_weights(const Base& base, float factor) const {
    const int last = plan_.rows - 1;
    const int folded = (1 << plan_.fold_bits) - 1;
    with_weights(base, [&](const auto& base_weight) {
      const auto weight = [&](int to, int from) {
        const float entry =
            base_weight(min(to, last) >> plan_.fold_bits, min(from, last) >> plan_.fold_bits);
        const float signed_factor = __popc(to & from & folded) % 2 == 0 ? factor : -factor;
        return entry * (max(to, from) <= last ? signed_factor : 0);
      };
#pragma unroll 1
      for (int step = panel(); step < plan_.bands(); step += plan_.panels()) {
        const auto pair = [&](int row, int column) {
          const int to = band() * Plan::band_rows + cuda::fragment_row(row);
          const int from = step * Plan::band_rows + 2 * cuda::lane_in_quad() + column;
          return cuda::pack_pair<Element>(weight(to, from), weight(to, from + 1));
        };
        weights(step) = {pair(0, 0), pair(1, 0), pair(0, 8), pair(1, 8)};
      }
    });
  }

  // The warp's band and panel of W X, as a fragment.
  __device__ __forceinline__ Values multiply() const {
    cuda::Sums<Plan::panel_columns> sums[1];
    const auto add_band = [&](int step) {
      const uint4 words = weights(step);
      const auto left = [&](int, int) {
        return cuda::Square<Element>{words.x, words.y, words.z, words.w};
      };
      cuda::add_product<Element, cuda::Right::as_is>(
          sums, left, inputs()[(step << plan_.panel_bits) + panel()]);
    };
    sums[0].clear();
    add_band(0);
#pragma unroll 1
    for (int step = 1; step < plan_.bands(); ++step) add_band(step);

    Values values;
#pragma unroll
    for (int at = 0; at < packs * width; ++at) values[at] = sums[0].values[at];
    return values;
  }

  __device__ __forceinline__ void write_fragment(const Values& values) const {
#pragma unroll
    for (int row = 0; row < cuda::rows_per_lane; ++row) {
      const int strip = strip_of(cuda::fragment_row(row));
      if (strip >= plan_.kept_strips()) continue;
      float* const start = sums() + plan_.strip_start(strip);
#pragma unroll
      for (int column = 0; column < Plan::panel_columns; column += width) {
        // Moving by whole packs within 32 columns, or by 64, moves the place by as much.
        const int place = Plan::place_in_strip((column & 32) + 2 * cuda::lane_in_quad());
        const float* pair = &values[column / 2 + 2 * row];
        *reinterpret_cast<float2*>(start + place + (column & ~32)) = {pair[0], pair[1]};
      }
    }
  }

  // Lanes that have no strips read the first ones.
  __device__ __forceinline__ Values read_packs() const {
    const float* const first = sums() + plan_.strip_start(has_pack(0) ? first_strip() : 0);
    const int column = pack_column();
    Values values;
#pragma unroll
    for (int at = 0; at < packs * width; at += 4) {
      const int place = plan_.strip_start(at / width) + Plan::place_in_strip(column + at % width);
      cuda::unpack(*reinterpret_cast<const cuda::Pack<float, 4>*>(first + place), &values[at]);
    }
    return values;
  }

  __device__ __forceinline__ void store(uint32_t tile, Values& values, float factor) const {
    const BlockView block = block_in(tile);
    if (!block.exists()) return;
    if (const Factors& post = block.part.post; post.present) {
      const uint32_t first_column = block.first_column();
      for_each_pack(values, [&](int place, float* sums) {
        float factors[width];
        cuda::read_floats<width>(post.dtype, post.data, first_column + place, factors);
#pragma unroll
        for (int at = 0; at < width; ++at) sums[at] *= factors[at];
      });
    }
    std::byte* const out = block.part.out + block.offset(out_operand) * sizeof(Element);
    for_each_pack(values, [&](int place, float* sums) {
#pragma unroll
      for (int at = 0; at < width; ++at) sums[at] *= factor;
      cuda::Pack<Element, width>::store(out, place, sums);
    });
  }

  // Every thread of the thread block must call this.
  __device__ __forceinline__ void quantize(uint32_t tile, Values& values, float factor) const {
    uint32_t largest = 0;
    for_each_pack(values,
                  [&](int, float* sums) { largest = max(largest, largest_bits<width>(sums)); });
    largest = max(largest, __shfl_xor_sync(cuda::all_lanes, largest, Plan::strip_lanes));
    largest = largest_among_lanes(largest, plan_.columns() / width);
    auto* const offered =
        reinterpret_cast<uint32_t*>(shared_ + plan_.largest_start()) + lane_ % Plan::strip_lanes;
    if (lane_ < Plan::strip_lanes) offered[warp_ * Plan::strip_lanes] = largest;
    __syncthreads();
    for (int warp = 0; warp < plan_.warps(); ++warp) {
      largest = max(largest, offered[warp * Plan::strip_lanes]);
    }

    const BlockView block = block_in(tile);
    if (!block.exists()) return;
    const Quantizer quantizer(params_.out_dtype, __uint_as_float(largest), factor);
    std::byte* const out = block.part.out + block.offset(out_operand);
    with_codes(params_.out_dtype, [&]<DType codes>() {
      for_each_pack(values, [&](int place, float* sums) {
        store_codes<codes, width>(out + place, sums, quantizer.factor());
      });
    });
    if (plan_.place_in_block(first_strip(), pack_column()) == 0) block.scale() = quantizer.scale();
  }

 private:
  __device__ __forceinline__ int band() const { return warp_ >> plan_.panel_bits; }
  __device__ __forceinline__ int panel() const { return warp_ & (plan_.panels() - 1); }

  // Of a row of the warp's band, in its panel.
  __device__ __forceinline__ int strip_of(int row) const {
    return ((band() * Plan::band_rows + row) << plan_.panel_bits) + panel();
  }

  // In global memory a lane touches the same pack of each strip, so always the same block.
  __device__ __forceinline__ static int pack_column() {
    return static_cast<int>(cuda::unhoisted_lane() % Plan::strip_lanes * width);
  }
  __device__ __forceinline__ BlockView block_in(uint32_t tile) const {
    return {params_, tile, plan_.blocks(), plan_.block_of(pack_column())};
  }

  __device__ __forceinline__ int first_strip() const {
    return static_cast<int>(threadIdx.x / Plan::strip_lanes * packs);
  }
  __device__ __forceinline__ bool has_pack(int pack) const {
    return first_strip() + pack < plan_.strips();
  }

  // Calls `visit(place in the block, sums)` for the packs that exist.
  template <class Visitor>
  __device__ __forceinline__ void for_each_pack(Values& values, const Visitor& visit) const {
    const int first = plan_.place_in_block(first_strip(), pack_column());
#pragma unroll
    for (int pack = 0; pack < packs; ++pack) {
      if (has_pack(pack)) visit(first + plan_.place_in_block(pack, 0), &values[pack * width]);
    }
  }

  __device__ __forceinline__ Inputs* inputs() const { return reinterpret_cast<Inputs*>(shared_); }
  __device__ __forceinline__ float* sums() const {
    return reinterpret_cast<float*>(shared_ + plan_.sums_start());
  }

  // The lane's share of the square of W that takes band `step` to the warp's.
  __device__ __forceinline__ uint4& weights(int step) const {
    auto* const all = reinterpret_cast<uint4*>(shared_ + plan_.weights_start());
    return all[(band() * plan_.bands() + step) * cuda::warp_size + lane_];
  }

  const Params& params_;
  const Plan& plan_;
  std::byte* shared_;
  int lane_ = static_cast<int>(threadIdx.x % cuda::warp_size);
  int warp_ = cuda::uniform(static_cast<int>(threadIdx.x / cuda::warp_size));
};

// With the number of panels a run-time value, addresses and moves would add a third to the loop.
template <class Element, int panel_bits>
__global__ void __launch_bounds__(Plan::most_warps* cuda::warp_size, 1)
    panels_kernel(const __grid_constant__ Params params, const Plan given,
                  const __grid_constant__ Base base) {
#if __CUDA_ARCH__ < 800
  __trap();  // `refuse` keeps calls away, and this leaves no code
#endif
  extern __shared__ __align__(alignof(Inputs)) std::byte shared[];
  cuda::allow_next_kernel();
  const Plan plan = given.with_panel_bits<panel_bits>();
  const Worker<Element> worker(params, plan, shared);

  // Sums of float16 values cannot overflow, and a scaled float16 weight could underflow.
  const auto [before, after] = params.scaling;
  const Scaling scaling =
      std::is_same_v<Element, cuda::Float16> ? Scaling{1, before * after} : params.scaling;

  cuda::wait_for_previous_kernel();
  worker.start_loads(blockIdx.x);
  worker.write_weights(base, scaling.before);

  for (uint32_t tile = blockIdx.x; tile < params.tiles; tile += gridDim.x) {
    cuda::wait_for_own_copies();
    __syncthreads();
    Values values = worker.multiply();

    // The inputs are used up, so the next tile's can arrive during all that follows.
    __syncthreads();
    if (tile + gridDim.x < params.tiles) worker.start_loads(tile + gridDim.x);

    early_stages(values, plan.columns());
    worker.write_fragment(values);
    __syncthreads();
    values = worker.read_packs();
    late_stages(values, plan.panels());

    if (is_float(params.out_dtype)) {
      worker.store(tile, values, scaling.after);
    } else {
      worker.quantize(tile, values, scaling.after);
    }
  }
}

// By `Plan::panel_bits`.
template <class Element>
constexpr std::array panel_kernels{panels_kernel<Element, 0>, panels_kernel<Element, 1>,
                                   panels_kernel<Element, 2>, panels_kernel<Element, 3>};

const char* refuse(const Problem& problem, const Device& device) {
  if (device.code_version < 80) return "needs code for sm_80 or later";
  if (problem.dtype == DType::float32) return "needs float16 or bfloat16";
  if (problem.parts[0].pre.present || problem.parts[1].pre.present) return "takes no pre";
  if (problem.segment() < width) return "needs a block of 8 or more times the base's order";
  const Plan plan(problem.base.order, problem.segment());
  if (blocks_in_shared_memory(device, plan.shared_bytes()) == 0) {
    return "needs more shared memory than this GPU has";
  }
  return refuse_dense(problem);
}

void prepare() {
  for (const auto kernel : panel_kernels<cuda::Float16>) load_with_all_shared_memory(kernel);
  for (const auto kernel : panel_kernels<cuda::BFloat16>) load_with_all_shared_memory(kernel);
}

void run(const Problem& problem, const Launch& launch) {
  const Plan plan(problem.base.order, problem.segment());
  const auto& kernels = problem.dtype == DType::float16 ? panel_kernels<cuda::Float16>
                                                        : panel_kernels<cuda::BFloat16>;
  const uint32_t resident =
      resident_blocks(launch.device(), Plan::most_warps / plan.warps(), plan.shared_bytes());
  launch_slices(problem, problem.block, plan.blocks(), [&](const Params& params) {
    const cuda::Grid grid{.blocks = std::min(params.tiles, resident),
                          .threads = static_cast<unsigned>(plan.warps() * cuda::warp_size),
                          .shared_bytes = static_cast<unsigned>(plan.shared_bytes()),
                          .starts_early = true};
    cuda::launch_kernel(kernels[plan.panel_bits], grid, launch, params, plan, problem.base);
  });
}

}  // namespace

const Kernel<Problem> sm80_panels{.name = "sm80_panels",
                                  .target = Target::cuda,
                                  .refuse = refuse,
                                  .prepare = prepare,
                                  .run = run};

}  // namespace treadle::hadamard
