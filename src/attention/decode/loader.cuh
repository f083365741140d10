// Brings a segment's keys and values to shared memory, one row at a time, so that pages of any size
// cost the same.
#pragma once

#include <algorithm>
#include <cstdint>

#include "attention/decode/arguments.cuh"
#include "attention/decode/codes.cuh"

namespace treadle::attention::decode {

// Asks the L2 for the first tile of a segment without pages. Unlike a load, that may run ahead of
// the kernel that writes them.
__device__ __forceinline__ void prefetch(const Plan& plan, const Segment& segment) {
  constexpr int line_chunks = 8;
  const int end = min(segment.key_end, segment.key_begin + plan.crew.key_rows);
  const Side& side = plan.sides[threadIdx.x % 2];
#pragma unroll 1
  for (int key = segment.key_begin + threadIdx.x / 2; key < end; key += threads / 2) {
    const char* const row = side.bytes.at<char>(segment.rows.batch, key, segment.rows.kv_head);
#pragma unroll 1
    for (int chunk = 0; chunk < side.chunks; chunk += line_chunks) {
      cuda::prefetch_line(row + 16 * chunk);
    }
  }
  __syncwarp();
}

// Each warp copies a quarter of a tile. Its first 16 lanes find the rows of keys, and the others
// those of values. Nothing past the segment's last key is read, not even its page's number.
template <int head_dim, class Codes>
class Loader {
 public:
  __device__ Loader(const Arguments& arguments, const Segment& segment)
      : arguments_(arguments),
        plan_(arguments.plan),
        batch_(cuda::uniform(segment.rows.batch)),
        kv_head_(cuda::uniform(segment.rows.kv_head)),
        keys_left_(cuda::uniform(segment.key_end - segment.key_begin)) {
    const unsigned key = segment.first_key_row + segment.key_begin + own_row(Codes::lane());
    entry_ = key / plan_.page_size;
    row_ = key % plan_.page_size;
    if constexpr (keeps_sources) kept_ = find_sources();
    look_up();
  }

  // Starts to copy the next tile, if there is one. Either way it closes a group of copies.
  __device__ __forceinline__ void start(uint32_t stage) {
    if (keys_left_ > 0) {
      const Row row = find_row();
      advance();
      copy(stage, row);
    }
    cuda::close_copy_group();
  }

 private:
  static constexpr Shape shape{head_dim};
  static constexpr int warp_rows = shape.key_rows() / warps;
  static constexpr int side_lanes = cuda::warp_size / 2;
  static constexpr bool keeps_sources =
      !Codes::is_general && head_dim <= 128;  // in spare registers

  // One head's rows, with strides in bytes.
  struct Source {
    __device__ __forceinline__ static Source of(const View& view, int size, unsigned head) {
      return {static_cast<const char*>(view.data) + size * view.index(0, 0, head),
              size * view.batch_stride, size * view.row_stride};
    }

    __device__ __forceinline__ const char* at(unsigned page, unsigned row) const {
      return cuda::unhoisted(first + page * page_stride + row * row_stride);
    }

    const char* first;
    int64_t page_stride;
    int64_t row_stride;
  };

  // Of this lane's side.
  struct Sources {
    Source codes;
    Source scales;
    int groups;
    const int32_t* pages;  // the sequence's
  };

  struct Row {
    const char* codes;
    const char* scales;
    bool exists;
  };

  __device__ __forceinline__ static int first_row() {
    return threadIdx.x / cuda::warp_size * warp_rows;
  }
  __device__ __forceinline__ static int own_row(unsigned lane) {
    return first_row() + lane % warp_rows;
  }

  __device__ __forceinline__ const Side& own_side() const {
    return plan_.sides[Codes::lane() / side_lanes];
  }

  __device__ __forceinline__ Sources find_sources() const {
    const Side& side = own_side();
    const PageTable& table = arguments_.problem().page_table;
    return {Source::of(side.bytes, 1, kv_head_), Source::of(side.storage.scales, 2, kv_head_),
            side.groups, table.data + batch_ * table.batch_stride};
  }

  __device__ __forceinline__ Sources sources() const {
    return keeps_sources ? kept_ : find_sources();
  }

  // This lane's row of the next tile. `page_` is dead after it: were it still needed, the next
  // look-up would go to another register, and its move would wait for the answer.
  __device__ __forceinline__ Row find_row() const {
    const bool is_wanted = own_row(Codes::lane()) < keys_left_;
    const bool exists = is_wanted & (page_ < plan_.pages);
    Row row{sources().codes.at(page_, row_), nullptr, exists};
    if constexpr (Codes::may_have_scales) row.scales = sources().scales.at(page_, row_);
    if (is_wanted != exists) *arguments_.fault = Fault::bad_pages;
    __syncwarp();
    return row;
  }

  // A tile ahead of its use, and before the copies, behind which the answer would queue.
  __device__ __forceinline__ void advance() {
    keys_left_ -= shape.key_rows();
    row_ += plan_.step_rows;
    const bool turns_page = row_ >= plan_.page_size;
    row_ -= turns_page ? plan_.page_size : 0;
    entry_ += plan_.step_entries + (turns_page ? 1 : 0);
    look_up();
  }

  __device__ __forceinline__ void look_up() {
    const PageTable& table = arguments_.problem().page_table;
    page_ = batch_;
    if (table && own_row(Codes::lane()) < keys_left_) {
      page_ = sources().pages[entry_ * table.entry_stride];
    }
    __syncwarp();
  }

  __device__ __forceinline__ void copy(uint32_t stage, const Row& row) const {
    const uint32_t existing = __ballot_sync(cuda::all_lanes, row.exists);
    const StageLayout& layout = Codes::template layout<head_dim>(plan_);
#pragma unroll
    for (int index = 0; index < 2; ++index) {
      const Side& side = plan_.sides[index];
      Codes::with(side, [&]<Encoding encoding>() {
        copy_rows<CodedTile<head_dim, encoding>>(stage + layout.codes[index], row.codes,
                                                 index * side_lanes, existing, side.chunks);
      });
    }
    if constexpr (Codes::may_have_scales) {
      const unsigned lane = Codes::lane();
      const uint32_t scales = lane < side_lanes ? layout.scales[0] : layout.scales[1];
      if (lane % side_lanes < warp_rows) {
        copy_scales(stage + scales + 2 * shape.groups() * own_row(lane), row);
      }
      __syncwarp();
    }
  }

  // The lanes from `first_lane` on hold the rows' addresses. Up to eight lanes share a row, and
  // read a whole line at once. What does not exist becomes zero.
  template <class Tile>
  __device__ __forceinline__ static void copy_rows(uint32_t tile, const char* own, int first_lane,
                                                   uint32_t existing, unsigned chunks) {
    constexpr int row_lanes = std::min(Tile::row_chunks, 8);
    constexpr int rows_per_pass = cuda::warp_size / row_lanes;
    static_assert(warp_rows % rows_per_pass == 0);
    const unsigned lane = Codes::lane();
    const unsigned own_chunk = lane % row_lanes;
    const uint32_t own_rows = existing >> lane / row_lanes;
#pragma unroll
    for (int first = 0; first < warp_rows; first += rows_per_pass) {
      const unsigned row = first % 8 + lane / row_lanes;  // in its eight, which are all laid alike
      const auto* source = reinterpret_cast<const char*>(__shfl_sync(
          cuda::all_lanes, reinterpret_cast<uintptr_t>(own), first_lane + first / 8 * 8 + row));
      const uint32_t target =
          tile + Tile::offset(row, own_chunk) + (first_row() + first / 8 * 8) * Tile::row_bytes;
#pragma unroll
      for (int chunk = 0; chunk < Tile::row_chunks; chunk += row_lanes) {
        const uint32_t wanted = own_chunk + chunk < chunks ? own_rows : 0;
        cuda::start_chunk_copy<Codes::read>(
            target + 16 * chunk, source + 16 * own_chunk + 16 * chunk, (wanted & 1U << first) == 0);
      }
    }
  }

  __device__ __forceinline__ void copy_scales(uint32_t target, const Row& row) const {
    const int groups = row.exists ? sources().groups : 0;
    if (plan_.scales_in_words) {
#pragma unroll
      for (int group = 0; group < shape.groups(); group += 2) {
        cuda::start_word_copy(target + 2 * group, row.scales + 2 * group, group >= groups);
      }
      return;
    }
    const Quantization& storage = own_side().storage;
#pragma unroll 1
    for (int group = 0; storage && group < shape.groups(); ++group) {
      __half scale = __float2half(group < groups ? 1 : 0);
      if (group < groups && storage.has_groups) {
        scale = reinterpret_cast<const __half*>(row.scales)[group * storage.scales.channel_stride];
      }
      static_cast<__half*>(__cvta_shared_to_generic(target))[group] = scale;
    }
  }

  const Arguments& arguments_;
  const Plan& plan_;
  const unsigned batch_;
  const unsigned kv_head_;
  Sources kept_{};
  int keys_left_;   // from the next tile on
  unsigned entry_;  // of this lane's row in that tile
  unsigned page_;
  unsigned row_;
};

}  // namespace treadle::attention::decode
