# A build under AddressSanitizer and UndefinedBehaviorSanitizer, which libFuzzer can also steer.

# GCC takes several times as long to compile the kernels with them.
if(NOT CMAKE_CXX_COMPILER_ID MATCHES Clang OR TREADLE_CUDA)
  message(FATAL_ERROR "TREADLE_SANITIZE needs clang, and TREADLE_CUDA=OFF")
endif()

# Checked kernels are slow to compile, so this build has them for one instruction set.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(usual_set avx2)
else()
  set(usual_set baseline)
endif()
set(TREADLE_ONLY_SET ${usual_set} CACHE STRING "The instruction set of the sanitized CPU kernels")
option(TREADLE_FAST_KERNELS "Optimize the sanitized CPU kernels, which takes minutes" OFF)

add_compile_definitions(TREADLE_SANITIZE TREADLE_ONLY_SET=${TREADLE_ONLY_SET} _GLIBCXX_ASSERTIONS)
if(TREADLE_FUZZ)
  add_compile_options(-O1)
  # What libFuzzer follows, apart from comparisons: tracing those slows the kernels' loops too much.
  set(TREADLE_COVERAGE -fsanitize-coverage=inline-8bit-counters,pc-table)
else()
  # Tests take longer to compile than to run, above all where inlining is forced.
  set(is_kernel $<STREQUAL:$<TARGET_PROPERTY:NAME>,treadle_${TREADLE_ONLY_SET}>)
  set(is_fast $<AND:$<BOOL:${TREADLE_FAST_KERNELS}>,${is_kernel}>)
  add_compile_options("$<IF:${is_fast},-O1,-O0;-Dalways_inline=unused>")
  # The products' inner loop is the exception.
  set_source_files_properties(src/matmul/cpu/tile.cpp PROPERTIES
    COMPILE_OPTIONS "-O1;-Ualways_inline" SKIP_PRECOMPILE_HEADERS ON)
endif()
add_compile_options(-gline-tables-only -fsanitize=address,undefined -fno-sanitize-recover=all)
add_link_options(-fsanitize=address,undefined)
