// The PTX instructions behind the portable tile verbs, with stand-ins for those that Turing lacks.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/element.cuh"

namespace treadle::cuda {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Asks the L2 for the 128 bytes around an address.
__device__ __forceinline__ void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

__device__ __forceinline__ uint32_t load_shared_word(uint32_t address) {
  uint32_t word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
}

// The L2 drops what is read `once` first, which spares all else that it holds, code included.
enum class Read { again, once };

// Not for Turing.
__device__ __forceinline__ uint64_t policy_of_once() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

// Reads 16 aligned bytes past the L1, or if they are `absent` gives zeros. Not for Turing.
__device__ __forceinline__ uint4 load_chunk_once(const void* source, bool absent) {
  uint4 chunk{};
  asm volatile(
      "{ .reg .pred absent; setp.ne.u32 absent, %5, 0;\n"
      "  @!absent ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4], "
      "%6; }"
      : "+r"(chunk.x), "+r"(chunk.y), "+r"(chunk.z), "+r"(chunk.w)
      : "l"(source), "r"(static_cast<uint32_t>(absent)), "l"(policy_of_once())
      : "memory");
  return chunk;
}

// Starts to copy 16 aligned bytes to shared memory. If they are `absent`, writes zeros and does not
// touch `source`.
template <Read read = Read::again>
__device__ __forceinline__ void start_chunk_copy(uint32_t target, const void* source, bool absent) {
#if __CUDA_ARCH__ >= 800
  if constexpr (read == Read::once) {
    asm volatile(
        "{ .reg .pred absent; setp.ne.u32 absent, %2, 0;\n"
        "  cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, absent, %3; }" ::"r"(
            target),
        "l"(source), "r"(static_cast<uint32_t>(absent)), "l"(policy_of_once())
        : "memory");
  } else {
    asm volatile(
        "{ .reg .pred absent; setp.ne.u32 absent, %2, 0;\n"
        "  cp.async.cg.shared.global.L2::128B [%0], [%1], 16, absent; }" ::"r"(target),
        "l"(source), "r"(static_cast<uint32_t>(absent))
        : "memory");
  }
#else
  *static_cast<uint4*>(__cvta_shared_to_generic(target)) =
      absent ? uint4{} : __ldg(static_cast<const uint4*>(source));
#endif
}

// The same for four bytes. Not for Turing.
__device__ __forceinline__ void start_word_copy(uint32_t target, const void* source, bool absent) {
  asm volatile(
      "{ .reg .pred absent; setp.ne.u32 absent, %2, 0;\n"
      "  cp.async.ca.shared.global [%0], [%1], 4, absent; }" ::"r"(target),
      "l"(source), "r"(static_cast<uint32_t>(absent))
      : "memory");
}

// Makes a group of the copies that this thread has started since the last. Not for Turing.
__device__ __forceinline__ void close_copy_group() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Returns once all but this thread's latest `pending` groups have arrived. Not for Turing.
template <int pending>
__device__ __forceinline__ void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory");
}

// Returns once this thread's copies have arrived.
__device__ __forceinline__ void wait_for_own_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// Reads four 8 x 8 matrices. Lane 8 * m + r gives the address of row r of matrix m, and `words[m]`
// gets the lane's two columns of its row, as in fragment.cuh, of that matrix or of its transpose.
template <bool transposed>
__device__ __forceinline__ void load_matrices(uint32_t* words, uint32_t address) {
#define TREADLE_LDMATRIX(form)                                                            \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])           \
               : "r"(address)                                                             \
               : "memory")
  if constexpr (transposed) {
    TREADLE_LDMATRIX(".trans");
  } else {
    TREADLE_LDMATRIX("");
  }
#undef TREADLE_LDMATRIX
}

// Transposes an 8 x 8 matrix of which each lane holds two columns of a row.
__device__ __forceinline__ uint32_t transpose_matrix(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// sums[16 x 8] += a[16 x 16] * b[16 x 8], in four floats, four words and two words of each lane.
// Turing has no bfloat16, and does it in two halves.
template <class Element>
__device__ __forceinline__ void multiply_add(float* sums, const uint32_t* a, const uint32_t* b) {
#if __CUDA_ARCH__ >= 800
#define TREADLE_MMA(type)                                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (std::is_same_v<Element, Float16>) {
    TREADLE_MMA("f16");
  } else {
    TREADLE_MMA("bf16");
  }
#undef TREADLE_MMA
#else
  if constexpr (!std::is_same_v<Element, Float16>) __trap();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
        "{%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(b[half]));
  }
#endif
}

// Keeps the compiler from hoisting what follows from a 64-bit `value` out of a loop. Work for a
// branch that may never be taken would otherwise hold registers throughout.
template <class Word>
__device__ __forceinline__ Word unhoisted(Word value) {
  asm volatile("" : "+l"(value));
  return value;
}

__device__ __forceinline__ unsigned unhoisted_lane() {
  unsigned lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

}  // namespace treadle::cuda
