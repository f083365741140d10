// The wgmma instruction for each width. Inline PTX must name every register, hence the macros.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/element.cuh"

namespace treadle::cuda::sm90 {

// sums[64, width] = a[64, 16] * b[16, width], plus sums if `add`. `b` is a descriptor of shared
// memory that holds it as [width, 16], or as [16, width] if `b_by_rows`. `a` is a descriptor too,
// of [64, 16], or of [16, 64] if `a_by_columns`; or it is four registers.
template <int width>
struct Wgmma;

// clang-format off
#define TREADLE_EIGHT_SUMS(i)                                                 \
  "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3]),     \
  "+f"(sums[i + 4]), "+f"(sums[i + 5]), "+f"(sums[i + 6]), "+f"(sums[i + 7])
#define TREADLE_SUM_NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define TREADLE_SUM_NAMES_32 TREADLE_SUM_NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define TREADLE_SUM_NAMES_64 TREADLE_SUM_NAMES_32 \
  ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define TREADLE_SUM_NAMES_96 TREADLE_SUM_NAMES_64 \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define TREADLE_SUM_NAMES_128 TREADLE_SUM_NAMES_96 \
  ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define TREADLE_SUM_NAMES_160 TREADLE_SUM_NAMES_128 \
  ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define TREADLE_SUM_NAMES_192 TREADLE_SUM_NAMES_160 \
  ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define TREADLE_SUM_NAMES_224 TREADLE_SUM_NAMES_192 \
  ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111"
#define TREADLE_SUM_NAMES_256 TREADLE_SUM_NAMES_224 \
  ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define TREADLE_SUMS_16 TREADLE_EIGHT_SUMS(0)
#define TREADLE_SUMS_32 TREADLE_SUMS_16, TREADLE_EIGHT_SUMS(8)
#define TREADLE_SUMS_64 TREADLE_SUMS_32, TREADLE_EIGHT_SUMS(16), TREADLE_EIGHT_SUMS(24)
#define TREADLE_SUMS_96 TREADLE_SUMS_64, TREADLE_EIGHT_SUMS(32), TREADLE_EIGHT_SUMS(40)
#define TREADLE_SUMS_128 TREADLE_SUMS_96, TREADLE_EIGHT_SUMS(48), TREADLE_EIGHT_SUMS(56)
#define TREADLE_SUMS_160 TREADLE_SUMS_128, TREADLE_EIGHT_SUMS(64), TREADLE_EIGHT_SUMS(72)
#define TREADLE_SUMS_192 TREADLE_SUMS_160, TREADLE_EIGHT_SUMS(80), TREADLE_EIGHT_SUMS(88)
#define TREADLE_SUMS_224 TREADLE_SUMS_192, TREADLE_EIGHT_SUMS(96), TREADLE_EIGHT_SUMS(104)
#define TREADLE_SUMS_256 TREADLE_SUMS_224, TREADLE_EIGHT_SUMS(112), TREADLE_EIGHT_SUMS(120)

#define TREADLE_WGMMA_OF(width, types, operands, ...)                                     \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #width "k16.f32" types                 \
               " {" TREADLE_SUM_NAMES_##width "}, " operands ";"                          \
               : TREADLE_SUMS_##width : __VA_ARGS__)

#define TREADLE_WGMMA(width, operands, ...)                                               \
  if constexpr (std::is_same_v<Element, Float16>) {                                       \
    TREADLE_WGMMA_OF(width, ".f16.f16", operands, __VA_ARGS__);                           \
  } else {                                                                                \
    TREADLE_WGMMA_OF(width, ".bf16.bf16", operands, __VA_ARGS__);                         \
  }

// i0 to i6 are the operand numbers that follow the sums.
#define TREADLE_DEFINE_WGMMA(width, i0, i1, i2, i3, i4, i5, i6)                           \
  template <>                                                                             \
  struct Wgmma<width> {                                                                   \
    template <class Element, bool add, bool b_by_rows, bool a_by_columns = false>         \
    __device__ __forceinline__ static void issue(float* sums, uint64_t a, uint64_t b) {   \
      TREADLE_WGMMA(width, "%" #i0 ", %" #i1 ", %" #i2 ", 1, 1, %" #i3 ", %" #i4,         \
                    "l"(a), "l"(b), "n"(int{add}), "n"(int{a_by_columns}),                \
                    "n"(int{b_by_rows}))                                                  \
    }                                                                                     \
    template <class Element, bool add, bool b_by_rows>                                    \
    __device__ __forceinline__ static void issue(float* sums, const uint32_t* a,          \
                                                 uint64_t b) {                            \
      TREADLE_WGMMA(width, "{%" #i0 ", %" #i1 ", %" #i2 ", %" #i3 "}, %" #i4 ", %" #i5    \
                    ", 1, 1, %" #i6, "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b),  \
                    "n"(int{add}), "n"(int{b_by_rows}))                                   \
    }                                                                                     \
  };

TREADLE_DEFINE_WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
TREADLE_DEFINE_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
TREADLE_DEFINE_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
TREADLE_DEFINE_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
TREADLE_DEFINE_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
TREADLE_DEFINE_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
TREADLE_DEFINE_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

}  // namespace treadle::cuda::sm90
