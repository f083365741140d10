cmake_minimum_required(VERSION 3.25)
project(treadle_decoder LANGUAGES CXX)

# Alone, it builds against an installed Treadle, and for the GPU wherever nvcc is found.
if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release)
  endif()
  find_package(treadle REQUIRED)
  include(CheckLanguage)
  check_language(CUDA)
  set(with_cuda ${CMAKE_CUDA_COMPILER})
else()
  set(with_cuda ${TREADLE_WITH_CUDA})
endif()
find_package(nlohmann_json 3.10 REQUIRED)

add_library(treadle_llama STATIC checkpoint.cpp cpu.cpp model.cpp)
target_compile_features(treadle_llama PUBLIC cxx_std_20)
target_link_libraries(treadle_llama PUBLIC treadle::treadle PRIVATE nlohmann_json::nlohmann_json)

add_executable(treadle_decoder main.cpp)
target_link_libraries(treadle_decoder PRIVATE treadle_llama)

if(with_cuda)
  enable_language(CUDA)
  target_sources(treadle_llama PRIVATE gpu.cu)
  target_compile_definitions(treadle_llama PUBLIC DECODER_WITH_CUDA)
  target_compile_options(treadle_llama PUBLIC $<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>)

  add_executable(treadle_decoder_bench bench.cu)
  target_link_libraries(treadle_decoder_bench PRIVATE treadle_llama)
  set_target_properties(treadle_llama treadle_decoder_bench PROPERTIES CUDA_ARCHITECTURES "75;90")
endif()
