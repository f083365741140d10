// Which elements each thread holds in the GPU kernels that work in registers, and so where each
// butterfly takes place.
#pragma once

#include "core/integer.h"

namespace treadle::hadamard {

// What a warp holds.
inline constexpr int max_warp_block = 1024;

// A pack is `width` neighbouring elements, and a team is `team` neighbouring threads, which load
// neighbouring packs together. An element's index in the tile has these digits, lowest first:
//
//   place in the pack | thread in the team | pack of the thread | team
//
// The first and the third lie in one thread, so their butterflies need no exchange.
//
// A team covers one 128-byte cache line. Shuffles are the scarcest resource at full bandwidth, and
// teams this small leave three stages of them for blocks up to 256, and five for 1,024.
template <int pack_width>
struct Tile {
  static constexpr int threads = 128;
  static constexpr int width = pack_width;
  static constexpr int team = 8;
  static constexpr int values = 32;
  static constexpr int packs_per_thread = values / width;
  static constexpr int packs = threads * packs_per_thread;
  static_assert(32 * values == max_warp_block);

  // A thread's other packs follow at steps of `team`.
  TREADLE_HOST_DEVICE static constexpr unsigned first_pack(unsigned thread) {
    return thread / team * team * packs_per_thread + thread % team;
  }

  // Elements that lie `distance` apart are in threads this far apart: 0 if in the same thread.
  TREADLE_HOST_DEVICE static constexpr int thread_distance(int distance) {
    if (distance < width * team) return distance / width;
    return distance < values * team ? 0 : distance / values;
  }

  // In the same thread, they are this far apart among its values.
  TREADLE_HOST_DEVICE static constexpr int value_distance(int distance) {
    return distance < width ? distance : distance / team;
  }
};

}  // namespace treadle::hadamard
