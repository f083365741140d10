# Finds OpenMP and defines treadle_cpu_sources(), which builds files once per instruction set.

find_package(Threads REQUIRED)
find_package(OpenMP COMPONENTS CXX)
target_link_libraries(treadle_internal PUBLIC Threads::Threads)
if(OpenMP_CXX_FOUND)
  target_link_libraries(treadle_internal PRIVATE OpenMP::OpenMP_CXX)
else()
  message(STATUS "Treadle: OpenMP was not found, so CPU kernels use one thread")
endif()

# From the plainest to the widest. src/cpu/kernel_rows.h lists the same sets.
set(TREADLE_CPU_SETS baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  list(APPEND TREADLE_CPU_SETS avx2 avx512)
  target_compile_definitions(treadle_settings INTERFACE TREADLE_WITH_X86)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64|ARM64)$")
  list(APPEND TREADLE_CPU_SETS neon)
  target_compile_definitions(treadle_settings INTERFACE TREADLE_WITH_NEON)
endif()
if(TREADLE_ONLY_SET)
  set(TREADLE_KERNEL_SETS ${TREADLE_ONLY_SET})
else()
  set(TREADLE_KERNEL_SETS ${TREADLE_CPU_SETS})
endif()
set(treadle_avx2_flags -mavx2 -mfma -mf16c)
set(treadle_avx512_flags ${treadle_avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)

# Parsed once for each set. Not AVX-512's intrinsics, which need the pragmas in src/cpu/vector.h.
set(slow_headers <algorithm> <array> <atomic> <cmath> <span> <stdexcept> <string>)
set(slow_avx2_headers <immintrin.h>)

# Compiles a target's files for one instruction set. Only cpu::fma fuses a multiply with an add, so
# a result does not depend on what the compiler inlines or unrolls.
function(treadle_use_instruction_set target isa)
  string(TOUPPER ${isa} upper)
  target_link_libraries(${target} PRIVATE treadle_settings)
  target_compile_definitions(${target} PRIVATE TREADLE_ISA=${isa} TREADLE_ISA_${upper})
  target_compile_options(${target} PRIVATE ${treadle_${isa}_flags} -ffp-contract=off -fno-math-errno)
endfunction()

# Of an inline function or template that several files emit, the linker keeps the first copy that it
# meets. So each set has its own archive, and they are linked whole, after the common code and from
# the plainest to the widest: the copy that is kept runs wherever any of its callers does.
foreach(isa IN LISTS TREADLE_KERNEL_SETS)
  add_library(treadle_${isa} STATIC)
  treadle_use_instruction_set(treadle_${isa} ${isa})
  target_precompile_headers(treadle_${isa} PRIVATE ${slow_headers} ${slow_${isa}_headers})
  target_link_libraries(treadle_internal INTERFACE "$<LINK_LIBRARY:WHOLE_ARCHIVE,treadle_${isa}>")
endforeach()

function(treadle_cpu_sources)
  foreach(isa IN LISTS TREADLE_KERNEL_SETS)
    target_sources(treadle_${isa} PRIVATE ${ARGN})
  endforeach()
endfunction()
