// The tiles of a call, and the order in which clusters of two blocks take them.
#pragma once

#include <cstdint>

#include "core/integer.h"
#include "cuda/walk.h"

namespace treadle::matmul::sm90 {

inline constexpr int tile_rows = 128;
inline constexpr int step_depth = 64;
inline constexpr int pair_blocks = 2;

// The columns of sums in a tile. A gated tile spends half of them on the up projection.
inline constexpr int wide = 256;
inline constexpr int narrow = 128;

// The sizes of a call.
struct Extent {
  int rows = 0;
  int columns = 0;
  int depth = 0;
  int outer = 1;  // the two batch axes
  int inner = 1;
  bool is_gated = false;

  constexpr int steps() const { return ceil_div(depth, step_depth); }
  constexpr int row_tiles() const { return ceil_div(rows, tile_rows); }
  constexpr int tile_columns(int width) const { return is_gated ? width / 2 : width; }
  constexpr int column_tiles(int width) const { return ceil_div(columns, tile_columns(width)); }
  constexpr int64_t matrices() const { return int64_t{outer} * inner; }

  constexpr int64_t pairs_in_matrix(int width) const {
    return ceil_div(int64_t{row_tiles()} * column_tiles(width), pair_blocks);
  }
  constexpr int64_t pairs(int width) const { return matrices() * pairs_in_matrix(width); }
};

struct Tile {
  int outer;
  int inner;
  int row;
  int column;     // of out; beyond its edge in the tile that completes an odd number
  bool shares_a;  // with the other tile of its pair; otherwise they share b
};

// A matrix is cut into bands of rows, and a band is walked down one column of tiles and up the
// next. So the two tiles of a pair are always neighbours, whatever the band's height:
//
//     0 2 3 5        Pairs 0, 2, 3 and 5 share their columns of b,
//     0 2 3 5        and pairs 1 and 4 their rows of a.
//     1 1 4 4
class Schedule {
 public:
  // In tiles. The wide tiles that run together then cover a square, and so read the least.
  static constexpr unsigned band_height = 16;
  static_assert(band_height % pair_blocks == 0, "no pair may straddle two bands");

  Schedule(const Extent& extent, int width)
      : pairs_(static_cast<unsigned>(extent.pairs(width))),
        tile_columns_(extent.tile_columns(width)),
        whole_bands_(extent.row_tiles() / band_height),
        last_height_((extent.row_tiles() - 1) % band_height + 1),
        by_inner_(extent.inner),
        by_matrix_(static_cast<unsigned>(extent.pairs_in_matrix(width))),
        by_band_(band_height * extent.column_tiles(width)),
        by_height_(band_height),
        by_last_height_(last_height_) {}

  TREADLE_HOST_DEVICE unsigned pairs() const { return pairs_; }

  // The tile of a pair's block 0 or 1. Each division leaves its quotient in place.
  TREADLE_HOST_DEVICE Tile tile(unsigned pair, unsigned member) const {
    unsigned outer = pair;
    unsigned band = by_matrix_.divide(outer) * pair_blocks + member;
    const unsigned inner = by_inner_.divide(outer);
    unsigned column = by_band_.divide(band);
    const bool is_whole = band < whole_bands_;
    const unsigned bottom = (is_whole ? band_height : last_height_) - 1;
    const unsigned walked = (is_whole ? by_height_ : by_last_height_).divide(column);
    const unsigned row = band * band_height + (column % 2 == 0 ? walked : bottom - walked);
    return {.outer = static_cast<int>(outer),
            .inner = static_cast<int>(inner),
            .row = static_cast<int>(row * tile_rows),
            .column = static_cast<int>(column * tile_columns_),
            .shares_a = walked == (member == 0 ? bottom : 0)};
  }

 private:
  unsigned pairs_;
  unsigned tile_columns_;
  unsigned whole_bands_;
  unsigned last_height_;
  cuda::Divisor by_inner_;
  cuda::Divisor by_matrix_;  // its pairs
  cuda::Divisor by_band_;    // its tiles
  cuda::Divisor by_height_;
  cuda::Divisor by_last_height_;
};

}  // namespace treadle::matmul::sm90
