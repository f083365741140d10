# Finds nvcc and defines treadle_cuda_sources() and treadle_sm90_sources(), which do nothing in a
# CPU-only build.

if(TREADLE_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
endif()

if(NOT TREADLE_CUDA OR NOT CMAKE_CUDA_COMPILER)
  message(STATUS "Treadle: CPU-only build (nvcc was not found, or TREADLE_CUDA is off)")
  set(TREADLE_WITH_CUDA OFF)
  function(treadle_cuda_sources)
  endfunction()
  function(treadle_sm90_sources)
  endfunction()
  return()
endif()

set(TREADLE_WITH_CUDA ON)
set(TREADLE_GPU_CODE "compute_75;compute_80;sm_80;sm_90" CACHE STRING
  "What portable kernels are built as: sm_NN is machine code, compute_NN is PTX for other GPUs")

set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 13)
  message(WARNING "Treadle needs nvcc 13, but found ${CMAKE_CUDA_COMPILER_VERSION}. If the build "
    "fails, set CUDACXX to a newer one, or leave out the GPU kernels with -DTREADLE_CUDA=OFF.")
endif()

# Each file names its own architectures below. Set any earlier, this would leave a parent project
# without CMake's default.
set(CMAKE_CUDA_ARCHITECTURES OFF)
set_target_properties(treadle_internal PROPERTIES CUDA_ARCHITECTURES OFF CUDA_VISIBILITY_PRESET hidden)
if(CMAKE_VERSION VERSION_LESS 3.25.2)  # which first knew that nvcc has C++20
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
message(STATUS "Treadle: CUDA build for ${TREADLE_GPU_CODE} and sm_90a")

find_package(Threads REQUIRED)
find_library(TREADLE_CUDART cudart_static HINTS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES} REQUIRED)
target_link_libraries(treadle_internal PUBLIC ${TREADLE_CUDART} Threads::Threads ${CMAKE_DL_LIBS})
target_compile_definitions(treadle_settings INTERFACE TREADLE_WITH_CUDA)
target_include_directories(treadle_settings SYSTEM INTERFACE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
set(cuda_options
  --expt-relaxed-constexpr
  -Xfatbin=-compress-all
  --compress-mode=size
  -Xptxas=--warn-on-spills,--warn-on-local-memory-usage
  -Xcompiler=-Wall,-Wextra,-Wno-missing-field-initializers)
target_compile_options(treadle_settings INTERFACE "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_options}>")

# ptxas mentions serialised wgmma, which halves a kernel's speed, only in passing.
if(UNIX)
  list(PREPEND CMAKE_CUDA_COMPILER_LAUNCHER sh ${CMAKE_CURRENT_LIST_DIR}/refuse_serial_wgmma.sh)
  set_target_properties(treadle_internal PROPERTIES
    CUDA_COMPILER_LAUNCHER "${CMAKE_CUDA_COMPILER_LAUNCHER}")
endif()

function(treadle_add_gpu_code kind codes)
  cmake_parse_arguments(PARSE_ARGV 2 given "" BATCH "")
  set(host_sources ${given_UNPARSED_ARGUMENTS})
  set(kernels ${given_UNPARSED_ARGUMENTS})
  list(FILTER host_sources EXCLUDE REGEX "\\.cu$")
  list(FILTER kernels INCLUDE REGEX "\\.cu$")
  treadle_compile_together(treadle_internal cuda ${host_sources})
  if(given_BATCH)
    treadle_include_in_batch(${kind}_${given_BATCH} kernels)
  endif()
  target_sources(treadle_internal PRIVATE ${host_sources} ${kernels})
  list(TRANSFORM codes REPLACE "(sm|compute)_(.+)" "-gencode=arch=compute_\\2,code=\\0")
  set_property(SOURCE ${kernels} TARGET_DIRECTORY treadle_internal PROPERTY COMPILE_OPTIONS ${codes})
endfunction()

# Host code that needs the CUDA runtime, and kernels for every supported GPU. The .cu files of all
# calls that say `BATCH name` are compiled as one.
function(treadle_cuda_sources)
  treadle_add_gpu_code(portable "${TREADLE_GPU_CODE}" ${ARGN})
endfunction()

# Likewise, for kernels that use Hopper's own instructions.
function(treadle_sm90_sources)
  treadle_add_gpu_code(sm90 sm_90a ${ARGN})
endfunction()
