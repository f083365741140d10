// Turns pieces of quantized weights into floats, and applies EXL3's rotations.
#pragma once

#include <cstdint>

#include "cpu/vector.h"
#include "matmul/cpu/blocks.h"
#include "quantized/problem.h"

namespace treadle::quantized::inline TREADLE_ISA {

using matmul::Floats;

// `count` weights of one GGUF output, from input `first` on. Both are whole blocks.
void expand_blocks(const Weight& weight, int64_t column, int64_t first, int64_t count,
                   float* floats);

// Decodes the tiles of one EXL3 weight.
class Trellis {
 public:
  explicit Trellis(const Weight& weight);

  // A rectangle of Z that is made of whole tiles.
  void expand(const matmul::Block& block, Floats floats) const;

 private:
  static constexpr int quad = 4;  // consecutive states, which lie in one column
  static constexpr int quads = exl3::tile_values / quad;
  static constexpr int vectors = quads / cpu::lanes;

  // How a vector finds, for each of `lanes` quads, the 32 bits that end with one of its states.
  struct Gather {
    cpu::Ints high;  // among the words loaded from `first_high` on, or -1 for the tile's last
    cpu::Ints low;   // among those from `first_low` on
    cpu::Bits shift;
    int first_high;
    int first_low;
  };

  Gather gather_of(int vector, int state) const;

  template <int windows, bool sums_bytes>
  void expand(const matmul::Block& block, Floats floats) const;

  const Weight& weight_;
  Gather gathers_[2][vectors];  // for a quad's last state, and for its second
};

// Replaces each run of 128 floats v with B v.
void rotate(float* floats, int64_t count);

// Multiplies by float16 numbers. `count` is a multiple of 128.
void multiply(float* floats, int64_t count, const uint16_t* multipliers);

}  // namespace treadle::quantized::inline TREADLE_ISA
