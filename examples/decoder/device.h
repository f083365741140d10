// What an engine brings to Treadle: memory, a stream, and the two ends of a step.
#pragma once

#include <treadle/treadle.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <stdexcept>

namespace decoder {

// All that changes from step to step. It lies in the device's memory, so every step is the same
// work with the same arguments, and none waits for the host.
struct Sequence {
  int32_t* tokens;     // the prompt, and then those chosen
  int32_t* length;     // how many there are
  int32_t* positions;  // of the tokens that this step takes in
};

// Work is done in the order given, and is finished after `wait`.
class Device {
 public:
  virtual ~Device() = default;

  virtual treadle_device id() const = 0;
  virtual void* stream() const = 0;

  // Aligned to 256 bytes, and freed with the device.
  virtual std::byte* allocate(size_t bytes) = 0;
  virtual void copy(void* to, const void* from, size_t bytes) = 0;  // either may be the host's
  virtual void wait() = 0;

  // Sets the positions of the last `count` tokens, and copies their rows of `table` to `rows`.
  virtual void embed(Sequence sequence, int count, const std::byte* table, size_t row_bytes,
                     std::byte* rows) = 0;

  // Appends the first token that has the largest logit.
  virtual void choose(Sequence sequence, const float* logits, int vocabulary) = 0;

  // A function that does `work` each time it is called.
  virtual std::function<void()> record(const std::function<void()>& work) = 0;
};

std::unique_ptr<Device> open_cpu();

#ifdef DECODER_WITH_CUDA
std::unique_ptr<Device> open_gpu();
#else
inline std::unique_ptr<Device> open_gpu() {
  throw std::runtime_error("could not find a GPU: this program was built without nvcc");
}
#endif

}  // namespace decoder
