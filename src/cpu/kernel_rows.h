// Lists a CPU kernel in its operation's table, once for each instruction set of this build.
#pragma once

#include "core/kernel.h"

// TREADLE_CPU_ROWS(tiled) is `&avx512::tiled, &avx2::tiled, &baseline::tiled`, or its like.
// TREADLE_DECLARE_CPU_ROWS(tiled) declares them, in a namespace that has a `Problem`.
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are names
#define TREADLE_DECLARE_CPU_ROW(isa, row) \
  namespace isa {                         \
  extern const Kernel<Problem> row;       \
  }

#if defined(TREADLE_ONLY_SET)
#define TREADLE_CPU_ROWS(row) &TREADLE_ONLY_SET::row
#define TREADLE_DECLARE_CPU_ROWS(row) TREADLE_DECLARE_CPU_ROW(TREADLE_ONLY_SET, row)
#elif defined(TREADLE_WITH_X86)
#define TREADLE_CPU_ROWS(row) &avx512::row, &avx2::row, &baseline::row
#define TREADLE_DECLARE_CPU_ROWS(row)  \
  TREADLE_DECLARE_CPU_ROW(avx512, row) \
  TREADLE_DECLARE_CPU_ROW(avx2, row) TREADLE_DECLARE_CPU_ROW(baseline, row)
#elif defined(TREADLE_WITH_NEON)
#define TREADLE_CPU_ROWS(row) &neon::row, &baseline::row
#define TREADLE_DECLARE_CPU_ROWS(row) \
  TREADLE_DECLARE_CPU_ROW(neon, row) TREADLE_DECLARE_CPU_ROW(baseline, row)
#else
#define TREADLE_CPU_ROWS(row) &baseline::row
#define TREADLE_DECLARE_CPU_ROWS(row) TREADLE_DECLARE_CPU_ROW(baseline, row)
#endif

#define TREADLE_QUOTE(text) #text
#define TREADLE_QUOTE_VALUE(macro) TREADLE_QUOTE(macro)

// Defines this instruction set's row, named like "tiled_avx2", from its other fields:
// TREADLE_DEFINE_CPU_ROW(tiled, .run = run). It is a constant, so no code runs when it is loaded.
#define TREADLE_DEFINE_CPU_ROW(row, ...)                                                          \
  extern constexpr Kernel<Problem> row {                                                          \
    .name = #row "_" TREADLE_QUOTE_VALUE(TREADLE_ISA), .target = Target::TREADLE_ISA, __VA_ARGS__ \
  }
// NOLINTEND(bugprone-macro-parentheses)
