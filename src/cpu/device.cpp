#include "cpu/device.h"

namespace treadle::cpu {

Device describe_device(int threads) {
  Device device;
  device.name = "CPU";
  device.threads = threads;
  return device;
}

int thread_count(const Device& /*device*/) { return 1; }

}  // namespace treadle::cpu
