// Turns pairs of channels by their angles, in dense floats. Touches exactly `count` pairs.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/angles.h"
#include "cpu/convert.h"
#include "cpu/memory.h"
#include "cpu/zip.h"

namespace treadle::cpu::inline TREADLE_ISA {

// The angles of some pairs at one position. Each array has room for whole vectors.
struct Turns {
  float* cos;
  float* sin;
  int64_t count = 0;

  void read(const Angles& angles, int64_t position, int64_t first_pair, int64_t pairs) {
    const auto copy = [&](const AngleTable& table, float* floats) {
      const int64_t start = table.offset(position, first_pair) * size_of(angles.dtype);
      read_floats(angles.dtype, table.data + start, table.pair_stride, pairs, floats);
    };
    copy(angles.cos, cos);
    copy(angles.sin, sin);
    count = pairs;
  }

  // Makes them the opposite angles.
  void reverse() const {
    for (int64_t at = 0; at < count; at += lanes) store(sin + at, -load(sin + at));
  }

  // Pair p is `firsts[p]` and `seconds[p]`.
  void turn_halves(float* firsts, float* seconds) const {
    for (int64_t at = 0; at < count; at += lanes) {
      const int part = lanes_of(count - at);
      Vec first = load_first(firsts + at, part);
      Vec second = load_first(seconds + at, part);
      turn(at, first, second);
      store_first(firsts + at, first, part);
      store_first(seconds + at, second, part);
    }
  }

  // Pair p is channels 2p and 2p + 1.
  void turn_neighbours(float* channels) const {
    for (int64_t at = 0; at < count; at += lanes, channels += lanes + lanes) {
      const int low_part = lanes_of(2 * (count - at));
      const int high_part = lanes_of(2 * (count - at) - low_part);
      const Vec low = load_first(channels, low_part);
      const Vec high = load_first(channels + lanes, high_part);
      Vec first = even_lanes(low, high);
      Vec second = odd_lanes(low, high);
      turn(at, first, second);
      store_first(channels, zipped<0>(first, second), low_part);
      store_first(channels + lanes, zipped<1>(first, second), high_part);
    }
  }

 private:
  static int lanes_of(int64_t left) { return static_cast<int>(std::min<int64_t>(left, lanes)); }

  void turn(int64_t at, Vec& first, Vec& second) const {
    const Vec cosine = load(cos + at);
    const Vec sine = load(sin + at);
    const Vec turned = fma(first, cosine, -(second * sine));
    second = fma(first, sine, second * cosine);
    first = turned;
  }
};

}  // namespace treadle::cpu::inline TREADLE_ISA
