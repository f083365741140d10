// The CPU, where all work is done at once.
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <span>
#include <utility>
#include <vector>

#include "device.h"

namespace decoder {
namespace {

size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

class Cpu final : public Device {
 public:
  treadle_device id() const override { return {TREADLE_CPU, 0}; }
  void* stream() const override { return nullptr; }

  // Tensors share slabs, so that small ones too lie on huge pages, which are quicker to stream.
  std::byte* allocate(size_t bytes) override {
    constexpr size_t alignment = 256, huge_page = 2 << 20, least_slab = 64 << 20;
    bytes = round_up(bytes, alignment);
    if (bytes > unused_.size()) {
      const size_t size = round_up(std::max(bytes, least_slab), huge_page);
      void* slab = slabs_.emplace_back(std::aligned_alloc(huge_page, size), std::free).get();
      if (slab == nullptr) throw std::runtime_error("could not allocate memory");
#ifdef MADV_HUGEPAGE
      madvise(slab, size, MADV_HUGEPAGE);
#endif
      unused_ = {static_cast<std::byte*>(slab), size};
    }
    return std::exchange(unused_, unused_.subspan(bytes)).data();
  }
  void copy(void* to, const void* from, size_t bytes) override { std::memcpy(to, from, bytes); }
  void wait() override {}

  void embed(Sequence sequence, int count, const std::byte* table, size_t row_bytes,
             std::byte* rows) override {
    for (int row = 0; row < count; ++row) {
      const int position = sequence.positions[row] = *sequence.length - count + row;
      copy(rows + row * row_bytes, table + sequence.tokens[position] * row_bytes, row_bytes);
    }
  }

  void choose(Sequence sequence, const float* logits, int vocabulary) override {
    const float* best = std::max_element(logits, logits + vocabulary);
    sequence.tokens[(*sequence.length)++] = static_cast<int32_t>(best - logits);
  }

  std::function<void()> record(const std::function<void()>& work) override { return work; }

 private:
  std::vector<std::shared_ptr<void>> slabs_;
  std::span<std::byte> unused_;  // of the last slab
};

}  // namespace

std::unique_ptr<Device> open_cpu() { return std::make_unique<Cpu>(); }

}  // namespace decoder
