// The CPU, where all work is done at once.
#include <algorithm>
#include <cstring>
#include <vector>

#include "device.h"

namespace decoder {
namespace {

class Cpu final : public Device {
 public:
  treadle_device id() const override { return {TREADLE_CPU, 0}; }
  void* stream() const override { return nullptr; }

  std::byte* allocate(size_t bytes) override {
    auto& lines = allocations_.emplace_back(new Line[(bytes + sizeof(Line) - 1) / sizeof(Line)]);
    return reinterpret_cast<std::byte*>(lines.get());
  }
  void clear(void* memory, size_t bytes) override { std::memset(memory, 0, bytes); }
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
  struct alignas(256) Line {};
  std::vector<std::unique_ptr<Line[]>> allocations_;
};

}  // namespace

std::unique_ptr<Device> open_cpu() { return std::make_unique<Cpu>(); }

}  // namespace decoder
