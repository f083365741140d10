#include "cpu/device.h"

#ifdef TREADLE_WITH_X86
#include <cpuid.h>

#include <array>
#include <cstring>
#include <string>
#endif

namespace treadle::cpu {
namespace {

#ifdef TREADLE_WITH_X86

struct CpuidLeaf {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

// Zeros if the processor has no such leaf.
CpuidLeaf cpuid(unsigned number) {
  CpuidLeaf leaf;
  __get_cpuid(number, &leaf.eax, &leaf.ebx, &leaf.ecx, &leaf.edx);
  return leaf;
}

std::string brand_name() {
  const std::array leaves{cpuid(0x80000002), cpuid(0x80000003), cpuid(0x80000004)};
  std::array<char, sizeof(leaves) + 1> text{};
  std::memcpy(text.data(), leaves.data(), sizeof(leaves));
  const std::string name = text.data();
  const size_t first = name.find_first_not_of(' ');
  if (first == std::string::npos) return "x86-64 CPU";
  return name.substr(first, name.find_last_not_of(' ') + 1 - first);
}

// __builtin_cpu_supports also checks that the operating system saves the wider registers.
void detect(Device& device) {
  __builtin_cpu_init();
  device.name = brand_name();
  device.has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    (cpuid(1).ecx & bit_F16C) != 0;
  device.has_avx512 = device.has_avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
}

#elif defined(TREADLE_WITH_NEON)

void detect(Device& device) {
  device.name = "AArch64 CPU";
  device.has_neon = true;
}

#else

void detect(Device& device) { device.name = "CPU"; }

#endif

}  // namespace

Device describe_device(int threads) {
  Device device;
  detect(device);
  device.threads = threads;
  return device;
}

}  // namespace treadle::cpu
