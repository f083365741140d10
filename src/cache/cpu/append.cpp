// cache_append on the CPU, through a float copy of each head.
#include <algorithm>
#include <array>
#include <cstring>

#include "cache/kernels.h"
#include "cache/quantizer.h"
#include "cpu/quantized.h"
#include "cpu/scratch.h"
#include "cpu/simd.h"
#include "cpu/threads.h"
#include "cpu/turn.h"

namespace treadle::cache::TREADLE_ISA {
namespace {

using cpu::lanes;

// Unlike `cpu::rotate_groups` it scales last, as the GPU does, so that both write the same bytes.
void rotate_group(float* channels) {
  std::array<cpu::Vec, cpu::vectors_per_group> group;  // NOLINT(*-member-init): all are loaded next
  std::memcpy(group.data(), channels, sizeof(group));
  cpu::butterflies_of_group(group);
  for (cpu::Vec& v : group) v *= rotation_norm;
  std::memcpy(channels, group.data(), sizeof(group));
}

// Writes one group's codes as bytes that lie `stride` apart.
template <CacheFormat format, class Quantizer>
void write_codes(const Quantizer& quantize, const float* channels, std::byte* bytes,
                 int64_t stride) {
  constexpr size_t count = cache_group * bits_of(format) / 8;
  std::array<uint8_t, cache_group> codes{};
  for (size_t at = 0; at < cache_group; ++at) codes[at] = quantize(channels[at]);
  if constexpr (format == CacheFormat::int4) {
    for (size_t at = 0; at < count; ++at) codes[at] = codes[2 * at] | codes[2 * at + 1] << 4;
  }
  if (stride == 1) {
    std::memcpy(bytes, codes.data(), count);
  } else {
    for (size_t at = 0; at < count; ++at, bytes += stride) *bytes = std::byte{codes[at]};
  }
}

template <CacheFormat format>
void quantize_head(const Destination& cache, Place slot, int64_t head, float* channels,
                   int64_t count) {
  const int64_t stride = cache.values.channel_stride;
  for (int64_t first = 0; first < count; first += cache_group) {
    float* group = channels + first;
    std::byte* bytes =
        cache.values.data + cache.values.offset(slot, head, first * bits_of(format) / 8);
    if (cache.rotated) rotate_group(group);
    if (!cache.has_groups) {
      write_codes<format>(TensorQuantizer(*cache.tensor_scale), group, bytes, stride);
      continue;
    }
    uint32_t largest = 0;
    for (int at = 0; at < cache_group; ++at) largest = std::max(largest, extremity(group[at]));
    const GroupQuantizer<format> quantizer(largest);
    write_codes<format>(quantizer, group, bytes, stride);
    auto* scales = reinterpret_cast<uint16_t*>(cache.scales.data);
    scales[cache.scales.offset(slot, head, first / cache_group)] = quantizer.scale();
  }
}

// One thread's buffers, and what it does with each token.
class Appender {
 public:
  explicit Appender(const Problem& problem)
      : problem_(problem),
        cos_(round_up(problem.k.pairs, lanes)),
        sin_(round_up(problem.k.pairs, lanes)),
        channels_(std::max(problem.k.channels, problem.v.channels) + lanes) {
    // Lanes past the last pair are multiplied too, and would be slow if they were subnormal.
    std::fill_n(cos_.data(), round_up(problem.k.pairs, lanes), 0.0F);
    std::fill_n(sin_.data(), round_up(problem.k.pairs, lanes), 0.0F);
  }

  void append(Place token) {
    const Heads &q = problem_.q, &k = problem_.k, &v = problem_.v;
    if (k.pairs > 0) turns_.read(problem_.angles, problem_.position(token), 0, k.pairs);
    for (int64_t head = 0; head < q.count; ++head) {
      read(q, token, head, 2 * q.pairs);
      write(q.view, token, head, 2 * q.pairs);
    }

    const int64_t slot = problem_.slots.of(token);
    if (slot < 0) return;
    const Place place{slot / problem_.slots.page_size, slot % problem_.slots.page_size};
    for (int64_t head = 0; head < k.count; ++head) {
      read(k, token, head, k.channels);
      store(problem_.k_cache, place, head, k.channels);
      read(v, token, head, v.channels);
      store(problem_.v_cache, place, head, v.channels);
    }
  }

 private:
  std::byte* address(const View& view, Place place, int64_t head) const {
    return view.data + view.offset(place, head) * size_of(problem_.dtype);
  }

  // Reads a head's first `count` channels, and turns its pairs.
  void read(const Heads& heads, Place token, int64_t head, int64_t count) {
    float* channels = channels_.data();
    cpu::read_floats(problem_.dtype, address(heads.view, token, head), heads.view.channel_stride,
                     count, channels);
    if (heads.pairs == 0) return;
    if (problem_.interleaved) return turns_.turn_neighbours(channels);
    turns_.turn_halves(channels, channels + heads.pairs);
  }

  void write(const View& view, Place place, int64_t head, int64_t count) {
    cpu::write_floats(problem_.dtype, address(view, place, head), view.channel_stride, count,
                      channels_.data());
  }

  void store(const Destination& cache, Place slot, int64_t head, int64_t count) {
    if (cache.format == CacheFormat::plain) return write(cache.values, slot, head, count);
    cpu::with_format(cache.format, [&](auto format) {
      quantize_head<decltype(format)::value>(cache, slot, head, channels_.data(), count);
    });
  }

  const Problem& problem_;
  cpu::Scratch<float> cos_, sin_, channels_;
  cpu::Turns turns_{cos_.data(), sin_.data()};
};

void run(const Problem& problem, const Launch& launch) {
  constexpr double nanoseconds_per_element = 0.5;
  const double elements =
      static_cast<double>(problem.tokens()) * static_cast<double>(problem.token_elements());
  const int threads = cpu::threads_for(launch.device(), nanoseconds_per_element * elements);
  cpu::parallel_ranges(threads, problem.tokens(), [&](int64_t begin, int64_t end) {
    Appender appender(problem);
    for (int64_t token = begin; token < end; ++token) {
      appender.append({token / problem.length, token % problem.length});
    }
  });
}

}  // namespace

TREADLE_DEFINE_CPU_ROW(vector, .run = run);

}  // namespace treadle::cache::TREADLE_ISA
