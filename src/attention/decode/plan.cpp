#include "attention/decode/plan.h"

#include <algorithm>

#include "attention/alignment.h"

namespace treadle::attention::decode {
namespace {

constexpr int chunk_bytes = 16;
constexpr int setup_steps = 6;

Encoding encoding_of(const Problem& problem, CacheFormat format) {
  switch (format) {
    case CacheFormat::int8: return Encoding::int8;
    case CacheFormat::int4: return Encoding::int4;
    case CacheFormat::fp8: return Encoding::fp8;
    default: return problem.dtype == DType::float16 ? Encoding::float16 : Encoding::bfloat16;
  }
}

bool is_in_chunks(const View& view, const Quantization& storage, int channels) {
  return storage ? is_in_words(view, 1, channels * bits_of(storage.format) / 8, chunk_bytes)
                 : is_in_words(view, 2, channels, chunk_bytes);
}

Side side_of(const Problem& problem, const View& view, const Quantization& storage, int channels) {
  const int64_t size = storage ? 1 : 2;
  return {.bytes = {view.data, size * view.batch_stride, size * view.row_stride,
                    size * view.head_stride, 1},
          .storage = storage,
          .encoding = encoding_of(problem, storage.format),
          .chunks = channels * bits_of(storage.format) / 8 / chunk_bytes,
          .groups = channels / cache_group};
}

// The largest that leaves hardly a block idle.
int team_size_of(int kv_heads, int blocks) {
  int size = std::min(kv_heads, 8);
  while (kv_heads % size != 0 || blocks % size > blocks / 64) --size;
  return size;
}

// Of a KV head's group, in one sequence.
int64_t usual_rows(const Problem& problem) {
  const int sequences = problem.packed ? std::max(problem.batch, 1) : 1;
  return int64_t{problem.queries.rows / sequences} * problem.group_size();
}

}  // namespace

Plan::Plan(const Problem& problem, const Device& device, Shape shape, int most_queries)
    : sides{side_of(problem, problem.k, problem.k_storage, problem.head_dim),
            side_of(problem, problem.v, problem.v_storage, problem.value_dim)},
      stage(StageLayout::of(shape, sides[0].encoding, sides[1].encoding)),
      has_options(problem.scores.any()),
      is_plain(!has_options && sides[0].encoding == sides[1].encoding) {
  const bool may_be_narrow = is_plain && shape.has_narrow_strips();
  const int stages = may_be_narrow ? narrow_stages(sides[0].encoding) : wide_stages;
  const uint32_t result_bytes = 4 * tile_rows * shape.result_pitch();
  shared_bytes = std::max(stages * stage.bytes, result_bytes);

  // Narrow strips on the largest stages keep up with memory at one block a multiprocessor, which
  // halves the parts. But nothing then hides a block's setup, so each must have one segment. Asking
  // for half the shared memory keeps blocks that start early from doubling up.
  const bool has_fixed_cuts = Division::has_fixed_cuts(problem);
  const bool is_even = !problem.has_lengths() && !has_fixed_cuts;
  const int kv_heads = std::max(problem.batch * problem.kv_heads, 1);
  const int64_t rows = usual_rows(problem);
  if (is_even && may_be_narrow && rows <= narrow_rows && stage.bytes == largest_stage_bytes &&
      kv_heads <= device.multiprocessors) {
    shared_bytes = std::max<uint32_t>(shared_bytes, device.shared_bytes_per_sm / 2);
  }

  const int fitting = device.shared_bytes_per_sm / static_cast<int>(shared_bytes + shared_overhead);
  const int resident = device.multiprocessors *
                       std::clamp(fitting, 1, shape.most_blocks_per_sm(device.code_version));
  const int team_size = team_size_of(problem.kv_heads, resident);
  crew = {resident / team_size, team_size, shape.key_rows(), setup_steps};
  even_cuts = EvenCuts(Division(problem, crew, most_queries));
  blocks = even_cuts ? even_cuts.blocks() : crew.blocks();

  seams = even_cuts ? even_cuts.seams() : has_fixed_cuts ? kv_heads : blocks;
  const auto for_rows = static_cast<int>(std::clamp<int64_t>(rows / narrow_rows, 1, 4));
  seam_blocks = std::clamp(resident / std::max(seams, 1), for_rows, 16);

  scales_in_words = std::ranges::all_of(sides, [](const Side& side) {
    return side.storage.has_groups && is_in_words(side.storage.scales, 2, side.groups, 4);
  });
  const int out_bytes = size_of(problem.out_dtype);
  out_in_fours = is_in_words(problem.out, out_bytes, problem.value_dim, 4 * out_bytes);
  if (const PageTable& table = problem.page_table) {
    page_size = table.page_size;
    pages = table.pages;
  }
  step_entries = shape.key_rows() / page_size;
  step_rows = shape.key_rows() % page_size;
}

size_t Parts::seam_bytes(const Device& device) {
  const int most_blocks_per_sm = Shape{0}.most_blocks_per_sm(device.code_version);
  return round_up(sizeof(Seam) * most_blocks_per_sm * device.multiprocessors, 256U);
}

size_t Parts::bytes(const Problem& problem, const Device& device, Shape shape) {
  const Crew largest{shape.most_blocks_per_sm(device.code_version) * device.multiprocessors, 1,
                     shape.key_rows()};
  Problem one_group = problem;  // fewer KV heads would need more
  one_group.kv_heads = 1;
  const int64_t rows = Division(one_group, largest, max_count).part_rows();
  return seam_bytes(device) +
         rows * pitch(std::min(problem.value_dim, shape.head_dim)) * sizeof(float);
}

const char* refuse(const Problem& problem, const Device& device, Shape shape) {
  if (problem.dtype == DType::float32) return "needs float16 or bfloat16";
  if (std::max(problem.head_dim, problem.value_dim) > shape.head_dim) {
    return "needs head sizes up to those in its name";
  }
  if (device.code_version < 80) return "needs code for sm_80 or later";
  if (!is_in_words(problem.q, 2, problem.head_dim, 4) ||
      !is_in_chunks(problem.k, problem.k_storage, problem.head_dim) ||
      !is_in_chunks(problem.v, problem.v_storage, problem.value_dim)) {
    return "needs dense rows of whole, aligned 16-byte chunks in k and v, and 4-byte words in q";
  }
  if (problem.kv_heads == 0) return nullptr;
  if (int64_t{problem.queries.rows} * problem.group_size() > max_count ||
      int64_t{problem.batch} * problem.kv_heads >= 1 << 28) {
    return "needs fewer than 2^30 queries for each KV head, and 2^28 KV heads in the batch";
  }
  return nullptr;
}

bool suits(const Problem& problem) {
  if (problem.page_table || problem.k_storage || problem.v_storage || problem.batch_invariant) {
    return true;
  }
  const int64_t sequences = problem.packed ? problem.batch : 1;
  return problem.queries.rows <= few_queries * sequences &&
         problem.keys.rows > few_keys * sequences;
}

}  // namespace treadle::attention::decode
