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

add_compile_definitions(TREADLE_SANITIZE TREADLE_ONLY_SET=${TREADLE_ONLY_SET} _GLIBCXX_ASSERTIONS)
if(TREADLE_FUZZ)
  add_compile_options(-O1)
  # What libFuzzer follows, apart from comparisons: tracing those slows the kernels' loops too much.
  set(TREADLE_COVERAGE -fsanitize-coverage=inline-8bit-counters,pc-table)
else()
  # Tests take longer to compile than to run, above all where inlining is forced.
  add_compile_options(-O0 -Dalways_inline=unused)
endif()
add_compile_options(-gline-tables-only -fsanitize=address,undefined -fno-sanitize-recover=all)
add_link_options(-fsanitize=address,undefined)
