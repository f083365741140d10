// Brings a segment's keys and values to shared memory, one row at a time, so that pages of any size
// cost the same.
#pragma once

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
        segment_(segment),
        ring_(ring),
        first_key_(cuda::uniform(segment.key_begin)),
        key_end_(cuda::uniform(segment.key_end)) {
    look_up();
  }

  // Starts to copy the next tile, if there is one. Either way it closes a group of copies.
  __device__ __forceinline__ void start(int stage) {
    if (first_key_ < key_end_) {
      copy(ring_ + stage * arguments_.plan.stage_bytes);
      first_key_ += shape.key_rows();
      look_up();
    }
    cuda::close_copy_group();
  }

 private:
  static constexpr Shape shape{head_dim};
  static constexpr int warp_rows = shape.key_rows() / warps;
  static constexpr int side_lanes = cuda::warp_size / 2;

  __device__ __forceinline__ static int lane() { return threadIdx.x % cuda::warp_size; }
  __device__ __forceinline__ static int first_row() {
    return threadIdx.x / cuda::warp_size * warp_rows;
  }
  __device__ __forceinline__ static int own_row() { return first_row() + lane() % warp_rows; }

  // A tile ahead of its use, so that the copies need not wait for the table.
  __device__ __forceinline__ void look_up() {
    const PageTable& table = arguments_.problem().page_table;
    const int key = first_key_ + own_row();
    page_ = segment_.rows.batch;
    row_ = segment_.first_key_row + key;
    if (table && key < key_end_) {
      const unsigned entry = static_cast<unsigned>(key) / table.page_size;
      row_ = key - entry * table.page_size;
      page_ = table.page(segment_.rows.batch, entry);
    }
    __syncwarp();
  }

  __device__ __forceinline__ void copy(unsigned char* stage) const {
    const PageTable& table = arguments_.problem().page_table;
    bool has_row = first_key_ + own_row() < key_end_;
    if (has_row && table && !table.holds(page_)) {
      *arguments_.fault = Fault::bad_pages;
      has_row = false;
    }
    __syncwarp();

    const Side& own = arguments_.plan.sides[lane() / side_lanes];
    const unsigned char* const row =
        has_row ? own.bytes.template at<unsigned char>(page_, row_, segment_.rows.kv_head)
                : nullptr;
#pragma unroll
    for (int index = 0; index < 2; ++index) {
      const Side& side = arguments_.plan.sides[index];
      const uint32_t tile = cuda::shared_address(stage) + side.tile_offset;
      if (bits_of(side.encoding) == 16) {
        copy_rows<Encoding::float16>(tile, row, index * side_lanes, side.chunks);
      } else if (bits_of(side.encoding) == 8) {
        copy_rows<Encoding::int8>(tile, row, index * side_lanes, side.chunks);
      } else {
        copy_rows<Encoding::int4>(tile, row, index * side_lanes, side.chunks);
      }
    }
    if (own.storage && lane() % side_lanes < warp_rows) copy_scales(stage, own, has_row);
  }

  // The lanes from `first_lane` on hold the rows' addresses. What does not exist becomes zero.
  template <Encoding encoding>
  __device__ __forceinline__ static void copy_rows(uint32_t tile, const unsigned char* own,
                                                   int first_lane, int chunks) {
    using Tile = CodedTile<head_dim, encoding>;
    constexpr int rows_per_pass = cuda::warp_size / Tile::row_chunks;
    static_assert(warp_rows % rows_per_pass == 0);
    const unsigned lane = cuda::unhoisted_lane();
    const unsigned chunk = lane % Tile::row_chunks;
#pragma unroll
    for (int first = 0; first < warp_rows; first += rows_per_pass) {
      const unsigned row = first + lane / Tile::row_chunks;
      const auto* source = reinterpret_cast<const unsigned char*>(
          __shfl_sync(cuda::all_lanes, reinterpret_cast<uintptr_t>(own), first_lane + row));
      cuda::start_chunk_copy(tile + Tile::offset(first_row() + row, chunk), source + 16 * chunk,
                             (source == nullptr) | (chunk >= chunks));
    }
  }

  __device__ __forceinline__ void copy_scales(unsigned char* stage, const Side& side,
                                              bool has_row) const {
    const View& view = side.storage.scales;
    const __half* const source = view.at<__half>(page_, row_, segment_.rows.kv_head);
    __half* const target =
        reinterpret_cast<__half*>(stage + side.scale_offset) + own_row() * shape.groups();
    const int groups = has_row ? side.groups : 0;
    if (side.scales_in_words) {
#pragma unroll
      for (int group = 0; group < shape.groups(); group += 2) {
        cuda::start_word_copy(cuda::shared_address(target + group), source + group,
                              group >= groups);
      }
      return;
    }
#pragma unroll 1
    for (int group = 0; group < shape.groups(); ++group) {
      __half scale = __float2half(group < groups ? 1 : 0);
      if (group < groups && side.storage.has_groups) scale = source[group * view.channel_stride];
      target[group] = scale;
    }
  }

  const Arguments& arguments_;
  const Segment& segment_;
  unsigned char* const ring_;
  int first_key_;  // of the next tile
  const int key_end_;
  int page_;  // of this lane's row in it
  int row_;
};

}  // namespace treadle::attention::decode
