// Brings a segment's keys and values to shared memory, one row at a time, so that pages of any size
// cost the same.
#pragma once

#include <algorithm>
#include <cstdint>

#include "attention/decode/arguments.cuh"
#include "attention/decode/codes.cuh"

namespace treadle::attention::decode {

// Each warp copies a quarter of a tile. Its first 16 lanes find the rows of keys, and the others
// those of values. Nothing past the segment's last key is read, not even its page's number.
template <int head_dim>
class Loader {
 public:
  __device__ Loader(const Arguments& arguments, const Segment& segment, unsigned char* ring)
      : arguments_(arguments),
        plan_(arguments.plan),
        ring_(ring),
        batch_(cuda::uniform(segment.rows.batch)),
        kv_head_(cuda::uniform(segment.rows.kv_head)),
        keys_left_(cuda::uniform(segment.key_end - segment.key_begin)) {
    const unsigned key = segment.first_key_row + segment.key_begin + own_row(lane());
    entry_ = key / plan_.page_size;
    row_ = key % plan_.page_size;
    look_up();
  }

  // Starts to copy the next tile, if there is one. Either way it closes a group of copies.
  template <class Codes>
  __device__ __forceinline__ void start(int stage) {
    if (keys_left_ > 0) {
      const Row row = find_row<Codes>();
      advance();
      copy<Codes>(ring_ + stage * plan_.stage_bytes, row);
    }
    cuda::close_copy_group();
  }

  // Asks the L2 for the first tiles of a segment without pages. Unlike a load, that may run ahead
  // of the kernel that writes them.
  __device__ __forceinline__ static void prefetch(const Plan& plan, const Segment& segment) {
    constexpr int line_chunks = 8;
    const int end = min(segment.key_end, segment.key_begin + stages * shape.key_rows());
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

 private:
  static constexpr Shape shape{head_dim};
  static constexpr int warp_rows = shape.key_rows() / warps;
  static constexpr int side_lanes = cuda::warp_size / 2;

  struct Row {
    const char* codes;
    const __half* scales;
    bool exists;
  };

  __device__ __forceinline__ static unsigned lane() { return threadIdx.x % cuda::warp_size; }
  __device__ __forceinline__ static int first_row() {
    return threadIdx.x / cuda::warp_size * warp_rows;
  }
  __device__ __forceinline__ static int own_row(unsigned lane) {
    return first_row() + lane % warp_rows;
  }

  __device__ __forceinline__ const Side& own_side() const {
    return plan_.sides[lane() / side_lanes];
  }

  // This lane's row of the next tile. `page_` is dead after it: were it still needed, the next
  // look-up would go to another register, and its move would wait for the answer.
  template <class Codes>
  __device__ __forceinline__ Row find_row() const {
    const bool is_wanted = own_row(lane()) < keys_left_;
    const bool exists = is_wanted && static_cast<unsigned>(page_) < plan_.pages;
    const Side& side = own_side();
    Row row{cuda::unhoisted(side.bytes.at<char>(page_, row_, kv_head_)), nullptr, exists};
    if constexpr (Codes::may_have_scales) {
      row.scales = cuda::unhoisted(side.storage.scales.at<__half>(page_, row_, kv_head_));
    }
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
    if (table && own_row(lane()) < keys_left_) page_ = table.page(batch_, entry_);
    __syncwarp();
  }

  template <class Codes>
  __device__ __forceinline__ void copy(unsigned char* stage, Row row) const {
    const uint32_t existing = __ballot_sync(cuda::all_lanes, row.exists);
#pragma unroll
    for (int index = 0; index < 2; ++index) {
      const Side& side = plan_.sides[index];
      Codes::with(side, [&]<Encoding encoding>() {
        copy_rows<CodedTile<head_dim, encoding>>(cuda::shared_address(stage) + side.tile_offset,
                                                 row.codes, index * side_lanes, existing,
                                                 side.chunks);
      });
    }
    if constexpr (Codes::may_have_scales) {
      if (own_side().storage && lane() % side_lanes < warp_rows) copy_scales(stage, row);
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
    const unsigned lane = cuda::unhoisted_lane();
    const unsigned own_chunk = lane % row_lanes;
    const uint32_t own_rows = existing >> lane / row_lanes;
#pragma unroll
    for (int first = 0; first < warp_rows; first += rows_per_pass) {
      const unsigned row = first + lane / row_lanes;
      const auto* source = reinterpret_cast<const char*>(
          __shfl_sync(cuda::all_lanes, reinterpret_cast<uintptr_t>(own), first_lane + row));
      const uint32_t target = tile + first_row() * Tile::row_bytes + Tile::offset(row, own_chunk);
#pragma unroll
      for (int chunk = 0; chunk < Tile::row_chunks; chunk += row_lanes) {
        const uint32_t wanted = own_chunk + chunk < chunks ? own_rows : 0;
        cuda::start_chunk_copy(target + 16 * chunk, source + 16 * own_chunk + 16 * chunk,
                               (wanted & 1U << first) == 0);
      }
    }
  }

  __device__ __forceinline__ void copy_scales(unsigned char* stage, Row row) const {
    const Side& side = own_side();
    const int64_t stride = side.storage.scales.channel_stride;
    __half* const target =
        reinterpret_cast<__half*>(stage + side.scale_offset) + own_row(lane()) * shape.groups();
    const int groups = row.exists ? side.groups : 0;
    if (side.scales_in_words) {
#pragma unroll
      for (int group = 0; group < shape.groups(); group += 2) {
        cuda::start_word_copy(cuda::shared_address(target + group), row.scales + group,
                              group >= groups);
      }
      return;
    }
#pragma unroll 1
    for (int group = 0; group < shape.groups(); ++group) {
      __half scale = __float2half(group < groups ? 1 : 0);
      if (group < groups && side.storage.has_groups) scale = row.scales[group * stride];
      target[group] = scale;
    }
  }

  const Arguments& arguments_;
  const Plan& plan_;
  unsigned char* const ring_;
  const int batch_;
  const int kv_head_;
  int keys_left_;  // from the next tile on
  int entry_;      // of this lane's row in that tile
  int page_;
  int row_;
};

}  // namespace treadle::attention::decode
