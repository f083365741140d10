// Finds the tiles of keys that a block mask shows to a tile of queries.
#pragma once

#include <cstdint>

#include "attention/cuda/slots.h"
#include "cuda/launch.cuh"

namespace treadle::attention::sm80 {

struct KeyTile {
  int first;
  bool blocks_differ = false;  // the block mask hides some of its scores
};

// Skips the tiles of `key_rows` keys that a block mask hides. A warp looks at 32 of them at a time,
// and every warp finds the same.
template <int key_rows>
class BlockScan {
 public:
  // The first tile from `key` on that shows anything. It starts at `key_end` or later if none does.
  // `key` is a multiple of `key_rows`, and grows from call to call.
  __device__ __forceinline__ KeyTile find(const BlockMask& mask, const QueryTile& tile, int head,
                                          int key, int key_end) {
#pragma unroll 1
    for (; key < key_end; key = end_) {
      if (key >= end_) scan(mask, tile, head, key, key_end);
      const int first_bit = cuda::warp_size - (end_ - key) / key_rows;
      if (const int ahead = __ffs(shown_ >> first_bit) - 1; ahead >= 0) {
        return {key + ahead * key_rows, (mixed_ >> (first_bit + ahead) & 1) != 0};
      }
    }
    return {key};
  }

 private:
  __device__ __forceinline__ void scan(const BlockMask& mask, const QueryTile& tile, int head,
                                       int key, int key_end) {
    const int own = key + static_cast<int>(threadIdx.x % cuda::warp_size) * key_rows;
    const Coverage coverage = own < key_end ? mask.coverage(tile.batch, head, tile.first_query,
                                                            tile.first_query + tile.live, own,
                                                            min(own + key_rows, key_end))
                                            : Coverage::none;
    shown_ = __ballot_sync(cuda::all_lanes, coverage != Coverage::none);
    mixed_ = __ballot_sync(cuda::all_lanes, coverage == Coverage::some);
    end_ = key + cuda::warp_size * key_rows;
  }

  int end_ = 0;         // of the keys that have been looked at
  uint32_t shown_ = 0;  // a bit for each of the last 32 tiles
  uint32_t mixed_ = 0;
};

}  // namespace treadle::attention::sm80
