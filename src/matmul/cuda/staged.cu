// The row that brings mixed dtypes and any epilogue to the kernels that lack them: a pass converts
// an operand before the product, and a pass finishes its float32 sums afterwards.
#include "cuda/activation.cuh"
#include "cuda/convert.cuh"
#include "cuda/launch.cuh"
#include "matmul/cuda/staged_plan.h"
#include "matmul/cuda/tile.h"
#include "matmul/kernels.h"

namespace treadle::matmul {
namespace {

// With fewer multiply-adds in its whole tiles, one launch of `cuda_tiled` is sooner done than two
// or three.
constexpr double worthwhile_work = 0x1p24;

constexpr int threads = 256;
constexpr int dense_width = 8;  // 16 bytes of a 16-bit type

using Slice = cuda::Slice<Pass::operand_count>;

struct Params {
  Matrix target;  // its strides, and the source's, are in the walk
  const std::byte* source;
  DType source_dtype;
  Epilogue epilogue;
  cuda::Walk<Pass::operand_count> walk;
};

template <int width>
__global__ void __launch_bounds__(threads) pass_kernel(const __grid_constant__ Params params) {
  cuda::allow_next_kernel();
  const uint32_t pack = blockIdx.x * threads + threadIdx.x;
  const auto offsets = params.walk.locate<1>(pack, 0)[0];
  const Matrix target = params.target.shifted(offsets[Pass::target_operand]);
  const Matrix bias = params.epilogue.bias.shifted(offsets[Pass::bias_operand]);

  cuda::wait_for_previous_kernel();
  if (pack >= params.walk.packs()) return;
  float values[width];
  cuda::read_floats<width>(params.source_dtype, params.source, offsets[Pass::source_operand],
                           values);
  params.epilogue.finish<cuda::ActivationMath>(
      values, [&](int i) { return bias.read(0, i); }, [](int) { return 1.0F; },
      [&](int i) { return read_float(target.data, target.dtype, i); });
  cuda::write_floats<width>(target.dtype, target.data, 0, values);
}

template <int width>
void launch_slices(const Pass& pass, const Slice& whole, const Launch& launch) {
  cuda::for_each_slice(whole, [&](const Slice& slice) {
    Params params{
        .target =
            Matrix{pass.target, pass.target_dtype}.shifted(slice.origin[Pass::target_operand]),
        .source = pass.source + slice.origin[Pass::source_operand] * size_of(pass.source_dtype),
        .source_dtype = pass.source_dtype,
        .epilogue = pass.epilogue,
        .walk = {slice.loops, width}};
    params.epilogue.bias = pass.epilogue.bias.shifted(slice.origin[Pass::bias_operand]);
    const cuda::Grid grid{
        .blocks = ceil_div(params.walk.packs(), threads), .threads = threads, .starts_early = true};
    cuda::launch_kernel(pass_kernel<width>, grid, launch, params);
  });
}

// Columns that do not fill an aligned pack get a launch of their own.
void run_pass(const Pass& pass, const Launch& launch) {
  const auto is_dense = [&](Pass::Operand operand, const std::byte* data, DType dtype) {
    return pass.loops.column_stride(operand) == 1 &&
           cuda::has_aligned_rows(pass.loops, operand, data, dtype);
  };
  const bool has_packs = is_dense(Pass::target_operand, pass.target, pass.target_dtype) &&
                         is_dense(Pass::source_operand, pass.source, pass.source_dtype);
  const int64_t columns = pass.loops.columns();
  const int64_t in_packs = has_packs ? columns - columns % dense_width : 0;
  const Slice whole{pass.loops};
  launch_slices<dense_width>(pass, whole.narrowed(0, 0, in_packs), launch);
  launch_slices<1>(pass, whole.narrowed(0, in_packs, columns), launch);
}

const char* refuse(const Problem& problem, const Device& device) {
  return StagedPlan(problem, device).refusal;
}

bool suits(const Problem& problem, const Device& device) {
  const Product& product = problem.first;
  const double results = static_cast<double>(problem.batch.count()) *
                         static_cast<double>(round_up(product.rows, tile::lines)) *
                         static_cast<double>(round_up(product.columns, tile::lines));
  return results * static_cast<double>(product.depth) >= worthwhile_work &&
         &kernel_to_multiply(StagedPlan(problem, device).inner, device) != &cuda_tiled;
}

size_t workspace(const Problem& problem, const Device& device) {
  const StagedPlan plan(problem, device);
  return plan.refusal != nullptr ? 0
                                 : plan.arena.bytes() + workspace_to_multiply(plan.inner, device);
}

void prepare() {
  cuda::load_kernel(pass_kernel<dense_width>);
  cuda::load_kernel(pass_kernel<1>);
}

void run(const Problem& problem, const Launch& launch) {
  const StagedPlan plan(problem, launch.device(), launch.workspace);
  if (plan.conversion) run_pass(*plan.conversion, launch);
  multiply(plan.inner, plan.arena.rest_of(launch));
  if (plan.finish) run_pass(*plan.finish, launch);
}

}  // namespace

const Kernel<Problem> cuda_staged{.name = "cuda_staged",
                                  .target = Target::cuda,
                                  .refuse = refuse,
                                  .suits = suits,
                                  .workspace = workspace,
                                  .prepare = prepare,
                                  .run = run};

}  // namespace treadle::matmul
