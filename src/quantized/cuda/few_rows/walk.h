// The order in which a block copies its weights to the stages of its ring: tile after tile of one
// pass, and then the next pass.
#pragma once

#include "quantized/cuda/few_rows/plan.h"

namespace treadle::quantized::spans {

class Walk {
 public:
  TREADLE_HOST_DEVICE Walk(const Plan& plan, int first_tile, int tiles, uint32_t first_stage)
      : plan_(plan),
        first_tile_(first_tile),
        tiles_(tiles),
        last_stage_(first_stage + plan.last_stage_offset),
        stage_(first_stage),
        tile_(first_tile) {}

  // False beyond the last column or pass. Such a line's place in the stage keeps what it held,
  // which reaches only its own sums.
  TREADLE_HOST_DEVICE bool has(int line) const {
    const int column = tile_ * plan_.tile_columns + (line & (plan_.tile_columns - 1));
    return column < static_cast<int>(plan_.product.columns);
  }

  TREADLE_HOST_DEVICE const uint8_t* start_of(int line) const {
    return plan_.start_of(line, pass_) + tile_ * plan_.tile_stride;
  }

  // Of each line.
  TREADLE_HOST_DEVICE int bytes() const {
    return is_last_pass() ? plan_.last_pass_bytes : plan_.pass_bytes;
  }

  // The zeros that follow them, to complete the last span: x's zeros would not cancel a NaN.
  TREADLE_HOST_DEVICE int padding() const { return is_last_pass() ? plan_.last_padding : 0; }

  // The address of the stage that the tile goes to, and how often the ring has wrapped, modulo 2.
  TREADLE_HOST_DEVICE uint32_t stage() const { return stage_; }
  TREADLE_HOST_DEVICE uint32_t lap_parity() const { return lap_parity_; }

  TREADLE_HOST_DEVICE bool ends_lap() const { return stage_ == last_stage_; }
  TREADLE_HOST_DEVICE uint32_t next_stage() const {
    return stage_ + (ends_lap() ? -plan_.last_stage_offset : plan_.stage_bytes);
  }

  TREADLE_HOST_DEVICE void advance() {
    lap_parity_ ^= ends_lap() ? 1 : 0;
    stage_ = next_stage();
    if (++tile_ - first_tile_ == tiles_) tile_ = ++pass_ < plan_.passes ? first_tile_ : plan_.tiles;
  }

 private:
  TREADLE_HOST_DEVICE bool is_last_pass() const { return pass_ == plan_.passes - 1; }

  const Plan& plan_;
  int first_tile_;
  int tiles_;
  uint32_t last_stage_;

  uint32_t stage_;
  uint32_t lap_parity_ = 0;
  int tile_;
  int pass_ = 0;
};

}  // namespace treadle::quantized::spans
